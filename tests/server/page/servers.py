"""Servers for the browser. Playwright has no trio API, so each gets a thread."""

import queue
import threading
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial

import trio

from trio_longpoll import open_client, open_host, open_server

PHONE = {"width": 360, "height": 740}


@asynccontextmanager
async def built_in(host, port=0, **options):
    async with open_server(host, port=port, **options) as server:
        yield server.url


@contextmanager
def served(state, serve=built_in, history=False, **options):
    """Give the URL of a new host, and a function that publishes to it."""
    started = queue.Queue()
    stop = trio.Event()

    async def run():
        async with open_host(history=history) as host, AsyncExitStack() as stack:
            host.notify_changed(state)
            url = await stack.enter_async_context(serve(host, **options))
            started.put((host, url, trio.lowlevel.current_trio_token()))
            await stop.wait()

    def publish(updates, **options):
        return trio.from_thread.run(partial(host.publish, updates, **options), trio_token=token)

    thread = threading.Thread(target=trio.run, args=[run], daemon=True)
    thread.start()
    host, url, token = started.get(timeout=60)
    try:
        yield url, publish
    finally:
        token.run_sync_soon(stop.set)
        thread.join()


@asynccontextmanager
async def relay_of(upstream_url, _host, port=0):
    async with open_client(upstream_url) as upstream, built_in(upstream, port) as url:
        yield url


def port_of(url):
    return int(url.rpartition(":")[2])
