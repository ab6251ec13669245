|                   | p50 (ms)               | p99 (ms)               |
| ----------------- | ---------------------- | ---------------------- |
| ours, streaming   | 0.405 (0.36 to 0.496)  | 0.693 (0.527 to 0.754) |
| ours, long polls  | 0.47 (0.438 to 0.508)  | 0.671 (0.601 to 0.735) |
| ours on SQLite    | 1.73 (1.5 to 1.76)     | 2.1 (1.89 to 2.71)     |
| ours, open_client | 0.598 (0.592 to 0.816) | 0.812 (0.786 to 1.45)  |
| bare socket       | 0.281 (0.231 to 0.312) | 0.373 (0.318 to 0.467) |
| etcd              | 1.14 (1.04 to 1.15)    | 2.78 (2.15 to 3.03)    |
| NATS              | 0.158 (0.148 to 0.167) | 0.247 (0.239 to 0.441) |
| Ray actor         | 2.82 (2.68 to 3.25)    | 6.98 (6.86 to 8.8)     |

| Measure | Of                      | Result | Target     |     |
| ------- | ----------------------- | ------ | ---------- | --- |
| p50     | ours, streaming / etcd  | 0.356× | at most 1× | met |
| p50     | ours, long polls / etcd | 0.414× | at most 1× | met |
| p99     | ours, streaming / etcd  | 0.25×  | at most 1× | met |
| p99     | ours, long polls / etcd | 0.242× | at most 1× | met |
