"""The replicas' app, for uvicorn and for trio. As a program, it serves that app on trio."""

import logging
import os
import sys

import anyio
import trio

from trio_longpoll import open_client
from trio_longpoll.transports.http import serve_replica

CHUNKS = 5

#: Its record says nothing of these. Further requests wait, and are run even if abandoned.
_workers = anyio.Semaphore(4)


def note(number):
    with open(os.environ["DRILL_LEDGER"], "ab") as ledger:
        ledger.write(number + b"\n")


async def app(scope, receive, send):
    """Echo the request's body. Note each POST in a ledger, to show that none runs twice."""
    if scope["type"] != "http":
        return
    body, more = b"", True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
        body += message.get("body", b"")
        more = message.get("more_body", False)

    number = scope["query_string"]
    if scope["method"] == "POST":
        note(number)
    if scope["path"] != "/health":
        with anyio.CancelScope(shield=True):
            async with _workers:
                await anyio.sleep(0.05)
    headers = [(b"replica", os.environ["DRILL_NAME"].encode()), (b"pid", b"%d" % os.getpid())]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if scope["path"] == "/stream":
        for _ in range(CHUNKS):
            await send({"type": "http.response.body", "body": b".", "more_body": True})
            await anyio.sleep(0.05)
    await send({"type": "http.response.body", "body": number + body})


async def main(port, *urls):
    async with open_client(*urls) as client:
        name = os.environ["DRILL_NAME"]
        await serve_replica(client, "drill", app, id=name, port=int(port), wait_for_source=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    trio.run(main, *sys.argv[1:])
