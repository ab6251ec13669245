|                    | connecting all (ms)    | one change, p50 (ms) | memory added (MB)   | a further connection (kB) |
| ------------------ | ---------------------- | -------------------- | ------------------- | ------------------------- |
| 1,000 connections  | 568 (523 to 618)       | 55.8 (49.8 to 65)    | 14.2 (14.2 to 14.2) | 14.2 (14.2 to 14.2)       |
| 10,000 connections | 6,520 (6,491 to 6,755) | 720 (682 to 1,059)   | 153 (153 to 153)    | 15.3 (15.3 to 15.3)       |

| Measure              | Of                                     | Result  | Target        |        |
| -------------------- | -------------------------------------- | ------- | ------------- | ------ |
| connecting all       | 10,000 connections / 1,000 connections | 11.5×   | at most 12×   | met    |
| one change, p50      | 10,000 connections / 1,000 connections | 12.9×   | at most 12×   | MISSED |
| memory added         | 10,000 connections / 1,000 connections | 10.8×   | at most 12×   | met    |
| a further connection | 10,000 connections                     | 15.3 kB | at most 15 kB | MISSED |
