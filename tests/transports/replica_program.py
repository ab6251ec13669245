"""A replica process: ``replica_program.py http|grpc SERVER_URL|- ID CAPACITY PORT``.

It prints its address, then ``ran BODY ONGOING`` as it starts each request. It answers with its id
and the body; a body of ``hang`` is never answered. With ``-`` it registers nowhere that matters.
"""

import os
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial

import trio

from tests.transports.work import add_methods, read_body, respond
from trio_longpoll import open_client, open_host
from trio_longpoll.transports import grpc, http

kind, server_url, replica_id, capacity, port = sys.argv[1:]
lock = threading.Lock()
ongoing = 0


@contextmanager
def running(body):
    """Gives the seconds that the request is to take."""
    global ongoing
    with lock:
        ongoing += 1
        os.write(1, b"ran %b %d\n" % (body, ongoing))
    try:
        yield 60 if body == b"hang" else 0.01
    finally:
        with lock:
            ongoing -= 1


async def app(scope, receive, send):
    if scope["type"] == "http":
        body = await read_body(receive)
        with running(body) as seconds:
            await trio.sleep(seconds)
        await respond(send, replica_id.encode() + b":" + body)


def echo(body, context):
    with running(body) as seconds:
        time.sleep(seconds)
    return replica_id.encode() + b":" + body


async def main():
    serve, handlers = {
        "http": (http.serve_replica, app),
        "grpc": (grpc.serve_replica, partial(add_methods, unary=[echo])),
    }[kind]
    options = {"id": replica_id, "max_ongoing_requests": int(capacity), "port": int(port)}
    async with (
        open_host() if server_url == "-" else open_client(server_url) as source,
        trio.open_nursery() as nursery,
    ):
        served = await nursery.start(partial(serve, source, "work", handlers, **options))
        os.write(1, served.replica.address.encode() + b"\n")


trio.run(main)
