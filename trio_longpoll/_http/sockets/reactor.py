"""Waiting for all the sockets and timers on one task, and running the machines that are ready.

A task for each socket costs kilobytes, and waking it costs more than passing on a small request. So
sockets are kept in a selector, and one task waits for that through trio.

No task is started for this. Servers and pools each lend one of their own by ``run``, and a task
that waits for a connection can stand in too. One of all these is the *leader*, and when its own
wait ends it names the next. So nothing outlives its block, and trio's virtual clock and
``wait_all_tasks_blocked`` work as they always do.
"""

import logging
import os
import select
import selectors
import socket
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, Protocol, TypeAlias

import trio

from ..._core.tasks.timers import Timers

logger = logging.getLogger("trio_longpoll.http")

#: How many sockets, or other steps, are served before other tasks get a turn.
BURST = 256
#: How many sockets while steps are left over. Else callers that have had a change, and ask for the
#: next, would hold it up for the rest.
TRICKLE = 4

#: While turns follow each other within this time, a turn lasts about as long, and waits for the
#: sockets by itself. Waiting through trio costs as much as passing on a token. A turn that gives a
#: task something to do ends at once.
BUSY_SECONDS = 0.002

#: The tasks that wait for one thing.
Waiters: TypeAlias = list[trio.lowlevel.Task]


class Watcher(Protocol):
    def on_ready(self, events: int, /) -> None:
        """Called again and again while its socket is ready, and at times when it is not.

        With any ``events`` but ``EVENT_READ``, it may be writable as well as readable.
        """

    def fail(self, reason: str, /) -> None:
        """Called if ``on_ready`` has raised."""


class Sender(Protocol):
    def write(self, data: bytes, /) -> None: ...


class Selector(selectors.DefaultSelector):
    """The system's selector, which can be waited for."""

    @staticmethod
    def has_hung_up(connected: socket.socket) -> bool:
        if sys.platform == "linux":  # Only Linux can see the end behind unread input.
            poll = select.poll()
            poll.register(connected, select.POLLRDHUP)
            return bool(poll.poll(0))
        try:
            return not connected.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def ready(self, timeout: float = 0, most: int = BURST) -> list[tuple[int, int]]:
        """The number of each socket that is ready, and its events."""
        if sys.platform == "linux" and isinstance(self, selectors.EpollSelector):
            # Asking epoll itself saves a tenth of what it costs to pass on a token.
            found: list[tuple[int, int]] = self._selector.poll(timeout, most)  # type: ignore[attr-defined]
            return found
        return [(key.fd, events) for key, events in self.select(timeout)]

    async def wait(self) -> None:
        if hasattr(self, "fileno"):
            await trio.lowlevel.wait_readable(self.fileno())
            return

        # On Windows no selector can be waited for, so each socket gets a task until one is ready.
        async def wait_for(ready: Callable[[int], Any], number: int) -> None:
            with suppress(trio.ClosedResourceError, OSError):
                await ready(number)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for key in self.get_map().values():
                if key.events & selectors.EVENT_READ:
                    nursery.start_soon(wait_for, trio.lowlevel.wait_readable, key.fd)
                if key.events & selectors.EVENT_WRITE:
                    nursery.start_soon(wait_for, trio.lowlevel.wait_writable, key.fd)


class Reactor:
    """The sockets and timers of one network, in one run of trio."""

    def __init__(self, selector_type: type[Selector] = Selector) -> None:
        self.clock = trio.lowlevel.current_clock().current_time
        #: When the present turn began, for the steps in it that need no exact time.
        self.now = self.clock()
        self.timers = Timers(self._wake_at)
        self.selector_type = selector_type
        #: It is open only while it has sockets or a leader.
        self._selector: Selector | None = None
        self._watchers: dict[int, Watcher] = {}
        self._pid = os.getpid()
        self._steps: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._sends: list[tuple[Sender, bytes, Callable[[], object] | None]] = []
        self._is_stepping = self._has_steps_left = False
        #: While steps are running: the sockets that are ready, once a step has asked.
        self._ready: dict[int, int] | None = None
        self._leader: trio.lowlevel.Task | None = None
        self._followers: dict[trio.lowlevel.Task, None] = {}
        self._scope = trio.CancelScope()
        self._is_asleep = self.has_work_for_tasks = False

    def watch(self, number: int, events: int, watcher: Watcher) -> None:
        """Say which events of a socket matter. That must be none before it is closed."""
        if self._selector is None:
            self._selector = self.selector_type()
        # The leader notices a change only if it is waiting for the selector itself.
        if not (self._watchers and hasattr(self._selector, "fileno")):
            self._interrupt()
        if events:
            change = self._selector.modify if number in self._watchers else self._selector.register
            change(number, events)
            self._watchers[number] = watcher
        # A forked child shares the selector, and must not take its parent's sockets out of it.
        elif self._watchers.pop(number, None) is not None and os.getpid() == self._pid:
            self._selector.unregister(number)
        self._close_if_unused()

    def soon(self, step: Callable[..., object], *arguments: object) -> None:
        """Have a step run once whatever is running now has returned."""
        self._steps.append((step, arguments))
        if self._is_asleep:
            self._interrupt()

    def send_soon(self, to: Sender, data: bytes, then: Callable[[], object] | None = None) -> None:
        """Write once the steps that are waiting have run, and then call back.

        Sends that follow each other closely cost less: the first has woken the peer, and no other
        work evicts the kernel's from the processor's caches.
        """
        self._sends.append((to, data, then))
        if self._is_asleep:
            self._interrupt()

    def _send_all(self) -> None:
        sends, self._sends = self._sends, []
        for to, data, _ in sends:
            to.write(data)
        for _, _, then in sends:
            if then is not None:
                try:
                    then()
                except Exception:
                    logger.exception("a step of a connection has failed")

    def is_known_quiet(self, number: int) -> bool:
        """Whether a socket that is being read has nothing. One look serves a run of steps."""
        if self._ready is None:
            if not self._is_stepping or self._selector is None:
                return False
            self._ready = dict(self._selector.ready())
        return number not in self._ready and len(self._ready) < BURST

    def wake(self, waiters: Waiters) -> None:
        for task in waiters:
            self.has_work_for_tasks = True
            if task in self._followers:
                del self._followers[task]
                trio.lowlevel.reschedule(task)
            elif task is self._leader:
                self._interrupt()
        waiters.clear()

    async def run(self) -> NoReturn:
        """Lend this task, until it is cancelled."""
        while True:
            await self.wait([])

    @trio.lowlevel.enable_ki_protection
    async def wait(self, waiters: Waiters) -> None:
        """Join some waiters until they are woken. This is a checkpoint."""

        def stop_following(_: object) -> trio.lowlevel.Abort:
            del self._followers[task]
            return trio.lowlevel.Abort.SUCCEEDED

        waiters.append(task := trio.lowlevel.current_task())
        try:
            if self._leader is None:
                self._leader = task
            else:
                self._followers[task] = None
                await trio.lowlevel.wait_task_rescheduled(stop_following)
            while task in waiters:
                await self._lead(task, waiters)
        finally:
            if task in waiters:
                waiters.remove(task)
            if self._leader is task:
                self._is_asleep = False
                self._leader = next(iter(self._followers), None)  # The oldest stays longest.
                if self._leader is not None:
                    del self._followers[self._leader]
                    trio.lowlevel.reschedule(self._leader)
                self._close_if_unused()

    async def _lead(self, task: trio.lowlevel.Task, waiters: Waiters) -> None:
        """Serve sockets until a timer is due, or until there is other news."""
        # One scope covers many turns, since making one takes as long as passing on a token.
        with trio.CancelScope(deadline=self.timers.next_due()) as self._scope:
            while task in waiters:
                self._is_asleep = not (self._steps or self._sends)
                if not self._is_asleep:
                    await trio.lowlevel.checkpoint()
                elif self._watchers and self._selector is not None:
                    await self._selector.wait()
                else:
                    await trio.sleep_forever()
                self._take_turn(TRICKLE if self._has_steps_left else BURST)
        if self._scope.cancelled_caught:
            # The sockets come first, since an answer may have come while we stood still.
            for _ in range(len(self._watchers) // BURST):
                if self._take_turn() > 0:
                    break
                await trio.lowlevel.cancel_shielded_checkpoint()
            else:
                self._take_turn()
            try:
                self.timers.run(self.clock())
            except Exception:
                logger.exception("a connection's timer has failed")

    def _take_turn(self, most: int = BURST) -> int:
        """Serve the sockets that are ready, and go on for a moment if they keep coming.

        Returns how many more it could have served.
        """
        watchers, selector, began = self._watchers, self._selector, self.clock()
        is_busy = began - self.now < BUSY_SECONDS
        self._is_asleep, self.has_work_for_tasks, self.now = False, False, began
        ready, left = selector.ready(0, most) if watchers and selector else [], most
        while True:
            for number, events in ready:
                if watcher := watchers.get(number):  # Else an earlier step has closed it.
                    try:
                        watcher.on_ready(events)
                    except Exception as error:
                        logger.exception("a connection is closed after an unexpected error")
                        self.soon(watcher.fail, repr(error))
            if self._steps:
                self._run_steps()
            if self._sends:
                self._send_all()
            left -= len(ready)
            has_time = left > 0 and is_busy and self.now < began + BUSY_SECONDS
            if not (has_time and ready and watchers) or self._steps or self.has_work_for_tasks:
                return left
            assert selector is not None
            ready, self.now = selector.ready(BUSY_SECONDS / 2), self.clock()

    def _run_steps(self) -> None:
        steps, self._is_stepping = self._steps, True
        self._has_steps_left = len(steps) > BURST
        for _ in range(min(len(steps), BURST)):  # One that these add waits for the next turn.
            step, arguments = steps.popleft()
            try:
                step(*arguments)
            except Exception:
                logger.exception("a step of a connection has failed")
        self._is_stepping, self._ready = False, None

    def _interrupt(self) -> None:
        if self._is_asleep:
            self._is_asleep = False
            self._scope.cancel()

    def _wake_at(self, when: float) -> None:
        if when < self._scope.deadline:
            self._scope.deadline = when

    def _close_if_unused(self) -> None:
        if self._selector is not None and not self._watchers and self._leader is None:
            self._selector.close()
            self._selector = None
