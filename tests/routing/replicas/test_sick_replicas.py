"""Replicas that are neither well nor dead: they hang, stall or break off."""

from collections import Counter
from random import random

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.routing.fleet import is_idle, only, open_fleet, open_local, spread, state
from trio_longpoll import (
    PeakEWMA,
    ReplicaDiedError,
    ReplicaEjected,
    ReplicaUnavailableError,
    RoundRobin,
    open_router,
)

FOR_EVER = 1e9


async def give_up_after(seconds, router, count, **options):
    """Who answered each of some calls; None for those given up."""
    answers = Counter()
    for _ in range(count):
        answer = None
        with trio.move_on_after(seconds):
            answer = await router.call(None, **options)
        answers[answer] += 1
    return answers


def set_seconds(fleet, **seconds):
    for id, script in fleet.items():
        script.seconds = seconds.get(id, seconds["others"])


@pytest.mark.parametrize("policy", [None, PeakEWMA(), RoundRobin()])
async def test_a_hung_replica_is_left_ejected_named_and_used_again(autojump_clock, caplog, policy):
    async with open_fleet("abc", policy=policy) as (router, fleet):
        set_seconds(fleet, a=FOR_EVER, others=0.02)
        await router.call(None, where=only("b"))  # Until some reply, no wait counts as long.
        assert (await give_up_after(1, router, 500))[None] == 5
        assert state(router, "a") == "ejected"
        assert "replica 'a' of 's' is ejected for 10 s: 5 calls failed in a row" in caplog.text
        assert "gave up" in next(e.reason for e in fleet.events if type(e) is ReplicaEjected)

        assert (await give_up_after(1, router, 600))[None] == 1
        assert router.statistics().ejections == 2
        fleet["a"].seconds = 0.02
        await trio.sleep(20)
        assert (await give_up_after(1, router, 300))["a"] > 30


async def test_two_hung_replicas_of_five_are_both_ejected_under_load(autojump_clock):
    async with open_fleet("abcde") as (router, fleet):
        set_seconds(fleet, a=FOR_EVER, b=FOR_EVER, others=0.1)
        for _ in range(800):
            router.submit(None, deadline=trio.current_time() + 1)
            await trio.sleep(0.01)
        assert [id for id in fleet if state(router, id) == "ejected"] == ["a", "b"]
        assert fleet["a"].cancelled + fleet["b"].cancelled < 25


async def test_without_ejection_a_hung_replica_is_tried_less_and_less(autojump_clock):
    async with open_fleet("abc", ejection=None) as (router, fleet):
        set_seconds(fleet, a=FOR_EVER, others=0.2)
        assert (await give_up_after(1, router, 1000))[None] < 15


async def test_callers_that_give_up_early_eject_no_one(autojump_clock):
    async with open_fleet("abc") as (router, fleet):
        set_seconds(fleet, others=0.1)
        for _ in range(30):
            await spread(router, 2, where=only("b", "c"))
            await give_up_after(0.09, router, 1, where=only("a"))
        assert router.statistics().ejections == 0


@pytest.mark.parametrize("pause", [0.01, 1.1])
@pytest.mark.parametrize("share", [0.3, 0.7, 1])
async def test_a_service_that_is_slow_all_over_loses_no_replica(autojump_clock, share, pause):
    async with open_local(dict.fromkeys("abcd", trio.sleep), capacity=1000) as router:
        for number in range(1500):
            is_slow = number > 300 and random() < share
            router.submit(5 if is_slow else 0.01, deadline=trio.current_time() + 1)
            await trio.sleep(pause)
        assert router.statistics().ejections == 0


@pytest.mark.parametrize("pause", [0.03, 0.2])
@pytest.mark.parametrize("seconds", [5, 30])
async def test_a_hang_of_the_whole_service_leaves_no_lasting_harm(autojump_clock, pause, seconds):
    async def offer(seconds):
        for _ in range(round(seconds / pause)):
            router.submit(None, deadline=trio.current_time() + 1)
            await trio.sleep(pause)

    async with open_fleet("abcd") as (router, fleet):
        for answer_in, phase in (0.01, 5), (FOR_EVER, seconds), (0.01, 4):
            set_seconds(fleet, others=answer_in)
            await offer(phase)
        assert router.statistics().ejections == 0
        assert len(await spread(router, 40)) == 4


async def test_a_peer_that_was_not_called_during_a_hang_is_no_witness(autojump_clock):
    async with open_fleet("ab") as (router, fleet):
        set_seconds(fleet, others=0.01)
        await spread(router, 10)
        set_seconds(fleet, others=FOR_EVER)
        await give_up_after(1, router, 6, where=only("a"))
        router.submit(None, deadline=trio.current_time() + 1, where=only("a"))
        await trio.sleep(0.5)
        set_seconds(fleet, others=0.01)
        await spread(router, 5, where=only("b"))
        await trio.sleep(1)
        assert router.statistics().ejections == 0

        fleet["a"].seconds = FOR_EVER
        await give_up_after(1, router, 1, where=only("a"))
        assert state(router, "a") == "ejected"


async def test_a_policy_sees_how_long_an_abandoned_attempt_took(autojump_clock):
    seen = []

    class Watching:
        def choose(self, candidates, context):
            seen.append((candidates[0].latency, candidates[0].peak_latency))
            return candidates[0]

    async with open_fleet("a", policy=Watching()) as (router, fleet):
        for fleet["a"].seconds in 0.1, FOR_EVER, 0.1:
            await give_up_after(2, router, 1)
    assert seen == [(None, None), (0.1, 0.1), (2, 2)]


async def test_abandoned_reservations_eject_a_replica(autojump_clock):
    async with open_fleet("abc") as (router, _):
        for _ in range(500):
            with trio.move_on_after(1):
                async with router.reserve() as replica:
                    await trio.sleep(FOR_EVER if replica.id == "a" else 0.02)
        assert state(router, "a") == "ejected"


# Streams


async def chunks_of_a_healthy_replica(request):
    for number in range(2):
        await trio.sleep(0.02)
        yield number


async def read_all(router, **options):
    async with router.stream(None, **options) as chunks:
        return [chunk async for chunk in chunks]


async def test_a_replica_that_breaks_off_every_stream_is_ejected_after_five(autojump_clock):
    async def break_off(request):
        yield 0
        raise ReplicaUnavailableError("lost")

    well, failed = chunks_of_a_healthy_replica, 0
    async with open_local({"a": break_off, "b": well, "c": well}) as router:
        for _ in range(200):
            try:
                await read_all(router)
            except ReplicaUnavailableError:
                failed += 1
        assert (failed, state(router, "a")) == (5, "ejected")


async def test_a_head_with_no_chunk_after_it_is_no_answer(autojump_clock):
    async def only_a_head(request):
        await trio.sleep_forever()
        yield

    well, lost = chunks_of_a_healthy_replica, 0
    async with open_local({"a": only_a_head, "b": well, "c": well}) as router:
        for _ in range(250):
            with trio.move_on_after(1) as scope:
                await read_all(router)
            lost += scope.cancelled_caught
        assert lost in (5, 6)  # One from before the first answer shows nothing.
        assert state(router, "a") == "ejected"


async def test_a_caller_that_is_slow_to_read_blames_no_replica(autojump_clock):
    async with open_local(dict.fromkeys("abc", chunks_of_a_healthy_replica)) as router:
        for _ in range(20):
            await read_all(router, where=only("b", "c"))
            with trio.move_on_after(5):
                async with router.stream(None, where=only("a")):
                    await trio.sleep_forever()
        assert router.statistics().ejections == 0


# attempt_timeout


async def test_passing_the_attempt_timeout_is_the_replicas_failure(autojump_clock):
    async with open_fleet("ab", attempt_timeout=2) as (router, fleet):
        fleet["a"].seconds = FOR_EVER
        for _ in range(5):
            with pytest.raises(trio.TooSlowError, match=r"'a' of 's'.* 2 s \(attempt_timeout\)"):
                await router.call(None, where=only("a"))
            await router.call(None, where=only("b"))
        assert (trio.current_time(), fleet["a"].cancelled) == (10, 5)
        assert state(router, "a") == "ejected"
        assert (router.statistics().failures, router.statistics().retries) == (5, 0)


async def test_an_idempotent_call_that_times_out_goes_on_elsewhere(autojump_clock):
    async with open_fleet("abc", attempt_timeout=2, ejection=None) as (router, fleet):
        home = await router.call(None, key="k")
        fleet[home].seconds = FOR_EVER
        assert home not in await spread(router, 10, key="k", idempotent=True)
        assert fleet[home].cancelled == router.statistics().retries <= 10


async def test_a_router_that_was_paused_blames_no_replica_for_its_timeouts(autojump_clock):
    async with open_fleet("ab", attempt_timeout=2) as (router, _):
        calls = [router.submit(trio.Event()) for _ in range(20)]
        await wait_all_tasks_blocked()
        autojump_clock.jump(13)
        for call in calls:
            with pytest.raises(trio.TooSlowError):
                await call.result()
        assert router.statistics().ejections == 0


async def test_a_router_that_was_paused_takes_no_replica_for_slow(autojump_clock):
    async with open_fleet("abc") as (router, fleet):
        set_seconds(fleet, others=0.05)
        await spread(router, 100)
        call = router.submit(None)
        await wait_all_tasks_blocked()
        autojump_clock.jump(18)
        assert (await spread(router, 60))[await call.result()] >= 10


async def test_late_answers_after_a_hang_of_all_make_no_replica_seem_slow(autojump_clock):
    async def call():
        began = trio.current_time()
        answered_by = await router.call(over if 10 < began < 18 else None)
        shares[answered_by] += began > 20

    over, shares = trio.Event(), Counter()
    async with open_fleet("abc", capacity=100) as (router, fleet), trio.open_nursery() as nursery:
        set_seconds(fleet, others=0.05)
        for turn in range(280):
            nursery.start_soon(call)
            await trio.sleep(0.1)
            if turn == 180:
                over.set()
    assert min(shares[id] for id in "abc") >= 5, shares


async def test_a_router_that_was_paused_blames_no_replica_for_its_probes(autojump_clock):
    async with open_fleet() as (_, fleet):
        fleet.add("a")
        fleet["a"].probe_seconds = 1
        await wait_all_tasks_blocked()
        autojump_clock.jump(13)
        await trio.sleep(2)
        assert fleet.happened() == [("Added", "a")]
        assert fleet["a"].log == ["probe", "probe"]


async def test_an_attempt_that_is_slow_to_cancel_is_not_taken_for_a_pause(autojump_clock):
    async def hang(request):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(3)

    handlers = {"a": hang, "b": trio.sleep, "c": trio.sleep}
    async with open_local(handlers, attempt_timeout=1) as router:
        for _ in range(5):
            with pytest.raises(trio.TooSlowError):
                await router.call(0, where=only("a"))
            await router.call(0, where=only("b"))
        assert state(router, "a") == "ejected"


async def test_a_longer_limit_does_not_hide_that_a_router_was_paused(autojump_clock):
    async with open_fleet("ab", attempt_timeout=2) as (router, fleet):
        calls = [router.submit(trio.Event()) for _ in range(20)]
        await wait_all_tasks_blocked()
        fleet.host.notify_changed({"_services/s": {"attempt_timeout": 60}})
        await wait_all_tasks_blocked()
        autojump_clock.jump(13)
        await wait_all_tasks_blocked()
        assert all(call.done for call in calls)
        assert router.statistics().ejections == 0


async def test_the_wait_for_a_slot_is_no_part_of_an_attempt(autojump_clock):
    async with open_fleet("a", capacity=1, attempt_timeout=2) as (router, fleet):
        fleet["a"].seconds = 1.5
        for call in [router.submit(None) for _ in range(5)]:
            assert await call.result() == "a"


async def test_a_handlers_own_timeout_is_not_the_attempts(autojump_clock):
    async def impatient():
        with trio.fail_after(1):
            await trio.sleep_forever()

    async with open_fleet("ab", attempt_timeout=2) as (router, _):
        with pytest.raises(trio.TooSlowError):
            await router.call(impatient, idempotent=True)
        assert router.statistics().retries == 0


async def test_the_attempt_timeout_bounds_a_streams_head_and_not_its_chunks(autojump_clock):
    async with open_fleet("ab", capacity=1, attempt_timeout=2) as (router, fleet):
        fleet["a"].head_seconds, fleet["b"].seconds = FOR_EVER, 60
        with pytest.raises(trio.TooSlowError, match="attempt_timeout"):
            await read_all(router, where=only("a"))
        for _ in range(3):
            assert await read_all(router, idempotent=True) == ["b"]
        assert is_idle(router)
        assert router.statistics().refusals == fleet["a"].streams == fleet["b"].streams == 0


async def test_the_attempt_timeout_bounds_a_reservation(autojump_clock):
    async with open_fleet("a", attempt_timeout=2) as (router, _):
        with pytest.raises(trio.TooSlowError, match="attempt_timeout"):
            async with router.reserve():
                await trio.sleep_forever()
        assert is_idle(router)


# Whose error it is


async def test_two_routers_both_act_on_one_error_object(autojump_clock):
    error = ReplicaDiedError("gone")

    async def die():
        await trio.sleep(1)
        raise error

    async with open_fleet("a") as (one, fleet), open_router(fleet.host, "s", fleet) as other:
        for call in [one.submit(die), other.submit(die)]:
            with pytest.raises(ReplicaDiedError):
                await call.result()
        assert not one.statistics().replicas and not other.statistics().replicas
    assert vars(error) == {"__notes__": ["from replica 'a' of 's'"]}


async def test_an_error_from_a_call_that_a_stream_or_a_submit_made_is_not_its_own(autojump_clock):
    async def lose():
        raise ReplicaUnavailableError("lost")

    async def relay(request):
        yield await back.submit(lose).result()

    async with open_fleet("z") as (back, _), open_local({"a": relay}) as front:
        with pytest.raises(ReplicaUnavailableError):
            await read_all(front)
        await wait_all_tasks_blocked()
        assert state(front, "a") == "usable"
        assert front.statistics().probes == 1


async def test_an_error_that_the_transport_calls_a_fault_counts_as_a_failure(autojump_clock):
    async with open_fleet("ab") as (router, fleet):
        fleet["a"].call_error, fleet["a"].faults = KeyError, (KeyError,)
        for _ in range(5):
            with pytest.raises(KeyError):
                await router.call(None, where=only("a"), idempotent=True)
            await router.call(None, where=only("b"))
        assert (state(router, "a"), fleet["a"].log.count("call")) == ("ejected", 5)


async def test_a_retry_keeps_away_from_replicas_that_have_lost_the_call(autojump_clock):
    async def break_off(request):
        await trio.sleep(1)  # Long enough for a probe to restore the other.
        raise ReplicaUnavailableError("lost")

    handlers = {"a": break_off, "b": break_off, "c": trio.sleep}
    async with open_local(handlers, ejection=None) as router:
        for key in "0123456789":
            await router.call(0, key=key, idempotent=True)
            await trio.sleep(2)


async def test_a_retry_goes_back_to_a_restored_replica_rather_than_wait(autojump_clock):
    async with open_fleet("ab", capacity=1) as (router, fleet):
        router.submit(trio.Event(), where=only("b"))
        fleet["a"].call_error = lambda: ReplicaUnavailableError("lost")
        call = router.submit(None, idempotent=True)
        await wait_all_tasks_blocked()
        fleet["a"].call_error = None
        with trio.fail_after(1):
            assert await call.result() == "a"
