"""Routed calls: their rate, their cost among many replicas, and their tail under load."""

import random
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from statistics import fmean

import trio
import trio.testing

from trio_longpoll import PeakEWMA, Replica, ReplicaAdded, open_host, open_router
from trio_longpoll.transports.http import HTTPTransport, Request
from trio_longpoll.transports.local import LocalTransport

from .isolation import run_ray
from .peers import open_haproxy
from .processes import open_worker
from .timing import ClosedLoop, mean_seconds, percentile, value_of

OURS, DIRECT, EWMA = "ours", "no router", "ours, PeakEWMA"
RAY, RAY_TUNED, HAPROXY = "Ray Serve", "Ray Serve, tuned", "HAProxy leastconn"

REQUEST = Request("POST", "/", body=value_of(0).encode())


@contextmanager
def open_replicas(settings):
    """Yield the record of a replica process for each of the settings."""
    with ExitStack() as stack:
        yield [stack.enter_context(open_worker("replica", **each)).ready for each in settings]


def check(response):
    if response.status != 200 or response.body != REQUEST.body:
        raise RuntimeError(f"the echo is wrong: {response.status} {response.body[:200]!r}")


@asynccontextmanager
async def routed(records, policy=None):
    """Yield a list of one function, which makes a call through a router."""

    async def echo():
        check(await router.call(REQUEST))

    async with open_host() as host:
        host.notify_changed({f"replicas/echo/{n}": record for n, record in enumerate(records)})
        async with open_router(host, "echo", HTTPTransport(), policy=policy) as router:
            yield [echo]


@asynccontextmanager
async def direct(addresses):
    """Yield a function for each address, which makes a call on the router's transport alone."""

    async def echo(connection):
        check((await connection.call(REQUEST)).value)

    async with AsyncExitStack() as stack:
        openings = [HTTPTransport().connect(Replica("echo", address)) for address in addresses]
        yield [partial(echo, await stack.enter_async_context(each)) for each in openings]


async def closed_loops(opening, concurrencies, seconds):
    summaries = []
    async with opening as echoes:
        for callers in concurrencies:
            loop = ClosedLoop(seconds)
            async with trio.open_nursery() as nursery:
                for caller in range(callers):
                    nursery.start_soon(loop.caller, echoes[caller % len(echoes)])
            summaries.append(loop.summary())
    return summaries


def calls(run):
    """Echo calls to two replica processes"""
    callers, turns, seconds = run.size((50, 4, 0.4), (4, 1, 0.03))
    work = {"concurrencies": [callers, 1], "seconds": seconds}
    rate, alone = f"{callers} at a time", "one at a time, p50"

    def record(subject, *results):
        run.record(rate, "a second", subject, fmean(many["rate"] for many, _ in results))
        run.record(alone, "ms", subject, fmean(one["p50"] for _, one in results) * 1e3)

    with open_replicas([{"capacity": 100}] * 2) as records:
        addresses = [each["address"] for each in records]
        for _ in range(run.repeats(3)):
            ours, bare = [], []
            for _ in range(turns):  # Short turns, so that a machine's slow spells fall on both.
                ours.append(trio.run(partial(closed_loops, routed(records), **work)))
                bare.append(trio.run(partial(closed_loops, direct(addresses), **work)))
            record(OURS, *ours)
            record(DIRECT, *bare)
            for ray in [RAY, RAY_TUNED] if "ray" in run.peers else []:
                tuning = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": str(int(ray == RAY_TUNED))}
                whole = {**work, "seconds": turns * seconds}
                record(ray, run_ray(run, "call", tuning, capacity=100, **whole))
    run.target(rate, OURS, DIRECT, at_least=0.75)
    for ray in (RAY, RAY_TUNED):
        run.target(rate, OURS, ray, at_least=10)
        run.target(alone, OURS, ray, at_most=1 / 5)


async def time_membership(count, seconds):
    """The seconds of a call, and of replacing one replica and then calling."""
    added = trio.Event()

    async def echo(request):
        return request

    def on_event(event):
        if isinstance(event, ReplicaAdded):
            added.set()

    async def replace(number):
        nonlocal added
        added = trio.Event()
        new, old = key_of(count + number - 1), key_of(number - 1)
        host.notify_changed({new: record_of(count + number - 1)}, remove=[old])
        await added.wait()
        await router.call(number)  # Work that a change leaves to the next call counts too.

    def key_of(number):
        return f"replicas/echo/{number}"

    def record_of(number):
        return {"address": str(number % (count + 1))}

    transport = LocalTransport({str(number): echo for number in range(count + 1)})
    async with open_host() as host:
        host.notify_changed({key_of(number): record_of(number) for number in range(count)})
        async with open_router(host, "echo", transport, on_event=on_event) as router:
            await trio.testing.wait_all_tasks_blocked()
            if any(each.state != "usable" for each in router.statistics().replicas.values()):
                raise RuntimeError("the router could not connect to every replica")
            call = await mean_seconds(router.call, seconds)
            change = await mean_seconds(replace, seconds)
            if (found := len(router.statistics().replicas)) != count:
                raise RuntimeError(f"the router has {found} replicas of {count}")
    return call, change


def replicas(run):
    """Routing among few replicas and many"""
    subjects = {f"{count:,} replicas": count for count in (10, run.size(10_000, 50))}
    for subject in run.turns(subjects, 3):
        call, change = trio.run(time_membership, subjects[subject], run.size(1, 0.01))
        run.record("a call", "µs", subject, call * 1e6)
        run.record("a change and a call", "µs", subject, change * 1e6)
    few, many = subjects
    run.target("a call", many, few, at_most=1.5)
    run.target("a change and a call", many, few, at_most=1.5)


async def open_loop(opening, rate, seconds, seed):
    """The latency of each call of a Poisson load, from when it was due and after a warm-up."""
    latencies, arrivals = [], random.Random(seed)

    async def call(due):
        await echo()
        if due > warm:
            latencies.append(trio.current_time() - due)

    async with opening as [echo], trio.open_nursery() as nursery:
        due = trio.current_time()
        warm = due + seconds / 5
        while due < warm + seconds:
            due += arrivals.expovariate(rate)
            await trio.sleep_until(due)
            nursery.start_soon(call, due)
    return latencies


def tail(run):
    """Four replicas, one ten times slower, at 80 % load"""
    workers, service_times = 4, [0.02, 0.02, 0.02, 0.2]
    rate = 0.8 * sum(workers / each for each in service_times)
    seconds = run.size(4, 0.05)
    settings = [{"capacity": 8, "workers": workers, "seconds": each} for each in service_times]
    subjects = [OURS, EWMA] + [HAPROXY] * ("haproxy" in run.peers)
    with open_replicas(settings) as records:
        for turn, subject in enumerate(run.turns(subjects, 3)):
            with ExitStack() as stack:
                if subject == HAPROXY:
                    opening = direct([stack.enter_context(open_haproxy(run, records))])
                else:
                    opening = routed(records, PeakEWMA() if subject == EWMA else None)
                # The subjects of one repeat get the same arrivals.
                latencies = trio.run(open_loop, opening, rate, seconds, turn // len(subjects))
            for percent in (50, 99):
                run.record(f"p{percent}", "ms", subject, percentile(latencies, percent) * 1e3)
    run.target("p99", OURS, HAPROXY, at_most=1)
