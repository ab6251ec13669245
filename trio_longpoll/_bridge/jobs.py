"""One call on the trio thread, and the two ways to wait for it.

A caller that is interrupted, by Ctrl-C or by asyncio's cancellation, cancels its job and waits
until that has ended, as a trio task would: the slot is free before the caller goes on. If it is
interrupted again it stops waiting, and the job ends by itself.

Starting a task and its cancel scope would be most of what the trio thread spends on a call. So a
task whose job went well keeps its scope and waits for another. One whose job failed or was
cancelled ends, since a cancelled scope cannot be used again.
"""

import asyncio
import contextvars
import math
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import trio

from .._core.arguments import check_number
from .._core.tasks.nursery import is_cancellation
from .._routing.tasks.nesting import Frame, latest_call
from .portal import Flag, Portal

T = TypeVar("T")

#: How many tasks may wait for a job. After a larger burst, the rest end.
MOST_IDLE = 256


class CallTimeoutError(TimeoutError, trio.TooSlowError):
    """A ``timeout=`` has passed. It can be caught by Python's name for that, or by trio's."""


def deadline_after(timeout: float | None) -> float:
    """Turn a caller's ``timeout=`` into a time on the clock of ``time.monotonic``."""
    return math.inf if timeout is None else time.monotonic() + check_number(timeout, "timeout", 0)


def on_trio_clock(deadline: float) -> float:
    if deadline == math.inf:
        return deadline
    return trio.current_time() + (deadline - time.monotonic())


def check_may_block(portal: Portal) -> None:
    portal.check_process()
    if trio.lowlevel.in_trio_run():
        raise RuntimeError(
            "this call would block a trio thread, perhaps the very one that must answer it. In a "
            "callback, use router.submit or hand the work to another thread; in a trio program, "
            "use trio_longpoll itself"
        )


def check_may_await(portal: Portal) -> asyncio.AbstractEventLoop:
    portal.check_process()
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError(
            "trio_longpoll.aio needs a running asyncio loop; under trio, use trio_longpoll itself"
        ) from None


class Job(Generic[T]):
    """One call of an async function on the trio thread, with its cancel scope and its outcome.

    The function runs in a copy of its caller's context, so tracing follows it across.
    """

    #: What the function returned. For a block, it is what the block gives.
    value: T

    def __init__(
        self, portal: Portal, function: Callable[[], Awaitable[T]], deadline: float = math.inf
    ) -> None:
        self.portal = portal
        self.ended = Flag()
        self.error: BaseException | None = None
        self.scope: trio.CancelScope | None = None
        #: Whether it was cut off because its client closed.
        self.client_closed = False
        self._function = function
        self._deadline = deadline
        self.context = contextvars.copy_context()
        self._cancelled = False
        self._latest_call: Frame | None = None

    # For the caller

    def wait(self) -> T:
        check_may_block(self.portal)
        try:
            self.portal.post(self.start)
            self.ended.wait()
        except BaseException:
            self.stop()
            raise
        return self.result()

    async def wait_async(self) -> T:
        self.portal.post(self.start, check_may_await(self.portal).call_soon)
        await self._wait_or_stop(self.ended)
        return self.result()

    async def _wait_or_stop(self, flag: Flag) -> None:
        """Wait on asyncio. If that is cancelled, cancel the job and wait until it has ended."""
        try:
            await flag.future()
        except asyncio.CancelledError:
            self._request_cancel()
            await self.ended.future()
            raise

    def stop(self) -> None:
        """Cancel the job from a plain thread, and wait until it has ended."""
        self._request_cancel()
        if not trio.lowlevel.in_trio_run():
            self.ended.wait()

    def _request_cancel(self) -> None:
        self._cancelled = True
        self.portal.post_after_interrupt(self._cancel)

    def result(self) -> T:
        # The router noted its call in the job's copy of the context. The caller needs it in its
        # own, for ``last_replica`` and for calls that it makes inside a ``reserve`` block.
        if self._latest_call is not None:
            latest_call.set(self._latest_call)
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            self.error = None  # The traceback holds this object: avoid a cycle.

    # For the trio thread

    def start(self) -> None:
        if self.portal.nursery is None:
            self.client_closed = True
            self.end(_closed_error())
        elif self.ended.is_set:
            return
        elif self.portal.idle:
            self.portal.idle.pop()(self)
        else:
            self.context.run(self.portal.nursery.start_soon, work, self.portal, self)

    async def run(self, scope: trio.CancelScope) -> None:
        if self._cancelled:
            return
        self.scope = scope
        if self._deadline != math.inf:
            scope.deadline = on_trio_clock(self._deadline)
            # Trio would notice only on its next turn, by when a write could have been sent.
            if scope.deadline <= trio.current_time():
                scope.cancel()
        try:
            self.value = await self._function()
        finally:
            self._latest_call = latest_call.get()

    def end(self, error: BaseException | None) -> None:
        # The job's scope catches the job's own cancellation, so one that escapes is the client's.
        if error is not None and is_cancellation(error):
            self.client_closed, error = True, _closed_error()
        self.error, self.scope = error, None
        self._announce_end()

    def end_cancelled(self) -> None:
        timed_out = not self._cancelled
        self.end(CallTimeoutError("the call did not end within its timeout") if timed_out else None)

    def _announce_end(self) -> None:
        self.portal.set(self.ended)

    def _cancel(self) -> None:
        if self.scope is not None:
            self.scope.cancel()
        elif not self.ended.is_set:  # It has not begun, and after Ctrl-C it may never be posted.
            self.end(None)


async def work(portal: Portal, job: Job[Any] | None) -> None:
    """Run a job on the current task, and then those that ``Job.start`` hands to it."""
    try:
        with trio.CancelScope() as scope:
            while job is not None:
                await job.run(scope)
                job.end(None)
                job = None  # An idle task must not keep the last reply alive.
                if scope.deadline != math.inf:
                    scope.deadline = math.inf
                if portal.nursery and not scope.cancel_called and len(portal.idle) < MOST_IDLE:
                    job = await _wait_for_job(portal)
        if job is not None:
            job.end_cancelled()
    except BaseException as error:
        if job is None:
            raise
        job.end(error)


async def _wait_for_job(portal: Portal) -> Job[Any]:
    task, handed = trio.lowlevel.current_task(), []

    def hand_over(job: Job[Any]) -> None:
        task.context = job.context
        handed.append(job)
        trio.lowlevel.reschedule(task)

    def abort(_: object) -> trio.lowlevel.Abort:
        portal.idle.remove(hand_over)
        return trio.lowlevel.Abort.SUCCEEDED

    task.context = contextvars.Context()  # An idle task must not keep a caller's variables alive.
    portal.idle.append(hand_over)
    await trio.lowlevel.wait_task_rescheduled(abort)
    return handed.pop()


def run_briefly(portal: Portal, function: Callable[[], T]) -> T:
    """Run a plain function on the trio thread. In a callback, which is there, just call it."""
    if not portal.forked and threading.current_thread() is portal.thread:
        return function()

    async def run() -> T:
        return function()

    return Job(portal, run).wait()


def _closed_error() -> trio.ClosedResourceError:
    return trio.ClosedResourceError("this client is closed: its block has ended")
