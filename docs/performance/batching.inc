|            | publish to 1,000 listeners (ms) | wake-ups (a listener) |
| ---------- | ------------------------------- | --------------------- |
| 1 key      | 20.1 (16.5 to 28.7)             | 1 (1 to 1)            |
| 1,000 keys | 24.1 (22.7 to 35.7)             | 1 (1 to 1)            |

| Measure                    | Of                 | Result       | Target               |     |
| -------------------------- | ------------------ | ------------ | -------------------- | --- |
| publish to 1,000 listeners | 1,000 keys / 1 key | 1.2×         | at most 2×           | met |
| wake-ups                   | 1,000 keys         | 1 a listener | at most 1 a listener | met |
