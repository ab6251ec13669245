"""The work and the memory that a long queue costs."""

import cProfile
import gc
import pstats
from contextlib import suppress

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.routing.fleet import Fleet, open_fleet, spread
from trio_longpoll import BackPressureError, NoReplicaError, open_client, open_router


async def functions_called(work):
    with cProfile.Profile() as profile:
        await work()
    return pstats.Stats(profile).total_calls


async def split_in_two(fleet, old_capacity):
    fleet.add("a", version="old", max_ongoing_requests=old_capacity)
    fleet.add("b", version="new", max_ongoing_requests=1)
    fleet.host.notify_changed({"_services/s": {"split": {"old": 1, "new": 1}}})
    await wait_all_tasks_blocked()


@pytest.mark.parametrize("freed", ["a", "b"])
async def test_a_freed_slot_does_not_try_every_call_that_waits_for_a_version(autojump_clock, freed):
    async with open_fleet() as (router, fleet):
        await split_in_two(fleet, 100)
        keys = {await router.call(None, key=key): key for key in map(str, range(20))}
        held = router.submit(gate := trio.Event(), key=keys[freed])
        for _ in range(1000):
            router.submit(trio.Event(), key=keys["b"], deadline=trio.current_time() + 100)
        await wait_all_tasks_blocked()
        gate.set()
        assert await functions_called(held.result) < 900


async def test_fail_fast_does_not_count_the_whole_queue_for_each_new_call(autojump_clock):
    async with open_fleet("a", capacity=1, fail_fast=True) as (router, _):

        async def one_more():
            router.submit(trio.Event(), deadline=trio.current_time() + 100)

        for _ in range(1000):
            await one_more()
        assert await functions_called(one_more) < 300


async def test_fail_fast_turns_calls_away_on_arrival_under_a_split(autojump_clock):
    async with open_fleet(fail_fast=True) as (router, fleet):
        await split_in_two(fleet, 1)
        fleet["a"].seconds = fleet["b"].seconds = 1
        await spread(router, 5)
        for _ in range(200):
            router.submit(None)
        await trio.sleep(30)
        with pytest.raises(BackPressureError):
            router.submit(None, deadline=trio.current_time() + 10)


async def test_calls_that_waited_in_vain_for_a_first_membership_are_forgotten(autojump_clock):
    class Anywhere:
        def __call__(self, replica):
            return True

    with trio.socket.socket() as deaf:
        await deaf.bind(("127.0.0.1", 0))
        async with (
            open_client(f"http://127.0.0.1:{deaf.getsockname()[1]}") as client,
            open_router(
                client, "s", Fleet(), max_queued_requests=0, no_replica_timeout=0.1
            ) as router,
        ):
            for _ in range(50):
                with suppress(NoReplicaError):
                    await router.call(None, where=Anywhere())
            gc.collect()
            assert sum(type(each) is Anywhere for each in gc.get_objects()) < 5


async def test_a_slot_that_is_taken_again_runs_no_further_filters(autojump_clock):
    async with open_fleet("abcdefgh", capacity=1) as (router, _):
        asked = []

        def where(replica):
            asked.append(replica.id)
            return replica.id == "a"

        held = router.submit(gate := trio.Event(), where=where)
        for _ in range(1000):
            router.submit(trio.Event(), where=where)
        await wait_all_tasks_blocked()
        asked.clear()
        gate.set()
        await held.result()
        assert len(asked) < 20


async def test_a_task_keeps_nothing_large_from_its_last_call(autojump_clock):
    class Prompt(str):
        pass

    async with open_fleet("a", capacity=1, max_queued_requests=0) as (router, _):
        await router.call(None, prefix=Prompt("answered"))
        gc.collect()
        assert not any(type(each) is Prompt for each in gc.get_objects())
        router.submit(trio.Event())
        with pytest.raises(BackPressureError):
            await router.call(Prompt("turned away"))
        gc.collect()
        assert not any(type(each) is Prompt for each in gc.get_objects())


async def test_waiting_calls_do_not_run_their_filters_on_every_replica_over_and_over(
    autojump_clock,
):
    async with open_fleet([str(n) for n in range(300)], capacity=1) as (router, _):
        asked = 0

        def where(replica):
            nonlocal asked
            asked += 1
            return replica.id == "7"

        for _ in range(300):
            router.submit(trio.Event(), where=where)
        await wait_all_tasks_blocked()
        asked = 0
        await trio.sleep(5)
        assert 0 < asked < 0.25 * 10 * 300 * 300
