"""Waiting in trio for what grpcio finishes on its own threads.

Those threads only ever set an event, through ``TrioToken.run_sync_soon``. What the outcome means
is decided on the caller's task, so one that comes after the caller has gone changes nothing.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import trio

T = TypeVar("T")

#: How long a channel's thread is kept for the next call.
KEEP_THREAD_SECONDS = 5.0


def _set_from_thread(token: trio.lowlevel.TrioToken, event: trio.Event) -> None:
    with suppress(trio.RunFinishedError):
        token.run_sync_soon(event.set)


class Completions:
    """Counts one channel's open calls, in order to keep grpcio's thread alive between them.

    grpcio runs a channel's callbacks on one thread, which it starts when the channel gets a call
    and ends when it has none: calls made one after another would each start a thread. So the
    callback of the last open call holds the thread until there is another.
    """

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._trio_thread = threading.get_ident()
        self._changed = threading.Condition(threading.Lock())
        self._open = 0
        self._opened = 0
        self._closed = False

    def add(self) -> None:
        """Count a call that has just been started, and let go of the thread if it is held."""
        with self._changed:
            self._open += 1
            self._opened += 1
            self._changed.notify_all()

    def remove(self) -> None:
        """Count a stream as ended. ``wait`` does that for a unary call."""
        with self._changed:
            self._open -= 1

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    async def wait(self, future: Any) -> None:
        """Wait for a unary call that has just been started. Cancellation cancels it."""
        done = trio.Event()

        def on_done(_: object) -> None:
            with self._changed:
                self._open -= 1
                opened, last = self._opened, not self._open
            _set_from_thread(self._token, done)
            # A call that was done already runs its callback at once, on trio's thread.
            if last and threading.get_ident() != self._trio_thread:
                with self._changed:
                    if self._opened == opened and not self._closed:
                        self._changed.wait(KEEP_THREAD_SECONDS)

        self.add()
        future.add_done_callback(on_done)
        try:
            await done.wait()
        except BaseException:
            future.cancel()
            raise


class ThreadCall(Generic[T]):
    """One blocking call on a thread from trio's cache. A cancelled wait loses nothing.

    It takes nothing from ``trio.to_thread``'s limiter, which 40 quiet streams would use up.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        self.done = trio.Event()
        token = trio.lowlevel.current_trio_token()

        def deliver(outcome: Any) -> None:
            #: To be called once ``done`` is set, and only once.
            self.result: Callable[[], T] = outcome.unwrap
            _set_from_thread(token, self.done)

        trio.lowlevel.start_thread_soon(function, deliver, name="trio_longpoll gRPC")
