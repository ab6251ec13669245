"""The transport that the gateway's routers use: HTTPTransport's connections, used in steps.

A proxy cannot know whether a response is small or a stream until its head has come, and may have to
send a request's body while it reads the response. So it holds each connection itself.
"""

import math
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from typing import Any

import trio

from .._core.arguments import check_seconds
from .._core.tasks.nursery import open_hidden_nursery
from .._http.connection import Connection, ConnectionFailedError
from .._http.credentials import refuse_plaintext
from .._http.endpoint import Endpoint
from .._http.exchange import Exchange
from .._http.heads import Headers
from .._http.pool import Pool
from .._routing.errors import ReplicaUnavailableError
from .._routing.replica import Replica
from .._routing.transport import Reply
from ..transports.http._transport import HTTPConnection, reply_of, unavailable

#: A private field of ``metadata``, in the records that the gateway makes from DNS. It has the name
#: that was looked up, which the replica's certificate must match.
SERVER_NAME = "_server_name"


class Upstream(HTTPConnection):
    """Owns the connections to one replica. Probes and reports are those of any HTTP router."""

    def __init__(self, replica_id: str, pool: Pool, authority: str) -> None:
        super().__init__(replica_id, pool, max_response_bytes=math.inf)
        self.id = replica_id
        self._path = pool.endpoint.prefix.encode()
        self._host = b"host: %b\r\n" % authority.encode()
        self._router_line = b"%b: %b\r\n" % self.token_header

    async def probe(self) -> int | None:
        """A probe that the gateway has no socket for must not take the replica out of use."""
        try:
            return await super().probe()
        except ReplicaUnavailableError as error:
            if isinstance(cause := error.__cause__, ConnectionFailedError) and cause.is_local:
                return None
            raise

    def encode_head(self, exchange: Exchange, lines: bytes, has_host: bool) -> bytes:
        target = exchange.target
        host = b"" if has_host else self._host
        parts = (exchange.method.encode(), self._path, target, host, lines, self._router_line)
        return b"%b %b%b HTTP/1.1\r\n%b%b%b\r\n" % parts

    async def take_response(
        self, connection: Connection, *, wait_for_body: bool
    ) -> "Reply[UpstreamResponse]":
        """Take in a response's head and, if asked, the start of a body of known length.

        Many servers write the head and the body apart. Waiting for the body lets us send both in
        one write, and if the replica dies in between, the request can still go elsewhere.

        Raises ReplicaBusyError for a refusal, and ConnectionFailedError for a bad response.
        """
        headers, others, contended = self.take_report(connection)
        upgrade = connection.header(b"upgrade") if connection.status == 101 else b"websocket"
        if (upgrade or b"").lower() != b"websocket":
            raise ConnectionFailedError("it switched to a protocol other than WebSocket")
        answer = UpstreamResponse(self, connection, headers, connection.body_length())
        if wait_for_body and answer.length and not connection.body_received:
            answer.first = await connection.receive_some()
        if others is not None and not connection.body_received:
            others += 1  # The replica still counts this request.
        return reply_of(answer, connection.status, others, contended)

    def lost(self, error: ConnectionFailedError) -> ReplicaUnavailableError:
        return unavailable(self.id, error)


class UpstreamTransport:
    """Makes an :class:`Upstream` for each replica."""

    def __init__(
        self,
        ssl_context: ssl.SSLContext | None,
        connect_timeout: float,
        idle_timeout: float,
        *,
        needs_tls: bool,
    ) -> None:
        if not isinstance(ssl_context, ssl.SSLContext | None):
            raise TypeError(f"replica_ssl_context must be an ssl.SSLContext, not {ssl_context!r}")
        self._ssl_context = ssl_context
        self._needs_tls = needs_tls
        self._timeouts: dict[str, Any] = {
            "connect_timeout": check_seconds(connect_timeout, "replica_connect_timeout"),
            "idle_timeout": check_seconds(idle_timeout, "replica_idle_timeout"),
        }

    @asynccontextmanager
    async def connect(self, replica: Replica, /) -> AsyncIterator[Upstream]:
        endpoint = named = Endpoint.parse(replica.address)
        if self._needs_tls:
            refuse_plaintext(
                "the replicas' key", endpoint.host, tls=endpoint.tls, allow_plaintext=False
            )
        name = replica.metadata.get(SERVER_NAME) if isinstance(replica.metadata, Mapping) else None
        if isinstance(name, str):
            named = Endpoint.parse(str(Endpoint(endpoint.tls, name, endpoint.port)))
        pool = Pool(endpoint, self._ssl_context, server_name=named.host, **self._timeouts)
        await trio.lowlevel.checkpoint()
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(pool.close_expired)
            with closing(Upstream(replica.id, pool, named.authority)) as upstream:
                yield upstream


class UpstreamResponse(trio.abc.ReceiveChannel[bytes]):
    """Owns a response whose head has come. The body is read only as it is asked for."""

    __slots__ = ("_upstream", "connection", "first", "headers", "length")

    def __init__(
        self, upstream: Upstream, connection: Connection, headers: Headers, length: int | None
    ) -> None:
        self._upstream = upstream
        self.connection = connection
        self.headers = headers
        self.length = length
        #: The start of the body, if it was read along with the head.
        self.first = b""

    async def receive(self) -> bytes:
        chunk, self.first = self.first, b""
        try:
            if chunk := chunk or await self.connection.receive_some():
                return chunk
        except ConnectionFailedError as error:
            raise self._upstream.lost(error) from error
        raise trio.EndOfChannel

    async def aclose(self) -> None:
        """The connection is closed by the request that opened it."""
        await trio.lowlevel.checkpoint()
