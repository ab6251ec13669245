"""Whether one replica is fit to be called.

A replica is *well* unless one of these holds. They come and go independently.

*Outage*: it cannot be reached, or is draining. Only a probe that began after the last such news
ends the outage; ``bad_news`` counts that news, so a probe can tell.
*A run of errors*: none of its latest attempts went well. By itself that may be the callers' doing.
*Ejected*: the run went on while its peers did well. That lasts for a time, and twice as long if it
happens again soon.

This file holds the states. ``outages`` and ``ejection`` decide on the changes, which depend on the
other replicas too, and tell the table of them.
"""

import math

import attrs

from ..._core.tasks.backoff import Backoff
from ..settings import Ejection


@attrs.define(eq=False)
class Run:
    """Attempts in a row that went badly on one replica."""

    #: The number of its first attempt.
    first: int
    errors: int = 0
    #: Those of the errors that are the server's own, and so can eject it.
    faults: int = 0
    tenants: set[str | None] = attrs.Factory(set)
    #: Whether its peers do so much better that the replica must be the cause.
    is_its_own: bool = False
    #: Whether a stream has broken off. A further stream then proves nothing until it has ended.
    broke_off: bool = False
    #: Whether the next call that prefers this replica should try another, for comparison.
    wants_second_opinion: bool = False


@attrs.define(eq=False)
class Health:
    """One replica's outage, its run of errors and its ejections."""

    #: The reason for the outage, while there is one.
    outage: str | None = None
    draining: bool = False
    bad_news: int = 0
    run: Run | None = None
    #: The errors since the router opened, for its report.
    all_errors: int = 0
    ejected_for: str = ""
    ejected_until: float = -math.inf
    #: When its last ejection began, in time and in the router's attempts.
    ejected_at: tuple[float, int] = (-math.inf, 0)
    probe_backoff: Backoff = attrs.Factory(lambda: Backoff(0.02, 1.0))
    _ejection_seconds: float = 0.0

    def succeeded(self) -> None:
        if self.outage is None:
            self.run = None
            self.probe_backoff.reset()

    def eject(self, rule: Ejection, reason: str, now: float, attempts: int) -> float:
        """Begin an ejection, and return its length."""
        again = now < self.ejected_until + rule.max_seconds
        seconds = min(rule.max_seconds, 2 * self._ejection_seconds) if again else rule.seconds
        self.run, self._ejection_seconds = None, seconds
        self.ejected_for, self.ejected_at = reason, (now, attempts)
        self.ejected_until = now + seconds
        return seconds
