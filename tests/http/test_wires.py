"""Wires keep the same promises on every network, with TLS and without, with epoll and without."""

import asyncio
import os
import random
import selectors
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import trio
from trio.testing import MockClock, wait_all_tasks_blocked

from tests.support.network import Connection, MemoryNetwork
from tests.support.wires import WireStream
from trio_longpoll._http.sockets.reactor import BURST, TRICKLE, Reactor, Selector
from trio_longpoll._http.sockets.tls import TLS
from trio_longpoll._http.sockets.wire import PIECE, Wire

BLOCK = random.Random(0).randbytes(100_000)


class PlainSelector(selectors.SelectSelector):
    """As on Windows: it has no descriptor of its own to wait for."""

    ready, wait, has_hung_up = Selector.ready, Selector.wait, staticmethod(Selector.has_hung_up)


def attached(reactor, connected, tls=None):
    connected.setblocking(False)
    stream = WireStream()
    stream.wire = Wire(reactor, stream)
    stream.wire.attach(connected, tls)
    return stream


@contextmanager
def open_pairs(count, reactor=None):
    """Streams, each with the plain socket at its other end."""
    reactor = reactor or Reactor()
    with ExitStack() as stack:
        pairs = [socket.socketpair() for _ in range(count)]
        yield [
            (stack.enter_context(attached(reactor, a)), stack.enter_context(b)) for a, b in pairs
        ]


@pytest.fixture(params=["epoll", "epoll+tls", "select", "select+tls", "memory", "memory+tls"])
async def pair(request, contexts):
    if "memory" in request.param:
        connection = Connection(1, network := MemoryNetwork())
        reactor, ends = network.reactor(), (connection.client, connection.server)
    else:
        reactor = Reactor(PlainSelector if "select" in request.param else Selector)
        ends = socket.socketpair()
    tls = [TLS(contexts.client, "127.0.0.1"), TLS(contexts.server)] * ("tls" in request.param)
    near, far = (attached(reactor, end, tls.pop(0) if tls else None) for end in ends)
    with near, far, trio.fail_after(20):
        await near.send_all(b"hello")
        assert await far.receive_some() == b"hello"
        yield near, far


async def receive_exactly(stream, count):
    data = bytearray()
    while len(data) < count:
        data += await stream.receive_some()
    return data


async def test_both_ends_can_send_and_receive_at_once(pair):
    async def check(stream):
        assert await receive_exactly(stream, 20 * len(BLOCK)) == 20 * BLOCK

    async with trio.open_nursery() as nursery:
        for stream in pair:
            nursery.start_soon(stream.send_all, 20 * BLOCK)
            nursery.start_soon(check, stream)


async def test_a_paused_wire_holds_its_peer_back_and_loses_nothing(pair, nursery):
    near, far = pair
    far.wire.pause(True)
    nursery.start_soon(near.send_all, 50 * BLOCK)
    await wait_all_tasks_blocked(0.02)
    assert near.wire.is_backed_up and not far.data
    far.wire.pause(False)
    assert await receive_exactly(far, 50 * len(BLOCK)) == 50 * BLOCK


@pytest.mark.parametrize("size", [1, PIECE, PIECE + 1])
async def test_input_and_its_end_are_both_read_and_the_answer_still_goes(pair, size):
    near, far = pair
    await near.send_all(bytes(size))
    near.wire.write_end()
    assert (await receive_exactly(far, size), await far.receive_some()) == (bytes(size), b"")
    await far.send_all(b"bye")
    assert await near.receive_some() == b"bye"


async def test_a_peer_that_takes_nothing_is_given_up(pair):
    near, far = pair
    near.wire.send_timeout = 0.01
    far.wire.pause(True)
    await near.send_all(50 * BLOCK)
    assert near.reason == "the peer has stopped reading"


async def converse(rounds=20):
    """Pass messages around a ring of wires, and return how many arrived."""
    arrived = 0

    async def relay(stream, onward):
        nonlocal arrived
        for _ in range(rounds):
            onward.send(await stream.receive_some())
            arrived += 1

    with open_pairs(10) as pairs, trio.fail_after(20):
        async with trio.open_nursery() as nursery:
            for number, (stream, _) in enumerate(pairs):
                nursery.start_soon(relay, stream, pairs[number - 1][1])
            await wait_all_tasks_blocked()
            pairs[0][1].send(b"x")
    return arrived


@pytest.mark.parametrize("selector", [Selector, PlainSelector])
@pytest.mark.parametrize("seed", range(5))
async def test_each_wait_ends_for_its_own_reason_whichever_others_end(seed, selector):
    chance, outcomes, expected = random.Random(seed), {}, {}

    async def wait(stream, scope):
        outcomes[stream] = "cancelled"
        with scope:
            outcomes[stream] = await stream.receive_some()

    with open_pairs(30, Reactor(selector)) as pairs, trio.fail_after(20):
        async with trio.open_nursery() as nursery:
            waits = [(stream, far, trio.CancelScope()) for stream, far in pairs]
            for stream, _, scope in waits:
                nursery.start_soon(wait, stream, scope)
                await wait_all_tasks_blocked()
            while waits:
                stream, far, scope = waits.pop(chance.choice([0, -1, len(waits) // 2]))
                expected[stream] = chance.choice([b"data", b"", "cancelled"])
                if expected[stream] == b"data":
                    far.send(b"data")
                else:
                    (far.close if expected[stream] == b"" else scope.cancel)()
                for _ in range(chance.randrange(3)):
                    await trio.lowlevel.checkpoint()
    assert outcomes == expected


async def test_a_socket_that_is_always_ready_starves_no_other_and_no_task():
    with open_pairs(2) as [(busy, busy_far), (quiet, quiet_far)], trio.fail_after(20):
        busy.received = lambda data: busy_far.send(data)
        busy_far.send(b"again")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(busy.wire.reactor.run)
            await trio.sleep(0.01)
            quiet_far.send(b"me too")
            assert await quiet.receive_some() == b"me too"
            nursery.cancel_scope.cancel()


@pytest.mark.skipif(sys.platform != "linux", reason="it counts descriptors in /proc")
async def test_waiters_share_one_of_trios_waits_and_leave_no_task_or_descriptor():
    def counts():
        now = trio.lowlevel.current_statistics()
        descriptors = len(os.listdir("/proc/self/fd"))
        return now.tasks_living, now.io_statistics.tasks_waiting_read, descriptors

    await wait_all_tasks_blocked()
    before = counts()
    with open_pairs(10) as pairs:
        async with trio.open_nursery() as nursery:
            for stream, _ in pairs:
                nursery.start_soon(stream.receive_some)
            await wait_all_tasks_blocked()
            assert counts()[:2] == (before[0] + 10, before[1] + 1)
            nursery.cancel_scope.cancel()
    assert counts() == before


def test_the_virtual_clock_jumps_over_waiters_but_not_over_their_input():
    async def main():
        assert (await converse(), trio.current_time()) == (200, 0)
        with open_pairs(1) as [(stream, _)], trio.move_on_after(3600):
            await stream.receive_some()
        assert trio.current_time() == 3600

    trio.run(main, clock=MockClock(autojump_threshold=0.05))


def test_runs_in_several_threads_keep_apart():
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(trio.run, [converse] * 3)) == [200] * 3


def test_a_guest_run_gets_its_input():
    async def host():
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        trio.lowlevel.start_guest_run(
            converse,
            run_sync_soon_threadsafe=loop.call_soon_threadsafe,
            done_callback=done.set_result,
            host_uses_signal_set_wakeup_fd=True,
        )
        return (await done).unwrap()

    assert asyncio.run(host()) == 200


async def test_a_socket_that_lives_on_in_a_child_does_not_disturb_the_next_with_its_number():
    with open_pairs(2) as [(kept, _), (old, old_far)], old.wire._socket.dup():  # As a fork does.
        old.wire.close()
        with open_pairs(1, kept.wire.reactor) as [(new, far)]:
            old_far.send(b"stray")
            with trio.move_on_after(0.05):
                await new.receive_some()
            far.send(b"own")
            assert await new.receive_some() == b"own"


async def test_a_long_run_of_steps_neither_waits_for_all_the_sockets_nor_starves_them(monkeypatch):
    reactor, served, done = Reactor(), [], trio.Event()
    on_ready = Wire.on_ready
    monkeypatch.setattr(Wire, "on_ready", lambda *given: (served.append(1), on_ready(*given)))
    with open_pairs(30, reactor) as pairs, trio.fail_after(20):
        reactor.soon(lambda: [far.send(b"next") for _, far in pairs])
        for _ in range(2 * BURST):
            reactor.soon(int)
        reactor.soon(lambda: (counts.append(len(served)), done.set()))
        counts = []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(reactor.run)
            await done.wait()
            nursery.cancel_scope.cancel()
    assert counts == [2 * TRICKLE]
