"""The keys ``_routers/{service}/{id}``, in which routers say what they see.

Rates are per second, over the last few seconds. Fields at their defaults are left out, and unknown
ones are ignored.
"""

import math
import time
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Annotated

import attrs
import msgspec
from msgspec import Meta, Struct

from ..replica import Replica

FORMAT = 1
#: The seconds for which a report outlives a router that has died or is cut off.
TTL = 10.0
#: Ages stop at this many seconds, so that an idle router has nothing new to write.
OLD = 60

# Bounded, so that sums of them stay finite.
Count = Annotated[int, Meta(ge=0, le=10**15)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]


class Calls(Struct, omit_defaults=True, gc=False):
    """What has become of the calls for one model, or to one replica."""

    calls: Amount = 0.0
    #: The calls of the last few seconds, or of as much longer as it takes to have enough; how many
    #: of those ended in each bad way; and the seconds since the last of them.
    recent: Count = 0
    failed: Count = 0
    shed: Count = 0
    gave_up: Count = 0
    age: Count = 0
    #: Calls with no answer yet, the longest of their waits, and whether that is far beyond usual.
    waiting: Count = 0
    waited: Count = 0
    overdue: bool = False


class ReplicaReport(Calls):
    state: str = "usable"
    #: Why it is not usable, or that it is kept although it is not listed.
    reason: str = ""
    in_flight: Count = 0
    errors: Amount = 0.0
    latency: Amount | None = None
    #: How many times as long as its peers it has proved to take.
    slowness: Amount = 1.0


class RouterReport(Struct, omit_defaults=True):
    format: int
    #: When it was written, in Unix time. An idle router leaves this out, and owes no next report.
    time: Amount | None = None
    #: When the router started, in Unix time.
    started: Amount | None = None
    interval: Amount = 1.0
    queued: Count = 0
    in_flight: Count = 0
    calls: Amount = 0.0
    shed: Amount = 0.0
    failures: Amount = 0.0
    #: The empty string stands for calls with no listed model, and for replicas with no version.
    models: dict[str, Calls] = {}
    versions: dict[str, Amount] = {}
    settings_error: str | None = None
    replicas: dict[str, ReplicaReport] = {}
    #: How many replicas there was no room for.
    omitted: Count = 0
    #: The ``fingerprint`` of every replica that has calls from the router or may get some. None is
    #: left out, so a replica that is stopping can tell from this that the router has let go of it.
    using: list[str] = []
    #: The router has taken in the service's records up to this snapshot id, at least.
    snapshot_id: str | None = None


@attrs.define(eq=False)
class Ages:
    """Tells a reader how old reports are, by their routers' clocks and by its own looks at them.

    Those clocks may be wrong. But a report that has changed since the last look is newer than that.
    """

    clock: Callable[[], float] = time.monotonic
    #: By key: a report's ``time``, and by our clock when it was written and when last seen.
    seen: dict[str, tuple[float, float, float]] = attrs.Factory(dict)

    #: The keys whose reports were late at the last look, and when each key was first there.
    late: set[str] = attrs.Factory(set)
    _first_seen: dict[str, float] = attrs.Factory(dict)

    def of_lost(self, keys: Collection[str]) -> dict[str, float]:
        """Take in the reports that are there now, and give the ages of those that were lost.

        A report that was late and then expired is of a router that has died, or stands still with
        its callers waiting. That counts for a minute, or until another router has taken its place.
        """
        now, lost = self.clock(), {}
        self._first_seen = {key: self._first_seen.get(key, now) for key in keys}
        for key in self.seen.keys() - keys:
            written_at, service = self.seen[key][1], key[: key.rindex("/") + 1]
            newer = (other for other, at in self._first_seen.items() if at > written_at)
            is_replaced = any(other.startswith(service) for other in newer)
            if key in self.late and now < written_at + OLD and not is_replaced:
                lost[key] = now - written_at
            else:
                del self.seen[key]
        self.late = set(lost)
        return lost

    def note_start(self, key: str, report: RouterReport) -> None:
        """A router that was there before our first look is no successor of one that is silent."""
        if report.started is not None:
            uptime = (report.time or time.time()) - report.started
            self._first_seen[key] = min(self._first_seen[key], self.clock() - uptime)

    def of(self, key: str, stamp: float) -> float:
        now = self.clock()
        last, written_at, seen_at = self.seen.get(key, (None, 0.0, -math.inf))
        if stamp != last:
            written_at = max(seen_at, now - max(0, time.time() - stamp))
        self.seen[key] = stamp, written_at, now
        return now - written_at


def add_up(parts: Sequence[Calls]) -> Calls:
    """Sum the parts, without the outcomes of any that is much older than the newest."""
    total = Calls(age=min([each.age for each in parts if each.recent], default=0))
    for each in parts:
        total.calls += each.calls
        total.waiting += each.waiting
        total.waited = max(total.waited, each.waited)
        total.overdue |= each.overdue
        if each.age <= total.age + 5:
            total.recent += max(each.recent, each.failed)
            total.failed += each.failed
            total.shed += each.shed
            total.gave_up += each.gave_up
    return total


def fingerprint(replica: Replica) -> str:
    """A short name that tells a replica from a successor with the same id at another address."""
    return f"{zlib.crc32(f'{replica.id} {replica.address}'.encode(errors='replace')):08x}"


def reports_prefix(service: str) -> str:
    return f"_routers/{service}/"


def read_report(value: object) -> RouterReport:
    """Raises ValueError if the value is no report, or is of a later format."""
    try:
        report = msgspec.convert(value, RouterReport)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
    if report.format != FORMAT:
        raise ValueError(f"it is in format {report.format}, and this release reads {FORMAT}")
    return report
