"""Large publishes and first syncs: they are shared, sliced, and dropped with their callers."""

import cProfile
from contextlib import AsyncExitStack

import msgspec
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.support.memory import allocations
from tests.support.serving import ask, open_raw, open_served, read_until, stream_request
from trio_longpoll import open_server
from trio_longpoll._core.source import backend_of

POLL = b"GET /v1/listen?prefix= HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
async def url(network, host):
    async with open_server(host) as server:
        yield server.url


def fill(host, count, value=1):
    host.notify_changed({f"big/{number:06}": value for number in range(count)})


class SlowMachine(trio.abc.Instrument):
    """Makes each pass of the scheduler take time on the virtual clock."""

    def __init__(self, seconds):
        self._seconds = seconds
        self._clock = trio.lowlevel.current_clock()
        trio.lowlevel.add_instrument(self)

    def after_io_wait(self, timeout):
        self._clock.jump(self._seconds)


async def count_calls(work):
    """The function calls that some work takes, in all tasks: a measure that load does not sway."""
    with cProfile.Profile() as profile:
        await work()
    return sum(each.callcount for each in profile.getstats())


async def test_a_herd_of_first_syncs_costs_little_more_than_one(host, url):
    async def sync(number):
        newest = host.notify_changed({"big/busy": number})
        async with open_raw(url, stream_request()) as link:
            data = await read_until(link, b"]}\n\n")
        assert data.count(b'"big/') == 30_001
        assert b'"big/busy":{"value":%d,"snapshot_id":"%b"}' % (number, newest.encode()) in data

    async def herd():
        for number in range(30):
            await sync(number)

    fill(host, 30_000)
    one = await count_calls(lambda: sync(-1))
    fill(host, 30_000, 2)
    assert await count_calls(herd) < 5 * one


@pytest.mark.parametrize(("count", "size"), [(10, 1_000_000), (10_000, 1000)])
async def test_stalled_first_syncs_share_one_copy_while_other_keys_change(host, url, count, size):
    fill(host, count, "x" * size)
    async with AsyncExitStack() as stack:
        with allocations() as grown:
            for number in range(20):
                host.notify_changed({"other": number})
                await stack.enter_async_context(open_raw(url, stream_request("prefix=big/")))
                await wait_all_tasks_blocked()
            assert grown() < 2 * count * size  # The network's buffers take half of that.
        assert host.statistics().listeners == 20


async def test_a_slow_first_sync_shows_progress_on_a_stream(host, url):
    fill(host, 30_000)
    SlowMachine(0.05)
    async with open_raw(url, stream_request()) as link:
        body = (await read_until(link, b"]}\n\n")).partition(b"\r\n\r\n")[2]
    filler, _, event = body.partition(b"retry: ")
    assert set(filler.splitlines()) == {b":"} and len(filler.splitlines()) >= 3
    assert len(msgspec.json.decode(event.partition(b"data: ")[2])["changed"]) == 30_000


async def test_a_slow_first_sync_shows_progress_on_a_poll(host, url):
    fill(host, 30_000)
    SlowMachine(0.05)
    answer = await ask(url, "GET", "/v1/listen?prefix=")
    assert answer.body.startswith(b"   ") and len(answer.json["changed"]) == 30_000


@pytest.mark.parametrize("request_bytes", [stream_request(), POLL], ids=["stream", "poll"])
async def test_a_first_sync_stops_when_its_caller_has_gone(host, url, request_bytes):
    async def sync(stays):
        async with open_raw(url, request_bytes) as link:
            await read_until(link, b'"complete"' if stays else b"200 OK")
        await wait_all_tasks_blocked()
        assert host.statistics().listeners == 0

    fill(host, 50_000)
    SlowMachine(0.1)
    abandoned = await count_calls(lambda: sync(stays=False))
    fill(host, 50_000, 2)
    assert abandoned < await count_calls(lambda: sync(stays=True)) / 2


@pytest.mark.parametrize(
    "updates",
    [
        lambda: {"a": [[1, 2]] * 150_000, "b": [[1, 2]] * 150_000},
        lambda: {f"key {number}": number for number in range(50_000)},
    ],
    ids=["long values", "many keys"],
)
async def test_others_are_served_during_a_large_publish_and_see_none_of_it(host, url, updates):
    async def publish():
        assert (await ask(url, "POST", "/v1/publish", {"set": updates})).status == 200
        done.set()

    updates, done = updates(), trio.Event()
    ends = f"key={min(updates)}&key={max(updates)}&wait=0".replace(" ", "+")
    seen = []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(publish)
        while not done.is_set():
            seen.append(len((await ask(url, "GET", f"/v1/listen?{ends}")).json["changed"]))
    assert set(seen) <= {0, 2} and seen.count(0) >= 10
    assert host.statistics().keys == len(updates)


async def test_a_long_commit_makes_a_listener_wait_rather_than_fail(host, url, nursery):
    updates = {f"key {number}": number for number in range(50_000)}
    SlowMachine(0.1)
    nursery.start_soon(ask, url, "POST", "/v1/publish", {"set": updates})
    while True:
        answer = await ask(url, "GET", "/v1/listen?prefix=key+1&wait=0")
        assert answer.status == 200
        if answer.json["changed"]:
            break
    assert len(answer.json["changed"]) == 11_111


async def test_a_listen_that_names_many_keys_misses_no_change_made_meanwhile(host, url, nursery):
    async def change():
        hub = backend_of(host).hub
        while True:
            if hub.subscriptions:
                watched.append(len(hub.topics.keys))
                host.notify_changed({"0": len(watched), "9999": len(watched)})
            await trio.lowlevel.checkpoint()

    watched = []
    nursery.start_soon(change)
    answer = await ask(url, "POST", "/v1/listen", {"keys": dict.fromkeys(map(str, range(10_000)))})
    assert len(set(watched)) >= 3
    assert [each["value"] for each in answer.json["changed"].values()] == [len(watched)] * 2


@pytest.mark.parametrize("mode", ["stream", "poll"])
async def test_a_round_of_many_keys_is_sliced_and_answered_by_one_batch(
    network, host, nursery, mode
):
    async def change():
        while len(topics.keys) <= 1:
            await trio.lowlevel.checkpoint()
        while 1 < len(topics.keys) <= len(keys):
            watched.add(len(topics.keys))
            host.notify_changed({"busy": len(watched)})
            await trio.lowlevel.checkpoint()

    keys, watched = list(map(str, range(10_000))), set()
    topics = backend_of(host).hub.topics
    host.notify_changed(dict.fromkeys(keys, 1))
    async with open_served(host, mode=mode) as client, client.listen("busy") as busy:
        await busy.receive()
        await trio.sleep(1)
        nursery.start_soon(change)
        assert len((await client.listen(*keys).receive()).changed) == len(keys)
        assert len(watched) >= 3 and (await busy.receive()).changed
        assert client.statistics().reconnects == 0
