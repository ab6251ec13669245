"""Replicas, routers, gateways, leases and live settings through several faults at once.

A run is a calm, a storm and a calm again. The seed draws the storm's faults: one or two sick
replicas, and each by chance a fault of the state server, a herd of clients, an overload, a pause of
the whole machine and a drain. In a few storms all replicas hang instead. The checker demands
progress as well as safety.

``python -m tests.proof.fleet.simulation SEED`` replays a run.
"""

import sys
from collections import Counter
from contextlib import AsyncExitStack

import trio

from tests.proof.simulation import run_seeded
from tests.support.memory import living_tasks
from tests.support.network import MemoryNetwork
from tests.support.serving import Restartable
from trio_longpoll import Ejection, ReplicaAdded, open_host
from trio_longpoll._core.tasks.nursery import open_hidden_nursery

from .callers import ATTEMPT_TIMEOUT, DEADLINE, Callers, Entrance
from .faults import LATEST_START, LONGEST, Faults
from .replicas import CAPACITY, SECONDS, STATE_PORT, Process

REPLICAS = 5
#: Calls a second that one replica can answer.
RATE = CAPACITY / SECONDS
STORM_SECONDS = LATEST_START + LONGEST
#: The overload is this many times what the healthy replicas can answer.
OVERLOAD, OVERLOAD_SECONDS = 2.5, 5
#: A replica that is ejected twice stays out for 20 s.
RECOVERY_SECONDS = 25


class Run:
    def __init__(self, random, network, nursery, log):
        self.random, self.nursery, self.log = random, nursery, log
        self.processes = [Process(number, random, network) for number in range(REPLICAS)]
        self.server = Restartable(nursery, STATE_PORT)
        self.faults = Faults(random, network, nursery, self.server, log)
        self.callers = Callers(random, log)
        self.victims, self.overloaded_at = [], None
        self.attempt_timeout = ATTEMPT_TIMEOUT if random.random() < 0.75 else None

    async def main(self, stack):
        await self.server.start(await stack.enter_async_context(open_host()))
        for process in self.processes:
            await self.nursery.start(process.run)
        for _ in range(self.random.randint(1, 2)):
            opening = Entrance().open(self.random, stack, self.attempt_timeout, self.log)
            self.callers.entrances.append(await opening)

        calm = await self.callers.offer(RATE, 1)
        assert all(call.answered_by for call in calm), "calls fail while all is well"
        if self.attempt_timeout is None and self.random.random() < 0.2:
            await self.hang_all()
        else:
            await self.storm()
        await self.check_recovery()
        self.check_only_victims_are_blamed()
        if self.random.random() < 0.2:
            await self.check_a_split()
        runs = Counter(arrival.tag for each in self.processes for arrival in each.arrivals)
        repeated = [self.callers.outcomes[tag] for tag in runs if runs[tag] > 1]
        assert all(call.idempotent for call in repeated), "a call ran twice unasked"

    async def storm(self):
        """At least three replicas stay healthy, which is several times what the load needs."""
        random, faults = self.random, self.faults
        victims = self.victims = random.sample(self.processes, random.randint(1, 2))
        healthy = [each for each in self.processes if each not in victims]
        async with trio.open_nursery() as nursery:
            for victim in victims:
                nursery.start_soon(faults.afflict, victim)
            if random.random() < 0.5:
                nursery.start_soon(faults.disturb_the_state)
            elif len(victims) == 1 and random.random() < 0.5:
                nursery.start_soon(self.drain, healthy.pop())
            if random.random() < 0.1:
                nursery.start_soon(faults.send_a_herd)
            if random.random() < 0.25:
                nursery.start_soon(self.overload, healthy)
            elif random.random() < 0.1:
                nursery.start_soon(faults.pause_the_machine)
            calls = await self.callers.offer(RATE / 2, STORM_SECONDS)
        self.check_calls_succeed(calls, len(victims))
        for victim in victims:
            self.check_it_was_ejected(victim)

    async def hang_all(self):
        """What all the replicas depend on hangs, which is the fault of none."""
        self.log("all", "hung")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.callers.offer, RATE, 4 * DEADLINE + 2)
            for process in self.processes:
                process.sickness = "hung"
            await trio.sleep(3 * DEADLINE)
            for process in self.processes:
                process.sickness = None

    async def drain(self, process):
        self.log(process.id, "drained")
        await self.server.host.publish({"_services/s": {"drained": [process.id]}})
        since = trio.current_time()
        await trio.sleep(STORM_SECONDS)
        assert all(each.at <= since for each in process.arrivals), "a drained replica is called"
        await self.server.host.publish(remove=["_services/s"])

    async def overload(self, healthy):
        await trio.sleep(self.random.uniform(0, 4))
        self.log("overload")
        began = self.overloaded_at = trio.current_time()
        await self.callers.offer(OVERLOAD * RATE * len(healthy), OVERLOAD_SECONDS)
        # By then a plain queue would be so long that it starts only calls about to expire.
        since, until = began + OVERLOAD_SECONDS - 1, began + OVERLOAD_SECONDS + 1
        calls = self.callers.outcomes.values()
        useful = sum(bool(call.answered_by) and since < call.ended_at <= until for call in calls)
        share = useful / (RATE * len(healthy) * (until - since))
        self.log("useful", len(self.callers.entrances), share)
        # Routers that take turns on a replica leave its slots empty in between.
        least = 0.85 if len(self.callers.entrances) == 1 else 0.5
        assert share >= least, f"only {share:.0%} of the healthy capacity is useful under overload"

    def check_calls_succeed(self, calls, victims):
        def is_excused(call):
            if call.began_at <= self.faults.machine_paused_at < call.ended_at:
                return True
            return self.overloaded_at is not None and (
                -DEADLINE < call.began_at - self.overloaded_at < OVERLOAD_SECONDS + DEADLINE
            )

        lost = [call for call in calls if not (call.answered_by or is_excused(call))]
        # A 500 is an answer, and a body that has begun to arrive cannot be asked for again.
        unsaved = [call for call in lost if call.idempotent and call.error not in ("500", "cut")]
        if self.attempt_timeout is not None:
            assert not unsaved, f"calls that could be retried fail: {unsaved}"
        most = victims * len(self.callers.entrances) * self.most_failures()
        assert len(lost) <= most, f"{len(lost)} of {len(calls)} calls are lost"

    def check_it_was_ejected(self, victim):
        # Under overload calls start with little time left, and so short a silence proves nothing.
        hang_shows = self.attempt_timeout is not None or self.overloaded_at is None
        faults = ("failing", "hung") if hang_shows else ("failing",)
        failed = sum(each.sickness in faults for each in victim.arrivals)
        most = len(self.callers.entrances) * self.most_failures()
        assert failed <= most, f"{victim.id} is given {failed} calls to fail"

    def check_only_victims_are_blamed(self):
        """No fault of the state, the machine or the whole service costs a healthy replica."""
        victims = {each.id for each in self.victims}
        for entrance in self.callers.entrances:
            for event in entrance.events:
                assert event.replica.id in victims or type(event) is ReplicaAdded, event

    def most_failures(self):
        """What one router needs to learn of a fault twice: the longest outlasts one ejection.

        A first run of failures may count for nothing, if a call from before the fault ends well.
        Beside a second sick replica, a run must be up to twice as long to be no accident.
        """
        run = Ejection().failures
        return 2 * (run * len(self.victims) + CAPACITY - 1) + run

    async def check_recovery(self):
        """Soon all are listed and usable again, and each entrance can fill every slot."""
        ids, began = {process.id for process in self.processes}, trio.current_time()
        for entrance in self.callers.entrances:
            while True:
                statistics = entrance.statistics()
                usable = {id for id, each in statistics.replicas.items() if each.state == "usable"}
                listed = (await self.server.host.get(prefixes=["replicas/"])).changed
                if usable == ids and len(listed) == REPLICAS and not statistics.in_flight:
                    break
                assert trio.current_time() < began + RECOVERY_SECONDS, f"{usable=} {listed=}"
                await trio.sleep(1)
            self.log("recovered", trio.current_time() - began)
            assert statistics.queued == 0
        await trio.sleep(15)  # Refusals and learned limits hold slots back for less than this.
        for entrance in self.callers.entrances:
            calls = await self.callers.burst(entrance, REPLICAS * CAPACITY)
            answers = Counter(call.answered_by for call in calls)
            assert answers == dict.fromkeys(ids, CAPACITY), "the storm outlasts its faults"

    async def check_a_split(self):
        await self.server.host.publish({"_services/s": {"split": {"v0": 20, "v1": 80}}})
        await trio.sleep(1)
        calls = await self.callers.burst(self.callers.entrances[0], 10)
        versions = {process.id: process.version for process in self.processes}
        shares = Counter(versions[call.answered_by] for call in calls)
        assert 1 <= shares["v0"] <= 3, f"a split of 20 to 80 gives {shares}"


async def _run(random, trace):
    def log(*words):
        trace.append((trio.current_time(), words))

    tasks = living_tasks()
    with MemoryNetwork().installed() as network, trio.fail_after(1000):
        async with open_hidden_nursery() as nursery, AsyncExitStack() as stack:
            await Run(random, network, nursery, log).main(stack)
    assert living_tasks() == tasks


def simulate(seed, trace):
    run_seeded(seed, _run, trace)


def replay(simulate):
    """Run the seed that the command line names, and print its events even if it fails."""
    events = []
    try:
        simulate(int(sys.argv[1]), events)
    finally:
        print(*(f"{time:8.3f} {' '.join(map(str, words))}" for time, words in events), sep="\n")


if __name__ == "__main__":
    replay(simulate)
