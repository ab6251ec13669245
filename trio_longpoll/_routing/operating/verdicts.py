"""What the routers of a service, taken together, say of its callers and of each replica.

Each router has its own view, and they differ: one has a broken link, or ejected the replica a
moment before the others. So a state stands only if most of the routers that report on the replica
see it. What a minority sees is shown as a dispute, with the name of one of them.
"""

import math
from statistics import median_low
from typing import Literal, TypeAlias

from ..replica import Replica
from .reports import OLD, Calls, ReplicaReport
from .service_settings import ServiceSettings

Severity: TypeAlias = Literal["ok", "notice", "sick"]
#: A replica's state, and the reason for it.
Verdict: TypeAlias = tuple[str, str]
#: What each router says of one replica, by the router's name.
Views: TypeAlias = dict[str, ReplicaReport]

_SICK = "malformed", "unhealthy", "unavailable", "ejected", "stuck", "failing", "slow", "disputed"
_NOTICE = "suspect", "unlisted", "connecting", "draining", "drained", "standby"
#: Every state that a replica can be shown in, the sickest first.
SEVERITIES: dict[str, Severity] = {
    **dict.fromkeys(_SICK, "sick"),
    **dict.fromkeys(_NOTICE, "notice"),
    **dict.fromkeys(("listed", "ok"), "ok"),
}

#: Fewer bad calls than this may be an accident.
FEWEST = 3
#: A replica is failing from this share of errors, and slow from this many times its peers' time.
FAILING = 0.1
SLOW = 2.0
#: Callers have a problem if this share fail or are shed, or if clearly more than that one give up.
#: Some always do, as when a user presses Stop.
UNSERVED = 0.05
GIVING_UP = 0.25


def judge_callers(calls: Calls) -> str:
    """What is wrong for the callers of one model, if anything."""
    wrong, recent = [], calls.recent
    is_unserved = calls.failed + calls.shed >= max(min(FEWEST, recent), UNSERVED * recent, 1)
    if is_unserved or calls.gave_up >= max(FEWEST, GIVING_UP * recent + math.sqrt(recent)):
        counts = {"failed": calls.failed, "shed": calls.shed, "given up": calls.gave_up}
        ends = ", ".join(f"{count} {how}" for how, count in counts.items() if count)
        wrong.append(f"of the last {recent} calls{_ago(calls)}, {ends}")
    return "; ".join([*wrong, _waiting(calls)] if calls.overdue else wrong)


def judge(
    id: str, record: Replica | str | None, settings: ServiceSettings, views: Views, calls: Calls
) -> Verdict:
    """``record`` is the replica, or what is wrong with its record, or None if it has none."""
    using = _seeing("usable", views)
    if isinstance(record, str):
        return "malformed", record + "; routers still use it as it was" * bool(using)
    sickness = _sickness(record, views, calls)
    # A sick replica that an operator has drained is dealt with, and must not hide the others.
    if id in settings.drained or (record is not None and record.weight == 0):
        why = "an operator has drained it" if id in settings.drained else "its weight is 0"
        why += f"; {len(using)} of {len(views)} routers have yet to apply that" if using else ""
        return "drained", why + ("; also {}: {}".format(*sickness) if sickness else "")
    if sickness is not None:
        return sickness
    if record is None:
        reasons = filter(None, [*using.values(), *_seeing("draining", views).values()])
        return "unlisted", next(reasons, "its record is gone, but routers still have it")
    if settings.split and not settings.split.get(record.version or ""):
        return "standby", "the split gives its version no share"
    for state in ("draining", "connecting"):
        if _seeing(state, views):
            return _as_seen(state, views)
    return "ok" if views else "listed", ""


def _sickness(record: Replica | None, views: Views, calls: Calls) -> Verdict | None:
    if record is not None and record.unhealthy is not None:
        return "unhealthy", f"its check fails: {record.unhealthy}"
    out = {state: _seeing(state, views) for state in ("unavailable", "ejected")}
    state = max(out, key=lambda state: len(out[state]))
    if 2 * sum(map(len, out.values())) > len(views):
        return _as_seen(state, views)
    if calls.overdue:
        return "stuck", _waiting(calls)
    is_old = calls.age >= OLD
    if calls.failed >= max(min(FEWEST, calls.recent), FAILING * calls.recent, 1):
        why = f"{calls.failed} of its last {calls.recent} calls failed{_ago(calls)}"
        # A router that avoids a replica keeps its old errors, though another sees it do well.
        is_well = any(v.recent > FEWEST and not v.failed for v in views.values())
        is_over = is_old or (is_well and not any(v.errors for v in views.values()))
        return "suspect" if is_over or calls.failed < FEWEST else "failing", why
    # A router that has not tried the replica has no opinion of its speed.
    opinions = [v.slowness for v in views.values() if v.latency is not None or v.slowness > 1]
    if (slowness := median_low(opinions or [1])) >= SLOW:
        times = f"{slowness:.1f}" if slowness < 10 else f"{slowness:.0f}"
        why = f"it took {times} times as long as others that do the same work{_ago(calls)}"
        return "suspect" if is_old else "slow", why
    for router, reason in out[state].items():
        who = f"{state} for {len(out[state])} of {len(views)} routers, such as {router}"
        return "disputed", f"{who}: {reason}" if reason else who
    return None


def _seeing(state: str, views: Views) -> dict[str, str]:
    """The routers that see the replica in this state, with their reasons."""
    return {router: view.reason for router, view in views.items() if view.state == state}


def _as_seen(state: str, views: Views) -> Verdict:
    routers = _seeing(state, views)
    reason = next(filter(None, routers.values()), f"it is {state}")
    return state, reason + f" (for {len(routers)} of {len(views)} routers)" * (
        len(routers) < len(views)
    )


def _waiting(calls: Calls) -> str:
    return f"{calls.waiting} waiting for an answer, the oldest for at least {calls.waited} s"


def _ago(calls: Calls) -> str:
    if calls.age >= OLD:
        return ", over a minute ago"
    return f", {calls.age} s ago" if calls.age >= 5 else ""
