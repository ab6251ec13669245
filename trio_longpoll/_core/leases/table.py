"""Leases, as the source that grants them sees them.

A lease that goes unrenewed shows that its holder was silent only if this process was listening. If
the process was paused, the renewals are waiting in its sockets. So time in which it was stalled
counts against no lease.

The task that expires leases notices stalls. It never sleeps for more than a quarter of the time
that the nearest lease has left, and any time by which it is overdue is a stall. That
includes its own wait for a long commit, which can only make a lease expire later.
"""

import heapq
import math
import secrets
from collections.abc import Iterable

import attrs
import trio

from ..errors import lease_lost
from ..tasks.alarm import Alarm

#: Waking this many seconds late is ordinary, and no stall.
SLACK = 0.05


@attrs.define(eq=False)
class LiveLease:
    ttl: float
    #: On the table's clock, which is trio's less all stalls.
    deadline: float
    keys: set[str] = attrs.Factory(set)
    #: Whether it has got a whole new ttl after a stall, since it was last renewed.
    extended: bool = False


class LeaseTable:
    """The live leases, with their deadlines and their keys."""

    def __init__(self) -> None:
        self._leases: dict[str, LiveLease] = {}
        #: The lease of each key that has one. Others only read this.
        self.owners: dict[str, LiveLease] = {}
        # To keep renewals cheap, they do not update this heap. When an outdated entry reaches the
        # top, it is pushed back with the lease's real deadline.
        self._deadlines: list[tuple[float, str]] = []
        self._alarm = Alarm()
        self._stalled = 0.0
        #: When the expiring task is overdue, on trio's clock.
        self._overdue_at = math.inf

    def __len__(self) -> int:
        return len(self._leases)

    def grant(self, ttl: float, lease_id: str | None = None) -> str:
        lease_id = lease_id or secrets.token_hex(12)
        deadline = self._now() + ttl
        self._leases[lease_id] = LiveLease(ttl, deadline)
        heapq.heappush(self._deadlines, (deadline, lease_id))
        wake_at = self._next_look()
        self._overdue_at = min(self._overdue_at, wake_at + SLACK)
        self._alarm.ring_at(wake_at)
        return lease_id

    def find(self, lease_id: str) -> LiveLease:
        if lease_id not in self._leases:
            raise lease_lost(lease_id)
        return self._leases[lease_id]

    def renew(self, lease_id: str) -> float:
        lease = self.find(lease_id)
        lease.deadline = self._now() + lease.ttl
        lease.extended = False
        return lease.ttl

    def end(self, lease_id: str) -> set[str]:
        """End a lease, and return its keys. The caller assigns them to none as it removes them."""
        lease = self.find(lease_id)
        keys, lease.keys = lease.keys, set()
        del self._leases[lease_id]
        if len(self._deadlines) > 2 * len(self._leases) + 64:
            self._deadlines = sorted((lease.deadline, id) for id, lease in self._leases.items())
        return keys

    def assign(self, keys: Iterable[str], lease_id: str | None) -> None:
        """Make keys belong to a lease, or to none."""
        owners = self.owners
        if lease_id is not None:
            lease = self._leases[lease_id]
            taken = dict.fromkeys((key for key in keys if key not in lease.keys), lease)
            self.assign(taken, None)
            owners |= taken
            lease.keys.update(taken)
        elif owners:
            for key in keys:
                if key in owners:
                    owners.pop(key).keys.discard(key)

    async def next_expired(self) -> str:
        """Wait for a lease to expire and return its id, for the caller to end. One task only."""
        await trio.lowlevel.checkpoint()
        while True:
            self._count_stall()
            self._alarm.clear()
            self._overdue_at = trio.current_time() + SLACK
            while self._deadlines and self._has_passed(self._deadlines[0][0]):
                _, lease_id = heapq.heappop(self._deadlines)
                if (lease := self._leases.get(lease_id)) is not None:
                    if self._has_passed(lease.deadline):
                        return lease_id
                    heapq.heappush(self._deadlines, (lease.deadline, lease_id))
            wake_at = self._next_look()
            self._overdue_at = wake_at + SLACK
            await self._alarm.sleep_until(wake_at)

    def _has_passed(self, deadline: float) -> bool:
        return deadline + self._stalled <= min(trio.current_time(), self._overdue_at)

    def _next_look(self) -> float:
        now = trio.current_time()
        nearest = self._deadlines[0][0] + self._stalled if self._deadlines else math.inf
        return min(nearest, now + max(SLACK, (nearest - now) / 4))

    def _now(self) -> float:
        """Read the table's clock, which stands still while the expiring task is overdue."""
        return self._count_stall() - self._stalled

    def _count_stall(self) -> float:
        """Add any time by which the expiring task is overdue to the stalls. Return trio's time."""
        now = trio.current_time()
        if (stall := now - self._overdue_at) > 0:
            self._stalled += stall
            self._overdue_at = now
            if stall > 5 * SLACK:
                self._extend(stall, now - self._stalled)
        return now

    def _extend(self, stall: float, now: float) -> None:
        """Give a whole ttl to holders that may have backed off or given up during a stall.

        Each gets this once for each renewal, so that stall after stall keeps no dead holder's keys.
        """
        for lease in self._leases.values():
            if stall > lease.ttl / 3 and not lease.extended:
                lease.deadline = now + lease.ttl
                lease.extended = True
