"""The memory that the bodies of large requests may take at once.

A body is charged as it arrives, not by the length that it declares, so a slow uploader holds only
what it has really sent. When the budget is spent, the server stops reading, and TCP makes the
senders wait.

Charging piecemeal could fill the budget with half-read bodies, none of which can finish. So one
request at a time may *overdraw*: it reads on to its end, and its memory is freed when it has been
answered. The bodies in memory therefore never exceed the budget by more than one request.
"""

from bisect import insort

import attrs
import trio

from ..._http.messages.refusal import Refusal
from ..._wire.limits import MIB, Limits, past_limit

#: This much of every body is free, so that renewals and small publishes never wait.
FREE_BYTES = 65536

#: Shorter bodies go first, but a body lets others overtake it for only a second per this many
#: bytes of its length, so none starves.
BYTES_PER_SECOND_OF_YIELDING = 4 * MIB


@attrs.define(eq=False)
class Claim:
    """One request's share of the budget."""

    #: Its place in the queue: lower goes first.
    rank: float
    held: int = 0
    #: While it waits: the bytes that it asks for, and what tells it that it has them.
    wanted: int = 0
    granted: trio.Event | None = None
    #: Whether it has been let into the queue. From then on it is never refused.
    queued: bool = False


class MemoryBudget:
    """Owns the count of bytes in flight, and the queue of requests that wait for room."""

    def __init__(self, limits: Limits) -> None:
        self.held = 0
        self._limits = limits
        self._overdrawn: Claim | None = None
        self._waiting: list[Claim] = []

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def claim(self, length: float) -> Claim:
        """Start a claim for a body of about this length. It must be released."""
        return Claim(trio.current_time() + length / BYTES_PER_SECOND_OF_YIELDING)

    async def grow(self, claim: Claim, size: int) -> None:
        """Charge more bytes to a claim, waiting until there is room for them.

        Raises:
            Refusal: There is no room, and the queue is full.
        """
        first = not self._waiting or claim.rank < self._waiting[0].rank
        if (first or claim is self._overdrawn) and self._charge(claim, size):
            return
        most = self._limits.max_queued_requests
        if not claim.queued and most is not None and len(self._waiting) >= most:
            raise self._refusal()
        claim.queued, claim.wanted, claim.granted = True, size, trio.Event()
        insort(self._waiting, claim, key=lambda each: each.rank)
        await claim.granted.wait()

    def release(self, claim: Claim) -> None:
        """End a claim, whether or not it waits, and pass its room on."""
        if claim.granted is not None and not claim.granted.is_set():
            self._waiting.remove(claim)
        self.held -= claim.held
        if claim is self._overdrawn:
            self._overdrawn = None
        while self._waiting and self._charge(self._waiting[0], self._waiting[0].wanted):
            granted = self._waiting.pop(0).granted
            assert granted is not None
            granted.set()

    def _charge(self, claim: Claim, size: int) -> bool:
        if self.held + size > self._limits.max_buffered_bytes:
            if self._overdrawn not in (None, claim):
                return False
            self._overdrawn = claim
        claim.held += size
        self.held += size
        return True

    def _refusal(self) -> Refusal:
        what = (
            f"large requests fill the {self._limits.max_buffered_bytes} bytes of "
            "max_buffered_bytes, and one more would have to wait"
        )
        error = past_limit(what, "max_queued_requests", self._limits)
        return Refusal(503, f"{error}; try again later", [(b"retry-after", b"1")], code="limit")
