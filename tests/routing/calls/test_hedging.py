from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio

from tests.benchmarks.programs.simulating import simulate
from tests.routing.fleet import is_idle, only, open_fleet, spread
from trio_longpoll import Hedge, ReplicaUnavailableError


class FirstByName:
    def choose(self, candidates, context):
        return min((c for c in candidates if c.available), key=lambda each: each.replica.id)


@asynccontextmanager
async def open_hedged(ids="ab", hedge=Hedge(ratio=0.5), **options):  # noqa: B008
    """Calls are known to take a second, and go to "a" first. That now takes 100."""
    async with open_fleet(ids, hedge=hedge, policy=FirstByName(), **options) as (router, fleet):
        for script in fleet.values():
            script.seconds = 1
        await spread(router, 40, idempotent=True)
        assert router.statistics().hedges == 0
        fleet["a"].seconds = 100
        yield router, fleet
        assert is_idle(router)


async def test_the_first_answer_wins_and_the_other_attempt_is_cancelled(autojump_clock):
    async with open_hedged() as (router, fleet):
        with trio.fail_after(2.1):
            assert await router.call(None, idempotent=True) == "b"
        assert router.last_replica().id == "b"
        fleet["a"].seconds = 1.5
        assert await router.submit(None, idempotent=True).result() == "a"
        assert (fleet["a"].cancelled, fleet["b"].cancelled) == (1, 1)
        statistics = router.statistics()
        assert (statistics.hedges, statistics.retries, statistics.failures) == (2, 0, 0)


async def test_a_call_that_may_not_run_twice_or_elsewhere_is_not_hedged(autojump_clock):
    async with open_hedged() as (router, _):
        assert await router.call(None) == "a"
        assert await router.call(None, idempotent=True, where=only("a")) == "a"
        assert router.statistics().hedges == 0


async def test_no_call_is_hedged_while_another_waits_but_it_is_later(autojump_clock):
    async with open_hedged(capacity=1) as (router, _):
        slow, waiting = router.submit(None, idempotent=True), router.submit(None, where=only("a"))
        await trio.sleep(10)
        assert router.statistics().hedges == 0
        waiting.cancel()
        assert await slow.result() == "b"


async def test_hedges_keep_to_their_ratio(autojump_clock):
    async with open_hedged(hedge=Hedge(quantile=0.1, ratio=0.05)) as (router, _):
        await spread(router, 60, idempotent=True)
        assert router.statistics().hedges == 5


@pytest.mark.parametrize(("loses", "answers"), [("a", "b"), ("b", "a")])
async def test_an_attempt_that_is_lost_leaves_the_call_to_the_other(autojump_clock, loses, answers):
    async def request():
        if fleet[loses].ongoing and not request.failed:
            request.failed = True
            raise ReplicaUnavailableError("lost")

    async with open_hedged() as (router, fleet):
        request.failed = False
        fleet[loses].seconds, fleet[answers].seconds = 2, 5
        assert await router.call(request, idempotent=True) == answers
        assert request.failed and router.statistics().retries == 0


async def test_a_call_that_loses_both_attempts_is_retried(autojump_clock):
    losses = [ReplicaUnavailableError("lost"), ReplicaUnavailableError("lost")]

    async def request():
        if losses:
            raise losses.pop()

    async with open_hedged() as (router, fleet):
        fleet["a"].seconds = 3
        await router.call(request, idempotent=True)
        assert router.statistics().retries == 1


async def test_the_applications_error_is_an_answer(autojump_clock):
    async with open_hedged() as (router, fleet):
        fleet["b"].call_error = KeyError
        with pytest.raises(KeyError):
            await router.call(None, idempotent=True)
        assert fleet["a"].cancelled == 1


@pytest.mark.parametrize("head_seconds", [100, 2.051])  # With the second, both come at once.
async def test_a_stream_is_hedged_until_its_head(autojump_clock, head_seconds):
    async with open_hedged() as (router, fleet):
        fleet["a"].head_seconds, fleet["b"].head_seconds = head_seconds, 1
        async with router.stream(None, idempotent=True) as chunks:
            assert trio.current_time() == pytest.approx(42.051)
            assert fleet["a"].streams + fleet["b"].streams == router.statistics().in_flight == 1
            assert [chunk async for chunk in chunks] == [chunks.replica.id]
        assert fleet["a"].streams == fleet["b"].streams == 0


async def test_a_cancelled_call_frees_both_slots(autojump_clock):
    async with open_hedged() as (router, fleet):
        with trio.move_on_after(1.5):
            await router.call(None, idempotent=True)
        assert (fleet["a"].cancelled, fleet["b"].cancelled) == (1, 1)


def test_hedging_cuts_the_tail_for_few_more_attempts():
    without, _ = simulate("stalling", 1, calls=3000, hedge=False)
    hedged, attempts = simulate("stalling", 1, calls=3000, hedge=True)
    assert hedged < without / 5
    assert attempts <= 1.05


async def test_a_router_that_has_closed_sends_no_hedge(autojump_clock):
    opening = open_fleet("ab", hedge=Hedge(ratio=1), policy=FirstByName())
    async with trio.open_nursery() as nursery, opening as (router, fleet):
        fleet["a"].seconds = 1
        await spread(router, 40, idempotent=True)
        fleet["a"].seconds = 100
        nursery.start_soon(partial(router.call, None, idempotent=True))
        await trio.sleep(0.5)
    assert not fleet["b"].requests
    assert is_idle(router)


async def test_a_retry_keeps_away_from_both_replicas_that_timed_out(autojump_clock):
    async with open_hedged("abc", attempt_timeout=5) as (router, fleet):
        fleet["b"].seconds = 100
        assert await router.call("stuck", idempotent=True) == "c"
        assert [each.requests.count("stuck") for each in fleet.values()] == [1, 1, 1]


@pytest.mark.parametrize("how", ["reply", "error"])
async def test_a_hedge_that_fails_fast_leaves_the_call_to_the_first_attempt(autojump_clock, how):
    async with open_hedged() as (router, fleet):
        fleet["b"].seconds, fleet["b"].failing = 0, True
        if how == "error":
            fleet["b"].call_error = fleet["b"].faults = OSError
        assert await router.call(None, idempotent=True) == "a"
        assert (router.statistics().hedges, router.statistics().failures) == (1, 0)
