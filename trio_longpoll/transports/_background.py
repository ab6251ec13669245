"""Tasks that belong to a connection, and not to the task that opened it.

A nursery must be left on the task that entered it, and in the order of that task's cancel scopes.
Programs do not always treat ``transport.connect`` so: they may enter it under a timeout, or on the
first task that needs it, and keep it in an ``AsyncExitStack``. So a connection's own work runs in
trio's system tasks, which have no such rule, and the connection ends them as it closes.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

logger = logging.getLogger("trio_longpoll")


@asynccontextmanager
async def in_background(function: Callable[[], Awaitable[None]], name: str) -> AsyncIterator[None]:
    """Run a system task. Leaving the block cancels it, and waits until it has ended."""
    scope, ended = trio.CancelScope(), trio.Event()

    async def run() -> None:
        try:
            with scope:
                await function()
        except Exception:  # Out of a system task, it would end the whole program.
            logger.exception("the task %r has failed", name)
        finally:
            ended.set()

    trio.lowlevel.spawn_system_task(run, name=name)
    try:
        yield
    finally:
        scope.cancel()
        with trio.CancelScope(shield=True):
            await ended.wait()
