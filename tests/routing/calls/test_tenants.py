"""Tenants that wait for the same replicas."""

from collections import Counter

import pytest
import trio

from tests.routing.fleet import is_idle, open_fleet, open_local
from trio_longpoll import BackPressureError, Reply
from trio_longpoll._routing.calls.call import CallSpec


@pytest.mark.parametrize("slots", [1, 3, 10])
async def test_waiting_tenants_share_the_slot_time_and_not_the_calls(autojump_clock, slots):
    used = Counter()

    async def keep_calling(tenant, seconds):
        while True:
            await router.call(seconds, tenant=tenant)
            used[tenant] += seconds

    async with open_local({"a": trio.sleep}, capacity=slots) as router:
        with trio.move_on_after(100):
            async with trio.open_nursery() as nursery:
                for tenant, seconds in [("long", 2)] * 40 + [("short", 0.1)] * 12:
                    nursery.start_soon(keep_calling, tenant, seconds)
        assert is_idle(router)
    assert used["long"] == pytest.approx(used["short"], rel=0.15)
    assert used.total() > 0.95 * 100 * slots


async def test_a_tenant_alone_gets_every_slot_and_the_whole_queue(autojump_clock):
    async with open_fleet("a", capacity=5, max_queued_requests=10) as (router, _):
        for _ in range(15):
            router.submit(trio.Event(), tenant="shop")
        assert (router.statistics().in_flight, router.statistics().queued) == (5, 10)


async def test_a_full_queue_turns_away_the_tenant_that_has_most_in_it(autojump_clock):
    async with open_fleet("a", capacity=1, max_queued_requests=10) as (router, fleet):
        fleet["a"].seconds = 1
        flood = [router.submit(None, tenant="flood") for _ in range(11)]
        quiet = [router.submit(None, tenant="quiet") for _ in range(3)]
        with pytest.raises(BackPressureError):
            router.submit(None, tenant="flood")
        assert [await each.result() for each in quiet] == ["a"] * 3
        assert trio.current_time() <= 7
        for each in flood[-3:]:
            with pytest.raises(BackPressureError, match="a better claim"):
                await each.result()


async def test_a_tenant_has_one_share_however_late_its_refused_calls_leave(autojump_clock):
    async with open_fleet("a", capacity=1, max_queued_requests=1) as (router, _):
        door = router._driver.door
        running, waiting = (door.enter(CallSpec(None)) for _ in range(2))
        refused = [door.enter(CallSpec(None, tenant="shop")) for _ in range(2)]
        for call in refused[0], waiting, running:
            door.leave(call)
        first = door.enter(CallSpec(None, tenant="shop"))
        door.leave(refused[1])
        second = door.enter(CallSpec(None, tenant="shop"))
        assert first.lane is second.lane
        for call in second, first:
            door.leave(call)


async def test_a_priority_comes_before_a_tenants_share(autojump_clock):
    async with open_fleet("a", capacity=1) as (router, fleet):
        calls = [router.submit(n, tenant="flood", priority=1) for n in range(4)]
        calls.append(router.submit("quiet", tenant="quiet"))
        await calls[-1].result()
        assert fleet["a"].requests == [0, 1, 2, 3, "quiet"]


@pytest.mark.parametrize("tenants", [("limited", "other"), (None, None)])
@pytest.mark.parametrize("allowed_at_once", [0, 3])
async def test_one_users_own_limit_costs_the_others_no_capacity(
    autojump_clock, tenants, allowed_at_once
):
    held, waits = Counter(), []

    async def serve(user):
        if user == "limited" and held[user] >= allowed_at_once:
            return Reply(None, overloaded=True)
        held[user] += 1
        await trio.sleep(1)
        held[user] -= 1
        return None

    async def call(user, tenant):
        began = trio.current_time()
        await router.call(user, tenant=tenant, idempotent=True)
        if user == "other":
            waits.append(trio.current_time() - began)

    async with open_local({"a": serve}) as router, trio.open_nursery() as nursery:
        for number in range(2500):
            nursery.start_soon(call, "limited", tenants[0])
            if number > 500 and number % 2:
                nursery.start_soon(call, "other", tenants[1])
            await trio.sleep(0.02)
    # With no tenants, a limit on one user's calls at once is at first taken for a full replica.
    settled = 0.85 if allowed_at_once and tenants[0] is None else 0.25
    assert max(waits[int(settled * len(waits)) :]) == pytest.approx(1)


async def test_a_tenant_must_be_a_string(autojump_clock):
    async with open_fleet("a") as (router, _):
        with pytest.raises(TypeError, match="tenant must be a string"):
            await router.call(None, tenant=5)


async def test_a_tenant_waits_for_a_replica_that_has_shown_itself_full(autojump_clock):
    held = 0

    async def serve(request):
        nonlocal held
        if held == 5:
            return Reply("shed", overloaded=True)
        held += 1
        await trio.sleep(0.1)
        held -= 1
        return "done"

    async with open_local({"a": serve}) as router:
        calls = []
        for _ in range(1000):
            calls.append(router.submit(None, tenant="shop"))
            await trio.sleep(0.01)
        assert Counter([await each.result() for each in calls])["shed"] < 150  # Of 500 too many.
