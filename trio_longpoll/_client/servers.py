"""The servers that a client knows, and the requests that are not its feed."""

import secrets
import ssl
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import trio

from .._core.errors import LimitError, SourceUnavailableError
from .._core.tasks.nursery import open_hidden_nursery
from .._http.failover import Failover, Turn
from .._http.messages.bearer import encode_token
from .._http.messages.credentials import refuse_plaintext
from .._http.messages.endpoint import Endpoint
from .._http.messages.heads import Headers
from .._http.pool import Connection, ConnectionFailedError, Pool, ResponseTooLargeError
from .._wire.batches import decode_batch
from .._wire.messages import JSON, PROGRESS_OPTION, ListenRequest
from .._wire.values import BadJSONError, encode
from .replies import MAX_REPLY_BYTES, FullError, read_error

T = TypeVar("T")

#: From this length on, a request asks the server for signs of progress.
LARGE_REQUEST_BYTES = 64 * 1024


def new_feed_name() -> str:
    return secrets.token_hex(16)


class RemoteServer:
    """One URL, with a pool of connections to it. Each request has a connection to itself."""

    def __init__(self, pool: Pool, headers: Headers) -> None:
        self.pool = pool
        #: Whether it has answered since it last failed.
        self.responsive = False
        self._headers = headers

    def __str__(self) -> str:
        return str(self.pool.endpoint)

    def note_failure(self) -> None:
        """It has failed. If its machine went away, its idle connections will be silent too."""
        self.responsive = False
        self.pool.drop_idle()

    async def send(
        self,
        connection: Connection,
        method: str,
        path: str,
        body: bytes,
        *headers: tuple[bytes, bytes],
        accept: bytes = JSON,
    ) -> Connection:
        """Send a request and wait for the head of its response. Use the result with ``with``."""
        fields = [*self._headers, (b"accept", accept), *headers]
        await connection.exchange(self.pool.encode_head(method, path, fields, len(body)), body)
        self.responsive = True
        return connection

    async def probe(self, after: str | None = None, *, current: bool = False) -> bool:
        """Whether it could carry a feed now. It is asked by a poll for no keys.

        Args:
            after: A snapshot id that it must have reached.
            current: It must not be cut off from its source.
        """
        body = encode(ListenRequest(wait=0, after=after, feed=new_feed_name()))
        with suppress(ConnectionFailedError, ResponseTooLargeError, BadJSONError):
            with await self.send(await self.pool.connect(), "POST", "/v1/listen", body) as response:
                reply = await response.read(MAX_REPLY_BYTES)
            if response.status == 200:
                message = await decode_batch(reply)
                return not (current and message.stale)
        return False


class Servers:
    """The servers of one state. Requests go to one of them until it fails."""

    def __init__(
        self,
        urls: Sequence[str],
        token: str | None,
        ssl_context: ssl.SSLContext | None,
        timeout: float,
        allow_plaintext: bool,
    ) -> None:
        if not urls:
            raise ValueError("open_client needs a URL, such as 'http://127.0.0.1:7411'")
        endpoints = [Endpoint.parse(url) for url in urls]
        if not isinstance(ssl_context, ssl.SSLContext | None):
            raise TypeError(f"ssl_context must be an ssl.SSLContext, not {ssl_context!r}")
        if ssl_context is not None and not any(endpoint.tls for endpoint in endpoints):
            raise ValueError("an ssl_context is given, but no URL starts with https://")
        headers = [(b"content-type", JSON), (b"user-agent", b"trio-longpoll")]
        if token is not None:
            secret = encode_token(token, "token")
            for each in endpoints:
                refuse_plaintext(
                    "the token", each.host, tls=each.tls, allow_plaintext=allow_plaintext
                )
            headers.append((b"authorization", b"Bearer " + secret))
        pools = [Pool(each, ssl_context, connect_timeout=timeout * 0.4) for each in endpoints]
        self.all = [RemoteServer(pool, headers) for pool in pools]
        self.timeout = timeout
        #: How long a server may be silent before the others are asked as well.
        self.head_start = min(timeout / 8, 0.75)
        #: Called with a server that has left a request unanswered, and the start of its silence.
        self.on_unanswered: Callable[[RemoteServer, float], None] = lambda *_: None
        self.failover = Failover(
            self.all,
            timeout,
            name="the state server",
            persistent=False,
            on_failure=RemoteServer.note_failure,
        )

    def close(self) -> None:
        for server in self.all:
            server.pool.close()

    def others(self, server: RemoteServer) -> list[RemoteServer]:
        return [each for each in self.all if each is not server]

    async def race(
        self, servers: Sequence[RemoteServer], after: str | None = None, *, current: bool = False
    ) -> RemoteServer | None:
        """Return the first of the servers to pass its ``probe``, or None once all have failed.

        The probes overlap, so that no number of silent servers hides one that answers. Their
        starts are staggered, so that of those which answer promptly, the earliest listed wins.
        """
        send, outcomes = trio.open_memory_channel[RemoteServer | None](len(servers))

        async def probe(server: RemoteServer) -> None:
            send.send_nowait(server if await server.probe(after, current=current) else None)

        async with open_hidden_nursery() as nursery:
            running = 0
            for index, server in enumerate(servers):
                nursery.start_soon(probe, server)
                running += 1
                with trio.move_on_after(self.head_start / (len(servers) if index else 1)):
                    if (winner := await outcomes.receive()) is not None:
                        return winner
                    running -= 1
            for _ in range(running):
                if (winner := await outcomes.receive()) is not None:
                    return winner
        return None

    async def request(
        self,
        method: str,
        path: str,
        body: bytes,
        read: Callable[[Connection], Awaitable[T]],
        *,
        repeatable: bool,
        is_slow: bool = False,
    ) -> T:
        """Make a request, and ``read`` its response. It is sent again only if that is safe."""
        is_slow |= len(body) > LARGE_REQUEST_BYTES
        headers = [(b"connection", PROGRESS_OPTION)] if is_slow else []

        async def attempt(server: RemoteServer, turn: Turn) -> T:
            try:
                connection = await server.pool.connect()
                connection.on_progress, turn.sent = turn.note_progress, True
                with await server.send(connection, method, path, body, *headers) as response:
                    if response.status != 200:
                        raise await read_error(response)
                    return await read(response)
            except trio.Cancelled:
                self._report_if_silent(server, turn)
                raise
            except (ConnectionFailedError, ResponseTooLargeError) as error:
                self._report_if_silent(server, turn)
                outcome = "the outcome is unknown" if turn.sent else "nothing was applied"
                raise SourceUnavailableError(f"{error}; {outcome}", turn.sent) from None

        deadline = trio.current_time() + self.timeout
        first = self.failover.current
        if len(self.all) > 1 and not first.responsive:
            # A write that has gone to a silent server can go nowhere else, so find a live one.
            with trio.move_on_after(self.timeout / 2):
                self.failover.current = await self.race([first, *self.others(first)]) or first
        try:
            return await self.failover.ask(attempt, repeatable=repeatable, deadline=deadline)
        except SourceUnavailableError as error:
            if isinstance(error.__cause__, FullError):
                raise LimitError(str(error.__cause__)) from None
            raise

    def _report_if_silent(self, server: RemoteServer, turn: Turn) -> None:
        if trio.current_time() - turn.heard_at >= self.head_start:
            self.on_unanswered(server, turn.heard_at)
