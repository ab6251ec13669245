|                         | 1 writer (a second)    | 100 writers (a second)    |
| ----------------------- | ---------------------- | ------------------------- |
| ours on SQLite          | 884 (880 to 926)       | 4,831 (4,467 to 4,949)    |
| ours on SQLite, no HTTP | 1,265 (1,187 to 1,270) | 16,080 (15,590 to 17,717) |
| etcd                    | 959 (881 to 1,090)     | 4,279 (4,273 to 4,896)    |

| Measure     | Of                             | Result | Target      |        |
| ----------- | ------------------------------ | ------ | ----------- | ------ |
| 100 writers | ours on SQLite, no HTTP / etcd | 3.76×  | at least 2× | met    |
| 100 writers | ours on SQLite / etcd          | 1.13×  | at least 2× | MISSED |
