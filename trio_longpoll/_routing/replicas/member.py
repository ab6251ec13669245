"""One replica as one router knows it."""

import math
from typing import Any, Protocol

import attrs

from ..replica import Replica
from ..statistics import State
from .health import Health
from .load import Load
from .slots import Slots
from .speed import Speed


class TableView(Protocol):
    """What a member needs of its table to answer a policy, which passes no arguments."""

    def clock(self) -> float: ...
    def mean_in_flight(self) -> float: ...
    def refresh(self, member: "Member", now: float) -> None: ...


@attrs.define(eq=False, repr=False)
class Member:
    """The :class:`Candidate` of a replica. It owns the record, the connection and what is known.

    That is four small state machines: the ``slots`` taken, the load that the replica has
    ``reported``, its ``speed`` and its ``health``. Attempts and probes feed them. The table decides
    from them whether the member is usable.
    """

    table: TableView
    replica: Replica
    slots: Slots
    speed: Speed
    weight: float
    reported: Load = attrs.Factory(Load)
    health: Health = attrs.Factory(Health)

    connection: Any = None
    listed: bool = True
    #: In the roster, and so open to any call.
    usable: bool = False
    #: Why an operator wants it sent nothing, if so: a drain, a split or a weight of 0.
    set_aside: str = ""
    #: The attempts that it has been sent and has not refused.
    calls: int = 0
    #: How far slow start has come, in tenths.
    slow_start_step: int = 10
    #: Set while it is kept although the source no longer lists it.
    kept_until: float | None = None

    def __repr__(self) -> str:
        return f"<candidate {self.replica.id!r}, {self.state}, {self.in_flight} in flight>"

    @property
    def state(self) -> State:
        if self.usable:
            return "usable"
        if self.health.outage is not None:
            return "draining" if self.health.draining else "unavailable"
        if self.set_aside or not self.listed:
            return "draining"
        return "connecting" if self.connection is None else "ejected"

    @property
    def reason(self) -> str:
        """What an operator should know beside its state."""
        match self.state:
            case "usable":
                return "" if self.kept_until is None else "no longer listed; kept while it answers"
            case "ejected":
                return self.health.ejected_for
            case "connecting":
                return "it is being connected"
        if not self.listed:
            return "no longer listed; it is finishing its calls"
        return self.health.outage or self.set_aside

    @property
    def reachable(self) -> bool:
        return self.listed and self.health.outage is None and self.connection is not None

    @property
    def heard_at(self) -> float:
        """When it last answered a call, with a response or the application's error."""
        return max(self.speed.answered_at, self.health.error_reply_at)

    @property
    def in_flight(self) -> int:
        return self.slots.taken

    @property
    def available(self) -> bool:
        return self.slots.taken < self.slots.limit

    @property
    def queue_length(self) -> int | None:
        return self.reported.queue_length

    @property
    def load(self) -> float:
        load: float = self.slots.taken
        if self.reported.others or self.health.errors:
            now = self.table.clock()
            if self.reported.others:
                load += self.reported.others_at(now)
                if now > self.reported.stale_at:
                    self.table.refresh(self, now)
            if self.health.is_suspect(now):
                return max(load, math.ceil(self.table.mean_in_flight()))
        return load

    @property
    def latency(self) -> float | None:
        if self.health.errors > 1:
            return None
        return self.speed.recent_mean(self.table.clock(), self.slots.taken > 0)

    @property
    def peak_latency(self) -> float | None:
        now = self.table.clock()
        return None if self.health.is_suspect(now) else self.speed.peak(now, self.slots.taken > 0)

    @property
    def backlog(self) -> float:
        """Its load in calls of the service's usual length. Only the built-in policies read this."""
        if self.speed.seems_slow:
            return (self.load + 1) * self.speed.slowness(self.table.clock(), self.in_flight > 0) - 1
        return self.load if self.reported.others or self.health.errors else self.slots.taken
