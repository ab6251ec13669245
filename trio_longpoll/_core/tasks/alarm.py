"""A sleep that another task can cut short."""

import math

import trio


class Alarm:
    """Lets other tasks wake one sleeping task early.

    A task with periodic work often has to do it early: a lease is to be renewed now, or a timer is
    set that is due before all others. It sleeps on an alarm, which anyone may bring forward. A
    request that comes while the task is awake is kept, and shortens its next sleep.
    """

    __slots__ = ("_at", "_scope")

    def __init__(self) -> None:
        self._at = math.inf
        self._scope: trio.CancelScope | None = None

    def ring(self) -> None:
        """End the present sleep, or else the next, at once."""
        self.ring_at(-math.inf)

    def ring_at(self, when: float) -> None:
        """End the present sleep, or else the next, no later than ``when``."""
        if when < self._at:
            self._at = when
            if self._scope is not None:
                self._scope.deadline = when

    def clear(self) -> None:
        """Forget the requests so far. The task calls this when it does their work anyway."""
        self._at = math.inf

    async def sleep_until(self, deadline: float = math.inf) -> None:
        """Sleep until the deadline, or until the alarm rings if that is sooner."""
        self.ring_at(deadline)
        try:
            with trio.CancelScope(deadline=self._at) as self._scope:
                await trio.sleep_forever()
        finally:
            self._scope = None
        self.clear()
