"""Outside programs and child processes."""

import itertools
import os
import secrets
import shutil
import socket
import subprocess
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
import trio

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "docs" / "examples"

_port_numbers = itertools.count(secrets.randbelow(1300))


def require(program):
    """The path of a program. Without it the test is skipped, or fails if CI should have had it."""
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/usr/local/sbin")
    if path is None:
        if os.environ.get("TRIO_LONGPOLL_REQUIRE_PROGRAMS"):
            pytest.fail(f"{program} is not installed")
        pytest.skip(f"{program} is not installed")
    return path


def free_port():
    """For programs that cannot be told to pick their own.

    Something else could take it before they start, or while they restart. So it is below the range
    that the kernel picks from, in a block that each worker of pytest has to itself.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 16
    while True:
        port = 11_000 + 1300 * worker + next(_port_numbers) % 1300
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


async def wait_for_port(port):
    with trio.fail_after(60):
        while True:
            try:
                stream = await trio.open_tcp_stream("127.0.0.1", port)
            except OSError:
                await trio.sleep(0.02)
            else:
                await stream.aclose()
                return


class Child:
    """A child process whose output is read by the line."""

    def __init__(self, process):
        self.process = process
        self._buffer = b""

    async def read_line(self):
        with trio.fail_after(60):
            while b"\n" not in self._buffer:
                data = await self.process.stdout.receive_some()
                assert data, f"{self.process.args} ended early, after {self._buffer!r}"
                self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line.decode()


@asynccontextmanager
async def open_child(*command, **options):
    """Run a process for the length of the block, and make sure that it is gone afterwards."""
    options.setdefault("stdout", subprocess.PIPE)
    process = await trio.lowlevel.open_process([str(word) for word in command], **options)
    try:
        yield Child(process)
    finally:
        with trio.CancelScope(shield=True):
            process.terminate()
            with trio.move_on_after(5):
                await process.wait()
            process.kill()
            await process.wait()
            for pipe in (process.stdin, process.stdout, process.stderr):
                if pipe is not None:
                    await pipe.aclose()
