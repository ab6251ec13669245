"""Real routers and modelled replicas on trio's virtual clock, where only the seed matters.

Calls arrive at random (Poisson), whether or not earlier ones have ended. The network takes no time.
"""

import math
import random
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import trio
import trio.testing

import trio_longpoll
from tests.support.seeding import seeded
from trio_longpoll import BackPressureError, Replica, open_host, open_router
from trio_longpoll.transports.local import LocalTransport

#: The share of the calls, at the start, that are left out of the figures.
WARM_UP = 0.25

#: Each draws the cost of a request, with a mean of 1.
COSTS = {
    "fixed": lambda draw: 1,
    "exponential": lambda draw: draw.expovariate(1),
    "lognormal": lambda draw: draw.lognormvariate(-0.5, 1),
    "two-humped": lambda draw: 5.5 if draw.random() < 0.1 else 0.5,
    "one in 20 costly": lambda draw: (20 if draw.random() < 0.05 else 1) / 1.95,
}


def simulate(scenario, seed, **arguments):
    """Run a scenario, or the one below that has this name, repeatably."""
    with seeded(seed):
        random.seed(f"router {seed}")  # So that the router does not draw what the callers do.
        main = partial(globals().get(scenario, scenario), random.Random(seed), **arguments)
        return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


@asynccontextmanager
async def open_routers(handlers, capacity, count=1, options=lambda number: {}):
    transport = LocalTransport({str(n): handler for n, handler in enumerate(handlers)})
    async with open_host() as host, AsyncExitStack() as stack:
        for n in range(len(handlers)):
            fields = {"zone": f"zone-{n % 2}", "models": [f"model-{n % 5}"]}
            replica = Replica(str(n), str(n), max_ongoing_requests=capacity, **fields)
            host.notify_changed({f"replicas/simulated/{n}": replica})
        opening = partial(open_router, host, "simulated", transport)
        yield [await stack.enter_async_context(opening(**options(n))) for n in range(count)]


async def offer(draw, rate, count, call):
    async with trio.open_nursery() as nursery:
        for number in range(count):
            await trio.sleep(draw.expovariate(rate))
            nursery.start_soon(call(number >= WARM_UP * count))


def milliseconds(latencies, *shares):
    ordered = sorted(latencies)
    return [1000 * ordered[int(share * len(ordered))] for share in shares]


class LeastConnections:
    """The rule of HAProxy's ``leastconn``: the fewest in flight, and in turn among equals."""

    def __init__(self):
        self.turns = 0
        self.last_turn = {}

    def choose(self, candidates, context):
        chosen = min(candidates, key=lambda each: (each.in_flight, self.last_turn.get(each, 0)))
        self.last_turn[chosen] = self.turns = self.turns + 1
        return chosen


def make_policy(name, router):
    if name == "Locality":
        return trio_longpoll.Locality(zone=f"zone-{router % 2}")
    if name == "least connections":
        return LeastConnections()
    return None if name == "default" else getattr(trio_longpoll, name)()


def one_at_a_time(mean_seconds):
    free_at = 0.0

    async def serve(cost):
        nonlocal free_at
        free_at = max(free_at, trio.current_time()) + cost * mean_seconds
        await trio.sleep_until(free_at)

    return serve


async def balancing(draw, policy, routers, replicas, slow, calls, load=0.8, costs="exponential"):
    """The p50 and p99 on replicas that serve in order: in 10 ms, or 100 ms on a slow one."""
    means = [0.1 if n < slow else 0.01 for n in range(replicas)]
    latencies = []

    async def call(router, cost, preferences, counts):
        start = trio.current_time()
        await router.call(cost, **preferences)
        if counts:
            latencies.append(trio.current_time() - start)

    def next_call(counts):
        key = draw.randrange(10_000)
        preferences = {
            "ConsistentHash": {"key": f"key-{key}"},
            "ModelAffinity": {"model": f"model-{key % 5}"},
        }.get(policy, {})
        return partial(call, draw.choice(opened), COSTS[costs](draw), preferences, counts)

    handlers = [one_at_a_time(mean) for mean in means]
    async with open_routers(
        handlers, 20, routers, lambda n: {"policy": make_policy(policy, n)}
    ) as opened:
        await offer(draw, load * sum(1 / mean for mean in means), calls, next_call)
    return milliseconds(latencies, 0.5, 0.99)


SLOTS, SERVICE_SECONDS = 16, 0.1


def arrivals(draw, load, costs, deadlines, seconds):
    """When each call comes, how long it takes, how long it is given, and whether it is urgent."""
    now, calls = 0.0, []
    while (now := now + draw.expovariate(load * SLOTS / SERVICE_SECONDS)) < seconds:
        cost = SERVICE_SECONDS * COSTS[costs](draw)
        calls.append((now, cost, draw.choice(deadlines), draw.random() < 0.1))
    return calls


async def shedding(draw, seconds, priorities=False, options=None, **load):
    """The shares answered in time: of the capacity, of all calls, and of the urgent ones."""
    calls = arrivals(draw, seconds=seconds, **load)
    answered = []

    async def call(arrival):
        _, cost, allowed, urgent = arrival
        with trio.move_on_after(allowed), suppress(BackPressureError):
            await router.call(cost, **({"priority": int(urgent)} if priorities else {}))
            answered.append(arrival)

    async with (
        open_routers([trio.sleep] * 4, SLOTS // 4, 1, lambda n: options or {}) as (router,),
        trio.open_nursery() as nursery,
    ):
        start = trio.current_time()
        for arrival in calls:
            await trio.sleep_until(start + arrival[0])
            nursery.start_soon(call, arrival)
    return shares_answered(calls, answered, seconds)


def shares_answered(calls, answered, seconds):
    calls, answered = ([c for c in each if c[0] >= WARM_UP * seconds] for each in (calls, answered))
    return {
        "capacity": sum(c[1] for c in answered) / ((1 - WARM_UP) * seconds * SLOTS),
        "calls": len(answered) / len(calls),
        "urgent": sum(c[3] for c in answered) / sum(c[3] for c in calls),
    }


async def stalling(draw, calls, hedge):
    """The p99.9, and the attempts for each call, when one attempt in 100 stalls."""
    latencies, attempts = [], 0

    async def serve(request):
        nonlocal attempts
        attempts += 1
        stall = 100 if draw.random() < 0.01 else 1
        await trio.sleep(0.01 * draw.lognormvariate(0, 0.25) * stall)

    async def call(counts):
        start = trio.current_time()
        await router.call(None, idempotent=True)
        if counts:
            latencies.append(trio.current_time() - start)

    options = {"hedge": trio_longpoll.Hedge()} if hedge else {}
    async with open_routers([serve] * 10, 20, 1, lambda n: options) as (router,):
        await offer(draw, 1000, calls, lambda counts: partial(call, counts))
    return [*milliseconds(latencies, 0.999), attempts / calls]


async def hanging(draw, calls, rate, options=None):
    """The share of calls lost to one hung replica of three. With no rate, one follows another."""
    lost = 0

    async def serve(request):
        await trio.sleep(0.05 * draw.lognormvariate(0, 0.25))

    async def hang(request):
        await trio.sleep_forever()

    async def call():
        nonlocal lost
        with trio.move_on_after(1) as scope:
            await router.call(None, idempotent=bool(options))
        lost += scope.cancelled_caught

    async with open_routers([hang, serve, serve], 100, 1, lambda n: options or {}) as (router,):
        if rate:
            await offer(draw, rate, calls, lambda counts: call)
        else:
            for _ in range(calls):
                await call()
    return lost / calls


async def sharing(draw, routers, replicas, slots, callers, seconds):
    """Many routers, whose callers never rest, on few slots."""
    waits, answered = [], [0] * routers

    async def serve(request):
        await trio.sleep(SERVICE_SECONDS * draw.uniform(0.5, 1.5))

    async def keep_calling(number):
        await trio.sleep(draw.random() * number / routers)  # The first has all the slots at first.
        while True:
            start = trio.current_time()
            try:
                await opened[number].call(None)
            finally:
                waits.append(trio.current_time() - start)
            answered[number] += 1

    async with open_routers([serve] * replicas, slots // replicas, routers) as opened:
        with trio.move_on_after(seconds):
            async with trio.open_nursery() as nursery:
                for number in list(range(routers)) * callers:
                    nursery.start_soon(keep_calling, number)
        refusals = sum(router.statistics().refusals for router in opened)
    fair_wait = routers * callers * SERVICE_SECONDS / slots
    return {
        "refusals": refusals / sum(answered),
        "used": sum(answered) * SERVICE_SECONDS / (slots * seconds),
        "least share": min(answered) * routers / sum(answered),
        "worst wait": max(waits, default=math.nan) / fair_wait,
    }
