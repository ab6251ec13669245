"""A request as the routes see it, whichever server it came through."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar
from urllib.parse import unquote_plus, unquote_to_bytes

import trio

from .._http.heads import Headers
from .._http.links import Bytes
from .._http.refusal import Refusal
from .._wire.limits import Limits, past_limit
from .._wire.messages import JSON
from .._wire.values import decode, encode

T = TypeVar("T")

ALWAYS: Headers = ((b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff"))


class Exchange(Protocol):
    """What the routes need of a server. ``_http.exchange.Exchange`` says what each part does."""

    method: str
    path: bytes
    query: bytes
    headers: Headers
    started: bool

    @property
    def body_received(self) -> bool: ...
    async def receive_chunk(self) -> bytes: ...
    async def wait_gone(self, on_ping: Callable[[], object] | None = ...) -> None: ...
    async def respond(self, status: int, headers: Headers, *parts: Bytes) -> None: ...
    def start(self, status: int, headers: Headers, *, until_close: bool = ...) -> None: ...
    def write(self, *parts: Bytes) -> None: ...
    def send_nowait(self, data: bytes) -> bool: ...
    async def flush(self) -> None: ...
    async def finish(self) -> None: ...


class Call:
    __slots__ = ("_headers", "_limits", "exchange", "response_headers", "tail")

    def __init__(self, exchange: Exchange, limits: Limits) -> None:
        self.exchange = exchange
        #: Sent with whatever the answer is.
        self.response_headers = ALWAYS
        #: What follows the route's own part of the path, decoded.
        self.tail = ""
        self._limits = limits
        self._headers = dict(exchange.headers)

    def header(self, name: bytes) -> str | None:
        if name not in self._headers:
            return None
        if len(self._headers) == len(self.exchange.headers):  # No name is repeated.
            return self._headers[name].decode("latin-1")
        values = [value for each, value in self.exchange.headers if each == name]
        return b", ".join(values).decode("latin-1")

    def take_tail(self, route: bytes) -> None:
        try:
            self.tail = unquote_to_bytes(self.exchange.path[len(route) :]).decode()
        except UnicodeDecodeError:
            raise Refusal(400, "the path is not percent-encoded UTF-8") from None

    def query(self) -> Mapping[str, list[str]]:
        found: dict[str, list[str]] = {}
        try:
            for pair in self.exchange.query.decode().split("&"):
                name, _, value = pair.partition("=")
                values = found.setdefault(unquote_plus(name, errors="strict"), [])
                values.append(unquote_plus(value, errors="strict"))
        except UnicodeDecodeError:
            raise Refusal(400, "the query is not percent-encoded UTF-8") from None
        return found

    async def read(self, type: type[T] | Any) -> T:
        """The body as JSON, whatever its content type says: ``curl -d`` calls it a form."""
        if (self.header(b"content-encoding") or "identity").lower() != "identity":
            accepted = [(b"accept-encoding", b"identity")]
            raise Refusal(415, "a compressed body is not supported; send plain JSON", accepted)
        body = await self._read_bytes()
        try:
            return decode(body, type)
        except ValueError as error:
            cause = error if body.strip() else "it is empty"
            raise Refusal(400, f"the body is not the JSON that this route takes: {cause}") from None

    async def reply(self, message: object, status: int = 200, headers: Headers = ()) -> None:
        await self.respond(status, JSON, encode(message), b"\n", headers=headers)

    async def respond(
        self, status: int, content_type: bytes, *parts: Bytes, headers: Headers = ()
    ) -> None:
        headers = ((b"content-type", content_type), *self.response_headers, *headers)
        await self.exchange.respond(status, headers, *parts)

    async def refuse(self, refusal: Refusal) -> None:
        headers = [*refusal.headers, *self.response_headers]
        await self.exchange.respond(refusal.status, headers, refusal.body)

    async def _read_bytes(self) -> bytes:
        limits = self._limits
        declared = self.header(b"content-length") or ""
        if declared.isdecimal() and float(declared) > limits.max_request_bytes:
            raise past_limit(f"the body has {declared} bytes", "max_request_bytes", limits)
        if self.exchange.body_received:  # Most are, and need no timer.
            return await self._join_chunks()
        with trio.move_on_after(limits.request_timeout):
            return await self._join_chunks()
        raise Refusal(
            408, f"the body took longer than {limits.request_timeout:g} s (request_timeout)"
        )

    async def _join_chunks(self) -> bytes:
        chunks = []
        size = 0
        while chunk := await self.exchange.receive_chunk():
            size += len(chunk)
            if size > self._limits.max_request_bytes:
                what = f"the body has {size} bytes or more"
                raise past_limit(what, "max_request_bytes", self._limits)
            chunks.append(chunk)
        return b"".join(chunks)
