"""The memory that the bodies of large requests may take at once.

A body is charged as it arrives, not by the length that it declares, so a slow uploader holds only
what it has really sent. When the budget is spent, the gateway turns a request away. The state
server stops reading instead, and TCP makes the senders wait.

Waiting could fill the budget with half-read bodies, none of which can finish. So a few requests at
a time may *overdraw*: they read on to their ends, and their memory is freed when they have been
answered. The bodies in memory never exceed the budget by more than those.
"""

from bisect import insort
from collections import Counter
from collections.abc import Hashable

import attrs
import trio

#: A body up to this long is free, so that small requests never wait and are never turned away.
#: The number of connections bounds what those take.
FREE_BYTES = 65536


@attrs.define(eq=False)
class Claim:
    """One request's share of the budget. It must be released."""

    #: Its place in the queue: lower goes first.
    rank: float = 0
    held: int = 0
    owner: Hashable = None
    assigned: int = 0
    #: The length that it waits to grow to, and what tells it that it has. None if it never waited.
    wanted: int = 0
    granted: trio.Event | None = None
    #: Cancelling this ends the request, if its body is still arriving.
    reading: trio.CancelScope | None = None


class BodyBudget:
    """Counts the bytes of large bodies in memory, and queues the requests that wait for room."""

    def __init__(self, limit: int, overdrafts: int = 0) -> None:
        self.limit = limit
        self.held = 0
        self.waiting: list[Claim] = []
        self._overdrafts = overdrafts
        self.overdrawn: set[Claim] = set()
        self._by_owner = Counter[Hashable]()

    def grow(self, claim: Claim, size: int) -> bool:
        """Charge for a body that has reached this length, and return whether there was room."""
        if size <= FREE_BYTES:
            return True
        is_first = not self.waiting or claim.rank < self.waiting[0].rank
        return (is_first or claim in self.overdrawn) and self._charge(claim, size)

    def enqueue(self, claim: Claim, size: int) -> trio.Event:
        """Queue for room that ``grow`` did not find. The event is set once it is charged for."""
        claim.wanted, claim.granted = size, trio.Event()
        insort(self.waiting, claim, key=lambda each: each.rank)
        return claim.granted

    def assign(self, claim: Claim, owner: Hashable) -> bool:
        """Say whose a body is, so far. False if the owner has its share, which spares some room."""
        self._unassign(claim)
        if claim.held:
            if self._by_owner[owner] > 3 * (self.limit - self.held):
                return False
            claim.owner, claim.assigned = owner, claim.held
            self._by_owner[owner] += claim.held
        return True

    def _unassign(self, claim: Claim) -> None:
        if claim.assigned:
            self._by_owner[claim.owner] -= claim.assigned
            if not self._by_owner[claim.owner]:
                del self._by_owner[claim.owner]
            claim.assigned = 0

    def release(self, claim: Claim) -> None:
        """End a claim, whether or not it waits, and pass its room on."""
        if claim.granted is not None and not claim.granted.is_set():
            self.waiting.remove(claim)
        self.overdrawn.discard(claim)
        self._unassign(claim)
        self.held -= claim.held
        claim.held = 0
        while self.waiting and self._charge(self.waiting[0], self.waiting[0].wanted):
            granted = self.waiting.pop(0).granted
            assert granted is not None
            granted.set()

    def _charge(self, claim: Claim, size: int) -> bool:
        if self.held + size - claim.held > self.limit and claim not in self.overdrawn:
            if len(self.overdrawn) >= self._overdrafts:
                return False
            self.overdrawn.add(claim)
        self.held += size - claim.held
        claim.held = size
        return True
