"""One change over the network, from its publish to its last receipt."""

import time

import trio

from trio_longpoll import open_client

from . import dialects
from .crowd import WAVE, open_crowd
from .isolation import run_ray
from .lean import Caller
from .processes import PATIENCE, allow_open_files, cpu_seconds, open_worker, resident_bytes
from .servers import ETCD, FLOOR, NATS, POLL, SQLITE, STREAM, TLS, open_subject
from .timing import Tally, percentile, value_of

CLIENT, RAY = "ours, open_client", "Ray actor"

#: Changes delivered before any is timed.
WARM_UP = 2


def time_lean_client(run, subject, count, rounds, pause):
    """The seconds of each change, and what the connections cost the server."""
    with open_subject(run, subject) as server:
        empty, cpu = resident_bytes(server.pid), cpu_seconds(server.pid)
        with open_crowd(server.port, server.dialect, count, server.tls) as crowd:
            accepting = cpu_seconds(server.pid) - cpu
            time.sleep(run.size(server.dialect.settling, 0))
            times = []
            for number in range(1, WARM_UP + rounds + 1):
                if subject == POLL:
                    server.wait_for_listeners(count)
                time.sleep(pause)
                times.append(crowd.deliver(value_of(number)))
            full = resident_bytes(server.pid)
    return times[WARM_UP:], {"accepting": accepting, "memory": full, "added": full - empty}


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
    subjects = [STREAM, TLS, POLL, SQLITE, CLIENT, FLOOR]
    subjects += run.present(etcd=ETCD, nats=NATS, ray=RAY)
    for subject in run.turns(subjects, 3):
        costs = None
        if subject == RAY:
            arguments = {"listeners": count, "rounds": WARM_UP + ray_rounds, "pause": pause}
            times = run_ray(run, "fan_out", **arguments)[WARM_UP:]
        elif subject == CLIENT:
            with open_worker("server") as server:
                times = trio.run(time_open_client, server.ready["port"], count, rounds, pause)
        else:
            times, costs = time_lean_client(run, subject, count, rounds, pause)
        run.record("p50", "ms", subject, percentile(times, 50) * 1e3)
        run.record("p99", "ms", subject, percentile(times, 99) * 1e3)
        if costs and count > 1:
            run.record("server memory", "MB", subject, costs["memory"] / 1e6)
            run.record("a further stream", "kB", subject, costs["added"] / count / 1e3)


def fanout(run):
    """One 200-byte change to 1,000 connections"""
    compare(run, *run.size((1000, 12, 5, 0.01), (10, 2, 2, 0)))
    run.target("p50", STREAM, NATS, at_most=1)
    run.target("p50", TLS, STREAM, at_most=2)
    run.target("p50", STREAM, FLOOR, at_most=1.3)
    for measure in ("p50", "p99"):
        run.target(measure, STREAM, ETCD, at_most=0.6)
        run.target(measure, STREAM, RAY, at_most=1 / 15)
        run.target(measure, POLL, ETCD, at_most=1)
    run.target("server memory", STREAM, ETCD, at_most=1 / 3)


def latency(run):
    """One 200-byte change to one connection"""
    compare(run, 1, *run.size((200, 200, 0.001), (2, 2, 0)))
    for measure in ("p50", "p99"):
        run.target(measure, STREAM, ETCD, at_most=1)
        run.target(measure, POLL, ETCD, at_most=1)
    run.target("p50", SQLITE, ETCD)
    run.target("p50", STREAM, NATS)
