|              | publishing all (ms) | memory added (MB)   | first sync (ms)        |
| ------------ | ------------------- | ------------------- | ---------------------- |
| 10,000 keys  | 71.7 (47.1 to 78.3) | 5.75 (5.57 to 5.81) | 100 (88.7 to 118)      |
| 100,000 keys | 887 (675 to 960)    | 55.9 (55.8 to 56)   | 1,401 (1,191 to 1,729) |

| Measure        | Of                         | Result | Target      |        |
| -------------- | -------------------------- | ------ | ----------- | ------ |
| publishing all | 100,000 keys / 10,000 keys | 12.4×  | at most 12× | MISSED |
| memory added   | 100,000 keys / 10,000 keys | 9.73×  | at most 12× | met    |
| first sync     | 100,000 keys / 10,000 keys | 14×    | at most 12× | MISSED |
