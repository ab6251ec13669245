"""Running the server's command, under the program in ``reaper.py``."""

import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from ..._core.tasks.nursery import open_hidden_nursery

logger = logging.getLogger("trio_longpoll.register")

REAPER = Path(__file__).with_name("reaper.py")


class Child:
    """The running command, as known from the reaper's messages."""

    def __init__(self, name: str, to_reaper: socket.socket) -> None:
        self.name = name
        self._to_reaper = to_reaper
        self.pid: int | None = None
        #: Why it could not be started.
        self.failure = "the process that was to start it has died"
        #: As a shell gives it: 128 + N if signal N ended the command.
        self.exit_code = 137
        #: Set when the command has started, or has failed to.
        self.started = trio.Event()
        self.exited = trio.Event()

    def send_signal(self, number: signal.Signals) -> None:
        logger.info("passing %s on to %s", number.name, self.name)
        with suppress(OSError):  # It may be stopping.
            self._to_reaper.send(bytes([number]))

    async def follow(self, reaper: trio.SocketStream) -> None:
        """Take in the reaper's lines until it has ended."""
        unread = b""
        with suppress(trio.BrokenResourceError):  # It has ended with a signal's number unread.
            async for data in reaper:
                *lines, unread = (unread + data).split(b"\n")
                for event, number in map(bytes.split, lines):
                    self._note(event, int(number))
        if sys.platform != "win32" and self.pid is not None and not self.exited.is_set():
            logger.error("the process that watched over %s was killed; killing it too", self.name)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self.started.set()
        self.exited.set()

    def _note(self, event: bytes, number: int) -> None:
        if event == b"started":
            self.pid = number
            logger.info("started %s (pid %d)", self.name, number)
        elif event == b"failed":
            self.failure = os.strerror(number)
        else:
            self.exit_code = number if number >= 0 else 128 - number
            how = f"exited with code {number}" if number >= 0 else f"was ended by signal {-number}"
            logger.info("%s %s", self.name, how)
            self.exited.set()
        self.started.set()


def _inherited_variables() -> dict[str, str]:
    """The environment without our own variables, which hold tokens and keys, but for the URL."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("TRIO_LONGPOLL_") or name == "TRIO_LONGPOLL_URL"
    }


@asynccontextmanager
async def open_child(
    command: list[str], variables: Mapping[str, str], stop_signal: int, stop_seconds: float
) -> AsyncIterator[Child]:
    """Run a command for the length of a block. Leaving waits until all its processes are gone.

    Raises:
        ValueError: The command cannot be run.
    """
    if sys.platform == "win32":
        raise ValueError("register cannot run a command on Windows; start the server by itself")
    ours, theirs = socket.socketpair()
    child = Child(command[0], ours)
    async with trio.SocketStream(trio.socket.from_stdlib_socket(ours)) as stream:
        with theirs, trio.CancelScope(shield=True):
            settings = map(str, (REAPER, theirs.fileno(), int(stop_signal), stop_seconds))
            reaper = await trio.lowlevel.open_process(
                [sys.executable, "-I", "-S", *settings, *command],
                env={**_inherited_variables(), **variables},
                pass_fds=[theirs.fileno()],
                # Ctrl-C must not reach the server, which has to serve until it is unlisted.
                start_new_session=True,
            )

        async def follow() -> None:
            with trio.CancelScope(shield=True):
                await child.follow(stream)
                await reaper.wait()

        async with open_hidden_nursery() as nursery:
            nursery.start_soon(follow)
            try:
                await child.started.wait()
                if child.pid is None:
                    raise ValueError(f"cannot run {child.name!r}: {child.failure}")
                yield child
            finally:
                with suppress(OSError):  # The reaper may have ended.
                    ours.shutdown(socket.SHUT_WR)
                with trio.move_on_after(stop_seconds, shield=True) as stopping:
                    await reaper.wait()
                if stopping.cancelled_caught:
                    message = "killing what is left of %s after %g s (--stop-timeout)"
                    logger.warning(message, child.name, stop_seconds)
