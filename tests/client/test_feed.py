"""One feed for all of a client's listeners."""

import ssl

import pytest
import trio

from tests.support.batches import is_idle, values
from tests.support.memory import living_objects, living_tasks
from tests.support.serving import Restartable, open_served
from tests.support.soak import SOAK
from trio_longpoll import LimitError, Limits, SourceUnavailableError, open_client
from trio_longpoll._http.server import ServerSettings, open_http_server


async def test_listeners_opened_in_turn_share_one_feed_at_a_steady_cost(server, mode, network):
    fifth = 1000 if SOAK else 200
    server.host.notify_changed({f"key/{index:04}": index for index in range(5 * fifth)})
    connections = []
    network.on_connect = connections.append
    traffic = []
    async with open_client(server.url, mode=mode) as client:
        for index in range(5 * fifth):
            key = f"key/{index:04}"
            assert values(await client.listen(key).receive()) == {key: index}
            if (index + 1) % fifth == 0:
                traffic.append(sum(each.up.total + each.down.total for each in connections))
        assert server.host.statistics().listeners == 1
        assert len(connections) <= 4
    assert traffic[4] - traffic[3] < 1.1 * traffic[0]


async def test_a_listener_that_waits_for_its_keys_holds_up_no_other(server, network):
    async with open_client(server.url, mode="stream") as client:
        steady, growing = client.listen("a"), client.listen("a")
        await steady.receive()
        await growing.receive()
        network.on_connect = lambda connection: connection.stall()
        growing.add("b")
        server.host.notify_changed({"a": 1, "b": 1})
        assert values(await steady.receive()) == {"a": 1}
        assert is_idle(growing)
        network.on_connect = None
        assert values(await growing.receive()) == {"a": 1, "b": 1}


async def test_the_feed_reopens_if_another_server_gets_its_change(server, mode, network, nursery):
    other = await Restartable(nursery, 7001).start(server.host)
    server.host.notify_changed({"a": 1, "b": 2})
    async with open_client(server.url, mode=mode) as client:
        listener = client.listen("a")
        await listener.receive()
        await trio.sleep(1)
        network.acceptors[server.port], first = (
            network.acceptors[other.port],
            network.acceptors[server.port],
        )
        listener.add("b")
        with trio.fail_after(0.1):
            assert values(await listener.receive()) == {"b": 2}
        assert client.statistics().reconnects == 0
        network.acceptors[server.port] = first


async def test_keys_that_no_one_watches_leave_the_feed_and_the_client(server, mode):
    host = server.host
    host.notify_changed({"a": 1, "p/x": 1, "p/y": 1})
    async with open_client(server.url, mode=mode) as client:
        async with client.listen("a", prefixes=["p/"]) as listener:
            await listener.receive()
            inner = client.listen("p/x")
            await inner.receive()
        await trio.sleep(2)
        assert client.statistics().keys == 1
        sent = host.statistics().updates_sent
        host.notify_changed({"p/y": 2}, remove=["a", "p/x"])
        assert (await inner.receive()).removed == {"p/x"}
        assert host.statistics().updates_sent == sent + 1
        assert values(await client.get("a", prefixes=["p/"])) == {"p/y": 2}


async def test_polls_that_time_out_resend_nothing(server):
    server.host.notify_changed({"a": 1, "p/x": 1})
    async with open_client(server.url, mode="poll") as client:
        listener = client.listen("a", "absent", prefixes=["p/"])
        await listener.receive()
        await trio.sleep(300)
        assert server.host.statistics().batches_sent > 15
        assert server.host.statistics().updates_sent == 2
        assert is_idle(listener)


async def test_cancelled_polls_leave_nothing_on_either_side(server, mode):
    async def poll(keys):
        for key in keys:
            with trio.move_on_after(0.01):
                await client.listen_for_change({f"key {key}": None})
        await trio.sleep(2)

    async with open_client(server.url, mode=mode) as client:
        await poll(range(10))
        tasks, objects = living_tasks(), living_objects()
        await poll(range(10, 300))
        assert living_objects() <= objects + 10
        assert living_tasks() <= tasks + 1
        assert (client.statistics().listeners, server.host.statistics().listeners) == (0, 1)


async def test_a_new_client_resumes_a_cursor_of_an_old_one(server, mode):
    cursor = server.host.notify_changed({"p/a": 1, "p/b": 1, "p/c": 1})
    server.host.notify_changed({"p/a": 2}, remove=["p/b"])
    async with open_client(server.url, mode=mode) as client:
        await client.get("something else")
        batch = await client.listen(prefixes=["p/"], since=cursor).receive()
    assert (values(batch), batch.removed, batch.reset) == ({"p/a": 2}, {"p/b"}, False)


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        (["x" * 21], "max_key_bytes"),
        (list("cdefghijklm"), "max_keys"),
        (["big"], "max_batch_bytes"),
    ],
)
async def test_a_listener_past_a_limit_fails_alone(network, host, mode, keys, limit):
    host.notify_changed({"big": "x" * 5000, "b": 1})
    limits = {"limits": Limits(max_key_bytes=20, max_keys=10)}
    async with open_served(host, limits, mode=mode, max_batch_bytes=2000) as client:
        earlier = client.listen("a")
        await earlier.receive()
        beside, greedy = client.listen("b"), client.listen(*keys)
        with pytest.raises(LimitError, match=limit):
            await greedy.receive()
        assert values(await beside.receive()) == {"b": 1}
        host.notify_changed({"a": 1})
        assert values(await earlier.receive()) == {"a": 1}


async def test_a_change_too_large_for_the_client_is_an_error_not_a_loop(network, host, mode):
    async with open_served(host, mode=mode, max_batch_bytes=2000) as client:
        listener = client.listen("a")
        await listener.receive()
        host.notify_changed({"a": "x" * 5000})
        with pytest.raises(LimitError, match="max_batch_bytes"):
            await listener.receive()


async def test_a_state_of_100_mb_syncs(host, mode):
    host.notify_changed({f"p/{index}": f"{index:04}" * 25_000 for index in range(1000)})
    async with open_served(host, mode=mode, timeout=60) as client:
        batch = await client.get(prefixes=["p/"])
    assert sum(len(update.value) for update in batch.changed.values()) == 100_000_000
    assert batch.changed["p/999"].value.startswith("0999")


@pytest.mark.parametrize(
    ("status", "content_type", "body", "maybe_applied"),
    [
        (200, b"text/html", b"<h1>Sign in to the Wi-Fi</h1>", True),
        (200, b"application/json", b"[" * 100_000, True),
        (200, b"text/event-stream", b'data: {"snapshot_id": "no id"}\n\n', True),
        (404, b"text/html", b"Not here", False),
        (502, b"text/html", b"Bad gateway", True),
        (503, b"application/problem+json", b"{", True),
    ],
    ids=["portal", "deep", "bad id", "404", "502", "bad problem"],
)
async def test_something_else_at_the_url_gives_clear_errors_and_slow_retries(
    network, mode, status, content_type, body, maybe_applied
):
    async def answer(exchange):
        await exchange.respond(status, [(b"content-type", content_type)], body)

    async with (
        open_http_server(answer, "127.0.0.1", 80, ServerSettings()),
        open_client("http://127.0.0.1", mode=mode) as client,
    ):
        with pytest.raises(SourceUnavailableError, match=r"http://127\.0\.0\.1"):
            await client.get("a")
        with pytest.raises(SourceUnavailableError) as caught:
            await client.publish({"a": 1})
        assert caught.value.maybe_applied == maybe_applied
        await trio.sleep(60)
        assert len(network.attempts) < 40


@pytest.mark.parametrize(
    ("urls", "options", "cause"),
    [
        (["127.0.0.1:7411"], {}, "needs the scheme.*'http://127.0.0.1:7411'"),
        (["ws://127.0.0.1"], {}, "needs the scheme"),
        (["http://"], {}, "no valid host"),
        (["http://127.0.0.1:port"], {}, "malformed"),
        (["http://me:secret@127.0.0.1"], {}, "must not hold credentials"),
        (["http://127.0.0.1/?a=b"], {}, "query"),
        ([["http://127.0.0.1"]], {}, "must be a string"),
        ([], {}, "needs a URL"),
        (["http://127.0.0.1"], {"mode": "push"}, "mode"),
        (["http://127.0.0.1"], {"token": "a\nb"}, "token must be printable"),
        (["http://127.0.0.1"], {"token": b"a"}, "token must be a string"),
        (["http://127.0.0.1"], {"timeout": 0}, "timeout"),
        (["http://127.0.0.1"], {"max_batch_bytes": 0}, "max_batch_bytes"),
        (["https://127.0.0.1"], {"ssl_context": True}, "ssl_context"),
        (["http://127.0.0.1"], {"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, "https"),
    ],
)
async def test_bad_arguments_name_their_cause(network, urls, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        await open_client(*urls, **options).__aenter__()
    assert not network.attempts
