"""What a router counts."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate
from typing import Literal, TypeAlias, final

import attrs

from .replica import Replica

State: TypeAlias = Literal[
    "connecting", "usable", "unhealthy", "unavailable", "draining", "ejected"
]

#: What a caller can get.
ANSWERED, FAILED, SHED, GAVE_UP = range(4)

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)


@final
@attrs.frozen
class Histogram:
    """Durations, in fixed buckets.

    Attributes:
        buckets: Pairs of a bound in seconds and the count of all durations up to it, as in
            Prometheus. The last bound is infinity.
        count: How many durations there were.
        sum: Their total, in seconds.
    """

    buckets: tuple[tuple[float, int], ...]
    count: int
    sum: float


@final
@attrs.frozen
class ReplicaStatistics:
    """What a router knows of one replica.

    Attributes:
        replica: Its record.
        state: ``"usable"``; ``"unhealthy"``, if it gets calls only for want of a better one; or
            why it gets none: ``"connecting"``, ``"unavailable"``, ``"ejected"`` or ``"draining"``
            (also when drained, or with no weight or no share of a split).
        in_flight: The slots that this router holds on it.
        queue_length: The requests from all routers that it last reported; ``None`` if unknown.
    """

    replica: Replica
    state: State
    in_flight: int
    queue_length: int | None


@final
@attrs.frozen
class RouterStatistics:
    """What :meth:`Router.statistics` returns. Totals count from the opening of the router.

    Attributes:
        queued: Calls that wait for a slot now.
        in_flight: Slots held now, on removed replicas too.
        replicas: The listed replicas, by id.
        calls: Calls, streams and reservations begun. A broadcast counts once for each replica.
        failures: Those that ended in an error or a failed reply. Cancellation is neither.
        rejections: Those of the failures that were a :exc:`BackPressureError`.
        refusals: Attempts that a busy or draining replica refused.
        retries: Attempts repeated because a replica was lost, or passed ``attempt_timeout``.
        hedges: Second attempts made because the first was slow.
        probes: Probes sent.
        ejections: Times that a replica was ejected.
        queue_wait: How long each attempt waited for its slot.
        latency: How long each reply took from then; for a stream, its head.
    """

    queued: int
    in_flight: int
    replicas: Mapping[str, ReplicaStatistics]
    calls: int
    failures: int
    rejections: int
    refusals: int
    retries: int
    probes: int
    ejections: int
    queue_wait: Histogram
    latency: Histogram
    hedges: int


@attrs.define
class Buckets:
    """The counts behind a :class:`Histogram`."""

    counts: list[int] = attrs.Factory(lambda: [0] * (len(BOUNDS) + 1))
    sum: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.sum += seconds

    def freeze(self, count: int = 0) -> Histogram:
        """Given a ``count`` of all durations, those that were not added are taken to be zero."""
        first, *others = self.counts
        counts = list(accumulate([max(first, count - sum(others)), *others]))
        return Histogram(tuple(zip((*BOUNDS, math.inf), counts, strict=True)), counts[-1], self.sum)


@attrs.define
class Totals:
    """The running counts behind :class:`RouterStatistics`."""

    calls: int = 0
    failures: int = 0
    rejections: int = 0
    refusals: int = 0
    retries: int = 0
    hedges: int = 0
    probes: int = 0
    ejections: int = 0
    #: By model, how many calls have ended in each of the four ways.
    outcomes: dict[str | None, list[int]] = attrs.Factory(lambda: defaultdict(lambda: [0] * 4))
    queue_wait: Buckets = attrs.Factory(Buckets)
    latency: Buckets = attrs.Factory(Buckets)
