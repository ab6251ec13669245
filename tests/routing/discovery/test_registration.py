import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.routing.fleet import Fleet, Script
from tests.support.serving import Restartable
from trio_longpoll import (
    AuthError,
    Replica,
    SourceUnavailableError,
    open_client,
    open_host,
    open_router,
    open_server,
    register,
)
from trio_longpoll._core.source import backend_of

KEY = "replicas/s/a"
OLD, NEW = Replica("a", "old"), Replica("a", "new")


async def field(source, name="address"):
    found = (await source.get(KEY)).changed.get(KEY)
    return found and found.value[name]


def lose_answers(host, count):
    """Have the next publishes apply, and then fail as if their answers were lost."""
    publish = backend_of(host).publish

    async def losing(request):
        nonlocal count
        snapshot_id = await publish(request)
        if (count := count - 1) >= 0:
            raise SourceUnavailableError("the answer was lost", maybe_applied=True)
        return snapshot_id

    backend_of(host).publish = losing


async def test_the_record_lasts_as_long_as_the_block_and_is_written_once(autojump_clock):
    async with open_host() as host:
        async with register(host, "s", OLD) as registration:
            assert await field(host) == "old"
            await trio.sleep(600)
            assert host.statistics().publishes == 1
        assert await field(host) is None
        assert host.statistics().leases == host.statistics().listeners == 0
        with pytest.raises(trio.ClosedResourceError):
            await registration.update(weight=2)


async def test_an_update_reaches_routers(autojump_clock):
    fleet = Fleet()
    fleet["old"] = Script("old")
    async with (
        open_host() as host,
        register(host, "s", OLD) as registration,
        open_router(host, "s", fleet) as router,
    ):
        await registration.update(models=["m"], max_ongoing_requests=3)
        assert await field(host, "models") == ["m"]
        await wait_all_tasks_blocked()
        assert router.statistics().replicas["a"].replica == registration.replica != OLD
        assert host.statistics().publishes == 2


@pytest.mark.parametrize(
    "fields", [{"id": "b"}, {"colour": 1}, {"weight": -1}, {"models": "m"}, {"metadata": {1j}}]
)
async def test_a_bad_update_changes_nothing(network, autojump_clock, nursery, fields):
    server = await Restartable(nursery).start()
    async with open_client(server.url) as client, register(client, "s", OLD) as registration:
        with pytest.raises((TypeError, ValueError)):
            await registration.update(**fields)
        await trio.sleep(60)
        assert registration.replica == OLD
        assert await field(server.host) == "old"


async def test_the_key_comes_back_after_a_lost_lease_or_a_removal(autojump_clock):
    async with open_host() as host, register(host, "s", OLD):
        for lose in (
            lambda: backend_of(host).revoke(*backend_of(host).held_leases),
            lambda: host.publish(remove=[KEY]),
        ):
            await lose()
            await trio.sleep(1)
            assert await field(host) == "old"


async def test_a_successor_is_never_overwritten_or_removed(autojump_clock, nursery):
    async def hold(host, task_status):
        with trio.CancelScope() as scope:
            async with register(host, "s", OLD) as registration:
                task_status.started((scope, registration, *backend_of(host).held_leases))
                await trio.sleep_forever()

    async with open_host() as host:
        scope, registration, lease_id = await nursery.start(hold, host)
        async with register(host, "s", NEW):
            await backend_of(host).revoke(lease_id)
            await trio.sleep(60)
            await registration.update(weight=2)
            scope.cancel()
            await trio.sleep(60)
            assert await field(host) == "new"
            assert host.statistics().publishes == 2


async def test_a_replica_that_outlives_its_successor_is_listed_again(autojump_clock):
    async with open_host() as host, register(host, "s", OLD):
        async with register(host, "s", NEW):
            await trio.sleep(1)
        await trio.sleep(1)
        assert await field(host) == "old"


async def test_a_successor_wins_the_race_to_put_the_key_back(autojump_clock):
    async with open_host() as host, register(host, "s", OLD), register(host, "s", NEW):
        for _ in range(20):
            host.notify_changed(remove=[KEY])
            await trio.sleep(5)
            assert await field(host) == "new"


async def test_its_own_write_of_unknown_outcome_is_recognised(autojump_clock):
    async with open_host() as host, register(host, "s", OLD) as registration:
        lose_answers(host, 3)
        await registration.update(weight=2)
        await trio.sleep(10)
        await registration.update(weight=3)
        assert await field(host, "weight") == 3


async def test_its_own_record_under_an_earlier_lease_is_taken_over(autojump_clock):
    async def unavailable(lease_id):
        raise SourceUnavailableError("cut off")

    async with open_host() as host, register(host, "s", OLD), host.listen(KEY) as listener:
        await listener.receive()
        backend_of(host).revoke = unavailable
        (lease,) = backend_of(host).held_leases.values()
        lease.lose()
        with trio.move_on_after(60):
            async for batch in listener:
                assert not batch.removed
        assert host.statistics().publishes == 2


async def test_the_key_and_its_updates_come_back_after_the_host_restarts(
    network, autojump_clock, nursery
):
    server = await Restartable(nursery).start()
    async with open_client(server.url) as client:
        async with register(client, "s", OLD) as registration:
            for weight, away in enumerate([0, 3, 600], start=2):
                await server.stop()
                await registration.update(weight=weight)
                await trio.sleep(away)
                await server.start()
                await trio.sleep(15)
                assert await field(server.host, "weight") == weight
        assert await field(server.host) is None


async def test_a_successor_on_a_restarted_host_is_left_alone(network, autojump_clock, nursery):
    server = await Restartable(nursery).start()
    async with open_client(server.url) as client, register(client, "s", OLD):
        await server.stop()
        await server.start(state={KEY: {"address": "new"}})
        await trio.sleep(60)
        assert await field(server.host) == "new"


async def test_entering_fails_if_the_source_is_away_or_silent(network, autojump_clock, nursery):
    async with open_client("http://127.0.0.1:7411") as client:
        with pytest.raises(SourceUnavailableError):
            async with register(client, "s", OLD):
                pytest.fail("entered")
        await Restartable(nursery).start()
        network.on_connect = lambda connection: connection.stall()
        with pytest.raises(SourceUnavailableError, match="no answer in 3 s"):
            async with register(client, "s", OLD, ttl=1):
                pytest.fail("entered")


async def test_a_record_that_someone_has_edited_does_not_outlive_the_block(autojump_clock):
    async with open_host() as host:
        async with register(host, "s", OLD):
            host.notify_changed({KEY: (await host.get(KEY)).changed[KEY].value | {"weight": 5}})
            await trio.sleep(60)
            assert await field(host, "weight") == 1
            assert host.statistics().publishes == 3
        assert await field(host) is None


@pytest.mark.parametrize("trouble", ["away", "silent"])
async def test_entering_can_wait_for_the_source_and_says_so_once(network, nursery, caplog, trouble):
    server = await Restartable(nursery).start()
    if trouble == "away":
        await server.stop()
    else:
        network.on_connect = lambda connection: connection.stall()

    async def come_up():
        await trio.sleep(600)
        network.on_connect = lambda connection: None
        if trouble == "away":
            await server.start()

    nursery.start_soon(come_up)
    async with open_client(server.url) as client, register(client, "s", OLD, wait_for_source=True):
        assert 600 <= trio.current_time() < 660
        assert await field(server.host) == "old"
    assert sum("waiting for the source" in message for message in caplog.messages) == 1


async def test_waiting_for_the_source_does_not_hide_a_refused_token(network, nursery):
    async with open_host() as host, open_server(host, token="right") as server:
        with pytest.raises(AuthError):
            async with (
                open_client(server.url, token="wrong") as client,
                register(client, "s", OLD, wait_for_source=True),
            ):
                pytest.fail("entered")


@pytest.mark.parametrize("turn", [0.1, 12])
async def test_a_loop_too_busy_for_its_lease_is_named_and_listed_once_it_calms(
    network, autojump_clock, nursery, caplog, turn
):
    server = await Restartable(nursery).start()
    async with open_client(server.url) as client, register(client, "s", OLD):
        for _ in range(200):
            autojump_clock.jump(turn)
            await trio.lowlevel.checkpoint()
        await trio.sleep(60)
        assert await field(server.host) == "old"
    assert caplog.text.count("too busy") == (turn == 12)
