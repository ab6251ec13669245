"""Who is calling, and what routes ask about that before they read or write for a caller.

Whoever can end a lease can remove its keys, so a token that may not write every key may use only
the leases that it took. A server cannot simply remember those: a lease outlives a restart, and its
holder may renew it through any other server of the same state.

So the state itself remembers. When such a token takes a lease, the server publishes the key
``_leases/ID/NAME`` under that lease. The key reaches every server, lasts exactly as long as the
lease, and is in no narrow grant. Nothing here is secret, so knowing a lease's id is of no use.
"""

import logging
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable
from contextlib import suppress
from itertools import chain, filterfalse

import trio

from ..._core.backend import Backend
from ..._core.errors import ConflictError, LeaseLostError, lease_lost
from ..._core.publish import Publish
from ..._core.tasks.slices import in_slices
from ..._http.messages.bearer import CHALLENGE
from ..._http.messages.refusal import Refusal
from ..._routing.operating.status import REPORTS
from ..._wire.messages import FORBIDDEN
from .grants import ALL, HOLDERS, Grant, Scope
from .tokens import TokenTable

write_log = logging.getLogger("trio_longpoll.writes")

Apply = Callable[[Publish], Awaitable[str]]


class Caller:
    """The holder of ``token`` or ``read_token``, or anyone at all on a server without tokens.

    Its grant is all keys or none, which was checked before its route began. So it checks nothing.
    """

    #: The digest of a named token.
    digest: bytes | None = None

    def __init__(self, grant: Grant, log_writes: bool = False) -> None:
        self._grant = grant
        self._log_writes = log_writes

    @property
    def grant(self) -> Grant:
        """What it may do now. That can change at any checkpoint."""
        return self._grant

    async def check_read(self, keys: Collection[str], prefixes: Collection[str] = ()) -> None:
        """Raise a Refusal that names all that it may not read. No checkpoint follows the check."""

    def publish(self, publish: Publish, apply: Apply) -> Awaitable[str]:
        """Apply a publish if it is allowed, and log it unless it is a heartbeat."""
        if self._log_writes and not _is_heartbeat(publish):
            return self._apply_and_log(publish, apply)
        return apply(publish)

    def feed_key(self, name: str | None) -> Hashable:
        """What a feed that it has named is filed under."""
        return name

    async def hold_lease(self, lease_id: str) -> None:
        """Make it the holder of a lease that it has just been granted."""

    async def check_lease(self, lease_id: str) -> None:
        """Raise LeaseLostError if a lease is another's, just as if it were gone."""

    def log(self, message: str, *args: object) -> None:
        """Add a line to the log of writes, if that is on."""
        if self._log_writes:
            write_log.info("%s " + message, self._grant.name or "anonymous", *args)

    def log_lease_end(self, lease_id: str, snapshot_id: str) -> None:
        self.log("ended lease %r and so removed its keys, at %s", lease_id, snapshot_id)

    async def _apply_and_log(self, publish: Publish, apply: Apply) -> str:
        try:
            snapshot_id = await apply(publish)
        except BaseException as error:
            # A write that a relay has passed on can take effect although no answer came.
            if isinstance(error, trio.Cancelled) or getattr(error, "maybe_applied", False):
                self.log("may have %s; the outcome is unknown", _describe(publish))
            raise
        self.log("%s, at %s", _describe(publish), snapshot_id)
        return snapshot_id


#: The caller of a request whose route asks for no token.
NOBODY = Caller(Grant(None))


class NamedCaller(Caller):
    """The holder of a named token.

    A request can take long to arrive, and the token may be withdrawn meanwhile. So each check looks
    the grant up anew, and is made just before the work that it guards.
    """

    digest: bytes

    def __init__(
        self, digest: bytes, table: TokenTable, backend: Backend, log_writes: bool
    ) -> None:
        super().__init__(table.grants[digest], log_writes)
        self.digest = digest
        self._table = table
        self._backend = backend

    @property
    def grant(self) -> Grant:
        if (grant := self._table.grants.get(self.digest)) is None:
            raise unauthorized("the token has been withdrawn")
        return grant

    async def check_read(self, keys: Collection[str], prefixes: Collection[str] = ()) -> None:
        await self._check(keys, prefixes)

    async def publish(self, publish: Publish, apply: Apply) -> str:
        lease_id = publish.lease_id
        held = lease_id if lease_id is not None and await self._may_use(lease_id) else None
        # Whether `expect` holds tells of a key's state, so it counts as reading the key.
        await self._check(publish.expect, (), (publish.updates, publish.remove), held)
        if lease_id is not None and held is None:
            raise lease_lost(lease_id)
        return await super().publish(publish, apply)

    def feed_key(self, name: str | None) -> Hashable:
        return None if name is None else (self.digest, name)

    async def hold_lease(self, lease_id: str) -> None:
        if self.grant.write != ALL:
            await add_holder(self._backend, lease_id, str(self.grant.name))

    async def check_lease(self, lease_id: str) -> None:
        if not await self._may_use(lease_id):
            raise lease_lost(lease_id)
        check_writer(self.grant)  # It may have changed while the source was being asked.

    async def _may_use(self, lease_id: str) -> bool:
        grant = self.grant
        return grant.write == ALL or await is_holder(self._backend, lease_id, str(grant.name))

    async def _check(
        self,
        keys: Collection[str],
        prefixes: Collection[str],
        written: Iterable[Collection[str]] = (),
        held_lease: str | None = None,
    ) -> None:
        grant = None
        while grant is not self.grant:  # It may change between the slices of a long check.
            grant = self.grant
            read, write = grant.read, grant.write
            if held_lease is not None and read == ALL and write != ALL:
                # A relay takes leases for its own callers, and has to name them as holders.
                write = Scope(write.keys, (*write.prefixes, holders_of(held_lease)))
            if write != ALL and (denied := await _outside(write.has_key, chain(*written))):
                self.log("was refused a write to %r", denied)
                raise _forbidden(grant, "write", denied, [])
            if read != ALL:
                denied = await _outside(read.has_key, keys)
                if (wider := await _outside(read.has_prefix, prefixes)) or denied:
                    raise _forbidden(grant, "read", denied, wider)


def unauthorized(detail: str) -> Refusal:
    return Refusal(401, detail, CHALLENGE)


class Forbidden(Refusal):
    """A request names keys or prefixes that are outside its caller's grant."""

    def __init__(self, detail: str, keys: list[str], prefixes: list[str]) -> None:
        super().__init__(403, detail, code=FORBIDDEN, keys=keys, prefixes=prefixes)


def check_writer(grant: Grant) -> None:
    if not grant.write:
        raise Forbidden(f"token {grant.name!r} is read-only", [], [])


def _forbidden(grant: Grant, verb: str, keys: list[str], prefixes: list[str]) -> Forbidden:
    first = f"the key {keys[0]!r}" if keys else f"every key under {prefixes[0]!r}"
    more = f" (and {count - 1} more)" if (count := len(keys) + len(prefixes)) > 1 else ""
    scope = grant.read if verb == "read" else grant.write
    allowed = list(scope.entries())
    listed = ", ".join(map(repr, allowed[:8])) + (" and more" if len(allowed) > 8 else "")
    remedy = f"it may {verb} under {listed}" if allowed else f"it may {verb} nothing"
    if near := next(filter((keys or prefixes)[0].startswith, scope.keys), None):
        remedy += f". A grant ends at a whole segment; for all that starts so, grant {near + '*'!r}"
    return Forbidden(f"token {grant.name!r} may not {verb} {first}{more}; {remedy}", keys, prefixes)


async def _outside(is_allowed: Callable[[str], bool], texts: Iterable[str]) -> list[str]:
    found: list[str] = []
    async for part in in_slices(texts):
        found += filterfalse(is_allowed, part)
    return found


def _is_heartbeat(publish: Publish) -> bool:
    """Whether it only sets routers' reports or notes a lease's holder, and under a lease."""
    return (
        publish.lease_id is not None
        and not publish.remove
        and all(key.startswith((REPORTS, HOLDERS)) for key in publish.updates)
    )


def _describe(publish: Publish) -> str:
    parts = []
    if publish.updates:
        lease = "" if publish.lease_id is None else f" under lease {publish.lease_id!r}"
        parts.append(f"set {list(publish.updates)!r}{lease}")
    if publish.remove:
        parts.append(f"removed {list(publish.remove)!r}")
    return " and ".join(parts) or "published nothing"


def holders_of(lease_id: str) -> str:
    """The prefix of the keys that name a lease's holders."""
    return f"{HOLDERS}{lease_id}/"


async def add_holder(backend: Backend, lease_id: str, name: str) -> None:
    record = {holders_of(lease_id) + name: b"true"}
    with suppress(LeaseLostError):  # A very short lease has run out. Its first use will say so.
        await backend.publish(Publish.of_json(record, (), lease_id, {}))


async def is_holder(backend: Backend, lease_id: str, name: str) -> bool:
    key = holders_of(lease_id) + name
    if key in backend.hub.changes.updates:
        return True
    # A relay's or an etcd front end's copy may be behind. The condition of a publish is checked
    # where the state really is, so ask with one that changes nothing.
    try:
        await backend.publish(Publish.of_json({}, (), None, {key: None}))
    except ConflictError:
        return True
    return False
