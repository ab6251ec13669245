"""How many calls this router may have on one replica, which other routers use too.

*Open*: the limit is the replica's capacity.
*Narrowed*: the limit is what the router holds, and a timer offers one more slot, then two, then
four, until the slots are open again or the replica refuses one. So a full replica costs one refusal
for each *pause* of the timer, however many calls wait.

Slots narrow at a refusal. They also narrow by one when the replica has said a few times that it is
turning others away: a busy router would else hand each slot on to its own next call for ever.

Each refusal lengthens the pause, and each reply shortens it a little, towards the interval at which
the replica's slots come free. A long pause is shortened more than a short one. So routers that
share a replica end up with about the same pause, and are refused less often than they are served.
"""

import math
import random

import attrs

SHORTEST_PAUSE = 0.005
#: The longest pause is this many times the interval between free slots, within the bounds.
CROWD = 40
LONGEST_PAUSE_BOUNDS = (0.5, 5.0)
#: The router leaves a slot to others after this many replies have said that others were refused.
#: The slot then stands empty until one of them tries, so a shorter turn is fairer and wastes more.
TURN = 3
#: A refusal doubles the pause up to this many intervals between free slots, and then adds a fifth.
DOUBLES_UP_TO = 8
#: Each reply shortens the pause by this share of its excess over that interval, on a log scale.
PULL = 0.015


@attrs.define(eq=False)
class Slots:
    """The count of slots taken on one replica, and the limit to it."""

    capacity: int
    limit: int = attrs.Factory(lambda self: self.capacity, takes_self=True)
    taken: int = 0
    #: After it has shed a call, how many it is known to take. Any further slot is a try.
    proven: float = math.inf
    #: False while the pause is at its shortest, which lets a reply skip ``served``.
    paused: bool = False
    #: By how many slots the limit grows next. It is zero while the slots are open.
    _step: int = 0
    _pause: float = SHORTEST_PAUSE
    _turn: int = 0
    _just_cancelled: bool = False

    @property
    def is_narrowed(self) -> bool:
        return self._step > 0

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self.limit = min(self.limit, capacity) if self._step else capacity

    def served(self, seconds: float) -> None:
        """Take in a call that held its slot for so long."""
        interval = max(SHORTEST_PAUSE, seconds / self.capacity)
        self.paused = self._pause > 1.1 * interval
        if self.paused:
            self._pause *= (interval / self._pause) ** PULL

    def cancelled(self) -> None:
        """Take in that the router has cancelled a call. The replica hears of it a little later."""
        self._just_cancelled = True
        self.proven -= 1  # It may even finish the call.

    def refused(self, usual_seconds: float) -> float | None:
        """Give up a refused call's slot. Return when to ``widen``, unless that is due already."""
        if self._just_cancelled:
            # That call most likely still holds the slot, so this is no sign of other routers. Nor
            # is the next reply, which will say that someone was refused.
            self._just_cancelled, self._turn = False, max(0, self._turn - 1)
            return self._narrow(SHORTEST_PAUSE)
        interval = usual_seconds / self.capacity
        growth = 1.2 if 0 < DOUBLES_UP_TO * interval < self._pause else 2
        self._pause = min(max(growth * self._pause, interval), self._longest_pause(usual_seconds))
        self.paused = True
        return self._narrow(self._pause)

    def ends_turn(self) -> bool:
        """Take in a reply which says that others wait, and return whether to make way."""
        self._turn = (self._turn + 1) % TURN
        return not self._turn

    def make_way(self, usual_seconds: float) -> float | None:
        """Like ``refused``, but for long enough that each of the others has had a try."""
        return self._narrow(self._longest_pause(usual_seconds))

    def shed(self, usual_seconds: float) -> float | None:
        """Like ``refused``, but each try may cost a caller its answer, so tries are few."""
        self._pause, self.paused = self._longest_pause(usual_seconds), True
        self.proven = min(self.limit, self.taken - 1)
        return self._narrow(self._pause)

    def widen(self) -> float | None:
        """Offer more slots. Return in how many seconds to do so again, unless all are open."""
        self.limit = min(self.capacity, self.limit + self._step)
        if self.limit == self.capacity:
            self._step, self.proven = 0, math.inf
            return None
        seconds = self._pause / self._step**2  # Quicker with each step that nothing has refused.
        self._step *= 2
        return _jittered(seconds)

    def _longest_pause(self, usual_seconds: float) -> float:
        low, high = LONGEST_PAUSE_BOUNDS
        return max(low, min(CROWD * usual_seconds / self.capacity, high))

    def _narrow(self, seconds: float) -> float | None:
        self.limit = min(self.limit, self.taken - 1)
        was_open, self._step = not self._step, 1
        return _jittered(seconds) if was_open else None


def _jittered(seconds: float) -> float:
    """Routers that were refused together must not come back together."""
    return max(SHORTEST_PAUSE, seconds) * random.uniform(0.5, 1)
