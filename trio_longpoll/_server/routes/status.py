"""The routes for operators: health, metrics, the live page, and the status of every service."""

import math
from collections.abc import Mapping

import attrs
import trio

from ..._core.backend import Backend
from ..._core.publish import JSONValues
from ..._core.source import Source
from ..._core.state.batch import Update
from ..._core.tasks.slices import Steps, run_sliced, slices_of
from ..._http.messages.refusal import Refusal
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
from ..page import build_page
from ..page.watch import names_to_watch
from .listening import Listening

#: For how long a status is served again. Routers report no more often than this.
REUSE_SECONDS = 1.0

#: A status that takes more JSON than this, read and made, is reused for longer in proportion. So
#: the share of its time that a server spends on making them is bounded, however large the fleet.
BYTES_A_SECOND = 1_000_000


async def page(call: RouteCall) -> None:
    document, headers = build_page()
    await call.respond(200, b"text/html; charset=utf-8", document, headers=headers)


async def statistics(source: Source, call: RouteCall) -> None:
    await call.reply(attrs.asdict(source.statistics()))


async def metrics(source: Source, call: RouteCall) -> None:
    try:
        from .. import metrics
    except ModuleNotFoundError:
        detail = "metrics need prometheus-client: pip install 'trio-longpoll[prometheus]'"
        raise Refusal(501, detail) from None
    await call.respond(200, metrics.CONTENT_TYPE, metrics.render(source))


async def health(call: RouteCall) -> None:
    _check_health(call)
    await call.reply({"status": "ok"})


async def readiness(listening: Listening, call: RouteCall) -> None:
    _check_health(call)
    if listening.closed:
        raise Refusal(503, "this server is shutting down")
    freshness = call.backend.hub.freshness
    if freshness.reason is not None:
        # This route needs no token, and the reason may name other machines.
        raise Refusal(
            503,
            f"for {freshness.seconds():.0f} s this server has been cut off from its own "
            "source, so its state may be stale; /v1/statistics has the reason",
        )
    await call.reply({"status": "ok"})


def _check_health(call: RouteCall) -> None:
    hub = call.backend.hub
    if hub.guard.closed or hub.failure is not None:
        raise Refusal(503, "this server's source is closed or has failed")
    if not hub.changes.snapshot_id:
        raise Refusal(503, "this server has not yet synced with its own source")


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

    def __init__(self) -> None:
        self._shared: dict[Scope, _Shared] = {}

    async def answer(self, call: RouteCall) -> None:
        _check_health(call)
        grant = None
        while grant != call.caller.grant:  # It may change while the status is being made.
            grant = call.caller.grant
            services, age = await self._services(call.backend, grant.read.under(PREFIXES))
        hub = call.backend.hub
        rest = {
            "age": math.floor(10 * age) / 10,
            "stale_seconds": None if hub.freshness.reason is None else hub.freshness.seconds(),
            "stale_reason": hub.freshness.reason,
            "readable": grant.read.prefixes,
            "grant": list(grant.read.entries()),
            "watch": names_to_watch(grant.read, hub.changes),
        }
        await call.respond(200, JSON, b'{"services":', services, b",%b\n" % encode(rest)[1:])

    async def _services(self, backend: Backend, scope: Scope) -> tuple[bytes, float]:
        """Their JSON, and how many seconds ago it was made."""
        if not scope:
            return b"[]", 0
        shared = self._shared_for(scope)
        # If the caller that is making it goes away, the next in line makes it instead.
        async with shared.making:
            if trio.current_time() >= shared.good_until:
                made_at = trio.current_time()
                updates = (await backend.get(scope.names())).changed
                size = await run_sliced(_renew(shared, updates, scope))
                shared.good_until = made_at + max(REUSE_SECONDS, size / BYTES_A_SECOND)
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
    encoded: dict[str, bytes] = {}
    for part in slices_of(updates.items()):
        ids |= {key: update.snapshot_id for key, update in part}
        encoded |= {key: json_of(key, update) for key, update in part}
        yield
    if ids == shared.made_from and not shared.ages.seen:  # A report may have become late.
        return 0
    parts = []
    for status in (yield from status_steps(JSONValues(encoded), ages=shared.ages)):
        # What is hidden from the caller must not pass for missing.
        records, reports = f"{RECORDS}{status.service}/", f"{REPORTS}{status.service}/"
        settings = SETTINGS + status.service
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
    return sum(map(len, encoded.values())) + len(shared.json)
