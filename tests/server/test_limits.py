import sys
from contextlib import AsyncExitStack

import pytest
import trio

from tests.support.programs import open_child
from tests.support.serving import ask, open_raw, open_served, read_until, stream_request
from trio_longpoll import LimitError, Limits, open_client, open_server
from trio_longpoll._core.source import backend_of

SMALL = Limits(
    max_key_bytes=8, max_value_bytes=100, max_depth=3, max_request_bytes=1000, max_keys=4
)


@pytest.mark.parametrize(
    ("updates", "limit"),
    [
        ({"ключи": 1}, "max_key_bytes"),
        ({"a": "x" * 99}, "max_value_bytes"),
        ({"a": [[{"b": []}]]}, "max_depth"),
        ({"a": "x" * 5_000_000}, "max_request_bytes"),
        (dict.fromkeys("abcd"), "max_keys"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_a_publish_past_a_limit_names_it_and_applies_nothing(host, updates, limit):
    async with open_served(host, {"limits": SMALL}) as client:
        with pytest.raises(LimitError, match=limit):
            await client.publish({"ok": 1, **updates})
        assert host.statistics().keys == 0
        await client.publish({"ключ": "x" * 98, "a": [[{"b": 1}]], "b": 1, "c": 1})


async def test_json_too_deep_to_decode_is_a_limit(url):
    for depth in (101, 100_000):
        answer = await ask(url, "PUT", "/v1/keys/a", b"[" * depth + b"]" * depth)
        assert (answer.status, "max_depth" in answer.detail) == (413, True)


async def test_a_chunked_body_is_stopped_at_the_limit(host, serve):
    head = b"PUT /v1/keys/a HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    async with (
        serve(host, limits=SMALL) as url,
        open_raw(url, head + b"400\r\n" + b" " * 1024 + b"\r\n") as link,
    ):
        assert b" 413 " in await read_until(link, b"max_request_bytes")


async def test_leases_are_bounded_in_number_and_length(network, host):
    async with open_served(host, {"limits": Limits(max_leases=2, max_lease_ttl=60)}) as client:
        with pytest.raises(LimitError, match="max_lease_ttl"):
            await backend_of(client).grant(61)
        async with client.lease(60):
            await backend_of(client).grant(5)
            with pytest.raises(LimitError, match="max_leases"):
                await backend_of(client).grant(5)
            await trio.sleep(6)
            await backend_of(client).grant(5)
        await backend_of(client).grant(5)


async def test_connections_past_the_limit_get_a_503_and_the_others_go_on(network, host):
    async with open_server(host, limits=Limits(max_connections=2)) as server:
        async with open_raw(server.url), open_raw(server.url) as second:
            await trio.sleep(1)
            answer = await ask(server.url, "GET", "/healthz")
            assert (answer.status, "max_connections" in answer.detail) == (503, True)
            async with open_client(server.url) as client:
                with pytest.raises(LimitError, match="max_connections"):
                    await client.publish({"a": 1})
            await second.send_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await read_until(second, b"200 OK")
        await trio.sleep(1)
        assert (await ask(server.url, "GET", "/healthz")).status == 200


@pytest.mark.parametrize(
    "start",
    [
        b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nX: ",
        b"PUT /v1/keys/a HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n",
    ],
)
async def test_a_request_that_trickles_is_cut_off(network, host, nursery, start):
    async def trickle():
        for _ in range(4):
            await trio.sleep(1)
            await link.send_all(b"1")

    async with (
        open_server(host, limits=Limits(request_timeout=5)) as server,
        open_raw(server.url, start) as link,
    ):
        nursery.start_soon(trickle)
        answer = await read_until(link)
    assert b" 408 " in answer and b"request_timeout" in answer
    assert (trio.current_time(), host.statistics().keys) == (5, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"max_keys": 0},
        {"max_keys": "1"},
        {"max_depth": 401},
        {"request_timeout": -1},
        {"max_buffered_bytes": None},
        {"max_queued_requests": -1},
        {"max_state_bytes": 0},
    ],
)
def test_a_senseless_limit_is_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Limits(**options)


SHORT_OF_DESCRIPTORS = """
import logging, resource, sys, trio, trio_longpoll
async def main():
    async with trio_longpoll.open_host() as host, trio_longpoll.open_server(host, port=0) as server:
        resource.setrlimit(resource.RLIMIT_NOFILE, (30, 30))
        print(server.url)
        await trio.sleep_forever()
logging.basicConfig(stream=sys.stdout)
trio.run(main)
"""


async def test_running_out_of_descriptors_does_not_end_the_server():
    async with open_child(sys.executable, "-uc", SHORT_OF_DESCRIPTORS) as child:
        url = await child.read_line()
        async with AsyncExitStack() as stack:
            for _ in range(50):
                await stack.enter_async_context(open_raw(url, stream_request()))
            assert "Too many open files" in await child.read_line()
        assert (await ask(url, "PUT", "/v1/keys/a", 1)).status == 200


async def test_a_long_body_with_too_many_keys_names_the_limit(network, host):
    keys = dict.fromkeys(map(str, range(100_000)))
    async with open_server(host, limits=Limits(max_keys=1000)) as server:
        for path, field in (("/v1/publish", "set"), ("/v1/listen", "keys")):
            answer = await ask(server.url, "POST", path, {field: keys})
            assert (answer.status, "max_keys" in answer.detail) == (413, True)
