"""What errors and speeds say of a replica, beside the others in its pool."""

from collections import Counter
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.routing.fleet import at_once, is_idle, only, open_fleet, open_local, spread, state
from trio_longpoll import Locality, NoReplicaError, Replica, Reply, open_host, open_router
from trio_longpoll._core.tasks.slices import run_at_once
from trio_longpoll._routing.operating.status import status_steps
from trio_longpoll._routing.replica import from_record, to_record
from trio_longpoll.transports.local import LocalTransport


async def states_in_status(host):
    values = {key: each.value for key, each in (await host.get(prefixes=[""])).changed.items()}
    [service] = run_at_once(status_steps(values))
    return {each.id: each.state for each in service.replicas}


async def keep_calling(callers, calls, call):
    async def one():
        while next(numbers, None) is not None:
            await call()

    numbers = iter(range(calls))
    async with trio.open_nursery() as nursery:
        for _ in range(callers):
            nursery.start_soon(one)


@pytest.mark.parametrize("callers", [1, 20])
@pytest.mark.parametrize("seconds", [0.05, 30])
async def test_a_replica_that_rejects_all_at_once_draws_no_calls_and_is_the_one_named(
    autojump_clock, callers, seconds
):
    got = Counter()

    async def serve(id, request):
        got[id] += 1
        await trio.sleep(0.001 if id == "a" else seconds)
        return Reply(None, rejected=id == "a")

    async with open_host() as host:
        host.notify_changed({f"replicas/s/{id}": {"address": id} for id in "abcd"})
        transport = LocalTransport({id: partial(serve, id) for id in "abcd"})
        async with open_router(host, "s", transport, report=True) as router:
            await keep_calling(callers, 400, partial(router.call, None))
            assert got["a"] <= 100
            await router.call(None, where=only("a"))
            await trio.sleep(1.2)
            assert await states_in_status(host) == {"a": "failing", **dict.fromkeys("bcd", "ok")}


async def test_rejections_that_every_replica_gives_name_none(autojump_clock):
    async def serve(number):
        await trio.sleep(0.01)
        return Reply(None, rejected=number % 3 > 0)

    async with open_host() as host:
        host.notify_changed({f"replicas/s/{id}": {"address": id} for id in "abc"})
        transport = LocalTransport(dict.fromkeys("abc", serve))
        async with open_router(host, "s", transport, report=True) as router:
            for number in range(600):
                await router.call(number)
            assert set((await states_in_status(host)).values()) == {"ok"}


@pytest.mark.parametrize("callers", [1, 10, 100])
async def test_a_reservation_that_ends_at_once_draws_no_calls(autojump_clock, callers):
    got = Counter()

    async def call():
        async with router.reserve() as replica:
            got[replica.id] += 1
            await trio.sleep(0.001 if replica.id == "a" else 0.1)

    async with open_fleet("abc") as (router, _):
        await keep_calling(callers, 300, call)
    assert got["a"] <= 115


@pytest.mark.parametrize("together", [1, 10])
@pytest.mark.parametrize("options", [{}, {"tenant": "t"}, {"key": "k"}, {"prefix": "an image"}])
@pytest.mark.parametrize("ids", ["a", "ab", "abcd"])
async def test_one_callers_bad_requests_eject_no_one(autojump_clock, ids, options, together):
    async def serve(is_bad):
        await trio.sleep(0.005 if is_bad else 0.1)
        return Reply(None, failed=is_bad)

    async with open_local(dict.fromkeys(ids, serve)) as router, trio.open_nursery() as nursery:
        for number in range(400):
            router.submit(False)
            if number % 100 == 50:
                nursery.start_soon(
                    keep_calling, together, 10, partial(router.call, True, **options)
                )
            await trio.sleep(0.02)
        assert router.statistics().ejections == 0


async def test_a_replica_that_fails_its_own_keys_is_still_ejected(autojump_clock):
    async with open_fleet("abc") as (router, fleet):
        home = await router.call(None, key="k", tenant="t")
        fleet[home].failing = True
        assert (await spread(router, 30, key="k", tenant="t"))[home] == 5
        assert state(router, home) == "ejected"


@pytest.mark.parametrize(("ids", "sick"), [("abcd", "ab"), ("abcde", "ab"), ("abcdefgh", "abc")])
async def test_replicas_that_fail_together_do_not_excuse_each_other(autojump_clock, ids, sick):
    async def serve(id, request):
        await trio.sleep(0.001 if id in sick else 0.5)
        return Reply(None, failed=id in sick)

    async with open_host() as host:
        for id in ids:
            host.notify_changed({f"replicas/s/{id}": {"address": id, "max_ongoing_requests": 2}})
        transport = LocalTransport({id: partial(serve, id) for id in ids})
        async with open_router(host, "s", transport) as router, trio.open_nursery() as nursery:
            for _ in range(40 * len(ids)):  # For five seconds, at twice what all could take.
                nursery.start_soon(router.call, None)
                await trio.sleep(1 / (8 * len(ids)))
            assert {id for id in ids if state(router, id) == "ejected"} == set(sick)


async def test_an_outage_of_the_whole_service_ejects_no_one(autojump_clock):
    async with open_fleet("abcd") as (router, fleet):
        for failing in False, True, False:
            for script in fleet.values():
                script.failing = failing
                await spread(router, 1)
            await spread(router, 300)
        assert router.statistics().ejections == 0


async def test_the_last_replica_of_a_model_or_a_version_is_not_ejected(autojump_clock):
    for fields, options, settings in [
        ({"models": ["rare"]}, {"model": "rare"}, {}),
        ({"version": "v2"}, {}, {"split": {"v1": 1, "v2": 1}}),
    ]:
        async with open_fleet() as (router, fleet):
            fleet.add(*"abc", models=["common"], version="v1")
            fleet.add("z", **{"models": ["common"], "version": "v1", **fields})
            fleet.host.notify_changed({"_services/s": settings})
            fleet["z"].failing = True
            await spread(router, 20, **options)
            await spread(router, 200)
            assert state(router, "z") == "usable"


@pytest.mark.parametrize("by", ["model", "where"])
async def test_a_replica_is_slow_only_beside_those_that_do_the_same_work(autojump_clock, by):
    def asking_for(model):
        return {by: model if by == "model" else lambda replica: model in replica.models}

    async with open_fleet(report=True) as (router, fleet):
        fleet.add(*"abc", models=["chat"])
        fleet.add(*"xyz", models=["embed"])
        for id, seconds in zip("abcxyz", [1, 1, 1, 0.01, 0.01, 0.2], strict=True):
            fleet[id].seconds = seconds
        for _ in range(300):
            for model in ["chat"] + ["embed"] * 3:
                router.submit(None, **asking_for(model))
            await trio.sleep(0.1)
        assert await states_in_status(fleet.host) == {**dict.fromkeys("abcxy", "ok"), "z": "slow"}


async def test_a_replica_that_is_avoided_under_light_load_is_named_slow(autojump_clock):
    async with open_fleet("abc", report=True) as (router, fleet):
        for id, script in fleet.items():
            script.seconds = 0.5 if id == "a" else 0.02
        assert (await spread(router, 1000))["a"] < 20
        assert (await states_in_status(fleet.host))["a"] == "slow"


@pytest.mark.parametrize(("idempotent", "answer"), [(True, "b"), (False, "full")])
async def test_only_an_idempotent_call_goes_on_from_a_full_replica(
    autojump_clock, idempotent, answer
):
    async def full(request):
        return Reply("full", overloaded=True)

    async def free(request):
        return "b"

    class AFirst:
        def choose(self, candidates, context):
            return min(candidates, key=lambda each: each.replica.id)

    async with open_local({"a": full, "b": free}, policy=AFirst()) as router:
        assert await router.call(None, idempotent=idempotent) == answer
        assert await router.call(None, idempotent=True, where=only("a")) == "full"


# Replicas that fail their own check


def mark(fleet, *ids, **fields):
    records = {id: Replica(id, id, unhealthy="GET /health gave 503", **fields) for id in ids}
    fleet.host.notify_changed({f"replicas/s/{id}": to_record(each) for id, each in records.items()})


def test_an_unhealthy_record_tells_any_other_reader_to_send_nothing():
    replica = Replica("a", "x", weight=3, unhealthy="why")
    assert to_record(replica)["weight"] == 0 and from_record("a", to_record(replica)) == replica


async def test_an_unhealthy_replica_gets_calls_only_while_there_is_no_better(autojump_clock):
    async with open_fleet("abc", capacity=1, report=True) as (router, fleet):
        fleet["c"].seconds = 1
        mark(fleet, "a", "b")
        await wait_all_tasks_blocked()
        assert await at_once(router, 5) == {"c": 5}
        assert await states_in_status(fleet.host) == {"a": "unhealthy", "b": "unhealthy", "c": "ok"}
        mark(fleet, "c")
        fleet.host.notify_changed({"_services/s": {"drained": ["a"]}})
        await wait_all_tasks_blocked()
        assert (await at_once(router, 20)).keys() == {"b", "c"}
        fleet.add("c")
        await wait_all_tasks_blocked()
        assert await spread(router, 5) == {"c": 5}


async def test_a_version_whose_replicas_are_unhealthy_gives_its_share_to_a_healthy_one(
    autojump_clock,
):
    async with open_fleet("z") as (router, fleet):
        fleet.add("a", version="v1")
        mark(fleet, "z", version="v2")
        fleet.host.notify_changed({"_services/s": {"split": {"v1": 1, "v2": 1}}})
        await wait_all_tasks_blocked()
        assert await spread(router, 10) == {"a": 10}


async def stream(router, request, **options):
    async with router.stream(request, **options) as chunks:
        return await chunks.receive()


@pytest.mark.parametrize("way", [lambda router, *a, **k: router.call(*a, **k), stream])
@pytest.mark.parametrize(("idempotent", "others"), [(True, "b"), (False, "b"), (True, "")])
async def test_an_idempotent_call_leaves_a_replica_that_turns_unhealthy(
    autojump_clock, way, idempotent, others
):
    async def turn_unhealthy():
        await trio.sleep(5)
        fleet.add(*others)
        mark(fleet, "a")

    async with open_fleet("a") as (router, fleet), trio.open_nursery() as nursery:
        fleet["a"].seconds = fleet["a"].head_seconds = 100
        nursery.start_soon(turn_unhealthy)
        answer = await way(router, None, idempotent=idempotent)
        assert answer == (others if idempotent and others else "a")
        assert is_idle(router)


async def test_the_lack_of_a_replica_names_a_malformed_record(autojump_clock):
    async with open_fleet() as (router, fleet):
        fleet.host.notify_changed({"replicas/s/a": "http://10.0.0.5"})
        with pytest.raises(NoReplicaError, match=r"every record is malformed \('a': it must be an"):
            await router.call(None)
        fleet.remove("a")
        with pytest.raises(NoReplicaError, match="none is listed"):
            await router.call(None)


async def test_a_replica_that_the_policy_always_prefers_is_ejected_too(autojump_clock):
    async with open_fleet("b", policy=Locality(node="here")) as (router, fleet):
        fleet.add("a", node="here")
        fleet["a"].failing = True
        await trio.sleep(1)
        assert await spread(router, 50) == {"a": 5, "b": 45}


async def test_a_call_leaves_an_unhealthy_replica_that_fell_silent_only_lately(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        fleet["a"].seconds = 10
        await router.call(None)
        other = router.submit(None)
        await trio.sleep(1)
        fleet["a"].seconds = 10**6
        stuck = router.submit(None, idempotent=True)
        await other.result()
        fleet.add("b")
        fleet.add("a", weight=0, unhealthy={"reason": "no answer", "weight": 1})
        with trio.fail_after(60):
            assert await stuck.result() == "b"


@pytest.mark.parametrize("split", [None, {"v1": 1, "v2": 1}])
async def test_a_filter_that_raises_ends_its_own_call_unsent(autojump_clock, split):
    def where(replica):
        return 1 / (replica.id == "a")

    async with open_fleet() as (router, fleet):
        fleet.add("a", version="v1")
        fleet.add("b", version="v2")
        await fleet.host.publish({"_services/s": {"split": split} if split else {}})
        await trio.sleep(1)
        with pytest.raises(ZeroDivisionError):
            await router.call(None, where=where)
        assert is_idle(router) and not fleet["a"].requests
