"""A router on the Pods of a Service, which says when each of them comes or goes."""

import math
import os
import time

import trio

from trio_longpoll import discover, open_host, open_router

from .calling import NoTransport
from .reporting import arguments, asked, report


async def main(kubeconfig):
    def note(event):
        nonlocal count
        count += {"ReplicaAdded": 1, "ReplicaRemoved": -1}[type(event).__name__]
        changes.send_nowait({"at": time.monotonic(), "replicas": count})

    os.environ.update(KUBECONFIG=kubeconfig, no_proxy="*")
    count, (changes, to_report) = 0, trio.open_memory_channel(math.inf)
    async with (
        open_host() as host,
        discover(host, "llm", "k8s+http://llm:8000"),
        open_router(host, "llm", NoTransport(), on_event=note),
    ):
        for _ in (await host.get(prefixes=["replicas/"])).changed:
            await to_report.receive()
        report(replicas=count)
        while await asked():
            report(**await to_report.receive())


if __name__ == "__main__":
    trio.run(lambda: main(**arguments()))
