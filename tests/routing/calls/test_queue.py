import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from tests.routing.fleet import at_once, is_idle, only, open_fleet
from trio_longpoll import (
    BackPressureError,
    NoReplicaError,
    ReplicaBusyError,
    ReplicaUnavailableError,
    open_router,
)


async def test_a_call_returns_the_response_and_is_a_checkpoint(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        with assert_checkpoints():
            assert await router.call("hello") == "a"
        assert fleet["a"].requests == ["hello"]
        assert router.service == "s"
        assert is_idle(router)


async def test_calls_that_start_in_one_tick_never_share_a_slot(autojump_clock):
    async with open_fleet("abcde", capacity=1) as (router, fleet):
        for script in fleet.values():
            script.seconds = 1
        async with trio.open_nursery() as nursery:
            for number in range(50):
                nursery.start_soon(router.call, number)
        assert [script.most for script in fleet.values()] == [1] * 5
        assert router.statistics().refusals == 0
        assert trio.current_time() == 10


async def test_a_freed_slot_goes_to_the_oldest_call(autojump_clock):
    async with open_fleet("a", capacity=1) as (router, fleet):
        calls = [router.submit(number) for number in range(20)]
        assert router.statistics().queued == 19
        await calls[0].result()
        await router.call("late")
        assert fleet["a"].requests == [*range(20), "late"]


async def test_a_call_that_waits_for_one_replica_holds_up_no_other(autojump_clock):
    async with open_fleet("ab", capacity=1) as (router, _):
        first, second = trio.Event(), trio.Event()
        router.submit(first, where=only("a"))
        router.submit(second)
        picky, easy = router.submit(None, where=only("a")), router.submit(None)
        second.set()
        assert await easy.result() == "b"
        assert await router.call(None) == "b"
        assert not picky.done
        first.set()
        assert await picky.result() == "a"


async def test_calls_past_the_queues_limit_are_rejected(autojump_clock):
    async with open_fleet("a", capacity=1, max_queued_requests=2) as (router, _):
        gate = trio.Event()
        calls = [router.submit(gate) for _ in range(3)]
        with pytest.raises(BackPressureError, match=r"'s'.*max_queued_requests"):
            await router.call(None)
        with pytest.raises(BackPressureError):
            router.submit(None)
        gate.set()
        assert [await call.result() for call in calls] == ["a"] * 3
        assert router.statistics().rejections == router.statistics().failures == 2


async def test_a_router_without_a_queue_serves_its_first_call(autojump_clock):
    async with (
        open_fleet("a") as (_, fleet),
        open_router(fleet.host, "s", fleet, max_queued_requests=0) as router,
    ):
        assert await router.call(None) == "a"


async def test_a_busy_replica_is_waited_for_past_the_timeout(autojump_clock):
    async with open_fleet("a", capacity=1) as (router, fleet):
        fleet["a"].seconds = 60
        assert await at_once(router, 2) == {"a": 2}


async def test_waiting_calls_spread_over_replicas_that_arrive_together(autojump_clock):
    async with open_fleet() as (router, fleet):
        gate = trio.Event()
        for _ in range(30):
            router.submit(gate)
        await trio.sleep(4)
        fleet.add(*"abc")
        await wait_all_tasks_blocked()
        assert [script.ongoing for script in fleet.values()] == [10] * 3


async def test_waiting_calls_end_when_the_service_is_removed(autojump_clock):
    async with open_fleet("a", capacity=1) as (router, fleet):
        gate = trio.Event()
        running, waiting = router.submit(gate), router.submit(None)
        await trio.sleep(100.2)
        fleet.remove("a")
        with pytest.raises(NoReplicaError, match="'s' for 5 s: none is listed"):
            await waiting.result()
        assert trio.current_time() == pytest.approx(105.2)
        gate.set()
        assert await running.result() == "a"


async def test_the_lack_of_a_replica_is_explained(autojump_clock):
    async with open_fleet("ab", no_replica_timeout=1) as (router, fleet):
        fleet["a"].fail_with(lambda: ReplicaUnavailableError("no route", False))
        with pytest.raises(NoReplicaError, match=r"1 unavailable, 1 ruled out.*'a': no route"):
            await router.call(None, where=only("a"))


async def test_a_refused_call_keeps_its_place(autojump_clock):
    async with open_fleet("a", capacity=1) as (router, fleet):
        fleet["a"].call_error = lambda: ReplicaBusyError(7)
        calls = [router.submit(number) for number in range(5)]
        await wait_all_tasks_blocked()
        assert router.statistics().replicas["a"].queue_length == 7
        await trio.sleep(30)
        fleet["a"].call_error = None
        await calls[-1].result()
        assert fleet["a"].requests == [0, 1, 2, 3, 4]


async def test_a_refused_call_goes_to_another_replica_at_once(autojump_clock):
    async with open_fleet("ab") as (router, fleet):
        fleet["a"].call_error = lambda: ReplicaBusyError(None)
        assert await at_once(router, 20) == {"b": 20}
        assert trio.current_time() == 0


async def test_retries_back_off_while_every_replica_refuses(autojump_clock):
    async with open_fleet("ab") as (router, fleet):
        for script in fleet.values():
            script.call_error = lambda: ReplicaBusyError(100)
        calls = [router.submit(None) for _ in range(50)]
        await trio.sleep(5)
        before = router.statistics().refusals
        await trio.sleep(60)
        assert 0 < router.statistics().refusals - before < 2 * 60 * 5
        assert router.statistics().retries == 0
        for script in fleet.values():
            script.call_error, script.seconds = None, 10
        await trio.sleep(2)
        assert router.statistics().in_flight == len(calls)


async def test_routers_share_a_replica_within_its_capacity(autojump_clock):
    async with (
        open_fleet("ab", capacity=3) as (one, fleet),
        open_router(fleet.host, "s", fleet) as other,
    ):
        fleet["a"].seconds = fleet["b"].seconds = 0.1
        for call in [router.submit(None) for router in (one, other) for _ in range(60)]:
            await call.result()
        assert fleet["a"].most == fleet["b"].most == 3
        assert len(fleet["a"].requests) + len(fleet["b"].requests) == 120
        assert trio.current_time() < 3


class Choosing:
    def __init__(self, choose):
        self.choose = choose


async def test_a_policy_that_raises_fails_the_block(autojump_clock):
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        async with open_fleet("a", policy=Choosing(lambda *_: 1 / 0)) as (router, _):
            router.submit(None)
            await trio.sleep_forever()


@pytest.mark.parametrize("choose", [lambda all, _: all[0].replica, lambda *_: "a"])
async def test_a_policy_that_returns_no_candidate_fails_the_block(autojump_clock, choose):
    with pytest.raises(TypeError, match="which is no candidate"):
        async with open_fleet("a", policy=Choosing(choose)) as (router, _):
            await router.call(None)


async def test_a_policy_that_never_chooses_neither_hangs_nor_spins(autojump_clock):
    asked = []
    async with open_fleet("a", policy=Choosing(lambda *_: asked.append(1))) as (router, _):
        with pytest.raises(NoReplicaError, match="chose none"):
            await router.call(None)
    assert len(asked) < 20


async def test_a_policy_sees_full_replicas_and_may_wait_for_one(autojump_clock):
    seen = []

    def choose(candidates, context):
        seen.append((len(candidates), context.request, context.key, context.model))
        assert candidates[0] in candidates
        return next(each for each in candidates[:] if each.replica.id == "a")

    async with open_fleet("ab", capacity=1, policy=Choosing(choose)) as (router, fleet):
        fleet["a"].seconds = 60
        assert await at_once(router, 2, key="k", model="m") == {"a": 2}
    assert set(seen) == {(2, None, "k", "m")}


async def test_a_filter_that_raises_fails_its_own_call_alone(autojump_clock):
    async with open_fleet("a", capacity=1) as (router, _):
        with pytest.raises(KeyError):
            await router.call(None, where=lambda replica: replica.metadata["gpu"])
        running = router.submit(None)
        with pytest.raises(KeyError):
            await router.call(None, where=lambda replica: replica.metadata["gpu"])
        assert await running.result() == "a"
        assert is_idle(router)


async def test_a_slot_on_a_replica_lost_before_the_call_starts_is_given_back(autojump_clock):
    async with open_fleet("ab", capacity=1) as (router, fleet):
        with pytest.raises(ReplicaUnavailableError):  # noqa: PT012
            async with router.reserve(where=only("b")):
                fleet["b"].probe_error = OSError
                raise ReplicaUnavailableError("lost")
        fleet.add("a", max_ongoing_requests=2)
        await wait_all_tasks_blocked()
        with pytest.raises(ReplicaUnavailableError):  # noqa: PT012
            async with router.reserve():
                call = router.submit(None)
                raise ReplicaUnavailableError("lost")
        await call.result()
        assert fleet["a"].log[-2:] == ["probe", "call"]


async def test_a_slot_that_waiting_calls_cannot_use_costs_each_one_look(autojump_clock):
    looked_at = []

    def only_a(replica):
        looked_at.append(replica.id)
        return replica.id == "a"

    async with open_fleet("abcdefgh", capacity=1) as (router, _):
        for _ in range(11):
            router.submit(trio.Event(), where=only_a)
        await wait_all_tasks_blocked()
        looked_at.clear()
        id = await router.call(None)
        assert looked_at == [id] * 10


async def test_a_filter_that_raises_while_its_call_waits_fails_only_that_call(autojump_clock):
    allowed = {"a": True, "b": False}
    async with open_fleet("ab", capacity=1) as (router, _):
        router.submit(trio.Event(), where=lambda replica: replica.id == "a")
        waiting = router.submit(None, where=lambda replica: allowed[replica.id])
        await wait_all_tasks_blocked()
        del allowed["b"]
        assert await router.call(None) == "b"
        with pytest.raises(KeyError):
            await waiting.result()
        assert trio.current_time() == 0
