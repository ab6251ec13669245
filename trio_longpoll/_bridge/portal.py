"""A trio thread, and the two ways across: callers post functions to it, and wait for its flags.

To wake another thread costs a system call and a hand-over of the GIL, which together can cost more
than the call that they carry. So both ways work in batches. Posted functions gather in an inbox,
and only the first of them wakes trio. Those who wait for flags are woken together, when trio's loop
has run every task that was ready.
"""

import asyncio
import os
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TypeVar

import trio

from .._core.tasks.nursery import open_hidden_nursery

T = TypeVar("T")

#: Waiters are woken when trio's loop goes idle. A busy loop may never do that, so they are also
#: woken after this many of its turns.
MOST_TURNS = 4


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

    def launch(
        self, main: Callable[[], Awaitable[None]], fail: Callable[[BaseException], None]
    ) -> None:
        """Start the thread, which runs until ``main``, the client's block, has ended."""
        # A daemon, so that a client that is never closed lets the interpreter exit.
        self.thread = threading.Thread(
            target=self._run, args=[main, fail], name="trio_longpoll", daemon=True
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

    def _run(self, main: Callable[[], Awaitable[None]], fail: Callable[..., None]) -> None:
        async def begin() -> None:
            self._token = trio.lowlevel.current_trio_token()
            self._run_inbox()
            await main()

        try:
            trio.run(begin, instruments=[self])
        except BaseException as error:  # Such as having no file descriptor left for trio's loop.
            fail(error)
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
