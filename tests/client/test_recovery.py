"""What a client does when the network or the server fails, on a virtual clock."""

import logging
from collections import Counter

import pytest
import trio
import trio.testing

from tests.support.batches import is_idle, values
from tests.support.serving import Restartable, ask
from trio_longpoll import AuthError, ConflictError, SourceUnavailableError, open_client, open_server
from trio_longpoll._core.source import backend_of


async def test_a_restarted_host_at_the_same_count_gives_only_real_differences(server, mode):
    before = {"a": 1, "zero": 0, "same": {"x": [1]}, "p/gone": 1, "p/same": 1, "gone": 1}
    after = {"a": 2, "zero": False, "same": {"x": [1]}, "p/new": 1, "p/same": 1, "other": 1}
    await server.stop()
    await server.start(state=before)
    async with open_client(server.url, mode=mode) as client:
        listener = client.listen("a", "zero", "same", "gone", "never", prefixes=["p/"])
        unaffected = client.listen("same")
        await listener.receive()
        await unaffected.receive()
        await server.stop()
        await server.start(state=after)

        batch = await listener.receive()
        assert batch.reset
        assert values(batch) == {"a": 2, "zero": False, "p/new": 1}
        assert batch.removed == {"gone", "p/gone"}
        empty = await unaffected.receive()
        assert (empty.reset, values(empty)) == (True, {})

        same = (await client.get("same")).changed["same"]
        await client.publish({"same": 2}, expect={"same": same.snapshot_id})
        await trio.sleep(300)
        assert (client.statistics().resyncs, client.statistics().reconnects) == (1, 1)


async def test_ten_minutes_away_keeps_the_state_and_catches_up(server, host, mode, network, caplog):
    await server.stop()
    await server.start(host)
    host.notify_changed({"a": 1, "b": 1})
    async with open_client(server.url, mode=mode) as client:
        listener = client.listen("a", "b")
        await listener.receive()
        await server.stop()
        await trio.sleep(600)
        assert not client.connected.value
        assert is_idle(listener)
        assert (
            values(await client.get("a")) == values(await client.listen("a").receive()) == {"a": 1}
        )
        with pytest.raises(SourceUnavailableError, match="refused"):
            await client.get("not watched")
        assert len(network.attempts) < 200
        assert sum(record.levelno >= logging.WARNING for record in caplog.records) == 1

        host.notify_changed({"a": 2}, remove=["b"])
        await server.start(host)
        with trio.fail_after(10):
            batch = await listener.receive()
        assert (values(batch), batch.removed, batch.reset) == ({"a": 2}, {"b"}, False)
        assert client.connected.value


async def test_a_removal_is_delivered_although_its_history_is_lost(server, mode, network):
    host = server.host
    host.notify_changed({"p/gone": 1, "p/kept": 1, "gone": 1})
    async with open_client(server.url, mode=mode) as client:
        listener = client.listen("gone", prefixes=["p/"])
        await listener.receive()
        network.refusing.add(server.port)
        network.cut()
        await client.connected.wait_value(False)
        host.notify_changed(dict.fromkeys(map(str, range(3000))), remove=["p/gone", "gone"])
        host.notify_changed(remove=map(str, range(3000)))
        network.refusing.clear()
        batch = await listener.receive()
        assert (values(batch), batch.removed, batch.reset) == ({}, {"p/gone", "gone"}, True)


async def test_an_idle_client_keeps_its_cursor_fresh(server, mode, network):
    async with open_client(server.url, mode=mode) as client:
        listener = client.listen(prefixes=["quiet/"])
        await listener.receive()
        await trio.sleep(1)
        server.host.notify_changed(dict.fromkeys(map(str, range(3000))))
        server.host.notify_changed(remove=map(str, range(3000)))
        await trio.sleep(25)
        network.cut()
        await trio.sleep(25)
        assert client.statistics().reconnects == 1
        assert is_idle(listener)


async def test_both_ends_notice_a_peer_that_goes_silent(server, mode, network):
    async with open_client(server.url, mode=mode) as client:
        await client.listen("a").receive()
        await trio.sleep(105)
        assert (client.statistics().reconnects, server.host.statistics().listeners) == (0, 1)
        network.refusing.add(server.port)
        for connection in network.connections():
            connection.stall()
        await trio.sleep(31)
        assert not client.connected.value
        assert server.host.statistics().listeners == 0


async def test_a_batch_that_is_cut_short_is_not_applied_and_comes_again(server, mode, network):
    change = {"a": "x" * 1000, "b": "y" * 1000}
    async with open_client(server.url, mode=mode) as client:
        listener = client.listen("a", "b")
        await listener.receive()
        await trio.sleep(1)
        network.refusing.add(server.port)
        for connection in network.connections():
            connection.down.tap = lambda data: data[:1500]
        server.host.notify_changed(change)
        await trio.sleep(1)
        network.cut()
        await client.connected.wait_value(False)
        assert is_idle(listener)
        assert client.statistics().keys == 0
        network.refusing.clear()
        assert values(await listener.receive()) == change


async def test_a_thousand_clients_do_not_come_back_at_once(server, network):
    async def run(task_status):
        async with open_client(server.url) as client:
            task_status.started(client)
            await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        clients = [await nursery.start(run) for _ in range(1000)]
        await trio.sleep(1)
        network.attempts.clear()
        await server.stop()
        await trio.sleep(2)
        by_moment = Counter(round(time, 2) for time, _ in network.attempts)
        assert len(network.attempts) > 2000
        assert max(by_moment.values()) < 100
        await server.start()
        await trio.sleep(8)
        assert all(client.connected.value for client in clients)
        nursery.cancel_scope.cancel()


async def test_a_server_that_drops_each_caller_does_not_reset_the_backoff(server, network, nursery):
    async def cut_soon(connection):
        await trio.sleep(0.01)
        connection.cut()

    network.on_connect = lambda connection: nursery.start_soon(cut_soon, connection)
    async with open_client(server.url) as client:
        await trio.sleep(100)
        assert 10 < client.statistics().reconnects < 45
        network.on_connect = None
        await trio.sleep(30)
        network.cut()
        await client.connected.wait_value(False)
        with trio.fail_after(0.51):
            await client.connected.wait_value(True)


async def test_a_wrong_token_reaches_the_application_with_no_retry(network, nursery, mode):
    server = await Restartable(nursery, token="right").start()
    async with open_client(server.url, token="wrong", mode=mode) as client:
        for call in (
            client.listen("a").receive,
            lambda: client.get("a"),
            lambda: client.connected.wait_value(True),
        ):
            with pytest.raises(AuthError, match="401"):
                await call()
        await trio.sleep(100)
        assert len(network.attempts) == 1
        with pytest.raises(AuthError):
            await client.publish({"a": 1})


async def test_a_wrong_token_ends_the_block_if_no_one_has_heard(network, nursery, mode):
    server = await Restartable(nursery, token="right").start()
    with pytest.raises(AuthError):  # noqa: PT012
        async with open_client(server.url, token="wrong", mode=mode) as client:
            await trio.sleep(10)
            assert not client.connected.value


async def test_leaving_the_block_frees_the_servers_listener_at_once(server, mode, network):
    async with open_client(server.url, mode=mode) as client:
        await client.listen("a").receive()
        await trio.sleep(1)
        assert server.host.statistics().listeners == 1
    assert trio.current_time() == 1
    await trio.sleep(0.001)
    assert (server.host.statistics().listeners, network.connections()) == (0, [])
    assert not client.connected.value


async def test_a_server_that_shuts_down_says_so_and_ends_at_once(server, mode, caplog):
    async with open_client(server.url, mode=mode) as client:
        await client.listen("a").receive()
        await trio.sleep(1)
        await server.stop()
        await client.connected.wait_value(False)
        assert trio.current_time() == 1
        assert {"stream": "to reconnect", "poll": "shutting down"}[mode] in caplog.text


async def test_failover_to_a_server_that_lags_takes_no_key_back(server, network, nursery, mode):
    host = server.host
    host.notify_changed({"a": 1})
    direct = await Restartable(nursery, 7001).start(host)
    async with open_client(server.url) as upstream, open_server(upstream, port=7002) as relay:
        await upstream.connected.wait_value(True)
        network.refusing.add(server.port)
        network.cut(server.port)
        async with open_client(direct.url, relay.url, mode=mode) as client:
            seen = host.notify_changed({"a": 2})
            listener = client.listen("a")
            assert values(await listener.receive()) == {"a": 2}
            await direct.stop()
            await trio.sleep(60)
            assert is_idle(listener)
            assert not client.connected.value
            answer = await ask(relay.url, "GET", f"/v1/listen?key=a&since={seen}")
            assert (answer.status, "behind" in answer.detail) == (503, True)

            host.notify_changed({"a": 3})
            network.refusing.clear()
            batch = await listener.receive()
            assert (values(batch), batch.reset) == ({"a": 3}, False)


async def test_dead_urls_are_passed_over_at_once(server, mode):
    async with open_client(
        "http://[::1]:1", "http://localhost:2/x", server.url, mode=mode
    ) as client:
        await client.publish({"a": 1})
        assert values(await client.get("a")) == {"a": 1}
    assert trio.current_time() == 0


async def test_a_publish_whose_reply_is_lost_is_not_sent_again(server, network, nursery):
    second = await Restartable(nursery, 7001).start(server.host)

    def lose_reply(connection):
        def cut(data):
            connection.cut()
            return b""

        connection.down.tap = cut

    async with open_client(server.url, second.url) as client:
        await client.connected.wait_value(True)
        network.on_connect = lose_reply
        with pytest.raises(SourceUnavailableError, match="unknown") as caught:
            await client.publish({"a": "first"})
        assert caught.value.maybe_applied
        network.on_connect = None
        server.host.notify_changed({"a": "later"})
        await trio.sleep(60)
        assert values(await client.get("a")) == {"a": "later"}
        assert server.host.statistics().publishes == 2


async def test_a_publish_fails_in_bounded_time_and_says_if_it_may_have_applied(server, network):
    async with open_client(server.url) as client:
        await client.connected.wait_value(True)
        network.on_connect = lambda connection: connection.stall()
        with trio.fail_after(5.01), pytest.raises(SourceUnavailableError) as silent:
            await client.publish({"a": 1})
        await server.stop()
        with trio.fail_after(5), pytest.raises(SourceUnavailableError, match="refused") as away:
            await client.publish({"a": 1})
    assert (silent.value.maybe_applied, away.value.maybe_applied) == (True, False)


async def test_a_publish_rides_out_a_quick_restart(server, nursery):
    async def start_later():
        await trio.sleep(1)
        await server.start()

    async with open_client(server.url) as client:
        await client.publish({"a": 1})
        await server.stop()
        nursery.start_soon(start_later)
        await client.publish({"a": 2})
        assert values(await client.get("a")) == {"a": 2}


async def test_get_never_answers_from_before_the_clients_own_write(server, network):
    server.host.notify_changed({"a": 1})
    async with open_client(server.url, mode="stream") as client:
        await client.listen("a").receive()
        network.connections()[0].stall()
        await client.publish({"a": 2})
        await server.stop()
        await trio.sleep(60)
        with pytest.raises(SourceUnavailableError):
            await client.get("a")


async def test_a_holder_learns_at_once_that_a_restart_lost_its_lease(server):
    async with open_client(server.url) as client, client.lease(600) as lease:
        await client.connected.wait_value(True)
        await server.stop()
        await server.start()
        with trio.fail_after(1):
            await lease.wait_lost()


async def test_a_holder_that_is_cut_off_gives_up_no_later_than_the_host(server, network):
    async with open_client(server.url) as client, client.lease(9) as lease:
        await client.publish({"a": 1}, lease=lease)
        network.refusing.add(server.port)
        network.cut()
        await trio.sleep(4)
        network.refusing.clear()
        await trio.sleep(60)
        assert not lease.lost

        listener = server.host.listen("a")
        await listener.receive()
        network.refusing.add(server.port)
        network.cut()
        assert (await listener.receive()).removed == {"a"}
        await trio.testing.wait_all_tasks_blocked()
        assert lease.lost


async def test_a_lease_is_renewed_through_another_server_if_one_is_silent(server, network, nursery):
    second = await Restartable(nursery, 7001).start(server.host)
    async with open_client(server.url, second.url) as client, client.lease(6) as lease:
        network.on_connect = lambda each: each.stall(each.port == server.port)
        for connection in network.connections(server.port):
            connection.stall()
        await trio.sleep(60)
        assert not lease.lost


async def test_auto_polls_while_streams_are_held_back_and_streams_again_after(server, network):
    holding = True
    requests = Counter()

    def proxy(connection):
        def up(data):
            if data.startswith(b"POST"):
                streams = b"text/event-stream" in data
                requests["stream" if streams else "poll"] += 1
                connection.down.stalled = streams and holding
            return data

        connection.up.tap = up

    network.on_connect = proxy
    async with open_client(server.url) as client:
        listener = client.listen("a")
        with trio.fail_after(2.1):
            await listener.receive()
        for count in range(5):
            await trio.sleep(20)
            server.host.notify_changed({"a": count})
            with trio.fail_after(0.1):
                assert values(await listener.receive()) == {"a": count}
        holding = False
        await trio.sleep(1000)
        requests.clear()
        for count in range(3):
            server.host.notify_changed({"a": count})
            await listener.receive()
        assert not requests
        assert client.statistics().reconnects == 0


async def test_a_proxy_may_change_the_case_of_a_media_type(server, mode, network):
    def shout(data):
        return data.replace(b"application/", b"Application/").replace(b"text/", b"Text/")

    network.on_connect = lambda connection: setattr(connection.down, "tap", shout)
    async with open_client(server.url, mode=mode) as client:
        await client.publish({"a": 1})
        assert values(await client.get("a")) == {"a": 1}
        with pytest.raises(ConflictError):
            await client.publish({"a": 2}, expect={"a": None})


async def test_a_stream_round_that_is_confirmed_twice_ends_nothing(server, network):
    def answer_as_for_a_poll(data):
        if not data.startswith(b"HTTP/1.1 202"):
            return data
        body = b'{"snapshot_id": "%b"}' % backend_of(server.host).hub.changes.snapshot_id.encode()
        patches[0].stalled = True
        return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)

    def meddle(connection):
        patches.append(connection.down)
        connection.down.tap = answer_as_for_a_poll

    patches = []
    server.host.notify_changed({"b": 1})
    async with open_client(server.url, mode="stream") as client:
        listener = client.listen("a")
        await listener.receive()
        network.on_connect = meddle
        listener.add("b")
        assert values(await listener.receive()) == {"b": 1}
        patches[0].stalled = False
        patches[0].lot.unpark_all()
        await trio.sleep(10)
        assert client.connected.value


async def test_get_through_a_relay_sees_a_write_to_a_host_that_has_restarted(
    server, mode, network, nursery
):
    async def release(connection):
        await trio.sleep(0.3)
        connection.stall(False)

    def delay_feeds(connection):
        def tap(data):
            if connection.port == server.port and data.startswith(b"POST /v1/listen"):
                connection.stall()
                nursery.start_soon(release, connection)
            return data

        connection.up.tap = tap

    async with open_client(server.url, mode=mode) as upstream:
        relay = await Restartable(nursery, port=7412).start(upstream)
        async with open_client(relay.url, mode=mode) as client:
            await client.publish({"a": "old"})
            listener = client.listen("a")
            await listener.receive()
            await server.stop()
            await trio.sleep(60)  # The relay now waits long between its attempts.
            await server.start()
            network.on_connect = delay_feeds
            await client.publish({"a": "new"})
            assert values(await client.get("a")) == {"a": "new"}
        await relay.stop()


async def test_get_does_not_settle_for_the_last_state_once_a_server_has_answered(
    server, mode, host
):
    await server.stop()
    await server.start(host)
    async with open_client(server.url, mode=mode) as client:
        await client.listen("a").receive()
        await server.stop()
        await trio.sleep(60)
        host.notify_changed({"a": 1})
        await server.start(host)
        await client.publish({"other": 1})
        assert values(await client.get("a")) == {"a": 1}


async def test_get_waits_for_its_own_write_when_a_reset_stops_short_of_it(server, network):
    """The write reaches a new host, and the relay answers from just before it."""
    async with (
        open_client(server.url, mode="stream") as upstream,
        open_server(upstream, port=7412) as relay,
        open_client(relay.url, mode="stream") as client,
    ):
        await client.listen("a").receive()
        (feed,) = network.connections(7412)
        feed.stall()
        await server.stop()
        await server.start()
        await trio.sleep(2)
        (relayed,) = network.connections(server.port)
        relayed.stall()
        await client.publish({"a": 1})

        async def release():
            for connection in (feed, relayed):
                await trio.sleep(0.3)
                connection.stall(False)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(release)
            assert values(await client.get("a")) == {"a": 1}
