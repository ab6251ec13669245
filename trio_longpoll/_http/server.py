"""Accepting connections, and handing each request on them to a handler."""

import contextvars
import logging
import math
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from selectors import EVENT_READ
from typing import Any

import attrs
import trio

from .._core.arguments import check_count
from .._core.tasks.nursery import open_hidden_nursery
from .._core.tasks.timers import Deadline
from .exchange import Exchange, Handler
from .machines.server import Connection, Head, Request
from .messages.endpoint import Endpoint
from .messages.known import KnownHeads
from .messages.refusal import Refusal
from .sockets.network import OUT_OF_SOCKETS, current_network
from .sockets.tls import TLS

logger = logging.getLogger("trio_longpoll.http")

#: How many waiting connections are accepted before other sockets get a turn.
ACCEPT_BURST = 64


@attrs.frozen(kw_only=True)
class ServerSettings:
    """How a server listens, and its limits."""

    ssl_context: ssl.SSLContext | None = None
    #: A connection past this is kept for one request, whose ``connection.no_room`` is then set.
    max_connections: float = math.inf
    #: For the head of a request, from its first byte. Time limits on bodies are the handler's.
    head_timeout: float = 30.0
    #: Longer than the 60 s for which proxies commonly keep a connection, so that they close first.
    idle_timeout: float = 75.0
    send_timeout: float = 30.0
    #: How long requests under way get to finish once the block is left.
    grace: float = 1.0


class HTTPServer:
    """A listening socket, and the connections that it has accepted."""

    _nursery: trio.Nursery

    def __init__(
        self,
        listening: socket.socket,
        handle: Callable[[Any], None],
        request_type: type[Request],
        settings: ServerSettings,
    ) -> None:
        self.endpoint = Endpoint(settings.ssl_context is not None, *listening.getsockname()[:2])
        self.reactor = current_network.get().reactor()
        # Any task may be running the reactor, and a request must not see that one's context.
        self._context = contextvars.copy_context()
        self._handle, self.request_type = handle, request_type
        # A handler on a task is given each request's own headers, so it has no use for this.
        self.known_heads = KnownHeads[Head]() if request_type is Request else None
        self.head_timeout, self.idle_timeout = settings.head_timeout, settings.idle_timeout
        #: While it drains it serves as ever, but each response ends its connection. A caller is
        #: told of that close, whereas the close of an idle connection may cross its next request.
        self.is_draining = self.is_stopping = False
        self.machines: set[Any] = set()
        self.idle: dict[Connection, None] = {}
        #: Those that are open, taken over or not.
        self.connections = 0
        #: Called whenever the last connection has closed.
        self.on_empty: Callable[[], object] | None = None
        self._listening = listening
        self._settings = settings
        self._is_failing = False
        self._retry = Deadline(self.reactor.timers, self._listen)
        self._done = trio.Event()
        # Shielded, so that a cancelled block still gives its requests their grace.
        self._scope = trio.CancelScope(shield=True)
        self._on_close = self._count_close  # Bound once, and not for each connection.

    @property
    def url(self) -> str:
        """For a bind to all addresses, it is loopback's."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.endpoint.host, self.endpoint.host)
        return str(attrs.evolve(self.endpoint, host=host))

    def handle(self, request: Request) -> None:
        self._context.run(self._handle, request)

    def start_soon(self, work: Callable[..., Awaitable[object]], *arguments: object) -> None:
        """Start a task for a request. Like the connections, it gets the grace at the end."""
        self.reactor.has_work_for_tasks = True
        self._context.copy().run(self._nursery.start_soon, work, *arguments)

    async def run(self) -> None:
        try:
            with self._scope:
                async with open_hidden_nursery() as lent, trio.open_nursery() as self._nursery:
                    lent.start_soon(self.reactor.run)
                    if not self.is_stopping:
                        self._listen()
                    await self._done.wait()
        finally:
            for connection in list(self.machines):
                connection.close()

    def stop(self) -> None:
        if self.is_stopping:
            return
        self.is_draining = self.is_stopping = True
        self._retry.close()
        self.reactor.watch(self._listening.fileno(), 0, self)
        self._listening.close()
        self._scope.deadline = trio.current_time() + self._settings.grace
        while self.make_room():
            pass
        if not self.machines:
            self._done.set()

    def forget_heads(self) -> None:
        """Have the handler judge every head anew."""
        self.known_heads = self.known_heads and KnownHeads()

    def cut_connections(self) -> None:
        """End the requests under way at once, with no grace."""
        self._scope.cancel()

    def make_room(self) -> bool:
        """Close the connection that has waited longest for a request, if there is one."""
        if has_idle := bool(self.idle):
            next(iter(self.idle)).close(cleanly=True)
        return has_idle

    def forget(self, machine: Any) -> None:
        self.machines.discard(machine)
        self.idle.pop(machine, None)
        if self.is_stopping and not self.machines:
            self._done.set()

    def on_ready(self, events: int) -> None:
        for count in range(ACCEPT_BURST):
            try:
                self._admit(*self._listening.accept())
                self._is_failing = False
            except BlockingIOError:
                return
            except ConnectionAbortedError:  # A caller has left already.
                continue
            except OSError as error:
                # With no descriptor left, this fails whether or not a caller is waiting.
                if not count and not (error.errno in OUT_OF_SOCKETS and self.make_room()):
                    self.fail(repr(error))
                return

    def fail(self, reason: str) -> None:
        """Most often descriptors or memory have run out, until connections end."""
        if not self._is_failing:
            logger.error("cannot accept connections for now: %s", reason)
        self._is_failing = True
        self.reactor.watch(self._listening.fileno(), 0, self)
        self._retry.set(self.reactor.clock() + 0.1)

    def _listen(self) -> None:
        self.reactor.watch(self._listening.fileno(), EVENT_READ, self)

    def _admit(self, accepted: socket.socket, peer: tuple[str, int]) -> None:
        settings = self._settings
        try:
            accepted.setblocking(False)
            tls = TLS(settings.ssl_context) if settings.ssl_context else None
            connection = Connection(self, peer[:2], settings.send_timeout)
            connection.wire.attach(accepted, tls)
        except BaseException:
            accepted.close()
            raise
        self.connections += 1
        connection.wire.on_close = self._on_close
        if self.connections > settings.max_connections:
            detail = f"the server is at its limit of {settings.max_connections} connections"
            connection.no_room = Refusal(503, f"{detail} (max_connections)", code="limit")
        connection.start()

    def _count_close(self) -> None:
        self.connections -= 1
        if not self.connections and self.on_empty is not None:
            self.on_empty()


@asynccontextmanager
async def open_listener(
    handle: Callable[[Any], None],
    bind: str,
    port: int,
    settings: ServerSettings,
    request_type: type[Request] = Request,
) -> AsyncIterator[HTTPServer]:
    """Serve until the block ends; then close idle connections and let the others finish.

    ``handle`` is synchronous, and is given each request as its head comes.

    Raises:
        OSError: The address cannot be listened on.
    """
    if not isinstance(bind, str) or not bind:
        raise ValueError(f"bind must be an address such as '127.0.0.1' or '0.0.0.0', not {bind!r}")
    check_count(port, "port", 0, 65535)
    if not isinstance(settings.ssl_context, ssl.SSLContext | None):
        raise TypeError(f"ssl_context must be an ssl.SSLContext, not {settings.ssl_context!r}")
    listening = await current_network.get().listen(bind, port, settings.send_timeout)
    server = HTTPServer(listening, handle, request_type, settings)
    async with open_hidden_nursery() as nursery:
        nursery.start_soon(server.run)
        try:
            yield server
        finally:
            server.stop()


def open_http_server(
    handler: Handler, bind: str, port: int, settings: ServerSettings
) -> AbstractAsyncContextManager[HTTPServer]:
    """Like ``open_listener``, with a task for each request, in a copy of the opener's context."""

    def start(exchange: Exchange) -> None:
        exchange.connection.server.start_soon(exchange.run, handler)

    return open_listener(start, bind, port, settings, Exchange)
