"""Servers that are silent, slow or busy: whom a client waits for, and whom it leaves."""

from itertools import pairwise

import pytest
import trio

from tests.support.batches import values
from tests.support.serving import Restartable, read_until
from trio_longpoll import LimitError, SourceUnavailableError, open_client
from trio_longpoll._client import interest
from trio_longpoll._core.tasks.nursery import open_hidden_nursery

any_mode = pytest.mark.parametrize("mode", ["auto", "stream", "poll"])

URL = "http://127.0.0.1:80"
BATCH = b'{"snapshot_id":"x-1","changed":{"a":{"value":1,"snapshot_id":"x-1"}}}'


async def silent_urls(network, count):
    """Ports that accept connections and never answer."""
    for port in range(1, count + 1):
        await network.listen("127.0.0.1", port)
    return [f"http://127.0.0.1:{port}" for port in range(1, count + 1)]


async def play_server(network, nursery, answer):
    """Call ``answer(link, start of the request)`` for each connection to URL."""
    acceptor = await network.listen("127.0.0.1", 80)

    async def serve(link):
        async with link:
            try:
                await answer(link, await read_until(link, b"\r\n\r\n"))
            except trio.BrokenResourceError:
                return

    async def accept():
        async with open_hidden_nursery() as connections:
            while True:
                connections.start_soon(serve, await acceptor.next())

    nursery.start_soon(accept)


def head_for(request):
    kind = b"text/event-stream" if b"text/event-stream" in request else b"application/json"
    return b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: %b\r\n\r\n" % kind


async def send_batch(link, request):
    if b"text/event-stream" in request:
        await link.send_all(b"data: %b\n\n" % BATCH)
        await trio.sleep_forever()
    await link.send_all(BATCH)


def refusal(status, retry_after):
    body = b'{"code": "limit", "detail": "past the limit (max_queued_requests)"}'
    return (
        b"HTTP/1.1 %d No\r\nconnection: close\r\ncontent-type: application/problem+json\r\n"
        b"retry-after: %d\r\n\r\n%b" % (status, retry_after, body)
    )


@any_mode
@pytest.mark.parametrize(("silent", "seconds"), [(1, 0.1), (1, 5), (1, 600), (5, 5)])
async def test_get_is_answered_by_the_url_after_silent_ones(server, network, mode, silent, seconds):
    server.host.notify_changed({"a": 1})
    urls = [*await silent_urls(network, silent), server.url]
    async with open_client(*urls, mode=mode, timeout=seconds) as client:
        assert values(await client.get("a")) == {"a": 1}
    assert trio.current_time() <= 2


@pytest.mark.parametrize("silent", [1, 5])
async def test_no_write_is_staked_on_a_server_that_has_never_answered(server, network, silent):
    async with open_client(*await silent_urls(network, silent), server.url) as client:
        await client.publish({"a": 1})
    assert server.host.statistics().publishes == 1


@any_mode
async def test_get_moves_on_from_a_server_that_has_just_frozen(server, network, nursery, mode):
    second = await Restartable(nursery, 7001).start(server.host)
    server.host.notify_changed({"a": 1, "b": 2})
    async with open_client(server.url, second.url, mode=mode) as client:
        await client.listen("a").receive()
        await trio.sleep(1)
        network.on_connect = lambda each: each.stall(each.port == server.port)
        for connection in network.connections(server.port):
            connection.stall()
        assert values(await client.get("b")) == {"b": 2}


@any_mode
async def test_a_first_sync_is_awaited_for_as_long_as_it_shows_progress(network, nursery, mode):
    syncs = []

    async def answer(link, request):
        syncs.append(request)
        await link.send_all(head_for(request))
        for _ in range(60):
            await trio.sleep(1)
            await link.send_all(b":\n" if b"text/event-stream" in request else b" ")
        await send_batch(link, request)

    await play_server(network, nursery, answer)
    async with open_client(URL, mode=mode) as client:
        assert values(await client.get("a")) == {"a": 1}
        assert sum(b'"wait":0' in each for each in syncs) == 1


async def test_a_publish_is_awaited_for_as_long_as_it_shows_progress(network, nursery):
    size = 4 * 2**20

    async def answer(link, request):
        if request.startswith(b"POST /v1/publish"):
            assert b"connection: longpoll-progress" in request
            taken = len(request)
            while taken < size:
                await trio.sleep(0.5)
                taken += len(await link.receive_some())
            for _ in range(20):
                await trio.sleep(1)
                await link.send_all(b"HTTP/1.1 102 Processing\r\n\r\n")
            await link.send_all(head_for(b"") + b'{"snapshot_id": "x-2"}')

    await play_server(network, nursery, answer)
    async with open_client(URL) as client:
        assert await client.publish({"a": "x" * size}) == "x-2"
    assert trio.current_time() > 50


async def test_renewals_pass_a_large_publish_that_is_stuck(server, network):
    def hold_up_publishes(connection):
        def tap(data):
            connection.up.stalled |= data.startswith(b"POST /v1/publish")
            return data

        connection.up.tap = tap

    network.on_connect = hold_up_publishes
    async with open_client(server.url, timeout=60) as client, client.lease(3) as lease:
        with pytest.raises(SourceUnavailableError):
            await client.publish({"a": "x" * 2**22})
        assert (trio.current_time(), lease.lost) == (60, False)


@pytest.mark.parametrize("status", [429, 503])
async def test_the_feed_stays_away_for_as_long_as_it_is_told(network, nursery, mode, status):
    async def answer(link, request):
        await link.send_all(refusal(status, retry_after=20))

    await play_server(network, nursery, answer)
    async with open_client(URL, mode=mode) as client:
        while trio.current_time() < 200:
            with pytest.raises(SourceUnavailableError, match="max_queued_requests"):
                await client.get("a")
    gaps = [later - earlier for (earlier, _), (later, _) in pairwise(network.attempts)]
    assert 20 <= min(gaps) < max(gaps) <= 40


@pytest.mark.parametrize(("refusals", "tries"), [(1, 2), (100, 2)])
async def test_a_publish_that_is_turned_away_comes_back_when_told(
    network, nursery, refusals, tries
):
    times = []

    async def answer(link, request):
        if request.startswith(b"POST /v1/publish"):
            times.append(trio.current_time())
            taken = head_for(b"") + b'{"snapshot_id": "x-2"}'
            await link.send_all(refusal(503, retry_after=3) if len(times) <= refusals else taken)

    await play_server(network, nursery, answer)
    async with open_client(URL, timeout=10) as client:
        if refusals < tries:
            await client.publish({"a": 1})
        else:
            with pytest.raises(LimitError, match="max_queued_requests"):
                await client.publish({"a": 1})
    assert len(times) == tries
    assert 3 <= times[1] - times[0] <= 4.5


async def test_a_bug_of_our_own_comes_out_and_is_not_retried(server, network, mode, monkeypatch):
    def broken(*arguments):
        raise ValueError("our own bug")

    monkeypatch.setattr(interest, "mirror", broken)
    with pytest.raises(ValueError, match="our own bug"):
        async with open_client(server.url, mode=mode):
            await trio.sleep(60)
    assert len(network.attempts) == 1
