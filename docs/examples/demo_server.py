"""The demo's server: a host, served on a free port, whose URL it prints."""

import trio

from trio_longpoll import open_host, open_server


async def main() -> None:
    async with open_host() as host, open_server(host, port=0) as server:
        print(server.url, flush=True)
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main)
