"""The router's end."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import TypeVar, final

import trio

from ..._core.arguments import check_seconds
from ..._http.connection import Connection, ConnectionFailedError, ResponseTooLargeError
from ..._http.credentials import is_secret_name, refuse_plaintext, secret_parameter
from ..._http.endpoint import Endpoint
from ..._http.heads import HOP_BY_HOP, end_to_end, find_header, header_lines
from ..._http.pool import Pool
from ..._routing.errors import ReplicaUnavailableError
from ..._routing.replica import Replica, check_count
from ..._routing.transport import Reply, StreamingConnection
from .._background import Background
from .._reports import new_token, read_report
from ._messages import Request, Response, parsed_headers
from ._names import IDLE_SECONDS, PROBE_PATH, REPORT_HEADER, TOKEN_HEADER

T = TypeVar("T")

#: Left out of requests, so that one that came from elsewhere can be passed on as it is.
_OWN_HEADERS = HOP_BY_HOP | {b"content-length", b"expect", TOKEN_HEADER}

# OPTIONS, so that a server that knows nothing of probes does no work for one.
_PROBE = Request("OPTIONS", PROBE_PATH)


@final
class HTTPTransport:
    """Reaches replicas over HTTP/1.1, on keep-alive connections.

    Addresses are ``http://`` or ``https://`` URLs, and may end in a path. A call takes a
    :class:`Request` and returns a :class:`Response` of any status; 5xx counts as a failure of the
    replica. A stream gives the body as ``bytes``, and its ``head`` is a response with no body.
    Cancelling a call closes its connection, which is how the replica learns of it.

    Args:
        ssl_context: For ``https://`` addresses. The default trusts the system's authorities.
        allow_plaintext: Send credentials, such as ``Authorization``, ``Cookie`` or ``X-API-Key``,
            to ``http://`` addresses of other machines. Without this, such a call raises
            :exc:`ValueError`, and nothing is sent.
        connect_timeout: Seconds after which a replica that takes no connection is unavailable.
        idle_timeout: Seconds after which an idle connection is closed. Keep it below the
            replicas' own, so that no request crosses a replica's close on the wire.
        max_response_bytes: Past it, a call raises :exc:`ResponseTooLargeError`. A stream may be of
            any length.
    """

    def __init__(
        self,
        *,
        ssl_context: ssl.SSLContext | None = None,
        allow_plaintext: bool = False,
        connect_timeout: float = 5,
        idle_timeout: float = IDLE_SECONDS,
        max_response_bytes: int = 64 * 2**20,
    ) -> None:
        if not isinstance(ssl_context, ssl.SSLContext | None):
            raise TypeError(f"ssl_context must be an ssl.SSLContext, not {ssl_context!r}")
        self._ssl_context = ssl_context
        self._allow_plaintext = allow_plaintext
        self._connect_timeout = check_seconds(connect_timeout, "connect_timeout")
        self._idle_timeout = check_seconds(idle_timeout, "idle_timeout")
        self._max_response_bytes = check_count(max_response_bytes, "max_response_bytes", 1)

    @asynccontextmanager
    async def connect(
        self, replica: Replica, /
    ) -> AsyncIterator[StreamingConnection[Request, Response, bytes]]:
        """Hold a pool of connections to a replica, which are opened as calls need them.

        Raises:
            ValueError: The replica's address is not a URL.
        """
        pool = Pool(
            Endpoint.parse(replica.address),
            self._ssl_context,
            connect_timeout=self._connect_timeout,
            idle_timeout=self._idle_timeout,
        )
        await trio.lowlevel.checkpoint()
        async with Background() as background:
            background.start_soon(pool.close_expired, name="close idle HTTP connections")
            connection = HTTPConnection(
                replica.id, pool, self._max_response_bytes, self._allow_plaintext
            )
            with closing(connection):
                yield connection


class HTTPConnection:
    """Owns a router's pool for one replica, and the token by which it knows its reports."""

    def __init__(
        self, replica_id: str, pool: Pool, max_response_bytes: float, allow_plaintext: bool = False
    ) -> None:
        self._replica_id = replica_id
        self.pool = pool
        self._limit = max_response_bytes
        self._allow_plaintext = allow_plaintext
        self._token = new_token()
        self.token_header = (TOKEN_HEADER, self._token.encode())
        self._token_line = header_lines([self.token_header])
        #: Those on which a task is waiting for a response.
        self._awaited: set[Connection] = set()
        self._closed = False

    def close(self) -> None:
        """End the calls under way too, with :exc:`trio.ClosedResourceError`."""
        self._closed = True
        self.pool.close()
        for connection in self._awaited:
            connection.abandon()

    async def call(self, request: Request, /) -> Reply[Response]:
        try:
            with await self._send(request) as answer:
                headers, queue_length, contended = self.take_report(answer)
                self._awaited.add(answer)
                try:
                    body = await answer.read(self._limit)
                finally:
                    self._awaited.remove(answer)
        except ConnectionFailedError as error:
            raise unavailable(self._replica_id, error) from error
        response = Response(answer.status, parsed_headers(headers), body)
        return reply_of(response, response.status, queue_length, contended)

    async def probe(self) -> int | None:
        try:
            try:
                answer = await self._send(_PROBE)
            except ConnectionFailedError as error:
                if not error.sent:
                    raise
                # The fault may be one old connection's, and a probe is safe to repeat.
                self.pool.drop_idle()
                answer = await self._send(_PROBE)
        except ConnectionFailedError as error:
            raise unavailable(self._replica_id, error) from error
        with answer:
            _, queue_length, _ = self.take_report(answer)
            # The head has said it all. The body is read only to keep the connection.
            with trio.move_on_after(0.1), suppress(ConnectionFailedError, ResponseTooLargeError):
                await answer.read(65536)
        return queue_length

    @asynccontextmanager
    async def stream(
        self, request: Request, /
    ) -> AsyncIterator[Reply[trio.abc.ReceiveChannel[bytes]]]:
        try:
            answer = await self._send(request)
        except ConnectionFailedError as error:
            raise unavailable(self._replica_id, error) from error
        with closing(ResponseBody(self._replica_id, answer)) as body:
            headers, others, contended = self.take_report(answer)
            body.head = Response(answer.status, parsed_headers(headers))
            length = None if others is None else others + 1
            yield reply_of(body, answer.status, length, contended)

    async def _send(self, request: Request) -> Connection:
        if not isinstance(request, Request):
            raise TypeError(
                "HTTPTransport takes a trio_longpoll.transports.http.Request, such as "
                f"Request('GET', '/'), not {type(request).__module__}.{type(request).__name__}"
            )
        head = self._encode_head(request)
        connection = await self.pool.connect()
        if self._closed:
            connection.link.close()
            raise trio.ClosedResourceError(f"the connection to {self._replica_id!r} is closed")
        self._awaited.add(connection)
        try:
            return await connection.exchange(head, request.body, self._limit)
        finally:
            self._awaited.remove(connection)

    def _encode_head(self, request: Request) -> bytes:
        """A request has checked itself when it was made, so nothing is checked again here."""
        lines, has_host = self._token_line, False
        if name := secret_parameter(request.target):
            self._refuse_plaintext(f"the parameter {name!r}")
        if request.headers.raw:
            given = end_to_end(request.headers.raw, _OWN_HEADERS)
            if name := next(filter(is_secret_name, (each.decode() for each, _ in given)), None):
                self._refuse_plaintext(f"the header {name!r}")
            lines += b"".join([b"%b: %b\r\n" % header for header in given])
            has_host = find_header(given, b"host") is not None
        return self.pool.assemble_head(
            request.method, request.target, lines, has_host, len(request.body)
        )

    def _refuse_plaintext(self, secret: str) -> None:
        to = self.pool.endpoint
        refuse_plaintext(secret, to.host, tls=to.tls, allow_plaintext=self._allow_plaintext)

    def take_report(self, answer: Connection) -> tuple[list[tuple[bytes, bytes]], int | None, bool]:
        """The headers without the report, and the queue length and contention that it gives.

        Raises ReplicaBusyError if the report is a refusal.
        """
        headers = []
        queue_length, contended = None, False
        for header in answer.headers:
            if header[0] != REPORT_HEADER:
                headers.append(header)
            elif report := read_report(header[1].decode("latin-1"), self._token):
                state, queue_length, contended = report
                if answer.status == 503:
                    if state == "draining":
                        self.pool.drop_idle()  # The replica waits for that before it exits.
                    report.raise_if_refused()
        return headers, queue_length, contended


class ResponseBody(trio.abc.ReceiveChannel[bytes]):
    """Owns a streamed response's connection, and reads the body only as it is asked for."""

    head: Response

    def __init__(self, replica_id: str, answer: Connection) -> None:
        self._replica_id = replica_id
        # None once closed: the connection may by then carry another request.
        self._answer: Connection | None = answer

    async def receive(self) -> bytes:
        await trio.lowlevel.checkpoint()
        if self._answer is None:
            raise trio.ClosedResourceError("this stream is closed")
        try:
            chunk = await self._answer.receive_some()
        except ConnectionFailedError as error:
            raise unavailable(self._replica_id, error) from error
        if not chunk:
            raise trio.EndOfChannel
        return chunk

    def close(self) -> None:
        if self._answer is not None:
            self._answer.close()
            self._answer = None

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()


def unavailable(replica_id: str, error: ConnectionFailedError) -> ReplicaUnavailableError:
    return ReplicaUnavailableError(f"replica {replica_id!r}: {error}", maybe_ran=error.sent)


def reply_of(value: T, status: int, queue_length: int | None, contended: bool) -> Reply[T]:
    """Say what a status means for the router."""
    if status < 400:
        return Reply(value, queue_length, False, contended)
    return Reply(value, queue_length, status >= 500, contended, status in (429, 503), status < 500)
