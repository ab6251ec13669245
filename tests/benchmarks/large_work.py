"""What a server's largest pieces of work do to its other callers."""

import json
import secrets
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import attrs

from trio_longpoll import Limits

from .lean import Caller, connect, http_request, publish_request
from .processes import PATIENCE, cpu_seconds, open_runner, open_worker
from .programs.listening import time_first_sync
from .scale import in_thousands
from .servers import STREAM, open_subject
from .timing import VALUE_BYTES


@contextmanager
def probing(port):
    """Ask for /healthz every few milliseconds during the block. Yields a list of the waits."""
    done, waits, request = threading.Event(), [], http_request("GET", "/healthz")

    def probe(caller):
        while not done.wait(0.005):
            waits.append(caller.call(request))
        waits.append(caller.call(request))  # The server may still be cleaning up.

    with Caller(port) as caller, ThreadPoolExecutor() as threads:
        prober = threads.submit(probe, caller)
        try:
            yield waits
        finally:
            done.set()
        prober.result()


def largest_values(limits):
    """For each shape of publish, its values as JSON. All but the pairs nearly fill a request."""
    room = limits.max_request_bytes - 100
    count = limits.max_request_bytes // limits.max_value_bytes
    size = room // count - len('"keys/000000":,')

    def array(item, size=size):
        return b"[%b]" % b",".join([item] * ((size - 2) // (len(item) + 1)))

    text = b"x" * (room // limits.max_keys - len('"keys/000000":"",'))
    line = 'caf\N{LATIN SMALL LETTER E WITH ACUTE} \\"au lait\\" [{\\n'.encode()
    fields = (b'"%07d":0' % n for n in range((size - 2) // len('"0000000":0,')))
    depth = limits.max_depth - 1
    return {
        "the most keys": [b'"%b"' % text] * limits.max_keys,
        "two lists of pairs": [array(b"[1,2]", limits.max_value_bytes * 15 // 16)] * 2,
        "lists of digits": [array(b"0")] * count,
        "long strings": [b'"%b"' % (line * ((size - 2) // len(line)))] * count,
        "wide objects": [b"{%b}" % b",".join(fields)] * count,
        "deep objects": [array(b'{"a":' * depth + b"0" + b"}" * depth)] * count,
    }


def publish_of(values):
    members = b",".join(b'"keys/%06d":%b' % each for each in enumerate(values))
    return http_request("POST", "/v1/publish", b'{"set":{%b}}' % members)


def stalls(run):
    """How long the largest requests keep others waiting"""
    tiny = Limits(max_keys=100, max_request_bytes=40_000, max_value_bytes=10_000)
    limits = run.size(Limits(), tiny)
    shapes = largest_values(limits)
    on_disk = "the most keys, on SQLite"
    shapes[on_disk] = shapes["the most keys"]
    first_sync = http_request("GET", "/v1/listen?prefix=keys/")

    def measure(port, subject, work, request):
        with Caller(port) as caller, probing(port) as waits:
            seconds = caller.call(request)
        run.record(work, "ms", subject, seconds * 1e3)
        run.record(f"wait behind the {work}", "ms", subject, max(waits) * 1e3)
        return b"".join(caller.body)

    for subject in run.turns(shapes, 2):
        values = shapes[subject]
        with open_subject(run, STREAM, subject == on_disk, limits=attrs.asdict(limits)) as server:
            measure(server.port, subject, "publish", publish_of(values))
            body = measure(server.port, subject, "first sync", first_sync)
        if body.count(b'"value":') != len(values):
            raise RuntimeError(f"the first sync of {subject} lacks keys")
    for work in ("publish", "first sync"):
        for subject in shapes:
            allowed = max(250, run.median(work, subject) / 10)
            run.target(f"wait behind the {work}", subject, at_most=allowed)


def sync_lean_clients(port, clients, keys):
    """Ask for every key on many streams at once, and read each to the end of its first event."""
    buffer, least = bytearray(2**20), keys * VALUE_BYTES
    with select.epoll() as epoll, ExitStack() as stack:
        sockets = [stack.enter_context(connect(port)) for _ in range(clients)]
        waiting = {sock.fileno(): (sock, 0, b"") for sock in sockets}
        for sock in sockets:
            body = json.dumps({"prefixes": {"keys/": None}, "feed": secrets.token_hex(16)}).encode()
            sock.sendall(http_request("POST", "/v1/listen", body, "accept: text/event-stream\r\n"))
            epoll.register(sock, select.EPOLLIN)
        deadline = time.monotonic() + PATIENCE
        while waiting:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{len(waiting)} clients of {clients} never synced")
            for descriptor, _ in epoll.poll(1):
                sock, received, last_byte = waiting[descriptor]
                if not (size := sock.recv_into(buffer)):
                    raise ConnectionError(f"the server closed a stream after {received} bytes")
                if not received and not buffer.startswith(b"HTTP/1.1 200"):
                    raise ConnectionError(f"the server answered {bytes(buffer[:300])!r}")
                # The event cannot end before its values have come, so those are not searched.
                if received + size > least and b"\n\n" in last_byte + buffer[:size]:
                    epoll.unregister(sock)
                    del waiting[descriptor]
                else:
                    waiting[descriptor] = sock, received + size, buffer[size - 1 : size]


def herd(run):
    """100 clients start together on 100,000 keys"""
    clients, real, keys, ttl = run.size((100, 4, 100_000, 3), (3, 1, 1000, 60))
    one, many, watched = "one client", f"{clients} clients", f"{clients}, a watched key changes"
    requests = [publish_request(updates) for updates in in_thousands(keys)]
    with ExitStack() as stack:
        runners = [stack.enter_context(open_runner()) for _ in range(real)]
        for subject in run.turns([one, many, watched], 2):
            starting, lean = ([], 1) if subject == one else (runners, clients - real)
            work = {"leases": 10, "ttl": ttl, "period": 0.05}
            work["key"] = "keys/0" if subject == watched else "other"
            with open_subject(run, STREAM) as server, Caller(server.port) as caller:
                for request in requests:
                    caller.call(request)
                with open_worker("bystander", port=server.port, **work) as bystander:
                    cpu, start = cpu_seconds(server.pid), time.perf_counter()
                    for runner in starting:
                        runner.start(time_first_sync, port=server.port, count=keys)
                    sync_lean_clients(server.port, lean, keys)
                    for runner in starting:
                        runner.read()
                    run.record("server CPU", "s", subject, cpu_seconds(server.pid) - cpu)
                    run.record("until all have synced", "s", subject, time.perf_counter() - start)
                    run.record("leases lost", "of 10", subject, bystander.ask()["lost"])
    alone = run.median("server CPU", one) or 1  # At a tiny size, its clock may not have ticked.
    run.target("server CPU", many, one, at_most=max(10, 1 / alone))
    run.target("server CPU", watched, one)
    for subject in (many, watched):
        run.target("leases lost", subject, at_most=0)
