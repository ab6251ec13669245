"""Calls made within calls, and reservations that are held side by side."""

import gc
from contextlib import AsyncExitStack

import pytest
import trio

from tests.routing.fleet import is_idle, open_fleet, open_local, state
from trio_longpoll import ReplicaUnavailableError


async def test_a_time_limit_may_cover_only_the_wait_for_a_reservation(autojump_clock):
    async with open_fleet("a") as (router, _):
        async with AsyncExitStack() as stack:
            with trio.fail_after(1):
                await stack.enter_async_context(router.reserve())
            await trio.sleep(2)
            assert router.statistics().in_flight == 1
        assert is_idle(router)


async def test_reservations_may_end_in_any_order_and_on_any_task(autojump_clock):
    async with open_fleet("a") as (router, _):
        first, second = AsyncExitStack(), AsyncExitStack()
        await first.enter_async_context(router.reserve())
        await second.enter_async_context(router.reserve())
        await first.aclose()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(second.aclose)
        assert is_idle(router)


async def test_reserve_as_a_decorator_holds_a_slot_for_each_run(autojump_clock):
    async with open_fleet("a", capacity=2) as (router, _):

        @router.reserve()
        async def work():
            await trio.sleep(1)

        began = trio.current_time()
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(work)
        assert trio.current_time() - began == pytest.approx(2)
        assert is_idle(router)


async def test_the_last_replica_is_not_that_of_a_call_which_the_handler_made(autojump_clock):
    async with open_fleet("b") as (back, _), open_local({"a": back.call}) as front:
        assert await front.call(None) == "b"
        assert front.last_replica().id == "a"
        assert back.last_replica() is None


async def test_a_handler_is_not_blamed_for_a_call_that_another_task_submitted(autojump_clock):
    async with open_fleet("b") as (back, fleet):
        fleet["b"].call_error = lambda: ReplicaUnavailableError("cut")
        shared = back.submit(None)

        async def handler(_):
            return await shared.result()

        async with open_local({"a": handler}) as front:
            with pytest.raises(ReplicaUnavailableError):
                await front.call(None)
            assert state(front, "a") == "usable"


async def test_an_error_comes_out_of_a_call_within_thousands_of_reservations(autojump_clock):
    async with open_fleet("a", capacity=2000) as (router, fleet), AsyncExitStack() as stack:
        for _ in range(1500):
            await stack.enter_async_context(router.reserve())
        fleet["a"].call_error = lambda: ReplicaUnavailableError("cut")
        with pytest.raises(ReplicaUnavailableError):
            await router.call(None)


async def test_reservations_that_overlap_for_ever_are_not_all_remembered(autojump_clock):
    class Anywhere:
        def __call__(self, replica):
            return True

    async with open_fleet("a") as (router, _):
        held = []
        for _ in range(300):
            held.append(AsyncExitStack())
            await held[-1].enter_async_context(router.reserve(where=Anywhere()))
            if len(held) > 3:
                await held.pop(0).aclose()
        gc.collect()
        remembered = sum(type(each) is Anywhere for each in gc.get_objects())
        for each in reversed(held):
            await each.aclose()
        assert remembered < 50
