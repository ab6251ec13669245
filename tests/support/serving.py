"""Servers for tests."""

import socket
from contextlib import asynccontextmanager
from functools import partial

import hypercorn.config
import hypercorn.trio
import msgspec
import trio

from trio_longpoll import open_client, open_host, open_server
from trio_longpoll._core.tasks.nursery import open_hidden_nursery
from trio_longpoll._http.messages.endpoint import Endpoint
from trio_longpoll._http.pool import Pool
from trio_longpoll._http.sockets.network import current_network


@asynccontextmanager
async def open_served(source, server_options=None, **client_options):
    """A client of a new server of the source."""
    async with (
        open_server(source, port=0, **(server_options or {})) as server,
        open_client(server.url, **client_options) as client,
    ):
        yield client


@asynccontextmanager
async def open_hypercorn(app):
    """Serve an ASGI app on a free port, and give its URL."""
    listening = socket.create_server(("127.0.0.1", 0))
    port = listening.getsockname()[1]
    config = hypercorn.config.Config()
    config.bind = [f"fd://{listening.detach()}"]
    config.errorlog = None
    config.graceful_timeout = 0.1
    stop = trio.Event()

    async def serve(task_status):
        with trio.CancelScope(shield=True):
            await hypercorn.trio.serve(
                app, config, shutdown_trigger=stop.wait, task_status=task_status
            )

    async with open_hidden_nursery() as nursery:
        await nursery.start(serve)
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            stop.set()


class Restartable:
    """A server that a test stops and starts on one port, with the same host or a new one."""

    def __init__(self, nursery, port=7411, **options):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.host = None
        self._nursery = nursery
        self._options = options

    async def start(self, source=None, state=None, **options):
        """Serve a source, or a new host that holds a state."""
        self._stop, self._stopped = trio.Event(), trio.Event()
        options = self._options | options
        await self._nursery.start(partial(self._run, source, state, options))
        return self

    async def stop(self):
        self._stop.set()
        await self._stopped.wait()

    async def _run(self, source, state, options, task_status):
        async with open_host() as host:
            self.host = source or host
            for key, value in (state or {}).items():
                host.notify_changed({key: value})
            async with open_server(self.host, port=self.port, **options):
                task_status.started()
                await self._stop.wait()
        self._stopped.set()


class Answer:
    def __init__(self, status, headers, body):
        self.status = status
        self.headers = {name.decode(): value.decode() for name, value in headers}
        self.body = body

    @property
    def json(self):
        return msgspec.json.decode(self.body)

    @property
    def detail(self):
        assert self.headers["content-type"] == "application/problem+json"
        return self.json["detail"]


async def ask(url, method, target, body=b"", **headers):
    """One request on a connection of its own. A body that is not bytes is sent as JSON."""
    pool = Pool(Endpoint.parse(url))
    body = body if isinstance(body, bytes) else msgspec.json.encode(body)
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    try:
        with await pool.send(method, target, pairs, body) as response:
            return Answer(response.status, response.headers, await response.read(2**30))
    finally:
        pool.close()


@asynccontextmanager
async def open_raw(url, data=b""):
    """A bare connection to a server, on which some bytes have been sent."""
    endpoint = Endpoint.parse(url)
    link = await current_network.get().connect(endpoint.host, endpoint.port)
    if not isinstance(link, trio.abc.Stream):
        link = trio.SocketStream(trio.socket.from_stdlib_socket(link))
    async with link:
        await link.send_all(data)
        yield link


async def read_until(link, end=None):
    """Read until some bytes have come, or until the end of the stream."""
    data = b""
    while end is None or end not in data:
        if not (chunk := await link.receive_some()):
            assert end is None, f"the stream ended after {data!r}"
            break
        data += chunk
    return data


def stream_request(query="prefix="):
    head = f"GET /v1/listen?{query} HTTP/1.1\r\nHost: localhost\r\nAccept: text/event-stream"
    return head.encode() + b"\r\n\r\n"


async def read_batch(link):
    """Read a stream up to the end of a batch, which must be the last thing that has come."""
    return msgspec.json.decode((await read_until(link, b"}\n\n")).partition(b"data: ")[2])
