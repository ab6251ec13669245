|                  | 50 at a time (a second) | one at a time, p50 (ms) |
| ---------------- | ----------------------- | ----------------------- |
| ours             | 5,686 (5,376 to 6,862)  | 0.315 (0.307 to 0.389)  |
| no router        | 6,402 (5,263 to 7,154)  | 0.292 (0.285 to 0.301)  |
| Ray Serve        | 272 (242 to 301)        | 6.18 (6.12 to 7.32)     |
| Ray Serve, tuned | 840 (829 to 848)        | 3.47 (3 to 3.93)        |

| Measure            | Of                      | Result  | Target         |        |
| ------------------ | ----------------------- | ------- | -------------- | ------ |
| 50 at a time       | ours / no router        | 0.888×  | at least 0.75× | met    |
| 50 at a time       | ours / Ray Serve        | 20.9×   | at least 10×   | met    |
| one at a time, p50 | ours / Ray Serve        | 0.051×  | at most 0.2×   | met    |
| 50 at a time       | ours / Ray Serve, tuned | 6.77×   | at least 10×   | MISSED |
| one at a time, p50 | ours / Ray Serve, tuned | 0.0907× | at most 0.2×   | met    |
