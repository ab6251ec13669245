"""The command as a real process."""

import subprocess
import sys
from contextlib import asynccontextmanager

from tests.support.programs import ROOT, open_child


def open_command(*arguments, **options):
    command = (sys.executable, "-W", "error", "-m", "trio_longpoll", *arguments)
    return open_child(*command, cwd=ROOT, stderr=subprocess.PIPE, **options)


async def read_log_until(child, *phrases):
    log = b""
    while not all(each.encode() in log for each in phrases):
        log += (data := await child.process.stderr.receive_some())
        assert data, log
    return log.decode()


async def finish(child):
    """Wait for the end, and give the exit code and all of standard error."""
    errors = b"".join([data async for data in child.process.stderr])
    return await child.process.wait(), errors.decode()


@asynccontextmanager
async def open_serve(*flags):
    """Give the URL of ``serve``, which must then stop cleanly at SIGTERM."""
    async with open_command("serve", "--port", 0, *flags) as child:
        yield await child.read_line()
        child.process.terminate()
        code, log = await finish(child)
    assert code == 0 and log.endswith("stopped\n"), log


async def state_of(source):
    return {key: each.value for key, each in (await source.get(prefixes=[""])).changed.items()}
