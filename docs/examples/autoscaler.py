"""A controller that scales a service by the queue lengths of its replicas.

    python autoscaler.py

The controller probes the replicas, so it sees the load from every router. Here a replica is a task
with a port of its own; in production, `start_replica` would start a process or a container. The
program raises the load, lowers it again, and ends.
"""

import itertools
import math
from collections import Counter, deque
from typing import Any, NoReturn

import trio

from trio_longpoll import (
    Connection,
    LongPollError,
    Router,
    Source,
    open_host,
    open_router,
    open_view,
)
from trio_longpoll.transports.http import HTTPTransport, Request, Response, open_replica

SERVICE = "worker"
TARGET_QUEUE_LENGTH = 3
FEWEST, MOST = 1, 4
INTERVAL_SECONDS = 0.2
#: Scale up at once, but down only to the most that was needed in this many intervals.
PATIENCE = 5


async def app(scope: dict[str, Any], receive: Any, send: Any) -> None:
    if scope["type"] == "http":
        await trio.sleep(0.2)  # The work.
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"done"})


class Controller:
    def __init__(self, source: Source, nursery: trio.Nursery) -> None:
        self._source = source
        self._nursery = nursery
        self._numbers = itertools.count(1)
        self._running: list[tuple[Connection[Request, Response], trio.Event]] = []

    async def run(self) -> NoReturn:
        needs = deque[int](maxlen=PATIENCE)
        while True:
            ongoing = await self._total_queue_length()
            needs.append(math.ceil(ongoing / TARGET_QUEUE_LENGTH))
            wanted = min(MOST, max(FEWEST, *needs))
            if wanted != len(self._running):
                print(f"{ongoing} requests ongoing: scaling from {len(self._running)} to {wanted}")
            while len(self._running) < wanted:
                self._running.append(await self._nursery.start(self.start_replica))
            while len(self._running) > wanted:
                _, stop = self._running.pop()
                stop.set()
            await trio.sleep(INTERVAL_SECONDS)

    async def start_replica(self, task_status: trio.TaskStatus[Any]) -> None:
        """Run a replica until it is told to stop. It then deregisters, and finishes its work."""
        id, stop = f"r{next(self._numbers)}", trio.Event()
        async with (
            open_replica(self._source, SERVICE, app, id=id, max_ongoing_requests=6) as served,
            HTTPTransport().connect(served.replica) as connection,
        ):
            task_status.started((connection, stop))
            await stop.wait()

    async def _total_queue_length(self) -> int:
        # A replica that does not answer counts as on target, so silence scales nothing down.
        lengths = [TARGET_QUEUE_LENGTH] * len(self._running)

        async def probe(index: int, connection: Connection[Request, Response]) -> None:
            try:
                lengths[index] = await connection.probe() or 0
            except LongPollError as error:
                print(f"a probe failed: {error}")

        with trio.move_on_after(2):
            async with trio.open_nursery() as nursery:
                for index, (connection, _) in enumerate(self._running):
                    nursery.start_soon(probe, index, connection)
        return sum(lengths)


async def keep_calling(router: Router[Request, Response], statuses: Counter[int]) -> NoReturn:
    while True:
        statuses[(await router.call(Request("POST", "/work"))).status] += 1


async def main() -> None:
    statuses = Counter[int]()
    async with (
        open_host() as host,
        open_view(host, prefixes=[f"replicas/{SERVICE}/"]) as listed,
        open_router(host, SERVICE, HTTPTransport()) as router,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(Controller(host, nursery).run)
        await listed.wait_value(lambda replicas: len(replicas) == FEWEST)
        nursery.start_soon(keep_calling, router, statuses)

        print("The load rises to 16 callers.")
        async with trio.open_nursery() as rush:
            for _ in range(15):
                rush.start_soon(keep_calling, router, statuses)
            await listed.wait_value(lambda replicas: len(replicas) == MOST, held_for=1)
            rush.cancel_scope.cancel()

        print("The load falls to 1 caller.")
        await listed.wait_value(lambda replicas: len(replicas) == FEWEST, held_for=0.5)
        nursery.cancel_scope.cancel()
    print(f"Requests answered: {statuses[200]}, failures: {router.statistics().failures}")


if __name__ == "__main__":
    trio.run(main)
