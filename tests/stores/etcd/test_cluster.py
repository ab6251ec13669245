import shutil
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.stores.states import first_batch, state_of, wait_for_state
from tests.support.batches import until
from tests.support.etcd import run_etcd
from tests.support.programs import free_port
from tests.support.serving import Restartable, open_served
from trio_longpoll import SourceUnavailableError, open_client, open_etcd, open_view
from trio_longpoll._core.source import backend_of
from trio_longpoll._core.tasks.backoff import Backoff


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with run_etcd(tmp_path_factory.mktemp("cluster"), 3) as cluster:
        yield cluster


@pytest.fixture
def cluster(three):
    three.start()
    return three


@pytest.fixture
def alone(tmp_path):
    with run_etcd(tmp_path, flags=["--heartbeat-interval=20", "--election-timeout=100"]) as etcd:
        yield etcd


@pytest.fixture
def first_url_first(monkeypatch):
    monkeypatch.setattr("trio_longpoll._stores.etcd.cluster.random.randrange", lambda _: 0)


async def test_a_member_that_is_down_is_passed_over(etcd, namespace, first_url_first):
    with trio.socket.socket() as deaf:
        await deaf.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        async with open_etcd(down, etcd.url, namespace=namespace) as source:
            await source.publish({"a": 1})
            assert await state_of(source) == {"a": 1}


async def test_a_server_that_is_not_etcd_is_named(mock_clock, one_round):
    async def answer(stream):
        await stream.receive_some()
        await stream.send_all(
            b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\nhi"
        )

    async with trio.open_nursery() as nursery:
        port = free_port()
        await nursery.start(partial(trio.serve_tcp, answer, port, host="127.0.0.1"))
        one_round(mock_clock)
        with pytest.raises(SourceUnavailableError, match="client URL of etcd"):
            async with open_etcd(f"http://127.0.0.1:{port}"):
                pass
        nursery.cancel_scope.cancel()


async def test_a_frozen_member_is_left_for_another(
    cluster, namespace, first_url_first, mock_clock, caplog
):
    mock_clock.rate = 1
    leader = cluster.leader()
    frozen = next(member for member in cluster.members if member is not leader)
    async with open_etcd(frozen.url, leader.url, namespace=namespace, timeout=60) as source:
        await source.publish({"a": 1})
        frozen.freeze()
        try:
            async with open_etcd(leader.url, namespace=namespace) as other:
                await other.publish({"a": 2})
            while "lost the watch" not in caplog.text:
                mock_clock.jump(30)
                await wait_all_tasks_blocked()
            await wait_for_state(source, {"a": 2})
            await source.publish({"a": 3})
        finally:
            frozen.thaw()
        assert source.statistics().resyncs == 0


async def test_a_lease_shorter_than_the_timeout_outlives_a_silent_member(
    etcd, namespace, first_url_first, rare_checks, proxy, mock_clock
):
    mock_clock.rate = 1
    async with (
        open_etcd(proxy.url, etcd.url, namespace=namespace, timeout=6000) as source,
        source.lease(600) as lease,
    ):
        await proxy.wait_for_watch()
        proxy.silent = True
        proxy.on_request = lambda _: mock_clock.jump(60)
        with trio.move_on_after(60) as first_try:
            await backend_of(source).renew(lease.id)
        assert first_try.cancelled_caught
        with trio.fail_after(30):
            assert await backend_of(source).renew(lease.id) == 600
        proxy.cut()


async def test_a_member_without_its_quorum_takes_no_write_and_the_source_recovers(
    cluster, namespace, caplog, mock_clock, one_round
):
    mock_clock.rate = 1
    lonely, *others = cluster.members
    async with open_etcd(lonely.url, namespace=namespace) as source:
        await source.publish({"a": 1})
        for member in others:
            member.kill()
        await until(lambda: "no leader" in caplog.text)
        await until(lambda: "quorum" in (source.statistics().stale_reason or ""))
        one_round(mock_clock)
        with pytest.raises(SourceUnavailableError, match="quorum") as caught:
            await source.publish({"a": 2})
        assert not caught.value.maybe_applied
        assert await state_of(source) == {"a": 1}

        await trio.to_thread.run_sync(cluster.start)
        await source.publish({"b": 1})
        assert await state_of(source) == {"a": 1, "b": 1}
        await until(lambda: source.statistics().stale_reason is None)
        assert source.statistics().resyncs == 0


def restore(etcd, backup, token="etcd-cluster"):
    (member,) = etcd.members
    etcd.kill()
    shutil.rmtree(member.data)
    etcd.ctl(
        *("snapshot", "restore", backup, f"--data-dir={member.data}"),
        *(f"--name={member.name}", f"--initial-cluster={etcd.peers}"),
        *(f"--initial-advertise-peer-urls={member.peer_url}", f"--initial-cluster-token={token}"),
    )
    etcd.start()


@pytest.mark.parametrize("token", ["etcd-cluster", "another"], ids=["same id", "new id"])
async def test_a_restored_cluster_starts_a_new_life(alone, tmp_path, token):
    async with open_etcd(alone.url) as source:
        await source.publish({"a": 1})
        alone.ctl("snapshot", "save", tmp_path / "backup")
        lost = [await source.publish({"a": 2, "b": value}) for value in range(3)]
        restore(alone, tmp_path / "backup", token)
        await wait_for_state(source, {"a": 1})
        assert not {await source.publish({"c": value}) for value in range(3)} & set(lost)
        assert (await first_batch(source, lost[0])).reset


async def test_a_restore_is_noticed_though_a_publish_makes_up_the_lost_revision(
    alone, tmp_path, caplog
):
    async with open_etcd(alone.url) as source:
        alone.ctl("snapshot", "save", tmp_path / "backup")
        await source.publish({"lost": 1})
        backend_of(source)._feed._backoff = Backoff(1000, 1000)
        restore(alone, tmp_path / "backup")
        await until(lambda: "lost the watch" in caplog.text)
        backend_of(source)._feed._backoff = Backoff(0.1, 0.1)
        await source.publish({"a": 1})
        await wait_for_state(source, {"a": 1})


@pytest.mark.parametrize("compacted", [False, True])
async def test_a_client_gets_the_restored_state_though_later_writes_pass_the_old_revision(
    alone, tmp_path, compacted
):
    def restore_and_write():
        """This blocks, so the source sees nothing of etcd until the old revision is passed."""
        restore(alone, tmp_path / "backup")
        for _ in range(10):  # Only the keys themselves show what has happened.
            alone.call("lease/grant", TTL=600)
        alone.put("trio-longpoll/a", '"rewritten"')  # With the revision of the lost write.
        for _ in range(3):
            alone.put("elsewhere", "1")
        if compacted:
            alone.compact()

    async with open_etcd(alone.url) as source, open_served(source) as client:
        await source.publish({"a": "saved"})
        alone.ctl("snapshot", "save", tmp_path / "backup")
        await source.publish({"a": "lost"})
        async with open_view(client, prefixes=[""]) as view:
            restore_and_write()
            with trio.fail_after(20):
                await view.wait_value({"a": "rewritten"})


async def test_a_client_gets_the_restored_state_though_its_server_was_down_meanwhile(
    alone, tmp_path, nursery
):
    server = Restartable(nursery, free_port())
    async with open_client(server.url) as client, open_view(client, "a", "b", wait=False) as view:
        for lost in range(2):  # The second backup is of a cluster that was itself restored.
            async with open_etcd(alone.url) as source:
                await server.start(source)
                await source.publish({"a": "saved"})
                alone.ctl("snapshot", "save", tmp_path / f"{lost}")
                await source.publish({"a": lost, "b": lost})
                await view.wait_value({"a": lost, "b": lost})
                await server.stop()
            restore(alone, tmp_path / f"{lost}")
            for _ in range(3):
                alone.put("elsewhere", "1")
            async with open_etcd(alone.url) as source:
                await server.start(source)
                with trio.fail_after(20):
                    await view.wait_value({"a": "saved"})
                await server.stop()
                cursor = (await source.get()).snapshot_id
        alone.kill()
        alone.start()
        async with open_etcd(alone.url) as source:  # A plain restart is no restore.
            assert not (await first_batch(source, cursor)).reset


async def test_a_replaced_cluster_gives_a_reset_though_its_revisions_repeat(alone):
    async with open_etcd(alone.url) as source, source.listen(prefixes=[""]) as listener:
        await source.publish({"a": 1, "b": 1})
        await listener.receive()
        alone.kill()
        shutil.rmtree(alone.members[0].data)
        alone.start()
        for value in "123":
            alone.put("trio-longpoll/a", value)
        batch = await listener.receive()
    assert (batch.reset, batch.changed["a"].value, batch.removed) == (True, 3, {"b"})
