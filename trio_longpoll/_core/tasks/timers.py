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
