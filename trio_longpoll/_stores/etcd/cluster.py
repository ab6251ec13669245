"""Calls to a cluster: which member to ask, when to ask again, and with what token."""

import math
import random
import ssl
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import trio

from ..._core.errors import AuthError, SourceUnavailableError
from ..._http.failover import AccessLostError, Failover, Turn
from ..._http.messages.endpoint import Endpoint
from ..._http.pool import Connection, ConnectionFailedError, Pool
from .replies import EtcdReply, LeaseExistsError, RefusedError, TokenError, parse_reply

T = TypeVar("T")
EtcdRequest = Mapping[str, Any]

#: Each write takes a connection, and a burst of them must not use up anyone's file descriptors.
WRITES_AT_ONCE = 128


class EtcdMember:
    """A pool of connections to one member's JSON gateway."""

    def __init__(self, endpoint: Endpoint, ssl_context: ssl.SSLContext | None) -> None:
        self.pool = Pool(endpoint, ssl_context)
        self._speaks_http = False

    def __str__(self) -> str:
        return f"etcd at {self.pool.endpoint}"

    async def connect(self) -> Connection:
        with self.translating_failures():
            return await self.pool.connect()

    async def call(
        self, connection: Connection, path: str, request: EtcdRequest, token: str
    ) -> EtcdReply:
        with await self._send(connection, path, request, token), self.translating_failures():
            return self.parse(await connection.read(math.inf), connection.status)

    async def watch(
        self, connection: Connection, path: str, request: EtcdRequest, token: str
    ) -> "Watch":
        """Return once etcd has accepted the watch."""
        watch = Watch(self, await self._send(connection, path, request, token))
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
        head = self.pool.encode_head("POST", f"/v3/{path}", headers, len(body))
        with self.translating_failures():
            return await connection.exchange(head, body)

    def parse(self, data: bytes | bytearray, status: int) -> EtcdReply:
        self._speaks_http = True
        return parse_reply(data, status, str(self), self.pool.endpoint.tls)

    @contextmanager
    def translating_failures(self) -> Iterator[None]:
        try:
            yield
        except ConnectionFailedError as error:
            message = str(error)
            # A port that takes connections and has never answered one may speak only gRPC.
            if error.sent and not self._speaks_http and "alert" not in message.lower():
                message += "; if etcd runs with --listen-client-http-urls, give one of those URLs"
            raise SourceUnavailableError(message, maybe_applied=error.sent) from error


class Watch:
    """The response to a watch request. Each line is a reply, which has only whole revisions."""

    def __init__(self, member: EtcdMember, connection: Connection) -> None:
        self.member = member
        self.bytes_received = 0
        self._connection = connection
        self._buffer = bytearray()

    def close(self) -> None:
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


class Cluster:
    """Makes calls to an etcd cluster, and logs in when it must.

    Calls go to one member until it fails, and then to the next. Each takes ``timeout`` at most,
    and then raises SourceUnavailableError.
    """

    def __init__(
        self, members: Sequence[EtcdMember], credentials: tuple[str, str] | None, timeout: float
    ) -> None:
        first = random.randrange(len(members))  # This spreads servers over the members.
        self.failover = Failover(
            members, timeout, name="etcd", first=first, final=(RefusedError, AccessLostError)
        )
        self._credentials = credentials
        self._token = ""
        # We log in before the first call rather than after a refusal. Without a token, etcd may
        # accept the call as the user that a certificate names.
        self._token_due = credentials is not None
        self._authenticating = trio.Lock()
        self._writes = trio.Semaphore(WRITES_AT_ONCE)

    def close(self) -> None:
        for member in self.failover.peers:
            member.pool.close()

    async def call(
        self, path: str, request: EtcdRequest, *, only: EtcdMember | None = None
    ) -> EtcdReply:
        """Make a call that does no harm if it is made twice."""
        return await self.failover.ask(self._attempt(EtcdMember.call, path, request), only=only)

    async def call_if(self, compare: list[EtcdRequest], *then: EtcdRequest) -> EtcdReply:
        """Like ``call``, for a transaction that applies only if all of its comparisons hold."""
        return await self.call("kv/txn", {"compare": compare, "success": then})

    async def write(self, transaction: EtcdRequest) -> EtcdReply:
        """Make a transaction, which is sent again only if it certainly was not applied."""
        deadline = trio.current_time() + self.failover.timeout
        # Writes wait in order, so those ahead of this one are over by its deadline.
        async with self._writes:
            attempt = self._attempt(EtcdMember.call, "kv/txn", transaction)
            return await self.failover.ask(attempt, repeatable=False, deadline=deadline)

    async def watch(self, request: EtcdRequest) -> Watch:
        attempt = self._attempt(EtcdMember.watch, "watch", {"create_request": request})
        return await self.failover.ask(attempt)

    def _attempt(
        self,
        send: Callable[[EtcdMember, Connection, str, EtcdRequest, str], Awaitable[T]],
        path: str,
        request: EtcdRequest,
    ) -> Callable[[EtcdMember, Turn], Awaitable[T]]:
        """How one member is asked. If it refuses the token, it is asked again with a new one."""
        tries = 0

        async def attempt(member: EtcdMember, turn: Turn) -> T:
            nonlocal tries
            if self._token_due:
                await self._authenticate(member, self._token)
            for _ in range(3):
                connection = await member.connect()
                token = self._token
                turn.sent = True
                tries += 1
                try:
                    return await send(member, connection, path, request, token)
                except LeaseExistsError as error:
                    error.maybe_applied = tries > 1
                    raise
                except TokenError:
                    turn.sent = False
                await self._authenticate(member, token)
            raise SourceUnavailableError(f"{member} refuses the tokens that it has just issued")

        return attempt

    async def _authenticate(self, member: EtcdMember, refused_token: str) -> None:
        if self._credentials is None:
            raise AuthError(f"{member} requires a user; give a username and a password")
        async with self._authenticating:  # A password check is slow by design: share one.
            if self._token == refused_token:
                name, password = self._credentials
                request = {"name": name, "password": password}
                try:
                    connection = await member.connect()
                    reply = await member.call(connection, "auth/authenticate", request, "")
                except TokenError:  # Authentication has been turned off.
                    self._token = ""
                except AuthError as error:
                    if self._token_due:  # The password has never been good.
                        raise
                    raise AccessLostError(str(error)) from None
                except SourceUnavailableError as error:
                    error.maybe_applied = False  # That is about the caller's call, not this one.
                    raise
                else:
                    self._token = reply.token
                self._token_due = False
