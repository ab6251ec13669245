"""What a delivery costs within one process."""

from statistics import fmean

import trio

from .isolation import run_ray
from .processes import open_runner
from .programs.listening import time_channels, time_host
from .run import OURS

BARE, RAY = "bare channel", "Ray's host"


def measure_host(seconds, listeners, **shape):
    return trio.run(lambda: time_host(seconds, listeners, **shape))


def time_delivery(runner, subject, seconds, listeners, keys):
    if subject == BARE:
        return runner.run(time_channels, seconds=seconds, listeners=listeners)
    return runner.run(time_host, seconds=seconds, listeners=listeners, held=keys, watched=keys)[0]


def delivery(run):
    """One delivery in process, by listeners and keys"""
    shapes = run.size([(1, 1), (1000, 1), (100, 100), (10, 1000)], [(1, 1), (5, 10)])
    measures = {(n, keys): f"{n:,} \N{MULTIPLICATION SIGN} {keys:,}" for n, keys in shapes}
    turns, seconds = run.size((4, 0.06), (1, 0.01))
    subjects = [OURS, BARE]
    for _ in range(run.repeats(5)):
        with open_runner() as runner:
            for (listeners, keys), measure in measures.items():
                times = {subject: [] for subject in subjects}
                for _ in range(turns):  # Short turns, so that a machine's slow spells fall on all.
                    for each in subjects:
                        times[each].append(time_delivery(runner, each, seconds, listeners, keys))
                for subject in subjects:
                    run.record(measure, "µs", subject, fmean(times[subject]) / listeners * 1e6)
        if "ray" in run.peers:
            costs = run_ray(run, "deliver", shapes=shapes, seconds=turns * seconds)
            for measure, cost in zip(measures.values(), costs, strict=True):
                run.record(measure, "µs", RAY, cost * 1e6)
    for measure in measures.values():
        run.target(measure, OURS, BARE, at_most=1.3)


def batching(run):
    """One publish of many keys to many listeners of their prefix"""
    count = run.size(1000, 10)
    subjects = {"1 key": 1, f"{count:,} keys": count}
    for subject in run.turns(subjects, 5):
        shape = {"held": count, "prefixes": ["keys/"], "published": subjects[subject]}
        mean, wake_ups = measure_host(run.size(0.4, 0.01), count, **shape)
        run.record(f"publish to {count:,} listeners", "ms", subject, mean * 1e3)
        run.record("wake-ups", "a listener", subject, wake_ups)
    one, many = subjects
    run.target(f"publish to {count:,} listeners", many, one, at_most=2)
    run.target("wake-ups", many, at_most=1)


def independence(run):
    """One delivery, by the keys that do not change"""
    watched, held = run.size((10_000, 100_000), (20, 100))
    pairs = {
        "by keys watched": {
            "listener of 1 key": (1, watched),
            f"listener of {watched:,}": (watched, watched),
        },
        "by keys held": {"host of 10 keys": (1, 10), f"host of {held:,}": (1, held)},
    }
    for measure, subjects in pairs.items():
        for subject in run.turns(subjects, 5):
            watched, held = subjects[subject]
            mean, _ = measure_host(run.size(0.25, 0.01), 1, held=held, watched=watched)
            run.record(measure, "µs", subject, mean * 1e6)
        small, large = subjects
        run.target(measure, large, small, at_most=1.5)
