"""Routing on the virtual clock. Each repeat has a seed of its own, and every one must pass."""

import heapq
import random
from functools import partial
from itertools import product

from .programs import simulating
from .programs.ordinary import ordinary
from .run import OURS

#: Nothing was tuned on these seeds. Tests, and anyone who tunes, use those below 100.
FIRST_SEED = 101
FLEET = {"routers": 10, "replicas": 100, "slow": 10}
FOUR = {"routers": 1, "replicas": 4, "slow": 1}
OTHER_POLICIES = ["RoundRobin", "RandomChoice", "ConsistentHash", "Locality", "ModelAffinity"]
QUEUE_LIMITS = [0, 1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 1024]
FIXED_LIMIT = "the best fixed queue limit"


def each_seed(run):
    """Yield each seed, with a function that runs a scenario on it."""
    for seed in range(FIRST_SEED, FIRST_SEED + run.repeats(5)):
        yield seed, partial(simulating.simulate, seed=seed)


def policies(run):
    """Simulated: the p99 of each policy at 80 % load"""
    fleet = FLEET | {"calls": run.size(80_000, 200)}
    cases = {
        "a tenth of 100 slow": (fleet, ["PeakEWMA", *OTHER_POLICIES]),
        "one of four slow": (
            FOUR | {"calls": run.size(40_000, 200)},
            ["PeakEWMA", "least connections"],
        ),
        "100 equal, one request in 20 costly": (
            fleet | {"slow": 0, "costs": "one in 20 costly"},
            ["PeakEWMA"],
        ),
    }
    for seed, simulate in each_seed(run):
        for measure, (case, others) in cases.items():
            _, p99 = simulate("balancing", policy="default", **case)
            run.record(measure, "ms", OURS, p99)
            for policy in others:
                if seed == FIRST_SEED or policy not in OTHER_POLICIES:
                    _, p99 = simulate("balancing", policy=policy, **case)
                    run.record(measure, "ms", policy, p99)
    slow, four, costly = cases
    run.target(slow, OURS, "PeakEWMA", at_most=1.2, worst=True)
    run.target(four, OURS, "PeakEWMA", worst=True)
    run.target(costly, OURS, "PeakEWMA", worst=True)


def leaving(run):
    """Simulated: the share of the capacity that is answered, when callers simply give up"""
    since, until = run.size((9, 15), (0, 0.5))
    cases = {
        "capacity stated": ({}, {"stated": 5}),
        "not stated": ({}, {}),
        "servers that shed": ({}, {"server": {"when_full": "429"}}),
        "mixed patience": ({"patience": [0.5, 1, 4]}, {}),
        "mixed costs": ({}, {"costs": "exponential"}),
        "four routers": ({}, {"routers": 4}),
        "a tenant for each user": ({"tenants": 10**6}, {}),
    }
    loads = {f"at {n:g}\N{MULTIPLICATION SIGN}": n for n in run.size([1.2, 2, 5], [2])}
    for (subject, (caller, case)), measure in product(cases.items(), loads):
        options = {"traffic": [{"loads": [(until, loads[measure])], **caller}], **case}
        for seed in range(FIRST_SEED, FIRST_SEED + run.repeats(5)):
            [[found]] = simulating.simulate(ordinary, seed, windows=[(since, until)], **options)
            run.record(measure, "%", subject, 100 * found["capacity"])
        run.target(measure, subject, at_least=90, worst=True)


def stopping(run):
    """Simulated: calls answered below capacity, also when a fifth of the users press Stop"""
    engine = {"workers": 40, "finishes_abandoned": False}
    works = {
        "long calls": (5, {"server": {"workers": 60}, "seconds": 5, "costs": "lognormal"}),
        "streams": (60, {"server": engine, "stream_seconds": 60, "costs": "exponential"}),
    }
    for (name, (seconds, case)), stop in product(works.items(), [0, 0.2]):
        measure, until = name + ", with Stop" * bool(stop), run.size(20, 0.2) * seconds
        users = {"loads": [(until, 0.8)], "stop": stop, "patience": [10 * seconds]}
        for seed in range(FIRST_SEED, FIRST_SEED + run.repeats(5)):
            for subject in OURS, "a plain queue":
                options = {"traffic": [users], "windows": [(0, until)], "plain": subject != OURS}
                [[found]] = simulating.simulate(ordinary, seed, **options, **case)
                run.record(measure, "%", subject, 100 * found["calls"])
        run.target(measure, OURS, "a plain queue", at_least=0.99, worst=True)


def with_queue_limit(limit, calls, seconds):
    """What a first-come, first-served queue of a fixed length answers in time."""
    free_at, leave_queue_at, answered = [0.0] * simulating.SLOTS, [], []
    for call in calls:
        now, cost, allowed, _ = call
        while leave_queue_at and leave_queue_at[0] <= now:
            heapq.heappop(leave_queue_at)
        start, deadline = max(now, free_at[0]), now + allowed
        if start > now:
            if len(leave_queue_at) >= limit:
                continue
            heapq.heappush(leave_queue_at, min(start, deadline))
        if start < deadline:
            heapq.heapreplace(free_at, min(start + cost, deadline))
            if start + cost < deadline:
                answered.append(call)
    return simulating.shares_answered(calls, answered, seconds)


def shedding(run):
    """Simulated: the share of the capacity that is answered in time"""
    seconds = run.size(20, 1)
    works = {
        "fixed": {"costs": "fixed", "deadlines": [1]},
        "lognormal": {"costs": "lognormal", "deadlines": [1]},
        "two-humped": {"costs": "two-humped", "deadlines": [1]},
        "a hump past the deadline": {"costs": "two-humped", "deadlines": [0.5]},
        "mixed deadlines": {"costs": "lognormal", "deadlines": [0.25, 1, 4]},
    }
    loads = {f" at {n:g}\N{MULTIPLICATION SIGN}": n for n in run.size([0.8, 1.2, 2, 5], [2])}
    in_calls = "two-humped, of all calls"
    for seed, simulate in each_seed(run):
        for (name, work), (at, load) in product(works.items(), loads.items()):
            case = work | {"load": load, "seconds": seconds}
            results = {OURS: [simulate("shedding", **case)]}
            calls = simulating.arrivals(random.Random(seed), **case)
            results[FIXED_LIMIT] = [with_queue_limit(n, calls, seconds) for n in QUEUE_LIMITS]
            for subject, tried in results.items():
                run.record(name, "%", subject + at, 100 * max(each["capacity"] for each in tried))
                if name == "two-humped":
                    run.record(in_calls, "%", subject + at, 100 * max(e["calls"] for e in tried))
    for name, (at, load) in product([*works, in_calls], loads.items()):
        bound = None if name == in_calls else 0.9 if load > 1 else 0.99
        run.target(name, OURS + at, FIXED_LIMIT + at, at_least=bound, worst=True)


def priority(run):
    """Simulated: a tenth of the calls with a higher priority, at twice the capacity"""
    for _, simulate in each_seed(run):
        for costs in "fixed", "two-humped":
            case = {"costs": costs, "deadlines": [1], "load": 2, "seconds": run.size(20, 1)}
            for subject, priorities in (OURS, True), ("with no priority", False):
                share = simulate("shedding", priorities=priorities, **case)["urgent"]
                run.record(f"answered in time, {costs}", "%", subject, 100 * share)
    for costs in "fixed", "two-humped":
        run.target(f"answered in time, {costs}", OURS, at_least=99, worst=True)


def hedging(run):
    """Simulated: one attempt in 100 stalls for 100 times as long"""
    for _, simulate in each_seed(run):
        for subject, hedge in (OURS, True), ("with no hedge", False):
            tail, attempts = simulate("stalling", calls=run.size(20_000, 200), hedge=hedge)
            run.record("p99.9", "ms", subject, tail)
            run.record("attempts", "a call", subject, attempts)
    run.target("p99.9", OURS, "with no hedge", at_most=0.2, worst=True)
    run.target("attempts", OURS, "with no hedge", at_most=1.05, worst=True)


def silence(run):
    """Simulated: calls lost to one hung replica of three"""
    rates = {"one after another": 0, "20 a second": 20, "200 a second": 200}
    retried = "ours, idempotent with attempt_timeout"
    for _, simulate in each_seed(run):
        for measure, rate in rates.items():
            case = {"calls": run.size(1000, 20), "rate": rate}
            run.record(measure, "%", OURS, 100 * simulate("hanging", **case))
            lost = simulate("hanging", options={"attempt_timeout": 0.3}, **case)
            run.record(measure, "%", retried, 100 * lost)
    for measure in rates:
        run.target(measure, OURS, at_most=2, worst=True)
        run.target(measure, retried, at_most=0, worst=True)


def sharing(run):
    """Simulated: 20 busy routers share 8 slots"""
    units = {
        "refusals": "a success",
        "used": "of the slots' time",
        "least share": "of a fair one",
        "worst wait": "fair waits",
    }
    shapes = run.size([1, 2, 8], [2])
    for _, simulate in each_seed(run):
        for replicas in shapes:
            case = {"routers": 20, "slots": 8, "callers": 4, "seconds": run.size(120, 2)}
            result = simulate("sharing", replicas=replicas, **case)
            for measure, unit in units.items():
                run.record(measure, unit, f"{OURS}, slots on {replicas}", result[measure])
    for replicas in shapes:
        run.target("refusals", f"{OURS}, slots on {replicas}", at_most=1, worst=True)
