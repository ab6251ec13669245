|            | publish to 1,000 listeners (ms) | wake-ups (a listener) |
| ---------- | ------------------------------- | --------------------- |
| 1 key      | 22 (17.2 to 24.1)               | 1 (1 to 1)            |
| 1,000 keys | 24.9 (24 to 26.6)               | 1 (1 to 1)            |

| Measure                    | Of                 | Result       | Target               |     |
| -------------------------- | ------------------ | ------------ | -------------------- | --- |
| publish to 1,000 listeners | 1,000 keys / 1 key | 1.13×        | at most 2×           | met |
| wake-ups                   | 1,000 keys         | 1 a listener | at most 1 a listener | met |
