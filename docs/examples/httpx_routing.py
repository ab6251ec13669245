"""Routing with httpx. It needs httpx.

    python httpx_routing.py

httpx makes the requests, with its own authentication, redirects and decoding, and the router
chooses their replicas. The program calls two replicas while a third is listed but dead, and ends.
"""

import socket
from collections import Counter
from typing import Any

import httpx
import trio

from trio_longpoll import open_host, open_router
from trio_longpoll.httpx import RouterTransport
from trio_longpoll.transports.http import HTTPTransport, open_replica


async def app(scope: dict[str, Any], receive: Any, send: Any) -> None:
    if scope["type"] == "http":
        await trio.sleep(0.01)  # The work.
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"nothing found"})


async def main(dead_address: str) -> None:
    answered = Counter[str]()

    async def search(query: str) -> None:
        response = await http.get("/search", params={"q": query})
        answered[response.raise_for_status().extensions["replica"].id] += 1

    async with (
        open_host() as host,
        open_replica(host, "search", app, id="a", max_ongoing_requests=4),
        open_replica(host, "search", app, id="b", max_ongoing_requests=4),
        open_router(host, "search", HTTPTransport()) as router,
        httpx.AsyncClient(transport=RouterTransport(router), base_url="http://search") as http,
    ):
        await host.publish({"replicas/search/c": {"address": dead_address}})
        async with trio.open_nursery() as nursery:
            for number in range(60):
                nursery.start_soon(search, f"query {number}")

        for id, replica in sorted(router.statistics().replicas.items()):
            print(f"{id}: {replica.state}, answered {answered[id]}")


if __name__ == "__main__":
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))  # It never listens, so connections to it are refused.
        trio.run(main, f"http://127.0.0.1:{dead.getsockname()[1]}")
