import random
import signal
import sys
from contextlib import AsyncExitStack
from functools import partial
from itertools import groupby

import pytest
import trio

from tests.cli.running import state_of
from tests.operating.candidate_program import stand
from tests.support.etcd import run_etcd
from tests.support.programs import ROOT, open_child
from tests.support.serving import Restartable, open_served
from tests.support.soak import SOAK
from trio_longpoll import (
    AuthError,
    ConflictError,
    LeaseLostError,
    lead,
    open_client,
    open_etcd,
    open_host,
    open_server,
    open_sqlite,
)


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with run_etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture(params=["host", "client", "relay", "sqlite", "etcd"])
def store(request, tmp_path):
    if request.param == "etcd":
        url = request.getfixturevalue("etcd").url
        return partial(open_etcd, url, namespace=f"{tmp_path.name}/"), 0
    if request.param == "sqlite":
        return partial(open_sqlite, tmp_path / "state"), 0
    return open_host, ["host", "client", "relay"].index(request.param)


@pytest.fixture
async def source(store):
    open_store, hops = store
    async with AsyncExitStack() as stack:
        source = await stack.enter_async_context(open_store())
        for _ in range(hops):
            source = await stack.enter_async_context(open_served(source))
        yield source


async def lead_and(source, action, **options):
    """Lead, do something with the leadership, and then stay for as long as it lasts."""
    async with lead(source, "leader", **options) as leadership:
        await action(leadership)
        await trio.sleep_forever()


async def test_candidates_lead_one_at_a_time_and_hand_over_without_waiting_for_the_ttl(source):
    events = []

    async def candidate(name):
        async with lead(source, "leader", ttl=600, value=name) as leadership:
            events.append(name)
            await leadership.publish({name: (await state_of(source))["leader"]["value"]})
            events.append(name)

    with trio.fail_after(120):
        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(candidate, name)
    assert sorted(name for name, _ in groupby(events)) == ["a", "b", "c"]
    assert await state_of(source) == {"a": "a", "b": "b", "c": "c"}


@pytest.mark.parametrize("change", [{"remove": ["leader"]}, {"updates": {"leader": "mine"}}])
async def test_a_leader_whose_key_is_taken_is_cancelled(source, change):
    with trio.fail_after(120), pytest.raises(LeaseLostError, match="no longer leads 'leader'"):
        await lead_and(source, lambda _: source.publish(**change), ttl=600)
    assert await state_of(source) == change.get("updates", {})


async def test_a_leader_that_has_not_heard_of_its_loss_cannot_publish(autojump_clock, host):
    async def publish(leadership):
        host.notify_changed(remove=["leader"])
        await leadership.publish({"work": 1})

    with pytest.raises(LeaseLostError):
        await lead_and(host, publish)
    assert await state_of(host) == {}


async def test_an_idle_leader_stops_at_once_when_its_key_is_deleted(autojump_clock, host):
    with trio.fail_after(1), pytest.raises(LeaseLostError):
        await lead_and(host, lambda _: host.publish(remove=["leader"]))


async def test_a_leadership_is_of_no_use_after_its_block(autojump_clock, host):
    async with lead(host, "leader") as old:
        pass
    async with lead(host, "leader"):
        with pytest.raises(LeaseLostError, match="its block has ended"):
            await old.publish({"work": 1})
        assert "work" not in await state_of(host)


async def test_a_leaders_own_mistakes_do_not_depose_it(autojump_clock, host):
    async with lead(host, "leader") as leadership:
        await leadership.publish({"work": 1})
        with pytest.raises(ConflictError):
            await leadership.publish({"work": 2}, expect={"work": None})
        for own in (
            {"updates": {"leader": 1}},
            {"remove": ["leader"]},
            {"expect": {"leader": None}},
        ):
            with pytest.raises(ValueError, match="is the leader's key"):
                await leadership.publish(**own)
        await trio.sleep(100)
        await leadership.publish(remove=["work"])


async def test_an_error_of_the_block_comes_out_as_itself_and_frees_the_key(autojump_clock, host):
    with pytest.raises(ConflictError):
        async with lead(host, "leader"):
            await host.publish({"leader": 1}, expect={"leader": None})
    assert await state_of(host) == {}


async def test_a_leader_that_is_cut_off_stops_before_another_can_start(network, host):
    async def cut_off(_):
        await trio.sleep(1)
        network.on_connect = lambda connection: connection.stall()
        for connection in network.connections():
            connection.stall()

    async with open_server(host) as server, open_client(server.url) as client:
        with pytest.raises(LeaseLostError, match="could not be renewed"):
            await lead_and(client, cut_off, ttl=9)
        assert trio.current_time() == pytest.approx(9)


async def test_a_candidate_waits_through_an_outage(network, nursery):
    async def start_later():
        await trio.sleep(60)
        await server.start()

    server = Restartable(nursery)
    nursery.start_soon(start_later)
    async with open_client(server.url) as client, lead(client, "leader"):
        assert 60 <= trio.current_time() < 80


async def test_a_server_that_restarts_empty_holds_a_new_election(network, nursery):
    async def restart(_):
        await server.stop()
        await server.start()

    server = await Restartable(nursery).start()
    async with open_client(server.url) as client:
        with pytest.raises(LeaseLostError):
            await lead_and(client, restart)
        async with lead(client, "leader"):
            assert "leader" in await state_of(server.host)


async def test_a_candidate_that_may_not_write_is_told_so(network, host):
    async with open_served(host, {"token": "w", "read_token": "r"}, token="r") as client:
        with pytest.raises(AuthError):
            await lead(client, "leader").__aenter__()


def place(snapshot_id):
    return int(snapshot_id.rpartition("-")[2])


async def check_log(host, deletions=()):
    """Check that no term wrote after the next had begun, or across a deletion. Give the terms."""
    log = (await host.get(prefixes=["log/"])).changed
    writes = [(place(update.snapshot_id), key.split("/")[1]) for key, update in log.items()]
    writes += [(place(each), f"deletion {each}") for each in deletions]
    terms = [term for term, _ in groupby(term for _, term in sorted(writes))]
    assert len(terms) == len(set(terms)), terms
    return [term for term in terms if not term.startswith("deletion")]


async def next_writer(host, *, other_than=None):
    with trio.fail_after(120), host.listen(prefixes=["log/"]) as listener:
        await listener.receive()
        while True:
            for key in (await listener.receive()).changed:
                if (name := key[len("log/")]) != other_than:
                    return name


@pytest.mark.parametrize("seed", range(100 if SOAK else 8))
async def test_three_candidates_never_both_publish_as_leader(network, host, seed):
    """A pause is a stall of every connection: what was sent arrives late, and no news comes."""
    chance, deletions, ports = random.Random(seed), [], {"a": 7001, "b": 7002, "c": 7003}

    async def candidate(name):
        async with (
            open_server(host, port=ports[name]) as server,
            open_client(server.url, mode=chance.choice(["stream", "poll"]), timeout=30) as client,
        ):
            await stand(client, name, ttl=3, pause=0.5)

    async def stall(connections, seconds):
        for connection in connections:
            connection.stall()
        await trio.sleep(seconds)
        for connection in connections:
            connection.stall(False)

    async def cut(port, seconds):
        network.refusing.add(port)
        network.cut(port)
        await trio.sleep(seconds)
        network.refusing.discard(port)

    async def pause(port, seconds):
        network.refusing.add(port)
        await stall(network.connections(port), seconds)
        network.refusing.discard(port)

    async def stall_some(port, seconds):
        await stall([each for each in network.connections(port) if chance.random() < 0.5], seconds)

    async with trio.open_nursery() as candidates:
        for name in ports:
            candidates.start_soon(candidate, name)
        async with trio.open_nursery() as faults:
            for _ in range(12):
                await trio.sleep(chance.uniform(0.5, 4))
                claim = (await host.get("leader")).changed.get("leader")
                aimed = claim is not None and chance.random() < 0.7
                port = ports[claim.value["value"] if aimed else chance.choice("abc")]
                fault = chance.choice([cut, pause, stall_some, stall_some])
                faults.start_soon(fault, port, chance.uniform(0.5, 6))
                await trio.sleep(chance.uniform(0, 1))
                if chance.random() < 0.5 and (await host.get("leader")).changed:
                    deletions.append(host.notify_changed(remove=["leader"]))
        await next_writer(host)
        candidates.cancel_scope.cancel()
    assert len(await check_log(host, deletions)) >= 2


async def test_a_leader_that_wakes_from_sigstop_publishes_nothing_more(host, server):
    program = (sys.executable, "-m", "tests.operating.candidate_program", server.url)
    deletions = []
    async with AsyncExitStack() as stack:
        children = {
            name: await stack.enter_async_context(open_child(*program, name, cwd=ROOT))
            for name in "abc"
        }
        for child in children.values():
            assert await child.read_line() == "ready"
        for delete in (False, True):
            leader = await next_writer(host)
            children[leader].process.send_signal(signal.SIGSTOP)
            try:
                if delete:
                    deletions.append(host.notify_changed(remove=["leader"]))
                await next_writer(host, other_than=leader)
            finally:
                children[leader].process.send_signal(signal.SIGCONT)
        # Only once it leads again is it sure to have done all that it would as the old leader.
        for name in children.keys() - {leader}:
            assert children[name].process.poll() is None
            children[name].process.kill()
        while await next_writer(host) != leader:
            pass
    assert len(await check_log(host, deletions)) >= 4


async def test_a_standby_hears_at_once_that_its_value_is_not_json(host):
    async with lead(host, "leader"):
        with trio.fail_after(1), pytest.raises(TypeError, match=r"JSON cannot hold.*'leader'"):
            async with lead(host, "leader", value=object()):
                pytest.fail("it must not lead")


async def test_a_leaders_publish_keeps_its_message_in_the_history():
    async with open_host(history=True) as host, lead(host, "leader") as leadership:
        await leadership.publish({"schedule": 1}, message="rebalance")
        assert [entry.message for entry in (await host.history("schedule")).entries] == [
            "rebalance"
        ]
