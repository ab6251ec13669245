import logging
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.routing.fleet import Fleet, Script, open_fleet, spread
from tests.support.serving import Restartable
from trio_longpoll import (
    AuthError,
    NoReplicaError,
    ReplicaBusyError,
    ReplicaUnavailableError,
    open_client,
    open_host,
    open_router,
)
from trio_longpoll._core.publish import Publish
from trio_longpoll._core.source import backend_of


async def test_replicas_that_stay_keep_their_connections_and_counts(autojump_clock, caplog):
    caplog.set_level(logging.INFO, "trio_longpoll")
    async with open_fleet("a", capacity=1) as (router, fleet):
        for _ in range(3):
            router.submit(trio.Event(), where=lambda replica: replica.id == "a")
        fleet.add("a", "b", max_ongoing_requests=2)
        await wait_all_tasks_blocked()
        assert router.statistics().replicas["a"].in_flight == fleet["a"].ongoing == 2
        assert fleet["a"].connects == 1
    assert caplog.messages == ["replicas of 's': +1, -0"] * 2


async def test_a_removed_replica_finishes_its_calls_and_gets_no_more(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        call = router.submit(gate := trio.Event())
        await wait_all_tasks_blocked()
        fleet.remove("a")
        fleet.add("b")
        await wait_all_tasks_blocked()
        assert await spread(router, 10) == {"b": 10}
        assert fleet["a"].connections == router.statistics().in_flight == 1
        gate.set()
        assert await call.result() == "a"
        await wait_all_tasks_blocked()
        assert fleet["a"].connections == 0
    assert fleet.happened() == [("Added", "a"), ("Removed", "a"), ("Added", "b")]


async def test_capacity_holds_when_a_replica_is_removed_and_listed_again(autojump_clock):
    async with open_fleet("a", capacity=1) as (router, fleet):
        router.submit(gate := trio.Event())
        await wait_all_tasks_blocked()
        fleet.remove("a")
        await wait_all_tasks_blocked()
        fleet.add("a", max_ongoing_requests=1)
        second = router.submit(None)
        await trio.sleep(10)
        assert fleet["a"].log.count("call") == 1
        assert router.statistics().refusals == 0
        gate.set()
        assert await second.result() == "a"


async def test_a_new_address_gets_a_new_connection(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        fleet["moved"] = Script("moved")
        fleet.add("a", address="moved")
        await wait_all_tasks_blocked()
        assert await router.call(None) == "moved"
        assert fleet["a"].connections == 0


@pytest.mark.parametrize(
    "record",
    [None, "a", {}, {"address": 1}, {"address": "a", "max_ongoing_requests": 0}],
)
async def test_a_malformed_record_is_logged_and_skipped(autojump_clock, caplog, record):
    async with open_fleet("a") as (router, fleet):
        fleet.host.notify_changed({"replicas/s/bad": record, "replicas/s/a": record})
        await wait_all_tasks_blocked()
        assert await spread(router, 5) == {"a": 5}
    assert "malformed record 'replicas/s/bad'" in caplog.text


async def test_a_weight_of_zero_lists_a_replica_that_gets_nothing_new(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        running = router.submit(gate := trio.Event())
        await wait_all_tasks_blocked()
        fleet.add("a", weight=0)
        fleet.add("b")
        async with open_router(fleet.host, "s", fleet) as newer:
            for each in router, newer:
                assert await spread(each, 20) == await spread(each, 20, key="k") == {"b": 20}
                assert each.statistics().replicas["a"].state == "draining"
        gate.set()
        assert await running.result() == "a"
        fleet.add("a")
        await wait_all_tasks_blocked()
        assert (await spread(router, 30))["a"]


async def test_connecting_is_tried_again(autojump_clock, caplog):
    async with open_fleet() as (router, fleet):
        fleet.add(*"abc")
        fleet["a"].connect_error = fleet["c"].connect_error = lambda: OSError("no such host")
        await trio.sleep(60)
        assert await spread(router, 10) == {"b": 10}
        assert 10 < fleet["a"].connects < 50
        assert len(caplog.messages) == 2
        assert "no such host" in caplog.text
        fleet["a"].connect_error = None
        fleet.remove("c")
        await trio.sleep(6)
        assert set(await spread(router, 30)) == {"a", "b"}


async def test_routing_goes_on_after_the_source_has_closed(autojump_clock, nursery):
    async def serve(task_status):
        with trio.move_on_after(1):
            async with open_host() as host:
                task_status.started(host)
                await trio.sleep_forever()

    fleet = Fleet(await nursery.start(serve))
    fleet.add("a")
    async with open_router(fleet.host, "s", fleet) as router:
        await trio.sleep(2)
        assert await router.call(None) == "a"


# Through a server


@pytest.fixture
async def served(network, nursery):
    server = await Restartable(nursery).start()
    fleet = Fleet(server.host)
    fleet.add(*"abc")
    return server, fleet


async def restart(server, fleet):
    await server.stop()
    await server.start()
    fleet.host = server.host
    await trio.sleep(10)


async def test_a_call_waits_for_the_first_membership_but_not_for_ever(served, autojump_clock):
    server, fleet = served
    await server.stop()
    async with open_client(server.url) as client, open_router(client, "s", fleet) as router:
        with pytest.raises(NoReplicaError, match="source has not yet said"):
            await router.call(None)
        with pytest.raises(NoReplicaError, match="source has not yet said"):
            await router.broadcast(None)
    await server.start(state={"replicas/s/a": {"address": "a"}})
    async with open_client(server.url) as client, open_router(client, "s", fleet) as router:
        assert await router.broadcast(None) == {"a": "a"}


async def test_routing_goes_on_while_the_source_is_down(served, autojump_clock):
    server, fleet = served
    async with open_client(server.url) as client, open_router(client, "s", fleet) as router:
        await router.call(None)
        await server.stop()
        await trio.sleep(600)
        assert set(await spread(router, 60)) == set("abc")


async def test_replicas_that_a_restarted_host_lacks_are_kept_for_the_grace(served, autojump_clock):
    server, fleet = served
    async with open_client(server.url) as client, open_router(client, "s", fleet) as router:
        await router.call(None)
        await restart(server, fleet)
        assert client.statistics().resyncs == 1
        assert set(await spread(router, 60)) == set("abc")
        fleet.add("a", "b")
        await trio.sleep(1)
        fleet.remove("b")
        await trio.sleep(1)
        assert set(await spread(router, 60)) == set("ac")
        await trio.sleep(30)
        assert set(router.statistics().replicas) == {"a"}
        assert fleet["a"].connects == 1


async def test_a_missing_replica_is_dropped_once_it_drains_or_stops_answering(
    served, autojump_clock
):
    server, fleet = served
    async with open_client(server.url) as client, open_router(client, "s", fleet) as router:
        await trio.sleep(1)
        fleet["a"].fail_with(lambda: ReplicaUnavailableError("refused", False))
        await restart(server, fleet)
        assert set(router.statistics().replicas) == set("bc")
        fleet["b"].fail_with(lambda: ReplicaBusyError(0, draining=True))
        assert await spread(router, 30) == {"c": 30}
        assert set(router.statistics().replicas) == {"c"}


async def test_without_a_grace_a_reset_applies_at_once(served, autojump_clock):
    server, fleet = served
    async with (
        open_client(server.url) as client,
        open_router(client, "s", fleet, reset_grace=0) as router,
    ):
        await router.call(None)
        await restart(server, fleet)
        assert not router.statistics().replicas


async def test_a_wrong_token_fails_the_routers_block(network, autojump_clock, nursery):
    server = await Restartable(nursery, token="the-right-token").start()
    with pytest.raises(AuthError):
        async with (
            open_client(server.url, token="wrong") as client,
            open_router(client, "s", Fleet()),
        ):
            await trio.sleep_forever()


# Leases that run out


@pytest.fixture
async def leased(served):
    """A router whose replica "x" is under a lease that nothing renews."""
    server, fleet = served
    fleet.remove(*"abc")
    fleet["x"] = Script("x")
    backend = backend_of(server.host)
    lease_id, _ = await backend.grant(10)
    await backend.publish(Publish({"replicas/s/x": {"address": "x"}}, [], lease_id, {}))
    return server, fleet, partial(backend.revoke, lease_id)


@asynccontextmanager
async def open_remote(server, fleet):
    async with open_client(server.url) as client, open_router(client, "s", fleet) as router:
        await trio.sleep(1)
        yield router


async def test_a_replica_too_busy_to_renew_its_lease_is_kept_while_it_answers(leased):
    server, fleet, _ = leased
    async with open_remote(server, fleet) as router:
        fleet["x"].seconds = fleet["x"].probe_seconds = 13
        assert await spread(router, 20) == {"x": 20}
        assert not (await server.host.get(prefixes=["replicas/"])).changed
        await trio.sleep(31)
        assert not router.statistics().replicas


async def test_the_applications_errors_are_answers_that_keep_a_replica(leased):
    server, fleet, _ = leased
    async with open_remote(server, fleet) as router:
        fleet["x"].call_error = KeyError
        for _ in range(60):
            with pytest.raises(KeyError):
                await router.call(None)
            await trio.sleep(1)
        assert not (await server.host.get(prefixes=["replicas/"])).changed


@pytest.mark.parametrize("how", ["dead", "paused"])
async def test_a_replica_whose_lease_ran_out_goes_if_it_does_not_answer(leased, how):
    server, fleet, _ = leased
    async with open_remote(server, fleet) as router:
        router.submit(trio.Event())
        fleet.add("a")
        await trio.sleep(5)
        if how == "dead":
            fleet["x"].probe_error = OSError
        else:
            fleet["x"].probe_seconds = 1000
        await trio.sleep(6.5)
        assert set(router.statistics().replicas) == {"a"}


async def test_a_lease_that_is_ended_on_purpose_takes_its_replica_out_at_once(leased):
    server, fleet, revoke = leased
    async with open_remote(server, fleet) as router:
        await revoke()
        await trio.sleep(0.1)
        assert not router.statistics().replicas
