"""The settings by which a router protects its callers and its replicas."""

from typing import final

import attrs

from .._core.arguments import LARGEST, check_count, check_number, check_time_limit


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
