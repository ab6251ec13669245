"""Making a router's report, from running totals that are read once an interval."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from itertools import takewhile
from operator import sub
from typing import Any

from ..calls.queue import Queue
from ..replicas.member import Member
from .reports import FORMAT, OLD, Calls, ReplicaReport, RouterReport, add_up, fingerprint

MOST_REPLICAS = 200
MOST_NAMES = 20
LONGEST_TEXT = 200
#: A report comes once a second, or less often if that would send more replicas than this.
REPLICAS_A_SECOND = 50
#: Rates are taken over this many intervals, and shares over at least this many calls.
WINDOW = 3
ENOUGH = 20
#: No wait of up to this many seconds is overdue, however quick the service usually is.
SHORT_WAIT = 2.0


class Meter:
    """A sliding window over four running totals: all calls, and the failed, shed and given up."""

    def __init__(self) -> None:
        self._totals: Sequence[int] = (0, 0, 0, 0)
        self._steps: deque[tuple[float, list[int]]] = deque()

    def read(self, totals: Sequence[int], since: float, now: float, keep: int = 0) -> list[float]:
        """Take in the totals, and give their rates. The window keeps at least ``keep`` calls."""
        steps = self._steps
        if any(step := list(map(sub, totals, self._totals))):
            self._totals = totals
            steps.append((now, step))
        spare = sum(step[0] for _, step in steps) - max(self._enough(), keep)
        while steps and steps[0][0] <= since and (spare := spare - steps[0][1][0]) >= 0:
            steps.popleft()
        return [_rounded(each / max(now - since, 0.5)) for each in self._sums(since)]

    def recent(self, now: float) -> dict[str, Any]:
        names = "recent", "failed", "shed", "gave_up"
        age = int(min(OLD, now - self._steps[-1][0])) if self._steps else 0
        return dict(zip(names, self._sums(-math.inf), strict=True), age=age)

    def time_of(self, count: int) -> float:
        """When the last so many calls began, at the latest."""
        for at, step in reversed(self._steps):
            if (count := count - step[0]) <= 0:
                return at
        return math.inf

    def _enough(self) -> int:
        """How many calls the window must keep.

        A replica that has recovered should not be blamed for old failures. So the window shrinks to
        the latest run of good calls, once that is too long to be luck at the earlier failure rate.
        """
        newest_first = (step for _, step in reversed(self._steps))
        good = sum(step[0] for step in takewhile(lambda step: not any(step[1:]), newest_first))
        calls, *bad = self._sums(-math.inf)
        luck = max(0.5, 1 - sum(bad) / max(1, calls - good)) ** max(0, good)
        return min(good, ENOUGH) if luck < 0.05 else ENOUGH

    def _sums(self, since: float) -> list[int]:
        steps = [step for at, step in self._steps if at > since]
        return [max(0, sum(column)) for column in zip((0, 0, 0, 0), *steps, strict=True)]


class Readings:
    """A meter for a router as a whole, and one for each of its replicas and models."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._table = queue, queue.table
        self._times = deque([queue.table.clock()], maxlen=WINDOW)
        self._meters = defaultdict[object, Meter](Meter)

    def report(self) -> RouterReport:
        table, totals = self._table, self._table.totals
        since, now = self._times[0], table.clock()
        self._times.append(now)
        members = dict.fromkeys((*table.retiring.values(), *table.members.values()))
        for gone in [each for each in self._meters if type(each) is Member and each not in members]:
            del self._meters[gone]
        seen = {each: self._read_member(each, since, now) for each in members}
        replicas = {member.replica.id: each for member, each in seen.items()}
        kept = sorted(replicas, key=lambda id: (not replicas[id].reason, *_worst(replicas[id])))
        versions: Any = Counter()
        for member, each in seen.items():
            versions[(member.replica.version or "")[:LONGEST_TEXT]] += each.calls
        models = self._read_models(seen, since, now)
        counts = totals.calls, totals.rejections, totals.failures, 0
        calls, shed, failures, _ = self._meters[self].read(counts, since, now)
        return RouterReport(
            FORMAT,
            time=time.time() if models or table.in_flight else None,
            interval=max(1.0, min(len(kept), MOST_REPLICAS) / REPLICAS_A_SECOND),
            queued=self._queue.length,
            in_flight=table.in_flight,
            calls=calls,
            shed=shed,
            failures=failures,
            models=dict(sorted(models.items(), key=lambda each: _worst(each[1]))[:MOST_NAMES]),
            versions={name: _rounded(rate) for name, rate in (+versions).most_common(MOST_NAMES)},
            settings_error=table.settings_error[:LONGEST_TEXT] or None,
            replicas={id: replicas[id] for id in kept[:MOST_REPLICAS]},
            omitted=max(0, len(kept) - MOST_REPLICAS),
            using=[fingerprint(m.replica) for m in members if m.in_flight or m.replica.weight],
            snapshot_id=table.snapshot_id,
        )

    def _read_member(self, member: Member, since: float, now: float) -> ReplicaReport:
        meter, owed = self._meters[member], member.in_flight - member.streams
        totals = member.calls, member.health.all_errors, 0, 0
        calls, errors, *_ = meter.read(totals, since, now, keep=owed)
        # Calls are not timed one by one, so the longest wait is a lower bound: the time since the
        # replica last answered, or since it got the last ``owed`` calls, whichever is longer.
        began = min(max(member.heard_at, member.asked_at), meter.time_of(owed)) if owed else now
        reason = member.reason[:LONGEST_TEXT]
        if member.state == "ejected":
            reason += f"; next try in {max(0, member.health.ejected_until - now):.0f} s"
        return ReplicaReport(
            calls,
            **meter.recent(now),
            **self._wait(owed, now - began, member.models),
            state=member.state,
            reason=reason,
            in_flight=member.in_flight,
            errors=errors,
            latency=_rounded(member.speed.mean) or None,
            slowness=_rounded(member.speed.last_slowness()),
        )

    def _read_models(
        self, seen: dict[Member, ReplicaReport], since: float, now: float
    ) -> dict[str, Calls]:
        table, parts = self._table, defaultdict[str | None, list[Calls]](list)
        for model, counts in table.totals.outcomes.items():
            rate, *_ = self._meters[model].read((sum(counts), *counts[1:]), since, now)
            if (ended := Calls(rate, **self._meters[model].recent(now))).age < OLD:
                parts[model].append(ended)
        queued = defaultdict[str | None, list[float]](list)
        for call in self._queue.waiting():
            is_known = call.spec.model in table.models or call.spec.model in parts
            queued[call.spec.model if is_known else None].append(now - call.began_at)
        for model, waits in queued.items():
            parts[model].append(Calls(**self._wait(len(waits), max(waits), [model])))
        asked_for = {*parts, *(model for model, _ in table.pools)}
        for member, each in seen.items():
            if each.waiting:  # Their model is known only if there is just one that it can be.
                models = asked_for.intersection(member.models)
                owed = Calls(waiting=each.waiting, waited=each.waited, overdue=each.overdue)
                parts[models.pop() if len(models) == 1 else None].append(owed)
        return {(model or "")[:LONGEST_TEXT]: add_up(each) for model, each in parts.items()}

    def _wait(self, count: int, seconds: float, models: Collection[str | None]) -> dict[str, Any]:
        """A wait is overdue if it is three deviations above the usual time for these models."""
        pools = (p for p in self._table.pools.values() if not p.model or p.model in models)
        overdue = seconds > SHORT_WAIT and all(
            seconds > usual.seconds * max(3, math.exp(3 * math.sqrt(usual.variance)))
            for usual in (pool.history.baseline for pool in pools)
        )
        return {"waiting": count, "waited": int(seconds), "overdue": overdue}


def _worst(calls: Calls) -> tuple[float, ...]:
    bad = calls.failed + calls.shed + calls.gave_up
    return -calls.overdue, -bad, -getattr(calls, "slowness", 1), -calls.calls


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")
