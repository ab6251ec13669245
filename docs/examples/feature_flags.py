"""Live feature flags in a Starlette app. It needs starlette and hypercorn.

    python feature_flags.py
    curl 'http://127.0.0.1:8000/checkout?user=42'
    trio-longpoll put flags/shop '{"new_checkout_percent": 100, "banner": "Sale!"}'
    curl 'http://127.0.0.1:8000/checkout?user=42'

A request reads the flags from memory, so it never waits for the server, and the app keeps the last
ones while the server is away. Without --url, the program runs a server of its own.
"""

import argparse
import logging
import signal
import zlib
from contextlib import AsyncExitStack
from functools import partial

import attrs
import hypercorn.trio
import trio
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from trio_longpoll import Value, open_client, open_host, open_server, open_value


@attrs.frozen
class Flags:
    """A published value that does not fit this class is logged, and the last good one stays."""

    new_checkout_percent: int = attrs.field(
        default=0, validator=[attrs.validators.ge(0), attrs.validators.le(100)]
    )
    banner: str | None = None
    closed: bool = False


def make_app(live: Value[Flags]) -> Starlette:
    async def checkout(request: Request) -> JSONResponse:
        flags = live.value  # Read once, so that the whole request sees one version.
        if flags.closed:
            return JSONResponse({"error": "the shop is closed"}, 503)
        # A user keeps their bucket, so raising the percentage only ever adds users.
        bucket = zlib.crc32(request.query_params.get("user", "").encode()) % 100
        version = "new" if bucket < flags.new_checkout_percent else "old"
        return JSONResponse({"checkout": version, "banner": flags.banner})

    return Starlette(routes=[Route("/checkout", checkout)])


async def main(url: str | None, port: int, state_port: int) -> None:
    async with AsyncExitStack() as stack:
        signals = stack.enter_context(trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM))
        if url is None:
            host = await stack.enter_async_context(open_host())
            url = (await stack.enter_async_context(open_server(host, port=state_port))).url
        client = await stack.enter_async_context(open_client(url))
        flags = await stack.enter_async_context(
            open_value(
                client,
                "flags/shop",
                type=Flags,
                default=Flags(),
                wait=False,  # Start on the defaults if the server is down.
                keep_on_reset=True,  # A server that restarts empty does not reopen the shop.
            )
        )

        async def stopped() -> None:
            await anext(signals)

        config = hypercorn.Config.from_mapping(bind=[f"127.0.0.1:{port}"], errorlog=None)
        serve = partial(hypercorn.trio.serve, shutdown_trigger=stopped)
        async with trio.open_nursery() as nursery:
            [address] = await nursery.start(serve, make_app(flags), config)
            print(f"The shop is at {address} and its flags are at {url}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Live feature flags in a Starlette app.")
    parser.add_argument("--url", help="a trio-longpoll server to follow")
    parser.add_argument("--port", type=int, default=8000, help="the app's port")
    parser.add_argument("--state-port", type=int, default=7411, help="that of its own server")
    options = parser.parse_args()
    logging.basicConfig()
    trio.run(main, options.url, options.port, options.state_port)
