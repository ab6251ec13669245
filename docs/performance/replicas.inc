|                 | a call (µs)         | a change and a call (µs) |
| --------------- | ------------------- | ------------------------ |
| 10 replicas     | 25.7 (23.3 to 29.9) | 397 (384 to 546)         |
| 10,000 replicas | 37.1 (29.6 to 49.3) | 495 (485 to 496)         |

| Measure             | Of                            | Result | Target       |     |
| ------------------- | ----------------------------- | ------ | ------------ | --- |
| a call              | 10,000 replicas / 10 replicas | 1.44×  | at most 1.5× | met |
| a change and a call | 10,000 replicas / 10 replicas | 1.25×  | at most 1.5× | met |
