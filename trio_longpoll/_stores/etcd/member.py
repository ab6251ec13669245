"""One member of a cluster: single attempts at calls, and what their failures mean."""

import math
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import msgspec

from ..._core.errors import AuthError, LimitError, SourceUnavailableError
from ..._http.endpoint import Endpoint
from ..._http.pool import Connection, ConnectionFailedError, Pool
from .messages import Failure, Reply, decode_reply

Request = Mapping[str, Any]


class RefusedError(SourceUnavailableError):
    """A refusal that every member would repeat, and that some callers have an answer to."""


class TokenError(RefusedError):
    """The call needs a new token."""


class NoSuchLeaseError(RefusedError):
    pass


class LeaseExistsError(RefusedError):
    pass


class CompactedError(RefusedError):
    #: The oldest revision that is left, if etcd said.
    oldest = 0


# gRPC's codes are too coarse, so etcd's own client goes by the messages too. With each of these,
# the call has changed nothing.
_REFUSALS: list[tuple[str, type[Exception], str]] = [
    ("no leader", SourceUnavailableError, "it is cut off from its quorum, or one is being elected"),
    ("too many requests", SourceUnavailableError, "it is overloaded"),
    ("proposal dropped", SourceUnavailableError, "its leader is changing"),
    ("invalid auth token", TokenError, ""),
    ("user name is empty", TokenError, ""),
    ("revision of auth store is old", TokenError, ""),
    ("authentication is not enabled", TokenError, ""),
    ("authentication failed", AuthError, "check the username and the password"),
    ("permission denied", AuthError, "this takes a user whose role allows it in the namespace"),
    ("CommonName", AuthError, "with users, the gateway takes only certificates that have none"),
    ("too many operations", LimitError, "publish fewer keys at once, or raise --max-txn-ops"),
    ("request is too large", LimitError, "publish less at once, or raise --max-request-bytes"),
    ("larger than max", LimitError, "publish less at once, or raise --max-request-bytes"),
    ("too large lease TTL", LimitError, "ask for a shorter ttl"),
    ("lease not found", NoSuchLeaseError, ""),
    ("lease already exists", LeaseExistsError, ""),
    ("has been compacted", CompactedError, ""),
]


class Member:
    def __init__(self, endpoint: Endpoint, ssl_context: ssl.SSLContext | None) -> None:
        self._pool = Pool(endpoint, ssl_context)

    def __str__(self) -> str:
        return f"etcd at {self._pool.endpoint}"

    def close(self) -> None:
        self._pool.close()

    async def connect(self) -> Connection:
        with _translating_failures():
            return await self._pool.connect()

    async def call(self, connection: Connection, path: str, request: Request, token: str) -> Reply:
        with await self._send(connection, path, request, token), _translating_failures():
            return self._parse(await connection.read(math.inf), connection.status)

    async def watch(self, connection: Connection, request: Request, token: str) -> "Watch":
        """Return once etcd has accepted the watch."""
        await self._send(connection, "watch", {"create_request": request}, token)
        watch = Watch(self, connection)
        try:
            await watch.receive()
        except BaseException:
            connection.close()
            raise
        return watch

    async def _send(
        self, connection: Connection, path: str, request: Request, token: str
    ) -> Connection:
        # Without the second header, a member that has lost its quorum keeps a watch open and
        # silent, and sits on a write until it times out with an unknown outcome.
        headers = [(b"content-type", b"application/json"), (b"grpc-metadata-hasleader", b"true")]
        if token:
            headers.append((b"authorization", token.encode()))
        body = msgspec.json.encode(request)
        head = self._pool.encode_head("POST", f"/v3/{path}", headers, len(body))
        with _translating_failures():
            return await connection.exchange(head, body)

    def _parse(self, data: bytes | bytearray, status: int) -> Reply:
        try:
            reply = decode_reply(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            reply = Reply()
        reply = reply.result or reply
        if reply.compact_revision:
            compacted = CompactedError(f"{self} has compacted the history that a watch needs")
            compacted.oldest = reply.compact_revision
            raise compacted
        error = reply.error.message if isinstance(reply.error, Failure) else reply.error
        if error or reply.message or reply.canceled:
            raise self._refusal(error or reply.message or reply.cancel_reason or "watch cancelled")
        if status != 200 or not reply.header.cluster_id:
            text = data[:200].decode(errors="replace").strip()
            raise self._refusal(f"HTTP {status}, {text!r}: is this the client URL of etcd 3.4+?")
        return reply

    def _refusal(self, message: str) -> Exception:
        for sign, kind, advice in _REFUSALS:
            if sign in message:
                return kind(f"{self}: {message}; {advice}".removesuffix("; "))
        if "space exceeded" in message:
            message += "; compact and defragment it, then run `etcdctl alarm disarm`"
        # Timeouts are among these, and so is a full database, which etcd may report after it
        # has applied the write.
        return SourceUnavailableError(f"{self}: {message}", maybe_applied=True)


class Watch:
    """A stream of replies, one to a line. A revision is never split between two."""

    def __init__(self, member: Member, connection: Connection) -> None:
        self.member = member
        self.bytes_received = 0
        self._connection = connection
        self._buffer = bytearray()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._connection.close()

    async def receive(self) -> Reply:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            with _translating_failures():
                data = await self._connection.receive_some()
            if not data and not self._buffer:
                raise SourceUnavailableError(f"{self.member} has ended the watch")
            self.bytes_received += len(data)
            self._buffer += data or b"\n"
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        return self.member._parse(line, self._connection.status)


@contextmanager
def _translating_failures() -> Iterator[None]:
    try:
        yield
    except ConnectionFailedError as error:
        raise SourceUnavailableError(str(error), maybe_applied=error.sent) from error
