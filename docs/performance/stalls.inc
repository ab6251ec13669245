|                               | others wait (ms)       | the request takes (ms) |
| ----------------------------- | ---------------------- | ---------------------- |
| publish of 250,000 keys       | 1,950 (1,331 to 2,284) | 2,395 (2,104 to 2,524) |
| first sync of them            | 719 (589 to 753)       | 832 (670 to 934)       |
| publish of the longest arrays | 1,362 (1,302 to 1,881) | 1,531 (1,435 to 2,047) |
