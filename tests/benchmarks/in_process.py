"""What a delivery costs within one process."""

import trio
import trio.testing

from trio_longpoll import open_host

from .isolation import run_ray
from .timing import Tally, mean_seconds

OURS, BARE, RAY = "ours", "bare channel", "Ray's host"


def names(count):
    return [f"keys/{number}" for number in range(count)]


async def time_host(seconds, listeners, *, held, watched=(), prefixes=(), published=1):
    """The seconds of one publish to all listeners, and how often it woke each."""
    keys, tally = names(held), Tally(listeners, trio.Event)
    first, changed = keys[0], keys[:published]

    async def follow(listener):
        with listener:
            await listener.receive()
            async for batch in listener:
                tally.receive(batch.changed[first].value)

    async def step(number):
        received = tally.expect(number)
        host.notify_changed(dict.fromkeys(changed, number))
        await received.wait()

    async with open_host() as host, trio.open_nursery() as nursery:
        host.notify_changed(dict.fromkeys(keys, 0))
        for _ in range(listeners):
            nursery.start_soon(follow, host.listen(*watched, prefixes=prefixes))
        await trio.testing.wait_all_tasks_blocked()
        before = host.statistics()
        mean = await mean_seconds(step, seconds)
        await trio.testing.wait_all_tasks_blocked()
        after = host.statistics()
        nursery.cancel_scope.cancel()

    deliveries = (after.publishes - before.publishes) * listeners
    if after.updates_sent - before.updates_sent != deliveries * published:
        raise RuntimeError("not every listener got every key")
    return mean, (after.batches_sent - before.batches_sent) / deliveries


async def time_channels(seconds, listeners):
    tally = Tally(listeners, trio.Event)
    channels = [trio.open_memory_channel(1) for _ in range(listeners)]

    async def follow(channel):
        async for value in channel:
            tally.receive(value)

    async def step(number):
        received = tally.expect(number)
        for send, _ in channels:
            send.send_nowait(number)
        await received.wait()

    async with trio.open_nursery() as nursery:
        for _, receive in channels:
            nursery.start_soon(follow, receive)
        await trio.testing.wait_all_tasks_blocked()
        mean = await mean_seconds(step, seconds)
        nursery.cancel_scope.cancel()
    return mean


def measure_host(seconds, listeners, **shape):
    return trio.run(lambda: time_host(seconds, listeners, **shape))


def delivery(run):
    """One delivery in process, by listeners and keys"""
    shapes = run.size([(1, 1), (1000, 1), (100, 100), (10, 1000)], [(1, 1), (5, 10)])
    measures = {(n, keys): f"{n:,} \N{MULTIPLICATION SIGN} {keys:,}" for n, keys in shapes}
    turns, seconds = run.size((6, 0.06), (1, 0.01))
    for _ in range(run.repeats(5)):
        for (listeners, keys), measure in measures.items():
            ours = bare = 0
            for _ in range(turns):  # Short turns, so that a machine's slow spells fall on both.
                ours += measure_host(seconds, listeners, held=keys, watched=names(keys))[0]
                bare += trio.run(time_channels, seconds, listeners)
            run.record(measure, "µs", OURS, ours / turns / listeners * 1e6)
            run.record(measure, "µs", BARE, bare / turns / listeners * 1e6)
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
            mean, _ = measure_host(run.size(0.25, 0.01), 1, held=held, watched=names(watched))
            run.record(measure, "µs", subject, mean * 1e6)
        small, large = subjects
        run.target(measure, large, small, at_most=1.5)
