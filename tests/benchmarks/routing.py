"""Routed calls: their cost, their rate, and their tail under load."""

from contextlib import ExitStack, contextmanager
from statistics import fmean

import trio
import trio.testing

from trio_longpoll import PeakEWMA, ReplicaAdded, open_host, open_router
from trio_longpoll.transports.local import LocalTransport

from .isolation import run_ray
from .peers import open_haproxy
from .processes import open_runner, open_worker
from .programs.calling import (
    closed_loops,
    direct,
    open_loop,
    routed,
    time_hinted_call,
)
from .run import OURS
from .timing import mean_seconds, percentile

DIRECT, EWMA = "no router", "ours, PeakEWMA"
RAY, RAY_TUNED, HAPROXY = "Ray Serve", "Ray Serve, tuned", "HAProxy leastconn"


@contextmanager
def open_replicas(settings):
    """Yield the record of a replica process for each of the settings."""
    with ExitStack() as stack:
        yield [stack.enter_context(open_worker("replica", **s)).ready for s in settings]


def choosing(run):
    """A call with a key, a model or a prefix, among many replicas"""
    counts, calls = run.size(((10, 1000), 5000), ((2, 5), 10))
    subjects = {f"among {count:,}": count for count in counts}
    with open_runner() as runner:
        for hint in "key", "model", "prefix":
            for subject in run.turns(subjects, 5):
                case = {"hint": hint, "replicas": subjects[subject], "calls": calls}
                run.record(hint, "µs", subject, runner.run(time_hinted_call, **case) * 1e6)
            few, many = subjects
            run.target(hint, many, few, at_most=2)


def calls(run):
    """Echo calls to two replica processes"""
    callers, turns, seconds = run.size((50, 4, 0.3), (4, 1, 0.03))
    work = {"concurrencies": [callers, 1], "seconds": seconds}
    rate, alone, cost = f"{callers} at a time", "one at a time, p50", "caller's CPU a call"

    def record(subject, *results):
        run.record(rate, "a second", subject, fmean(many["rate"] for many, _ in results))
        run.record(alone, "ms", subject, fmean(one["p50"] for _, one in results) * 1e3)

    with open_runner() as runner, open_replicas([{"capacity": 100}] * 2) as records:
        addresses = [each["address"] for each in records]
        routes = {OURS: {"records": records}, DIRECT: {"addresses": addresses}}
        for _ in range(run.repeats(3)):
            results = {subject: [] for subject in routes}
            for _ in range(turns):  # Short turns, so that a machine's slow spells fall on all.
                for subject, route in routes.items():
                    results[subject].append(runner.run(closed_loops, route=route, **work))
            for subject, found in results.items():
                record(subject, *found)
                run.record(cost, "µs", subject, fmean(many["cpu"] for many, _ in found) * 1e6)
            for ray in [RAY, RAY_TUNED] if "ray" in run.peers else []:
                tuning = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": str(int(ray == RAY_TUNED))}
                whole = {**work, "seconds": turns * seconds}
                record(ray, run_ray(run, "call", tuning, capacity=100, **whole))
    run.target(rate, OURS, DIRECT, at_least=0.75)
    for ray in (RAY, RAY_TUNED):
        run.target(rate, OURS, ray, at_least=12)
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
        call, change = trio.run(time_membership, subjects[subject], run.size(0.5, 0.01))
        run.record("a call", "µs", subject, call * 1e6)
        run.record("a change and a call", "µs", subject, change * 1e6)
    few, many = subjects
    run.target("a call", many, few, at_most=1.5)
    run.target("a change and a call", many, few, at_most=1.5)


def tail(run):
    """Four replicas, one ten times slower, at 80 % load"""
    workers, service_times = 4, [0.02, 0.02, 0.02, 0.2]
    rate = 0.8 * sum(workers / each for each in service_times)
    seconds = run.size(4, 0.05)
    settings = [{"capacity": 8, "workers": workers, "seconds": each} for each in service_times]
    subjects = [OURS, EWMA, *run.present(haproxy=HAPROXY)]
    with open_replicas(settings) as records:
        for turn, subject in enumerate(run.turns(subjects, 3)):
            with ExitStack() as stack:
                if subject == HAPROXY:
                    opening = direct([stack.enter_context(open_haproxy(run, records))])
                else:
                    opening = routed(records, policy=PeakEWMA() if subject == EWMA else None)
                # The subjects of one repeat get the same arrivals.
                latencies = trio.run(open_loop, opening, rate, seconds, turn // len(subjects))
            for percent in (50, 99):
                run.record(f"p{percent}", "ms", subject, percentile(latencies, percent) * 1e3)
    run.target("p99", OURS, HAPROXY, at_most=1)
    run.target("p99", OURS, EWMA, at_most=1.2)
