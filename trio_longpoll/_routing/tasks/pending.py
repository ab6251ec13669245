"""A call that goes on in the background."""

from collections.abc import Callable
from types import TracebackType
from typing import Generic, Self, TypeVar, final

import trio

from ..callbacks import check_callback
from ..calls.call import Call
from ..errors import CallCancelledError
from ..replica import Replica
from .callback_runner import CallbackRunner
from .driver import Driver
from .nesting import latest_call, mark_as_inner

Response_co = TypeVar("Response_co", covariant=True)


@final
class PendingCall(Generic[Response_co]):
    """A call made by :meth:`Router.submit`.

    :meth:`cancel` and :meth:`add_done_callback` may be called from any thread.
    """

    _response: Response_co

    def __init__(
        self,
        driver: Driver,
        call: Call,
        deadline: float,
        owner: CallbackRunner,
        nursery: trio.Nursery,
    ) -> None:
        self._owner = owner
        self._guard = driver.door.guard
        self._service = driver.door.table.service
        self._scope = trio.CancelScope(deadline=deadline)
        self._cancelled = False
        self._replica: Replica | None = None
        self._done = trio.Event()
        self._error: BaseException | None = None
        self._traceback: TracebackType | None = None
        self._callbacks: list[Callable[[Self], object]] = []
        nursery.start_soon(self._run, driver, call)

    def __repr__(self) -> str:
        return f"<trio_longpoll.PendingCall to {self._service!r}{', done' if self.done else ''}>"

    @property
    def done(self) -> bool:
        """Whether the call has ended, in any way."""
        return self._done.is_set()

    @property
    def replica(self) -> Replica | None:
        """The replica that answered, with a response or the application's error; else ``None``."""
        return self._replica

    async def result(self) -> Response_co:
        """Wait for the response. Cancelling this wait does not cancel the call.

        Raises:
            CallCancelledError: The call was cancelled, or the router closed first.
            trio.TooSlowError: Its deadline passed.
            Exception: Whatever :meth:`Router.call` would have raised.
        """
        self._guard.check_thread()
        await self._done.wait()
        # If Ctrl-C ended the call, it is cancelling the block, and must be what comes out of it.
        await trio.lowlevel.checkpoint_if_cancelled()
        return self.result_nowait()

    def result_nowait(self) -> Response_co:
        """Like :meth:`result`, for callbacks. Raise :exc:`trio.WouldBlock` unless :attr:`done`."""
        self._guard.check_thread()
        if not self.done:
            raise trio.WouldBlock
        if self._error is not None:
            # The reader may be a handler of another call.
            mark_as_inner(latest_call.get(), self._error)
            raise self._error.with_traceback(self._traceback)
        return self._response

    def cancel(self) -> None:
        """Cancel the call, unless it has ended."""
        self._owner.hand_over(self._cancel)

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Have ``callback(call)`` run once on :attr:`Router.owner`, after the call has ended.

        It never runs within this method. If it raises, the router's block fails.

        Raises:
            TypeError: The callback is async.
            trio.ClosedResourceError: The router has closed, and its owner is gone.
        """
        check_callback(callback, "a done callback")
        if not self._owner.hand_over(self._add, callback):
            raise self._guard.closed_error()

    def _cancel(self) -> None:
        if not self._scope.cancel_called:
            self._cancelled = True
            self._scope.cancel()

    def _add(self, callback: Callable[[Self], object]) -> None:
        if self.done:
            self._owner.post(callback, self)
        else:
            self._callbacks.append(callback)

    async def _run(self, driver: Driver, call: Call) -> None:
        what = f"the call to {self._service!r}"
        try:
            with self._scope:
                self._response = await driver.call(call)
            if self._cancelled and self._scope.cancelled_caught:
                self._error = CallCancelledError(f"{what} was cancelled")
            elif self._scope.cancelled_caught:
                self._error = trio.TooSlowError(f"{what} did not end by its deadline")
        except BaseException as error:
            closed = self._guard.closed and isinstance(error, trio.ClosedResourceError)
            if isinstance(error, Exception) and not closed:
                self._error, self._traceback = error, error.__traceback__
            else:
                self._error = CallCancelledError(f"{what} was cancelled: its router closed")
                if not closed:
                    raise
        finally:
            frame = latest_call.get()
            self._replica = frame.answered_by if frame else None
            self._done.set()
            for callback in self._callbacks:
                self._owner.post(callback, self)
            self._callbacks.clear()
