|                         | 1 writer (a second)    | 100 writers (a second)    |
| ----------------------- | ---------------------- | ------------------------- |
| ours on SQLite          | 1,140 (995 to 1,200)   | 7,432 (4,989 to 7,646)    |
| ours on SQLite, no HTTP | 1,454 (1,454 to 1,591) | 24,859 (17,148 to 31,383) |
| etcd                    | 1,476 (1,375 to 1,480) | 6,899 (6,162 to 7,123)    |

| Measure     | Of                             | Result | Target      |        |
| ----------- | ------------------------------ | ------ | ----------- | ------ |
| 100 writers | ours on SQLite, no HTTP / etcd | 3.6×   | at least 2× | met    |
| 100 writers | ours on SQLite / etcd          | 1.08×  | at least 2× | MISSED |
