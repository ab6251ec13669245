import math
import sys

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.benchmarks.policies import POLICIES, Setting, simulate
from trio_longpoll import (
    ConsistentHash,
    Locality,
    ModelAffinity,
    PeakEWMA,
    PowerOfTwoChoices,
    RandomChoice,
    RoundRobin,
)

from .fleet import at_once, only, open_fleet, spread

BALANCING = [PowerOfTwoChoices, RandomChoice, RoundRobin]


@pytest.mark.parametrize("policy", [*BALANCING, PeakEWMA, ConsistentHash, Locality, ModelAffinity])
async def test_no_call_waits_while_a_slot_is_free(autojump_clock, policy):
    async with open_fleet("abcdefghijklmnop", capacity=2, policy=policy()) as (router, _):
        for _ in range(32):
            router.submit(trio.Event(), key="hot", model="hot")
        assert router.statistics().in_flight == 32


@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize("policy", BALANCING)
async def test_traffic_follows_the_weights(autojump_clock, policy, size):
    async with open_fleet("abcdef"[:size], policy=policy()) as (router, fleet):
        fleet.add(*"uvwxyz"[:size], weight=3)
        await wait_all_tasks_blocked()
        counts = await spread(router, 1200)
        assert len(counts) == 2 * size
        assert 820 < sum(counts[id] for id in "uvwxyz") < 980


@pytest.mark.parametrize("policy", BALANCING)
async def test_traffic_evens_out_after_a_heavy_replica_has_left(autojump_clock, policy):
    async with open_fleet("abcdef", policy=policy()) as (router, fleet):
        fleet.add("z", weight=1000)
        await wait_all_tasks_blocked()
        assert (await spread(router, 100))["z"] > 80
        fleet.remove("z")
        await wait_all_tasks_blocked()
        counts = await spread(router, 600)
        assert min(counts[id] for id in "abcdef") > 60


async def test_round_robin_takes_turns(autojump_clock):
    async with open_fleet("abc", policy=RoundRobin()) as (router, _):
        answers = [await router.call(None) for _ in range(9)]
        assert sorted(answers[:3]) == list("abc")
        assert answers == answers[:3] * 3


@pytest.mark.parametrize("policy", [PowerOfTwoChoices, PeakEWMA])
async def test_a_slow_replica_is_avoided_and_tried_again_later(autojump_clock, policy):
    async with open_fleet("ab", policy=policy()) as (router, fleet):
        fleet["a"].seconds, fleet["b"].seconds = 0.1, 0.01
        assert (await spread(router, 300))["a"] < 10
        fleet["a"].seconds = 0.01
        assert (await spread(router, 4000))["a"] > 200


async def test_locality_fills_the_node_then_the_zone_then_the_rest(autojump_clock):
    async with open_fleet("c", capacity=2, policy=Locality(node="n", zone="z")) as (router, fleet):
        fleet.add("a", node="n", zone="z", max_ongoing_requests=2)
        fleet.add("b", node="m", zone="z", max_ongoing_requests=2)
        await wait_all_tasks_blocked()
        calls = [router.submit(None) for _ in range(6)]
        assert [await call.result() for call in calls] == list("aabbcc")
        assert await spread(router, 5, where=only("b", "c")) == {"b": 5}


async def test_a_model_goes_to_its_holders_and_spills_over_when_hot(autojump_clock):
    async with open_fleet("abc", capacity=4) as (router, fleet):
        for holder, models in ("a", ["m", "m"]), ("b", ["m", "n"]):
            fleet.add(*"abc", max_ongoing_requests=4)
            fleet.add(holder, models=models, max_ongoing_requests=4)
            await wait_all_tasks_blocked()
            assert await spread(router, 10, model="m") == {holder: 10}
            assert await at_once(router, 12, model="m") == dict.fromkeys("abc", 4)
        assert len(await spread(router, 40, model="unloaded")) == 3


async def test_a_key_stays_put_across_routers_and_changes_of_other_replicas(autojump_clock):
    async def homes(router):
        return [await router.call(None, key=f"user-{n}") for n in range(500)]

    async with open_fleet("abcde") as (router, fleet), open_fleet("edcba") as (other, _):
        before = await homes(router)
        assert before == await homes(other)
        assert all(65 < before.count(id) < 135 for id in "abcde")
        fleet.remove("c")
        await wait_all_tasks_blocked()
        after = await homes(router)
        assert {old for old, new in zip(before, after, strict=True) if old != new} == {"c"}


async def test_a_hot_key_spills_over(autojump_clock):
    async with open_fleet("abcd") as (router, _):
        assert max((await at_once(router, 80, key="hot")).values()) == 25
    async with open_fleet("abcd", policy=ConsistentHash(load_factor=math.inf)) as (router, _):
        assert len(await at_once(router, 80, key="hot")) == 1


async def test_the_work_of_a_call_and_of_a_change_does_not_grow_with_the_set(autojump_clock):
    async def count_lines(action):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += 1
            return trace if "trio_longpoll" in frame.f_code.co_filename else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            await action()
        finally:
            sys.settrace(before)
        return lines

    async def measure(size):
        async with open_fleet([str(n) for n in range(size)]) as (router, fleet):

            async def change():
                for step in fleet.remove, fleet.add:
                    step("3")
                    await wait_all_tasks_blocked()

            return await count_lines(lambda: spread(router, 100)), await count_lines(change)

    for small, large in zip(await measure(10), await measure(1000), strict=True):
        assert large < 1.2 * small


@pytest.mark.parametrize("policy", POLICIES)
def test_the_simulation_runs_each_policy_repeatably(policy):
    setting = Setting(routers=2, replicas=10, slow=1, calls=200)
    p50, p99 = simulate(setting, policy, 0.8)
    assert 0 < p50 < p99
    assert simulate(setting, policy, 0.8) == (p50, p99)


def test_the_default_has_at_most_half_the_tail_of_round_robin():
    setting = Setting(routers=3, replicas=10, slow=1, calls=3000)
    assert simulate(setting, "default", 0.8)[1] < simulate(setting, "RoundRobin", 0.8)[1] / 2
