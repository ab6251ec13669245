|                   | p50 (ms)            | p99 (ms)            | server memory (MB)  | a further connection (kB) |
| ----------------- | ------------------- | ------------------- | ------------------- | ------------------------- |
| ours, streaming   | 53.6 (47.1 to 66)   | 72.4 (64.5 to 77.1) | 48.2 (48.1 to 48.2) | 14.2 (14.2 to 14.2)       |
| ours, long polls  | 41.6 (40.9 to 44)   | 74 (62.7 to 75.3)   | 54 (53.8 to 54.1)   | 20 (19.9 to 20.2)         |
| ours on SQLite    | 58.7 (39 to 60.4)   | 71.8 (63.3 to 82.9) | 49 (49 to 49)       | 14.3 (14.2 to 14.3)       |
| ours, open_client | 192 (172 to 197)    | 260 (249 to 265)    |                     |                           |
| bare socket       | 69.9 (46.6 to 89.6) | 128 (105 to 142)    | 34.3 (34.2 to 34.3) | 8.11 (8.08 to 8.11)       |
| etcd              | 81.4 (78.3 to 87.4) | 153 (140 to 171)    | 151 (147 to 152)    | 126 (122 to 126)          |
| NATS              | 19.1 (19 to 20)     | 23.8 (21.6 to 25.3) | 40.1 (39.3 to 40.9) | 29.3 (28.7 to 30.1)       |
| Ray actor         | 815 (754 to 886)    | 900 (800 to 978)    |                     |                           |

| Measure              | Of                            | Result  | Target          |        |
| -------------------- | ----------------------------- | ------- | --------------- | ------ |
| p50                  | ours, streaming / etcd        | 0.659×  | at most 0.6×    | MISSED |
| p50                  | ours, streaming / bare socket | 0.767×  | at most 1.3×    | met    |
| p50                  | ours, streaming / Ray actor   | 0.0658× | at most 0.0667× | met    |
| p50                  | ours, long polls / etcd       | 0.512×  | at most 1×      | met    |
| p99                  | ours, streaming / etcd        | 0.473×  | at most 0.6×    | met    |
| p99                  | ours, streaming / bare socket | 0.565×  | at most 1.3×    | met    |
| p99                  | ours, streaming / Ray actor   | 0.0805× | at most 0.0667× | MISSED |
| p99                  | ours, long polls / etcd       | 0.483×  | at most 1×      | met    |
| server memory        | ours, streaming / etcd        | 0.319×  | at most 0.333×  | met    |
| a further connection | ours, streaming               | 14.2 kB | at most 15 kB   | met    |
