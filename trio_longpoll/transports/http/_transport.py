"""The router's end."""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing, suppress
from typing import TypeVar, final

import trio

from ..._core.arguments import check_count, check_seconds
from ..._http.machines.client import Head
from ..._http.messages.credentials import is_secret_name, refuse_plaintext, secret_parameter
from ..._http.messages.endpoint import Endpoint
from ..._http.messages.heads import HOP_BY_HOP, end_to_end, find_header, header_lines
from ..._http.messages.known import KnownHeads
from ..._http.pool import Connection, ConnectionFailedError, Pool, ResponseTooLargeError
from ..._routing.discovery.naming import SERVER_NAME
from ..._routing.errors import ReplicaUnavailableError
from ..._routing.replica import Replica
from ..._routing.transport import Reply, StreamingConnection
from .._background import in_background
from .._protocol import new_token, read_report
from ._messages import Request, Response, parsed_headers
from ._names import IDLE_SECONDS, PROBE_PATH, REPORT_HEADER, TOKEN_HEADER
from ._upload import Upload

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
        idle_timeout: Seconds after which an idle connection is closed. One is used again
            only well within the time that its replica has been seen to keep it.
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
        name = replica.metadata.get(SERVER_NAME) if isinstance(replica.metadata, Mapping) else None
        pool = Pool(
            Endpoint.parse(replica.address),
            self._ssl_context,
            connect_timeout=self._connect_timeout,
            idle_timeout=self._idle_timeout,
            server_name=Endpoint.parse(f"http://{name}").host if isinstance(name, str) else None,
        )
        await trio.lowlevel.checkpoint()
        connection = HTTPConnection(
            replica.id, pool, self._max_response_bytes, self._allow_plaintext
        )
        async with in_background(pool.reactor.run, "HTTP connections"):
            with closing(connection):
                yield connection


class HTTPConnection:
    """A router's pool for one replica, and the token by which it knows its reports.

    The gateway uses its pool and its synchronous methods, and a router's own calls the async ones.
    """

    def __init__(
        self, replica_id: str, pool: Pool, max_response_bytes: float, allow_plaintext: bool
    ) -> None:
        self._replica_id = replica_id
        self.pool = pool
        self.known_heads = KnownHeads[Head]()
        self.limit = max_response_bytes
        self._allow_plaintext = allow_plaintext
        self._token = new_token()
        self.token_line = header_lines([(TOKEN_HEADER, self._token.encode())])
        #: Those on which a task is waiting for a response.
        self._awaited: set[Connection] = set()
        self._closed = False

    def close(self) -> None:
        """End the calls under way too, with :exc:`trio.ClosedResourceError`."""
        self._closed = True
        self.pool.close()
        for connection in self._awaited:
            connection.abandon()

    def reply_for(self, answer: Connection, value: T, is_whole: bool) -> Reply[T]:
        """What a response's status and report mean for the router.

        Raises ReplicaBusyError if the report is a refusal.
        """
        queue_length, contended, status = None, False, answer.status
        for name, text in answer.headers:
            if name == REPORT_HEADER and (
                report := read_report(text.decode("latin-1"), self._token)
            ):
                state, others, contended = report
                queue_length = others + (not is_whole)  # The replica still counts this request.
                if status == 503:
                    if state == "draining":
                        self.pool.drop_idle()  # The replica waits for that before it exits.
                    report.raise_if_refused()
        if status < 400:
            return Reply(value, queue_length, False, contended, False, False, status)
        is_full = status in (429, 503)
        return Reply(value, queue_length, status >= 500, contended, is_full, status < 500, status)

    def explain(self, error: Exception) -> Exception:
        """The error for the router. If this machine is out of sockets, it blames no replica."""
        if not isinstance(error, ConnectionFailedError):
            return error
        if error.local_cause is not None:
            return OSError(error.local_cause, f"cannot call replica {self._replica_id!r}: {error}")
        return ReplicaUnavailableError(f"replica {self._replica_id!r}: {error}", error.sent)

    async def call(self, request: Request, /) -> Reply[Response]:
        try:
            with await self._ask(request) as answer:
                self._awaited.add(answer)
                try:
                    body = await answer.read(self.limit)
                finally:
                    self._awaited.remove(answer)
        except ConnectionFailedError as error:
            raise self.explain(error) from error
        return self.reply_for(answer, _response(answer, body), True)

    async def probe(self) -> int | None:
        try:
            try:
                answer = await self._ask(_PROBE)
            except ConnectionFailedError as error:
                if not error.sent:
                    raise
                # The fault may be one old connection's, and a probe is safe to repeat.
                self.pool.drop_idle()
                answer = await self._ask(_PROBE)
        except ConnectionFailedError as error:
            if error.local_cause is not None:
                return None
            raise self.explain(error) from error
        with answer:
            reply = self.reply_for(answer, None, True)
            # The head has said it all. The body is read only to keep the connection.
            with trio.move_on_after(0.1), suppress(ConnectionFailedError, ResponseTooLargeError):
                await answer.read(65536)
        return reply.queue_length

    @asynccontextmanager
    async def stream(
        self, request: Request, /
    ) -> AsyncIterator[Reply[trio.abc.ReceiveChannel[bytes]]]:
        try:
            answer = await self._ask(request)
        except ConnectionFailedError as error:
            raise self.explain(error) from error
        with closing(ResponseBody(self, answer)) as body:
            yield self.reply_for(answer, body, False)

    async def _ask(self, request: Request) -> Connection:
        if not isinstance(request, Request):
            raise TypeError(
                "HTTPTransport takes a trio_longpoll.transports.http.Request, such as "
                f"Request('GET', '/'), not {type(request).__module__}.{type(request).__name__}"
            )
        lines, target = self._encode_headers(request), self.pool.prefix + request.target.encode()
        if isinstance(request.body, Upload):
            return await request.body.send(self.pool, request.method, target, lines)
        connection = await self.pool.connect()
        if self._closed:
            connection.abandon()
            raise trio.ClosedResourceError(f"the connection to {self._replica_id!r} is closed")
        connection.request(request.method, target, lines, request.body, self.limit)
        self._awaited.add(connection)
        try:
            return await connection.receive_head()
        finally:
            self._awaited.remove(connection)

    def _encode_headers(self, request: Request) -> bytes:
        """A request has checked itself when it was made, so nothing is checked again here."""
        if "?" in request.target and (name := secret_parameter(request.target)):
            self._refuse_plaintext(f"the parameter {name!r}")
        if not request.headers.raw:
            return self.pool.host_line + self.token_line
        given = end_to_end(request.headers.raw, _OWN_HEADERS)
        if name := next(filter(is_secret_name, (each.decode() for each, _ in given)), None):
            self._refuse_plaintext(f"the header {name!r}")
        lines = b"".join([b"%b: %b\r\n" % header for header in given])
        host = self.pool.host_line if find_header(given, b"host") is None else b""
        return host + lines + self.token_line

    def _refuse_plaintext(self, secret: str) -> None:
        to = self.pool.endpoint
        refuse_plaintext(secret, to.host, tls=to.tls, allow_plaintext=self._allow_plaintext)


def _response(answer: Connection, body: bytes = b"") -> Response:
    headers = parsed_headers([each for each in answer.headers if each[0] != REPORT_HEADER])
    return Response(answer.status, headers, body)


class ResponseBody(trio.abc.ReceiveChannel[bytes]):
    """A streamed response's body, which is read from its connection only as it is asked for."""

    def __init__(self, replica: HTTPConnection, answer: Connection) -> None:
        self.head = _response(answer)
        self._replica = replica
        # None once closed: the connection may by then carry another request.
        self._answer: Connection | None = answer

    async def receive(self) -> bytes:
        await trio.lowlevel.checkpoint()
        if self._answer is None:
            raise trio.ClosedResourceError("this stream is closed")
        try:
            chunk = await self._answer.receive_some()
        except ConnectionFailedError as error:
            raise self._replica.explain(error) from error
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
