"""Servers that know nothing of us. Each works on a few requests at a time, and queues the rest."""

import asyncio
import time

WORKERS, SECONDS = 5, 0.1

_workers = asyncio.Semaphore(WORKERS)


def wsgi(environ, start_response):
    environ["wsgi.input"].read()
    time.sleep(SECONDS)
    start_response("200 OK", [("content-length", "0")])
    return []


async def asgi(scope, receive, send):
    async with _workers:
        await asyncio.sleep(SECONDS)
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})
