"""A real router, driven one step at a time by Hypothesis, against its promises."""

import queue
from collections import Counter
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import attrs
import outcome
import trio
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from trio.testing import MockClock, wait_all_tasks_blocked

from tests.support.seeding import seeded
from trio_longpoll import (
    BackPressureError,
    ConsistentHash,
    Ejection,
    Locality,
    PeakEWMA,
    ReplicaBusyError,
    ReplicaDiedError,
    ReplicaUnavailableError,
    Reply,
    RoundRobin,
    open_host,
    open_router,
)

IDS = st.sampled_from("abc")
ENDINGS = {
    "reply": lambda: Reply(None, 0),
    "failure": lambda: Reply(None, 3, failed=True),
    "error": ValueError,
    "busy": lambda: ReplicaBusyError(2),
    "draining": lambda: ReplicaBusyError(0, draining=True),
    "lost": lambda: ReplicaUnavailableError("lost"),
    "unreachable": lambda: ReplicaUnavailableError("unreachable", False),
    "died": lambda: ReplicaDiedError("died"),
}
NOT_RUN = {"busy", "draining", "unreachable"}


class Stepper:
    """A trio run on this thread, in guest mode, that advances only when told to."""

    def __init__(self, main, clock):
        self._jobs = queue.SimpleQueue()
        self._steps, steps = trio.open_memory_channel(1)
        self.ended = None
        trio.lowlevel.start_guest_run(
            partial(main, steps),
            run_sync_soon_threadsafe=self._jobs.put,
            done_callback=partial(setattr, self, "ended"),
            host_uses_signal_set_wakeup_fd=True,
            clock=clock,
        )

    def settle(self):
        self._steps.send_nowait(done := [])
        while not done and self.ended is None:
            self._jobs.get()()
        if isinstance(self.ended, outcome.Error):
            self.ended.unwrap()

    def finish(self):
        self._steps.close()
        while self.ended is None:
            self._jobs.get()()
        self.ended.unwrap()


@attrs.define(eq=False)
class Request:
    number: int
    allowed: frozenset
    idempotent: bool
    pending: object = None
    #: The replica that holds it now.
    at: str | None = None
    ending: str | None = None
    ended: trio.Event | None = None
    runs: int = 0


@attrs.define
class Connection:
    machine: "RouterMachine"
    id: str

    async def call(self, request):
        self.machine.sent.append((request, self.id, self.machine.router.statistics().replicas))
        request.at, request.ended = self.id, trio.Event()
        try:
            await request.ended.wait()
        finally:
            request.at = None
        request.runs += request.ending not in NOT_RUN
        if isinstance(answer := ENDINGS[request.ending](), Exception):
            raise answer
        return answer

    async def probe(self):
        await trio.lowlevel.checkpoint()
        if self.id in self.machine.down:
            raise ReplicaUnavailableError("down", False)


class RouterMachine(RuleBasedStateMachine):
    stepper = None

    @initialize(
        policy=st.sampled_from([lambda: None, RoundRobin, PeakEWMA, ConsistentHash, Locality]),
        seed=st.integers(0, 9),
    )
    def open(self, policy, seed):
        # Hypothesis needs the same steps to give the same run, so trio's order is seeded too.
        self.stack = ExitStack()
        self.stack.enter_context(seeded(seed))
        self.requests, self.sent, self.down, self.connections = [], [], set(), 0
        self.expected_callbacks, self.callbacks = Counter(), Counter()
        #: Replicas that may offer fewer slots than they list, or hold calls from an earlier life.
        self.refused_at, self.died = {}, set()
        #: Once three callers have left, the newest may go first.
        self.cancels = 0
        self.clock = MockClock()
        self.stepper = Stepper(partial(self.main, policy()), self.clock)
        self.stepper.settle()
        self.publish("a", 1)

    async def main(self, policy, steps):
        options = {"policy": policy, "max_queued_requests": 6, "ejection": Ejection(failures=2)}
        async with open_host() as self.host, open_router(self.host, "s", self, **options) as router:
            self.router = router
            async for done in steps:
                await wait_all_tasks_blocked()
                done.append(True)

    @asynccontextmanager
    async def connect(self, replica):
        self.connections += 1
        try:
            yield Connection(self, replica.id)
        finally:
            self.connections -= 1

    def running(self):
        return [request for request in self.requests if request.at]

    def waiting(self):
        return [r for r in self.requests if not r.at and not r.pending.done]

    def settle(self):
        """Let the router act, and check each request that it sent meanwhile."""
        self.sent.clear()
        self.stepper.settle()
        for request, id, replicas in self.sent:
            assert id in request.allowed
            assert replicas[id].state == "usable"
            held = sum(other.at == id for other in self.requests)
            assert held <= replicas[id].replica.max_ongoing_requests or id in self.died
            # A replica that fails a probe in this turn takes back the slots not yet used.
            if self.router.statistics().replicas[id].state == "usable" and self.cancels < 3:
                older = [other for other in self.waiting() if other.number < request.number]
                assert not any(id in other.allowed for other in older)

    @rule(id=IDS, capacity=st.integers(1, 3))
    def publish(self, id, capacity):
        record = {"address": id, "max_ongoing_requests": capacity}
        self.host.notify_changed({f"replicas/s/{id}": record})
        self.settle()

    @rule(id=IDS)
    def remove(self, id):
        self.host.notify_changed(remove=[f"replicas/s/{id}"])
        self.settle()

    @rule(id=IDS)
    def toggle_probes(self, id):
        self.down ^= {id}

    @rule(
        count=st.integers(1, 4),
        allowed=st.none() | st.frozensets(IDS, min_size=1),
        idempotent=st.booleans(),
        key=st.sampled_from([None, "k"]),
    )
    def submit(self, count, allowed, idempotent, key):
        for _ in range(count):
            request = Request(len(self.requests), allowed or frozenset("abc"), idempotent)
            where = allowed and (lambda replica: replica.id in allowed)
            try:
                request.pending = self.router.submit(
                    request, where=where, idempotent=idempotent, key=key
                )
            except BackPressureError:
                assert len(self.waiting()) >= 6
            else:
                self.requests.append(request)
                self.add_callback(request.number)
            self.settle()

    @precondition(lambda self: self.running())
    @rule(index=st.integers(0, 8), ending=st.sampled_from(list(ENDINGS)))
    def end(self, index, ending):
        request = self.running()[index % len(self.running())]
        if ending in ("busy", "failure", "lost", "unreachable"):  # Each can hold a replica back.
            self.refused_at[request.at] = 0
        elif ending == "died":
            self.died.add(request.at)
        request.ending = ending
        request.ended.set()
        self.settle()

    @precondition(lambda self: self.requests)
    @rule(index=st.integers(0, 50))
    def cancel(self, index):
        if (request := self.requests[index % len(self.requests)]) in self.running():
            self.refused_at[request.at] = 0  # A long silence is a failure.
        request.pending.cancel()
        self.cancels += 1
        self.settle()

    @precondition(lambda self: self.requests)
    @rule(index=st.integers(0, 50))
    def add_callback(self, index):
        pending = self.requests[index % len(self.requests)].pending
        self.expected_callbacks[pending, self.router.owner] += 1
        pending.add_done_callback(
            lambda call: self.callbacks.update([(call, trio.lowlevel.current_task())])
        )

    @rule(seconds=st.sampled_from([0.01, 0.6, 6]))
    def wait(self, seconds):
        self.clock.jump(seconds)
        self.settle()
        if seconds > 5:  # A refusing replica's limit grows by one, and then by two.
            self.refused_at = {id: n + 1 for id, n in self.refused_at.items() if n < 1}

    @invariant()
    def slots_are_conserved(self):
        statistics = self.router.statistics()
        assert statistics.in_flight == len(self.running())
        assert statistics.queued == len(self.waiting())
        for id, replica in statistics.replicas.items():
            assert replica.in_flight == sum(r.at == id for r in self.requests) or id in self.died

    @invariant()
    def no_call_waits_beside_a_slot_that_it_could_use(self):
        for id, each in self.router.statistics().replicas.items():
            free = each.state == "usable" and each.in_flight < each.replica.max_ongoing_requests
            if free and id not in self.refused_at:
                assert not any(id in request.allowed for request in self.waiting())

    @invariant()
    def only_idempotent_requests_run_twice(self):
        assert all(request.runs <= 1 or request.idempotent for request in self.requests)

    def teardown(self):
        if self.stepper is None:
            return
        try:
            for _ in range(len(self.requests) + 10):
                for request in self.running():
                    request.ending = "reply"
                    request.ended.set()
                self.settle()
                self.wait(6)
                if all(request.pending.done for request in self.requests):
                    break
            assert all(request.pending.done for request in self.requests)
            assert self.connections == len(self.router.statistics().replicas)
        finally:
            with self.stack:
                self.stepper.finish()
        assert self.callbacks == self.expected_callbacks
        assert self.connections == 0


TestRouterKeepsItsPromises = RouterMachine.TestCase
