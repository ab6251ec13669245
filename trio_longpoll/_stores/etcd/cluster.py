"""Calls to a cluster: which member to ask, when to ask again, and with what token."""

import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import trio

from ..._core.errors import AuthError, SourceUnavailableError
from ..._http.failover import AccessLostError, Failover, Turn
from ..._http.pool import Connection
from .member import EtcdMember, EtcdRequest, Watch
from .messages import EtcdReply
from .refusals import LeaseExistsError, RefusedError, TokenError

T = TypeVar("T")
Send = Callable[[EtcdMember, Connection], Awaitable[T]]

#: Each takes a connection, and a burst of publishes must not use up anyone's file descriptors.
WRITES_AT_ONCE = 128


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
            member.close()

    async def call(
        self, path: str, request: EtcdRequest, *, only: EtcdMember | None = None
    ) -> EtcdReply:
        """Make a call that does no harm if it is made twice."""
        return await self.failover.ask(self._calling(path, request), only=only)

    async def write(self, transaction: EtcdRequest) -> EtcdReply:
        """Make a transaction, which is sent again only if it certainly was not applied."""
        deadline = trio.current_time() + self.failover.timeout
        # Writes wait in order, so those ahead of this one are over by its deadline.
        async with self._writes:
            attempt = self._calling("kv/txn", transaction)
            return await self.failover.ask(attempt, repeatable=False, deadline=deadline)

    async def watch(self, request: EtcdRequest) -> Watch:
        async def send(member: EtcdMember, connection: Connection) -> Watch:
            return await member.watch(connection, request, self._token)

        return await self.failover.ask(partial(self._take_turn, send))

    def _calling(
        self, path: str, request: EtcdRequest
    ) -> Callable[[EtcdMember, Turn], Awaitable[EtcdReply]]:
        tries = 0

        async def send(member: EtcdMember, connection: Connection) -> EtcdReply:
            nonlocal tries
            tries += 1
            try:
                return await member.call(connection, path, request, self._token)
            except LeaseExistsError as error:
                error.maybe_applied = tries > 1
                raise

        return partial(self._take_turn, send)

    async def _take_turn(self, send: Send[T], member: EtcdMember, turn: Turn) -> T:
        if self._token_due:
            await self._authenticate(member, self._token)
        for _ in range(3):
            connection = await member.connect()
            token = self._token
            turn.sent = True
            with suppress(TokenError):
                return await send(member, connection)
            turn.sent = False
            await self._authenticate(member, token)
        raise SourceUnavailableError(f"{member} refuses the tokens that it has just issued")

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
