"""What a long-running command sets up in its process: reload signals, open files and the GC."""

import gc
import logging
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import trio

from .._core.tasks.nursery import open_hidden_nursery

logger = logging.getLogger("trio_longpoll.cli")

THAW_SECONDS = 3600
OLDEST_GENERATION = 2


def _need_nothing(number: signal.Signals) -> None:
    logger.info("%s needs no action: files are read again whenever they change", number.name)


@asynccontextmanager
async def catch_reloads(
    on_signal: Callable[[signal.Signals], None] = _need_nothing,
) -> AsyncIterator[None]:
    """Pass SIGHUP, SIGUSR1 and SIGUSR2 to a function, rather than die of them.

    SIGHUP also comes when a terminal is closed. Then it counts as SIGTERM.
    """

    async def pass_on(signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if had_terminal and not os.isatty(2):
                signal.raise_signal(signal.SIGTERM)
            else:
                on_signal(signal.Signals(number))

    had_terminal = os.isatty(2)
    if sys.platform == "win32":
        yield
    else:
        with trio.open_signal_receiver(signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2) as signals:
            async with open_hidden_nursery() as nursery:
                nursery.start_soon(pass_on, signals)
                yield


def raise_open_file_limit() -> None:
    """The usual soft limit, 1,024, would stop a server at a thousand listeners."""
    if sys.platform != "win32":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


@asynccontextmanager
async def short_collections() -> AsyncIterator[None]:
    """Keep Python's garbage collector from stopping a server that holds many keys.

    A full collection looks at every object, and nothing else runs meanwhile. Nearly all of a
    server's objects are its state, which has no reference cycles and is freed without the
    collector. So what survives one full collection is frozen, and later ones look at what is new.

    A frozen object that does end in a cycle would never be freed. To bound that leak, one
    collection looks at everything again if memory has doubled, but at most once an hour.
    """
    thawed_at, blocks = time.monotonic(), sys.getallocatedblocks()

    def on_collection(phase: str, info: dict[str, int]) -> None:
        nonlocal thawed_at, blocks
        if info["generation"] != OLDEST_GENERATION:
            return
        if phase == "stop":
            gc.freeze()
            blocks = blocks or sys.getallocatedblocks()
        elif time.monotonic() >= thawed_at + THAW_SECONDS and sys.getallocatedblocks() > 2 * blocks:
            gc.unfreeze()
            thawed_at, blocks = time.monotonic(), 0  # They are counted once the garbage is gone.

    gc.freeze()
    gc.callbacks.append(on_collection)
    try:
        yield
    finally:
        gc.callbacks.remove(on_collection)
        gc.unfreeze()
