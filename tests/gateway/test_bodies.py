"""Bodies in both directions: as they come, in bounded memory, and sent again where that is safe."""

import gc

import h11
import pytest
import trio

from tests.support.memory import allocations, living_objects, living_tasks
from tests.support.network import CAPACITY
from tests.support.serving import read_until
from trio_longpoll._gateway.bodies import REPLAY_BYTES, Upload

from .rig import (
    chunked,
    echo,
    hang,
    in_turn,
    open_rig,
    read_all,
    read_response,
    refuse,
    request,
)

pytestmark = pytest.mark.usefixtures("network")

CHUNKED = request("POST", "/", ["Transfer-Encoding: chunked"])


async def echo_as_it_comes(exchange):
    exchange.start(200, [])
    while part := await exchange.receive_chunk():
        exchange.write(part)
        await exchange.flush()
    await exchange.finish()


async def tokens(exchange):
    exchange.on_gone = (scope := trio.CancelScope()).cancel
    exchange.watch()
    exchange.start(200, [])
    with scope:
        while True:
            exchange.write(b"token.")
            await exchange.flush()
            await trio.sleep(10)


async def send_beside(rig, data):
    """Read the response while the request is sent, as a caller with a large body must."""
    async with rig.connect() as link, trio.open_nursery() as nursery:
        nursery.start_soon(link.send_all, data)
        response = await read_response(link)
        nursery.cancel_scope.cancel()
    return response


async def test_each_token_passes_at_once_and_a_stream_outlasts_the_reply_timeout():
    async with open_rig(tokens, reply_timeout=1) as rig, rig.connect(request()) as link:
        began = trio.current_time()
        for count in range(100):
            await read_until(link, b"token.")
            assert trio.current_time() - began == pytest.approx(10 * count, abs=0.01)


async def test_a_response_flows_while_its_request_is_still_coming():
    async with open_rig(echo_as_it_comes) as rig, rig.connect(CHUNKED) as link:
        for part in (b"one", b"two"):
            await link.send_all(chunked(part))
            await read_until(link, part)
        await link.send_all(chunked(b""))
        assert await read_until(link, b"0\r\n\r\n") == b"0\r\n\r\n"


async def test_a_caller_that_does_not_read_holds_the_replica_back():
    written = 0

    async def flood(exchange):
        nonlocal written
        exchange.start(200, [])
        while written < 20 * CAPACITY:
            exchange.write(bytes(10_000))
            await exchange.flush()
            written += 10_000
        await exchange.finish()

    async with open_rig(flood) as rig, rig.connect(request()) as link:
        await trio.sleep(100)
        assert written < 3 * CAPACITY
        assert len((await read_response(link)).body) == written > 20 * CAPACITY


async def test_a_replica_that_does_not_read_holds_the_caller_back_until_the_stall_timeout():
    async def deaf(exchange):
        await trio.sleep(1000)

    sent = 0
    async with open_rig(deaf, stall_timeout=50) as rig, rig.connect(CHUNKED) as link:
        with trio.move_on_after(40):
            while True:
                await link.send_all(chunked(bytes(10_000)))
                sent += 10_000
        assert sent < 3 * CAPACITY
        assert (await read_response(link)).error == (504, "stall_timeout")


async def test_a_refused_body_that_has_been_read_is_sent_again():
    async def read_and_refuse(exchange):
        await read_all(exchange)
        await refuse(exchange)

    body = bytes(range(256)) * 2000
    handler = in_turn(read_and_refuse, echo, read_and_refuse, echo, read_and_refuse)
    async with open_rig(handler, handler) as rig:
        assert (await send_beside(rig, request("POST", body=body))).body == body
        assert (await send_beside(rig, CHUNKED + chunked(body, b""))).body == body
        response = await send_beside(rig, request("POST", body=bytes(REPLAY_BYTES + 1)))
        assert response.error == (503, "overloaded") and len(rig.seen) == 5
        assert rig.statistics.in_flight == 0


async def test_a_body_too_long_to_remember_waits_for_consent_and_so_can_go_elsewhere():
    async def refuse_soon(exchange):
        await trio.sleep(0.5)
        await refuse(exchange)

    body, handler = bytes(range(256)) * 12_000, in_turn(refuse_soon, echo)
    async with open_rig(handler, handler) as rig:
        response = await send_beside(rig, request("POST", body=body))
    assert response.body == body and not response.interim and len(rig.seen) == 2


async def test_a_replica_that_rejects_expect_gets_the_body_without_it():
    async def strict(exchange):
        await (exchange.respond(417, []) if exchange.expects_continue else echo(exchange))

    body = bytes(REPLAY_BYTES + 1)
    async with open_rig(strict) as rig:
        assert (await send_beside(rig, request("POST", body=body))).body == body
        asked = ["Expect: 100-continue", f"Content-Length: {len(body)}"]
        assert (await rig.call("POST", "/", asked)).status == 417


@pytest.mark.parametrize("size", [5, 100_000])
async def test_a_caller_that_expects_100_gets_it_once_and_without_delay(size):
    head = request("PUT", "/", ["Expect: 100-continue", f"Content-Length: {size}"])
    async with open_rig(echo) as rig, rig.connect(head) as link:
        with trio.fail_after(0.5):
            assert await read_until(link, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        await link.send_all(bytes(size))
        response = await read_response(link)
    assert response.body == bytes(size) and not response.interim


async def test_a_replica_can_turn_a_large_body_down_before_it_is_sent():
    async def forbid(exchange):
        await exchange.respond(403, [])

    async with open_rig(forbid) as rig:
        response = await rig.call("PUT", "/", ["Expect: 100-continue", "Content-Length: 100000"])
    assert (response.status, response.interim) == (403, [])


async def test_a_slow_upload_is_bound_by_neither_the_reply_nor_the_attempt_timeout():
    async with (
        open_rig(echo, reply_timeout=2, attempt_timeout=1) as rig,
        rig.connect(CHUNKED) as link,
    ):
        for part in (b"a", b"b", b""):
            await trio.sleep(200)
            await link.send_all(chunked(part))
        assert (await read_response(link)).body == b"ab"


async def test_the_reply_timeout_starts_when_an_upload_ends():
    async with open_rig(hang, reply_timeout=2) as rig:
        with trio.fail_after(3):
            assert (await rig.send(CHUNKED + chunked(b"a", b""))).error == (504, "reply_timeout")


async def test_a_small_body_that_stalls_gets_408_and_takes_no_slot():
    async with open_rig(echo) as rig:
        assert (await rig.send(request("POST", body=b"small")[:-1])).status == 408
        assert rig.statistics.calls == 0


async def test_uploads_that_stall_get_408_and_their_replica_is_not_blamed():
    async def keep_the_other_busy():
        while True:
            await rig.call(headers=["Model: other"])
            await trio.sleep(0.5)

    stalling = request("POST", "/", ["Model: m", "Transfer-Encoding: chunked"]) + chunked(b"a")
    async with open_rig(stall_timeout=5, model_header="model") as rig:
        await rig.add("a", echo, models=["m"])
        await rig.add("b", echo, models=["other"])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_the_other_busy)
            for _ in range(10):
                assert (await rig.send(stalling)).error == (408, "request_timeout")
            nursery.cancel_scope.cancel()
        assert (rig.statistics.ejections, rig.statistics.failures) == (0, 0)


async def test_a_body_past_the_limit_gets_413_however_it_is_framed():
    async with open_rig(echo, max_request_bytes=10) as rig:
        assert (await rig.call("POST", body=bytes(10))).status == 200
        assert (await rig.call("POST", body=bytes(11))).error == (413, "too_large")
        assert (await rig.send(CHUNKED + chunked(bytes(11), b""))).error == (413, "too_large")


@pytest.mark.parametrize("pause", [0, 1000], ids=["lost", "silent"])
async def test_a_response_that_breaks_off_is_not_passed_for_a_whole_one(pause):
    async def break_off(exchange):
        exchange.start(200, [])
        exchange.write(b"start")
        await exchange.flush()
        await trio.sleep(pause)

    async with open_rig(break_off, break_off) as rig:
        with trio.fail_after(320), pytest.raises(h11.RemoteProtocolError, match="incomplete"):
            await rig.call()
        assert len(rig.seen) == 1 and rig.statistics.in_flight == 0


@pytest.mark.parametrize("handler", [echo, echo_as_it_comes, hang])
async def test_what_is_remembered_of_an_upload_does_not_wait_for_the_garbage_collector(handler):
    gc.collect()
    gc.disable()
    try:
        async with open_rig(handler, reply_timeout=1) as rig:
            await rig.send(CHUNKED + chunked(b"body", b""))
            await trio.sleep(5)
            assert not any(type(each) is Upload for each in gc.get_objects())
    finally:
        gc.enable()


async def test_a_small_request_takes_no_task_in_the_gateway():
    counts = []

    async def count(exchange):
        counts.append(living_tasks())
        await echo(exchange)

    async with open_rig(count, attempt_timeout=5) as rig, rig.connect() as link:
        for _ in range(2):
            await trio.testing.wait_all_tasks_blocked()
            before = living_tasks()
            await link.send_all(request("POST", body=b"hi"))
            await read_response(link)
    assert counts[-1] == before + 1  # The replica's handler.


async def test_a_token_stream_keeps_no_prompt_and_leaves_nothing_behind():
    async def stream_many(count):
        async def one():
            async with rig.connect(prompt) as link:
                await read_until(link, b"token.")
                await trio.sleep_forever()

        async with trio.open_nursery() as nursery:
            with allocations() as grown:
                for _ in range(count):
                    nursery.start_soon(one)
                await trio.sleep(25)
                assert rig.statistics.in_flight == count
                each = grown() / count
            nursery.cancel_scope.cancel()
        await trio.sleep(25)
        rig.seen.clear()
        return each

    async def handler(exchange):
        await read_all(exchange)
        await tokens(exchange)

    prompt = request("POST", "/v1/completions", body=b'{"prompt": "%b"}' % (b"x" * 200_000))
    async with open_rig(handler, openai=True) as rig:
        await stream_many(2)
        before = living_objects()
        # This counts the caller's and the replica's ends too.
        assert await stream_many(50) < 80_000
        assert living_objects() < before + 25
