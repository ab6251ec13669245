"""Whether callers are giving up while they wait, so that the newest call should go first."""

import math

import attrs

#: The newest goes first once this many callers have left, and until none has for ``MEMORY`` times
#: as long as they had waited.
LEAVERS = 3
MEMORY = 10


@attrs.define(eq=False)
class Leavers:
    """The callers who have lately left one lane, or one pool."""

    _count: int = 0
    _forget_at: float = -math.inf

    def are_many(self, now: float) -> bool:
        return self._count >= LEAVERS and now < self._forget_at

    def add(self, waited: float, now: float) -> None:
        self._count = self._count + 1 if now < self._forget_at else 1
        self._forget_at = max(self._forget_at, now + MEMORY * waited)
