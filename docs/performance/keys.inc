|              | publishing all (ms) | memory added (MB)   | first sync (ms)        |
| ------------ | ------------------- | ------------------- | ---------------------- |
| 10,000 keys  | 69.7 (47.7 to 69.8) | 5.82 (5.53 to 5.85) | 92 (75 to 104)         |
| 100,000 keys | 594 (559 to 816)    | 56 (55.8 to 56)     | 1,442 (1,359 to 1,454) |

| Measure        | Of                         | Result | Target      |        |
| -------------- | -------------------------- | ------ | ----------- | ------ |
| publishing all | 100,000 keys / 10,000 keys | 8.51×  | at most 12× | met    |
| memory added   | 100,000 keys / 10,000 keys | 9.61×  | at most 12× | met    |
| first sync     | 100,000 keys / 10,000 keys | 15.7×  | at most 12× | MISSED |
