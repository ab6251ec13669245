"""The order in which waiting calls are offered a slot.

Under overload the oldest call is the one about to expire. Give it the slot, and it is cancelled
half-way, as is the next, so that nothing is answered in time. A call with too little time left is
therefore *passed over*: it moves to a second list, which gets only the slots that the first has no
use for.
"""

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sized
from itertools import chain, islice

import attrs

from ..replicas.durations import Durations
from .call import Call

#: A call is passed over once it has less time left than ``MARGIN`` times the ``LIKELY`` quantile of
#: recent durations. Without the margin the estimate could never grow: calls would be started with
#: just that much time left, and cancelled before they showed that they need more.
LIKELY = 0.99
MARGIN = 1.25
#: If durations vary widely, that rule would pass over every call as it arrives. So a call may
#: always spend this share of its time waiting.
LEAST_WAIT = 0.1
#: The most calls that are looked at to judge the line for a new one, however long it is.
SAMPLE = 64
#: A call that still waits this long after its deadline has had that deadline moved by its caller.
OVERDUE_SECONDS = 1


def _oldest_first(call: Call) -> tuple[float, ...]:
    return -call.priority, call.number


def _best_chance_first(call: Call) -> tuple[float, ...]:
    return -call.priority, -call.deadline, call.number


@attrs.define(eq=False)
class Line:
    """Owns the waiting calls, and judges which of them can still finish in time."""

    durations: Durations
    timely: list[Call] = attrs.Factory(list)
    late: list[Call] = attrs.Factory(list)

    def __len__(self) -> int:
        return len(self.timely) + len(self.late)

    def __iter__(self) -> Iterator[Call]:
        return chain(self.timely, self.late)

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

    def offer(
        self,
        take: Callable[[Call], bool],
        slots: Sized,
        now: float,
        versions: Container[str | None] | None = None,
    ) -> None:
        """Offer each call in order to ``take``, until ``slots`` is empty. Those it accepts leave.

        ``versions`` is given when a single slot has come free under a split. Only calls that wait
        for one of those versions are offered, and the first that gets the slot ends the round. That
        keeps it cheap while an overloaded version has many calls in the line.
        """
        for calls in self.timely, self.late:
            place, end = 0, len(calls)
            while slots and place < end:
                call = calls[place]
                if versions is not None and call.version not in versions:
                    place += 1
                elif calls is self.timely and self._is_late(call, now):
                    insort(self.late, calls.pop(place), key=_best_chance_first)
                    end -= 1
                elif take(call):
                    del calls[place]
                    end -= 1
                    if versions is not None and call.attempt is not None:
                        return
                else:
                    place += 1

    def reconsider(self, now: float) -> None:
        """Give the calls that were passed over their turn back, in case calls have got quicker."""
        for call in self.late:
            if call.deadline < now - OVERDUE_SECONDS:
                call.deadline = math.inf
        self.timely = sorted(self, key=_oldest_first)
        self.late = []

    def ahead_of(self, call: Call) -> float:
        """About how many calls would be offered any slot before this one."""
        ahead = bisect_left(self.timely, _oldest_first(call), key=_oldest_first)
        sample = self.timely[: ahead : 1 + ahead // SAMPLE]
        rivals = sum(each.where is None and each.version == call.version for each in sample)
        return rivals and ahead * rivals / len(sample)

    def displaced_by(self, call: Call) -> Call | None:
        """The call that should give up its place in a full line to this one, if any.

        It is the last of the lowest priority: the one with the worst chance, or else the youngest.
        Under a split it may also be the last of a version that takes up most of the line, so that
        an overloaded canary leaves the other versions room to wait.
        """
        last = min(self.late[-1:] + self.timely[-1:], key=lambda each: each.priority, default=None)
        if last is None or last.priority < call.priority:
            return last
        if call.version is None:
            return None
        places = Counter(each.version for each in islice(self, 0, None, 1 + len(self) // SAMPLE))
        [(crowded, most)] = places.most_common(1)
        if most <= 2 * places[call.version]:
            return None
        from_the_end = chain(reversed(self.late), reversed(self.timely))
        last = next(each for each in from_the_end if each.version == crowded)
        return last if last.priority <= call.priority else None

    def hopeless_at(self, call: Call) -> float:
        """When a call becomes more likely to miss its deadline than to meet it.

        That is when its time left falls to the median of the durations that fit its whole limit.
        """
        return call.deadline - self.durations.quantile(0.5, call.deadline - call.began_at)

    def _is_late(self, call: Call, now: float) -> bool:
        if call.deadline == math.inf:
            return False
        # Calls that would miss this deadline even with no wait say nothing about waiting.
        allowed = call.deadline - call.began_at
        needed = min(MARGIN * self.durations.quantile(LIKELY, allowed), (1 - LEAST_WAIT) * allowed)
        return now > call.deadline - needed or now > self.hopeless_at(call)
