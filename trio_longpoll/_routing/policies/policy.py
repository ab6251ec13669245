"""What a policy is, and what it is shown."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

from ..replica import Replica


class Candidate(Protocol):
    """A usable replica as a policy sees it: a live view, the same object from call to call."""

    @property
    def replica(self) -> Replica:
        """Its record."""

    @property
    def available(self) -> bool:
        """Whether it has a free slot."""

    @property
    def in_flight(self) -> int:
        """The slots that this router holds on it."""

    @property
    def queue_length(self) -> int | None:
        """The requests from all routers that it last reported, or ``None`` if unknown."""

    @property
    def load(self) -> float:
        """The best estimate of the requests that it holds now, from all routers.

        Calls that it has just failed still count, so that failing fast attracts no traffic.
        Reading this has an old queue length refreshed, off the request path.
        """

    @property
    def weight(self) -> float:
        """The weight in its record, scaled down during slow start."""

    @property
    def latency(self) -> float | None:
        """The moving average of its reply times, or ``None`` if it has no recent, good ones."""

    @property
    def peak_latency(self) -> float | None:
        """Its slowest reply time, decaying exponentially with age; ``None`` if unknown."""


class RoutingContext(Protocol):
    """The call that a policy is choosing for."""

    @property
    def request(self) -> Any:
        """The request; ``None`` for :meth:`Router.reserve`."""

    @property
    def key(self) -> str | None:
        """The call's ``key``."""

    @property
    def model(self) -> str | None:
        """The call's ``model``."""

    @property
    def prefix(self) -> str | None:
        """The call's ``prefix``."""


class Policy(Protocol):
    """Chooses the replica for each call."""

    def choose(
        self, candidates: Sequence[Candidate], context: RoutingContext, /
    ) -> Candidate | None:
        """Return one of the candidates, or ``None`` to make the call wait.

        The candidates are the usable replicas that pass the call's ``where`` and are of its version
        in a split, full ones included. At least one is ``available``; choosing one that is not
        makes the call wait too. A waiting call is offered again whenever a slot that it may use is
        freed, so this may run many times for one call. It must not block or call the router. If it
        raises, the router's block fails.
        """


def check_policy(policy: Policy, argument: str) -> Policy:
    if isinstance(policy, type) or not callable(getattr(policy, "choose", None)):
        raise TypeError(
            f"{argument} must be an object with a choose method, such as RoundRobin(), "
            f"not {policy!r}"
        )
    if inspect.iscoroutinefunction(policy.choose):
        raise TypeError(f"the choose method of {argument} must be synchronous: {policy!r}")
    return policy
