|                    | connecting all (ms)    | one change, p50 (ms) | memory added (MB)   | a further connection (kB) |
| ------------------ | ---------------------- | -------------------- | ------------------- | ------------------------- |
| 1,000 connections  | 414 (407 to 552)       | 18.6 (17.7 to 24)    | 12.6 (12.6 to 12.6) | 12.6 (12.6 to 12.6)       |
| 10,000 connections | 7,404 (5,971 to 8,180) | 171 (166 to 188)     | 130 (130 to 130)    | 13 (13 to 13)             |

| Measure              | Of                                     | Result | Target        |        |
| -------------------- | -------------------------------------- | ------ | ------------- | ------ |
| connecting all       | 10,000 connections / 1,000 connections | 17.9×  | at most 12×   | MISSED |
| one change, p50      | 10,000 connections / 1,000 connections | 9.22×  | at most 12×   | met    |
| memory added         | 10,000 connections / 1,000 connections | 10.3×  | at most 12×   | met    |
| a further connection | 10,000 connections                     | 13 kB  | at most 15 kB | met    |
