|                    | by keys watched (µs) | by keys held (µs)   |
| ------------------ | -------------------- | ------------------- |
| listener of 1 key  | 54.2 (47.4 to 65.9)  |                     |
| listener of 10,000 | 55 (52.5 to 62.6)    |                     |
| host of 10 keys    |                      | 54.1 (51.1 to 55.7) |
| host of 100,000    |                      | 54 (52.1 to 55.8)   |

| Measure         | Of                                     | Result | Target       |     |
| --------------- | -------------------------------------- | ------ | ------------ | --- |
| by keys watched | listener of 10,000 / listener of 1 key | 1.01×  | at most 1.5× | met |
| by keys held    | host of 100,000 / host of 10 keys      | 0.999× | at most 1.5× | met |
