"""State on disk."""

import itertools
from contextlib import contextmanager
from functools import partial

import trio

import trio_longpoll

from ..support.etcd import run_etcd
from .lean import write_rate
from .processes import open_scratch, open_worker
from .scale import expect_linear, in_thousands, tenfold
from .servers import ETCD, SQLITE, open_subject
from .timing import ClosedLoop, value_of

EMBEDDED = "ours on SQLite, no HTTP"
ON_ETCD = "ours on etcd, no HTTP"
NO_HISTORY = ", no history"


async def embedded_rate(open_source, writers, seconds):
    numbers = itertools.count()

    async def publish(key):
        await source.publish({key: value_of(next(numbers))})

    async with open_source() as source, trio.open_nursery() as nursery:
        loop = ClosedLoop(seconds)
        for writer in range(writers):
            nursery.start_soon(loop.caller, partial(publish, f"writers/{writer}"))
    return loop.summary()["rate"]


@contextmanager
def open_store(subject):
    """Give a function that opens a new store of a subject's kind in this process."""
    history = not subject.endswith(NO_HISTORY)
    with open_scratch() as folder:
        if subject.startswith(EMBEDDED):
            yield partial(trio_longpoll.open_sqlite, folder / "state.db", history=history)
        else:
            with run_etcd(folder) as etcd:
                yield partial(trio_longpoll.open_etcd, etcd.url, history=history)


async def sizes_after(totals, writers):
    """The bytes of a SQLite file and its log, after each total of publishes to the same keys."""
    sizes, done = [], 0

    async def write(key, numbers):
        for number in numbers:
            await source.publish({key: value_of(number)})

    with open_scratch() as folder:
        async with trio_longpoll.open_sqlite(folder / "state.db") as source:
            for total in totals:
                numbers, done = iter(range(done, total)), total
                async with trio.open_nursery() as nursery:
                    for writer in range(writers):
                        nursery.start_soon(write, f"writers/{writer}", numbers)
                sizes.append(sum(each.stat().st_size for each in folder.iterdir()))
    return sizes


def durable(run):
    """Publishes that are on disk when they return"""
    many, seconds = run.size((100, 1.2), (5, 0.03))
    measures = {1: "1 writer", many: f"{many} writers"}
    stores = [EMBEDDED, *run.present(etcd=ON_ETCD)]
    embedded = [each + ending for each in stores for ending in ("", NO_HISTORY)]
    for subject in run.turns([SQLITE, SQLITE + NO_HISTORY, *embedded, *run.present(etcd=ETCD)], 3):
        spans = {1: seconds / 2, many: seconds}
        if subject in embedded:
            with open_store(subject) as store:
                found = [(trio.run(embedded_rate, store, *each), None) for each in spans.items()]
        else:
            history = not subject.endswith(NO_HISTORY)
            with open_subject(run, subject, durable=True, history=history) as server:
                found = [write_rate(server.port, server.dialect, *each) for each in spans.items()]
        for measure, (rate, _) in zip(measures.values(), found, strict=True):
            run.record(measure, "a second", subject, rate)
        if share := found[-1][1]:
            run.record("the load generator", "% of a core", subject, share * 100)
    run.target(measures[many], SQLITE, ETCD, at_least=2)
    run.target(measures[many], EMBEDDED, ETCD, at_least=2)
    run.target(measures[1], SQLITE, ETCD)
    for store, measure in itertools.product([SQLITE, *stores], measures.values()):
        run.target(measure, store, store + NO_HISTORY, at_least=0.8)

    totals = run.size((100_000, 1_000_000), (20, 40))
    fewer, more = (f"after {total:,} publishes" for total in totals)
    for subject, size in zip((fewer, more), trio.run(sizes_after, totals, many), strict=True):
        run.record("the SQLite file and its log", "MB", subject, size / 1e6)
    run.target("the SQLite file and its log", more, fewer, at_most=1.1)


async def fill(path, count):
    async with trio_longpoll.open_sqlite(path) as source:
        for updates in in_thousands(count):
            await source.publish(updates)


def startup(run):
    """Opening and serving a SQLite file"""
    subjects = tenfold(run.size(100_000, 2000), "keys")
    with open_scratch() as folder:
        for count in subjects.values():
            trio.run(fill, folder / f"{count}.db", count)
        for subject in run.turns(subjects, 5):
            count = subjects[subject]
            with open_worker("server", path=str(folder / f"{count}.db")) as server:
                if (found := server.ask()["keys"]) != count:
                    raise RuntimeError(f"the server has {found} keys of {count}")
                run.record("start-up", "ms", subject, server.ready["seconds"] * 1e3)
                run.record("memory added", "MB", subject, server.ready["grown"] / 1e6)
    expect_linear(run, subjects, "start-up", "memory added")
