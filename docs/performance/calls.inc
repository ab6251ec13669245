|                  | 50 at a time (a second) | one at a time, p50 (ms) |
| ---------------- | ----------------------- | ----------------------- |
| ours             | 4,961 (4,915 to 6,288)  | 0.338 (0.324 to 0.359)  |
| no router        | 6,823 (6,161 to 7,117)  | 0.258 (0.254 to 0.286)  |
| Ray Serve        | 382 (324 to 387)        | 5.74 (5.03 to 5.95)     |
| Ray Serve, tuned | 833 (684 to 921)        | 2.42 (2.15 to 2.88)     |

| Measure            | Of                      | Result  | Target         |        |
| ------------------ | ----------------------- | ------- | -------------- | ------ |
| 50 at a time       | ours / no router        | 0.727×  | at least 0.75× | MISSED |
| 50 at a time       | ours / Ray Serve        | 13×     | at least 10×   | met    |
| one at a time, p50 | ours / Ray Serve        | 0.0589× | at most 0.2×   | met    |
| 50 at a time       | ours / Ray Serve, tuned | 5.95×   | at least 10×   | MISSED |
| one at a time, p50 | ours / Ray Serve, tuned | 0.14×   | at most 0.2×   | met    |
