"""Our server, on a host or a SQLite file."""

import os
import time

import trio
from trio._core import wait_all_tasks_blocked  # trio.testing would add pytest to our memory.

import trio_longpoll

from ..processes import resident_bytes
from .reporting import arguments, asked, report


async def main(path=None, limits=None):
    memory, start = resident_bytes(os.getpid()), time.perf_counter()
    opening = trio_longpoll.open_sqlite(path) if path else trio_longpoll.open_host()
    limits = trio_longpoll.Limits(**limits or {})
    async with (
        opening as source,
        trio_longpoll.open_server(source, port=0, limits=limits) as server,
    ):
        report(
            port=server.port,
            seconds=time.perf_counter() - start,
            grown=resident_bytes(os.getpid()) - memory,
        )
        while await asked():
            await wait_all_tasks_blocked()
            statistics = source.statistics()
            report(keys=statistics.keys, listeners=statistics.listeners, cpu=time.process_time())


if __name__ == "__main__":
    trio.run(lambda: main(**arguments()))
