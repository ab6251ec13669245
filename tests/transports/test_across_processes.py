"""Replicas that are processes of their own, and are killed, restarted or written in Java."""

import itertools
import signal
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio

from tests.support.programs import EXAMPLES, open_child, require
from tests.transports.processes import open_replica_process
from tests.transports.rigs import RIGS
from tests.transports.work import http_request, until
from trio_longpoll import (
    Replica,
    ReplicaBusyError,
    ReplicaRecovered,
    ReplicaUnavailable,
    ReplicaUnavailableError,
    open_client,
    open_host,
    open_router,
    open_server,
    open_view,
)
from trio_longpoll.transports.http import HTTPTransport, Request

each_protocol = pytest.mark.parametrize("kind", ["http", "grpc"])


class Recording:
    """A transport that notes each call and each successful probe of the one that it wraps."""

    def __init__(self, transport):
        self.transport = transport
        self.log = []

    @asynccontextmanager
    async def connect(self, replica):
        async with self.transport.connect(replica) as self.connection:
            yield self

    async def call(self, request):
        self.log.append("call")
        return await self.connection.call(request)

    async def probe(self):
        length = await self.connection.probe()
        self.log.append("probe")
        return length


def port_of(address):
    return int(address.rpartition(":")[2])


@each_protocol
async def test_a_replica_killed_in_mid_call_is_probed_before_it_gets_another(kind, host, work):
    rig = RIGS[kind](host, work)
    transport = Recording(rig.transport)
    seen = []

    def note(what):
        length = router.statistics().replicas["a"].queue_length
        seen.append((type(what), trio.lowlevel.current_task(), length))

    async with (
        open_replica_process(kind) as first,
        open_router(host, "work", transport, no_replica_timeout=60, on_event=note) as router,
    ):
        address = await first.read_line()
        await host.publish({"replicas/work/a": {"address": address}})
        await router.call(rig.request("echo", b"warm"))
        assert router.statistics().replicas["a"].queue_length == 0
        pending = router.submit(rig.request("echo", b"hang"))
        pending.add_done_callback(note)
        assert [await first.read_line() for _ in range(2)] == ["ran warm 1", "ran hang 1"]
        seen.clear()

        first.process.kill()
        with pytest.raises(ReplicaUnavailableError) as caught:
            await pending.result()
        assert caught.value.maybe_ran
        assert router.statistics().replicas["a"].queue_length is None

        transport.log.clear()
        waiting = router.submit(rig.request("echo", b"next"))
        await first.process.wait()
        async with open_replica_process(kind, port=port_of(address)) as second:
            assert rig.body_of(await waiting.result()) == b"a:next"
            assert transport.log == ["probe", "call"]
            assert seen == [
                (ReplicaUnavailable, router.owner, None),
                (type(pending), router.owner, None),
                (ReplicaRecovered, router.owner, 0),
            ]
            second.process.kill()


@each_protocol
async def test_a_replica_that_was_unreachable_for_two_seconds_gets_traffic_again(kind, host, work):
    rig = RIGS[kind](host, work)
    replica = rig.nowhere()
    await host.publish({"replicas/fixed/a": replica})
    async with open_router(host, "fixed", rig.transport, no_replica_timeout=60) as router:
        waiting = router.submit(rig.request("echo", b"back"))
        await trio.sleep(2)  # Real time, in which grpcio's own backoff grows.
        async with rig.serve(port=port_of(replica.address), drain_timeout=0.1):
            assert rig.body_of(await waiting.result()) == b"back"
    assert work.runs == [b"back"]


@each_protocol
async def test_a_rolling_restart_under_load_fails_and_repeats_no_request(kind, host, work):
    rig = RIGS[kind](host, work)
    capacity = 3
    numbers = itertools.count()
    sent, ran, answered_by, peaks = [], Counter(), Counter(), Counter()
    processes = {}
    calling = True

    async def run_replica(name):
        async with open_replica_process(kind, server.url, name, capacity) as child:
            processes[name] = child.process
            output = b"".join([data async for data in child.process.stdout])
            assert await child.process.wait() == 0
        for _, body, ongoing in (line.split() for line in output.splitlines() if b"ran " in line):
            ran[body] += 1
            peaks[name] = max(peaks[name], int(ongoing))

    async def call_while_asked(router):
        while calling:
            sent.append(body := b"%d" % next(numbers))
            name, echoed = rig.body_of(await router.call(rig.request("echo", body))).split(b":")
            assert echoed == body
            answered_by[name.decode()] += 1

    async with (
        open_server(host, port=0) as server,
        trio.open_nursery() as replicas,
        AsyncExitStack() as stack,
    ):
        routers = []
        for _ in range(2):
            client = await stack.enter_async_context(open_client(server.url))
            opening = open_router(client, "work", rig.transport, no_replica_timeout=60)
            routers.append(await stack.enter_async_context(opening))
        for number in range(4):
            replicas.start_soon(run_replica, f"old{number}")
        async with trio.open_nursery() as callers:
            for router in routers * 10:
                callers.start_soon(call_while_asked, router)
            await until(lambda: len(answered_by) == 4)
            for number in range(4):
                processes[f"old{number}"].terminate()
                replicas.start_soon(run_replica, f"new{number}")
                await processes[f"old{number}"].wait()
                await until(lambda number=number: answered_by[f"new{number}"])
            calling = False
        assert all(router.statistics().refusals for router in routers)
        for number in range(4):
            processes[f"new{number}"].send_signal(signal.SIGINT)

    assert ran == Counter(sent)
    assert max(peaks.values()) == capacity


async def test_one_service_is_routed_across_python_and_java_replicas(host):
    java, key = require("java"), "replicas/work/java"
    answered_by = Counter()
    calling = True

    async def call_while_asked():
        while calling:
            response = await router.call(http_request("echo", b"hi"))
            name, echoed = response.body.split(b":")
            assert (response.status, echoed) == (200, b"hi")
            answered_by[name] += 1

    async def hold(connection):
        reply = await connection.call(Request("GET", "/?sleep=1.5"))
        assert (reply.value.body, reply.queue_length) == (b"java:", 0)

    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        first_host = await enter(open_host())
        async with open_server(first_host, port=0) as server, open_view(first_host, key) as listed:
            program = EXAMPLES / "JavaReplica.java"
            child = await enter(open_child(java, program, server.url, "work", "java", 1))
            with trio.fail_after(120):
                record = (await listed.wait_value(lambda keys: key in keys))[key]

        # A host that restarts empty gets the record again.
        await enter(open_server(host, port=port_of(server.url)))
        await enter(open_replica_process("http", server.url, "python", 1))
        listed = await enter(open_view(host, prefixes=["replicas/"]))
        with trio.fail_after(60):
            assert (await listed.wait_value(lambda keys: len(keys) == 2))[key] == record

        async with (
            HTTPTransport().connect(Replica("java", record["address"])) as connection,
            trio.open_nursery() as nursery,
        ):
            assert await connection.probe() == 0
            nursery.start_soon(hold, connection)
            while not await connection.probe():
                pass
            with pytest.raises(ReplicaBusyError, match="busy, with 1 "):
                await connection.call(Request("GET", "/"))

        router = await enter(open_router(host, "work", HTTPTransport()))
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(call_while_asked)
            await until(lambda: min(answered_by[b"java"], answered_by[b"python"]) >= 20)
            child.process.terminate()
            await child.process.wait()
            assert key not in listed.value
            calling = False
