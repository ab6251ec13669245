"""A FastAPI app that reads a flag, calls the service `search`, and is itself a replica of `shop`.

    trio-longpoll serve &
    python fastapi_shop.py 8001

On SIGTERM it deregisters, refuses new requests, finishes those under way, and only then closes its
port. For `search`, run the tutorial's replica under that name.
"""

import asyncio
import sys

import uvicorn
from fastapi import FastAPI

from trio_longpoll import Replica, aio
from trio_longpoll.transports.http import HTTPTransport, ReplicaMiddleware, Request

port = int(sys.argv[1])
api = FastAPI()
app = ReplicaMiddleware(api)


@api.get("/")
async def home() -> object:
    found = await api.state.search.call(Request("GET", "/"), timeout=5)
    return {"banner": api.state.banner.value, "found": found.body}


class Server(uvicorn.Server):
    async def main_loop(self) -> None:
        # uvicorn calls this once the port is open. Its own returns on SIGTERM.
        replica = Replica(f"shop-{port}", f"http://127.0.0.1:{port}")
        async with (
            aio.open_client("http://127.0.0.1:7411") as client,
            aio.open_value(client, "banner", default="") as api.state.banner,
            aio.open_router(client, "search", HTTPTransport()) as api.state.search,
        ):
            async with aio.register(client, "shop", replica):
                await super().main_loop()

            app.drain()
            await asyncio.sleep(1)  # Routers that have not heard yet are refused, and go elsewhere.
            while app.queue_length:  # noqa: ASYNC110
                await asyncio.sleep(0.1)


Server(uvicorn.Config(app, port=port)).run()
