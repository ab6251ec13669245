"""A gateway in front of scripted replicas, and callers that speak bare HTTP."""

import json
from contextlib import AsyncExitStack, asynccontextmanager

import attrs
import h11
import trio.testing

from tests.support.serving import open_raw
from trio_longpoll import Replica, open_gateway, open_host
from trio_longpoll._http.messages.heads import find_header
from trio_longpoll._http.server import ServerSettings, open_http_server
from trio_longpoll._routing.replica import to_record


@attrs.define
class Message:
    """A request that a replica got, or a response that a caller got."""

    first: object
    headers: list
    body: bytes = b""
    interim: list = attrs.Factory(list)

    @property
    def status(self):
        return self.first

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.status, self.json.get("error", self.json)["code"]

    def all(self, name):
        return [value.decode() for each, value in self.headers if each == name.encode()]


async def read_all(exchange):
    parts = []
    while part := await exchange.receive_chunk():
        parts.append(part)
    return b"".join(parts)


async def echo(exchange):
    await exchange.respond(200, [], await read_all(exchange))


async def hang(exchange):
    await exchange.wait_gone()


async def die(exchange):
    """Returning with no response closes the connection."""
    await read_all(exchange)


async def refuse(exchange):
    report = find_header(exchange.headers, b"replica-token") + b" busy 5"
    await exchange.respond(503, [(b"replica-report", report)])


async def list_models(exchange, serves):
    if isinstance(serves, int):
        await exchange.respond(serves, [])
        return
    models = [{"id": name, "object": "model", "max_model_len": 4096} for name in serves]
    await exchange.respond(200, [], json.dumps({"object": "list", "data": models}).encode())


def sending(data):
    async def handler(exchange):
        exchange.connection.wire.write(data)
        await exchange.wait_gone()

    return handler


def in_turn(*handlers):
    """One handler for several replicas: each request meets the next, and the last one stays."""
    left = list(handlers)

    async def handle(exchange):
        await (left.pop(0) if len(left) > 1 else left[0])(exchange)

    return handle


class Rig:
    def __init__(self, host, stack):
        self.host = host
        #: (replica id, Message) for each request but the probes.
        self.seen = []
        self.running = 0
        self.serves = {}
        self._stack = stack

    async def add(self, id, handler, service="s", path="", serves=None, **fields):
        """``serves`` is what it tells a gateway that asks for its models: a list, or a status."""

        async def handle(exchange):
            if exchange.path.endswith(b"/_replica/probe"):
                await exchange.respond(404, [])
                return
            if exchange.path.endswith(b"/v1/models") and b"via" not in exchange.named:
                await list_models(exchange, self.serves[id] or 404)
                return
            target = exchange.path + (b"?" + exchange.query if exchange.query else b"")
            self.seen.append((id, Message((exchange.method, target), exchange.headers)))
            self.running += 1
            try:
                await handler(exchange)
            finally:
                self.running -= 1

        self.serves[id] = serves
        serving = open_http_server(handle, "127.0.0.1", 0, ServerSettings(send_timeout=1e6))
        server = await self._stack.enter_async_context(serving)
        await self.list(id, f"{server.endpoint}{path}", service, **fields)

    async def list(self, id, address, service="s", **fields):
        record = to_record(Replica(id, address, **fields))
        await self.host.publish({f"replicas/{service}/{id}": record})
        await trio.testing.wait_all_tasks_blocked()

    @property
    def last(self):
        return self.seen[-1][1]

    @property
    def statistics(self):
        return self.gateway.statistics()["s"]

    def connect(self, data=b""):
        return open_raw(self.gateway.url, data)

    async def send(self, data):
        async with self.connect(data) as link:
            return await read_response(link, data.partition(b" ")[0])

    async def post(self, target, document, *headers):
        return await self.call("POST", target, headers, json.dumps(document).encode())

    async def call(self, method="GET", target="/", headers=(), body=None):
        return await self.send(request(method, target, headers, body))


def request(method="GET", target="/", headers=(), body=None):
    lines = [f"{method} {target} HTTP/1.1", "Host: front.localhost", *headers]
    if body is not None:
        lines.append(f"Content-Length: {len(body)}")
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + (body or b"")


def chunked(*parts):
    return b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts)


async def read_response(link, method=b"GET"):
    """Parsed by h11, which shares no code with the gateway."""
    parser = h11.Connection(h11.CLIENT)
    parser.send(h11.Request(method=method, target="/", headers=[("host", "h")]))
    response, parts = Message(0, []), []
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            parser.receive_data(await link.receive_some())
        elif isinstance(event, h11.InformationalResponse):
            response.interim.append(Message(event.status_code, list(event.headers)))
        elif isinstance(event, h11.Response):
            response.first, response.headers = event.status_code, list(event.headers)
        else:
            parts.append(event.data)
    response.body = b"".join(parts)
    return response


@asynccontextmanager
async def open_rig(*handlers, routes=None, fields=None, **options):
    """The replicas are called a, b and so on."""
    async with open_host() as host, AsyncExitStack() as stack:
        rig = Rig(host, stack)
        for id, handler in zip("abcdef", handlers, strict=False):
            await rig.add(id, handler, **(fields or {}))
        rig.gateway = await stack.enter_async_context(
            open_gateway(host, routes or {"/": "s"}, port=0, **options)
        )
        yield rig
