|                   | p50 (ms)            | p99 (ms)            | server memory (MB)  | a further connection (kB) |
| ----------------- | ------------------- | ------------------- | ------------------- | ------------------------- |
| ours, streaming   | 24.5 (20.4 to 25.9) | 28.8 (28.1 to 31.4) | 46.6 (46.6 to 46.6) | 12.6 (12.6 to 12.6)       |
| ours, long polls  | 66.7 (54.1 to 74.2) | 87 (80.4 to 94.2)   | 54.1 (54.1 to 54.2) | 20 (20 to 20.3)           |
| ours on SQLite    | 27.8 (24.1 to 30.4) | 33.6 (31.7 to 34.4) | 47.5 (47.4 to 47.5) | 12.6 (12.6 to 12.7)       |
| ours, open_client | 187 (159 to 189)    | 247 (216 to 271)    |                     |                           |
| bare socket       | 80.2 (69.5 to 84.5) | 138 (126 to 160)    | 34.3 (34.3 to 34.4) | 8.11 (8.09 to 8.15)       |
| etcd              | 93.8 (79.1 to 97.9) | 176 (145 to 180)    | 150 (149 to 150)    | 125 (124 to 125)          |
| NATS              | 21.1 (19.7 to 23.1) | 33.4 (26.6 to 37.7) | 40.4 (39.9 to 40.9) | 29.8 (29.2 to 30)         |
| Ray actor         | 815 (745 to 907)    | 946 (777 to 1,012)  |                     |                           |

| Measure              | Of                            | Result  | Target          |     |
| -------------------- | ----------------------------- | ------- | --------------- | --- |
| p50                  | ours, streaming / etcd        | 0.261×  | at most 0.6×    | met |
| p50                  | ours, streaming / bare socket | 0.305×  | at most 1.3×    | met |
| p50                  | ours, streaming / Ray actor   | 0.03×   | at most 0.0667× | met |
| p50                  | ours, long polls / etcd       | 0.711×  | at most 1×      | met |
| p99                  | ours, streaming / etcd        | 0.164×  | at most 0.6×    | met |
| p99                  | ours, streaming / bare socket | 0.209×  | at most 1.3×    | met |
| p99                  | ours, streaming / Ray actor   | 0.0305× | at most 0.0667× | met |
| p99                  | ours, long polls / etcd       | 0.494×  | at most 1×      | met |
| server memory        | ours, streaming / etcd        | 0.311×  | at most 0.333×  | met |
| a further connection | ours, streaming               | 12.6 kB | at most 15 kB   | met |
