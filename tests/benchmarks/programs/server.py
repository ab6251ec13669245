"""Our server, on a host or a SQLite file."""

import os
import ssl
import time

import trio

import trio_longpoll

from ..processes import resident_bytes
from .reporting import arguments, asked, report


async def main(path=None, limits=None, certificate=None, history=True, **settings):
    if certificate:
        settings["ssl_context"] = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        settings["ssl_context"].load_cert_chain(certificate)
    memory, start = resident_bytes(os.getpid()), time.perf_counter()
    opening = (
        trio_longpoll.open_sqlite(path, history=history) if path else trio_longpoll.open_host()
    )
    limits = trio_longpoll.Limits(**limits or {})
    async with (
        opening as source,
        trio_longpoll.open_server(source, port=0, limits=limits, **settings) as server,
    ):
        report(
            port=server.port,
            seconds=time.perf_counter() - start,
            grown=resident_bytes(os.getpid()) - memory,
        )
        while await asked():
            statistics = source.statistics()
            report(keys=statistics.keys, listeners=statistics.listeners)


if __name__ == "__main__":
    trio.run(lambda: main(**arguments()))
