"""Polls, streams and feeds as the server times them, on a virtual clock."""

from collections import UserDict
from contextlib import AsyncExitStack

import msgspec
import pytest
import trio

from tests.support.batches import values
from tests.support.memory import allocations
from tests.support.serving import Restartable, ask, open_raw, open_served, read_until
from trio_longpoll import AuthError, SourceUnavailableError, open_client, open_host, open_server
from trio_longpoll._core.state.snapshots import format_id, parse_id

FEED = "0123456789abcdef"
STREAM = b"GET /v1/listen?prefix= HTTP/1.1\r\nHost: localhost\r\nAccept: text/event-stream\r\n\r\n"


@pytest.fixture
async def url(network, host):
    async with open_server(host) as server:
        yield server.url


def named_stream(**fields):
    body = msgspec.json.encode({"feed": FEED, **fields})
    head = b"POST /v1/listen HTTP/1.1\r\nHost: localhost\r\nAccept: text/event-stream\r\n"
    return head + b"Content-Length: %d\r\n\r\n" % len(body) + body


async def test_polls_time_out_spread_over_a_sixteenth_with_a_fresh_id(host, url):
    since = host.notify_changed({"a": 1})
    ends = []

    async def poll():
        answer = await ask(url, "GET", f"/v1/listen?key=a&since={since}&wait=160")
        assert (answer.json["changed"], answer.json["snapshot_id"]) == ({}, fresh)
        ends.append(trio.current_time())

    async with trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(poll)
        await trio.sleep(1)
        fresh = host.notify_changed({"other": 1})
    assert 150 <= min(ends) < 153 and 157 < max(ends) <= 160
    await trio.sleep(0.001)
    assert host.statistics().listeners == 0


@pytest.mark.parametrize("cursor", ["garbage", "0123456789ab-5"])
async def test_a_foreign_cursor_gives_one_resync_and_no_loop(host, url, cursor):
    host.notify_changed({"p/a": 1})
    first = (await ask(url, "GET", f"/v1/listen?prefix=p/&key=absent&since={cursor}")).json
    assert (first["reset"], first["complete"], list(first["changed"])) == (True, ["p/"], ["p/a"])
    second = await ask(url, "GET", f"/v1/listen?prefix=p/&key=absent&since={first['snapshot_id']}")
    assert not second.json["reset"]
    assert trio.current_time() > 28


async def test_heartbeats_carry_the_newest_id(host, url):
    async with open_raw(url, STREAM.replace(b"prefix=", b"key=a")) as link:
        await read_until(link, b"}\n\n")
        fresh = host.notify_changed({"other": 1})
        assert await link.receive_some() == f": heartbeat\nid: {fresh}\n\n".encode()
        assert trio.current_time() == 10


async def test_a_caller_that_stops_reading_costs_one_batch_and_delays_no_one(host, url):
    async with open_raw(url, STREAM), open_client(url) as client:
        listener = client.listen("a")
        await listener.receive()
        with allocations() as grown:
            for count in range(100):
                host.notify_changed({"a": f"{count:04}" * 25_000})
                assert values(await listener.receive())["a"].startswith(f"{count:04}")
            assert grown() < 2_000_000
        assert (trio.current_time(), host.statistics().listeners) == (0, 2)
        await trio.sleep(31)
        assert host.statistics().listeners == 1


async def test_a_value_is_encoded_when_it_is_published_and_for_no_caller_again(host, url):
    encodings = []

    class Watched(UserDict):
        def keys(self):
            encodings.append(1)
            return super().keys()

    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(ask, url, "GET", "/v1/listen?key=a")
        async with open_raw(url, STREAM) as one, open_raw(url, STREAM) as two:
            await trio.sleep(1)
            host.notify_changed({"a": Watched(x=1)})
            at_publish = len(encodings)
            await read_until(one, b'"x":1')
            await read_until(two, b'"x":1')
    assert len(encodings) == at_publish > 0


async def test_a_change_wakes_one_task_for_all_idle_streams(host, url):
    class Steps(trio.abc.Instrument):
        def before_task_step(self, task):
            woken.add(task)

    woken = set()
    async with AsyncExitStack() as stack:
        links = [await stack.enter_async_context(open_raw(url, STREAM)) for _ in range(20)]
        await trio.sleep(1)
        trio.lowlevel.add_instrument(Steps())
        host.notify_changed({"a": "new"})
        for link in links:
            await read_until(link, b'"new"')
        assert len(woken - {trio.lowlevel.current_task()}) == 1


async def test_a_stream_rung_at_its_heartbeat_still_writes_for_the_others(host, url):
    async with open_raw(url, STREAM):
        await trio.sleep(1)
        async with open_raw(url, STREAM) as second:
            for heartbeat in range(10, 300, 10):  # Trio runs either task first.
                await trio.sleep_until(heartbeat)
                host.notify_changed({"a": f"at {heartbeat}"})
                await read_until(second, b'"at %d"' % heartbeat)
                assert trio.current_time() == heartbeat


async def test_a_round_changes_a_stream_and_is_answered_on_it(host, url):
    held = host.notify_changed({"a": 1, "gone": 1, "p/x": 1, "p/old": 1})
    removal = host.notify_changed(remove=["gone", "p/old"])
    async with open_raw(url, named_stream(keys={"a": None}, history=True)) as link:
        await read_until(link, b"}\n\n")
        assert (await ask(url, "POST", "/v1/listen", {"feed": FEED})).status == 409
        add = {"keys": {"gone": held}, "prefixes": {"p/": None}}
        change = {"round": 7, "add": add, "discard": {"keys": ["a"]}}
        assert (await ask(url, "PATCH", f"/v1/feeds/{FEED}", change)).status == 202
        batch = msgspec.json.decode((await read_until(link, b"}\n\n")).partition(b"data: ")[2])
        assert (batch["round"], list(batch["changed"]), batch["removed"]) == (7, ["p/x"], ["gone"])
        assert batch["history"]["removed"] == {"p/old": removal}

        host.notify_changed({"a": 2, "p/x": 2})
        batch = msgspec.json.decode((await read_until(link, b"}\n\n")).partition(b"data: ")[2])
        assert ("round" in batch, list(batch["changed"])) == (False, ["p/x"])


@pytest.mark.parametrize(("catches_up", "statuses"), [(True, [200, 200]), (False, [503, 404])])
async def test_a_poll_whose_time_is_up_waits_briefly_for_its_round(host, url, catches_up, statuses):
    held = host.notify_changed({"a": 1})
    life, position = parse_id(held)
    poll = {"feed": FEED, "keys": {"a": held}, "wait": 8}
    change = {"round": 1, "add": {"keys": {"b": format_id(life, position + 1)}}}
    answers = {}

    async def send(method, *request):
        answers[method] = await ask(url, method, *request)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send, "POST", "/v1/listen", poll)
        await trio.sleep(1)
        nursery.start_soon(send, "PATCH", f"/v1/feeds/{FEED}", change)
        await trio.sleep_until(8.25)
        assert not answers
        if catches_up:
            host.notify_changed({"other": 1})
    assert [answers["POST"].status, answers["PATCH"].status] == statuses
    assert trio.current_time() <= 9


async def test_a_relay_that_has_not_synced_says_so_rather_than_seem_empty(network, nursery):
    origin = Restartable(nursery)
    async with open_client(origin.url) as upstream, open_server(upstream, port=0) as relay:
        for target in ("/healthz", "/v1/listen?prefix=", "/v1/keys/a"):
            assert (await ask(relay.url, "GET", target)).status == 503
        async with open_client(relay.url) as client:
            with pytest.raises(SourceUnavailableError) as caught:
                await client.publish({"a": 2})
            assert not caught.value.maybe_applied
            await origin.start(state={"a": 1})
            assert values(await client.listen("a").receive()) == {"a": 1}
        assert (await ask(relay.url, "GET", "/healthz")).status == 200
        await origin.stop()
        assert (await ask(relay.url, "GET", "/v1/keys/a")).json == 1


@pytest.mark.parametrize("mode", ["stream", "poll"])
async def test_relays_keep_ids_and_pass_a_reset_on_as_its_differences(network, nursery, mode):
    origin = await Restartable(nursery).start(state={"same": 1, "gone": 1})
    async with (
        open_client(origin.url, mode=mode) as first,
        open_served(first, mode=mode) as second,
        open_served(second, mode=mode) as client,
    ):
        listener = client.listen(prefixes=[""])
        assert await listener.receive() == await origin.host.get(prefixes=[""])
        await origin.stop()
        await origin.start(state={"new": 1, "same": 1})
        batch = await listener.receive()
        assert (values(batch), batch.removed, batch.reset) == ({"new": 1}, {"gone"}, True)
        assert await client.get(prefixes=[""]) == await origin.host.get(prefixes=[""])


async def test_a_client_moves_to_a_relay_that_started_later_without_a_reset(network, nursery, host):
    origin = await Restartable(nursery).start(host)
    direct = await Restartable(nursery, 7001).start(host)
    host.notify_changed({"p/a": 1, "p/b": 1})
    async with open_client(direct.url, "http://127.0.0.1:7002") as client:
        listener = client.listen(prefixes=["p/"])
        await listener.receive()
        await direct.stop()
        host.notify_changed(remove=["p/b"])
        async with open_client(origin.url) as upstream, open_server(upstream, port=7002):
            batch = await listener.receive()
    assert (values(batch), batch.removed, batch.reset) == ({}, {"p/b"}, False)


async def test_a_relay_whose_token_is_refused_fails_its_block(network, nursery):
    origin = await Restartable(nursery, token="writer", read_token="reader").start()
    async with (
        open_client(origin.url, token="reader") as upstream,
        open_served(upstream, {"allow_anonymous": True}) as client,
    ):
        with pytest.raises(AuthError, match="its own source"):
            await client.publish({"a": 1})
    with pytest.raises(AuthError):
        async with open_client(origin.url) as upstream, open_server(upstream, port=0):
            await trio.sleep_forever()


async def test_a_server_that_outlives_its_source_answers_503(network, nursery):
    server = Restartable(nursery)
    async with open_host() as host:
        await server.start(host)
    for method, target in (
        ("GET", "/healthz"),
        ("GET", "/v1/listen?key=a"),
        ("DELETE", "/v1/keys/a"),
    ):
        assert (await ask(server.url, method, target)).status == 503


async def test_a_cancelled_server_still_says_goodbye(network, host, nursery):
    async def serve(task_status):
        with trio.CancelScope() as scope:
            async with open_server(host) as server:
                task_status.started((server.url, scope))
                await trio.sleep_forever()

    url, scope = await nursery.start(serve)
    async with open_raw(url, STREAM) as link:
        await read_until(link, b"}\n\n")
        scope.cancel()
        assert await read_until(link) == b"event: shutdown\ndata: {}\n\n"
    assert trio.current_time() == 0
