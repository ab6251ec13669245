"""The ASGI server behind ``open_replica``."""

import contextvars
import logging
from contextlib import asynccontextmanager

import httpx
import pytest
import trio
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from trio.testing import wait_all_tasks_blocked

from tests.transports.http.servers import connect_to_app
from tests.transports.work import CHUNK, http_request, read_body, respond, send_part
from trio_longpoll import ReplicaUnavailableError
from trio_longpoll.transports.http import HTTPTransport, ReplicaMiddleware, Request, open_replica
from trio_longpoll.transports.http._asgi import ALLOWED_BYTES

GET = Request("GET", "/")
START = {"type": "http.response.start", "status": 200}


def errors_in(caplog):
    return [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_the_scope_describes_the_request(network, autojump_clock):
    scopes = []

    async def app(scope, receive, send):
        scopes.append(scope)
        await respond(send)

    async with connect_to_app(app, port=8000) as connection:
        await connection.call(Request("PUT", "/caf%C3%A9%2F?a=%20", [("X", "1"), ("X", "2")]))
    headers = [(b"host", b"127.0.0.1:8000"), (b"x", b"1"), (b"x", b"2"), (b"content-length", b"0")]
    assert scopes == [
        {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": "1.1",
            "method": "PUT",
            "scheme": "http",
            "path": "/café/",
            "raw_path": b"/caf%C3%A9%2F",
            "query_string": b"a=%20",
            "root_path": "",
            "headers": headers,
            "client": ("127.0.0.1", 50000),
            "server": ("127.0.0.1", 8000),
            "state": {},
        }
    ]


async def test_the_scope_names_the_caller(host):
    async def app(scope, receive, send):
        await respond(send, b"%b:%d" % (scope["client"][0].encode(), scope["client"][1]))

    async with open_replica(host, "work", app) as served, httpx.AsyncClient() as client:
        response = await client.get(served.replica.address)
        caller = response.extensions["network_stream"].get_extra_info("client_addr")
    assert response.text == f"{caller[0]}:{caller[1]}"


async def test_starlette_runs_with_lifespan_state_streams_and_background_tasks(host, work, caplog):
    events = []

    @asynccontextmanager
    async def lifespan(app):
        events.append("up")
        yield {"pool": "ready"}
        events.append("down")

    async def state(request):
        return JSONResponse(request.state.pool, background=BackgroundTask(work.hold))

    async def upper(request):
        return StreamingResponse(iter([part.upper() async for part in request.stream()]))

    async def parts():
        yield b"one "
        yield b"two"

    app = Starlette(
        routes=[Route("/", state), Route("/", upper, methods=["POST"])], lifespan=lifespan
    )
    async with (
        open_replica(host, "work", app, max_ongoing_requests=1) as served,
        httpx.AsyncClient(base_url=served.replica.address, trust_env=False) as client,
    ):
        assert events == ["up"]
        assert (await client.get("/")).json() == "ready"
        await work.expect("held")  # It holds up neither the slot nor the connection.
        assert (await client.post("/", content=parts())).text == "ONE TWO"
        work.release()
    assert events == ["up", "down"]
    assert not errors_in(caplog)


async def test_a_handler_that_waits_in_receive_is_told_that_the_caller_has_gone(
    network, autojump_clock, caplog
):
    seen = []

    async def app(scope, receive, send):
        await read_body(receive)
        seen.append(await receive())
        with trio.CancelScope(shield=True), pytest.raises(OSError, match="closed") as caught:
            await respond(send)
        seen.append("refused")
        raise caught.value

    async with connect_to_app(app) as connection:
        with trio.move_on_after(1):
            await connection.call(GET)
        await wait_all_tasks_blocked()
        assert seen == [{"type": "http.disconnect"}, "refused"]
    assert not errors_in(caplog)


async def test_work_after_the_response_outlasts_the_connection_and_delays_the_exit(
    network, autojump_clock
):
    events = []

    async def app(scope, receive, send):
        await trio.sleep(1)
        await respond(send, bytes(1_000_000))
        await send({"type": "http.response.body", "body": b"ignored"})
        await read_body(receive)
        events.append(await receive())
        await trio.sleep(10)
        events.append("finished")

    async with connect_to_app(app) as connection:
        await connection.call(GET)
    assert events == [{"type": "http.disconnect"}, "finished"]


async def test_context_variables_do_not_pass_from_one_request_to_the_next(network, autojump_clock):
    user = contextvars.ContextVar("user", default=b"nobody")

    async def app(scope, receive, send):
        await respond(send, user.get())
        user.set(b"somebody")

    async with connect_to_app(app) as connection:
        assert [(await connection.call(GET)).value.body for _ in range(2)] == [b"nobody"] * 2


def with_length(length):
    return {**START, "headers": [(b"content-length", length)]}


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "returned before"),
        ([START], "returned before"),
        ([START, START], "expects 'http.response.body'"),
        ([{"type": "http.response.body"}], "expects 'http.response.start'"),
        ([{**START, "status": 99}], "status must be"),
        ([START, {"type": "http.response.body", "body": "text"}], "must be bytes"),
        ([{**START, "headers": [(b"a", b"\n")]}, {"type": "http.response.body"}], "line break"),
        ([with_length(b"1"), {"type": "http.response.body", "body": b"ab"}], "content-length"),
        ([with_length(b"3"), {"type": "http.response.body", "body": b"ab"}], "content-length"),
    ],
)
async def test_an_app_that_breaks_the_protocol_is_logged_and_answered_for(
    network, autojump_clock, caplog, messages, cause
):
    async def app(scope, receive, send):
        for message in messages:
            await send(message)

    async with connect_to_app(app) as connection:
        assert (await connection.call(GET)).value.status == 500
        assert await connection.probe() == 0
    [record] = errors_in(caplog)
    assert cause in str(record.exc_info[1])


async def test_an_app_that_fails_in_mid_response_never_looks_complete(network, autojump_clock):
    async def app(scope, receive, send):
        await send(START)
        await send_part(send, b"half")
        raise ValueError

    async with connect_to_app(app) as connection:
        with pytest.raises(ReplicaUnavailableError, match="before the response was whole"):
            await connection.call(GET)


async def test_a_send_that_the_app_cuts_short_is_followed_by_nothing(network, autojump_clock):
    async def app(scope, receive, send):
        await send(START)
        with trio.move_on_after(1):
            await send_part(send, bytes(1_000_000))
        await send_part(send, b"x" * 1_000_000)

    async with connect_to_app(app) as connection, connection.stream(GET) as reply:
        await trio.sleep(2)
        with pytest.raises(ReplicaUnavailableError):  # noqa: PT012
            async for chunk in reply.value:
                assert b"x" not in chunk


async def test_asking_whether_the_caller_has_gone_loses_no_body(network, autojump_clock):
    async def echo(request):
        assert not await request.is_disconnected()
        return Response(await request.body())

    async with connect_to_app(Starlette(routes=[Route("/", echo, methods=["POST"])])) as connection:
        with trio.fail_after(5):
            assert (await connection.call(Request("POST", "/", body=b"hi"))).value.body == b"hi"


async def test_an_app_that_is_a_replica_already_keeps_its_capacity(host, work):
    async with open_replica(host, "work", ReplicaMiddleware(work.app, 7)) as served:
        assert served.replica.max_ongoing_requests == 7


async def test_head_on_an_endless_stream_is_answered_and_ends_it(
    network, autojump_clock, work, caplog
):
    async with connect_to_app(work.app) as connection:
        assert (await connection.call(Request("HEAD", "/flood"))).value.body == b""
        await wait_all_tasks_blocked()
    assert work.flooded == 2 + ALLOWED_BYTES // len(CHUNK)
    assert not errors_in(caplog)


async def test_the_app_cannot_double_the_servers_headers(network, autojump_clock):
    async def app(scope, receive, send):
        given = [(b"Transfer-Encoding", b"chunked"), (b"date", b"x"), (b"connection", b"close")]
        await respond(send, b"hi", headers=given)

    async with connect_to_app(app) as connection:
        response = (await connection.call(GET)).value
    assert [name for name, _ in response.headers.raw] == [b"date", b"content-length", b"connection"]
    assert response.body == b"hi"


async def test_a_body_is_read_no_faster_than_the_app_takes_it(network, autojump_clock, work):
    async def app(scope, receive, send):
        await work.hold()
        await respond(send, b"%d" % len(await read_body(receive)))

    async def release():
        await wait_all_tasks_blocked()
        assert network.connections()[0].up.total < 1_000_000
        work.release()

    async with connect_to_app(app) as connection, trio.open_nursery() as nursery:
        nursery.start_soon(release)
        reply = await connection.call(Request("POST", "/", body=bytes(5_000_000)))
    assert reply.value.body == b"5000000"


async def test_a_client_that_asks_is_told_to_continue(network, autojump_clock, host, work):
    async with (
        open_replica(host, "work", work.app, port=8000),
        await network.connect("127.0.0.1", 8000) as link,
    ):
        await link.send_all(
            b"POST /echo HTTP/1.1\r\nHost: h\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\n"
        )
        assert await link.receive_some() == b"HTTP/1.1 100 Continue\r\n\r\n"
        await link.send_all(b"hi")
        assert (await link.receive_some()).endswith(b"\r\n\r\nhi")


async def test_a_body_that_is_cut_short_never_looks_complete(network, autojump_clock, host, work):
    async with open_replica(host, "work", work.app, port=8000) as served:
        async with await network.connect("127.0.0.1", 8000) as link:
            await link.send_all(b"POST /echo HTTP/1.1\r\nHost: h\r\ncontent-length: 9\r\n\r\nhalf")
            await wait_all_tasks_blocked()
            assert served.queue_length == 1
        await wait_all_tasks_blocked()
        assert served.queue_length == 0
    assert work.runs == []


async def test_a_caller_that_stops_reading_loses_its_slot_in_the_end(
    network, autojump_clock, work, caplog
):
    async with connect_to_app(work.app) as connection, connection.stream(http_request("flood")):
        await trio.sleep(290)
        assert await connection.probe() == 1
        await trio.sleep(20)
        assert await connection.probe() == 0
    assert not errors_in(caplog)


def lifespan_app(*answers):
    async def app(scope, receive, send):
        for answer in answers:
            await receive()
            if answer is None:
                await trio.sleep_forever()
            await send({"type": f"lifespan.{answer}", "message": "no database"})

    return app


async def test_a_replica_whose_start_up_fails_is_never_listed(network, autojump_clock, host):
    with pytest.raises(RuntimeError, match="startup failed: no database"):
        async with open_replica(host, "work", lifespan_app("startup.failed")):
            pytest.fail("it started")
    assert not network.acceptors


async def test_a_start_up_that_hangs_can_be_cancelled(network, autojump_clock, host):
    with trio.move_on_after(100):
        async with open_replica(host, "work", lifespan_app(None)):
            pytest.fail("it started")
    assert not (await host.get(prefixes=["replicas/"])).changed


async def test_a_failed_shutdown_is_raised_and_a_hung_one_is_cut_off(
    network, autojump_clock, host, caplog
):
    with pytest.raises(RuntimeError, match="shutdown failed: no database"):
        async with open_replica(host, "work", lifespan_app("startup.complete", "shutdown.failed")):
            pass
    async with open_replica(host, "work", lifespan_app("startup.complete", None)):
        pass
    assert "cut off after 30 s" in caplog.text


async def test_a_lifespan_that_breaks_after_its_start_is_logged(
    network, autojump_clock, host, caplog
):
    async with open_replica(host, "work", lifespan_app("startup.complete", "nonsense")):
        pass
    assert "lifespan failed" in caplog.text


async def test_an_app_that_knows_no_lifespan_is_served(network, autojump_clock, host, caplog):
    async with (
        open_replica(host, "work", lambda scope, receive, send: respond(send, b"hi")) as served,
        HTTPTransport().connect(served.replica) as connection,
    ):
        assert (await connection.call(GET)).value.body == b"hi"
    assert not errors_in(caplog)


async def test_a_request_that_waits_to_continue_is_refused_without_its_body(
    network, autojump_clock, host
):
    async def hang(scope, receive, send):
        if scope["type"] == "http":
            await trio.sleep_forever()

    async with (
        open_replica(host, "work", hang, port=8000, max_ongoing_requests=1),
        await network.connect("127.0.0.1", 8000) as first,
        await network.connect("127.0.0.1", 8000) as second,
    ):
        for link in (first, second):
            await link.send_all(
                b"PUT / HTTP/1.1\r\nHost: h\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\n"
            )
            await trio.sleep(1)
        assert first.receive_nowait() is None
        assert second.receive_nowait().startswith(b"HTTP/1.1 503 ")


async def test_requests_on_one_connection_share_no_context(network):
    variable, seen = contextvars.ContextVar("variable", default=None), []

    async def app(scope, receive, send):
        seen.append(variable.get())
        variable.set("stale")
        await respond(send)

    async with connect_to_app(app) as connection:
        for _ in range(3):
            await connection.call(GET)
    assert seen == [None] * 3


async def test_work_after_a_response_neither_delays_nor_closes_its_connection(network):
    async def app(scope, receive, send):
        await respond(send)
        await trio.sleep(1)

    async with connect_to_app(app) as connection:
        for _ in range(3):
            await connection.call(GET)
        assert (trio.current_time(), len(network.attempts)) == (0, 1)
        await trio.sleep(1.1)
        await connection.call(GET)
        assert len(network.attempts) == 1
