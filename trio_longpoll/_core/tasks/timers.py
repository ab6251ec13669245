"""Things to do later, for code that has no task of its own."""

import heapq
import math
from collections.abc import Callable
from itertools import count
from typing import Any, TypeAlias

#: A timeout that fires this late shows that this process stood still. The answer may then be
#: waiting unread in a socket, so the timeout says nothing of the peer.
STALL_SECONDS = 0.5

#: When it is due, its number, and its action, which is None once it is cancelled.
Timer: TypeAlias = list[Any]


class Timers:
    """Pending actions. Their owner calls ``run`` when ``wake_at`` asks it to."""

    def __init__(self, wake_at: Callable[[float], object]) -> None:
        self._wake_at = wake_at
        self._heap: list[Timer] = []
        self._order = count()
        self._cancelled = 0

    def at(self, when: float, action: Callable[[float], object]) -> Timer:
        """Have ``action(now)`` called, no sooner than ``when``."""
        heapq.heappush(self._heap, timer := [when, next(self._order), action])
        self._wake_at(when)
        return timer

    def cancel(self, timer: Timer) -> None:
        timer[2] = None
        self._cancelled += 1
        if 2 * self._cancelled > len(self._heap):
            self._heap[:] = [each for each in self._heap if each[2] is not None]
            heapq.heapify(self._heap)
            self._cancelled = 0

    def run(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            if (action := heapq.heappop(self._heap)[2]) is not None:
                action(now)

    def next_due(self) -> float:
        return self._heap[0][0] if self._heap else math.inf


class Deadline:
    """One action whose time moves often, such as a connection's timeout.

    Putting it off only stores the new time. The timer that was set finds that when it fires.
    """

    __slots__ = ("_armed_for", "_timer", "_timers", "action", "when")

    def __init__(self, timers: Timers, action: Callable[[], object] | None = None) -> None:
        self.action = action
        self.when = self._armed_for = math.inf
        self._timers = timers
        self._timer: Timer | None = None

    def set(self, when: float) -> None:
        self.when = when
        if when < self._armed_for:
            if self._timer is not None:
                self._timers.cancel(self._timer)
            self._timer, self._armed_for = self._timers.at(when, self._fire), when

    def close(self) -> None:
        if self._timer is not None:
            self._timers.cancel(self._timer)
        self._timer = self.action = None
        self._armed_for = -math.inf

    def _fire(self, now: float) -> None:
        self._timer, self._armed_for = None, math.inf
        if self.when > now:
            self.set(self.when)
        elif self.action is not None:
            self.action()
