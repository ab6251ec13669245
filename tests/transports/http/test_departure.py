"""When an app under ``open_replica`` is told that its caller has gone, and when it is not."""

import pytest
import trio
from quart_trio import QuartTrio
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import StreamingResponse
from starlette.routing import Route

from tests.support.serving import open_raw, read_until
from tests.transports.http.servers import connect_to_app
from tests.transports.work import respond, send_part
from trio_longpoll.transports.http import HTTPTransport, Request, open_replica


@pytest.mark.parametrize("method", ["GET", "HEAD"])
async def test_a_generator_finishes_what_it_does_after_its_last_chunk(network, method):
    app = QuartTrio(__name__)
    events = []

    @app.get("/")
    async def index():
        async def parts():
            yield b"one "
            yield b"two"
            await trio.sleep(1)
            events.append("finished")

        return parts(), 200, {"Content-Length": "7"}

    async with connect_to_app(app) as connection:
        response = (await connection.call(Request(method, "/"))).value
        assert (response.body, events) == (b"one two" * (method == "GET"), [])
    assert events == ["finished"]


async def test_a_background_task_runs_after_head_on_a_stream(network):
    events = []

    async def parts():
        for _ in range(5):
            yield b"part"

    async def note():
        await trio.sleep(60)
        events.append("finished")

    async def index(request):
        return StreamingResponse(parts(), background=BackgroundTask(note))

    async with connect_to_app(Starlette(routes=[Route("/", index)])) as connection:
        assert (await connection.call(Request("HEAD", "/"))).value.status == 200
        await trio.sleep(100)
    assert events == ["finished"]


@pytest.mark.parametrize("pause", [1, 1000])
async def test_a_slow_endless_stream_is_ended_soon_after_head(network, pause):
    ended_at = []

    async def app(scope, receive, send):
        async def listen():
            while (await receive())["type"] != "http.disconnect":
                pass
            nursery.cancel_scope.cancel()

        await send({"type": "http.response.start", "status": 200})
        try:
            async with trio.open_nursery() as nursery:
                if pause > 1:
                    nursery.start_soon(listen)
                while True:
                    await send_part(send, b"tick")
                    await trio.sleep(pause)
        finally:
            ended_at.append(trio.current_time())

    async with connect_to_app(app) as connection:
        await connection.call(Request("HEAD", "/"))
        await trio.sleep(100)
        assert ended_at == [10]


@pytest.mark.parametrize("size", [300_000, 1_000_000, 30_000_000])
async def test_a_handler_that_has_not_read_its_body_is_cancelled_when_the_caller_leaves(
    host, work, size
):
    async with (
        open_replica(host, "work", lambda scope, *_: hold(scope, work)) as served,
        HTTPTransport().connect(served.replica) as connection,
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(connection.call, Request("POST", "/", body=bytes(size)))
            await work.expect("held")
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        await work.expect("cancelled")
        assert await connection.probe() == 0


async def hold(scope, work):
    if scope["type"] == "http":
        await work.hold()


@pytest.mark.parametrize("streams", [False, True])
async def test_a_caller_that_half_closes_gets_the_whole_of_a_slow_answer(network, host, streams):
    async def app(scope, receive, send):
        if not streams:
            await trio.sleep(200)
            return await respond(send, b"done")
        await trio.sleep(0.001)  # A close that comes after the response has begun is a departure.
        await send({"type": "http.response.start", "status": 200})
        await send_part(send, b"begun")
        await trio.sleep(5)
        return await send({"type": "http.response.body", "body": b"done"})

    async def http_only(scope, receive, send):
        if scope["type"] == "http":
            await app(scope, receive, send)

    async with (
        open_replica(host, "work", http_only) as served,
        open_raw(served.replica.address) as link,
    ):
        link.send_nowait(b"GET / HTTP/1.0\r\n\r\n")
        await link.send_eof()
        answer = await read_until(link)
    assert answer.startswith(b"HTTP/1.1 200 OK\r\n") and answer.endswith(b"done")
