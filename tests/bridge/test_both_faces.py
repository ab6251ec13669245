"""What holds for both faces alike. Their clients also run the sources' conformance suite."""

import inspect
import socket
import threading
import time
import typing

import pytest
import trio

import trio_longpoll
from tests.transports.grpc.servers import run_server
from tests.transports.work import grpc_request
from trio_longpoll import (
    BackPressureError,
    CallCancelledError,
    Replica,
    ReplicaUnavailableError,
    SourceUnavailableError,
    aio,
    blocking,
)
from trio_longpoll._bridge.handles import unwrap
from trio_longpoll.transports.grpc import GRPCTransport


@pytest.fixture
async def client(face, url):
    async with face.open_client(url) as client:
        yield client


@pytest.fixture
async def router(face, client, work):
    async with face.open_router(client, "work", work.transport, max_queued_requests=1) as router:
        await router.call("warm")
        yield router


def load(router):
    statistics = router.statistics()
    return statistics.in_flight, statistics.queued


async def test_replies_and_errors_cross_as_themselves(router):
    reply, error = object(), KeyError("no such user")
    assert await router.call(reply, key="k", priority=1, prefix="p", idempotent=True) is reply
    with pytest.raises(KeyError) as caught:
        await router.call(error)
    assert caught.value is error
    assert await router.broadcast(1) == {"a": 1}
    with pytest.raises(TypeError, match="priority must be"):
        await router.call(1, priority="high")


@pytest.mark.parametrize("kind", [TimeoutError, trio.TooSlowError])
async def test_a_timeout_cancels_the_call_and_frees_its_slot_before_it_raises(router, work, kind):
    while not work.held.is_set():  # On a busy machine, the time may be up before it is sent.
        with pytest.raises(kind, match="timeout"):
            await router.call("hold", timeout=0.02)
    assert work.cancelled.is_set()
    assert load(router) == (0, 0)


@pytest.mark.parametrize("kind", [TimeoutError, trio.TooSlowError])
async def test_a_submitted_calls_timeout_is_the_same_error(router, kind):
    with pytest.raises(kind, match="deadline"):
        await router.submit("hold", timeout=0.001).result()


async def test_a_timeout_is_the_deadline_that_the_queue_and_the_transport_see(router):
    async def time_left():
        return trio.current_effective_deadline() - trio.current_time()

    assert 900 < await router.call(time_left, timeout=1000) <= 1000
    assert 900 < await router.submit(time_left, timeout=1000).result() <= 1000
    assert 900 < await router.submit(time_left, deadline=time.monotonic() + 1000).result() <= 1000
    assert await router.call(time_left) == float("inf")


@pytest.mark.parametrize("bad", ["1", True, -1, float("nan")])
async def test_a_bad_timeout_is_named(router, bad):
    with pytest.raises((TypeError, ValueError), match="timeout must be"):
        await router.call(1, timeout=bad)
    with pytest.raises((TypeError, ValueError), match="timeout must be"):
        router.reserve(timeout=bad)


async def test_submitted_calls_take_their_places_at_once_and_call_back_on_the_owner(router):
    seen, called = [], threading.Event()

    def on_done(call):
        seen.append((call, call.result_nowait(), trio.lowlevel.current_task()))
        called.set()

    held, waiting = router.submit("hold"), router.submit("next")
    with pytest.raises(BackPressureError):
        router.submit("one too many")
    with pytest.raises(trio.WouldBlock):
        waiting.result_nowait()
    with pytest.raises(TimeoutError):
        await waiting.result(timeout=0)
    waiting.add_done_callback(on_done)
    held.cancel()
    with pytest.raises(CallCancelledError):
        await held.result()
    assert (await waiting.result(), waiting.done, waiting.replica.id) == ("next", True, "a")
    await trio.to_thread.run_sync(called.wait, 60)
    assert seen == [(waiting.real, "next", unwrap(router.real)[1].owner)]


async def test_a_stream_holds_its_slot_and_a_timed_out_receive_loses_no_chunk(router):
    async def late():
        return await trio.to_thread.run_sync(released.wait, 60)

    released = threading.Event()
    async with router.stream([1, late]) as chunks:
        assert (await chunks.receive(), chunks.replica.id, load(router)) == (1, "a", (1, 0))
        with pytest.raises(TimeoutError):
            await chunks.receive(timeout=0.001)
        released.set()
        assert await chunks.receive() is True
        with pytest.raises(trio.EndOfChannel):
            await chunks.receive()
        await chunks.aclose()
        with pytest.raises(trio.ClosedResourceError):
            await chunks.receive()
    assert load(router) == (0, 0)


async def test_a_blocks_timeout_is_only_for_entering_it(router):
    entered = False
    while not entered:  # On a busy machine, the time may be up before the block is entered.
        try:
            async with router.reserve(timeout=0.1):
                entered = True
                with pytest.raises(TimeoutError):
                    await router.reserve(timeout=0.1).__aenter__()
                assert load(router) == (1, 0)
        except TimeoutError:
            assert not entered
    assert load(router) == (0, 0)


async def test_a_streams_timeout_is_not_its_grpc_deadline(face, client):
    def time_left(body, context):
        yield b"%d" % min(context.time_remaining(), 10**6)

    with run_server(streaming=[time_left]) as address:
        await client.publish({"replicas/rpc/a": {"address": address}})
        async with (
            face.open_router(client, "rpc", GRPCTransport()) as router,
            router.stream(grpc_request("time_left"), timeout=1000) as chunks,
        ):
            assert await chunks.receive() == b"1000000"


async def test_the_router_sees_what_a_reserve_block_raises(router):
    error = ReplicaUnavailableError("refused", False)
    with pytest.raises(ReplicaUnavailableError) as caught:
        async with router.reserve():
            raise error
    assert (caught.value, router.statistics().failures) == (error, 1)


async def test_a_replica_is_listed_for_the_length_of_its_block(face, client):
    async def listed():
        return (await client.get("replicas/new/b")).changed.get("replicas/new/b")

    async with face.register(client, "new", Replica("b", "there"), ttl=60) as registration:
        await registration.update(models=["small"])
        assert registration.replica.models == ("small",)
        assert (await listed()).value["models"] == ["small"]
    assert await listed() is None


async def test_errors_on_entering_cross_too(face, client):
    await client.publish({"rps": "many"})
    with pytest.raises(ValueError, match="does not fit"):
        await face.open_value(client, "rps", type=int).__aenter__()
    with pytest.raises(TimeoutError):
        await face.open_value(client, "absent", timeout=0.01).__aenter__()
    with pytest.raises(TypeError, match="source must come from"):
        face.open_view("http://127.0.0.1", "rps")
    assert client.statistics().listeners == 0


@pytest.fixture
def dead_url():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{not_listening.getsockname()[1]}"


async def test_a_server_that_is_down_leaves_a_default_and_refuses_writes(face, dead_url):
    async with (
        face.open_client(dead_url, timeout=0.05) as client,
        face.open_value(client, "rps", default=1, wait=False) as rps,
    ):
        assert (rps.value, rps.stale, client.connected.value) == (1, True, False)
        with pytest.raises(SourceUnavailableError):
            await client.publish({"rps": 2})


async def test_leaving_the_client_ends_its_thread_and_all_that_is_still_open(face, url, work):
    def threads():
        return [each for each in threading.enumerate() if each.name == "trio_longpoll"]

    async def call():
        with pytest.raises(trio.ClosedResourceError):
            await router.call("hold")

    async with trio.open_nursery() as nursery, face.open_client(url) as client:
        assert len(threads()) == 1
        opening = face.open_router(client, "work", work.transport)
        router, listener = await opening.__aenter__(), client.listen("a")
        lease = await client.lease(600).__aenter__()
        await client.publish({"leased": 1}, lease=lease)
        done = router.submit("done")
        await done.result()
        nursery.start_soon(call)
        await trio.to_thread.run_sync(work.held.wait, 60)
    assert (threads(), lease.lost, await done.result()) == ([], True, "done")
    for late in (client.publish, listener.receive, client.lease(1).__aenter__):
        with pytest.raises(trio.ClosedResourceError):
            await late()
    await listener.aclose()
    await opening.__aexit__(None, None, None)
    async with face.open_client(url) as client:
        assert not (await client.get("leased")).changed

    with pytest.raises(ValueError, match="mode must be"):
        await face.open_client(url, mode="push").__aenter__()
    assert threads() == []


async def test_a_block_cannot_be_entered_twice(client):
    async with (lease := client.lease(60)):
        with pytest.raises(RuntimeError, match="entered before"):
            await lease.__aenter__()


def parameters(function):
    """The names that a function takes, with those that it declares through ``Unpack``."""
    names = set()
    for each in inspect.signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            names |= typing.get_args(each.annotation)[0].__annotations__.keys()
        else:
            names.add(each.name)
    return names - {"self", "timeout"}


@pytest.mark.parametrize("module", [aio, blocking])
@pytest.mark.parametrize("name", aio.__all__)
def test_a_face_has_every_member_and_argument_of_the_trio_api(module, name):
    """A new argument goes in trio_longpoll/_bridge/options.py, or in RouterOptions."""
    ours, theirs = getattr(module, name), getattr(trio_longpoll, name)
    if inspect.isfunction(theirs):
        assert parameters(ours) == parameters(theirs)
        return
    for member in (each for each in dir(theirs) if not each.startswith("_")):
        if member == "owner":  # A trio task is of no use on another thread.
            continue
        found = getattr(ours, "close" if (module, member) == (blocking, "aclose") else member)
        if inspect.isfunction(original := getattr(theirs, member)):
            assert parameters(found) == parameters(original), member
            waits = inspect.iscoroutinefunction(original)
            assert inspect.iscoroutinefunction(found) == (waits and module is aio), member


async def test_calls_in_a_row_share_a_task_but_no_deadline_or_cancellation(router):
    async def look():
        return trio.lowlevel.current_task(), trio.current_effective_deadline()

    task, _ = await router.call(look, timeout=1000)
    assert await router.call(look) == (task, float("inf"))
    with pytest.raises(TimeoutError):
        await router.call("hold", timeout=0)
    assert await router.call("next") == "next"


async def test_a_call_whose_handler_has_tasks_is_told_that_its_client_closed(face, url, work):
    async def hold_in_a_nursery():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            work.held.set()

    async def call():
        with pytest.raises(trio.ClosedResourceError):
            await router.call(hold_in_a_nursery)

    async with trio.open_nursery() as nursery, face.open_client(url) as client:
        router = await face.open_router(client, "work", work.transport).__aenter__()
        nursery.start_soon(call)
        await trio.to_thread.run_sync(work.held.wait, 60)


async def test_discover_lists_its_targets_for_the_length_of_its_block(face, url):
    async with face.open_client(url) as client:
        async with face.discover(client, "web", "http://127.0.0.1:1"):
            assert (await client.get("replicas/web/127.0.0.1:1")).changed
        assert not (await client.get("replicas/web/127.0.0.1:1")).changed
