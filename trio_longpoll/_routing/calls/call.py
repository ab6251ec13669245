"""What a caller has asked for, and how far it has come."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

import attrs
import trio

from ..callbacks import check_callback
from ..errors import ReplicaBusyError, ReplicaDiedError, ReplicaUnavailableError
from ..replica import Replica
from ..replicas.attempt import Attempt
from ..replicas.member import Member
from .tracing import CallTrace

Where: TypeAlias = Callable[[Replica], object]

#: A deadline that has not been looked up yet. NaN equals nothing, so test for it with ``is``.
UNKNOWN = math.nan

#: The errors by which a transport says that the replica did not answer.
TRANSPORT_ERRORS = (ReplicaBusyError, ReplicaUnavailableError, ReplicaDiedError)


@attrs.define(eq=False, weakref_slot=False)
class Call:
    """One call through all its attempts. Policies see it as their :class:`RoutingContext`."""

    request: Any
    key: str | None = None
    model: str | None = None
    where: Where | None = None
    idempotent: bool = False
    priority: int = 0
    prefix: str | None = None
    #: Finding a task's deadline has a cost, so that is left until the call has to wait.
    deadline: float = UNKNOWN
    #: The caller is still sending the request, so its attempts are neither timed nor hedged.
    is_upload: bool = False
    #: For a broadcast: the one member that will do.
    only: Member | None = None

    #: Its place among the router's calls, oldest first.
    number: int = 0
    #: Whether it has no key, model, prefix or filter.
    is_plain: bool = False
    #: Whether its attempts have a time limit, may be hedged, or are traced.
    is_watched: bool = False
    #: When it was made, and when it last began to wait.
    began_at: float = 0.0
    since: float = 0.0
    #: What ends the wait: a slot, or the reason why it will get none.
    attempt: Attempt | None = None
    error: BaseException | None = None
    wake: Callable[[], object] | None = None
    #: Since when no replica has been of use to it, which ``no_replica_timeout`` limits.
    starved_at: float = math.inf
    #: The version that a split has last given it.
    version: str | None = None

    #: The members that were lost under it, and how many of its retries have counted.
    lost: tuple[Member, ...] = ()
    retries: int = 0
    #: Members that it keeps away from while it may use any other.
    avoid: tuple[Member, ...] = ()
    answered_by: Replica | None = None
    trace: CallTrace | None = None

    #: A handler, or a ``reserve`` block, may call a router in turn. An error from that further call
    #: must not be blamed on this one's replica, so each call knows the one that it is made within.
    outer: "Call | None" = None
    is_open: bool = False
    has_inner: bool = False
    #: The last few errors that have come out of calls made within it.
    from_within: tuple[Exception, ...] = ()
    #: The errors by which its own attempts have passed ``attempt_timeout``.
    _timeouts: tuple[Exception, ...] = ()

    def check(self) -> None:
        for argument, value in ("key", self.key), ("model", self.model), ("prefix", self.prefix):
            if not isinstance(value, str | None):
                raise TypeError(f"{argument} must be a string or None, not {value!r}")
        if isinstance(self.priority, bool) or not isinstance(self.priority, int):
            raise TypeError(f"priority must be a whole number, not {self.priority!r}")
        if self.where is not None:
            check_callback(self.where, "where")

    def open(self) -> None:
        """Make it the call that further calls, from this task or its children, are made within."""
        last = latest_call.get()
        # Most calls follow one that has ended and was made within none, and need no search.
        if last is not None and (last.is_open or last.outer) and (outer := _nearest_open(last)):
            self.outer, outer.has_inner = outer, True
        self.is_open = True
        latest_call.set(self)

    def forget_ended(self) -> None:
        """Let go of outer calls that have ended, or overlapping calls would never be freed."""
        self.outer = _nearest_open(self.outer)

    def time_out(self, message: str) -> trio.TooSlowError:
        """Make the error by which one of its attempts passes ``attempt_timeout``."""
        self._timeouts += (error := trio.TooSlowError(message),)
        return error

    def is_transport_error(self, error: Exception) -> bool:
        """Whether an error says that this call's replica, and not one behind it, did not answer."""
        if isinstance(error, TRANSPORT_ERRORS):
            return error not in self.from_within
        return error in self._timeouts

    def end_wait(self) -> None:
        if self.wake is not None:
            self.wake()


def mark_as_inner(call: Call | None, error: BaseException) -> None:
    """Tell a call, and those around it, that an error came from a call made within them."""
    if isinstance(error, TRANSPORT_ERRORS):
        while (call := _nearest_open(call)) is not None:
            call.from_within = (*call.from_within[-15:], error)
            call = call.outer


def _nearest_open(call: Call | None) -> Call | None:
    while call is not None and not call.is_open:
        call = call.outer
    return call


#: The call that the current task, or the one that started it, has sent last.
latest_call: ContextVar[Call | None] = ContextVar("latest call", default=None)
