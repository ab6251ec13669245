|                               | others wait (ms)       | the request takes (ms) |
| ----------------------------- | ---------------------- | ---------------------- |
| publish of 250,000 keys       | 1,820 (1,142 to 2,039) | 2,206 (1,943 to 2,226) |
| first sync of them            | 711 (645 to 932)       | 856 (826 to 1,080)     |
| publish of the longest arrays | 1,274 (1,125 to 1,788) | 1,482 (1,321 to 1,991) |
