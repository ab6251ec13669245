"""Each operation is cancelled at its first scheduler step, then its second, and so on."""

from contextlib import AsyncExitStack
from itertools import count

import pytest
import trio

from tests.client.cache_files import state_in
from tests.routing.tasks.test_cancellation import Canceller
from tests.support.batches import values
from tests.support.memory import living_tasks
from trio_longpoll import open_client, open_host, open_server, open_value, open_view, run_callbacks
from trio_longpoll._core.source import backend_of

#: Longer than a lease lasts, and than a server keeps an idle connection.
QUIET_SECONDS = 80

numbers = count()


async def cancel_everywhere(operation, census):
    """After each cancellation, the tasks and what ``census`` counts are as they were before."""
    await trio.sleep(QUIET_SECONDS)
    before = living_tasks(), census()
    for steps in count():
        trio.lowlevel.add_instrument(canceller := Canceller(steps))
        with canceller.scope:
            await operation()
        trio.lowlevel.remove_instrument(canceller)
        assert steps or canceller.scope.cancelled_caught, "it is no checkpoint"
        await trio.sleep(QUIET_SECONDS)
        assert (living_tasks(), census()) == before, f"cancelled after {steps} steps"
        if not canceller.scope.cancel_called:
            return


def held_by(source):
    statistics = source.statistics()
    return statistics.listeners, statistics.leases, len(list(backend_of(source).hub.topics))


def served_ends(network):
    return sum(not each.server.closed for each in network.connections())


async def publish(source):
    await source.publish(dict.fromkeys(["pair/1", "pair/2"], next(numbers)))


async def get(source):
    assert values(await source.get("a")) == {"a": 1}


async def listen_for_change(source):
    assert values(await source.listen_for_change({"a": None})) == {"a": 1}


async def listen(source):
    async with source.listen("a") as listener:
        await listener.receive()
        listener.add(prefixes=["pair/"])
        await listener.receive()


async def lease(source):
    async with source.lease(30) as held:
        await source.publish({"leased": 1}, lease=held)
        await trio.sleep(11)


async def value(source):
    async with open_value(source, "a") as followed:
        await followed.wait_value(1)


async def view(source):
    async with open_view(source, prefixes=["pair/"], wait=False) as followed:
        await followed.wait_value(bool)


async def callbacks(source):
    with trio.CancelScope() as scope:
        await run_callbacks(source, {"a": lambda _: scope.cancel()})


OPERATIONS = [publish, get, listen_for_change, listen, lease, value, view, callbacks]


@pytest.fixture
async def host(network):
    async with open_host() as host:
        host.notify_changed({"a": 1, "pair/1": -1, "pair/2": -1})
        yield host


@pytest.mark.parametrize("mode", ["host", "stream", "poll"])
@pytest.mark.parametrize("operation", OPERATIONS)
async def test_a_cancelled_operation_leaves_nothing_behind(network, host, operation, mode):
    def census():
        state = backend_of(host).hub.changes
        assert state.get("pair/1") == state.get("pair/2")
        return held_by(host), held_by(source), served_ends(network), len(state)

    async with AsyncExitStack() as stack:
        source = host
        if mode != "host":
            # With a heartbeat this slow, no poll ends just as the census is taken.
            server = await stack.enter_async_context(open_server(host, heartbeat=1e5))
            source = await stack.enter_async_context(open_client(server.url, mode=mode))
        await cancel_everywhere(lambda: operation(source), census)


@pytest.mark.parametrize("mode", ["stream", "poll"])
async def test_a_cancelled_receive_loses_nothing(host, mode):
    async def receive():
        host.notify_changed({"a": next(numbers)})
        held.update(values(await listener.receive()))

    def is_current():
        if listener._subscription.cursor() is None:
            held.update(values(listener.receive_nowait()))
        assert held["a"] == backend_of(host).hub.changes.get("a").value

    async with open_server(host) as server, open_client(server.url, mode=mode) as client:
        listener = client.listen("a")
        held = values(await listener.receive())
        await cancel_everywhere(receive, is_current)


async def test_a_cancelled_host_leaves_nothing_behind(autojump_clock):
    async def run():
        async with open_host() as host, host.lease(5):
            await host.listen("a").receive()

    await cancel_everywhere(run, lambda: None)


@pytest.mark.parametrize("mode", ["auto", "poll"])
async def test_a_cancelled_relay_and_its_client_close_every_socket(network, host, mode):
    async def run():
        async with (
            open_client(server.url, mode=mode) as upstream,
            open_server(upstream, port=0) as relay,
            open_client(relay.url, mode=mode) as client,
        ):
            await get(client)
            await publish(client)

    def census():
        return held_by(host), network.connections(), [*network.acceptors]

    async with open_server(host) as server:
        await cancel_everywhere(run, census)


async def test_a_cancelled_client_leaves_a_whole_cache_or_none(network, host, tmp_path):
    path = tmp_path / "cache"

    async def run():
        async with open_client(server.url, cache=path) as client:
            await publish(client)
            await client.get(prefixes=["pair/"])

    def census():
        for each in tmp_path.iterdir():
            assert each == path
            state = state_in(path)
            assert state.get("pair/1") == state.get("pair/2")
        return held_by(host), network.connections()

    async with open_server(host) as server:
        await cancel_everywhere(run, census)
    assert path.exists()
