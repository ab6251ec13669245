"""A replica of the demo's service: an ASGI app, served until SIGTERM.

python demo_replica.py SERVER_URL REPLICA_ID
"""

import random
import sys
from typing import Any

import trio

from trio_longpoll import open_client, open_value
from trio_longpoll.transports.http import serve_replica


async def main(server_url: str, replica_id: str) -> None:
    async with (
        open_client(server_url) as client,
        open_value(client, "config/greeting", type=str, default="hello") as greeting,
    ):

        async def app(scope: dict[str, Any], receive: Any, send: Any) -> None:
            if scope["type"] != "http":
                return
            await trio.sleep(random.uniform(0.01, 0.03))  # The work.
            body = f"{greeting.value} from {replica_id}".encode()
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": body})

        await serve_replica(client, "greeter", app, id=replica_id, max_ongoing_requests=8, ttl=2)


if __name__ == "__main__":
    trio.run(main, sys.argv[1], sys.argv[2])
