"""What the routers of a service, taken together, say of one replica.

Each router has its own view, and they differ: one has a broken link, or ejected the replica a
moment before the others. So a state stands only if most of the routers that report on the replica
see it. What a minority sees is shown as a dispute, with the name of one of them.
"""

from statistics import median
from typing import Literal, NamedTuple, TypeAlias

import attrs

from ..replica import Replica
from .reports import ReplicaReport
from .service_settings import ServiceSettings

Severity: TypeAlias = Literal["ok", "notice", "sick"]

#: Every state that a replica can be shown in, the sickest first.
SEVERITIES: dict[str, Severity] = {
    "malformed": "sick",
    "unhealthy": "sick",
    "unavailable": "sick",
    "ejected": "sick",
    "failing": "sick",
    "slow": "sick",
    "disputed": "sick",
    "unlisted": "notice",
    "connecting": "notice",
    "draining": "notice",
    "drained": "notice",
    "standby": "notice",
    "listed": "ok",
    "ok": "ok",
}

#: A replica is failing from this share of errors, and slow from this many times its peers' time.
FAILING = 0.1
SLOW = 2.0


class Verdict(NamedTuple):
    state: str
    reason: str = ""


@attrs.define(eq=False)
class Observations:
    """Owns the sum of the routers' reports on one replica."""

    routers: int = 0
    in_flight: int = 0
    calls: float = 0.0
    errors: float = 0.0
    #: For each state but "usable", the routers that see the replica so, with their reasons.
    unusable: dict[str, list[tuple[str, str]]] = attrs.Factory(dict)
    #: What a router says of a replica that it uses, which is why it is kept though unlisted.
    remark: str = ""
    _slownesses: list[float] = attrs.Factory(list)
    _timed_calls: float = 0.0
    _seconds: float = 0.0

    def add(self, router: str, report: ReplicaReport) -> None:
        self.routers += 1
        self.in_flight += report.in_flight
        self.calls += report.calls
        self.errors += report.errors
        if report.state != "usable":
            self.unusable.setdefault(report.state, []).append((router, report.reason))
        elif report.reason:
            self.remark = report.reason
        # A router that has not tried the replica has no opinion of its speed.
        if report.latency is not None or report.slowness > 1:
            self._slownesses.append(report.slowness)
        if report.latency is not None:
            # One that has stopped calling it counts only where no router still does.
            weight = report.calls or 1e-9
            self._timed_calls += weight
            self._seconds += weight * report.latency

    @property
    def error_rate(self) -> float | None:
        return self.errors / max(self.calls, self.errors) if self.calls or self.errors else None

    @property
    def latency(self) -> float | None:
        return self._seconds / self._timed_calls if self._timed_calls else None

    @property
    def slowness(self) -> float:
        return median(self._slownesses) if self._slownesses else 1.0


def judge(
    id: str,
    record: Replica | str | None,
    settings: ServiceSettings | None,
    seen: Observations,
) -> Verdict:
    """``record`` is the replica, or what is wrong with its record, or None if it has none."""
    if isinstance(record, str):
        return Verdict("malformed", record)
    sickness = _sickness(record, seen)
    # A sick replica that an operator has drained is dealt with, and must not hide the others.
    if settings is not None and id in settings.drained:
        return _drained("an operator has drained it", seen, sickness)
    if record is not None and record.weight == 0:
        return _drained("its weight is 0", seen, sickness)
    if sickness is not None:
        return sickness
    if record is None:
        if "draining" in seen.unusable and not seen.remark:
            return Verdict("unlisted", _as_seen("draining", seen))
        return Verdict("unlisted", seen.remark or "its record is gone, but routers still have it")
    if settings is not None and settings.split and not settings.split.get(record.version or ""):
        return Verdict("standby", "the split gives its version no share")
    for state in ("draining", "connecting"):
        if state in seen.unusable:
            return Verdict(state, _as_seen(state, seen))
    return Verdict("ok" if seen.routers else "listed")


def _sickness(record: Replica | None, seen: Observations) -> Verdict | None:
    if record is not None and record.unhealthy is not None:
        return Verdict("unhealthy", f"its check fails: {record.unhealthy}")
    counts = {state: len(seen.unusable.get(state, ())) for state in ("unavailable", "ejected")}
    state = max(counts, key=counts.__getitem__)
    if 2 * sum(counts.values()) > seen.routers:
        return Verdict(state, _as_seen(state, seen))
    if (error_rate := seen.error_rate or 0) >= FAILING:
        return Verdict("failing", f"{error_rate:.0%} of its calls fail")
    if (slowness := seen.slowness) >= SLOW:
        times = f"{slowness:.1f}" if slowness < 10 else f"{slowness:.0f}"
        return Verdict("slow", f"it takes {times} times as long as others that do the same work")
    if counts[state]:
        router, reason = seen.unusable[state][0]
        who = f"{state} for {counts[state]} of {seen.routers} routers, such as {router}"
        return Verdict("disputed", f"{who}: {reason}" if reason else who)
    return None


def _as_seen(state: str, seen: Observations) -> str:
    routers = seen.unusable[state]
    reason = next((reason for _, reason in routers if reason), f"it is {state}")
    if len(routers) == seen.routers:
        return reason
    return f"{reason} (for {len(routers)} of {seen.routers} routers)"


def _drained(why: str, seen: Observations, sickness: Verdict | None) -> Verdict:
    parts = [why]
    if using := seen.routers - sum(map(len, seen.unusable.values())):
        parts.append(f"{using} of {seen.routers} routers have yet to apply that")
    if sickness is not None:
        parts.append(f"also {sickness.state}: {sickness.reason}")
    return Verdict("drained", "; ".join(parts))
