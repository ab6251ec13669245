"""The same routes as an ASGI application."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import trio

from .._core.source import Source
from .._http.messages.heads import Headers
from .._http.messages.hosts import is_loopback
from .._http.messages.refusal import Refusal
from .._wire.limits import Limits
from .._wire.messages import SILENT_HEARTBEATS
from .access.tokens import Access
from .api import StateAPI
from .authorizer import Authorizer
from .call import ASGIExchange, Message, Receive, Send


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
                reason = why_refused(scope, exchange.headers)
                await api.handle(exchange, Refusal(403, reason) if reason else None)

    return app
