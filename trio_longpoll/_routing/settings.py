"""The settings of one router, and those by which it protects its callers and its replicas."""

from collections.abc import Callable
from typing import TypedDict, final

import attrs

from .._core.arguments import LARGEST, check_count, check_number, check_time_limit, check_wait
from .events import RouterEvent
from .policies.policy import Policy


@final
@attrs.frozen(kw_only=True)
class Ejection:
    """When a router stops calling a replica that keeps failing, or keeps callers waiting in vain.

    Attributes:
        failures: How many in a row eject it. The transport says what a failure is.
        seconds: The length of its first ejection. Each further one is twice as long.
        max_seconds: The longest ejection. This long without one, a replica starts afresh.
        max_share: The largest share of the reachable replicas that may be ejected at once.
    """

    failures: int = 5
    seconds: float = 10
    max_seconds: float = 300
    max_share: float = 0.5

    def __attrs_post_init__(self) -> None:
        check_count(self.failures, "failures", 1)
        check_time_limit(self.seconds, "seconds")
        check_number(self.max_seconds, "max_seconds", self.seconds, LARGEST)
        check_number(self.max_share, "max_share", 0, 0.5)


@final
@attrs.frozen(kw_only=True)
class RetryBudget:
    """How often a router may repeat calls whose replica was lost. Refusals do not count.

    Attributes:
        per_call: The most retries of one call. Finding a further replica unreachable, with the
            request not started there, does not count towards this.
        ratio: Retries allowed for each call of the last five to ten seconds.
        reserve: Retries allowed in that time beyond those.
    """

    per_call: int = 3
    ratio: float = 0.2
    reserve: int = 100

    def __attrs_post_init__(self) -> None:
        check_count(self.per_call, "per_call", 0)
        check_number(self.ratio, "ratio", 0, 1000)
        check_count(self.reserve, "reserve", 0)


@final
@attrs.frozen
class Hedge:
    """When a router sends a slow, idempotent call to a second replica too.

    Attributes:
        quantile: A call is slow once it has taken longer than this share of recent calls.
        ratio: The largest share of the calls that may be hedged.
    """

    quantile: float = 0.95
    ratio: float = 0.05

    def __attrs_post_init__(self) -> None:
        check_number(self.quantile, "quantile", 0, 1)
        check_number(self.ratio, "ratio", 0, 1)


@attrs.frozen(kw_only=True)
class Settings:
    """The arguments of :func:`open_router` that tune it, with their defaults and checks.

    The live settings, the gateway and its command take their names and defaults from here.
    Every part of a router reads them from the table when it needs them and keeps no copy, so one
    assignment changes them everywhere.
    """

    max_queued_requests: int = 1024
    no_replica_timeout: float = 5
    reset_grace: float = 30
    ejection: Ejection | None = attrs.field(default=Ejection())
    retry_budget: RetryBudget = attrs.field(default=RetryBudget())
    slow_start: float = 0
    probe_timeout: float = 2
    attempt_timeout: float | None = None
    hedge: Hedge | None = None
    fail_fast: bool = False

    def __attrs_post_init__(self) -> None:
        check_count(self.max_queued_requests, "max_queued_requests", 0)
        check_wait(self.no_replica_timeout, "no_replica_timeout")
        check_wait(self.reset_grace, "reset_grace")
        check_wait(self.slow_start, "slow_start")
        check_time_limit(self.probe_timeout, "probe_timeout")
        if not isinstance(self.ejection, Ejection | None):
            raise TypeError(f"ejection must be an Ejection or None, not {self.ejection!r}")
        if not isinstance(self.retry_budget, RetryBudget):
            raise TypeError(f"retry_budget must be a RetryBudget, not {self.retry_budget!r}")
        if self.attempt_timeout is not None:
            check_time_limit(self.attempt_timeout, "attempt_timeout")
        if not isinstance(self.hedge, Hedge | None):
            raise TypeError(f"hedge must be a Hedge or None, not {self.hedge!r}")
        if not isinstance(self.fail_fast, bool):
            raise TypeError(f"fail_fast must be True or False, not {self.fail_fast!r}")


class RouterOptions(TypedDict, total=False):
    """Every keyword of ``open_router``, for type checkers. A test keeps it in step."""

    policy: Policy | None
    max_queued_requests: int
    no_replica_timeout: float
    reset_grace: float
    on_event: Callable[[RouterEvent], object] | None
    ejection: Ejection | None
    retry_budget: RetryBudget
    slow_start: float
    probe_timeout: float
    attempt_timeout: float | None
    hedge: Hedge | None
    fail_fast: bool
    report: bool | None
