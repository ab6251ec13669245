|                    | connecting all (ms)    | one change, p50 (ms) | memory added (MB)   | a further connection (kB) |
| ------------------ | ---------------------- | -------------------- | ------------------- | ------------------------- |
| 1,000 connections  | 605 (528 to 710)       | 26.2 (17.4 to 29.1)  | 12.6 (12.5 to 12.6) | 12.6 (12.5 to 12.6)       |
| 10,000 connections | 7,636 (6,407 to 8,188) | 223 (166 to 290)     | 130 (130 to 131)    | 13 (13 to 13.1)           |

| Measure              | Of                                     | Result | Target        |        |
| -------------------- | -------------------------------------- | ------ | ------------- | ------ |
| connecting all       | 10,000 connections / 1,000 connections | 12.6×  | at most 12×   | MISSED |
| one change, p50      | 10,000 connections / 1,000 connections | 8.51×  | at most 12×   | met    |
| memory added         | 10,000 connections / 1,000 connections | 10.3×  | at most 12×   | met    |
| a further connection | 10,000 connections                     | 13 kB  | at most 15 kB | met    |
