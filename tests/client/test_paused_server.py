"""A feed whose server has frozen moves at the first sign of that, but only to a better server."""

import pytest
import trio

from tests.support.batches import values
from tests.support.serving import Restartable
from trio_longpoll import SourceUnavailableError, open_client
from trio_longpoll._core.source import backend_of


@pytest.fixture
async def spare(server, nursery):
    server.host.notify_changed({"a": 1})
    return await Restartable(nursery, 7001).start(server.host)


def freeze(network, *ports):
    network.on_connect = lambda each: each.stall(each.port in ports)
    for port in ports:
        for connection in network.connections(port):
            connection.stall()


async def seconds_to_hear_of_a_change(server, listener):
    started = trio.current_time()
    server.host.notify_changed({"a": 2})
    assert values(await listener.receive()) == {"a": 2}
    return trio.current_time() - started


async def test_an_unanswered_renewal_moves_the_feed(server, spare, network, mode):
    async with open_client(server.url, spare.url, mode=mode) as client, client.lease(10) as lease:
        listener = client.listen("a")
        await listener.receive()
        freeze(network, server.port)
        assert await seconds_to_hear_of_a_change(server, listener) < 7
        assert not lease.lost


async def test_an_unanswered_publish_moves_the_feed(server, spare, network, mode):
    async with open_client(server.url, spare.url, mode=mode) as client:
        listener = client.listen("a")
        await listener.receive()
        freeze(network, server.port)
        with pytest.raises(SourceUnavailableError):
            await client.publish({"b": 1})
        assert await seconds_to_hear_of_a_change(server, listener) < 1


async def test_a_missed_heartbeat_moves_a_stream(server, spare, network):
    async with open_client(server.url, spare.url) as client:
        listener = client.listen("a")
        await listener.receive()
        freeze(network, server.port)
        assert 15 <= await seconds_to_hear_of_a_change(server, listener) < 16


async def test_a_herd_stays_on_a_server_that_only_lost_its_requests(server, spare, network, mode):
    async def publish_in_vain(go):
        async with open_client(server.url, spare.url, mode=mode) as client:
            await client.listen("a").receive()
            await client.publish({"b": 1})
            await go.wait()
            with pytest.raises(SourceUnavailableError):
                await client.publish({"b": 2})
            await trio.sleep(5)

    go = trio.Event()
    async with trio.open_nursery() as herd:
        for _ in range(10):
            herd.start_soon(publish_in_vain, go)
        await trio.sleep(1)
        for connection in network.connections(server.port):
            connection.stall()
        go.set()
        await trio.sleep(8)
        assert network.connections(spare.port) == []


async def test_a_feed_stays_where_it_is_while_every_server_is_paused(server, spare, network, mode):
    async with open_client(server.url, spare.url, mode=mode) as client, client.lease(10):
        await client.listen("a").receive()
        freeze(network, server.port, spare.port)
        await trio.sleep(25)
        assert client.connected.value


async def test_healthy_heartbeats_cause_no_probes(server, spare, network):
    async with open_client(server.url, spare.url) as client:
        await client.listen("a").receive()
        made = []
        network.on_connect = made.append
        await trio.sleep(100)
    assert made == []


async def test_the_log_tells_a_lease_that_was_given_up_from_one_that_ended(server, network, caplog):
    async with open_client(server.url) as client:
        async with client.lease(10) as lease:
            await backend_of(server.host).revoke(lease.id)
            await lease.wait_lost()
        assert f"{lease.id} is lost, and its keys with it" in caplog.text
        async with client.lease(10) as lease:
            freeze(network, server.port)
            await lease.wait_lost()
        assert f"{lease.id} was not renewed in time, so its keys may expire" in caplog.text
