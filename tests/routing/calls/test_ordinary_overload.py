"""Overload with nothing set: callers state no deadline, and servers no capacity."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.benchmarks.programs.ordinary import ordinary
from tests.benchmarks.programs.simulating import simulate
from tests.routing.fleet import at_once, only, open_fleet, open_local
from trio_longpoll import open_host, open_router
from trio_longpoll.transports.local import LocalTransport

DROPS = {"finishes_abandoned": False}


def run(windows, *traffic, **case):
    results = simulate(ordinary, 1, traffic=traffic, windows=windows, **case)
    return results[0] if len(traffic) == 1 else results


@pytest.mark.parametrize("stated", [5, None])
@pytest.mark.parametrize("load", [1.2, 2, 5])
def test_callers_that_simply_give_up_get_most_of_the_capacity(load, stated):
    since = 9 if load < 2 else 5
    [late] = run([(since, since + 4)], {"loads": [(since + 4, load)]}, stated=stated)
    assert late["capacity"] > 0.9


@pytest.mark.parametrize(
    ("caller", "case"),
    [
        ({"patience": [0.5, 1, 4]}, {}),
        ({}, {"costs": "exponential"}),
        ({}, {"server": {"when_full": "share", **DROPS}}),
        ({}, {"routers": 4}),
        ({"tenants": 100}, {}),
        ({"tenants": 100_000}, {}),
    ],
    ids=[
        "mixed patience",
        "mixed costs",
        "a shared CPU",
        "several routers",
        "many tenants",
        "a tenant for each user",
    ],
)
def test_so_they_do_in_less_tidy_cases(caller, case):
    [late] = run([(7, 13)], {"loads": [(13, 2)], **caller}, **case)
    assert late["capacity"] > 0.85 and not late["ejections"]


def test_streams_that_fill_their_servers_are_started_in_time():
    engine = {"server": {"workers": 16, **DROPS}, "seconds": 0.3, "stream_seconds": 60}
    [late] = run(
        [(200, 900)], {"loads": [(900, 3)], "patience": [10]}, costs="exponential", **engine
    )
    assert late["capacity"] > 0.9 and not late["ejections"]


@pytest.mark.parametrize("routers", [1, 4])
def test_a_spike_is_over_within_five_seconds_although_callers_retry(routers):
    spike = {"loads": [(3, 0.7), (6, 2), (14, 0.7)], "tries": 3}
    [after] = run([(11, 14)], spike, routers=routers)
    assert after["calls"] == 1 and after["p99"] < 1000


@pytest.mark.parametrize("status", ["429", "503"])
def test_servers_that_shed_are_all_used_and_none_is_ejected(status):
    case = {"replicas": 4, "server": {"when_full": status}}
    busy, calm = run([(1, 5), (6, 10)], {"loads": [(5, 2), (10, 0.7)]}, **case)
    assert busy["capacity"] > 0.9 and calm["calls"] > 0.9 and not calm["ejections"]


@pytest.mark.parametrize(
    "case",
    [
        {"server": {"workers": 60}, "seconds": 5, "costs": "lognormal"},
        {"server": {"workers": 60}, "seconds": 5},
        {"server": {"workers": 40, **DROPS}, "stream_seconds": 60, "costs": "exponential"},
    ],
    ids=["long calls", "equal calls", "streams"],
)
def test_users_who_press_stop_cost_the_others_nothing(case):
    until = 10 * (case.get("seconds") or case["stream_seconds"])
    users = {"loads": [(until, 0.8)], "stop": 0.2, "patience": [until]}
    [ours], [plain] = (run([(0, until)], users, plain=plain, **case) for plain in (False, True))
    assert ours["calls"] >= 0.99 * plain["calls"] and ours["p99"] < 1.1 * plain["p99"]


@pytest.mark.parametrize(("stated", "patience"), [(5, 1), (5, 600), (None, 1), (None, 600)])
def test_a_quiet_tenant_is_answered_promptly_beside_a_flood(stated, patience):
    flood = {"loads": [(12, 3)], "patience": [patience], "options": {"tenant": "flood"}}
    quiet = {"loads": [(12, 0.1)], "patience": [5], "options": {"tenant": "quiet"}}
    (_, flooding), (always, late) = run([(0, 12), (5, 12)], flood, quiet, stated=stated)
    assert always["calls"] == 1 and late["p99"] < 305
    assert flooding["capacity"] + late["capacity"] > 0.9


@pytest.mark.parametrize("routers", [1, 2])
def test_a_flood_of_costly_requests_is_held_back_and_still_fills_the_replicas(routers):
    flood = {"loads": [(3, 1e-9), (20, 1.9)], "patience": [3], "cost": 10}
    quiet = {"loads": [(20, 0.08)], "patience": [10], "tenants": 7}
    case = {"replicas": 3, "server": {"workers": 4}, "seconds": 0.05, "routers": routers}
    (_, flooding), (always, late) = run([(3, 20), (8, 20)], flood, quiet, **case)
    assert always["calls"] == 1 and always["p99"] < 3000 and late["p50"] < 1000
    assert flooding["capacity"] + late["capacity"] > 0.85


@pytest.mark.parametrize(("replicas", "load"), [(2, 1.3), (2, 3), (20, 2)])
def test_a_quiet_tenant_is_not_the_one_to_find_out_that_a_server_still_sheds(replicas, load):
    until = 4 + 16 // replicas
    flood = {"loads": [(until, load)], "options": {"tenant": "flood"}}
    quiet = {"loads": [(until, 0.1)], "options": {"tenant": "quiet"}}
    case = {"replicas": replicas, "server": {"when_full": "429"}}
    [flooding], [late] = run([(3, until)], flood, quiet, **case)
    assert late["calls"] == 1 and late["p99"] < 305
    assert flooding["capacity"] + late["capacity"] > 0.9


async def test_calls_keep_their_order_unless_callers_have_lately_been_leaving(autojump_clock):
    async def order_after_leavers(count, pause):
        running = router.submit(gate := trio.Event())
        leavers = [router.submit(None) for _ in range(count)]
        await trio.sleep(1)
        for each in leavers:
            each.cancel()
        await trio.sleep(pause)
        calls = [router.submit(number) for number in range(3)]
        gate.set()
        for each in running, *calls:
            await each.result()
        await trio.sleep(60)
        return fleet["a"].requests[-3:]

    async with open_fleet("a", capacity=1) as (router, fleet):
        assert await order_after_leavers(1, 1) == [0, 1, 2]
        assert await order_after_leavers(5, 1) == [2, 1, 0]
        assert await order_after_leavers(5, 60) == [0, 1, 2]


async def call_while_it_hangs(router, replica):
    replica.seconds = 1000
    for _ in range(100):
        router.submit(None, deadline=trio.current_time() + 1)
        await trio.sleep(0.1)


async def test_a_replica_that_hung_has_all_its_slots_again_later(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        await call_while_it_hangs(router, fleet["a"])
        await wait_all_tasks_blocked()
        assert router.statistics().in_flight < 3
        await trio.sleep(30)
        fleet["a"].seconds, began = 1, trio.current_time()
        await at_once(router, 100)
        assert trio.current_time() == pytest.approx(began + 1)


async def test_a_limit_lapses_although_a_stream_that_never_ends_holds_its_slot(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        await call_while_it_hangs(router, fleet["a"])
        await trio.sleep(2)
        fleet["a"].seconds = 0
        async with router.stream(None) as chunks:
            await anext(chunks)
            with trio.fail_after(30):
                await router.call(None)


async def test_a_replica_whose_queue_outlasts_attempt_timeout_is_not_ejected(autojump_clock):
    async def serve(request):
        async with worker:
            await trio.sleep(1)

    worker = trio.Lock()
    async with open_local({"a": serve, "b": trio.sleep}, attempt_timeout=3.5) as router:
        for id in "ab" * 12:
            router.submit(1, where=only(id))
        await trio.sleep(10)
        assert router.statistics().failures == 9 and not router.statistics().ejections


async def test_callers_that_all_leave_at_once_leave_no_limit_behind(autojump_clock):
    async def serve(request):
        async with worker:
            await trio.sleep(0.01)

    async def call_for_ever():
        while True:
            await router.call(None)

    worker = trio.Lock()
    async with open_local({"a": serve}) as router:
        for _ in "before", "after":
            async with trio.open_nursery() as nursery:
                for _ in range(50):
                    nursery.start_soon(call_for_ever)
                await trio.sleep(3.005)
                assert router.statistics().queued == 0
                nursery.cancel_scope.cancel()


async def test_a_replica_that_joins_under_overload_is_not_handed_the_whole_queue(autojump_clock):
    def one_worker():
        async def serve(request):
            async with worker:
                await trio.sleep(0.1)

        worker = trio.Lock()
        return serve

    async def give_up_after_a_second():
        call = router.submit(None)
        await trio.sleep(1)
        call.cancel()

    async with open_host() as host, trio.open_nursery() as nursery:
        transport = LocalTransport({"a": one_worker(), "b": one_worker()})
        await host.publish({"replicas/s/a": {"address": "a"}})
        async with open_router(host, "s", transport) as router:
            for _ in range(300):
                nursery.start_soon(give_up_after_a_second)
                await trio.sleep(0.02)
            assert router.statistics().queued > 30
            await host.publish({"replicas/s/b": {"address": "b"}})
            await wait_all_tasks_blocked()
            assert 0 < router.statistics().replicas["b"].in_flight < 10
