"""Routing with httpx, through `router.reserve`. It needs httpx.

    python httpx_routing.py

The router chooses the replica and holds its slot; httpx makes the request, with its own
authentication, redirects and decoding. The program calls two replicas while a third is listed but
dead, and ends.
"""

import json
import secrets
import socket
from collections import Counter
from typing import Any

import httpx
import trio

from trio_longpoll import (
    ReplicaBusyError,
    ReplicaUnavailableError,
    Router,
    open_host,
    open_router,
)
from trio_longpoll.transports.http import HTTPTransport, open_replica

ATTEMPTS = 5


async def get(
    router: Router[Any, Any], http: httpx.AsyncClient, path: str, params: dict[str, str]
) -> httpx.Response:
    """GET a path from some replica. `reserve` repeats nothing, so the retries are made here."""
    token = secrets.token_hex(6)  # A replica repeats it, to say that a report is its own.
    attempts_left = ATTEMPTS
    while True:
        try:
            async with router.reserve() as replica:
                # Raised inside the block, these errors tell the router to avoid the replica.
                try:
                    response = await http.get(
                        replica.address + path, params=params, headers={"replica-token": token}
                    )
                except httpx.TransportError as error:
                    raise ReplicaUnavailableError(f"{replica.address}: {error!r}") from error
                match response.headers.get("replica-report", "").split():
                    case [echo, "busy" | "draining" as state, length, *_] if echo == token:
                        raise ReplicaBusyError(int(length), draining=state == "draining")
                return response
        except (ReplicaBusyError, ReplicaUnavailableError):
            attempts_left -= 1
            if not attempts_left:
                raise


def make_app(name: str) -> Any:
    async def app(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            await trio.sleep(0.01)  # The work.
            body = json.dumps({"replica": name, "query": scope["query_string"].decode()})
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": body.encode()})

    return app


async def main() -> None:
    answered = Counter[str]()

    async def search(query: str) -> None:
        response = await get(router, http, "/search", params={"q": query})
        answered[response.raise_for_status().json()["replica"]] += 1

    async with (
        open_host() as host,
        open_replica(host, "search", make_app("a"), id="a", max_ongoing_requests=4),
        open_replica(host, "search", make_app("b"), id="b", max_ongoing_requests=4),
        # The transport is only for the router's probes, which tell it when a replica is back.
        open_router(host, "search", HTTPTransport()) as router,
        httpx.AsyncClient(trust_env=False) as http,
    ):
        with socket.socket() as dead:
            dead.bind(("127.0.0.1", 0))  # It never listens, so connections to it are refused.
            address = f"http://127.0.0.1:{dead.getsockname()[1]}"
            await host.publish({"replicas/search/c": {"address": address}})
            async with trio.open_nursery() as nursery:
                for number in range(60):
                    nursery.start_soon(search, f"query {number}")

        for id, replica in sorted(router.statistics().replicas.items()):
            print(f"{id}: {replica.state}, answered {answered[id]}")


if __name__ == "__main__":
    trio.run(main)
