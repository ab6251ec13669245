"""One change over the network, from its publish to its last receipt."""

import time
from contextlib import contextmanager
from functools import partial

import trio

from trio_longpoll import open_client

from . import dialects, peers
from .isolation import run_ray
from .lean import WAVE, Caller, open_crowd
from .processes import PATIENCE, allow_open_files, open_scratch, open_worker, resident_bytes
from .timing import Tally, percentile, value_of

STREAM, POLL, SQLITE = "ours, streaming", "ours, long polls", "ours on SQLite"
CLIENT, BARE, ETCD, NATS, RAY = "ours, open_client", "bare socket", "etcd", "NATS", "Ray actor"

#: Changes delivered before any is timed.
WARM_UP = 2


def wait_until_parked(server, listeners):
    deadline = time.monotonic() + PATIENCE
    while (found := server.ask()["listeners"]) != listeners:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the server has {found} listeners, not {listeners}")


@contextmanager
def open_subject(run, subject, count):
    """Yield a new server's process id, its port, its dialect, and what to do between changes."""
    if subject in (ETCD, NATS):
        is_etcd = subject == ETCD
        with (peers.open_etcd if is_etcd else peers.open_nats)(run) as (pid, port):
            yield pid, port, dialects.Etcd() if is_etcd else dialects.Nats(), None
    elif subject == BARE:
        with open_worker("bare_server") as server:
            yield server.pid, server.ready["port"], dialects.Bare(), None
    else:
        with open_scratch() as folder:
            path = str(folder / "state.db") if subject == SQLITE else None
            with open_worker("server", path=path) as server:
                dialect = dialects.LongPoll() if subject == POLL else dialects.Stream()
                park = partial(wait_until_parked, server, count) if subject == POLL else None
                yield server.pid, server.ready["port"], dialect, park


def time_lean_client(run, subject, count, rounds, pause):
    """The seconds of each change and of connecting, and the server's memory before and after."""
    with open_subject(run, subject, count) as (pid, port, dialect, park):
        empty, start = resident_bytes(pid), time.perf_counter()
        with open_crowd(port, dialect, count) as crowd:
            connecting = time.perf_counter() - start
            time.sleep(run.size(dialect.settling, 0))
            times = []
            for number in range(1, WARM_UP + rounds + 1):
                if park:
                    park()
                time.sleep(pause)
                times.append(crowd.deliver(value_of(number)))
            return times[WARM_UP:], connecting, empty, resident_bytes(pid)


async def time_open_client(port, count, rounds, pause):
    """Each listener has a client and a connection of its own, and all share this process."""
    tally, times = Tally(count, trio.Event), []
    connecting = trio.Semaphore(WAVE)

    async def follow():
        await connecting.acquire()
        async with open_client(f"http://127.0.0.1:{port}") as client, client.listen("key") as keys:
            tally.receive((await keys.receive()).changed["key"].value)
            connecting.release()
            async for batch in keys:
                tally.receive(batch.changed["key"].value)

    with Caller(port) as publisher, trio.fail_after(2 * PATIENCE):
        publisher.call(dialects.Stream().publish("key", value_of(0)))
        async with trio.open_nursery() as nursery:
            first_batches = tally.expect(value_of(0))
            for _ in range(count):
                nursery.start_soon(follow)
            await first_batches.wait()
            for number in range(1, WARM_UP + rounds + 1):
                await trio.sleep(pause)
                request = dialects.Stream().publish("key", value_of(number))
                received, start = tally.expect(value_of(number)), time.perf_counter()
                publisher.send(request)
                await received.wait()
                times.append(tally.last_receipt - start)
                publisher.finish()
            nursery.cancel_scope.cancel()
    return times[WARM_UP:]


def compare(run, count, rounds, ray_rounds, pause):
    allow_open_files(count)
    subjects = [STREAM, POLL, SQLITE, CLIENT, BARE]
    others = {"etcd": ETCD, "nats": NATS, "ray": RAY}
    subjects += [subject for peer, subject in others.items() if peer in run.peers]
    for subject in run.turns(subjects, 3):
        full = None
        if subject == RAY:
            arguments = {"listeners": count, "rounds": WARM_UP + ray_rounds, "pause": pause}
            times = run_ray(run, "fan_out", **arguments)[WARM_UP:]
        elif subject == CLIENT:
            with open_worker("server") as server:
                times = trio.run(time_open_client, server.ready["port"], count, rounds, pause)
        else:
            times, _, empty, full = time_lean_client(run, subject, count, rounds, pause)
        run.record("p50", "ms", subject, percentile(times, 50) * 1e3)
        run.record("p99", "ms", subject, percentile(times, 99) * 1e3)
        if full and count > 1:
            run.record("server memory", "MB", subject, full / 1e6)
            run.record("a further connection", "kB", subject, (full - empty) / count / 1e3)


def fanout(run):
    """One 200-byte change to 1,000 connections"""
    compare(run, *run.size((1000, 20, 5, 0.01), (10, 2, 2, 0)))
    for measure in ("p50", "p99"):
        run.target(measure, STREAM, ETCD, at_most=0.6)
        run.target(measure, STREAM, BARE, at_most=1.3)
        run.target(measure, STREAM, RAY, at_most=1 / 15)
        run.target(measure, POLL, ETCD, at_most=1)
    run.target("server memory", STREAM, ETCD, at_most=1 / 3)
    run.target("a further connection", STREAM, at_most=15)


def latency(run):
    """One 200-byte change to one connection"""
    compare(run, 1, *run.size((300, 300, 0.001), (2, 2, 0)))
    for measure in ("p50", "p99"):
        run.target(measure, STREAM, ETCD, at_most=1)
        run.target(measure, POLL, ETCD, at_most=1)
