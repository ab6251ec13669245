"""Replicas that close idle connections, and callers that stand still or leave."""

import logging
import random
import sys
from contextlib import AsyncExitStack

import pytest
import trio
from opentelemetry.trace import StatusCode

from tests.support.programs import open_child
from tests.support.serving import ask, open_raw, read_until
from tests.support.wires import switch
from tests.test_opentelemetry import traces  # noqa: F401
from trio_longpoll._http.machines.tunnel import HALF_OPEN_SECONDS
from trio_longpoll._http.server import ServerSettings, open_http_server

from .rig import echo, hang, open_rig, read_all, request, sending


@pytest.mark.parametrize("kept", [2, 5, 15, 75], ids=["gunicorn", "uvicorn", "a proxy", "nginx"])
async def test_no_request_crosses_a_replicas_close_of_an_idle_connection(network, nursery, kept):
    def delay_the_close(connection):
        def close():
            closed()
            connection.stall()
            nursery.start_soon(arrive)

        async def arrive():
            await trio.sleep(0.05)
            connection.stall(False)

        if connection.port == 81:
            closed, connection.server.close = connection.server.close, close

    network.on_connect, chance = delay_the_close, random.Random(0)
    replica = open_http_server(echo, "127.0.0.1", 81, ServerSettings(idle_timeout=kept))
    async with replica, open_rig() as rig:
        await rig.list("a", "http://127.0.0.1:81")
        for _ in range(100):
            assert (await rig.call("POST", body=b"x")).status == 200
            await trio.sleep(kept + chance.uniform(-0.1, 0.1))


async def flood(exchange):
    exchange.start(200, [])
    while exchange.path == b"/flood":
        exchange.write(bytes(50_000))
        await exchange.flush()
    await read_all(exchange)
    await exchange.finish()


@pytest.mark.parametrize(
    "stuck", [request("POST", body=bytes(140_000))[:70_000], request("GET", "/flood")], ids=len
)
async def test_a_caller_that_stands_still_keeps_its_slot_only_until_another_waits(network, stuck):
    async def handler(exchange):
        await (flood if exchange.method == "GET" else echo)(exchange)

    async with (
        open_rig(handler, fields={"max_ongoing_requests": 10}) as rig,
        AsyncExitStack() as stack,
    ):
        for _ in range(10):
            await stack.enter_async_context(rig.connect(stuck))
        await trio.sleep(100)
        assert rig.statistics.in_flight == 10
        with trio.fail_after(2):
            assert (await rig.call()).status == 200
        assert rig.statistics.replicas["a"].state == "usable"


async def test_a_length_that_is_given_twice_is_passed_on_once(network):
    twice = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nhi"
    async with open_rig(sending(twice)) as rig:
        response = await rig.call()
        assert (response.status, response.all("content-length")) == (200, ["2"])
        assert rig.statistics.failures == 0


BEGUN = sending(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n")


@pytest.mark.parametrize(("handler", "code"), [(hang, "reply_timeout"), (BEGUN, "stall_timeout")])
async def test_a_timeout_is_a_failure_in_the_counts_the_trace_and_the_log(
    network,
    traces,  # noqa: F811
    caplog,
    handler,
    code,
):
    caplog.set_level(logging.INFO)
    async with open_rig(handler, access_log=True) as rig, rig.connect(request()) as link:
        await read_until(link)
        assert rig.statistics.failures == 1
    [call], [attempt] = traces.named("call s"), traces.named("attempt")
    assert call.status.status_code is attempt.status.status_code is StatusCode.ERROR
    assert f"error={code}" in caplog.text


async def test_a_caller_that_leaves_in_mid_stream_is_logged_and_is_no_failure(network, caplog):
    caplog.set_level(logging.INFO)
    async with open_rig(BEGUN, access_log=True) as rig:
        async with rig.connect(request()) as link:
            await read_until(link, b"a\r\n")
        await trio.sleep(1)
        assert rig.statistics.failures == rig.statistics.in_flight == 0
    assert "error=caller_left" in caplog.text


async def test_a_tunnel_that_one_side_has_ended_waits_for_the_other_only_so_long(network):
    async def handler(exchange):
        with switch(exchange, b"websocket") as link:
            assert await link.receive_some() == b""
            await link.send_all(b"bye")
            await trio.sleep_forever()

    offer = request("GET", "/", ["Connection: Upgrade", "Upgrade: websocket"])
    async with open_rig(handler) as rig, rig.connect(offer) as link:
        await read_until(link, b"\r\n\r\n")
        await link.send_eof()
        assert (await read_until(link), trio.current_time()) == (b"bye", HALF_OPEN_SECONDS)


SHORT_OF_DESCRIPTORS = """
import resource, trio, trio_longpoll

async def main():
    async with trio_longpoll.open_host() as host:
        async with trio_longpoll.open_gateway(host, {"/": "s"}, port=0) as gateway:
            resource.setrlimit(resource.RLIMIT_NOFILE, (30, 30))
            print(gateway.url)
            await trio.sleep_forever()

trio.run(main)
"""


async def test_the_longest_idle_caller_makes_room_when_descriptors_run_out():
    async with (
        open_child(sys.executable, "-uc", SHORT_OF_DESCRIPTORS) as child,
        AsyncExitStack() as stack,
    ):
        url = await child.read_line()
        idle = [await stack.enter_async_context(open_raw(url)) for _ in range(50)]
        with trio.fail_after(20):
            assert (await ask(url, "GET", "/_gateway/health")).status == 200
            assert await read_until(idle[0]) == b""
