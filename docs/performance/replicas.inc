|                 | a call (µs)         | a change and a call (µs) |
| --------------- | ------------------- | ------------------------ |
| 10 replicas     | 41.2 (39.6 to 42.3) | 621 (557 to 633)         |
| 10,000 replicas | 41.5 (31.3 to 44.8) | 671 (668 to 776)         |

| Measure             | Of                            | Result | Target       |     |
| ------------------- | ----------------------------- | ------ | ------------ | --- |
| a call              | 10,000 replicas / 10 replicas | 1.01×  | at most 1.5× | met |
| a change and a call | 10,000 replicas / 10 replicas | 1.08×  | at most 1.5× | met |
