|              | publishing all (ms) | memory added (MB)   | first sync (ms)        |
| ------------ | ------------------- | ------------------- | ---------------------- |
| 10,000 keys  | 73.7 (71.6 to 76.2) | 5.82 (5.79 to 5.85) | 126 (122 to 128)       |
| 100,000 keys | 762 (742 to 861)    | 55.9 (55.8 to 55.9) | 1,379 (1,370 to 1,483) |

| Measure        | Of                         | Result | Target      |     |
| -------------- | -------------------------- | ------ | ----------- | --- |
| publishing all | 100,000 keys / 10,000 keys | 10.3×  | at most 12× | met |
| memory added   | 100,000 keys / 10,000 keys | 9.6×   | at most 12× | met |
| first sync     | 100,000 keys / 10,000 keys | 10.9×  | at most 12× | met |
