"""One replica as one router knows it."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs

from ..replica import Replica
from ..statistics import State
from .health import Health
from .history import KEPT, Arrival
from .limit import Limit
from .load import Load
from .pool import Pool
from .slots import Slots
from .speed import Speed


@attrs.define(eq=False, repr=False)
class Member:
    """The :class:`Candidate` of a replica: its record, its connection and what is known of it.

    ``evidence.py`` and probes feed its small state machines: the ``slots`` taken, their learned
    ``limit``, the load that it has ``reported``, its ``speed`` and its ``health``. The table
    decides from them whether the member is usable.
    """

    replica: Replica
    slots: Slots
    weight: float
    clock: Callable[[], float]
    #: Asks for a probe, if the queue length that it reported is out of date.
    refresh: Callable[["Member", float], None]
    limit: Limit = attrs.Factory(Limit)
    reported: Load = attrs.Factory(Load)
    speed: Speed = attrs.Factory(Speed)
    health: Health = attrs.Factory(Health)
    #: The latest calls that it answered well, and that it shed. A large pool's history has too few.
    served: deque[Arrival] = attrs.Factory(lambda: deque(maxlen=KEPT // 4))
    shed: deque[Arrival] = attrs.Factory(lambda: deque(maxlen=KEPT))

    connection: Any = None
    listed: bool = True
    #: The pools that it is in, which is none unless it is usable.
    pools: list[Pool] = attrs.Factory(list)
    #: The models that it has been found to have, which count if its record lists none.
    learned_models: tuple[str, ...] = ()
    #: Why an operator wants it sent nothing, if so: a drain, a split or a weight of 0.
    set_aside: str = ""
    #: How far slow start has come, in tenths.
    slow_start_step: int = 10
    #: Set while it is kept although the source no longer lists it.
    kept_until: float | None = None

    #: The attempts that it has been sent and has not refused, and its streams that are flowing.
    calls: int = 0
    streams: int = 0
    #: When it last answered a call in any way, and when it last began to owe an answer.
    heard_at: float = -math.inf
    asked_at: float = -math.inf
    #: When a call on it was last given up. It may have gone on with that one.
    abandoned_at: float = -math.inf
    #: When it was last given a call of a tenant that did not hold most of its pool's slots.
    shared_at: float = -math.inf

    #: A replica that fails fast is always idle, which must not count in its favour. So a call with
    #: no good reply goes on counting as load, until its pool has begun a few rounds of others.
    _unproven: float = 0.0
    _unproven_in: Pool | None = None
    _unproven_since: int = 0

    def __repr__(self) -> str:
        return f"<candidate {self.replica.id!r}, {self.state}, {self.in_flight} in flight>"

    @property
    def state(self) -> State:
        if self.pools:
            return "usable" if self.replica.unhealthy is None else "unhealthy"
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
            case "unhealthy":
                return self.replica.unhealthy or ""
            case "ejected":
                return self.health.ejected_for
            case "connecting":
                return "it is being connected"
        if not self.listed:
            return "no longer listed; it is finishing its calls"
        return self.health.outage or self.set_aside

    @property
    def models(self) -> tuple[str, ...]:
        return self.replica.models or self.learned_models

    @property
    def reachable(self) -> bool:
        return self.listed and self.health.outage is None and self.connection is not None

    @property
    def in_flight(self) -> int:
        return self.slots.taken

    @property
    def owes_an_answer(self) -> bool:
        return self.slots.taken > self.streams

    @property
    def available(self) -> bool:
        return self.slots.taken < self.slots.limit

    @property
    def queue_length(self) -> int | None:
        return self.reported.queue_length

    @property
    def load(self) -> float:
        """Reading an old queue length here is what has it refreshed."""
        load: float = self.slots.taken
        if self._unproven:
            load = max(load, round(self._unproven_now()))
        if self.reported.others:
            load += self.reported.others_at(now := self.clock())
            self.refresh(self, now)
        return load

    @property
    def latency(self) -> float | None:
        return self.speed.recent_mean(self.clock(), self.owes_an_answer)

    @property
    def peak_latency(self) -> float | None:
        return self.speed.peak(self.clock(), self.owes_an_answer)

    def backlog(self) -> float:
        """Its load in calls of the usual length. Only the built-in policies read this."""
        if self.speed.seems_slow:
            return (self.load + 1) * self.speed.slowness(self.clock(), self.owes_an_answer) - 1
        return self.load if self._unproven or self.reported.others else self.slots.taken

    def add_unproven(self, pool: Pool, calls: float) -> None:
        self._unproven = self._unproven_now() + calls
        self._unproven_in, self._unproven_since = pool, pool.started

    def _unproven_now(self) -> float:
        if (pool := self._unproven_in) is None:
            return 0.0
        rounds = (pool.started - self._unproven_since) / (
            4 * pool.in_flight + len(pool.healthy) + 1
        )
        if (calls := self._unproven * math.exp(-rounds)) < 0.1:
            self._unproven, self._unproven_in = 0.0, None
        return calls
