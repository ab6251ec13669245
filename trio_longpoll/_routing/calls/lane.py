"""The calls of one tenant, of one priority, for one pool; and the order in which they get slots.

Under overload the oldest call is the one about to be given up. Give it the slot, and it is
cancelled half-way, as is the next, so that nothing is answered in time. There are two cures:

* A call with too little time left before its deadline is *passed over*. It moves to a second list,
  which gets only the slots that no other call has a use for.
* Most callers state no deadline, and simply leave. While they are doing so, the newest goes first.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator

import attrs

from ..replicas.pool import Leavers, Pool
from .call import Call

#: A call is passed over once it has less time left than ``MARGIN`` times the ``LIKELY`` quantile of
#: recent durations. Without the margin the estimate could never grow: calls would be started with
#: just that much time left, and cancelled before they showed that they need more.
LIKELY = 0.99
MARGIN = 1.25
#: If durations vary widely, that rule would pass over every call as it arrives. So a call may
#: always spend this share of its time waiting.
LEAST_WAIT = 0.1


def _oldest_first(call: Call) -> tuple[float, ...]:
    return (call.number,)


def _best_chance_first(call: Call) -> tuple[float, ...]:
    return -call.deadline, call.number


@attrs.define(eq=False)
class Lane:
    """It exists while any of its calls waits or holds a slot."""

    pool: Pool
    tenant: str | None
    priority: int
    timely: list[Call] = attrs.Factory(list)
    late: list[Call] = attrs.Factory(list)
    #: Its calls that hold a slot, and the slot time that they have used while others waited.
    running: int = 0
    used_seconds: float = 0.0
    leavers: Leavers = attrs.Factory(Leavers)

    def __len__(self) -> int:
        return len(self.timely) + len(self.late)

    def claim(self, now: float) -> tuple[float, ...]:
        """The lane with the lowest gets the next slot. No two are equal.

        If each user is a tenant, a lane holds one call, so the order between lanes is the queue's.
        """
        next_up = (self.timely or self.late)[-1 if self.leavers.are_many(now) else 0]
        turn = -next_up.number if self.pool.leavers.are_many(now) else next_up.number
        return -self.priority, self.running, self.used_seconds, turn

    def add(self, call: Call) -> None:
        insort(self.timely, call, key=_oldest_first)

    def discard(self, call: Call) -> bool:
        """Take a call out, and return whether it was waiting."""
        for calls, order in (self.timely, _oldest_first), (self.late, _best_chance_first):
            place = bisect_left(calls, order(call), key=order)
            if place < len(calls) and calls[place] is call:
                del calls[place]
                return True
        return False

    def in_turn(self, now: float) -> Iterator[Call]:
        """Give the calls that can still finish in time, and pass over the others."""
        calls, newest_first = self.timely, self.leavers.are_many(now)
        place = len(calls) - 1 if newest_first else 0
        while 0 <= place < (before := len(calls)):
            if not self._is_late(call := calls[place], now):
                yield call
            elif self.discard(call):
                insort(self.late, call, key=_best_chance_first)
            if newest_first:
                place -= 1
            elif len(calls) == before:  # Else the call has gone, and the next is in its place.
                place += 1

    def reconsider(self, now: float) -> None:
        """Give the calls that were passed over their turn back, in case calls have got quicker."""
        for call in self.late:
            if call.deadline < now - 1:  # It is still here, so its caller has moved the deadline.
                call.deadline = math.inf
        self.timely = sorted(self.timely + self.late, key=_oldest_first)
        self.late = []

    def last_in_turn(self, now: float) -> Call:
        return self.late[-1] if self.late else self.timely[0 if self.leavers.are_many(now) else -1]

    def hopeless_at(self, call: Call) -> float:
        """When a call becomes more likely to miss its deadline than to meet it.

        That is when its time left falls to the median of the durations that fit its whole limit.
        """
        durations = self.pool.history.durations
        return call.deadline - durations.quantile(0.5, call.deadline - call.began_at)

    def _is_late(self, call: Call, now: float) -> bool:
        if call.deadline == math.inf:
            return False
        # Calls that would miss this deadline even with no wait say nothing about waiting.
        allowed = call.deadline - call.began_at
        likely = self.pool.history.durations.quantile(LIKELY, allowed)
        needed = min(MARGIN * likely, (1 - LEAST_WAIT) * allowed)
        return now > call.deadline - needed or now > self.hopeless_at(call)
