"""The route that gives the status of every service, as far as its caller may read it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import msgspec
import trio

from ..._core.backend import Backend
from ..._core.state.batch import Update
from ..._core.tasks.slices import Steps, run_sliced, slices_of
from ..._routing.operating.reports import Ages
from ..._routing.operating.status import (
    NO_REPORTS,
    PREFIXES,
    RECORDS,
    REPORTS,
    SETTINGS,
    status_steps,
)
from ..._wire.messages import JSON
from ..._wire.values import encode, json_of
from ..access.grants import Scope
from ..call import RouteCall
from ..page.watch import names_to_watch

#: For how long a status is served again. Routers report no more often than this.
REUSE_SECONDS = 1.0

#: A status that takes more JSON than this, read and made, is reused for longer in proportion. So
#: the share of its time that a server spends on making them is bounded, however large the fleet.
BYTES_A_SECOND = 1_000_000


@attrs.define(eq=False)
class _Shared:
    """The last status that was made from the keys of one scope."""

    making: trio.Lock = attrs.Factory(trio.Lock)
    made_at: float = -math.inf
    good_until: float = -math.inf
    ages: Ages = attrs.Factory(lambda: Ages(trio.current_time))
    #: The snapshot id of each key that it was made from.
    made_from: dict[str, str] = attrs.Factory(dict)
    json: bytes = b"[]"


class Status:
    """The statuses that callers share. Only a request makes one, so an idle server is idle."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._shared: dict[Scope, _Shared] = {}

    async def answer(self, call: RouteCall) -> None:
        grant = None
        while grant != call.caller.grant:  # It may change while the status is being made.
            grant = call.caller.grant
            services, age = await self._services(grant.read.under(PREFIXES))
        hub = self._backend.hub
        rest = {
            "age": round(age, 1),
            "stale_seconds": None if hub.freshness.reason is None else hub.freshness.seconds(),
            "stale_reason": hub.freshness.reason,
            "readable": grant.read.prefixes,
            "grant": list(grant.read.entries()),
            "watch": names_to_watch(grant.read, hub.changes),
        }
        await call.respond(200, JSON, b'{"services":', services, b",%b\n" % encode(rest)[1:])

    async def _services(self, scope: Scope) -> tuple[bytes, float]:
        """Their JSON, and how many seconds ago it was made."""
        if not scope:
            return b"[]", 0
        shared = self._shared_for(scope)
        # If the caller that is making it goes away, the next in line makes it instead.
        async with shared.making:
            if trio.current_time() >= shared.good_until:
                made_at = trio.current_time()
                updates = (await self._backend.get(scope.names())).changed
                size = await run_sliced(_renew(shared, updates, scope))
                shared.good_until = trio.current_time() + max(REUSE_SECONDS, size / BYTES_A_SECOND)
                shared.made_at = made_at
            return shared.json, trio.current_time() - shared.made_at

    def _shared_for(self, scope: Scope) -> _Shared:
        if scope not in self._shared:
            # Grants come and go with the access file, so a new one clears out those not in use.
            self._shared = {
                others: each
                for others, each in self._shared.items()
                if each.making.locked() or each.good_until + REUSE_SECONDS > trio.current_time()
            }
            self._shared[scope] = _Shared()
        return self._shared[scope]


def _renew(shared: _Shared, updates: Mapping[str, Update], readable: Scope) -> Steps[int]:
    """Make the status anew, unless it cannot have changed. Return the bytes read and made."""
    ids: dict[str, str] = {}
    size = 0
    for part in slices_of(updates.items()):
        ids |= {key: update.snapshot_id for key, update in part}
        size += sum(len(json_of(key, update)) for key, update in part)
        yield
    if ids == shared.made_from and not shared.ages.seen:  # A report may have become late.
        return 0
    parts = []
    for status in (yield from status_steps(_DecodedValues(updates), ages=shared.ages)):
        # What is hidden from the caller must not pass for missing.
        service = status.service
        records, settings, reports = (
            f"{RECORDS}{service}/",
            SETTINGS + service,
            f"{REPORTS}{service}/",
        )
        seen = {
            records: readable.has_prefix(records),
            settings: readable.has_key(settings),
            reports: readable.has_prefix(reports),
        }
        if hidden := [name for name, is_seen in seen.items() if not is_seen]:
            notes = [note for note in status.notes if note != NO_REPORTS or reports not in hidden]
            status.notes = [f"incomplete: this token may not read {', '.join(hidden)}", *notes]
        parts.append(encode(status))
        yield
    shared.made_from, shared.json = ids, b"[%b]" % b",".join(parts)
    return size + len(shared.json)


@attrs.frozen(eq=False)
class _DecodedValues(Mapping[str, Any]):
    """Values as a client would get them. Each is decoded when it is read, and is not kept."""

    updates: Mapping[str, Update]

    def __len__(self) -> int:
        return len(self.updates)

    def __iter__(self) -> Iterator[str]:
        return iter(self.updates)

    def __contains__(self, key: object) -> bool:
        return key in self.updates

    def __getitem__(self, key: str) -> Any:
        return msgspec.json.decode(json_of(key, self.updates[key]))
