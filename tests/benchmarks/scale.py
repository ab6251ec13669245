"""Our server at its largest: many connections, many keys, and the largest requests."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import attrs
import trio

from trio_longpoll import Limits, open_client

from .dialects import Stream
from .fan_out import STREAM, time_lean_client, wait_until_parked
from .lean import Caller, http_request, open_crowd
from .processes import PATIENCE, allow_open_files, open_worker, resident_bytes
from .timing import percentile, value_of

#: The default of ``open_server``. An idle server's work repeats with this period.
HEARTBEAT = 10


def publish_request(updates):
    body = json.dumps({"set": updates}, separators=(",", ":")).encode()
    return http_request("POST", "/v1/publish", body)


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
    """Ten times the connections"""
    subjects = tenfold(run.size(10_000, 50), "connections")
    allow_open_files(max(subjects.values()))
    for subject in run.turns(subjects, 9):
        count = subjects[subject]
        times, connecting, empty, full = time_lean_client(run, STREAM, count, run.size(7, 2), 0.02)
        run.record("connecting all", "ms", subject, connecting * 1e3)
        run.record("one change, p50", "ms", subject, percentile(times, 50) * 1e3)
        run.record("memory added", "MB", subject, (full - empty) / 1e6)
        run.record("a further connection", "kB", subject, (full - empty) / count / 1e3)
    expect_linear(run, subjects, "connecting all", "one change, p50", "memory added")
    run.target("a further connection", [*subjects][-1], at_most=15)


async def time_first_sync(port, count):
    async with open_client(f"http://127.0.0.1:{port}") as client:
        start = time.perf_counter()
        with client.listen(prefixes=["keys/"]) as listener, trio.fail_after(PATIENCE):
            batch = await listener.receive()
            seconds = time.perf_counter() - start
    if len(batch.changed) != count:
        raise RuntimeError(f"the first batch has {len(batch.changed)} keys of {count}")
    return seconds


def keys(run):
    """Ten times the keys"""
    subjects = tenfold(run.size(100_000, 2000), "keys")
    for subject in run.turns(subjects, 9):
        count = subjects[subject]
        requests = [publish_request(updates) for updates in in_thousands(count)]
        with open_worker("server") as server, Caller(server.ready["port"]) as caller:
            empty = resident_bytes(server.pid)
            run.record("publishing all", "ms", subject, sum(map(caller.call, requests)) * 1e3)
            run.record("memory added", "MB", subject, (resident_bytes(server.pid) - empty) / 1e6)
            seconds = trio.run(time_first_sync, server.ready["port"], count)
            run.record("first sync", "ms", subject, seconds * 1e3)
    expect_linear(run, subjects, "publishing all", "memory added", "first sync")


def idle(run):
    """What a server burns while nothing changes"""
    count, seconds = run.size((10_000, HEARTBEAT), (10, 0.05))
    allow_open_files(count)
    with (
        open_worker("server") as server,
        open_crowd(server.ready["port"], Stream(), count) as crowd,
    ):
        wait_until_parked(server, count)
        # So that the first period holds the first heartbeat of the newest connection too.
        crowd.answer_heartbeats(seconds / 20)
        for _ in range(run.repeats(3)):
            before, start = server.ask()["cpu"], time.perf_counter()
            crowd.answer_heartbeats(seconds)
            share = (server.ask()["cpu"] - before) / (time.perf_counter() - start)
            run.record("CPU", "% of a core", f"{count:,} streams", share * 100)
        crowd.deliver(value_of(1))  # None has been dropped.


def longest_wait(port, work):
    """The slowest of another connection's small reads, for as long as ``work()`` runs."""
    done = threading.Event()

    def read_on(caller):
        request, waits = http_request("GET", "/v1/keys/key"), []
        while not done.wait(0.001):
            waits.append(caller.call(request))
        return max([*waits, caller.call(request)])  # The server may still be cleaning up.

    with Caller(port) as caller, ThreadPoolExecutor() as threads:
        caller.call(Stream().publish("key", value_of(0)))
        reading = threads.submit(read_on, caller)
        try:
            work()
        finally:
            done.set()
        return reading.result()


def largest_publishes(limits):
    """Two requests of nearly ``max_request_bytes``: with the most keys, and the most items."""
    room = limits.max_request_bytes - 100
    text = "x" * (room // limits.max_keys - len('"keys/000000":"",'))
    values = limits.max_request_bytes // limits.max_value_bytes
    numbers = [0] * (room // values // len("0,") - 10)
    return (
        publish_request({f"keys/{n:06}": text for n in range(limits.max_keys)}),
        publish_request({f"arrays/{n}": numbers for n in range(values)}),
    )


def stalls(run):
    """How long the largest requests keep other clients waiting"""
    tiny = Limits(max_keys=100, max_request_bytes=40_000, max_value_bytes=10_000)
    limits = run.size(Limits(), tiny)
    most_keys, most_items = largest_publishes(limits)
    first_sync = http_request("GET", "/v1/listen?prefix=keys/")

    def measure(port, subject, request):
        with Caller(port) as caller:
            own = []
            wait = longest_wait(port, lambda: own.append(caller.call(request)))
        run.record("others wait", "ms", subject, wait * 1e3)
        run.record("the request takes", "ms", subject, own[0] * 1e3)
        return caller.body

    for _ in range(run.repeats(3)):
        with open_worker("server", limits=attrs.asdict(limits)) as server:
            port = server.ready["port"]
            measure(port, f"publish of {limits.max_keys:,} keys", most_keys)
            body = measure(port, "first sync of them", first_sync)
            if b"".join(body).count(b'"value"') != limits.max_keys:
                raise RuntimeError("the first sync lacks keys")
        with open_worker("server", limits=attrs.asdict(limits)) as server:
            measure(server.ready["port"], "publish of the longest arrays", most_items)
