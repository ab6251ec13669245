"""The replica protocol, on any transport: admitting requests, and reporting to routers.

A router sends a token with each request, and believes only a report that repeats it. A report
that a replica passes on from something behind it has another token, or none, and so cannot be
taken for the replica's own. ``docs/replica-protocol.md`` is the specification.
"""

import secrets
from collections.abc import Callable
from typing import Literal, NamedTuple

from .._core.arguments import check_count
from .._routing.errors import ReplicaBusyError

TOKEN = "replica-token"
REPORT = "replica-report"

State = Literal["ok", "busy", "draining"]


class Report(NamedTuple):
    """A replica's word on one request. ``contended`` is as in ``Reply``."""

    state: str
    queue_length: int
    contended: bool = False

    def write(self, token: str) -> str:
        return f"{token} {self.state} {self.queue_length}{' contended' * self.contended}"

    def raise_if_refused(self) -> None:
        if self.state in ("busy", "draining"):
            raise ReplicaBusyError(self.queue_length, draining=self.state == "draining")


def new_token() -> str:
    return secrets.token_hex(6)


def read_report(report: str, token: str) -> Report | None:
    """The report, if it is well formed and meant for this token."""
    match report.split():
        case [echo, state, length, *more] if echo == token and length.isdecimal():
            return Report(state, int(length), "contended" in more) if len(length) < 10 else None
    return None


class Gate:
    """Admits requests up to a replica's capacity, and none while it drains.

    One thread admits requests. Any thread may release them: that is one atomic step on a set, and
    a second release of the same slot does nothing.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.draining = False
        self.refusals = 0
        #: Whether an ``open_replica`` block is serving through it.
        self.in_use = False
        #: Called after each refusal and each release, on the thread that made it.
        self.on_change: Callable[[], object] | None = None
        self._slots: set[object] = set()
        self._refusals_at_last_reply = 0

    @property
    def ongoing(self) -> int:
        return len(self._slots)

    @property
    def state(self) -> State:
        """What a probe is told."""
        return "draining" if self.draining else "ok"

    def admit(self, slot: object) -> State:
        """Count ``slot`` among the ongoing requests, or say why not."""
        if self.draining or len(self._slots) >= self.capacity:
            self.refusals += 1
            self.announce_change()
            return "draining" if self.draining else "busy"
        self._slots.add(slot)
        return "ok"

    def release(self, slot: object) -> None:
        self._slots.discard(slot)
        self.announce_change()

    def report_reply(self, leaving: int = 0) -> Report:
        """Make the report that goes with a reply.

        It must not count the request that is being answered, so pass ``leaving=1`` if that still
        holds its slot. It says *contended* if any request was refused since the last reply.
        """
        contended = self.refusals > self._refusals_at_last_reply
        self._refusals_at_last_reply = self.refusals
        return Report("ok", len(self._slots) - leaving, contended)

    def announce_change(self) -> None:
        """Have whoever waits for the replica to drain look again."""
        if (on_change := self.on_change) is not None:
            on_change()

    def explain(self, state: State) -> str:
        """The text of a refusal, for a caller that is not a router."""
        if state == "draining":
            return "the replica is shutting down; the request was not started, so try another"
        return (
            f"the replica is at its capacity of {self.capacity} (max_ongoing_requests); "
            "the request was not started, so try again"
        )


class Admission:
    """The public members that the middleware and the interceptors share."""

    def __init__(self, max_ongoing_requests: int = 100) -> None:
        self._gate = Gate(check_count(max_ongoing_requests, "max_ongoing_requests", 1))

    @property
    def max_ongoing_requests(self) -> int:
        """The capacity. It may be set at any time; requests under way are left to finish."""
        return self._gate.capacity

    @max_ongoing_requests.setter
    def max_ongoing_requests(self, capacity: int) -> None:
        self._gate.capacity = check_count(capacity, "max_ongoing_requests", 1)

    @property
    def queue_length(self) -> int:
        """The requests that have been accepted and not yet answered, from all callers."""
        return self._gate.ongoing

    @property
    def draining(self) -> bool:
        """Whether :meth:`drain` has been called."""
        return self._gate.draining

    def drain(self) -> None:
        """Refuse every new request from now on, and let those under way finish."""
        self._gate.draining = True


def gate_of(admission: Admission) -> Gate:
    return admission._gate  # noqa: SLF001
