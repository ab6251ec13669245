"""The built-in server's streams, which are data that a few tasks serve."""

import socket
import ssl
from collections import Counter
from contextlib import AsyncExitStack, ExitStack
from itertools import pairwise

import pytest
import trio
import trustme
from trio.testing import wait_all_tasks_blocked

from tests.support.memory import allocations, living_tasks
from tests.support.serving import ask, open_raw, read_batch, read_until, stream_request
from trio_longpoll import open_server


@pytest.fixture
async def url(network, host):
    async with open_server(host) as server:
        yield server.url


@pytest.fixture
async def open_streams(url):
    async with AsyncExitStack() as stack:

        async def open_streams(count, query="prefix="):
            request = stream_request(query)
            links = [await stack.enter_async_context(open_raw(url, request)) for _ in range(count)]
            for link in links:
                await read_batch(link)
            return links

        yield open_streams


class Steps(trio.abc.Instrument):
    """Counts the steps of tasks by name, and calls a function after each."""

    def __init__(self, after=lambda: None):
        self.counts = Counter()
        self._after = after
        trio.lowlevel.add_instrument(self)

    def after_task_step(self, task):
        self.counts[task.name] += 1
        self._after()


async def test_an_idle_stream_has_no_task_and_takes_under_three_kilobytes(host, server):
    async def connect(sockets):
        for each in sockets:
            await each.connect(("127.0.0.1", server.port))
            await each.send(stream_request())
            await each.recv(65536)
        await wait_all_tasks_blocked()

    with ExitStack() as stack:
        sockets = [stack.enter_context(trio.socket.socket(socket.AF_INET)) for _ in range(201)]
        await connect(sockets[:1])
        tasks = living_tasks()
        with allocations() as grown:
            await connect(sockets[1:])
            assert grown() < 200 * 3000
        assert (living_tasks(), host.statistics().listeners) == (tasks, 201)


async def test_a_stream_through_tls_has_no_task_either(network, host):
    authority = trustme.CA()
    ours, theirs = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    authority.issue_cert("localhost").configure_cert(ours)
    authority.configure_trust(theirs)
    async with AsyncExitStack() as stack:
        async with open_server(host, ssl_context=ours) as server:
            await wait_all_tasks_blocked()
            tasks = living_tasks()
            raw = await stack.enter_async_context(open_raw(server.url))
            link = trio.SSLStream(raw, theirs, server_hostname="localhost")
            await link.send_all(stream_request())
            await read_batch(link)
            for value in ("small", "large" * 300_000):
                await wait_all_tasks_blocked()
                assert living_tasks() == tasks
                host.notify_changed({"a": value})
                assert (await read_batch(link))["changed"]["a"]["value"] == value
        assert await read_until(link) == b"event: shutdown\ndata: {}\n\n"


async def test_a_change_is_written_to_many_streams_in_slices(host, open_streams):
    links = await open_streams(1000)
    reached = [0]
    Steps(lambda: reached.append(sum(not link.is_quiet() for link in links)))
    host.notify_changed({"a": 1})
    await wait_all_tasks_blocked()
    assert reached[-1] == 1000
    assert max(after - before for before, after in pairwise(reached)) <= 256


async def test_streams_that_began_apart_get_their_heartbeats_together(open_streams):
    links = []
    for _ in range(200):
        links += await open_streams(1)
        await trio.sleep(0.04)
    steps = Steps()
    await trio.sleep_until(39)
    assert steps.counts["sweep heartbeats"] <= 3 * 16
    for link in links:
        assert (await link.receive_some()).count(b": heartbeat") == 3


async def test_a_departure_frees_a_stream_at_once(network, host, open_streams):
    closed, *_ = await open_streams(3)
    closed.close()
    network.connections()[1].cut()
    await wait_all_tasks_blocked()
    assert host.statistics().listeners == 1


async def test_a_caller_that_has_pinged_is_dropped_when_it_falls_silent(host, open_streams):
    pinging, _ = await open_streams(2)
    for _ in range(5):
        await trio.sleep(21)
        await pinging.send_all(b"\r\n")
    await trio.sleep(29.9)
    assert host.statistics().listeners == 2
    await trio.sleep(0.2)
    assert host.statistics().listeners == 1


async def test_a_slow_reader_is_kept_and_gets_whole_events_in_order(host, open_streams):
    (link,) = await open_streams(1)
    host.notify_changed({"a": "x" * 1_000_000})
    await wait_all_tasks_blocked()
    host.notify_changed({"b": 1})
    data = b""
    while b'"b"' not in data:
        await trio.sleep(25)
        data += await link.receive_some()
    first, second, *_ = data.split(b"\n\n")
    assert first.count(b"x") == 1_000_000 and b"heartbeat" not in first
    assert second.startswith(b"id: ") and b'"b"' in second


async def test_an_error_on_one_stream_ends_only_that_one(network, host, open_streams, caplog):
    def fail(data):
        raise MemoryError

    failing, other = await open_streams(2)
    network.connections()[0].down.tap = fail
    host.notify_changed({"a": 1})
    assert list((await read_batch(other))["changed"]) == ["a"]
    assert await read_until(failing) == b""
    assert "MemoryError" in caplog.text
    assert host.statistics().listeners == 1


async def test_a_large_batch_reaches_every_stream_before_the_change_after_it(host, open_streams):
    links = await open_streams(3)
    host.notify_changed({f"key {number}": number for number in range(20_000)})
    await trio.lowlevel.checkpoint()
    await trio.lowlevel.checkpoint()
    host.notify_changed({"key 0": "later"})
    for link in links:
        first, second, _ = (await read_until(link, b'"later"')).split(b"\n\n")
        assert (first.count(b'"key '), second.count(b'"key ')) == (20_000, 1)


@pytest.mark.parametrize(("count", "size"), [(10, 1_000_000), (10_000, 1000)])
async def test_streams_that_stall_on_one_change_share_it(host, open_streams, count, size):
    await open_streams(20, "prefix=big/")
    host.notify_changed({f"big/{number}": "x" * size for number in range(count)})
    with allocations() as grown:
        for number in range(20):
            await trio.lowlevel.checkpoint()
            host.notify_changed({"other": number})
        await wait_all_tasks_blocked()
        assert grown() < 2 * count * size  # With the network's buffers, which take half of that.


async def test_a_stalled_stream_holds_up_a_shutdown_for_only_a_second(network, host):
    async with AsyncExitStack() as stack, open_server(host) as server:
        await read_batch(await stack.enter_async_context(open_raw(server.url, stream_request())))
        host.notify_changed({"a": "x" * 1_000_000})
        await wait_all_tasks_blocked()
    assert (trio.current_time(), host.statistics().listeners) == (1, 0)
    assert network.connections() == []


async def test_an_expiry_is_told_from_a_removal(host, url, open_streams):
    lease = (await ask(url, "POST", "/v1/leases", {"ttl": 5})).json["id"]
    await ask(url, "POST", "/v1/publish", {"set": {"a": 1, "b": 1}, "lease": lease})
    (link,) = await open_streams(1)
    await ask(url, "DELETE", "/v1/keys/a")
    removal, expiry = await read_batch(link), await read_batch(link)
    assert (removal["removed"], "expired" in removal) == (["a"], False)
    assert (expiry["removed"], expiry["expired"]) == (["b"], ["b"])
