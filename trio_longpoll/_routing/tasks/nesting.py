"""Calls that are made within calls.

A handler, or a ``reserve`` block, may call a router in turn and let that call's error out. It would
then look as if the outer call's own replica had been lost. So each call on a task has a *frame*,
which knows the one that it was made within, and an error that has left an inner call counts as the
application's in all the outer ones.
"""

from contextvars import ContextVar

from msgspec import Struct

from ..errors import ReplicaBusyError, ReplicaDiedError, ReplicaUnavailableError
from ..replica import Replica

#: The errors by which a transport says that the replica did not answer.
TRANSPORT_ERRORS = (ReplicaBusyError, ReplicaUnavailableError, ReplicaDiedError)


class Frame(Struct, eq=False):
    """What a task remembers of a call. It holds nothing large, since it outlives the call."""

    router: object
    outer: "Frame | None" = None
    is_open: bool = True
    has_inner: bool = False
    answered_by: Replica | None = None
    #: The last few errors that have come out of calls made within it.
    from_within: tuple[Exception, ...] = ()

    def is_transport_error(self, error: Exception) -> bool:
        """Whether an error says that this call's replica, and not one behind it, did not answer."""
        return isinstance(error, TRANSPORT_ERRORS) and error not in self.from_within

    def close(self) -> None:
        self.is_open = False
        if self.outer is not None:  # Else overlapping calls would never be freed.
            self.outer = _nearest_open(self.outer)


def open_frame(router: object) -> Frame:
    """Make the frame that further calls, from this task or its children, are made within."""
    last, frame = latest_call.get(), Frame(router)
    # Most calls follow one that has ended and was made within none, and need no search.
    if last is not None and (last.is_open or last.outer) and (outer := _nearest_open(last)):
        frame.outer, outer.has_inner = outer, True
    latest_call.set(frame)
    return frame


def mark_as_inner(frame: Frame | None, error: BaseException) -> None:
    """Tell a frame, and those around it, that an error came from a call made within them."""
    if isinstance(error, TRANSPORT_ERRORS):
        while (frame := _nearest_open(frame)) is not None:
            frame.from_within = (*frame.from_within[-15:], error)
            frame = frame.outer


def _nearest_open(frame: Frame | None) -> Frame | None:
    while frame is not None and not frame.is_open:
        frame = frame.outer
    return frame


#: The frame of the call that the current task, or the one that started it, has sent last.
latest_call: ContextVar[Frame | None] = ContextVar("latest call", default=None)
