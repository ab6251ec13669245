"""What a server says when it is cut off from its source, or cannot serve at all."""

import pytest
import trio

from tests.support.serving import Restartable, ask, open_raw, read_batch, read_until, stream_request
from trio_longpoll import Limits, open_client, open_server
from trio_longpoll._core.source import backend_of


@pytest.fixture
async def origin(network, nursery, host):
    host.notify_changed({"a": 1})
    return await Restartable(nursery).start(host)


@pytest.fixture
async def relay(origin):
    async with open_client(origin.url) as upstream, open_server(upstream, port=0) as relay:
        await upstream.get("a")
        yield relay.url


async def test_a_cut_off_relay_is_healthy_but_not_ready(host, origin, relay):
    assert (await ask(relay, "GET", "/readyz")).status == 200
    await origin.stop()
    await trio.sleep(60)
    answer = await ask(relay, "GET", "/readyz")
    assert (answer.status, "cut off" in answer.detail) == (503, True)
    assert origin.url not in answer.detail
    assert (await ask(relay, "GET", "/healthz")).status == 200
    statistics = (await ask(relay, "GET", "/v1/statistics")).json
    assert statistics["stale_seconds"] > 50 and statistics["stale_reason"]
    seconds = b'trio_longpoll_stale_seconds{source="server"} %r' % statistics["stale_seconds"]
    assert seconds in (await ask(relay, "GET", "/metrics")).body

    await origin.start(host)
    await trio.sleep(60)
    assert (await ask(relay, "GET", "/readyz")).status == 200
    assert (await ask(relay, "GET", "/v1/statistics")).json["stale_seconds"] == 0


async def test_first_answers_say_that_they_are_stale(origin, relay):
    current = await ask(relay, "GET", "/v1/listen?key=a")
    assert "stale" not in current.json and "longpoll-stale" not in current.headers
    await origin.stop()
    await trio.sleep(60)
    answer = await ask(relay, "GET", "/v1/listen?key=a")
    batch = answer.json
    assert origin.url in batch.pop("stale_reason")
    assert batch == {**current.json, "stale": True, "stale_seconds": pytest.approx(60, abs=1)}
    assert answer.headers["longpoll-stale"] == "true"
    for key in ("a", "absent"):
        assert (await ask(relay, "GET", f"/v1/keys/{key}")).headers["longpoll-stale"] == "true"


async def test_a_stream_hears_when_its_relay_is_cut_off_and_when_it_is_back(host, origin, relay):
    async with open_raw(relay, stream_request()) as link:
        await read_batch(link)
        await origin.stop()
        batch = await read_batch(link)
        assert (batch["changed"], batch["stale"]) == ({}, True)
        await origin.start(host)
        assert "stale" not in await read_batch(link)


async def test_streams_and_polls_hear_of_it_under_either_server(host, url, nursery):
    freshness = backend_of(host).hub.freshness
    since = host.notify_changed({"a": 1})
    async with open_raw(url, stream_request()) as link:
        await read_until(link, b"}\n\n")
        freshness.mark_stale("cut off")
        await read_until(link, b'"stale":true}\n\n')
        host.notify_changed({"b": 2})
        assert b'"b"' in await read_until(link, b'"stale":true}\n\n')
    poll = await ask(url, "GET", f"/v1/listen?key=a&since={since}&wait=600", longpoll_stale="false")
    assert poll.json["stale"]


async def test_a_poll_waits_only_while_its_caller_is_right_about_staleness(network, host, nursery):
    async def cut_off():
        await trio.sleep(5)
        backend_of(host).hub.freshness.mark_stale("cut off")

    target = f"/v1/listen?key=a&since={host.notify_changed({'a': 1})}"
    async with open_server(host) as server:
        assert "stale" not in (await ask(server.url, "GET", target, longpoll_stale="true")).json
        assert trio.current_time() == 0
        nursery.start_soon(cut_off)
        assert (await ask(server.url, "GET", target, longpoll_stale="false")).json["stale"]
        assert trio.current_time() == 5
        assert (await ask(server.url, "GET", target, longpoll_stale="true")).json["stale"]
        assert trio.current_time() > 30


async def test_an_event_source_is_turned_away_with_a_stream_that_ends(network):
    async with open_client("http://127.0.0.1:1") as upstream, open_server(upstream) as relay:
        accept = {"accept": "text/event-stream"}
        answer = await ask(relay.url, "GET", "/v1/listen?key=a", **accept)
        assert (answer.status, answer.headers["content-type"]) == (200, "text/event-stream")
        retry, comment = answer.body.decode().strip().splitlines()
        assert retry.startswith("retry: ")
        assert comment == ": unavailable: this server has not yet synced with its own source"
        body = {"keys": {"a": None}}
        assert (await ask(relay.url, "POST", "/v1/listen", body, **accept)).status == 503
        assert (await ask(relay.url, "GET", "/v1/listen", **accept)).status == 400
        assert (await ask(relay.url, "GET", "/readyz")).status == 503


async def test_so_is_one_past_the_limit_on_connections(network, host):
    options = {"limits": Limits(max_connections=1), "allow_origins": ["https://app.test"]}
    async with (
        open_server(host, **options) as server,
        open_raw(server.url, stream_request()) as link,
    ):
        await read_batch(link)
        headers = {"accept": "text/event-stream", "origin": "https://app.test"}
        answer = await ask(server.url, "GET", "/v1/listen?key=a", **headers)
    assert (answer.status, b"max_connections" in answer.body) == (200, True)
    assert answer.headers["access-control-allow-origin"] == "https://app.test"
