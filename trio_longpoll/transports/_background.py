"""Tasks that belong to a connection, and not to the task that opened it.

A nursery must be left on the task that entered it, and in the order of that task's cancel scopes.
Programs do not always treat ``transport.connect`` so: they may enter it under a timeout, or on the
first task that needs it, and keep it in an ``AsyncExitStack``. So a connection's own work runs in
trio's system tasks, which have no such rule, and the connection ends them as it closes.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Self

import trio

logger = logging.getLogger("trio_longpoll")


class Background:
    """A group of system tasks. Leaving its block cancels them, and waits until they have ended."""

    def __init__(self) -> None:
        #: For each task, the scope that cancels it, and the event that it sets as it ends.
        self._tasks: dict[trio.CancelScope, trio.Event] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with trio.CancelScope(shield=True):
            for scope, ended in list(self._tasks.items()):
                scope.cancel()
                await ended.wait()

    def start_soon(self, function: Callable[[], Awaitable[object]], *, name: str) -> None:
        scope, ended = trio.CancelScope(), trio.Event()

        async def run() -> None:
            try:
                with scope:
                    await function()
            except Exception:  # Out of a system task, it would end the whole program.
                logger.exception("the task %r has failed", name)
            finally:
                del self._tasks[scope]
                ended.set()

        trio.lowlevel.spawn_system_task(run, name=name)
        self._tasks[scope] = ended
