|                    | by keys watched (µs) | by keys held (µs)   |
| ------------------ | -------------------- | ------------------- |
| listener of 1 key  | 33.8 (32.6 to 35.3)  |                     |
| listener of 10,000 | 36.9 (33.5 to 44.8)  |                     |
| host of 10 keys    |                      | 39.5 (31.9 to 53.2) |
| host of 100,000    |                      | 36.1 (33.9 to 63.6) |

| Measure         | Of                                     | Result | Target       |     |
| --------------- | -------------------------------------- | ------ | ------------ | --- |
| by keys watched | listener of 10,000 / listener of 1 key | 1.09×  | at most 1.5× | met |
| by keys held    | host of 100,000 / host of 10 keys      | 0.915× | at most 1.5× | met |
