"""Opening connections to a server, keeping them between requests, and using them from tasks."""

import math
import os
import ssl
from collections.abc import Callable
from functools import cache, partial
from typing import Self

import attrs
import trio

from .._core.tasks.timers import Deadline
from .machines.client import Client, ConnectionFailedError, ResponseTooLargeError
from .messages.endpoint import Endpoint
from .messages.heads import Headers, find_header, header_lines, request_head, request_line
from .sockets.network import current_network
from .sockets.reactor import Waiters
from .sockets.tls import TLS

__all__ = ["Connection", "ConnectionFailedError", "Pool", "ResponseTooLargeError"]

#: A connection that is older is closed after its response. Only a new connection looks up the
#: host name, so steady traffic would otherwise go to the name's first address for ever.
MAX_AGE_SECONDS = 120.0
#: Every common server keeps an idle connection for at least this long. gunicorn's 2 s is the least.
SURELY_KEPT_SECONDS = 1.5
#: Some servers offer to keep a connection and then close it at once: llama.cpp after an event
#: stream, and uvicorn after Starlette's 500. So after those it rests before it is used again.
REST_SECONDS = 0.25


class Connection(Client):
    """A client machine that belongs to a pool, and its face for tasks."""

    __slots__ = ("_pool", "_waiters", "idle_since", "is_new", "on_progress", "opened_at")

    def __init__(self, pool: "Pool") -> None:
        super().__init__(pool.reactor, pool.endpoint)
        self._pool = pool
        self.opened_at = self.idle_since = pool.reactor.clock()
        #: Called after each read, and each piece sent of a large body, until ``close``.
        self.on_progress: Callable[[], object] | None = None
        self.is_new = True
        self._waiters: Waiters = []

    async def open(self) -> None:
        """Connect a new connection. What it has been told to send then goes.

        Raises:
            ConnectionFailedError: It could not be made.
        """
        pool, to, on_change = self._pool, self.endpoint, self.on_change
        self.is_new, self.on_change = False, self._wake
        try:
            with trio.move_on_after(pool.connect_timeout):
                connected = await pool.network.connect(to.host, to.port)
                if self.wire.machine is None:  # It is no longer wanted.
                    connected.close()
                    return
                self.wire.attach(connected, tls := pool.begin_tls())
                while tls and not tls.is_ready:
                    if self.wire.machine is None:
                        raise OSError(str(self.error or "it closed in the TLS handshake"))
                    await self.wire.reactor.wait(self._waiters)
                self.on_change = on_change
                return
            raise OSError(f"no answer in {pool.connect_timeout:g} s")
        except BaseException as error:
            self.abandon()
            if not isinstance(error, OSError):
                raise
            raise ConnectionFailedError(
                f"cannot connect to {to}: {describe(error)}", False
            ) from error

    async def exchange(self, head: bytes, body: bytes, limit: float = math.inf) -> Self:
        self.send(head, body, limit)
        return await self.receive_head()

    async def receive_head(self) -> Self:
        """Wait for the head of the response. Use the result with ``with``."""
        self.on_change = self._wake
        try:
            while not self.has_answer:
                await self._wait()
        except BaseException:
            self.abandon()
            raise
        return self

    async def receive_some(self) -> bytes:
        """The next part of the body, or ``b""`` at its end. No checkpoint if it is here already."""
        while not self.chunks and not self.body_received:
            await self._wait()
        return self.take_body()

    async def read(self, limit: float) -> bytes:
        """The rest of the body. Raises ResponseTooLargeError past ``limit`` bytes."""
        parts, size = [], 0
        while True:
            parts.append(part := await self.receive_some())
            if (size := size + len(part)) > limit:
                raise ResponseTooLargeError(f"{self.endpoint} sent more than {limit} bytes")
            if self.body_received:
                return b"".join(parts)

    def close(self) -> None:
        """Give the connection back if its response has come whole; else close it."""
        self.on_progress = None
        if self.is_reusable:
            if self.chunks:
                self.take_body()
            self._pool.keep(self)
        else:
            self.abandon()

    def abandon(self) -> None:
        super().abandon()
        self.wire.reactor.wake(self._waiters)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def _wait(self) -> None:
        if self.error is not None:
            error, self.error = self.error, None  # Its traceback would hold this object.
            raise error
        if self.wire.machine is None:
            raise trio.ClosedResourceError("the connection is closed")
        await self.wire.reactor.wait(self._waiters)

    def _wake(self) -> None:
        self.interim.clear()
        if self.on_progress is not None:
            self.on_progress()
        self.wire.reactor.wake(self._waiters)


class Pool:
    """The idle connections to one endpoint. It opens as many as there are requests at once.

    A request that crosses the server's close of an idle connection is lost, and may not be safe to
    repeat. So a connection is used again only well within the time that this server has been seen
    to keep one. Idle ones are closed only while some task runs ``reactor.run``.

    Args:
        idle_timeout: Connections idle for longer are closed.
        server_name: The name for TLS and for ``Host``, where the endpoint is one of its addresses.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        ssl_context: ssl.SSLContext | None = None,
        *,
        connect_timeout: float = 5.0,
        idle_timeout: float = 30.0,
        server_name: str | None = None,
    ) -> None:
        self.endpoint = endpoint
        self.connect_timeout = connect_timeout
        self.network = current_network.get()
        self.reactor = self.network.reactor()
        self._ssl_context = ssl_context
        self._idle_timeout = idle_timeout
        self._named = attrs.evolve(endpoint, host=server_name or endpoint.host)
        self.host_line = header_lines([(b"host", self._named.authority.encode())])
        self.prefix = endpoint.prefix.encode()
        #: The oldest first.
        self._idle: dict[Connection, None] = {}
        self._resting: set[Connection] = set()
        self._kept_seconds = SURELY_KEPT_SECONDS
        self._expiry = Deadline(self.reactor.timers, self._drop_expired)
        self._closed = False

    async def send(
        self, method: str, target: str, headers: Headers = (), body: bytes = b""
    ) -> Connection:
        """Send a request and wait for the head of its response. Use the result with ``with``.

        Header names are lower case. ``host`` is added if absent, and ``content-length`` always.

        Raises:
            ConnectionFailedError: No response came.
            ValueError: HTTP cannot carry the method, the target or a header.
        """
        head = self.encode_head(method, target, headers, len(body))
        return await (await self.connect()).exchange(head, body)

    def encode_head(self, method: str, target: str, headers: Headers, length: int | None) -> bytes:
        """The head of a request whose body has this length, or is chunked if that is None."""
        request_line(method, self.endpoint.prefix + target)
        host = self.host_line if find_header(headers, b"host") is None else b""
        return request_head(
            method, self.prefix + target.encode(), host + header_lines(headers), length
        )

    def take(self) -> Connection:
        """An idle connection, or else a new one, which someone must ``open``."""
        while self._idle:
            connection, _ = self._idle.popitem()
            if self.reactor.clock() - connection.idle_since > self._kept_seconds * 0.75:
                # It is too old to risk. Left open, it shows how long the server keeps one.
                self._idle[connection] = None
                break
            connection.on_change = None
            if connection.wire.is_quiet():
                return connection
            connection.abandon()
        return Connection(self)

    async def connect(self) -> Connection:
        """The first half of ``send``, for callers that must know if it got further."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if (connection := self.take()).is_new:
            await connection.open()
        return connection

    def begin_tls(self) -> TLS | None:
        # A final dot tells the resolver that a name is whole. No certificate has one.
        name = self._named.host.removesuffix(".")
        return TLS(self._ssl_context or _default_context(), name) if self.endpoint.tls else None

    def keep(self, connection: Connection, has_rested: bool = False) -> None:
        now = self.reactor.clock()
        if not has_rested:  # The server counts from its response.
            connection.idle_since = now
        if self._closed or now - connection.opened_at >= MAX_AGE_SECONDS:
            connection.abandon()
        elif (connection.is_event_stream or connection.status == 500) and not has_rested:
            self._resting.add(connection)
            connection.on_change = None
            self.reactor.timers.at(now + REST_SECONDS, partial(self._end_rest, connection))
        else:
            if not self._idle:
                self._expiry.set(now + self._idle_timeout)
            self._idle[connection] = None
            connection.on_change = partial(self._drop, connection)

    def drop_idle(self) -> None:
        while self._resting:
            self._resting.pop().abandon()
        while self._idle:
            self._idle.popitem()[0].abandon()

    def close(self) -> None:
        """Close idle connections now, and the others as their responses are closed."""
        self._closed = True
        self._expiry.close()
        self.drop_idle()

    def _end_rest(self, connection: Connection, _now: float) -> None:
        if connection in self._resting:
            self._resting.remove(connection)
            if connection.is_reusable:
                self.keep(connection, has_rested=True)

    def _drop(self, connection: Connection) -> None:
        """Drop an idle connection that either end has had enough of, and learn from its age."""
        del self._idle[connection]
        connection.abandon()
        age = self.reactor.clock() - connection.idle_since
        if age > SURELY_KEPT_SECONDS / 4:  # Else the server is more likely restarting.
            self._kept_seconds = age

    def _drop_expired(self) -> None:
        while self._idle:
            oldest = next(iter(self._idle))
            if (expiry := oldest.idle_since + self._idle_timeout) > self.reactor.clock():
                self._expiry.set(expiry)
                return
            self._drop(oldest)


def describe(error: BaseException) -> str:
    """Why a connection failed, in a few words."""
    if type(error).__module__ == "builtins" and isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)  # trio's own text repeats the address.
    return str(error) or type(error).__name__


@cache
def _default_context() -> ssl.SSLContext:
    return ssl.create_default_context()
