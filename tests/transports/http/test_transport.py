import errno
import re
from contextlib import AsyncExitStack

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.transports.http.servers import (
    answering,
    connect_to_app,
    open_scripted,
    read_head,
    response,
)
from tests.transports.work import http_request, respond, send_part
from trio_longpoll import Replica, ReplicaBusyError, ReplicaUnavailableError, open_router, register
from trio_longpoll.transports.http import (
    HTTPTransport,
    Request,
    ResponseTooLargeError,
    open_replica,
)

GET = Request("GET", "/")


def token_in(head):
    return re.search(rb"replica-token: (\w+)", head)[1]


async def call_scripted(script, request=GET):
    async with open_scripted(script) as replica, HTTPTransport().connect(replica) as connection:
        return await connection.call(request)


async def test_a_plain_server_is_a_replica_that_cannot_tell_its_queue_length():
    script = answering(lambda head: response(200 if b"GET" in head else 404, b"A: b", body=b"hi"))
    async with open_scripted(script) as replica, HTTPTransport().connect(replica) as connection:
        assert await connection.probe() is None
        reply = await connection.call(GET)
    assert (reply.value.status, reply.value.headers["a"], reply.value.body) == (200, "b", b"hi")
    assert (reply.queue_length, reply.failed) == (None, False)


@pytest.mark.parametrize(
    ("status", "failed"), [(404, False), (429, False), (500, True), (503, True)]
)
async def test_any_status_is_a_reply_and_5xx_is_a_failure(status, failed):
    reply = await call_scripted(answering(lambda head: response(status, b"retry-after: 1")))
    assert (reply.value.status, reply.failed) == (status, failed)


@pytest.mark.parametrize("report", [b"0123456789ab busy 7", b"%b busy", b"%b busy -1", b""])
async def test_a_report_that_is_malformed_or_for_another_token_is_no_refusal(report):
    def refuse(head):
        return response(503, b"replica-report: " + report.replace(b"%b", token_in(head)))

    reply = await call_scripted(answering(refuse))
    assert (reply.value.status, reply.queue_length) == (503, None)
    assert "replica-report" not in reply.value.headers


async def test_the_refusal_of_something_behind_a_replica_is_that_replicas_own_reply(work):
    async with (
        connect_to_app(work.app, max_ongoing_requests=1) as behind,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(behind.call, http_request("hold"))
        await work.expect("held")

        async def pass_on(scope, receive, send):
            with await behind.pool.send("GET", "/echo", scope["headers"]) as answer:
                await respond(send, await answer.read(1000), answer.status, answer.headers)

        async with connect_to_app(pass_on) as front:
            reply = await front.call(GET)
        work.release()
    assert (reply.value.status, reply.queue_length) == (503, 0)


async def test_a_request_follows_the_path_in_the_address_and_frames_itself():
    heads = []
    request = Request("GET", "/x?q=1", {"Content-Length": "9", "Connection": "close", "A": "b"})
    async with (
        open_scripted(answering(lambda head: heads.append(head) or response(200))) as plain,
        HTTPTransport().connect(Replica("a", plain.address + "/v2/")) as connection,
    ):
        await connection.call(request)
        await connection.probe()
    assert heads[0].startswith(b"GET /v2/x?q=1 HTTP/1.1\r\n")
    assert b"\r\na: b\r\n" in heads[0]
    assert b"content-length" not in heads[0]
    assert b"close" not in heads[0]
    assert heads[1].startswith(b"OPTIONS /v2/_replica/probe HTTP/1.1\r\n")


async def test_calls_probes_and_finished_streams_share_one_connection(
    network, autojump_clock, work
):
    async with connect_to_app(work.app) as connection:
        await connection.call(http_request("echo"))
        await connection.probe()
        async with connection.stream(http_request("count")) as reply:
            assert b"".join([chunk async for chunk in reply.value]) == b"123"
        await connection.call(Request("HEAD", "/echo"))
        await connection.call(http_request("echo"))
    assert len(network.attempts) == 1


async def test_an_idle_connection_is_given_up_before_common_servers_close_it(
    network, autojump_clock, work
):
    async with connect_to_app(work.app) as connection:
        await connection.call(http_request("echo"))
        await trio.sleep(4.5)
        await connection.call(http_request("echo"))
        assert len(network.attempts) == 2


answers_before_a_close = pytest.mark.parametrize(
    ("status", "kind"), [(200, b"text/event-stream"), (500, b"text/plain")]
)


@answers_before_a_close
async def test_no_request_is_lost_to_a_server_that_closes_without_notice(mock_clock, status, kind):
    async def answer_then_close(stream):
        await read_head(stream)
        await stream.send_all(response(status, b"content-type: " + kind))
        await read_head(stream)  # The close comes at the worst time.

    async with (
        open_scripted(answer_then_close) as replica,
        HTTPTransport().connect(replica) as connection,
    ):
        for _ in range(3):
            assert (await connection.call(Request("POST", "/"))).value.status == status


@answers_before_a_close
async def test_a_connection_that_outlasts_its_rest_is_used_again(
    network, autojump_clock, status, kind
):
    async def app(scope, receive, send):
        await respond(send, b"", status, [(b"content-type", kind)])

    async with connect_to_app(app) as connection:
        for _ in range(3):
            await connection.call(GET)
            await trio.sleep(0.3)
        assert len(network.attempts) == 1
        await connection.call(GET)
        connection.pool.drop_idle()
        await wait_all_tasks_blocked()
        assert not network.connections()


async def test_a_request_lost_with_its_connection_is_not_sent_again():
    heads = []

    async def answer_only_once(stream):
        heads.append(await read_head(stream))
        await stream.send_all(response(200))
        heads.append(await read_head(stream))

    async with (
        open_scripted(answer_only_once) as replica,
        HTTPTransport().connect(replica) as connection,
    ):
        await connection.call(GET)
        with pytest.raises(ReplicaUnavailableError, match="'plain'") as caught:
            await connection.call(GET)
        assert caught.value.maybe_ran
        assert len(heads) == 2
        await connection.call(GET)
        assert await connection.probe() is None  # A probe, being harmless, is.


@pytest.mark.parametrize(
    "answer", [b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf", b"SSH-2.0-OpenSSH\r\n"]
)
async def test_half_a_response_or_another_protocol_makes_the_replica_unavailable(answer):
    async def script(stream):
        await read_head(stream)
        await stream.send_all(answer)

    with pytest.raises(ReplicaUnavailableError) as caught:
        await call_scripted(script)
    assert caught.value.maybe_ran


async def test_a_response_past_the_limit_is_an_error_of_the_call_alone(work):
    async with connect_to_app(work.app, HTTPTransport(max_response_bytes=1000)) as connection:
        with pytest.raises(ResponseTooLargeError, match="1000 bytes"):
            await connection.call(http_request("flood"))
        assert (await connection.call(http_request("echo", b"x" * 1000))).value.body == b"x" * 1000


async def echo_as_it_comes(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    while (message := await receive())["more_body"]:
        await send_part(send, message["body"])
    await send({"type": "http.response.body", "body": message["body"]})


@pytest.mark.parametrize("tls", [False, True])
async def test_a_replica_may_answer_while_it_reads_a_large_body(
    network, autojump_clock, tls, server_context, client_context
):
    body = bytes(range(256)) * 20_000
    transport = HTTPTransport(ssl_context=client_context)
    context = server_context if tls else None
    async with connect_to_app(echo_as_it_comes, transport, ssl_context=context) as connection:
        assert (await connection.call(Request("POST", "/", body=body))).value.body == body


async def test_the_limit_holds_for_what_arrives_while_a_body_is_sent(network, autojump_clock):
    transport = HTTPTransport(max_response_bytes=100_000)
    async with connect_to_app(echo_as_it_comes, transport) as connection:
        with pytest.raises(ResponseTooLargeError):
            await connection.call(Request("POST", "/", body=bytes(20_000_000)))
        assert all(each.up.total < 10_000_000 for each in network._connections)


async def test_an_early_answer_to_a_large_body_is_the_reply():
    async def refuse_unread(scope, receive, send):
        await respond(send, b"too large", 413)

    async with connect_to_app(refuse_unread) as connection:
        reply = await connection.call(Request("POST", "/", body=bytes(30_000_000)))
    assert (reply.value.status, reply.value.body) == (413, b"too large")


async def test_a_streams_head_comes_before_its_first_chunk(network, autojump_clock, work):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 502, "headers": [(b"a", b"b")]})
        await work.hold()

    async with connect_to_app(app) as connection, connection.stream(GET) as reply:
        assert (reply.value.head.status, reply.value.head.headers["a"]) == (502, "b")
        assert (reply.queue_length, reply.failed) == (1, True)


async def test_a_closed_stream_never_reads_from_its_connections_next_request(
    network, autojump_clock, work
):
    async with connect_to_app(work.app) as connection, trio.open_nursery() as nursery:
        async with connection.stream(http_request("echo")) as reply:
            await reply.value.aclose()
            nursery.start_soon(connection.call, http_request("hold"))
            await work.expect("held")
            with pytest.raises(trio.ClosedResourceError):
                await reply.value.receive()
        await wait_all_tasks_blocked()
        work.release()
    assert len(network.attempts) == 1


async def test_a_certificate_that_is_not_trusted_is_named_and_nothing_is_sent(work, server_context):
    async with connect_to_app(work.app, ssl_context=server_context) as connection:
        with pytest.raises(ReplicaUnavailableError, match="CERTIFICATE_VERIFY_FAILED") as caught:
            await connection.call(http_request("echo"))
    assert not caught.value.maybe_ran


@pytest.mark.parametrize(
    "options",
    [
        {"ssl_context": True},
        {"connect_timeout": 0},
        {"idle_timeout": "1"},
        {"max_response_bytes": 0},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        HTTPTransport(**options)


async def test_an_address_with_no_scheme_is_refused_with_the_fix():
    with pytest.raises(ValueError, match=re.escape("http://127.0.0.1:1")):
        async with HTTPTransport().connect(Replica("a", "127.0.0.1:1")):
            pass


@pytest.mark.parametrize("farewell", [b"", response(408)])
async def test_a_replica_closing_an_idle_connection_fails_no_request(host, farewell):
    close, closed = trio.open_memory_channel(0), trio.open_memory_channel(0)

    async def answer_once_then_close(stream):
        while (head := await read_head(stream)) and head.startswith(b"OPTIONS"):
            await stream.send_all(response(404))
        if head:
            await stream.send_all(response(200))
            await close[1].receive()
            await stream.send_all(farewell)
            await stream.aclose()
            await closed[0].send(None)

    async with (
        open_scripted(answer_once_then_close) as replica,
        register(host, "work", replica),
        open_router(host, "work", HTTPTransport()) as router,
    ):
        for _ in range(5):
            assert (await router.call(Request("POST", "/"))).status == 200
            await close[0].send(None)
            await closed[1].receive()
        assert router.statistics().retries == 0


async def test_a_replica_outlasts_the_idle_connections_of_routers(
    network, autojump_clock, host, work
):
    async def serve(task_status):
        async with open_replica(host, "work", work.app) as served:
            task_status.started(served.replica)
            await trio.sleep(1)

    async with trio.open_nursery() as nursery:
        async with HTTPTransport().connect(await nursery.start(serve)) as connection:
            await connection.call(http_request("echo"))
            await trio.sleep(3.9)
            with pytest.raises(ReplicaBusyError, match="draining"):
                await connection.call(http_request("echo"))
            await trio.sleep(0.3)  # With no connection left, it has no reason to stay.
            with pytest.raises(ReplicaUnavailableError) as caught:
                await connection.call(http_request("echo"))
        assert not caught.value.maybe_ran


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.0 200 OK\r\n\r\nhi",
        b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n" + response(200, body=b"hi"),
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nlink: x\r\n\r\n",
        response(200, body=b"hi") + response(500, b"link: x", body=b"unasked"),
    ],
)
async def test_a_plain_server_may_frame_its_response_in_any_way(answer):
    async def script(stream):
        await read_head(stream)
        await stream.send_all(answer)

    reply = (await call_scripted(script)).value
    assert (reply.status, reply.body) == (200, b"hi")
    assert "link" not in reply.headers


async def test_headers_that_concern_one_hop_stop_at_the_router():
    heads = []
    headers = [
        ("Proxy-Authorization", "Basic c2VjcmV0"),
        ("Proxy-Connection", "keep-alive"),
        ("Connection", "keep-alive, X-One"),
        ("Connection", "\tx-two ,replica-token"),
        ("X-One", "1"),
        ("X-Two", "2"),
        ("Authorization", "Bearer kept"),
    ]
    script = answering(lambda head: heads.append(head) or response(200))
    await call_scripted(script, Request("GET", "/", headers))
    names = re.findall(rb"\r\n([\w-]+):", heads[0])
    assert sorted(names) == [b"authorization", b"host", b"replica-token"]


async def test_an_idle_connection_is_closed_though_no_further_call_comes(network, work):
    async with connect_to_app(work.app) as connection:
        await connection.call(http_request("echo"))
        assert len(network.connections()) == 1
        await trio.sleep(5)
        assert not network.connections()


async def test_a_connection_may_be_entered_under_a_timeout_and_left_outside_it(network):
    async with AsyncExitStack() as stack:
        with trio.fail_after(1):
            connecting = HTTPTransport().connect(Replica("a", "http://127.0.0.1:1"))
            connection = await stack.enter_async_context(connecting)
        await trio.sleep(2)
        with pytest.raises(ReplicaUnavailableError, match="refused"):
            await connection.probe()


async def test_no_replica_is_blamed_when_this_machine_has_no_descriptor(network, monkeypatch):
    async def connect(host, port):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(network, "connect", connect)
    async with HTTPTransport().connect(Replica("a", "http://127.0.0.1")) as connection:
        assert await connection.probe() is None
        with pytest.raises(OSError, match="Too many open files") as caught:
            await connection.call(Request("GET", "/"))
    assert not isinstance(caught.value, ReplicaUnavailableError)


async def test_a_body_that_a_replica_could_take_for_a_request_is_its_connections_last(network):
    async def app(scope, receive, send):
        seen.append(dict(scope["headers"]).get(b"connection"))
        await respond(send)

    seen = []
    async with connect_to_app(app) as connection:
        await connection.call(Request("POST", "/", body=b"GET /admin HTTP/1.1\r\nHost: h\r\n\r\n"))
        await connection.call(Request("POST", "/", body=b"{}"))
    assert (seen, len(network.attempts)) == ([b"close", None], 2)
