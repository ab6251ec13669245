"""The task on which every callback of a router runs."""

import inspect
import math
import threading
from collections.abc import Callable
from typing import Any

import trio

from ..callbacks import not_synchronous


class CallbackRunner:
    """Runs callbacks one at a time and in order. Each that it accepts runs exactly once."""

    task: trio.lowlevel.Task

    def __init__(self, on_failure: Callable[[BaseException], object]) -> None:
        self._on_failure = on_failure
        self._thread = threading.get_ident()
        self._token = trio.lowlevel.current_trio_token()
        self._send, self._receive = trio.open_memory_channel[
            tuple[Callable[[Any], object], object] | None
        ](math.inf)
        # Makes a thread's check of ``_closing`` and its hand-over one step.
        self._lock = threading.Lock()
        self._closing = False
        self._finished = False

    def post(self, callback: Callable[[Any], object], argument: object) -> None:
        """Have a callback run. Only for the trio thread."""
        self._send.send_nowait((callback, argument))

    def hand_over(self, step: Callable[..., object], *arguments: object) -> bool:
        """Run a step on the trio thread, from any thread. False if it is too late for that."""
        if threading.get_ident() == self._thread:
            if not self._finished:
                step(*arguments)
            return not self._finished
        with self._lock:
            if not self._closing:
                self._token.run_sync_soon(step, *arguments)
            return not self._closing

    def close(self) -> None:
        """Let the task end, once it has run all that was accepted."""
        with self._lock:
            self._closing = True
            # This comes after every step that a thread has handed over: the token keeps order.
            self._token.run_sync_soon(self._send.send_nowait, None)

    def start(self, nursery: trio.Nursery) -> None:
        """Start the task, as the first in a nursery. Only ``close`` ends it."""
        nursery.start_soon(self._run, name="trio_longpoll router's owner")
        (self.task,) = nursery.child_tasks

    async def _run(self) -> None:
        closed = False
        try:
            with trio.CancelScope(shield=True):
                while not closed or self._receive.statistics().current_buffer_used:
                    if (item := await self._receive.receive()) is None:
                        closed = True
                    else:
                        self._call(*item)
        finally:
            self._finished = True

    def _call(self, callback: Callable[[Any], object], argument: object) -> None:
        try:
            if inspect.iscoroutine(result := callback(argument)):
                result.close()
                raise not_synchronous("a callback", callback)
        except BaseException as error:  # Ctrl-C too: the owner must live to run the others.
            self._on_failure(error)
