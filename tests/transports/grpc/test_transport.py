import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from unittest.mock import Mock

import grpc
import pytest
import trio
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, wrappers_pb2
from trio.testing import wait_all_tasks_blocked

from tests.support.programs import free_port
from tests.transports.work import add_methods, grpc_request, until
from trio_longpoll import (
    Replica,
    ReplicaBusyError,
    ReplicaUnavailableError,
    open_client,
    open_host,
    open_router,
    open_server,
)
from trio_longpoll.transports.grpc import GRPCTransport, ReplicaInterceptor, Request, open_replica
from trio_longpoll.transports.grpc._channels import Channel

from .servers import Proxy, aborting, connect_to_server, echo

UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


async def test_a_plain_server_is_a_replica_that_cannot_tell_its_queue_length():
    async with connect_to_server(unary=[echo]) as connection:
        assert await connection.probe() is None
        reply = await connection.call(grpc_request("echo", b"hi"))
    assert (reply.value, reply.queue_length) == (b"hi", None)


@pytest.mark.parametrize(
    "name", ["RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "CANCELLED", "INTERNAL"]
)
async def test_other_statuses_are_the_applications_even_with_anothers_report(name):
    abort = aborting(grpc.StatusCode[name], trailers=[("replica-report", "0123456789ab busy 7")])
    async with connect_to_server(unary=[abort]) as connection:
        with pytest.raises(grpc.RpcError) as caught:
            await connection.call(grpc_request("abort"))
    assert caught.value.code().name == name


async def test_unavailable_from_a_plain_server_may_have_run_whatever_its_words():
    abort = aborting(UNAVAILABLE, "failed to connect to all addresses; last error: refused")
    async with connect_to_server(unary=[abort]) as connection:
        with pytest.raises(ReplicaUnavailableError, match="replica 'a'") as caught:
            await connection.call(grpc_request("abort"))
    assert caught.value.maybe_ran


async def test_unavailable_that_a_handler_passes_on_is_the_applications():
    abort = aborting(UNAVAILABLE, trailers=[("replica-report", "x draining 0"), ("why", "db")])
    async with connect_to_server(ReplicaInterceptor(), unary=[abort]) as connection:
        with pytest.raises(grpc.RpcError) as caught:
            await connection.call(grpc_request("abort"))
    assert caught.value.code() is UNAVAILABLE
    assert dict(caught.value.trailing_metadata())["why"] == "db"


async def test_a_stream_gives_its_metadata_its_messages_and_then_its_error():
    def tell(body, context):
        given = dict(context.invocation_metadata())
        context.send_initial_metadata([("user", given["user"]), ("id-bin", given["id-bin"])])
        yield b""
        context.abort(UNAVAILABLE, "gone")

    request = grpc_request("tell", metadata={"User": "u1", "id-bin": b"\xff", "replica-token": "x"})
    async with (
        connect_to_server(streaming=[tell]) as connection,
        connection.stream(request) as reply,
    ):
        assert reply.value.head == (("user", "u1"), ("id-bin", b"\xff"))
        assert await reply.value.receive() == b""
        with pytest.raises(ReplicaUnavailableError, match="gone"):
            await reply.value.receive()


async def test_a_call_of_a_streaming_method_that_sends_nothing_is_an_error():
    def nothing(body, context):
        yield from ()

    async with connect_to_server(streaming=[nothing]) as connection:
        with pytest.raises((ValueError, grpc.RpcError)):
            await connection.call(grpc_request("nothing"))


@pytest.mark.parametrize("method", ["count", "flood"])
async def test_a_call_of_a_streaming_method_says_to_stream_it(work, method):
    async with connect_to_server(add=work.add_handlers) as connection:
        for _ in range(2):
            with trio.fail_after(20), pytest.raises(ValueError, match=r"more than one .* stream"):
                await connection.call(grpc_request(method))
        assert (await connection.call(grpc_request("echo", b"hi"))).value == b"hi"


async def test_a_declared_stream_may_be_called_for_as_long_as_it_sends_one_message():
    def repeat(body, context):
        yield from [body] * len(body[2:])

    file = descriptor_pb2.FileDescriptorProto(name="work.proto", package="test", syntax="proto3")
    file.message_type.add(name="Text").field.add(name="text", number=1, type=9, label=1)
    file.service.add(name="Work").method.add(
        name="repeat", input_type="Text", output_type="Text", server_streaming=True
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    text = message_factory.GetMessageClass(pool.FindMessageTypeByName("test.Text"))
    async with connect_to_server(streaming=[repeat]) as connection:
        assert (await connection.call(grpc_request("repeat", text(text="a")))).value.text == "a"
        with trio.fail_after(20), pytest.raises(ValueError, match="more than one"):
            await connection.call(grpc_request("repeat", text(text="abc")))


@pytest.mark.parametrize("code", [code for code in grpc.StatusCode if code.name != "OK"])
async def test_the_statuses_that_stand_for_5xx_are_the_replicas_fault(code):
    faults = [
        "UNKNOWN",
        "DEADLINE_EXCEEDED",
        "UNIMPLEMENTED",
        "INTERNAL",
        "UNAVAILABLE",
        "DATA_LOSS",
    ]
    async with connect_to_server(ReplicaInterceptor(), unary=[aborting(code)]) as connection:
        with pytest.raises(grpc.RpcError) as caught:
            await connection.call(grpc_request("abort"))
    assert caught.value.code() is code
    assert connection.is_fault(caught.value) is (code.name in faults)
    assert not connection.is_fault(TypeError("not a request"))


@pytest.mark.parametrize("how", ["call", "stream", "stream with a message"])
@pytest.mark.parametrize(("name", "failures"), [("INTERNAL", 5), ("NOT_FOUND", 20)])
async def test_a_replica_is_ejected_for_its_own_faults_alone(host, work, how, name, failures):
    def count(body, context):
        if how == "stream with a message":
            yield b"1"
        context.abort(grpc.StatusCode[name], "no")

    def echo(body, context):
        context.abort(grpc.StatusCode[name], "no")

    async def use():
        if how == "call":
            await router.call(grpc_request("echo"))
        else:
            async with router.stream(grpc_request("count")) as messages:
                assert [each async for each in messages] == [b"1", b"2", b"3"]

    class SickFirst:
        def choose(self, candidates, context):
            return max(candidates, key=lambda each: each.replica.id == "sick")

    seen = []
    sick = partial(add_methods, unary=[echo], streaming=[count])
    async with (
        open_replica(host, "work", sick, id="sick"),
        open_replica(host, "work", work.add_handlers),
        open_router(host, "work", GRPCTransport(), policy=SickFirst()) as router,
    ):
        await until(lambda: [each.queue_length for each in replicas(router)] == [0, 0])
        for _ in range(20):
            try:
                await use()
            except grpc.RpcError as error:
                seen.append(error.code().name)
    assert seen == [name] * failures


async def test_an_idempotent_call_that_exhausts_a_replica_goes_to_another(host, work):
    def echo(body, context):
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many")

    async with (
        open_replica(host, "work", partial(add_methods, unary=[echo]), id="full"),
        open_replica(host, "work", work.add_handlers),
        open_router(host, "work", GRPCTransport()) as router,
    ):
        await until(lambda: [each.queue_length for each in replicas(router)] == [0, 0])
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            await router.call(grpc_request("echo"), where=lambda each: each.id == "full")
        with trio.fail_after(60):
            while router.statistics().retries < 2:
                await router.call(grpc_request("echo"), idempotent=True)
        assert router.statistics().failures == 1


def replicas(router):
    return router.statistics().replicas.values()


async def test_a_deadline_that_the_caller_sent_is_not_held_against_the_replica(work, mock_clock):
    async with connect_to_server(add=work.add_handlers) as connection:
        with pytest.raises(grpc.RpcError) as caught:  # noqa: PT012
            # Trio's clock stands still, so only gRPC sees this deadline pass.
            with trio.move_on_after(0.2):
                async with connection.stream(grpc_request("drip")) as reply:
                    await reply.value.receive()
                    await reply.value.receive()
        assert not connection.is_fault(caught.value)


async def test_a_request_may_be_as_large_as_a_reply(host, work):
    body = bytes(6 * 2**20)
    async with (
        open_replica(host, "work", work.add_handlers) as served,
        GRPCTransport().connect(served.replica) as connection,
    ):
        assert (await connection.call(grpc_request("echo", body))).value == body


async def test_a_replica_lets_its_caller_ping_during_a_long_call(host, work, nursery):
    async def release_after_pings():
        await work.expect("held")
        before = proxy.sent.count(ping)
        # By default, a server hangs up on the fourth.
        await proxy.wait(lambda: proxy.sent.count(ping) >= before + 5)
        work.release()

    ping = bytes([0, 0, 8, 6, 0, 0, 0, 0, 0])  # The header of an HTTP/2 PING frame.
    options = {"grpc.keepalive_time_ms": 150, "grpc.http2.max_pings_without_data": 0}
    async with open_replica(host, "work", work.add_handlers) as served:
        proxy = await Proxy(served.replica.address).start(nursery)
        async with GRPCTransport(options=options).connect(proxy.replica) as connection:
            nursery.start_soon(release_after_pings)
            assert (await connection.call(grpc_request("hold", b"hi"))).value == b"hi"


async def test_protobuf_replies_have_the_declared_or_the_given_type():
    file = descriptor_pb2.FileDescriptorProto(name="work.proto", package="test", syntax="proto3")
    for name in ("Question", "Answer"):
        file.message_type.add(name=name).field.add(name="text", number=1, type=9, label=1)
    file.service.add(name="Work").method.add(
        name="echo", input_type="Question", output_type="Answer"
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    question = message_factory.GetMessageClass(pool.FindMessageTypeByName("test.Question"))(
        text="q"
    )
    async with connect_to_server(unary=[echo]) as connection:
        answer = (await connection.call(grpc_request("echo", question))).value
        assert (answer.DESCRIPTOR.name, answer.text) == ("Answer", "q")
        request = grpc_request("echo", question, reply_type=wrappers_pb2.StringValue)
        assert (await connection.call(request)).value.value == "q"
    with pytest.raises(ValueError, match="reply_type="):
        grpc_request("other", question)


async def test_the_callers_deadline_is_the_grpc_deadline():
    def remaining(body, context):
        return b"%d" % min(context.time_remaining(), 1e9)

    async with connect_to_server(unary=[remaining]) as connection:
        with trio.fail_after(1000):
            assert 900 < int((await connection.call(grpc_request("remaining"))).value) < 1100
        assert int((await connection.call(grpc_request("remaining"))).value) == 1e9


async def test_a_deadline_is_a_cancellation_whichever_side_sees_it_first(work):
    async with connect_to_server(add=work.add_handlers) as connection:
        for _ in range(20):
            with trio.move_on_after(0.01) as scope:
                await connection.call(grpc_request("hold"))
            assert scope.cancelled_caught


async def test_unary_calls_take_no_thread_each(monkeypatch):
    def wait(body, context):
        turns.acquire(timeout=60)
        return body

    turns, started = threading.Semaphore(0), []
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: (started.append(self), start(self)))
    async with connect_to_server(unary=[wait], workers=1) as connection:
        for turn, at_once in enumerate([1] * 52 + [100]):
            if turn == 2:  # The first call shows that the method is unary, and the second is one.
                started.clear()
            async with trio.open_nursery() as nursery:
                for _ in range(at_once):
                    nursery.start_soon(connection.call, grpc_request("wait"))
                # A call that is answered before trio waits for it would keep no thread.
                await wait_all_tasks_blocked()
                turns.release(at_once)
        assert not started  # The channel's one thread and the server's one worker are kept.


async def test_more_streams_can_wait_than_trio_allows_threads(host, work):
    async def read():
        async with connection.stream(grpc_request("drip")) as reply:
            assert [chunk async for chunk in reply.value] == [b"1", b"2"]

    trio.to_thread.current_default_thread_limiter().total_tokens = 1
    async with (
        connect_to_server(add=work.add_handlers) as connection,
        trio.open_nursery() as nursery,
    ):
        for _ in range(3):
            nursery.start_soon(read)
            await work.expect("held")
        await trio.to_thread.run_sync(int)
        work.release()


def test_a_completion_after_the_trio_run_has_ended_is_harmless(caplog):
    future = Future()
    future.set_running_or_notify_cancel()  # As a call whose cancellation is slow to take hold.

    async def give_up():
        channel = Channel(Mock(**{"unary_unary.return_value.future.return_value": future}))
        with trio.move_on_after(0):
            await channel.unary("/a/b")
        await channel.close().wait()

    trio.run(give_up)
    late = threading.Thread(target=future.set_result, args=[b""])
    late.start()
    late.join()
    assert not caplog.records


async def test_a_reply_past_the_limit_is_an_error_of_the_call_alone():
    transport = GRPCTransport(max_response_bytes=1000)
    async with connect_to_server(transport=transport, unary=[echo]) as connection:
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            await connection.call(grpc_request("echo", bytes(2000)))


async def test_a_call_that_outlives_its_connection_is_told_that_it_is_closed(host, work):
    async def call():
        for _ in range(2):
            with pytest.raises(trio.ClosedResourceError):
                await connection.call(grpc_request("hold"))

    async with (
        open_replica(host, "work", work.add_handlers) as served,
        trio.open_nursery() as nursery,
        GRPCTransport().connect(served.replica) as connection,
    ):
        nursery.start_soon(call)
        await work.expect("held")
    await work.expect("cancelled")


async def test_a_replica_closing_an_idle_connection_fails_no_request(host, work, sockets):
    options = {"grpc.max_connection_idle_ms": 50}
    async with (
        open_replica(host, "work", work.add_handlers, options=options) as served,
        GRPCTransport().connect(served.replica) as connection,
    ):
        before = sockets()
        for _ in range(3):
            assert (await connection.call(grpc_request("echo", b"hi"))).value == b"hi"
            await until(lambda: sockets() <= before)


async def test_a_replica_that_limits_its_connections_age_fails_no_request(host, work, nursery):
    options = {"grpc.max_connection_age_ms": 100}
    async with open_replica(host, "work", work.add_handlers, options=options) as served:
        proxy = await Proxy(served.replica.address).start(nursery)
        async with GRPCTransport().connect(proxy.replica) as connection:
            while proxy.accepted < 3:
                assert (await connection.call(grpc_request("echo", b"hi"))).value == b"hi"


async def test_a_replica_can_start_before_its_source(work, caplog):
    async def serve():
        async with (
            open_client(f"http://127.0.0.1:{port}", timeout=0.1) as client,
            open_replica(client, "work", work.add_handlers, ttl=1, wait_for_source=True),
        ):
            await trio.sleep_forever()

    port = free_port()
    async with open_host() as host, trio.open_nursery() as nursery:
        nursery.start_soon(serve)
        await until(lambda: "waiting for the source" in caplog.text)
        async with (
            open_server(host, port=port),
            open_router(host, "work", GRPCTransport()) as router,
        ):
            assert await router.call(grpc_request("echo", b"hi")) == b"hi"
            nursery.cancel_scope.cancel()


async def test_proxy_variables_are_ignored(monkeypatch):
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listeners[0] as proxy:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.socket.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        async with connect_to_server(unary=[echo]) as connection:
            assert (await connection.call(grpc_request("echo", b"direct"))).value == b"direct"


async def test_tls_checks_the_replicas_certificate(work, authority):
    issued = authority.issue_cert("127.0.0.1")
    pair = (issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes())
    trusting = GRPCTransport(credentials=grpc.ssl_channel_credentials(authority.cert_pem.bytes()))
    doubting = GRPCTransport(credentials=grpc.ssl_channel_credentials())
    credentials = grpc.ssl_server_credentials([pair])
    async with (
        open_host() as host,
        open_replica(host, "work", work.add_handlers, credentials=credentials) as served,
    ):
        async with trusting.connect(served.replica) as connection:
            assert (await connection.call(grpc_request("echo", b"hi"))).value == b"hi"
        async with doubting.connect(served.replica) as connection:
            with pytest.raises(ReplicaUnavailableError) as caught:
                await connection.call(grpc_request("echo"))
    assert not caught.value.maybe_ran


async def test_calls_that_wait_for_a_worker_count_and_probes_do_not_wait(work):
    interceptor = ReplicaInterceptor(2)
    async with (
        connect_to_server(interceptor, workers=1, add=work.add_handlers) as connection,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(connection.call, grpc_request("hold", b"first"))
        await work.expect("held")
        async with trio.open_nursery() as waiting:
            waiting.start_soon(connection.call, grpc_request("echo", b"never started"))
            await until(lambda: interceptor.queue_length == 2)
            assert await connection.probe() == 2
            with pytest.raises(ReplicaBusyError):
                await connection.call(grpc_request("echo"))
            waiting.cancel_scope.cancel()
        await connection.probe()  # On the same connection, so the cancellation has arrived.
        work.release()
        await until(lambda: interceptor.queue_length == 0)


async def test_every_kind_of_method_frees_its_slot_for_other_clients_too(host):
    def push(body, context, send):
        threading.Thread(target=lambda: (go.wait(60), send(body), send(None))).start()

    def add_handlers(server):
        methods = {
            "join": grpc.stream_unary_rpc_method_handler(lambda parts, _: b"".join(parts)),
            "relay": grpc.stream_stream_rpc_method_handler(lambda parts, _: parts),
            "push": grpc.unary_stream_rpc_method_handler(push),
            "parse": grpc.unary_unary_rpc_method_handler(echo, request_deserializer=int),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", methods)])

    def use(address):
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            assert channel.stream_unary("/t/join")(iter([b"a", b"b"])) == b"ab"
            assert list(channel.stream_stream("/t/relay")(iter([b"a", b"b"]))) == [b"a", b"b"]
            pushed = channel.unary_stream("/t/push")(b"a")
            while not served.queue_length:
                time.sleep(0.001)
            go.set()
            assert list(pushed) == [b"a"]
            for method, code in (("parse", "INTERNAL"), ("absent", "UNIMPLEMENTED")):
                with pytest.raises(grpc.RpcError, match=code):
                    channel.unary_unary(f"/t/{method}")(b"no number")

    go = threading.Event()
    push.experimental_non_blocking = True
    async with open_replica(host, "work", add_handlers, max_ongoing_requests=1) as served:
        await trio.to_thread.run_sync(use, served.replica.address)
        await until(lambda: served.queue_length == 0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (partial(Request, "Find", b""), "in full"),
        (partial(Request, "/a/b", "text"), "bytes or a protobuf"),
        (partial(Request, "/a/b", b"", reply_type=str), "reply_type"),
        (partial(Request, "/a/b", b"", metadata="a"), "mapping or pairs"),
        (partial(Request, "/a/b", b"", metadata={"a b": "c"}), "key 'a b'"),
        (partial(Request, "/a/b", b"", metadata={"a": "é"}), "printable ASCII"),
        (partial(Request, "/a/b", b"", metadata={"a-bin": "c"}), "must be bytes"),
        (partial(GRPCTransport, credentials="ca.pem"), "ssl_channel_credentials"),
        (partial(ReplicaInterceptor, 0), "at least 1"),
    ],
)
def test_a_bad_argument_is_named(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


@pytest.mark.parametrize("address", ["http://127.0.0.1:1", "127.0.0.1", "127.0.0.1:99999", "::1:5"])
async def test_an_address_must_be_a_host_and_a_port(address):
    with pytest.raises(ValueError, match="host:port"):
        async with GRPCTransport().connect(Replica("a", address)):
            pass


def test_without_grpcio_the_import_says_how_to_install_it():
    program = "import sys; sys.modules['grpc'] = None; import trio_longpoll.transports.grpc"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'trio-longpoll[grpc]'" in result.stderr
