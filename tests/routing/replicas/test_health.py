import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.routing.fleet import at_once, is_idle, only, open_fleet, spread, state
from trio_longpoll import (
    Ejection,
    NoReplicaError,
    ReplicaBusyError,
    ReplicaDiedError,
    ReplicaEjected,
    ReplicaUnavailableError,
    RetryBudget,
    RoundRobin,
)


def lost():
    return ReplicaUnavailableError("connection lost")


def unreachable():
    return ReplicaUnavailableError("connection refused", maybe_ran=False)


def draining():
    return ReplicaBusyError(0, draining=True)


def raising(error, after=0):
    async def request():
        await trio.sleep(after)
        raise error()

    return request


async def test_a_lost_connection_invalidates_the_length_and_a_probe_comes_first(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        assert router.statistics().replicas["a"].queue_length == 0
        with pytest.raises(ReplicaUnavailableError, match="from replica 'a' of 's'"):
            await router.call(raising(lost))
        assert router.statistics().replicas["a"].queue_length is None
        fleet["a"].log.clear()
        await router.call(None)
        assert fleet["a"].log == ["probe", "call"]
    assert fleet.happened() == [("Added", "a"), ("Unavailable", "a"), ("Recovered", "a")]


async def test_a_late_reply_does_not_restore_an_invalidated_length(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        gate = trio.Event()
        earlier = router.submit(gate)
        await wait_all_tasks_blocked()
        fleet["a"].fail_with(lost)
        with pytest.raises(ReplicaUnavailableError):
            await router.call(None)
        gate.set()
        await earlier.result()
        assert router.statistics().replicas["a"].queue_length is None
        assert state(router, "a") == "unavailable"


async def test_a_probe_that_began_before_the_loss_does_not_restore_the_replica(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        await trio.sleep(5)
        fleet["a"].probe_seconds = 1
        with pytest.raises(ReplicaUnavailableError):
            await router.call(raising(lost, after=0.5))
        await trio.sleep(1)
        assert state(router, "a") == "unavailable"
        await trio.sleep(1)
        assert state(router, "a") == "usable"


async def test_a_replica_that_was_unreachable_gets_traffic_again(autojump_clock):
    async with open_fleet("ab") as (router, fleet):
        fleet["a"].fail_with(unreachable)
        assert await at_once(router, 60) == {"b": 60}
        fleet["a"].log.clear()
        await trio.sleep(2)
        assert await spread(router, 20) == {"b": 20}
        assert set(fleet["a"].log) == {"probe"}
        assert len(fleet["a"].log) < 15
        fleet["a"].fail_with(None)
        await trio.sleep(1)
        assert (await spread(router, 40))["a"]


async def test_a_call_that_may_have_run_is_retried_only_if_idempotent(autojump_clock):
    async with open_fleet("ab", policy=RoundRobin()) as (router, fleet):
        fleet["a"].call_error = lost
        with pytest.raises(ReplicaUnavailableError):
            await spread(router, 2)
        assert router.statistics().retries == 0
        await trio.sleep(1)
        assert await spread(router, 2, idempotent=True) == {"b": 2}
        assert router.statistics().retries == 1


@pytest.mark.parametrize(("error", "attempts"), [(lost, 4), (unreachable, 5)])
async def test_a_call_that_always_loses_its_replica_ends(autojump_clock, error, attempts):
    async with open_fleet("a") as (router, fleet):
        with pytest.raises(ReplicaUnavailableError):
            await router.call(raising(error), idempotent=True)
        assert fleet["a"].log.count("call") == attempts


async def test_retries_keep_to_their_budget_and_it_comes_back(autojump_clock):
    budget = RetryBudget(ratio=0.1, reserve=2)
    async with open_fleet("a", retry_budget=budget) as (router, _):
        for expected in 7, 14:
            calls = [router.submit(raising(lost, after=1), idempotent=True) for _ in range(50)]
            for call in calls:
                with pytest.raises(ReplicaUnavailableError, match="budget of 's' is spent"):
                    await call.result()
            assert router.statistics().retries == expected
            await trio.sleep(11)


async def test_refusals_need_no_retry_budget(autojump_clock):
    budget = RetryBudget(per_call=0, ratio=0, reserve=0)
    async with open_fleet("abc", retry_budget=budget) as (router, fleet):
        fleet["a"].call_error = lambda: ReplicaBusyError(1)
        fleet["b"].fail_with(draining)
        assert await at_once(router, 30) == {"c": 30}


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_dead_replica_is_dropped_until_published_anew(autojump_clock, idempotent):
    async with open_fleet("a") as (router, fleet):
        fleet["a"].call_error = lambda: ReplicaDiedError("gone")
        with pytest.raises(NoReplicaError if idempotent else ReplicaDiedError):
            await router.call(None, idempotent=idempotent)
        fleet["a"].call_error = None
        fleet.add("b")
        await trio.sleep(60)
        assert set(router.statistics().replicas) == {"b"}
        assert fleet["a"].connections == 0
        fleet.add("a")
        assert await router.call(None, where=only("a")) == "a"


async def test_a_probe_can_find_a_replica_dead_busy_or_silent(autojump_clock):
    async with open_fleet() as (router, fleet):
        fleet.add(*"abc")
        fleet["a"].probe_error = lambda: ReplicaDiedError("gone")
        fleet["b"].probe_error = lambda: ReplicaBusyError(9)
        fleet["c"].probe_seconds = 100
        await trio.sleep(3)
        found = {id: (r.state, r.queue_length) for id, r in router.statistics().replicas.items()}
        assert found == {"b": ("usable", 9), "c": ("unavailable", None)}


async def test_a_replica_too_busy_with_our_calls_to_answer_a_probe_stays(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        await trio.sleep(5)
        fleet["a"].seconds = fleet["a"].probe_seconds = 30
        await router.call(None)
        assert fleet["a"].log.count("probe") == 2
        assert fleet.happened() == [("Added", "a")]


async def test_an_applications_error_leaves_the_replica_in_place(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        for _ in range(20):
            with pytest.raises(ConnectionError):
                await router.call(raising(ConnectionError), idempotent=True)
        assert fleet["a"].log.count("call") == router.statistics().failures == 20
        assert is_idle(router)
    assert fleet.happened() == [("Added", "a")]


@pytest.mark.parametrize("error", [lost, lambda: ReplicaDiedError("gone")])
async def test_the_loss_of_a_replica_behind_ours_is_not_the_loss_of_ours(autojump_clock, error):
    async with open_fleet("a") as (front, fleet), open_fleet("z") as (back, _):
        with pytest.raises(type(error())):
            await front.call(lambda: back.call(raising(error)))
        assert state(front, "a") == "usable"
    assert fleet.happened() == [("Added", "a")]


@pytest.mark.parametrize("ids", ["abcd", "abcdefghij"])
@pytest.mark.parametrize("how", ["failing", "call_error"])
async def test_a_replica_that_fails_at_once_does_not_attract_traffic(autojump_clock, how, ids):
    async with open_fleet(ids, ejection=None) as (router, fleet):
        for id in ids[1:]:
            fleet[id].seconds = 0.1
        setattr(fleet["a"], how, ValueError)
        for _ in range(1000):
            router.submit(None)
            await trio.sleep(0.003)
        assert fleet["a"].log.count("call") < 1000 / len(ids)
        setattr(fleet["a"], how, None)
        fleet["a"].seconds = 0.1
        for _ in range(1000):
            router.submit(None)
            await trio.sleep(0.003)
        assert fleet["a"].ongoing


async def test_failures_in_a_row_eject_a_replica_for_a_growing_time(autojump_clock):
    ejection = Ejection(failures=3, seconds=10, max_seconds=25)
    async with open_fleet("ab", ejection=ejection) as (router, fleet):
        fleet["a"].failing = True
        for pause in 10, 20, 25, 100, 10:
            assert (await spread(router, 60))["a"] == 3
            assert state(router, "a") == "ejected"
            await trio.sleep(pause + 0.1)
        assert router.statistics().ejections == 5
    assert [e.seconds for e in fleet.events if type(e) is ReplicaEjected] == [10, 20, 25, 25, 10]
    assert fleet.happened()[2:4] == [("Ejected", "a"), ("Recovered", "a")]


async def test_a_success_ends_a_run_of_failures(autojump_clock):
    async with open_fleet("ab") as (router, fleet):
        for number in range(50):
            fleet["a"].failing = number % 5 != 0
            await router.call(None, where=only("a"))
        assert router.statistics().ejections == 0


async def test_most_of_the_set_is_never_ejected(autojump_clock):
    async with open_fleet("abcde") as (router, fleet):
        for id in "abcd":
            fleet[id].failing = True
            await spread(router, 400)
        kept = [id for id in fleet if state(router, id) == "usable"]
        assert len(kept) == 3
        fleet.remove(*kept)
        await wait_all_tasks_blocked()
        states = sorted(each.state for each in router.statistics().replicas.values())
        assert states == ["ejected", "usable"]


async def test_a_replica_that_drains_under_load_fails_no_request(autojump_clock):
    async with open_fleet("ab", capacity=5) as (router, fleet):
        fleet["a"].seconds = fleet["b"].seconds = 0.1
        calls = [router.submit(number) for number in range(100)]
        await trio.sleep(0.25)
        fleet["a"].fail_with(draining)
        await trio.sleep(0.5)
        assert state(router, "a") == "draining"
        fleet.remove("a")
        for call in calls:
            await call.result()
        assert sorted(fleet["a"].requests + fleet["b"].requests) == list(range(100))


async def test_load_from_other_routers_is_avoided_and_refreshed_off_the_path(autojump_clock):
    async with open_fleet() as (router, fleet):
        fleet.add(*"ab")
        fleet["a"].extra_length = 50
        await wait_all_tasks_blocked()
        assert await spread(router, 20) == {"b": 20}
        fleet["a"].extra_length, fleet["a"].probe_seconds = 0, 1.5
        await trio.sleep(10)
        for _ in range(14):
            assert await router.call(None) == "b"
            await trio.sleep(0.1)
        assert trio.current_time() == pytest.approx(11.4)
        assert fleet["a"].log == ["probe", "probe"]
        await trio.sleep(0.2)
        assert (await spread(router, 30))["a"]


async def test_an_idle_router_sends_no_probes_and_a_large_set_few(autojump_clock):
    async with open_fleet([str(n) for n in range(500)]) as (router, _):
        at_start = router.statistics().probes
        assert at_start <= 51
        await trio.sleep(600)
        assert router.statistics().probes == at_start
        await spread(router, 1000)
        assert router.statistics().probes <= 2 * 51


async def test_a_new_replica_starts_slowly(autojump_clock):
    async with open_fleet("a", slow_start=30) as (router, fleet):
        fleet.add("b")
        await wait_all_tasks_blocked()
        assert 30 < (await spread(router, 1000))["b"] < 150
        await trio.sleep(30.1)
        assert 420 < (await spread(router, 1000))["b"] < 580


@pytest.mark.parametrize("error", [ReplicaUnavailableError, ReplicaDiedError])
async def test_a_replica_is_not_lost_with_one_that_it_calls_through_the_same_router(error):
    async with open_fleet("abc") as (router, fleet):
        fleet["b"].call_error = fleet["c"].call_error = lambda: error("gone")
        with pytest.raises(error):
            await router.call(lambda: router.call(None, where=only("b")), where=only("a"))
        assert router.statistics().replicas["a"].state == "usable"
        with pytest.raises(error):
            async with router.reserve(where=only("a")):
                await router.call(None, where=only("c"))
        assert router.statistics().replicas["a"].state == "usable"


async def test_a_transport_may_raise_one_error_object_for_many_replicas():
    error = ReplicaDiedError("gone")
    async with open_fleet("ab") as (router, fleet):
        for id in "ab":
            fleet[id].call_error = lambda: error
            with pytest.raises(ReplicaDiedError):
                await router.call(None, where=only(id))
        assert not router.statistics().replicas
