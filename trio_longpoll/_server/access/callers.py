"""Who is calling, and what routes ask about that before they read or write for a caller.

Whoever can end a lease can remove its keys, so a token that may not write every key may use only
the leases that it took. A server cannot simply remember those: a lease outlives a restart, and its
holder may renew it through any other server of the same state.

So the state itself remembers. When such a token takes a lease, the server publishes the key
``_leases/ID/NAME`` under that lease. The key reaches every server, lasts exactly as long as the
lease, and is in no narrow grant. Nothing here is secret, so knowing a lease's id is of no use.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import chain, filterfalse
from typing import Self

import attrs

from ..._core.backend import Backend
from ..._core.errors import ConflictError, LeaseLostError, lease_lost
from ..._core.publish import Publish
from ..._core.tasks.slices import in_slices
from ..._http.messages.bearer import CHALLENGE
from ..._http.messages.refusal import Refusal
from ..._routing.operating.status import REPORTS
from ..._wire.messages import FORBIDDEN
from .grants import HOLDERS, Grant, Scope
from .tokens import TokenTable

write_log = logging.getLogger("trio_longpoll.writes")


@attrs.frozen(eq=False)
class Caller:
    """The holder of a token, or anyone at all on a server without tokens.

    A request can take long to arrive, and the token may be withdrawn meanwhile. So each check looks
    the grant up anew, and is made just before the work that it guards.
    """

    _table: TokenTable
    digest: bytes
    #: Kept for the log, which must also name a token that has been withdrawn in mid-write.
    name: str | None
    _log_writes: bool = False

    @classmethod
    def with_grant(cls, grant: Grant, log_writes: bool = False) -> Self:
        """A caller that has no named token, so that its grant never changes."""
        return cls(TokenTable({b"": grant}), b"", grant.name, log_writes)

    @property
    def grant(self) -> Grant:
        """What it may do now. That can change at any checkpoint."""
        if (grant := self._table.grants.get(self.digest)) is None:
            raise unauthorized("the token has been withdrawn")
        return grant

    def check_writer(self) -> None:
        if not self.grant.write:
            raise Forbidden(f"token {self.grant.name!r} is read-only", [], [])

    async def check_read(self, keys: Collection[str], prefixes: Collection[str] = ()) -> None:
        """Raise a Refusal that names all that it may not read. No checkpoint follows the check."""
        grant = None
        while grant is not self.grant:  # It may change between the slices of a long check.
            grant = self.grant
            if not grant.read.is_all:
                denied = await _outside(grant.read.has_key, keys)
                if (wider := await _outside(grant.read.has_prefix, prefixes)) or denied:
                    raise _forbidden(grant, "read", denied, wider)

    async def check_publish(self, backend: Backend, publish: Publish) -> None:
        """Like ``check_read``. Another's lease raises LeaseLostError, just as if it were gone."""
        lease_id = publish.lease_id
        held = lease_id if lease_id is not None and await self.holds(backend, lease_id) else None
        grant = None
        while grant is not self.grant:
            grant = self.grant
            if not (write := grant.write).is_all:
                if held is not None and grant.read.is_all:
                    # A relay takes leases for its own callers, and has to name them as holders.
                    write = Scope(write.keys, (*write.prefixes, f"{HOLDERS}{held}/"))
                if denied := await _outside(write.has_key, chain(publish.updates, publish.remove)):
                    self.log("was refused a write to %r", denied)
                    raise _forbidden(grant, "write", denied, [])
            if publish.expect:  # Whether it holds tells of a key's state, so it counts as reading.
                await self.check_read(publish.expect)
        if lease_id is not None and held is None:
            raise lease_lost(lease_id)

    async def hold(self, backend: Backend, lease_id: str) -> None:
        """Make it the holder of a lease that it has just been granted."""
        if not self.grant.write.is_all:
            record = {self._holder_key(lease_id): b"true"}
            with suppress(LeaseLostError):  # A very short one has run out. Its first use says so.
                await backend.publish(Publish.of_json(record, (), lease_id, {}))

    async def holds(self, backend: Backend, lease_id: str) -> bool:
        """Whether it may renew, end and publish under a lease."""
        if self.grant.write.is_all:
            return True
        if (key := self._holder_key(lease_id)) in backend.hub.changes.updates:
            return True
        # A relay's or an etcd front end's copy may be behind. The condition of a publish is checked
        # where the state really is, so ask with one that changes nothing.
        try:
            await backend.publish(Publish.of_json({}, (), None, {key: None}))
        except ConflictError:
            return True
        return False

    def _holder_key(self, lease_id: str) -> str:
        return f"{HOLDERS}{lease_id}/{self.grant.name}"

    def log(self, message: str, *args: object) -> None:
        """Add a line to the log of writes, if that is on."""
        if self._log_writes:
            write_log.info("%s " + message, self.name or "anonymous", *args)

    def log_publish(self, message: str, publish: Publish, *args: object) -> None:
        """Like ``log``, with the publish's keys for the first ``%s``. Heartbeats are left out."""
        if self._log_writes and not _is_heartbeat(publish):
            self.log(message, _describe(publish), *args)


#: The caller of a request whose route asks for no token.
NOBODY = Caller.with_grant(Grant(None))


def unauthorized(detail: str) -> Refusal:
    return Refusal(401, detail, CHALLENGE)


class Forbidden(Refusal):
    """A request names keys or prefixes that are outside its caller's grant."""

    def __init__(self, detail: str, keys: list[str], prefixes: list[str]) -> None:
        super().__init__(403, detail, code=FORBIDDEN, keys=keys, prefixes=prefixes)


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
