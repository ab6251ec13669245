"""The errors of routing: three that transports raise, and three that the router raises."""

from functools import partial
from typing import Any

from .._core.errors import LongPollError, public


@public
class ReplicaBusyError(LongPollError):
    """A replica refused a request without starting it, so any other replica may be given it.

    Attributes:
        queue_length: The requests that the replica holds, or ``None`` if it did not say.
        draining: The replica is shutting down, and will take no more.
    """

    def __init__(self, queue_length: int | None, *, draining: bool = False) -> None:
        held = "" if queue_length is None else f", with {queue_length} requests ongoing"
        super().__init__(f"the replica is {'draining' if draining else 'busy'}{held}")
        self.queue_length = queue_length
        self.draining = draining

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), draining=self.draining), (self.queue_length,)


@public
class ReplicaUnavailableError(LongPollError):
    """A replica could not be reached, or the connection to it was lost.

    Attributes:
        maybe_ran: If false, the replica certainly did not start the request.
    """

    def __init__(self, message: str, maybe_ran: bool = True) -> None:
        super().__init__(message)
        self.maybe_ran = maybe_ran


@public
class ReplicaDiedError(LongPollError):
    """A replica is gone for good. The router drops it until it is published anew."""


@public
class NoReplicaError(LongPollError):
    """No replica could take a call for ``no_replica_timeout``. The message says why.

    Attributes:
        cause: The same in words that name no replica, to pass on to callers of your own.
    """

    cause = "no replica is usable"


@public
class BackPressureError(LongPollError):
    """A call was turned away while it waited for a slot, or instead of waiting.

    The queue was full (``max_queued_requests``), a call with a better claim took its place, or it
    could not have finished in time (``fail_fast``). No replica has run it, unless it is idempotent
    and was waiting for a retry.
    """


@public
class CallCancelledError(LongPollError):
    """A submitted call was cancelled, by its ``cancel`` or by the closing of its router."""
