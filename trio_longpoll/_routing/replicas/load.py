"""How many requests other routers have on one replica.

Replies and probes report the replica's queue length. What is left of it after this router's own
calls is the others' share, and that estimate goes through three states:

*Unknown*: there is no report, or the connection was lost since. The others count as none.
*Fresh*: the last report is at most ``FRESH`` seconds old, and counts in full.
*Stale*: it counts for less and less, and a probe should renew it.
"""

import math

import attrs

FRESH = 1.0
#: Replies this close together may have overtaken each other.
TOGETHER = 0.002


@attrs.define(eq=False)
class Load:
    """The last queue length that one replica reported, and when to ask for another."""

    queue_length: int | None = None
    #: How much of the queue length came from other routers.
    others: int = 0
    stale_at: float = -math.inf
    _reported_at: float = -math.inf
    #: How many more replies may have been sent before that report, and so be older news than it.
    _overlapping: int = 0

    def others_at(self, now: float) -> float:
        age = now - self._reported_at
        return self.others if age <= FRESH else self.others * FRESH / age

    def report(self, length: int, ours: int, now: float) -> None:
        """Take in a queue length, of which ``ours`` requests were this router's."""
        others = length - ours if length > ours else 0
        if self._overlapping and now - self._reported_at < TOGETHER:
            # Replies arrive out of order, so this report may still count calls that have since
            # finished. Use it to lower the estimate, never to raise it.
            self._overlapping -= 1
            if others > self.others:
                return
        else:
            self._overlapping = ours
            self._reported_at = now
            self.stale_at = now + FRESH
        self.queue_length = length
        self.others = others

    def forget(self) -> None:
        self.queue_length = None
        self.others = 0
        self._reported_at = -math.inf

    def asked(self, now: float) -> None:
        """A probe is on its way, so ask for no other yet."""
        self.stale_at = now + FRESH

    def cannot_tell(self) -> None:
        """The replica does not report its queue length, so asking again would be in vain."""
        self.forget()
        self.stale_at = math.inf
