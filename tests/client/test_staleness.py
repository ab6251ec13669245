"""Relays that are cut off from their upstream, and the clients that they serve."""

import os
import time
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio

from tests.support.batches import is_idle, values
from tests.support.serving import Restartable, ask
from trio_longpoll import Replica, open_client, open_server, open_value, register


@pytest.fixture
async def direct(server, nursery):
    """A second server of the same host, which stays within reach."""
    server.host.notify_changed({"a": 1})
    return await Restartable(nursery, 7001).start(server.host)


@asynccontextmanager
async def open_relay(url, port, mode="auto"):
    async with open_client(url, mode=mode) as upstream, open_server(upstream, port=port) as relay:
        await upstream.get()
        await trio.sleep(1)
        yield relay.url


def cut_off(network, server):
    network.refusing.add(server.port)
    network.cut(server.port)


def is_stale(client):
    return client.statistics().stale_reason is not None


async def test_a_client_moves_from_a_cut_off_relay_to_a_current_server(
    server, direct, network, mode
):
    async with (
        open_relay(server.url, 7002) as relay,
        open_client(relay, direct.url, mode=mode) as client,
    ):
        listener = client.listen("a")
        await listener.receive()
        cut_off(network, server)
        server.host.notify_changed({"a": 2})
        with trio.fail_after(5):
            batch = await listener.receive()
        assert (values(batch), batch.reset, is_stale(client)) == ({"a": 2}, False, False)
        assert client.statistics().reconnects == 0


async def test_a_client_does_not_start_on_a_stale_state_if_a_current_one_is_to_be_had(
    server, direct, network, mode
):
    async with open_relay(server.url, 7002) as relay:
        cut_off(network, server)
        server.host.notify_changed({"a": 2})
        await trio.sleep(1)
        async with open_client(relay, direct.url, mode=mode) as client:
            assert values(await client.listen("a").receive()) == {"a": 2}


async def test_among_stale_relays_a_client_stays_put_until_one_is_current(
    server, direct, network, mode
):
    async with (
        open_relay(server.url, 7002) as first,
        open_relay(direct.url, 7003) as second,
        open_client(first, second, mode=mode) as client,
    ):
        listener = client.listen("a")
        await listener.receive()
        cut_off(network, server)
        cut_off(network, direct)
        server.host.notify_changed({"a": 2})
        asked_of_second = []

        def record(connection):
            if connection.port == 7003:
                connection.up.tap = lambda data: asked_of_second.append(data) or data

        network.on_connect = record
        await trio.sleep(600)
        statistics = client.statistics()
        assert (statistics.stale_seconds, statistics.reconnects) == (pytest.approx(600), 0)
        assert "7002 is cut off" in statistics.stale_reason
        assert client.connected.value and is_idle(listener)
        assert values(await client.get("a")) == {"a": 1}
        assert 30 < len(asked_of_second) < 100
        assert not any(b'"a"' in request for request in asked_of_second)

        network.refusing.remove(direct.port)
        with trio.fail_after(30):
            assert values(await listener.receive()) == {"a": 2}
        assert not is_stale(client)


async def test_a_blip_upstream_sends_no_client_away_from_its_relay(server, direct, network, mode):
    async with open_relay(server.url, 7002) as relay, AsyncExitStack() as stack:
        for _ in range(20):
            client = await stack.enter_async_context(open_client(relay, direct.url, mode=mode))
            await client.listen("a").receive()
        network.cut(server.port)
        await trio.sleep(60)
        assert [port for _, port in network.attempts].count(direct.port) == 0


async def test_staleness_passes_down_a_chain_of_relays_and_clears(server, direct, network, mode):
    async with (
        open_relay(server.url, 7002, mode) as upper,
        open_relay(upper, 7003, mode) as lower,
        open_client(lower, mode=mode) as client,
        open_value(client, "a") as value,
    ):
        assert not value.stale
        cut_off(network, server)
        for _ in range(60):  # Heartbeats and empty polls must not clear it.
            await trio.sleep(1)
            assert (value.value, value.stale, client.connected.value) == (1, True, True)
        network.refusing.clear()
        await trio.sleep(9)
        assert not value.stale


async def test_an_expiry_is_told_from_a_removal_through_a_relay(server, network, mode):
    server.host.notify_changed({"p/removed": 1})
    async with (
        open_relay(server.url, 7002, mode) as relay,
        open_client(relay, mode=mode) as client,
    ):
        lease = (await ask(server.url, "POST", "/v1/leases", {"ttl": 5})).json["id"]
        await ask(server.url, "PUT", f"/v1/keys/p/expired?lease={lease}", 1)
        await trio.sleep(1)
        listener = client.listen(prefixes=["p/"])
        await listener.receive()
        server.host.notify_changed(remove=["p/removed"])
        await trio.sleep(10)
        batch = await listener.receive()
        assert (batch.removed, batch.expired) == ({"p/removed", "p/expired"}, {"p/expired"})


async def test_a_stale_server_serves_if_the_current_one_cannot_carry_the_feed(
    server, direct, network, mode
):
    def break_feeds(connection):
        def tap(data):
            if connection.port == direct.port and b'"a"' in data:
                connection.cut()
            return data

        connection.up.tap = tap

    async with open_relay(server.url, 7002) as relay:
        cut_off(network, server)
        network.on_connect = break_feeds
        await trio.sleep(1)
        async with open_client(relay, direct.url, mode=mode) as client:
            assert values(await client.get("a")) == {"a": 1}
            assert is_stale(client)


async def test_a_paused_upstream_costs_a_relay_only_the_replica_that_died(
    server, network, autojump_clock
):
    async with (
        open_relay(server.url, 7002) as relay,
        open_client(relay) as client,
        register(client, "svc", Replica("well", "http://127.0.0.1:1"), ttl=10),
    ):
        lease = (await ask(relay, "POST", "/v1/leases", {"ttl": 10})).json["id"]
        await ask(relay, "PUT", f"/v1/keys/replicas/svc/dead?lease={lease}", 1)
        listener = client.listen(prefixes=["replicas/"])
        assert len((await listener.receive()).changed) == 2

        # The relay and the replica run while the upstream is silent. The jump is the part of the
        # pause in which the leases would expire, and in which the host finds that it did not run.
        network.on_connect = lambda each: each.stall(each.port == server.port)
        for connection in network.connections(server.port):
            connection.stall()
        await trio.sleep(6)
        autojump_clock.jump(7)
        await trio.sleep(0.1)
        network.on_connect = None
        for connection in network.connections():
            connection.stall(False)

        removed = set()
        with trio.move_on_after(60):
            async for batch in listener:
                removed |= batch.removed
        assert removed == {"replicas/svc/dead"}


async def test_the_age_of_a_silent_link_counts_from_its_last_word(server, direct, network, mode):
    async with open_client(server.url, mode=mode) as client:
        await client.listen("a").receive()
        network.on_connect = lambda each: each.stall()
        for connection in network.connections(server.port):
            connection.stall()
        await trio.sleep(70)
        assert client.statistics().stale_seconds == pytest.approx(70, abs=1)


async def test_the_age_and_the_cause_reach_a_relay_that_comes_later(server, direct, network, mode):
    async with open_relay(server.url, 7002, mode) as upper:
        cut_off(network, server)
        await trio.sleep(100)
        async with open_relay(upper, 7003, mode) as lower:
            await trio.sleep(35)
            status = (await ask(lower, "GET", "/v1/status")).json
    assert status["stale_seconds"] == pytest.approx(136, abs=2)
    assert status["stale_reason"].startswith(f"{upper} is cut off from its source: ")
    assert f"{server.port}" in status["stale_reason"] and "refused" in status["stale_reason"]


async def test_a_state_from_the_cache_is_as_old_as_its_last_news(server, direct, network, tmp_path):
    async def age_after_a_restart():
        async with open_client(server.url, cache=path) as client:
            await client.listen("a").receive()
            await trio.sleep(5)
            return client.statistics().stale_seconds

    path = tmp_path / "cache"
    await age_after_a_restart()
    os.utime(path, (0, 0))
    assert await age_after_a_restart() == 0  # Nothing has changed, but the state is current.
    assert time.time() - path.stat().st_mtime < 100
    os.utime(path, (0, time.time() - 1000))
    cut_off(network, server)
    for _ in range(2):
        assert await age_after_a_restart() == pytest.approx(1050, abs=50)
