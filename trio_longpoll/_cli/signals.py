"""The signals by which supervisors and log rotators ask a daemon to reload."""

import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from .._core.tasks.nursery import open_hidden_nursery

logger = logging.getLogger("trio_longpoll.cli")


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
