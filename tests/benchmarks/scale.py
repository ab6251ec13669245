"""Our server at its largest: many connections, and many keys."""

import time

from .crowd import open_crowd
from .fan_out import time_lean_client
from .lean import Caller, publish_request
from .processes import allow_open_files, cpu_seconds, open_runner, open_worker, resident_bytes
from .programs.listening import time_first_sync
from .servers import FLOOR, NATS, STREAM, TLS, open_subject
from .timing import percentile, value_of

#: The default of ``open_server``. An idle server's work repeats with this period.
HEARTBEAT = 10


def in_thousands(count):
    """Yield the updates that make ``count`` keys."""
    for start in range(0, count, 1000):
        yield {f"keys/{n}": value_of(n) for n in range(start, min(start + 1000, count))}


def tenfold(count, noun):
    return {f"{size:,} {noun}": size for size in (count // 10, count)}


def expect_linear(run, subjects, *measures):
    small, large = subjects
    for measure in measures:
        run.target(measure, large, small, at_most=12)


def connections(run):
    """One 200-byte change to 10,000 connections, and what they cost"""
    most, rounds = run.size((10_000, 5), (20, 2))
    tenth = f"ours, {most // 10:,} streams"
    allow_open_files(most)
    for subject in run.turns([STREAM, TLS, tenth, FLOOR, *run.present(nats=NATS)], 3):
        kind, count = (STREAM, most // 10) if subject == tenth else (subject, most)
        times, costs = time_lean_client(run, kind, count, rounds, 0.02)
        run.record("p50", "ms", subject, percentile(times, 50) * 1e3)
        run.record("CPU to accept all", "ms", subject, costs["accepting"] * 1e3)
        run.record("a further stream", "kB", subject, costs["added"] / count / 1e3)
    run.target("p50", STREAM, NATS, at_most=1)
    run.target("p50", TLS, STREAM, at_most=2)
    run.target("p50", STREAM, FLOOR)
    run.target("CPU to accept all", STREAM, FLOOR, at_most=2.5)
    run.target("a further stream", STREAM, at_most=3)
    run.target("a further stream", STREAM, NATS)
    expect_linear(run, [tenth, STREAM], "p50", "CPU to accept all")


def idle(run):
    """What 10,000 streams cost while nothing changes"""
    count, period = run.size((10_000, HEARTBEAT), (10, 1))
    allow_open_files(count)
    for subject in run.turns([STREAM, FLOOR], 2):
        with (
            open_subject(run, subject, heartbeat=period) as server,
            open_crowd(server.port, server.dialect, count) as crowd,
        ):
            before, start = cpu_seconds(server.pid), time.perf_counter()
            crowd.answer_heartbeats(period)
            share = (cpu_seconds(server.pid) - before) / (time.perf_counter() - start)
            crowd.deliver(value_of(1))  # None has been dropped.
        run.record("CPU", "% of a core", subject, share * 100)
    run.target("CPU", STREAM, FLOOR, at_most=2)


def keys(run):
    """Publishing 100,000 keys, and a first sync of them"""
    most = run.size(100_000, 2000)
    subjects = tenfold(most, "keys")
    small, large = (f"ours, {name}" for name in subjects)
    counts = {small: most // 10, large: most}
    requests = {n: [publish_request(each) for each in in_thousands(n)] for n in subjects.values()}
    for subject in run.turns(counts, 5):
        count = counts[subject]
        with (
            open_runner() as client,
            open_worker("server") as server,
            Caller(server.ready["port"]) as caller,
        ):
            empty, seconds = resident_bytes(server.pid), sum(map(caller.call, requests[count]))
            run.record("publishing all", "ms", subject, seconds * 1e3)
            run.record("memory added", "MB", subject, (resident_bytes(server.pid) - empty) / 1e6)
            seconds = client.run(time_first_sync, port=server.ready["port"], count=count)
            run.record("first sync", "ms", subject, seconds * 1e3)
    expect_linear(run, [small, large], "first sync", "publishing all", "memory added")
