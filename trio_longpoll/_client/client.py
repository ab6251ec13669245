"""The source whose state lives on a server. It reads from a mirror, and writes by requests."""

import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Literal, TypeVar, final
from urllib.parse import quote, urlencode

import trio
from msgspec import Raw

from .._core.arguments import check_count, check_seconds
from .._core.backend import Backend, Encode
from .._core.errors import AuthError, SourceUnavailableError
from .._core.history import Entry, History, Query
from .._core.listening.topics import Name
from .._core.publish import JSONValues, Publish
from .._core.source import Source
from .._core.state.batch import Batch
from .._core.tasks.guard import refuse_asyncio
from .._core.tasks.slices import in_slices
from .._core.value import Value, cell_of
from .._http.failover import AccessLostError
from .._http.pool import Connection, ResponseTooLargeError
from .._wire.batches import decode_batch
from .._wire.events import batch_too_large
from .._wire.limits import MIB
from .._wire.messages import (
    EntryMessage,
    Granted,
    HistoryMessage,
    LeaseRequest,
    Names,
    Published,
    PublishRequest,
)
from .._wire.values import BadJSONError, encode, encode_sliced
from .cache import Cache
from .follower import Follower
from .interest import Interest
from .replies import BadRequestError, ForbiddenError, UnknownTokenError, read_json
from .servers import Servers

T = TypeVar("T")

#: How long keys stay on the feed after their last listener. With a cache it is long enough that
#: they are still there when the program, closing its blocks in turn, comes to the client's.
LINGER_SECONDS = 1.0
LINGER_SECONDS_WITH_CACHE = 300.0


class ClientBackend(Backend):
    """Sends writes to a server, and answers reads from the keys that its feed mirrors."""

    def __init__(self, servers: Servers, mode: str, max_batch_bytes: int, linger: float) -> None:
        super().__init__("client")
        self._servers = servers
        self._max_batch_bytes = max_batch_bytes
        self._has_written = False
        self.hub.demand = self.interest = Interest(self.hub, linger)
        self.follower = Follower(
            self.hub, self.interest, servers, mode, max_batch_bytes, self.renew_leases_now
        )

    async def get(self, names: list[Name]) -> Batch:
        timeout, follower = self._servers.timeout, self.follower
        # A relay answers from its mirror, since sparing its upstream is what it is for.
        refresh = not self.interest.holds_everything
        if refresh:
            follower.retry_now()
        with self.listen(dict.fromkeys(names).items(), refresh=refresh) as listener:
            deadline = trio.current_time() + timeout
            while deadline > trio.current_time():
                with trio.move_on_at(deadline):
                    return await listener.receive()
                deadline = follower.silence.progress_at + timeout
        trouble = "the server is silent" if self.interest.connected else follower.trouble
        raise SourceUnavailableError(f"could not get the keys in {timeout:g} s: {trouble}")

    async def get_unleased(self, names: list[Name]) -> Batch:
        # The mirror does not know of leases, so even a relay has to ask.
        body = encode(Names.of(names))

        async def read(response: Connection) -> bytes:
            try:
                return await response.read(self._max_batch_bytes)
            except ResponseTooLargeError:
                raise batch_too_large(self._max_batch_bytes) from None

        reply = await self._servers.request(
            "POST", "/v1/unleased", body, read, repeatable=True, is_slow=True
        )
        try:
            return (await decode_batch(reply, keep_bytes=True)).batch
        except BadJSONError as error:
            raise SourceUnavailableError(f"the server did not send a batch: {error}") from None

    async def publish(self, publish: Publish) -> str:
        encoded = publish.encoded or await encode_sliced(publish.updates)
        body = await _encode_publish(publish, encoded)
        path = _with_query("/v1/publish", author=publish.author)
        reply = await self._write("POST", path, body, Published)
        self.interest.note_write(reply.snapshot_id, [*encoded, *publish.remove])
        return reply.snapshot_id

    async def history(self, query: Query) -> History:
        path = _with_query(
            "/v1/history",
            key=query.keys,
            prefix=query.prefixes,
            limit=query.limit,
            before=query.before,
            id=query.id,
        )
        read = partial(read_json, HistoryMessage)
        reply = await self._servers.request("GET", path, b"", read, repeatable=True)
        return History(list(map(_entry_of, reply.entries)), reply.more, reply.cut)

    async def forget(self, key: str, author: str | None, message: str) -> None:
        path = _with_query("/v1/history", key=key, author=author, message=message or None)
        await self._write("DELETE", path, b"", dict, repeatable=True)

    async def grant(self, ttl: float) -> tuple[str, float]:
        # Repeating a grant is harmless: a lease that no one heard of has no keys, and expires.
        body = encode(LeaseRequest(ttl))
        granted = await self._write("POST", "/v1/leases", body, Granted, repeatable=True)
        return granted.id, granted.ttl

    async def renew(self, lease_id: str) -> float:
        return (await self._write("PUT", _path_of(lease_id), b"", Granted, repeatable=True)).ttl

    async def revoke(self, lease_id: str) -> str:
        path = _path_of(lease_id)
        reply = await self._write("DELETE", path, b"", Published, repeatable=True)
        self.interest.note_write(reply.snapshot_id, keys=None)
        return reply.snapshot_id

    def serve(self, encode: Encode) -> None:
        self.interest.hold_everything()

    async def _write(
        self, method: str, path: str, body: bytes, type: type[T], *, repeatable: bool = False
    ) -> T:
        read = partial(read_json, type)
        try:
            reply = await self._servers.request(method, path, body, read, repeatable=repeatable)
        except AuthError as error:
            raise self._refusal(error) from None
        except BadRequestError as error:
            # A relay has checked the request already, so its own caller is not to blame.
            if self.interest.holds_everything:
                raise SourceUnavailableError(str(error)) from None
            raise
        # A server has just answered, so a feed that has lost its server should try again now.
        self.interest.down = False
        self.follower.retry_now()
        self._has_written = True
        return reply

    def _refusal(self, error: AuthError) -> AuthError:
        """What to tell a caller whose write was refused."""
        message = str(error)
        if not isinstance(error, ForbiddenError):
            self.hub.failure_raised = True  # The caller knows now; the block need not say it too.
        elif self.interest.holds_everything:  # A relay's callers must not learn its own grant.
            what = repr(error.names[0].text) if error.names else "any key"
            message = f"the relay's own token does not cover {what}"
        if isinstance(error, UnknownTokenError):
            was_good = self._has_written or self.follower.has_connected
        else:
            # A refusal that names keys says only that this write is outside the grant.
            was_good = self._has_written and not (isinstance(error, ForbiddenError) and error.names)
        return AccessLostError(message) if was_good else AuthError(message)


async def _encode_publish(publish: Publish, encoded: Mapping[str, bytes]) -> bytes:
    """The body of a publish. Its values are JSON already, and are not encoded again."""
    values: dict[str, Raw] = {}
    async for part in in_slices(encoded.items()):
        values |= {key: Raw(json) for key, json in part}
    remove, expect = list(publish.remove) or None, dict(publish.expect) or None
    message = publish.message or None
    return encode(PublishRequest(values or None, remove, publish.lease_id, expect, message))


def _with_query(path: str, **fields: object) -> str:
    given = {name: value for name, value in fields.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True)}" if given else path


def _entry_of(sent: EntryMessage) -> Entry:
    old, new = (
        JSONValues({key: bytes(json) for key, json in values.items()})
        for values in (sent.old, sent.new)
    )
    return Entry(sent.id, sent.time, sent.author, sent.message, old, new, sent.erased, sent.partial)


def _path_of(lease_id: str) -> str:
    return f"/v1/leases/{quote(lease_id, safe='')}"


@final
class Client(Source):
    """A :class:`Source` that mirrors what its listeners watch, made by :func:`open_client`."""

    def __init__(self, backend: ClientBackend) -> None:
        super().__init__(backend)
        self._connected = backend.follower.connected

    @property
    def connected(self) -> Value[bool]:
        """Whether the feed is live. While it is not, listeners keep their last state.

        A live feed can come from a relay that is itself cut off. Either case shows in
        ``statistics().stale_reason``, and in :attr:`Value.stale`.
        """
        return self._connected


@asynccontextmanager
async def open_client(
    *urls: str,
    token: str | None = None,
    ssl_context: ssl.SSLContext | None = None,
    allow_plaintext: bool = False,
    mode: Literal["auto", "stream", "poll"] = "auto",
    cache: str | os.PathLike[str] | None = None,
    timeout: float = 5.0,  # noqa: ASYNC109
    max_batch_bytes: int = 512 * MIB,
) -> AsyncIterator[Client]:
    """Open a :class:`Client` for the length of an ``async with`` block.

    It does not wait for a server. One feed carries all of its listeners, and reconnects by itself.

    If the token is refused from the start, the feed stops, and every listener raises
    :exc:`AuthError`. If nothing in the block has been given that error by its end, the block raises
    it. If it is refused later, the client logs that, keeps its state as stale, and tries again.

    Args:
        urls: Servers of the same state, in order of preference. A URL may have a path.
        token: The server's ``token`` or ``read_token``.
        ssl_context: For ``https`` URLs. The default trusts the system's authorities.
        allow_plaintext: Send the token to ``http://`` URLs of other machines, where anyone on the
            network can read it. Without this, such a URL raises :exc:`ValueError`.
        mode: ``"stream"``, ``"poll"``, or ``"auto"``, which streams, and polls for as long as a
            proxy holds streams back.
        cache: A file that keeps the last state, so that listeners have it while no server answers.
        timeout: Seconds without progress until ``publish``, ``get`` or ``lease`` gives up.
        max_batch_bytes: The longest batch to accept. Its listeners get :exc:`LimitError` past it.
    """
    refuse_asyncio()
    if mode not in ("auto", "stream", "poll"):
        raise ValueError(f"mode must be 'auto', 'stream' or 'poll', not {mode!r}")
    check_count(max_batch_bytes, "max_batch_bytes", 1)
    servers = Servers(urls, token, ssl_context, check_seconds(timeout, "timeout"), allow_plaintext)
    linger = LINGER_SECONDS if cache is None else LINGER_SECONDS_WITH_CACHE
    backend = ClientBackend(servers, mode, max_batch_bytes, linger)
    backend.has_credentials = token is not None or ssl_context is not None
    follower = backend.follower
    await trio.lowlevel.checkpoint()
    try:
        async with backend.running() as nursery:
            if cache is not None:
                saver = Cache(cache, backend.hub, backend.interest)
                await saver.load()
                nursery.start_soon(saver.keep_saved)
            for server in servers.all:
                nursery.start_soon(server.pool.reactor.run)
            nursery.start_soon(follower.run)
            yield Client(backend)
    finally:
        servers.close()
        follower.disconnect()
        cell_of(follower.connected).end(backend.hub.guard.closed_error)
