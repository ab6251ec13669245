import math
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.benchmarks.programs.simulating import simulate
from tests.routing.fleet import at_once, only, open_fleet, open_local, spread
from trio_longpoll import (
    ConsistentHash,
    Locality,
    ModelAffinity,
    PeakEWMA,
    PowerOfTwoChoices,
    RandomChoice,
    Replica,
    RoundRobin,
)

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


@pytest.mark.parametrize("by", ["model", "where"])
async def test_round_robin_takes_turns_within_each_subset(autojump_clock, by):
    async with open_fleet(policy=ModelAffinity(then=RoundRobin())) as (router, fleet):
        fleet.add("a", "b", models=["ab"])
        fleet.add("c", "d", models=["cd"])
        await wait_all_tasks_blocked()
        asked = [{by: ids if by == "model" else only(*ids)} for ids in ["ab", "cd"] * 200]
        answers = Counter([await router.call(None, **each) for each in asked])
        assert answers == dict.fromkeys("abcd", 100)


@pytest.mark.parametrize("policy", BALANCING)
async def test_the_weights_of_one_subset_do_not_disturb_another(autojump_clock, policy):
    async with open_fleet(policy=ModelAffinity(then=policy())) as (router, fleet):
        fleet.add(*"ABCDEF", models=["heavy"], weight=10_000)
        fleet.add(*"abc", models=["light"])
        fleet.add(*"xyz", models=["light"], weight=3)
        await wait_all_tasks_blocked()
        answers = Counter([await router.call(None, model=m) for m in ["heavy", "light"] * 800])
        assert 550 < sum(answers[id] for id in "xyz") < 650


async def test_one_costly_request_does_not_keep_traffic_off_its_replica(autojump_clock):
    async with open_local(dict.fromkeys("ab", trio.sleep)) as router:
        for seconds in [0.01] * 100 + [0.2]:
            await router.call(seconds)
        unlucky, again = router.last_replica(), 0
        for _ in range(100):
            await router.call(0.01)
            again += router.last_replica() == unlucky
        assert again > 35


@pytest.mark.parametrize("policy", [*BALANCING, PeakEWMA, ConsistentHash])
def test_a_policy_can_be_shown_candidates_of_ones_own(policy):
    def candidate(id, available):
        fields = {"in_flight": 0, "load": 0, "weight": 1, "latency": None, "peak_latency": None}
        return SimpleNamespace(replica=Replica(id, id), available=available, **fields)

    candidates = [candidate("a", False), candidate("b", True)]
    context = SimpleNamespace(request=None, key=None, model=None)
    assert policy().choose(candidates, context) is candidates[1]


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


async def test_calls_with_one_key_stay_together_until_their_replica_is_really_loaded(
    autojump_clock,
):
    async with open_fleet("abcd") as (router, _):
        for key in "0123456789":
            assert len(await at_once(router, 4, key=key)) == 1


async def test_keys_follow_the_weights_and_rank_alike_with_and_without_a_filter(autojump_clock):
    async with open_fleet("abc") as (router, fleet):
        fleet.add("z", weight=3)
        await wait_all_tasks_blocked()
        homes = [await router.call(None, key=str(n)) for n in range(2000)]
        assert 880 < homes.count("z") < 1120
        assert homes[:200] == [await router.call(None, key=str(n), where=bool) for n in range(200)]


async def test_a_hot_key_spills_over(autojump_clock):
    async with open_fleet("abcd") as (router, _):
        assert max((await at_once(router, 80, key="hot")).values()) == 29
    async with open_fleet("abcd", policy=ConsistentHash(load_factor=math.inf)) as (router, _):
        assert len(await at_once(router, 80, key="hot")) == 1


@pytest.mark.parametrize("options", [{}, {"key": "k"}, {"model": "m"}, {"prefix": "text " * 50}])
async def test_the_work_of_a_call_and_of_a_change_does_not_grow_with_the_set(
    autojump_clock, options
):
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
            fleet.add(*fleet, models=["m"])
            await wait_all_tasks_blocked()
            await router.call(None, **options)

            async def change():
                for step in fleet.remove, fleet.add:
                    step("3")
                    await wait_all_tasks_blocked()

            return await count_lines(lambda: spread(router, 100, **options)), await count_lines(
                change
            )

    for small, large in zip(await measure(10), await measure(1000), strict=True):
        assert large < 1.3 * small  # In a large set more replies are the first of their replica.


@pytest.mark.parametrize("policy", ["default", "PeakEWMA", "RoundRobin", "Locality"])
def test_the_simulation_runs_a_policy_repeatably(policy):
    case = {"policy": policy, "routers": 2, "replicas": 10, "slow": 1, "calls": 200}
    p50, p99 = simulate("balancing", 1, **case)
    assert 0 < p50 < p99
    assert simulate("balancing", 1, **case) == [p50, p99]


def test_the_default_has_no_longer_a_tail_than_the_other_policies():
    case = {"routers": 3, "replicas": 10, "slow": 1, "calls": 4000}
    names = "default", "PeakEWMA", "RoundRobin"
    default, peak, in_turn = (simulate("balancing", 1, policy=each, **case)[1] for each in names)
    assert default < 1.2 * peak
    assert default < in_turn / 2
