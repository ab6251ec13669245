"""The ordinary case on the virtual clock: callers and servers that tell the router nothing.

Callers state no deadline, and leave when their patience ends; some try again, and some press Stop.
Servers state no capacity unless a case says so, and queue, shed or slow down when they are full.
"""

import math
from collections import Counter, deque
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial

import attrs
import trio

from trio_longpoll import BackPressureError, Reply, open_host, open_router

from .simulating import COSTS, milliseconds


@attrs.define(eq=False)
class Server:
    """A request is the seconds of work before its first byte, and those of the stream after it."""

    nursery: trio.Nursery
    workers: int = 5
    #: What it does with more requests than workers: "queue", "429", "503"; "share", as a CPU does;
    #: or "batch", as an engine does, which takes a little longer for each that it has.
    when_full: str = "queue"
    finishes_abandoned: bool = True
    _held: int = 0
    _line: deque = attrs.Factory(deque)

    async def call(self, request):
        async with self.stream(request) as reply:
            async for _ in reply.value:
                pass
        return reply

    @asynccontextmanager
    async def stream(self, request):
        await trio.sleep(0.001)
        sending, chunks = trio.open_memory_channel(2)
        if self.when_full in ("429", "503") and self._held >= self.workers:
            sending.close()
            yield Reply(chunks, failed=self.when_full == "503", overloaded=True)
            return
        self._held += 1
        self.nursery.start_soon(self._serve, scope := trio.CancelScope(), *request, sending)
        try:
            yield Reply(chunks)
        finally:
            if not self.finishes_abandoned:
                scope.cancel()

    async def probe(self):
        await trio.lowlevel.checkpoint()

    async def _serve(self, scope, seconds, stream_seconds, sending):
        self._line.append(turn := trio.Event())
        self._admit()
        try:
            with scope, sending:
                await turn.wait()
                steps = 5 if self.when_full in ("share", "batch") else 1
                for _ in range(steps):
                    crowd = self._held / self.workers
                    slowness = {"share": max(1, crowd), "batch": 1 + crowd}.get(self.when_full, 1)
                    await trio.sleep(slowness * seconds / steps)
                sending.send_nowait("first")
                await trio.sleep(stream_seconds)
        finally:
            self._held -= 1
            if not turn.is_set():
                self._line.remove(turn)
            self._admit()

    def _admit(self):
        room = self.workers if self.when_full == "queue" else math.inf
        while self._line and self._held - len(self._line) < room:
            self._line.popleft().set()


@attrs.frozen
class Traffic:
    """One kind of caller. ``loads`` pairs each time with the share of the capacity until then."""

    loads: list
    patience: list = attrs.Factory(lambda: [1])
    tries: int = 1
    #: The share who press Stop, at a random moment of the time that their request should take.
    stop: float = 0
    options: dict = attrs.Factory(dict)
    #: If set, each call is made by one of so many tenants.
    tenants: int = 0
    #: How many times as long as the others' its requests take.
    cost: float = 1


class Transport(dict):
    def connect(self, replica):
        return nullcontext(self[replica.id])


async def ordinary(
    draw,
    traffic,
    windows,
    *,
    server=None,
    replicas=2,
    routers=1,
    stated=None,
    seconds=0.1,
    stream_seconds=0,
    costs="fixed",
    plain=False,
    **settings,
):
    """For each kind of traffic and each window of arrivals, what became of the calls.

    With ``plain`` there is no router: each call goes to the server that has the fewest.
    """
    traffic, results = [Traffic(**each) for each in traffic], []

    async def attempt(way, request, patience, stop_after):
        """A timer of the caller's own, which no router can see, ends the wait."""

        async def leave(after, unless_begun):
            await trio.sleep(after)
            if not (unless_begun and first_byte):
                nursery.cancel_scope.cancel()

        first_byte, outcome = None, "left"
        async with trio.open_nursery() as nursery:
            nursery.start_soon(leave, patience, True)
            nursery.start_soon(leave, stop_after, False)
            with suppress(BackPressureError, trio.TooSlowError):
                async with way(request) as chunks:
                    async for _ in chunks:
                        first_byte = trio.current_time()
            outcome = "answered" if first_byte else "refused"
            nursery.cancel_scope.cancel()
        return outcome, first_byte

    @asynccontextmanager
    async def directly(request, **_):
        held[id := min(servers, key=held.__getitem__)] += 1
        try:
            async with servers[id].stream(request) as reply:
                yield reply.value
        finally:
            held[id] -= 1

    async def call(kind, way, cost, patience, stop_after):
        began, request = trio.current_time(), (cost * seconds, cost * stream_seconds)
        for _ in range(kind.tries):
            outcome, first_byte = await attempt(way, request, patience, stop_after)
            if outcome == "answered":
                break
        results.append((kind, began, outcome, cost, first_byte))

    async def offer(kind):
        for until, load in kind.loads:
            while (
                at := trio.current_time() + draw.expovariate(load * capacity / kind.cost)
            ) < until:
                await trio.sleep_until(at)
                cost, stop_after = kind.cost * COSTS[costs](draw), math.inf
                if draw.random() < kind.stop:
                    stop_after = draw.random() * cost * (seconds + stream_seconds)
                way, patience = draw.choice(ways), draw.choice(kind.patience)
                tenant = {"tenant": str(draw.randrange(kind.tenants))} if kind.tenants else {}
                way = partial(way, **kind.options, **tenant)
                callers.start_soon(call, kind, way, cost, patience, stop_after)
            await trio.sleep_until(until)

    async with trio.open_nursery() as work, open_host() as host, AsyncExitStack() as stack:
        servers = Transport({str(n): Server(work, **server or {}) for n in range(replicas)})
        capacity = replicas * servers["0"].workers / (seconds + stream_seconds)
        record = {"address": "simulated", "max_ongoing_requests": stated}
        host.notify_changed({f"replicas/s/{id}": record for id in servers})
        opening, held = partial(open_router, host, "s", servers, **settings), Counter()
        opened = [await stack.enter_async_context(opening()) for _ in range(routers)]
        ways = [directly] if plain else [router.stream for router in opened]
        async with trio.open_nursery() as callers:
            for kind in traffic:
                callers.start_soon(offer, kind)
        statistics = [router.statistics() for router in opened]
        assert not any(each.in_flight or each.queued for each in statistics), "a slot is lost"
        work.cancel_scope.cancel()

    def summary(kind, start, end):
        calls = [each for each in results if each[0] is kind and start <= each[1] < end]
        answered = [each for each in calls if each[2] == "answered"]
        waits = [first_byte - began for _, began, _, _, first_byte in answered] or [math.inf]
        done = [e for e in results if e[0] is kind and e[2] == "answered" and start <= e[4] < end]
        return {
            "capacity": sum(each[3] for each in done) / (capacity * (end - start)),
            "calls": len(answered) / len(calls),
            "refused": sum(each[2] == "refused" for each in calls),
            "p50": milliseconds(waits, 0.5)[0],
            "p99": milliseconds(waits, 0.99)[0],
            "ejections": sum(each.ejections for each in statistics),
        }

    return [[summary(kind, *window) for window in windows] for kind in traffic]
