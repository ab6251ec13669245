"""The same routes as an ASGI application."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote_from_bytes, unquote_to_bytes

import trio

from .._core.source import Source
from .._http.messages.heads import Headers
from .._http.messages.hosts import is_loopback
from .._http.messages.refusal import Refusal
from .._http.sockets.wire import PIECE, Bytes
from .._wire.limits import Limits
from .._wire.messages import SILENT_HEARTBEATS
from .access.tokens import Access
from .api import StateAPI
from .requests.authorizer import Authorizer

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


def asgi_app(
    source: Source,
    *,
    token: str | None = None,
    read_token: str | None = None,
    access: Access | None = None,
    log_writes: bool = False,
    allow_anonymous: bool = False,
    allow_plaintext: bool = False,
    allow_origins: Iterable[str] = (),
    limits: Limits | None = None,
    heartbeat: float = 10.0,
) -> Callable[[Message, Receive, Send], Awaitable[None]]:
    """Return the routes of :func:`open_server` as an ASGI application, to serve or to mount.

    It must run in the trio run that owns the source, as under hypercorn's trio worker. The
    arguments are those of :func:`open_server`. It binds no address, so it checks each request
    from another machine instead: with no token it needs ``allow_anonymous``, and for a token that
    comes without TLS, ``allow_plaintext``. Connection limits are the ASGI server's business.
    """
    authorizer = Authorizer(token, read_token, access, allow_anonymous, allow_origins, log_writes)
    api = StateAPI(source, authorizer, limits, heartbeat)
    authorizer.check_lending(api.backend)
    api.open()

    def why_refused(scope: Message, headers: Headers) -> str | None:
        peer = scope.get("client")
        if not peer or is_loopback(peer[0]):
            return None
        if authorizer.loopback_only:
            return (
                "with no token, only this machine may call; pass a token, or allow_anonymous=True"
            )
        may_take_tokens = allow_plaintext or scope.get("scheme") == "https"
        if not (authorizer.tokenless or may_take_tokens) and b"authorization" in dict(headers):
            return "the token came unencrypted; use TLS, or give asgi_app allow_plaintext=True"
        return None

    async def app(scope: Message, receive: Receive, send: Send) -> None:
        api.backend.hub.guard.check_thread()
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await send({"type": "lifespan.shutdown.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] != "http":
            raise ValueError(f"ASGI scopes of type {scope['type']!r} are not supported")
        else:
            exchange = ASGIExchange(scope, receive, send, SILENT_HEARTBEATS * heartbeat)
            with suppress(trio.BrokenResourceError):
                if reason := why_refused(scope, exchange.headers):
                    refusal = Refusal(403, reason)
                    await exchange.respond(refusal.status, refusal.headers, refusal.body)
                else:
                    await api.handle(exchange)

    return app


class ASGIExchange:
    """An ASGI request, in the shape of the built-in server's exchange."""

    def __init__(self, scope: Message, receive: Receive, send: Send, send_timeout: float) -> None:
        self.method: str = scope["method"]
        self.path = _path_below_mount(scope)
        self.query: bytes = scope.get("query_string", b"")
        self.headers: Headers = [(name.lower(), value) for name, value in scope["headers"]]
        self.started = False
        self._receive = receive
        self._send = send
        self._send_timeout = send_timeout
        self._more_body = True
        self._head: Message | None = None
        self._unsent: list[Bytes] = []

    @property
    def body_received(self) -> bool:
        return not self._more_body

    async def receive_chunk(self) -> bytes:
        while self._more_body:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise trio.BrokenResourceError("the peer closed in the middle of its request")
            self._more_body = message.get("more_body", False)
            if chunk := message.get("body"):
                return bytes(chunk)
        return b""

    async def wait_gone(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def inform(self, status: int) -> None:
        """ASGI has no way to send an interim response."""

    async def respond(self, status: int, headers: Headers, *parts: Bytes) -> None:
        if status not in (204, 304):
            headers = [*headers, (b"content-length", b"%d" % sum(map(len, parts)))]
        self.start(status, headers)
        self.write(*parts)
        await self.finish()

    def start(self, status: int, headers: Headers, *, until_close: bool = False) -> None:
        self._head = {"type": "http.response.start", "status": status, "headers": list(headers)}
        self.started = True

    def write(self, *parts: Bytes) -> None:
        if self.method != "HEAD":
            self._unsent += parts

    async def flush(self) -> None:
        head, self._head = self._head, None
        parts, self._unsent = self._unsent, []
        if head is not None:
            await self._send_in_time(head)
        if sum(map(len, parts)) <= PIECE:
            parts = [b"".join(parts)]
        for part in parts:
            for start in range(0, len(part), PIECE):
                body = bytes(part[start : start + PIECE])
                await self._send_in_time(
                    {"type": "http.response.body", "body": body, "more_body": True}
                )

    async def finish(self) -> None:
        await self.flush()
        await self._send_in_time({"type": "http.response.body", "body": b"", "more_body": False})

    async def _send_in_time(self, message: Message) -> None:
        # ASGI servers may raise an OSError once the peer has gone.
        with trio.move_on_after(self._send_timeout), suppress(OSError):
            await self._send(message)
            return
        raise trio.BrokenResourceError("the peer has gone, or has stopped reading")


def _path_below_mount(scope: Message) -> bytes:
    # raw_path keeps bytes that are not UTF-8, but middleware that rewrites path may leave it be.
    path: bytes = scope["path"].encode(errors="replace")
    raw = unquote_to_bytes(scope.get("raw_path") or b"")
    if raw.decode(errors="replace") == scope["path"]:
        path = raw
    # Servers differ on whether the path includes root_path.
    root = scope.get("root_path", "").encode().rstrip(b"/")
    if (path + b"/").startswith(root + b"/"):
        path = path[len(root) :]
    return quote_from_bytes(path or b"/").encode()
