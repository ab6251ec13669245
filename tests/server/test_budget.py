"""The budgets for memory in flight, and for the whole state."""

from contextlib import AsyncExitStack, asynccontextmanager, suppress

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.support.memory import allocations
from tests.support.serving import ask, open_raw, open_served, read_until
from trio_longpoll import LimitError, Limits, open_server
from trio_longpoll._core.source import backend_of

MB = 1_000_000
VALUE = b'"%b"' % (b"x" * (2 * MB - 2))


def head(length, *lines):
    start = [b"PUT /v1/keys/a HTTP/1.1", b"Host: localhost", b"Content-Length: %d" % length]
    return b"\r\n".join([*start, *lines, b"", b""])


@pytest.fixture
async def slow_store(host, monkeypatch):
    """Makes each large publish take a second, and lists the sizes of all in order."""
    backend = backend_of(host)
    publish, sizes = backend.publish, []

    async def slowly(request):
        sizes.append(size := sum(map(len, request.encoded.values())))
        await trio.sleep(size > 1000)
        return await publish(request)

    monkeypatch.setattr(backend, "publish", slowly)
    return sizes


@asynccontextmanager
async def budget_held(url):
    """Two uploaders that have gone past a budget of a megabyte, and then send no more."""
    almost = head(len(VALUE)) + VALUE[:-1]
    async with open_raw(url, almost) as link, open_raw(url, almost):
        await wait_all_tasks_blocked()
        yield link


async def upload(url, at_once, slowly, bytes_a_second, answers):
    """Send the start of a body at once, and the rest at a rate. Note the answer."""

    async def send():
        await link.send_all(b" " * at_once)
        with suppress(trio.BrokenResourceError):
            for _ in range(0, slowly, bytes_a_second // 10) if bytes_a_second else ():
                await trio.sleep(0.1)
                await link.send_all(b" " * (bytes_a_second // 10))
            if bytes_a_second:
                await link.send_all(b"1")

    async with open_raw(url, head(at_once + slowly + 1)) as link, trio.open_nursery() as nursery:
        nursery.start_soon(send)
        answers.append(await read_until(link, b"}\n"))
        nursery.cancel_scope.cancel()


async def test_large_publishes_all_get_their_turn_within_the_budget(network, host, slow_store):
    async def put():
        async with open_raw(server.url, head(len(VALUE))) as link:
            await link.send_all(VALUE)
            answers.append((await read_until(link, b"}\n"))[:12])

    answers = []
    limits = Limits(max_buffered_bytes=3 * MB, request_timeout=2)
    async with open_server(host, limits=limits) as server:
        with allocations() as grown:
            async with trio.open_nursery() as nursery:
                for _ in range(24):
                    nursery.start_soon(put)
                await trio.sleep(0.5)
                # The network's buffers take a further quarter of a megabyte for each caller.
                assert grown() < 3 * (3 + 2) * MB + 24 * 0.3 * MB < 24 * len(VALUE) / 2
    assert answers == [b"HTTP/1.1 200"] * 24


async def test_small_requests_get_through_a_spent_budget(network, host):
    limits = Limits(max_buffered_bytes=MB, max_queued_requests=0)
    async with open_server(host, limits=limits) as server, budget_held(server.url):
        lease = (await ask(server.url, "POST", "/v1/leases", {"ttl": 10})).json["id"]
        for request in (
            ("PUT", f"/v1/leases/{lease}"),
            ("GET", "/healthz"),
            ("PUT", "/v1/keys/b", "x" * 65_000),
            ("POST", "/v1/listen", {"keys": {"b": None}}),
        ):
            assert (await ask(server.url, *request)).status == 200
        async with open_raw(server.url, head(1)) as link:
            await wait_all_tasks_blocked()  # This body comes apart from its head.
            await link.send_all(b"1")
            assert b" 200 " in await read_until(link, b"}\n")
        assert trio.current_time() == 0


async def test_a_full_queue_refuses_at_once_and_names_the_limits(network, host, nursery):
    limits = Limits(max_buffered_bytes=MB, max_queued_requests=1)
    async with open_server(host, limits=limits) as server, budget_held(server.url):
        async with open_raw(server.url, head(100_000) + b" " * 99_999 + b"1"):
            await wait_all_tasks_blocked()
            answer = await ask(server.url, "PUT", "/v1/keys/b", "x" * 100_000)
        assert (answer.status, answer.json["code"], trio.current_time()) == (503, "limit", 0)
        assert "max_buffered_bytes" in answer.detail and "max_queued_requests" in answer.detail
        assert (answer.headers["retry-after"], host.statistics().keys) == ("1", 0)


@pytest.mark.parametrize("bytes_a_second", [0, 1000, 200_000])
async def test_slow_uploads_give_way_to_a_quick_one_within_a_second(
    network, host, nursery, bytes_a_second
):
    limits = Limits(max_buffered_bytes=MB)
    async with open_server(host, limits=limits) as server:
        for _ in range(2):
            nursery.start_soon(upload, server.url, 2 * MB, 2 * MB, bytes_a_second, answers := [])
        await trio.sleep(0.25)
        assert (await ask(server.url, "PUT", "/v1/keys/b", VALUE)).status == 200
        assert trio.current_time() == 1.25
        await wait_all_tasks_blocked()
        assert b" 408 " in answers[0] and b"too slowly" in answers[0]


async def test_uploads_that_are_all_slow_take_turns(network, host):
    answers = []
    limits = Limits(max_buffered_bytes=MB // 2)
    async with open_server(host, limits=limits) as server, trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(upload, server.url, 0, MB, 200_000, answers)
    assert [each[:12] for each in answers] == [b"HTTP/1.1 200"] * 5


async def test_the_wait_for_room_is_not_held_against_a_request(network, host, slow_store):
    limits = Limits(max_buffered_bytes=1, request_timeout=0.5)
    async with open_server(host, limits=limits) as server, trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(ask, server.url, "PUT", "/v1/keys/a", VALUE)
        await wait_all_tasks_blocked()
        assert (await ask(server.url, "PUT", "/v1/keys/b", VALUE)).status == 200
        assert trio.current_time() == 2


async def test_one_slow_upload_makes_no_other_large_write_wait(network, host):
    """With the default limits, a burst can leave a slow upload past the budget."""
    almost = b" " * (50 * MB)
    async with open_server(host) as server, AsyncExitStack() as stack:
        links = []
        for _ in range(3):
            links.append(await stack.enter_async_context(open_raw(server.url, head(60 * MB))))
            await links[-1].send_all(almost)
            await wait_all_tasks_blocked()
        for link in links[:2]:  # These two are quick, and the last is the slow one.
            await link.send_all(b" " * (10 * MB - 1) + b"1")
            assert b" 200 " in await read_until(link, b"}\n")
        assert trio.current_time() == 0


async def test_a_caller_holds_only_what_it_has_sent(network, host):
    limits = Limits(max_buffered_bytes=MB)
    async with open_server(host, limits=limits) as server, AsyncExitStack() as stack:
        for _ in range(5):
            await stack.enter_async_context(open_raw(server.url, head(60 * MB) + VALUE[:100_000]))
        await wait_all_tasks_blocked()
        assert (await ask(server.url, "PUT", "/v1/keys/b", VALUE)).status == 200
        assert trio.current_time() == 0


async def test_shorter_bodies_go_first(network, host, slow_store):
    limits = Limits(max_buffered_bytes=1)
    async with open_server(host, limits=limits) as server, trio.open_nursery() as nursery:
        for size in (900_000, 900_000, 800_000, 700_000, 100_000):
            nursery.start_soon(ask, server.url, "PUT", "/v1/keys/a", "x" * (size - 2))
            await wait_all_tasks_blocked()
    assert slow_store == [900_000, 900_000, 100_000, 700_000, 800_000]


async def test_a_waiting_poll_holds_none_of_the_budget(network, host, nursery):
    keys = {f"key {number}": None for number in range(10_000)}
    async with open_server(host, limits=Limits(max_buffered_bytes=1)) as server:
        nursery.start_soon(ask, server.url, "POST", "/v1/listen", {"keys": keys})
        await trio.sleep(1)
        assert (await ask(server.url, "PUT", "/v1/keys/b", VALUE)).status == 200
        assert (trio.current_time(), host.statistics().listeners) == (1, 1)


@pytest.mark.parametrize(("option", "signs"), [(b"Longpoll-Progress", 1), (b"keep-alive", 0)])
async def test_a_waiting_caller_gets_interim_responses_if_it_asks(network, host, option, signs):
    request = head(100_000, b"Connection: " + option) + b" " * 99_999 + b"1"
    async with (
        open_server(host, limits=Limits(max_buffered_bytes=MB, request_timeout=0.75)) as server,
        budget_held(server.url),
        open_raw(server.url, request) as link,
    ):
        answer = await read_until(link, b"}\n")
    assert answer.startswith(b"HTTP/1.1 102 Processing\r\n\r\n" * signs + b"HTTP/1.1 200")


async def test_a_caller_that_leaves_the_queue_is_dropped_and_frees_its_place(network, host):
    request = head(100_000, b"Connection: longpoll-progress") + b" " * 99_999 + b"1"
    limits = Limits(max_buffered_bytes=MB, max_queued_requests=1)
    async with open_server(host, limits=limits) as server, budget_held(server.url):
        async with open_raw(server.url, request):
            await wait_all_tasks_blocked()
        await trio.sleep(1)
        assert (await ask(server.url, "PUT", "/v1/keys/b", VALUE)).status == 200
    assert list((await host.get(prefixes=[""])).changed) == ["b"]


async def test_a_full_state_refuses_growth_but_not_changes_or_removals(network, host):
    async with open_served(host, {"limits": Limits(max_state_bytes=20)}) as client:
        await client.publish({"a": "x" * 7, "b": "x" * 7})
        with pytest.raises(LimitError, match=r"22 bytes.*max_state_bytes"):
            await client.publish({"c": 1})
        await client.publish({"a": "y" * 7})
        await client.publish({"c": 1}, remove=["b"])
        host.notify_changed({"own": "x" * 100})
        await client.publish({"a": 1})
        assert host.statistics().keys == 3


async def test_publishes_under_way_count_towards_the_state(network, host, slow_store):
    async def put(key):
        statuses.append((await ask(server.url, "PUT", f"/v1/keys/{key}", "x" * 2000)).status)

    statuses = []
    limits = Limits(max_state_bytes=5000)
    async with open_server(host, limits=limits) as server, trio.open_nursery() as nursery:
        for key in "abcd":
            nursery.start_soon(put, key)
    assert statuses == [413, 413, 200, 200]
