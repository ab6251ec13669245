"""An expiry and a removal look alike in etcd's watch, and every source must tell them apart."""

import pytest
import trio

from tests.support.etcd import encoded, run_etcd
from trio_longpoll import LeaseLostError, open_etcd
from trio_longpoll._core.publish import Publish
from trio_longpoll._core.source import backend_of
from trio_longpoll._stores.etcd.expiry import TOMBSTONE_SECONDS, tombstone_id


async def abandoned_lease(source, *keys, ttl=600):
    """Set keys under a lease that no one renews."""
    backend = backend_of(source)
    lease_id, _ = await backend.grant(ttl)
    await backend.publish(Publish(dict.fromkeys(keys, 1), [], lease_id, {}))
    return lease_id


def run_out(etcd, lease_id):
    """What etcd itself does when a lease's time is up."""
    etcd.call("lease/revoke", ID=int(lease_id, 16))


async def until_gone(listener, *keys):
    """Wait for keys to be removed, and return those that expired."""
    removed, expired = set(), set()
    with trio.fail_after(60):
        while removed < set(keys):
            batch = await listener.receive()
            removed |= batch.removed
            expired |= batch.expired
    return expired


async def watch_all(source, *keys):
    listener = source.listen(prefixes=[""])
    held = set()
    while not held >= set(keys):
        held |= (await listener.receive()).changed.keys()
    return listener


async def test_a_lease_that_runs_out_is_an_expiry_on_every_source(open_source):
    async with open_source() as holder, open_source() as early:
        await abandoned_lease(holder, "a", "b", "removed", "taken", ttl=3)
        await holder.publish({"taken": 2}, remove=["removed"])
        async with open_source() as late:
            listeners = [await watch_all(each, "a", "b") for each in (holder, early, late)]
            for listener in listeners:
                batch = await listener.receive()
                while "a" not in batch.removed:
                    assert not batch.expired
                    batch = await listener.receive()
                assert batch.expired == {"a", "b"}


@pytest.mark.parametrize("lagging", [False, True], ids=["at once", "after the lease is gone"])
async def test_no_deliberate_removal_is_an_expiry(etcd, namespace, open_source, proxy, lagging):
    keys = ["removed", "left", "removed, then ran out", "ran out"]
    async with open_source() as holder, open_etcd(proxy.url, namespace=namespace) as other:
        async with holder.lease(600) as lease:
            await holder.publish(dict.fromkeys(keys[:2], 1), lease=lease)
            lease_id = await abandoned_lease(holder, *keys[2:])
            listener = await watch_all(other, *keys)
            if lagging:
                proxy.hold_watches()
            await holder.publish(remove=[keys[0], keys[2]])
        run_out(etcd, lease_id)
        proxy.release_watches()
        assert await until_gone(listener, *keys) == {"ran out"}


async def test_a_deletion_with_etcdctl_is_no_expiry(etcd, namespace, open_source):
    async with open_source() as source:
        await abandoned_lease(source, "a")
        listener = await watch_all(source, "a")
        etcd.ctl("del", f"{namespace}a")
        assert await until_gone(listener, "a") == set()


async def test_a_key_that_was_removed_and_set_again_can_still_expire(etcd, open_source):
    async with open_source() as source:
        lease_id = await abandoned_lease(source, "a")
        await source.publish(remove=["a"])
        await backend_of(source).publish(Publish({"a": 2}, [], lease_id, {}))
        listener = await watch_all(source, "a")
        run_out(etcd, lease_id)
        assert await until_gone(listener, "a") == {"a"}


async def test_a_lease_of_another_program_never_counts_as_expired(etcd, namespace, open_source):
    async with open_source() as source:
        other = "00009e3779b97f4a"
        etcd.call("lease/grant", ID=int(other, 16), TTL=600)
        etcd.call("kv/put", key=encoded(f"{namespace}a"), value=encoded("1"), lease=int(other, 16))
        listener = await watch_all(source, "a")
        run_out(etcd, other)
        assert await until_gone(listener, "a") == set()


async def test_a_removal_whose_tombstone_may_have_gone_is_no_expiry(
    etcd, namespace, open_source, proxy, mock_clock, rare_checks
):
    mock_clock.rate = 1
    async with open_source() as holder, open_etcd(proxy.url, namespace=namespace) as other:
        lease_id = await abandoned_lease(holder, "a")
        listener = await watch_all(other, "a")
        proxy.hold_watches()
        await backend_of(holder).revoke(lease_id)
        mock_clock.jump(TOMBSTONE_SECONDS)
        etcd.call("lease/revoke", ID=tombstone_id(int(lease_id, 16)))
        proxy.release_watches()
        assert await until_gone(listener, "a") == set()


async def test_an_expiry_is_judged_again_if_etcd_cannot_be_asked(etcd, namespace, proxy):
    async with open_etcd(proxy.url, namespace=namespace) as source:
        lease_id = await abandoned_lease(source, "a")
        listener = await watch_all(source, "a")
        proxy.lose_reply = "lease/timetolive"
        run_out(etcd, lease_id)
        assert await until_gone(listener, "a") == {"a"}
        assert source.statistics().reconnects == 1


async def test_a_grant_never_takes_over_a_lease_with_the_same_id(open_source, monkeypatch):
    async with open_source() as source:
        digits = iter(["0" * 12, "0" * 12, "1" * 12])
        monkeypatch.setattr("secrets.token_hex", lambda _: next(digits))
        assert await abandoned_lease(source) != await abandoned_lease(source)


async def test_leases_that_a_pause_of_etcd_ends_are_expired_though_their_holder_tidies_up(tmp_path):
    async def tidy_up():
        with pytest.raises(LeaseLostError):
            await backend_of(source).revoke(lease_id)

    with run_etcd(tmp_path, flags=["--heartbeat-interval=20", "--election-timeout=100"]) as etcd:
        async with open_etcd(etcd.url, timeout=60) as source, trio.open_nursery() as nursery:
            lease_id = await abandoned_lease(source, "a", ttl=2)
            listener = await watch_all(source, "a")
            etcd.members[0].freeze()
            nursery.start_soon(tidy_up)
            await trio.sleep(3.5)  # This is the pause, which etcd measures by its own clock.
            etcd.members[0].thaw()
            assert await until_gone(listener, "a") == {"a"}
