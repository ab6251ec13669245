|                   | p50 (ms)               | p99 (ms)               |
| ----------------- | ---------------------- | ---------------------- |
| ours, streaming   | 0.419 (0.409 to 0.435) | 0.598 (0.568 to 0.759) |
| ours, long polls  | 0.488 (0.476 to 0.547) | 0.935 (0.66 to 1.05)   |
| ours on SQLite    | 1.64 (1.38 to 2.24)    | 2.47 (2.2 to 3.4)      |
| ours, open_client | 0.687 (0.664 to 0.704) | 1.18 (1.16 to 1.21)    |
| bare socket       | 0.254 (0.247 to 0.267) | 0.375 (0.341 to 0.394) |
| etcd              | 1.09 (1.04 to 1.18)    | 2.25 (2.23 to 3.06)    |
| NATS              | 0.187 (0.14 to 0.197)  | 0.321 (0.217 to 0.349) |
| Ray actor         | 2.89 (2.79 to 4.4)     | 8.92 (8.28 to 9.02)    |

| Measure | Of                      | Result | Target     |     |
| ------- | ----------------------- | ------ | ---------- | --- |
| p50     | ours, streaming / etcd  | 0.386× | at most 1× | met |
| p50     | ours, long polls / etcd | 0.45×  | at most 1× | met |
| p99     | ours, streaming / etcd  | 0.266× | at most 1× | met |
| p99     | ours, long polls / etcd | 0.416× | at most 1× | met |
