"""The replicas' app, for uvicorn and for trio. As a program, it serves that app on trio."""

import logging
import os
import sys
from pathlib import Path

import anyio
import trio

from trio_longpoll import open_client
from trio_longpoll.transports.http import serve_replica

#: By path, how many chunks a stream has, and the seconds between them.
STREAMS = {"/stream": (5, 0.05), "/minute": (60, 1)}
#: The seconds of work in a request, and in one of the flood.
WORK, LONG_WORK = 0.05, 0.5

#: Its record says nothing of these. Further requests wait, and are run even if abandoned.
_workers = anyio.Semaphore(4)


def note(number):
    with open(os.environ["DRILL_LEDGER"], "ab") as ledger:
        ledger.write(number + b"\n")


def outage():
    """What the drill has told the engines of embeddings to do: "fail", "hang" or nothing."""
    return Path(os.environ["DRILL_LEDGER"]).with_name("outage").read_text()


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
    is_embedding = scope["path"] == "/v1/embeddings"
    while is_embedding and outage() == "hang":  # noqa: ASYNC110
        await anyio.sleep(0.2)
    status = 500 if is_embedding and outage() == "fail" else 200
    if scope["path"] != "/health":
        with anyio.CancelScope(shield=True):
            async with _workers:
                await anyio.sleep(LONG_WORK if scope["path"] == "/v1/completions" else WORK)
    headers = [(b"replica", os.environ["DRILL_NAME"].encode()), (b"pid", b"%d" % os.getpid())]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    chunks, seconds = STREAMS.get(scope["path"], (0, 0))
    for _ in range(chunks):
        await send({"type": "http.response.body", "body": b".", "more_body": True})
        await anyio.sleep(seconds)
    await send({"type": "http.response.body", "body": number + body})


async def main(port, model, *urls):
    async with open_client(*urls) as client:
        record = {"id": os.environ["DRILL_NAME"], "port": int(port), "models": [model]}
        await serve_replica(client, "drill", app, **record, wait_for_source=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    trio.run(main, *sys.argv[1:])
