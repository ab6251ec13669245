"""One member of a cluster: single attempts at calls, and what their failures mean."""

import math
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import msgspec

from ..._core.errors import SourceUnavailableError
from ..._http.messages.endpoint import Endpoint
from ..._http.pool import Connection, ConnectionFailedError, Pool
from .messages import EtcdReply, Failure, decode_reply
from .refusals import PORT_ADVICE, CompactedError, foreign_reply, refusal

EtcdRequest = Mapping[str, Any]


class EtcdMember:
    """A pool of connections to one member's JSON gateway."""

    def __init__(self, endpoint: Endpoint, ssl_context: ssl.SSLContext | None) -> None:
        self._pool = Pool(endpoint, ssl_context)
        self._speaks_http = False

    def __str__(self) -> str:
        return f"etcd at {self._pool.endpoint}"

    def close(self) -> None:
        self._pool.close()

    async def close_expired(self) -> None:
        """Run for ever, closing the connections that have been idle for too long."""
        await self._pool.reactor.run()

    async def connect(self) -> Connection:
        with self.translating_failures():
            return await self._pool.connect()

    async def call(
        self, connection: Connection, path: str, request: EtcdRequest, token: str
    ) -> EtcdReply:
        with await self._send(connection, path, request, token), self.translating_failures():
            return self.parse(await connection.read(math.inf), connection.status)

    async def watch(self, connection: Connection, request: EtcdRequest, token: str) -> "Watch":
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
        self, connection: Connection, path: str, request: EtcdRequest, token: str
    ) -> Connection:
        # Without the second header, a member that has lost its quorum keeps a watch open and
        # silent, and sits on a write until it times out with an unknown outcome.
        headers = [(b"content-type", b"application/json"), (b"grpc-metadata-hasleader", b"true")]
        if token:
            headers.append((b"authorization", token.encode()))
        body = msgspec.json.encode(request)
        head = self._pool.encode_head("POST", f"/v3/{path}", headers, len(body))
        with self.translating_failures():
            return await connection.exchange(head, body)

    def parse(self, data: bytes | bytearray, status: int) -> EtcdReply:
        """Decode a reply, and raise the error that it stands for, if any."""
        self._speaks_http = True
        tls = self._pool.endpoint.tls
        try:
            reply = decode_reply(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            reply = EtcdReply()
        reply = reply.result or reply
        if reply.compact_revision:
            compacted = CompactedError(f"{self} has compacted the history that a watch needs")
            compacted.oldest = reply.compact_revision
            raise compacted
        error = reply.error.message if isinstance(reply.error, Failure) else reply.error
        if error or reply.message or reply.canceled:
            message = error or reply.message or reply.cancel_reason or "watch cancelled"
            raise refusal(str(self), message, tls=tls)
        if status != 200 or not reply.header.cluster_id:
            raise foreign_reply(str(self), status, data, tls=tls)
        return reply

    @contextmanager
    def translating_failures(self) -> Iterator[None]:
        try:
            yield
        except ConnectionFailedError as error:
            message = str(error)
            # A port that takes connections and has never answered one may speak only gRPC.
            if error.sent and not self._speaks_http and "alert" not in message.lower():
                message += f"; {PORT_ADVICE}"
            raise SourceUnavailableError(message, maybe_applied=error.sent) from error


class Watch:
    """The response to a watch request. Each line is a reply, which has only whole revisions."""

    def __init__(self, member: EtcdMember, connection: Connection) -> None:
        self.member = member
        self.bytes_received = 0
        self._connection = connection
        self._buffer = bytearray()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._connection.close()

    async def receive(self) -> EtcdReply:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            with self.member.translating_failures():
                data = await self._connection.receive_some()
            if not data and not self._buffer:
                raise SourceUnavailableError(f"{self.member} has ended the watch")
            self.bytes_received += len(data)
            self._buffer += data or b"\n"
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        return self.member.parse(line, self._connection.status)
