"""The settings of one router."""

from collections.abc import Callable
from typing import TypedDict

import attrs

from .._core.arguments import check_count, check_time_limit, check_wait
from .events import RouterEvent
from .policies.policy import Policy
from .protection import Ejection, Hedge, RetryBudget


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
