from collections import Counter
from contextlib import suppress
from functools import partial

import attrs
import msgspec
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.routing.fleet import Fleet, at_once, only, open_fleet, spread, state
from trio_longpoll import (
    Access,
    AuthError,
    BackPressureError,
    Ejection,
    Hedge,
    NoReplicaError,
    ReplicaBusyError,
    ReplicaUnavailableError,
    RetryBudget,
    open_client,
    open_host,
    open_router,
    open_server,
)
from trio_longpoll._core.tasks.slices import run_at_once
from trio_longpoll._routing.operating.status import status_steps
from trio_longpoll._routing.replica import from_record
from trio_longpoll._routing.settings import Settings


async def set_live(fleet, value):
    fleet.host.notify_changed({"_services/s": value})
    await wait_all_tasks_blocked()


async def test_settings_win_over_arguments_and_fall_back_to_them(autojump_clock):
    async with open_fleet("a", attempt_timeout=5) as (router, fleet):
        fleet["a"].seconds = 60
        for value, seconds in ({"attempt_timeout": 2}, 2), ({}, 5), ({"attempt_timeout": 3}, 3):
            await set_live(fleet, value)
            with pytest.raises(trio.TooSlowError, match=f"within {seconds} s"):
                await router.call(None)
        await set_live(fleet, {"attempt_timeout": None})
        assert await router.call(None) == "a"
        await fleet.host.publish(remove=["_services/s"])
        await wait_all_tasks_blocked()
        with pytest.raises(trio.TooSlowError, match="within 5 s"):
            await router.call(None)


async def test_a_smaller_queue_loses_no_call_that_waits(autojump_clock):
    async with open_fleet("a", capacity=1) as (router, fleet):
        fleet["a"].seconds = 1
        calls = [router.submit(None) for _ in range(10)]
        await set_live(fleet, {"max_queued_requests": 2.0})
        with pytest.raises(BackPressureError):
            router.submit(None)
        assert [await call.result() for call in calls] == ["a"] * 10


async def test_turning_ejection_off_lets_ejected_replicas_back(autojump_clock):
    async with open_fleet("ab") as (router, fleet):
        await set_live(fleet, {"ejection": {"failures": 2}})
        fleet["a"].failing = True
        await spread(router, 20)
        assert state(router, "a") == "ejected"
        await set_live(fleet, {"ejection": None})
        assert state(router, "a") == "usable"


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ([], "must be an object"),
        ({"split": {"v1": "90"}}, "share of 'v1'"),
        ({"split": {"v1": 0}}, "above 0"),
        ({"drained": "a"}, "list of replica ids"),
        ({"hedge": {"quantil": 0.9}}, "no field 'quantil'"),
        ({"ejection": True}, "ejection must be an object"),
        ({"attempt_timeout": "2s"}, "attempt_timeout"),
    ],
)
async def test_a_bad_field_is_logged_and_its_last_good_value_stays(
    autojump_clock, caplog, value, reason
):
    good = {"drained": ["a"], "split": {"v1": 1}, "for later": 1}
    async with open_fleet() as (router, fleet):
        fleet.add("a", "b", version="v1")
        fleet.add("c", version="v2")
        await set_live(fleet, good)
        await set_live(fleet, {**good, **value} if value else value)
        assert await spread(router, 20) == {"b": 20}
    assert "unknown fields in '_services/s': ['for later']" in caplog.text
    assert "a setting in '_services/s'" in caplog.text and reason in caplog.text


async def test_a_new_router_applies_the_good_fields_beside_a_bad_one(autojump_clock):
    async with open_host() as host:
        fleet = Fleet(host)
        fleet.add("a", "b", version="v1")
        fleet.add("c", version="v2")
        await set_live(fleet, {"attempt_timeout": "2s", "drained": ["a"], "split": {"v1": 1}})
        async with open_router(host, "s", fleet) as router:
            assert await spread(router, 20) == {"b": 20}


@pytest.mark.parametrize("number", [10**400, 1e308, 1e15, 2**63, 5e-324, -1, True], ids=range(7))
async def test_no_published_number_ends_a_router_or_the_status(autojump_clock, number):
    values = [{name: number} for name in attrs.fields_dict(Settings) if number >= 1]
    for name, kind in ("ejection", Ejection), ("hedge", Hedge), ("retry_budget", RetryBudget):
        values += [{name: {field: number}} for field in attrs.fields_dict(kind)]
    values += [{"split": {"v1": number, "v2": 1}}]
    for value in values:
        async with open_fleet() as (router, fleet):
            fleet.add("a", "b", version="v1")
            fleet.add("c", version="v2")
            await set_live(fleet, value)
            fleet.add("d", version="v1", max_ongoing_requests=number)
            fleet.add("e", version="v1", weight=number)
            fleet["a"].call_error = partial(ReplicaUnavailableError, "gone", False)
            fleet["b"].failing = True
            fleet["d"].call_error = partial(ReplicaBusyError, 1)
            for _ in range(30):
                with suppress(ReplicaUnavailableError, trio.TooSlowError):
                    await router.call(None, idempotent=True)
            assert await router.call(None, where=only("c"), key="k") == "c"
            state = (await fleet.host.get(prefixes=[""])).changed
            steps = status_steps({key: update.value for key, update in state.items()})
            assert msgspec.json.encode(run_at_once(steps))


async def test_a_reset_that_leaves_the_settings_as_they_were_keeps_them_in_force(network):
    async with open_host() as first, open_host() as second:
        for host in first, second:
            (fleet := Fleet(host)).add("a", "b")
            await set_live(fleet, {"drained": ["a"]})
        fleet.add("c")
        async with (
            open_client("http://127.0.0.1:7411") as client,
            open_router(client, "s", fleet) as router,
        ):
            async with open_server(first, port=7411):
                assert await spread(router, 20) == {"b": 20}
            async with open_server(second, port=7411):
                await trio.sleep(10)
                assert (await spread(router, 50)).keys() == {"b", "c"}


async def test_settings_that_a_reset_loses_stay_until_they_are_published_again(network, caplog):
    async with open_host() as first, open_host() as empty:
        (fleet := Fleet(first)).add("a", "b")
        await set_live(fleet, {"drained": ["a"]})
        (restored := Fleet(empty)).add("a", "b")
        async with (
            open_client("http://127.0.0.1:7411") as client,
            open_router(client, "s", fleet) as router,
        ):
            async with open_server(first, port=7411):
                assert await spread(router, 20) == {"b": 20}
            async with open_server(empty, port=7411):
                await trio.sleep(600)
                assert await spread(router, 20) == {"b": 20} and "reset has lost" in caplog.text
                await set_live(restored, {})
                await trio.sleep(1)
                assert (await spread(router, 50)).keys() == {"a", "b"}


async def test_a_router_that_may_not_read_the_settings_calls_no_one_and_names_the_grant(network):
    access = Access({"narrow": {"token": "t", "read": ["replicas/s/"]}})
    async with open_host() as host, open_server(host, port=0, access=access) as server:
        (fleet := Fleet(host)).add("a")
        with pytest.raises(AuthError, match="needs `read` on 'replicas/s/' and '_services/s'"):
            async with (
                open_client(server.url, token="t") as client,
                open_router(client, "s", fleet) as router,
            ):
                await router.call(None)
    assert not fleet["a"].requests


async def test_a_router_reports_by_default_on_a_client_and_not_on_a_host(network):
    async with (
        open_host() as host,
        open_server(host, port=0) as server,
        open_client(server.url) as client,
    ):
        for source, options, reports in (
            (host, {}, 0),
            (client, {}, 1),
            (client, {"report": False}, 0),
        ):
            async with open_router(source, "s", Fleet(host), **options):
                await trio.sleep(2)
                assert len((await host.get(prefixes=["_routers/"])).changed) == reports


async def test_a_drained_replica_finishes_and_gets_no_more_whatever_it_publishes(autojump_clock):
    async with open_fleet("ab") as (router, fleet):
        running = router.submit(gate := trio.Event(), where=only("a"))
        await wait_all_tasks_blocked()
        await set_live(fleet, {"drained": ["a", "c"]})
        fleet.add("a", "c", weight=9)
        await wait_all_tasks_blocked()
        assert await spread(router, 20) == {"b": 20}
        assert state(router, "a") == state(router, "c") == "draining"
        gate.set()
        assert await running.result() == "a"
        await set_live(fleet, {"drained": []})
        assert len(await spread(router, 200)) == 3


async def test_a_new_router_never_uses_a_drained_replica(autojump_clock):
    for _ in range(20):
        async with open_host() as host:
            fleet = Fleet(host)
            async with open_router(host, "s", fleet) as router:
                calls = [router.submit(None) for _ in range(5)]
                fleet.add("a", "b")
                host.notify_changed({"_services/s": {"drained": ["a"]}})
                assert {await call.result() for call in calls} == {"b"}


@pytest.fixture
async def versions(autojump_clock):
    async with open_fleet() as (router, fleet):
        fleet.add(*"abc", version="v1", max_ongoing_requests=4)
        fleet.add("z", version="v2", max_ongoing_requests=4)
        await set_live(fleet, {"split": {"v1": 90, "v2": 10}})
        yield router, fleet


@pytest.mark.parametrize("canary_seconds", [0.01, 1])
async def test_a_split_holds_whatever_the_speed_or_load(versions, canary_seconds):
    router, fleet = versions
    for id, script in fleet.items():
        script.seconds = canary_seconds if id == "z" else 0.1
    for share in 10, 50, 100, 0:
        await set_live(fleet, {"split": {"v1": 100 - share, "v2": share}})
        assert abs((await at_once(router, 300))["z"] - 3 * share) <= 3


async def test_waiting_calls_follow_a_new_split(versions):
    router, fleet = versions
    await set_live(fleet, {"split": {"v2": 1}})
    calls = [router.submit(trio.Event()) for _ in range(4)] + [router.submit(None)]
    await wait_all_tasks_blocked()
    assert router.statistics().queued == 1
    await set_live(fleet, {})
    assert await calls[-1].result() in "abc"


async def test_a_key_stays_on_its_version_as_far_as_the_shares_allow(versions):
    async def on_canary():
        return {n for n in range(1000) if await router.call(None, key=str(n)) == "z"}

    router, fleet = versions
    few = await on_canary()
    assert few == await on_canary() and 75 < len(few) < 125
    await set_live(fleet, {"split": {"v2": 50, "v1": 50}})
    half = await on_canary()
    assert few < half and 450 < len(half) < 550


async def test_a_version_with_no_usable_replica_gives_its_share_to_the_others(versions):
    router, fleet = versions
    fleet.add("y", version="v3")
    await set_live(fleet, {"split": {"v1": 80, "v2": 10, "v3": 10}, "drained": [*"abc"]})
    assert abs((await spread(router, 100))["z"] - 50) <= 2
    assert await spread(router, 10, where=only("y")) == {"y": 10}


async def test_a_version_with_no_share_gets_no_call_retry_or_hedge(versions):
    router, fleet = versions
    await set_live(fleet, {"split": {"v1": 100, "v2": 0}, "hedge": {"ratio": 1}})
    await spread(router, 30, idempotent=True)
    await set_live(
        fleet, {"split": {"v1": 100, "v2": 0}, "hedge": {"ratio": 1}, "drained": ["b", "c"]}
    )
    fleet["a"].seconds = 5
    assert await router.call(None, idempotent=True) == "a"
    fleet["a"].fail_with(partial(ReplicaUnavailableError, "gone"))
    with pytest.raises(NoReplicaError):
        await router.call(None, idempotent=True)
    await set_live(fleet, {"split": {"V1": 100}})
    with pytest.raises(NoReplicaError, match="only to versions that no replica has"):
        await router.call(None)
    assert not fleet["z"].requests


async def test_a_timed_out_call_may_go_on_to_another_version(versions):
    router, fleet = versions
    await set_live(fleet, {"split": {"v1": 1, "v2": 1}, "attempt_timeout": 1})
    fleet["z"].seconds = 60
    assert "z" not in Counter(await spread(router, 10, idempotent=True))


@pytest.mark.parametrize(("value", "version"), [("1.10", "1.10"), (2, "2"), ("", None)])
def test_a_version_is_a_string_or_a_whole_number(value, version):
    assert from_record("a", {"address": "x", "version": value}).version == version


@pytest.mark.parametrize("value", [1.10, 2.0, True, {"major": 1}])
def test_any_other_version_makes_a_record_malformed(value):
    with pytest.raises(TypeError, match="quote it"):
        from_record("a", {"address": "x", "version": value})


async def test_an_overloaded_version_leaves_the_others_room_to_wait(versions):
    router, fleet = versions
    await set_live(fleet, {"split": {"v1": 50, "v2": 50}, "max_queued_requests": 20})
    fleet["z"].seconds = 10**6
    for id in "abc":
        fleet[id].seconds = 1
    answered = 0
    for _ in range(10):  # Each burst has 16 calls for the 12 slots of v1.
        calls = []
        for _ in range(32):
            with suppress(BackPressureError):
                calls.append(router.submit(None))
        await trio.sleep(3)
        answered += sum(call.replica is not None for call in calls)
        assert router.statistics().queued <= 20
    assert abs(answered - 160) <= 2
