"""A trio thread, the jobs that other threads give it, and the two ways to wait for one.

Callers post functions to the thread, and wait for its flags. To wake another thread costs a system
call and a hand-over of the GIL, which together can cost more than the call that they carry. So both
ways work in batches. Posted functions gather in an inbox, and only the first of them wakes trio.
Those who wait for flags are woken together, when trio's loop has run every task that was ready.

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
import os
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Generic, TypeVar

import trio

from .._core.arguments import check_number
from .._core.tasks.nursery import is_cancellation, open_hidden_nursery
from .._routing.tasks.nesting import Frame, latest_call

T = TypeVar("T")

#: Waiters are woken when trio's loop goes idle. A busy loop may never do that, so they are also
#: woken after this many of its turns.
MOST_TURNS = 4

#: How many tasks may wait for a job. After a larger burst, the rest end.
MOST_IDLE = 256


class Flag:
    """An event that the trio thread sets once, and that one thread or asyncio task waits for."""

    __slots__ = ("is_set", "waiter")

    def __init__(self) -> None:
        self.is_set = False
        self.waiter: threading.Lock | asyncio.Future[None] | None = None

    def wait(self) -> None:
        lock = threading.Lock()
        lock.acquire()
        # The waiter is stored before the flag is read, and the other side does the reverse. So
        # at least one of the two sees the other.
        self.waiter = lock
        if not self.is_set:
            lock.acquire()

    def future(self) -> asyncio.Future[None]:
        future = self.waiter = asyncio.get_running_loop().create_future()
        if self.is_set:
            future.set_result(None)
        return future


class Portal(trio.abc.Instrument):
    """One client's trio thread, with its inbox and the flags whose waiters are yet to be woken."""

    def __init__(self) -> None:
        #: The parent of the tasks that run jobs. It is None unless the client is open.
        self.nursery: trio.Nursery | None = None
        #: For each such task that is idle, the function that hands it a job.
        self.idle: list[Callable[[Any], None]] = []
        self.forked = False
        self.thread = threading.Thread()
        self._token: trio.lowlevel.TrioToken | None = None
        self._inbox: deque[Callable[[], object]] = deque()
        self._wake_requested = False
        self._flags: deque[Flag] = deque()
        self._turns = 0
        _portals.add(self)

    # For callers

    def launch(self, root: "Job[Any]") -> None:
        """Start the thread, which runs until ``root``, the client's block, has ended."""
        # A daemon, so that a client that is never closed lets the interpreter exit.
        self.thread = threading.Thread(
            target=self._run, args=[root], name="trio_longpoll", daemon=True
        )
        self.thread.start()

    @property
    def thread_is_gone(self) -> bool:
        """Whether the thread stopped with no chance to clean up: in a fork, or as Python exits."""
        return self.forked or sys.is_finalizing()

    def check_process(self) -> None:
        if sys.is_finalizing():
            raise trio.ClosedResourceError("this client has stopped: the interpreter is exiting")
        if self.forked:
            raise RuntimeError(
                "this was opened before the process forked, and stays with the parent. Only the "
                "clients, values, views and routers of trio_longpoll.blocking carry over; open "
                "anything else in the child (with gunicorn, in the post_fork hook)"
            )

    def post(
        self, function: Callable[[], object], soon: Callable[..., object] | None = None
    ) -> None:
        """Have a function run on the trio thread, or on this one if that has ended.

        With an asyncio loop's ``call_soon``, trio is woken once the loop's other tasks have had
        their turn to post too.
        """
        self._inbox.append(function)
        if soon is None:
            self._wake_trio()
        else:
            soon(self._wake_trio)

    def post_after_interrupt(self, function: Callable[[], object]) -> None:
        """Like ``post``. Ctrl-C may have cut the last one short, so trio is woken in any case."""
        self._wake_requested = False
        self.post(function)

    def _wake_trio(self) -> None:
        if not self._inbox or self._wake_requested:
            return
        if self._token is not None:
            self._wake_requested = True
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._run_inbox)
                return
        elif self.thread.is_alive():
            return  # It is starting, and will look in the inbox.
        # Trio has ended, so each function does no more than tell its caller that.
        self._run_inbox()
        self._wake_waiters()

    # For the trio thread

    @asynccontextmanager
    async def serving(self, opening: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        """Open the client and take jobs. They end before it closes, so a lease is still revoked."""
        async with opening as client, open_hidden_nursery() as self.nursery:
            try:
                yield client
            finally:
                self.nursery = None

    def set(self, flag: Flag) -> None:
        if not flag.is_set:
            flag.is_set = True
            self._flags.append(flag)

    def before_io_wait(self, timeout: float) -> None:
        """Called by trio once in each turn of its loop. A timeout of zero means more work."""
        if self._flags:
            self._turns += 1
            if timeout > 0 or self._turns >= MOST_TURNS:
                self._wake_waiters()

    def _run(self, root: "Job[Any]") -> None:
        async def begin() -> None:
            self._token = trio.lowlevel.current_trio_token()
            self._run_inbox()
            await _work(self, root)

        try:
            trio.run(begin, instruments=[self])
        except BaseException as error:  # Such as having no file descriptor left for trio's loop.
            root.end(error)
        self._wake_waiters()

    def _run_inbox(self) -> None:
        self._wake_requested = False
        for function in _emptying(self._inbox):
            function()

    def _wake_waiters(self) -> None:
        self._turns = 0
        futures = defaultdict(list)
        for flag in _emptying(self._flags):
            if isinstance(waiter := flag.waiter, asyncio.Future):
                futures[waiter.get_loop()].append(waiter)
            elif waiter is not None:
                waiter.release()
        for loop, batch in futures.items():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_resolve, batch)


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
            self.context.run(self.portal.nursery.start_soon, _work, self.portal, self)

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
        """Its scope was cancelled: by its caller, or else by its deadline."""
        timed_out = not self._cancelled
        self.end(CallTimeoutError("the call did not end within its timeout") if timed_out else None)

    def _announce_end(self) -> None:
        self.portal.set(self.ended)

    def _cancel(self) -> None:
        if self.scope is not None:
            self.scope.cancel()
        elif not self.ended.is_set:  # It has not begun, and after Ctrl-C it may never be posted.
            self.end(None)


async def _work(portal: Portal, job: Job[Any] | None) -> None:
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


def _emptying(queue: deque[T]) -> Iterator[T]:
    """Take what a queue holds. Once trio has ended, several threads may do so at once."""
    with suppress(IndexError):
        while queue:
            yield queue.popleft()


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


def _note_fork() -> None:
    for portal in _portals:
        portal.forked = True


_portals: weakref.WeakSet[Portal] = weakref.WeakSet()
if sys.platform != "win32" and hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
