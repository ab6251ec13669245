"""Compare the policies: real routers and modelled replicas, on trio's virtual clock.

    python -m tests.benchmarks.policies [fleet] [four]

Calls arrive at random (Poisson), whether or not earlier ones have ended, at a share of what the
replicas together can serve. A replica serves one request at a time, in order of arrival, for an
exponentially distributed time. Its network takes no time. The figures depend on the seed alone.
"""

import argparse
import random
from contextlib import AsyncExitStack

import attrs
import trio
import trio.testing

from trio_longpoll import (
    ConsistentHash,
    Locality,
    ModelAffinity,
    PeakEWMA,
    RandomChoice,
    Replica,
    RoundRobin,
    open_host,
    open_router,
)
from trio_longpoll.transports.local import LocalTransport

SERVICE_SECONDS = 0.010
SLOWDOWN = 10
CAPACITY = 20
ZONES = 2
MODELS = 5
KEYS = 10_000
#: The share of the calls, at the start, that are left out of the figures.
WARM_UP = 0.25


class LeastConnections:
    """The rule of HAProxy's ``leastconn``: the fewest in flight, and in turn among equals."""

    def __init__(self):
        self.turns = 0
        self.last_turn = {}

    def choose(self, candidates, context):
        chosen = min(candidates, key=lambda each: (each.in_flight, self.last_turn.get(each, 0)))
        self.last_turn[chosen] = self.turns = self.turns + 1
        return chosen


#: Each makes the policy of a router, from its number.
POLICIES = {
    "default": lambda router: None,
    "PeakEWMA": lambda router: PeakEWMA(),
    "RoundRobin": lambda router: RoundRobin(),
    "RandomChoice": lambda router: RandomChoice(),
    "ConsistentHash": lambda router: ConsistentHash(),
    "Locality": lambda router: Locality(zone=f"zone-{router % ZONES}"),
    "ModelAffinity": lambda router: ModelAffinity(),
    "least connections": lambda router: LeastConnections(),
}


@attrs.frozen
class Setting:
    routers: int
    replicas: int
    slow: int
    calls: int


SETTINGS = {
    "fleet": (Setting(routers=10, replicas=100, slow=10, calls=80_000), list(POLICIES)[:-1]),
    "four": (
        Setting(routers=1, replicas=4, slow=1, calls=40_000),
        ["default", "PeakEWMA", "least connections", "RoundRobin"],
    ),
}


def make_replica(mean_seconds):
    free_at = 0.0

    async def serve(size):
        nonlocal free_at
        free_at = max(free_at, trio.current_time()) + size * mean_seconds
        await trio.sleep_until(free_at)

    return serve


async def measure(setting, policy, load, seed):
    workload = random.Random(seed)
    means = [
        SERVICE_SECONDS * (SLOWDOWN if n < setting.slow else 1) for n in range(setting.replicas)
    ]
    rate = load * sum(1 / mean for mean in means)
    transport = LocalTransport({str(n): make_replica(mean) for n, mean in enumerate(means)})
    latencies = []

    async def call(router, size, preferences, counts):
        start = trio.current_time()
        await router.call(size, **preferences)
        if counts:
            latencies.append(trio.current_time() - start)

    async with open_host() as host, AsyncExitStack() as stack:
        for n in range(setting.replicas):
            replica = Replica(
                str(n),
                str(n),
                max_ongoing_requests=CAPACITY,
                zone=f"zone-{n % ZONES}",
                models=[f"model-{n % MODELS}"],
            )
            host.notify_changed({f"replicas/simulated/{n}": replica})
        routers = [
            await stack.enter_async_context(
                open_router(host, "simulated", transport, policy=POLICIES[policy](n))
            )
            for n in range(setting.routers)
        ]
        async with trio.open_nursery() as nursery:
            for number in range(setting.calls):
                await trio.sleep(workload.expovariate(rate))
                key = workload.randrange(KEYS)
                preferences = {
                    "ConsistentHash": {"key": f"key-{key}"},
                    "ModelAffinity": {"model": f"model-{key % MODELS}"},
                }.get(policy, {})
                router, size = workload.choice(routers), workload.expovariate(1)
                nursery.start_soon(
                    call, router, size, preferences, number >= WARM_UP * setting.calls
                )
    return sorted(latencies)


def simulate(setting, policy, load, seed=1):
    """Return the median and the 99th percentile of the latency, in milliseconds."""
    # trio shuffles the tasks of each turn. These are its hooks for doing so repeatably.
    scheduler = trio._core._run
    before = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, random.getstate()
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler._r.seed(seed)
    random.seed(f"policy {seed}")
    try:
        clock = trio.testing.MockClock(autojump_threshold=0)
        latencies = trio.run(measure, setting, policy, load, seed, clock=clock)
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = before[0]
        random.setstate(before[1])
    return tuple(1000 * latencies[int(share * len(latencies))] for share in (0.5, 0.99))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("settings", nargs="*", default=list(SETTINGS), metavar="fleet|four")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    loads = (0.5, 0.8, 0.95)
    for name in arguments.settings:
        setting, policies = SETTINGS[name]
        print(f"\n{setting}: p50 / p99 in ms\n")
        print("| Policy |" + "".join(f" {load * 100:.0f} % |" for load in loads))
        print("|---|" + "---:|" * len(loads))
        for policy in policies:
            cells = [simulate(setting, policy, load, arguments.seed) for load in loads]
            row = "".join(f" {p50:,.0f} / {p99:,.0f} |" for p50, p99 in cells)
            print(f"| {policy} |{row}", flush=True)


if __name__ == "__main__":
    main()
