"""The ordinary case: callers and servers that tell the routers nothing.

Callers have a patience of their own, try again and press Stop. Servers hide their capacity, queue
or shed, may finish what was abandoned, and may stream for a minute. The seed draws those, the
models, the tenants and the entrances, and which features are on together.

A run is a calm, a flood from one tenant, and a calm again. ``python -m tests.proof.fleet.ordinary
SEED`` replays one.
"""

import math
from collections import Counter
from contextlib import AsyncExitStack, suppress

import attrs
import trio

from tests.proof.fleet.simulation import replay
from tests.proof.simulation import run_seeded
from tests.support.memory import living_tasks
from tests.support.network import MemoryNetwork
from tests.transports.work import read_body, send_part
from trio_longpoll import (
    BackPressureError,
    Hedge,
    Replica,
    ReplicaUnavailableError,
    open_gateway,
    open_host,
    open_router,
)
from trio_longpoll._core.tasks.nursery import open_hidden_nursery
from trio_longpoll.transports.http import HTTPTransport, Request, open_replica

REPLICAS, WORKERS = 4, 3
#: The time to a reply's first byte, and the length of a stream.
SECONDS, STREAM_SECONDS = 1, 60
#: The ends of the phases, in a case's units.
CALM, FLOOD, RECOVERY, END = 8, 45, 60, 68


class Server:
    """An ASGI app with so many workers, of which its record says nothing."""

    def __init__(self, number, case, random, nursery):
        self.id, self.version = f"r{number}", f"v{number % 2}"
        self.model = case.models[number // 2 % len(case.models)]
        self.arrivals = []
        #: When it last began a request that had waited for longer than some callers do.
        self.backed_up_at = 0
        self._case, self._random, self._nursery = case, random, nursery
        self._workers, self._held = trio.Semaphore(WORKERS), 0

    async def app(self, scope, receive, send):
        if scope["type"] != "http":
            return
        self.arrivals.append((trio.current_time(), await read_body(receive)))
        if self._case.sheds_with and self._held >= WORKERS:
            await send({"type": "http.response.start", "status": self._case.sheds_with})
        else:
            begun, done, work = trio.Event(), trio.Event(), trio.CancelScope()
            self._held += 1
            self._nursery.start_soon(self._work, work, begun, done)
            try:
                await begun.wait()
                await send({"type": "http.response.start", "status": 200})
                await send_part(send, self.id.encode())
                await done.wait()
            finally:
                if not self._case.finishes_abandoned:
                    work.cancel()
        await send({"type": "http.response.body"})

    async def _work(self, scope, begun, done):
        too_late_at = trio.current_time() + min(self._case.patience) * self._case.unit
        with scope:
            async with self._workers:
                if trio.current_time() > too_late_at:
                    self.backed_up_at = trio.current_time()
                await trio.sleep(SECONDS * self._random.uniform(0.7, 1.3))
                begun.set()
                await trio.sleep(self._case.stream_seconds * self._random.uniform(0.5, 1.5))
        self._held -= 1
        done.set()


@attrs.frozen
class Case:
    """What the seed has drawn."""

    entrances: list
    models: list
    sheds_with: int | None
    finishes_abandoned: bool
    stream_seconds: float
    #: In units.
    patience: list
    tries: int
    stop: float
    load: float
    features: list

    @property
    def unit(self):
        """The time for which one request holds a worker."""
        return SECONDS + self.stream_seconds

    @classmethod
    def draw(cls, random):
        features = ["idempotent", "hedge", "keys", "split", "drain", "attempt_timeout", "users"]
        stream_seconds = random.choice([0, 0, STREAM_SECONDS])
        return cls(
            entrances=random.choices(["router", "gateway"], k=random.choice([1, 1, 2, 3])),
            models=random.choice([["a"], ["a", "b"]]),
            sheds_with=random.choice([None, None, 429, 503]),
            finishes_abandoned=not stream_seconds and random.random() < 0.7,
            stream_seconds=stream_seconds,
            patience=random.choice([[4], [4], [3, 4, 6]]),
            tries=random.choice([1, 3]),
            stop=random.choice([0, 0.2]),
            load=random.choice([1.5, 2, 3]),
            features=[each for each in features if random.random() < 0.35],
        )


@attrs.define
class Call:
    tag: bytes
    tenant: str
    model: str
    idempotent: bool
    began_at: float
    stopped: bool = False
    tries: int = 0
    answered_at: float = math.inf
    answered_by: str | None = None


class Run:
    def __init__(self, random, nursery, log):
        self.random, self.log, self.case = random, log, (case := Case.draw(random))
        self.servers = [Server(number, case, random, nursery) for number in range(REPLICAS)]
        self.unit = case.unit
        #: Calls a second that the replicas of one model can answer.
        self.capacity = REPLICAS * WORKERS / len(case.models) / self.unit
        self.ways, self.statistics, self.calls = [], [], []
        log(case)

    async def main(self, stack):
        case, host = self.case, await stack.enter_async_context(open_host())
        self.settings = {"split": {"v0": 1, "v1": 1}} if "split" in case.features else {}
        await host.publish({"_services/s": self.settings})
        for each in self.servers:
            record = {"id": each.id, "version": each.version, "models": [each.model]}
            await stack.enter_async_context(open_replica(host, "s", each.app, ttl=600, **record))
        for kind in case.entrances:
            await self.open_entrance(kind, host, stack)

        async with trio.open_nursery() as nursery:
            for model in case.models:
                nursery.start_soon(self.offer, "quiet", model, 0.15, 0, END)
            nursery.start_soon(self.offer, "flood", "a", case.load, CALM, FLOOD)
            if "drain" in case.features:
                nursery.start_soon(self.drain, host, self.servers[0])
        await trio.sleep(1)
        self.check_safety()
        self.check_progress()

    async def open_entrance(self, kind, host, stack):
        features = self.case.features
        options = {
            "hedge": Hedge() if "hedge" in features else None,
            "attempt_timeout": 3 * self.unit if "attempt_timeout" in features else None,
            "report": False,
        }

        def by_router(call, key):
            return router.stream(
                Request("POST", "/", body=call.tag),
                key=key,
                where=lambda each: call.model in each.models,
                idempotent=call.idempotent,
                tenant=call.tenant,
            )

        def by_gateway(call, key):
            headers = {"tenant": call.tenant, "content-type": "application/json"}
            headers |= {"key": key} if key else {}
            # The gateway looks for a model only in a POST.
            method = "PUT" if call.idempotent and len(self.case.models) == 1 else "POST"
            return connection.stream(Request(method, "/v1/completions", headers, call.tag))

        if kind == "router":
            opening = open_router(host, "s", HTTPTransport(), **options)
            router = await stack.enter_async_context(opening)
            self.ways.append(by_router)
            self.statistics.append(router.statistics)
        else:
            options |= {"tenant_header": "tenant", "key_header": "key", "reply_timeout": 10**4}
            opening = open_gateway(
                host, {"/": "s"}, port=0, openai=True, idempotent_methods=["PUT"], **options
            )
            gateway = await stack.enter_async_context(opening)
            opening = HTTPTransport().connect(Replica("gateway", gateway.url))
            connection = await stack.enter_async_context(opening)
            self.ways.append(by_gateway)
            self.statistics.append(lambda: gateway.statistics()["s"])

    async def drain(self, host, server):
        await trio.sleep(self.unit * self.random.uniform(CALM, 2 * CALM))
        await host.publish({"_services/s": {**self.settings, "drained": [server.id]}})
        since = trio.current_time()
        await trio.sleep(self.unit * CALM)
        assert all(at <= since for at, _ in server.arrivals), "a drained replica is called"
        await host.publish({"_services/s": self.settings})

    async def offer(self, who, model, load, since, until):
        random, features, at = self.random, self.case.features, since * self.unit
        async with trio.open_nursery() as nursery:
            while (at := at + random.expovariate(load * self.capacity)) < until * self.unit:
                await trio.sleep_until(at)
                tag = b'{"model": "%s", "number": %d}' % (model.encode(), len(self.calls))
                tenant = (
                    f"user {len(self.calls)}" if who == "flood" and "users" in features else who
                )
                idempotent = "idempotent" in features and random.random() < 0.7
                self.calls.append(call := Call(tag, tenant, model, idempotent, at))
                nursery.start_soon(self.call, call)

    async def call(self, call):
        random, case = self.random, self.case
        call.stopped = random.random() < case.stop
        stop_at = call.began_at + random.random() * self.unit if call.stopped else math.inf
        key = str(random.randrange(20)) if "keys" in case.features else None
        while call.tries < case.tries and not call.answered_by and trio.current_time() < stop_at:
            call.tries += 1
            await self.attempt(call, key, random.choice(case.patience) * self.unit, stop_at)

    async def attempt(self, call, key, patience, stop_at):
        async def leave():  # Not a deadline, which a router would see.
            await trio.sleep_until(min(stop_at, trio.current_time() + patience))
            if call.answered_by:
                await trio.sleep_until(stop_at)
            nursery.cancel_scope.cancel()

        async with open_hidden_nursery() as nursery:
            nursery.start_soon(leave)
            with suppress(BackPressureError, ReplicaUnavailableError, trio.TooSlowError):
                async with self.random.choice(self.ways)(call, key) as reply:
                    chunks = getattr(reply, "value", reply)
                    async for chunk in chunks:
                        if chunks.head.status == 200 and not call.answered_by:
                            call.answered_at, call.answered_by = trio.current_time(), chunk.decode()
            nursery.cancel_scope.cancel()

    def check_safety(self):
        for each in (read() for read in self.statistics):
            held = sum(replica.in_flight for replica in each.replicas.values())
            assert not (each.queued or each.in_flight or held), "a slot has not come back"
            # One that is far behind with abandoned work, or another router's, seems to hang.
            has_unseen_work = self.case.finishes_abandoned or len(self.case.entrances) > 1
            is_behind = has_unseen_work and any(s.backed_up_at for s in self.servers)
            may_fail = is_behind or "attempt_timeout" in self.case.features
            assert may_fail or not each.ejections, "a replica is ejected for being busy"
        runs = Counter(tag for each in self.servers for _, tag in each.arrivals)
        models = {each.id: each.model for each in self.servers}
        for call in self.calls:
            assert call.idempotent or runs[call.tag] <= call.tries, "a call ran twice unasked"
            assert models.get(call.answered_by, call.model) == call.model

    def check_progress(self):
        case, unit = self.case, self.unit
        patient = [call for call in self.calls if not call.stopped]

        def check(what, calls, least):
            share = sum(bool(call.answered_by) for call in calls) / len(calls) if calls else 1
            self.log(what, share)
            assert share >= least, f"{what}: only {share:.0%} of {len(calls)} calls are answered"

        # Even at rest, a call may by chance find its server full.
        least = 0.7 if case.sheds_with else 1
        calm_at = max(RECOVERY * unit, *(each.backed_up_at + unit for each in self.servers))
        check("after", [call for call in patient if call.began_at > calm_at], least)
        check("the other model", [call for call in patient if call.model == "b"], least)

        since, until = (FLOOD - 10) * unit, FLOOD * unit
        useful = sum(c.model == "a" and since <= c.answered_at < until for c in self.calls)
        share = useful / (self.capacity * (until - since))
        self.log("useful", share)
        if any(each.backed_up_at > since for each in self.servers) and case.finishes_abandoned:
            # Servers are still getting through what they were sent before any caller had left.
            sent = sum(since <= at < until for each in self.servers for at, _ in each.arrivals)
            assert sent < REPLICAS * WORKERS * (until - since), "the servers' backlog still grows"
        else:
            # Stop wastes work, routers take turns, and timeouts may eject half of a pool.
            is_tidy = len(case.entrances) == 1 and not case.stop
            # A server that sheds has no queue, so its workers idle while the router tries for more.
            tidy = 0.65 if case.sheds_with else 0.75
            least = tidy if is_tidy and "attempt_timeout" not in case.features else 0.4
            assert share >= least, f"only {share:.0%} of the capacity is useful under overload"


async def _run(random, trace):
    def log(*words):
        trace.append((trio.current_time(), words))

    tasks = living_tasks()
    with MemoryNetwork().installed():
        async with open_hidden_nursery() as nursery, AsyncExitStack() as stack:
            await Run(random, nursery, log).main(stack)
    assert living_tasks() == tasks


def simulate(seed, trace):
    run_seeded(seed, _run, trace)


if __name__ == "__main__":
    replay(simulate)
