"""What deadlines, `fail_fast` and priorities each gain under overload.

    python overload.py

Two replicas are offered three times what they can take, for ten seconds of a virtual clock. An
answer is of use for one second, and every tenth caller pays.
"""

import math
import statistics

import trio
import trio.testing

from trio_longpoll import BackPressureError, open_host, open_router
from trio_longpoll.transports.local import LocalTransport


async def work(request: None) -> None:
    await trio.sleep(0.2)  # With 4 slots in all, the capacity is 20 calls a second.


async def rush(
    title: str, deadline: float = 1, fail_fast: bool = False, paying_priority: int = 0
) -> None:
    answered: set[int] = set()
    waits: list[float] = []

    async def call(number: int) -> None:
        began = trio.current_time()
        try:
            with trio.fail_after(deadline):
                await router.call(None, priority=paying_priority if number % 10 == 0 else 0)
            if trio.current_time() - began <= 1:
                answered.add(number)
                return
        except (trio.TooSlowError, BackPressureError):
            pass
        waits.append(trio.current_time() - began)

    async with (
        open_host() as host,
        open_router(host, "work", LocalTransport({"here": work}), fail_fast=fail_fast) as router,
        trio.open_nursery() as nursery,
    ):
        record = {"address": "here", "max_ongoing_requests": 2}
        await host.publish({"replicas/work/a": record, "replicas/work/b": record})
        for number in range(600):
            nursery.start_soon(call, number)
            await trio.sleep(1 / 60)

    counted = range(180, 480)  # The calls of five seconds, once the queue has built up.
    rate = len(answered.intersection(counted)) / 5
    paying = "all" if answered.issuperset(counted[::10]) else "not all"
    wait = statistics.median(waits)
    print(f"{title:11}  {rate:2.0f} a second in time, {paying} who pay; the rest wait {wait:.0f} s")


async def main() -> None:
    await rush("no deadline", deadline=math.inf)
    await rush("deadline")
    await rush("fail_fast", fail_fast=True)
    await rush("priority", fail_fast=True, paying_priority=1)


trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
