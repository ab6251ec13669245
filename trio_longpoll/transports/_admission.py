"""A replica's own count of its requests, by which it takes or refuses the next."""

from .._routing.replica import check_count
from ._reports import State


class Admission:
    """What the HTTP middleware and the gRPC interceptor share.

    One thread admits requests. Any thread may end them: that is one atomic step on a set, and a
    second one for the same request does nothing.
    """

    def __init__(self, max_ongoing_requests: int) -> None:
        self.max_ongoing_requests = max_ongoing_requests
        self._slots: set[object] = set()
        self._draining = False
        self._refusals = 0

    @property
    def max_ongoing_requests(self) -> int:
        """The capacity. It may be set at any time; requests under way are left to finish."""
        return self._capacity

    @max_ongoing_requests.setter
    def max_ongoing_requests(self, capacity: int) -> None:
        self._capacity = check_count(capacity, "max_ongoing_requests", 1)

    @property
    def queue_length(self) -> int:
        """The requests that have been accepted and not yet answered, from all callers."""
        return len(self._slots)

    @property
    def draining(self) -> bool:
        """Whether :meth:`drain` has been called."""
        return self._draining

    def drain(self) -> None:
        """Refuse every new request from now on, and let those under way finish."""
        self._draining = True

    def _admit(self, slot: object) -> State:
        """Count ``slot`` among the ongoing requests, or say why not."""
        if self._draining or len(self._slots) >= self._capacity:
            self._refusals += 1
            return "draining" if self._draining else "busy"
        self._slots.add(slot)
        return "ok"

    def _explain(self, state: State) -> str:
        if state == "draining":
            return "the replica is shutting down; the request was not started, so try another"
        return (
            f"the replica is at its capacity of {self._capacity} (max_ongoing_requests); "
            "the request was not started, so try again"
        )
