"""A pool: the replicas that can do the same work."""

import math
from typing import Any, Protocol

import attrs

from ..policies.candidates import CandidateSet
from ..replica import Replica
from .history import History
from .limit import Limit, Times

#: The newest goes first once this many callers have left, and until none has for ``MEMORY`` times
#: as long as they had waited.
LEAVERS = 3
MEMORY = 10


@attrs.define(eq=False)
class Leavers:
    """Whether the waiting callers of a lane or a pool are giving up, so the newest goes first."""

    _count: int = 0
    _forget_at: float = -math.inf

    def are_many(self, now: float) -> bool:
        return self._count >= LEAVERS and now < self._forget_at

    def add(self, waited: float, now: float) -> None:
        self._count = self._count + 1 if now < self._forget_at else 1
        self._forget_at = max(self._forget_at, now + MEMORY * waited)


#: Stands for every model that no replica lists. Only those that list none can serve it.
UNLISTED = ""


class Listed(Protocol):
    replica: Replica

    @property
    def models(self) -> tuple[str, ...]: ...


@attrs.define(eq=False)
class Pool:
    """A service's usable replicas, narrowed by model and version. The table keeps it up to date.

    Calls wait by pool, and replicas are compared and ejected within one.
    """

    #: None does not narrow it.
    model: str | None = None
    version: str | None = None
    healthy: CandidateSet = attrs.Factory(CandidateSet)
    #: Those that fail their own health check, which get calls only if there is no other.
    unhealthy: CandidateSet = attrs.Factory(CandidateSet)
    #: Whichever of those two calls go to now.
    candidates: CandidateSet = attrs.Factory(lambda self: self.healthy, takes_self=True)
    history: History = attrs.Factory(History)
    leavers: Leavers = attrs.Factory(Leavers)
    #: The lane that held most slots when last seen, while a replica sheds. It is the queue's.
    busiest: Any = None
    #: The limit of the last replica that was seen to queue.
    limit: Limit | None = None
    #: The tenant that last held most of its slots, and that tenant's reply times since.
    flooder: str | None = None
    flood: Times = attrs.Factory(Times)
    #: When a call last went without a slot: it was turned away, or its caller left.
    short_at: float = -math.inf
    in_flight: int = 0
    #: How many attempts have begun.
    started: int = 0
    #: The moving average of how long a slot is held, as seen while calls wait.
    held_seconds: float = 0.0

    def admits(self, member: Listed) -> bool:
        """A replica that lists no models may serve any."""
        has_model = self.model is None or self.model in member.models or not member.models
        return has_model and self.version in (None, member.replica.version)

    def candidates_like(self, replica: Replica) -> CandidateSet:
        return self.healthy if replica.unhealthy is None else self.unhealthy

    def choose_candidates(self) -> None:
        self.candidates = self.healthy or self.unhealthy
