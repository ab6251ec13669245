"""The queue under more load than the replicas can take."""

import math
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.benchmarks.programs.simulating import simulate
from tests.routing.fleet import Fleet, is_idle, only, open_fleet, open_local, spread
from trio_longpoll import BackPressureError, ReplicaBusyError, Reply, open_host, open_router


@asynccontextmanager
async def open_timed(**options):
    """One slot, whose calls are known to take a second."""
    async with open_fleet("a", capacity=1, **options) as (router, fleet):
        fleet["a"].seconds = 1
        await spread(router, 5)
        fleet["a"].requests.clear()
        yield router, fleet["a"]


def within(seconds):
    return {"deadline": trio.current_time() + seconds}


@pytest.mark.parametrize("fail_fast", [False, True])
@pytest.mark.parametrize("load", [1.2, 2, 5])
def test_useful_work_does_not_fall_as_load_rises(load, fail_fast):
    case = {"costs": "fixed", "deadlines": [1], "options": {"fail_fast": fail_fast}}
    assert simulate("shedding", 1, load=load, seconds=6, **case)["capacity"] > 0.9


@pytest.mark.parametrize("fail_fast", [False, True])
def test_nothing_is_lost_below_capacity(fail_fast):
    case = {"costs": "two-humped", "deadlines": [1], "options": {"fail_fast": fail_fast}}
    assert simulate("shedding", 1, load=0.7, seconds=10, **case)["calls"] == 1


async def call(router):
    await router.call(None)


async def submit(router):
    with suppress(trio.TooSlowError):
        await router.submit(None, deadline=trio.current_effective_deadline()).result()
        return
    await trio.sleep_forever()


async def stream(router):
    async with router.stream(None) as chunks:
        assert [chunk async for chunk in chunks] == [0, 1]


async def reserve(router):
    async with router.reserve():
        await trio.sleep(0.1)


@pytest.mark.parametrize("way", [call, submit, stream, reserve])
async def test_every_way_of_calling_holds_up_and_follows_a_change_of_speed(autojump_clock, way):
    seconds, answered = 0.02, []

    async def unary(request):
        await trio.sleep(seconds)

    async def chunked(request):
        for number in range(2):
            await trio.sleep(seconds / 2)
            yield number

    async def try_once():
        with trio.move_on_after(1):
            await way(router)
            answered.append(trio.current_time())

    async with (
        open_local({"a": chunked if way is stream else unary}, capacity=2) as router,
        trio.open_nursery() as nursery,
    ):
        for number in range(1200):
            seconds = 0.02 if number < 200 else 0.1
            nursery.start_soon(try_once)
            await trio.sleep(1 / 40)
    assert sum(20 < at <= 30 for at in answered) >= 0.95 * 200


async def test_calls_that_turn_slower_during_an_overload_are_given_more_time(autojump_clock):
    """Each is started with the time that calls used to need, so none ends to show the change."""
    async with open_fleet("a", capacity=2) as (router, fleet):
        calls = []
        for number in range(1200):
            fleet["a"].seconds = 0.1 if number < 200 else 0.3
            calls.append(router.submit(None, **within(1)))
            await trio.sleep(1 / 40)
        assert sum(call.replica is not None for call in calls[700:1100]) >= 0.9 * 2 * 10 / 0.3


async def test_a_slot_goes_to_the_oldest_call_that_can_still_finish(autojump_clock):
    async with open_timed() as (router, replica):
        router.submit("running")
        doomed = router.submit("doomed", **within(1.5))
        calls = [router.submit("no deadline"), router.submit("in time", **within(4))]
        assert [await each.result() for each in calls] == ["a", "a"]
        with pytest.raises(trio.TooSlowError):
            await doomed.result()
        assert replica.requests == ["running", "no deadline", "in time"]


async def test_a_call_that_is_passed_over_gets_a_slot_that_no_other_wants(autojump_clock):
    async with open_timed() as (router, replica):
        router.submit("running")
        late = router.submit("late", **within(1.5))
        await trio.sleep(0.5)
        replica.seconds = 0.1
        assert await late.result() == "a"


async def test_quick_calls_are_not_judged_by_slow_ones_that_have_longer(autojump_clock):
    async with open_local({"a": trio.sleep}, capacity=1) as router:
        for seconds in [5, 5, 5, 0.01] * 5:
            await router.call(seconds)
        router.submit(0.01)
        quick, slow = router.submit(0.01, **within(0.1)), router.submit(5)
        await quick.result()
        assert not slow.done


async def test_a_call_whose_deadline_was_lifted_gets_its_turn_back(autojump_clock, nursery):
    async def keep_busy():
        while True:
            await router.call(None)

    async with open_timed() as (router, _), trio.open_nursery() as busy:
        for _ in range(3):
            busy.start_soon(keep_busy)
        await wait_all_tasks_blocked()
        with trio.move_on_after(1.5) as scope:
            busy.start_soon(lambda: lift(scope))
            with trio.fail_after(10):
                assert await router.call(None) == "a"
        busy.cancel_scope.cancel()


async def lift(scope):
    await trio.sleep(0.1)
    scope.deadline = math.inf


async def test_a_streams_deadline_may_cover_only_its_start(autojump_clock):
    async def long(request):
        for _ in range(30):
            yield await trio.sleep(0.1)

    async def read():
        with trio.fail_after(1) as scope:
            async with router.stream(None) as chunks:
                await chunks.receive()
                scope.deadline = math.inf
                async for _ in chunks:
                    pass

    async with open_local({"a": long}, capacity=1, fail_fast=True) as router:
        await read()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read)
            await trio.sleep(2.5)
            await read()


async def test_fail_fast_turns_a_call_away_as_soon_as_it_is_hopeless(autojump_clock):
    async with open_timed(fail_fast=True) as (router, _):
        router.submit(trio.Event())
        began = trio.current_time()
        with pytest.raises(BackPressureError, match="fail_fast"), trio.fail_after(0.5):
            await router.call(None)
        assert trio.current_time() == began
        with pytest.raises(BackPressureError, match="fail_fast"), trio.fail_after(3):
            await router.call(None)
        assert trio.current_time() == pytest.approx(began + 2)
        patient = router.submit(None)
        await trio.sleep(1000)
        assert not patient.done
        assert router.statistics().rejections == router.statistics().failures == 2


async def test_fail_fast_turns_most_of_an_overload_away_at_the_door(autojump_clock):
    at_once = 0
    async with open_timed(fail_fast=True) as (router, _):
        for _ in range(400):
            try:
                router.submit(None, **within(10))
            except BackPressureError:
                at_once += 1
            await trio.sleep(0.25)
        assert at_once > 0.8 * router.statistics().rejections > 200


async def test_a_higher_priority_goes_first_and_the_oldest_within_one(autojump_clock):
    async with open_timed() as (router, replica):
        calls = [router.submit(n, priority=p) for n, p in enumerate([0, -1, 0, 2, 1, 2, 0])]
        await calls[1].result()
        assert replica.requests == [0, 3, 5, 4, 2, 6, 1]


async def test_streams_and_reservations_have_priorities_too(autojump_clock):
    order = []

    async def produce(request):
        order.append(request)
        yield await trio.sleep(1)

    async def read(priority):
        async with router.stream(priority, priority=priority) as chunks:
            await chunks.receive()

    async def hold(priority):
        async with router.reserve(priority=priority):
            order.append(priority)

    async with open_local({"a": produce}, capacity=1) as router, trio.open_nursery() as nursery:
        for priority, way in enumerate([read, hold, read, hold, read]):
            nursery.start_soon(way, priority)
            await wait_all_tasks_blocked()
    assert order == [0, 4, 3, 2, 1]


async def test_a_full_queue_turns_away_its_lowest_priority_first(autojump_clock):
    async with open_timed(max_queued_requests=2) as (router, replica):
        _, older, younger = (router.submit(n) for n in range(3))
        with pytest.raises(BackPressureError):
            router.submit("equal")
        router.submit("urgent", priority=1)
        with pytest.raises(BackPressureError, match="higher priority"):
            await younger.result()
        await older.result()
        assert replica.requests == [0, "urgent", 1]
        assert is_idle(router)


def test_urgent_calls_are_answered_in_time_under_overload():
    case = {"costs": "two-humped", "deadlines": [1], "load": 2, "seconds": 6}
    assert simulate("shedding", 1, priorities=True, **case)["urgent"] >= 0.99


async def test_a_late_call_for_one_replica_holds_up_no_other(autojump_clock):
    async with open_fleet("ab", capacity=1) as (router, fleet):
        fleet["a"].seconds = fleet["b"].seconds = 1
        await spread(router, 5)
        router.submit(trio.Event(), where=only("a"))
        router.submit(None)
        router.submit(None, where=only("a"), **within(1.9))
        late = router.submit("late", **within(1.8))
        with pytest.raises(trio.TooSlowError):
            await late.result()
        assert "late" in fleet["b"].requests


class Dawdling(Fleet):
    turns = seconds = 0

    @asynccontextmanager
    async def connect(self, replica):
        for _ in range(self.turns):
            await trio.lowlevel.checkpoint()
        await trio.sleep(self.seconds)
        async with super().connect(replica) as connection:
            yield connection


@pytest.mark.parametrize(("turns", "seconds"), [(1, 0), (3, 0), (50, 0), (0, 1)])
async def test_the_first_calls_need_no_queue_however_long_connecting_takes(
    autojump_clock, turns, seconds
):
    async with open_host() as host:
        fleet = Dawdling(host)
        fleet.turns, fleet.seconds = turns, seconds
        fleet.add("a", max_ongoing_requests=2)
        async with open_router(host, "s", fleet, max_queued_requests=0) as router:
            calls = [router.submit(None), router.submit(None)]
            with pytest.raises(BackPressureError):
                router.submit(None)
            assert [await each.result() for each in calls] == ["a", "a"]


async def test_calls_let_in_for_slots_that_never_come_are_turned_away(autojump_clock):
    async with open_host() as host:
        fleet = Dawdling(host)
        fleet.seconds = 1
        fleet.add("a", "b", max_ongoing_requests=1)
        fleet["b"].connect_error = OSError
        async with open_router(host, "s", fleet, max_queued_requests=0) as router:
            first, second = router.submit(trio.Event()), router.submit(None)
            with pytest.raises(BackPressureError):
                await second.result()
            assert not first.done


@pytest.mark.parametrize(("routers", "callers", "replicas"), [(20, 4, 2), (2, 16, 1)])
def test_routers_that_share_few_slots_take_turns_without_many_refusals(routers, callers, replicas):
    case = {"routers": routers, "callers": callers, "replicas": replicas}
    result = simulate("sharing", 1, slots=8, seconds=60, **case)
    assert result["refusals"] <= 1
    assert result["least share"] > 0.4
    assert result["used"] > 0.9


async def test_a_lone_router_loses_little_to_refusals_that_its_own_cancelling_causes(
    autojump_clock,
):
    async def serve(seconds):
        nonlocal free_at, refused
        if trio.current_time() < free_at:
            refused = True
            raise ReplicaBusyError(1)
        try:
            await trio.sleep(seconds)
        except trio.Cancelled:
            free_at = trio.current_time() + 0.002  # As over a network.
            raise
        contended, refused = refused, False
        return Reply(None, 0, contended=contended)

    class Direct:
        call, probe = staticmethod(serve), staticmethod(partial(trio.sleep, 0))

        def connect(self, replica):
            return nullcontext(self)

    free_at, refused = 0, False
    async with open_host() as host:
        host.notify_changed({"replicas/s/a": {"address": "a", "max_ongoing_requests": 1}})
        async with open_router(host, "s", Direct()) as router:
            for number in range(600):
                with trio.move_on_after(1 if number % 20 else 0.005):
                    await router.call(0.01)
            assert router.statistics().refusals >= 30
    assert trio.current_time() < 6.1
