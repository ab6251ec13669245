"""The built-in server."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from typing import final

from .._core.listening.hub import Hub
from .._core.source import Source
from .._core.tasks.guard import refuse_asyncio
from .._core.tasks.nursery import open_hidden_nursery
from .._http.exchange import Exchange
from .._http.messages.credentials import asks_for_certificates, refuse_plaintext
from .._http.messages.hosts import is_loopback
from .._http.server import HTTPServer, ServerSettings, open_http_server
from .._wire.limits import Limits
from .._wire.messages import SILENT_HEARTBEATS
from .access.tokens import Access
from .api import StateAPI
from .authorizer import Authorizer


@final
class Server:
    """A running server, made by :func:`open_server`."""

    def __init__(self, http: HTTPServer) -> None:
        self._http = http

    def __repr__(self) -> str:
        return f"<trio_longpoll.Server at {self.url}>"

    @property
    def url(self) -> str:
        """What to pass to :func:`open_client`. For a bind to all addresses, it is loopback's."""
        return self._http.url

    @property
    def port(self) -> int:
        """The port that it listens on."""
        return self._http.endpoint.port


@asynccontextmanager
async def open_server(
    source: Source,
    *,
    bind: str = "127.0.0.1",
    port: int = 7411,
    token: str | None = None,
    read_token: str | None = None,
    access: Access | None = None,
    log_writes: bool = False,
    ssl_context: ssl.SSLContext | None = None,
    allow_anonymous: bool = False,
    allow_plaintext: bool = False,
    allow_origins: Iterable[str] = (),
    limits: Limits | None = None,
    heartbeat: float = 10.0,
) -> AsyncIterator[Server]:
    """Serve a source over HTTP for the length of an ``async with`` block.

    Serving a :class:`Client` makes a relay, and that client mirrors every key from then on.
    Leaving the block tells waiting callers so, and gives requests under way a second to finish.

    Args:
        bind: The address to listen on. Any but loopback needs a token and an ``ssl_context``.
        port: 0 picks a free one; see :attr:`Server.url`.
        token: Allows reading and writing.
        read_token: Allows reading. With no ``token`` beside it, no caller can write.
        access: Named tokens, each limited to some prefixes. They work beside those two.
        log_writes: Log each write, with its token's name and its keys but no values, at level INFO
            to the logger ``trio_longpoll.writes``.
        ssl_context: Serve HTTPS. The context also decides about client certificates.
        allow_anonymous: With no token, serve any address and any host name all the same, and
            serve a source that has credentials of its own, which every caller can then use.
        allow_plaintext: Take tokens from other machines without TLS, as on a network that you
            trust, or behind a proxy that ends TLS.
        allow_origins: The web origins whose pages may call (CORS), or ``"*"`` among them for all.
        heartbeat: Seconds between signs of life on a stream. Both ends give up after three.

    Raises:
        OSError: The port is in use, or the address is not this machine's.
        TypeError, ValueError: An argument is wrong, or JSON cannot hold a value of the source.
    """
    refuse_asyncio()
    authorizer = Authorizer(token, read_token, access, allow_anonymous, allow_origins, log_writes)
    api = StateAPI(source, authorizer, limits, heartbeat)
    if authorizer.loopback_only and isinstance(bind, str) and not is_loopback(bind):
        raise ValueError(
            f"binding {bind!r} with no token would let anyone on the network read and write; "
            "pass a token, or allow_anonymous=True"
        )
    if not authorizer.tokenless and isinstance(bind, str):
        tls = ssl_context is not None
        refuse_plaintext("callers' tokens", bind, tls=tls, allow_plaintext=allow_plaintext)
    if not asks_for_certificates(ssl_context):
        authorizer.check_lending(api.backend)
    settings = ServerSettings(
        ssl_context=ssl_context,
        max_connections=api.limits.max_connections,
        head_timeout=api.limits.request_timeout,
        send_timeout=SILENT_HEARTBEATS * heartbeat,
    )

    def handle(exchange: Exchange) -> Awaitable[None]:
        return api.handle(exchange, exchange.connection.no_room)

    async with (
        open_http_server(handle, bind, port, settings) as http,
        open_hidden_nursery() as nursery,
    ):
        try:
            api.open()
            nursery.start_soon(_fail_with, api.backend.hub)
            yield Server(http)
        finally:
            api.close()


async def _fail_with(hub: Hub) -> None:
    """A server whose source has failed for good must not go on as if nothing had happened."""
    await hub.failed.wait()
    assert hub.failure is not None
    raise hub.raising(hub.failure)
