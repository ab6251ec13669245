import gc

import pytest
import trio

from tests.stores.etcd.proxy import open_proxy
from tests.stores.states import cancel_at_every_checkpoint, state_of, wait_for_state
from tests.support.etcd import run_etcd
from trio_longpoll import (
    ConflictError,
    LeaseLostError,
    LimitError,
    SourceUnavailableError,
    open_etcd,
)
from trio_longpoll._core.source import backend_of
from trio_longpoll._stores.etcd import source as etcd_source


@pytest.mark.parametrize(
    ("updates", "advice"),
    [
        ({str(index): 1 for index in range(129)}, "max-txn-ops"),
        ({"a": 1, "b": "x" * 1_600_000}, "max-request-bytes"),
        ({"a": 1, "b": "x" * 3_000_000}, "max-request-bytes"),
    ],
    ids=["keys", "etcd's bytes", "gRPC's bytes"],
)
async def test_a_publish_too_large_for_etcd_is_refused_whole(
    etcd, namespace, open_source, updates, advice
):
    async with open_source() as source:
        with pytest.raises(LimitError, match=advice):
            await source.publish(updates)
    assert list(etcd.read(namespace)) == [namespace]


async def test_a_publish_of_128_keys_applies_and_has_an_entry(open_source):
    keys = [str(index) for index in range(128)]
    async with open_source() as source:
        first = await source.publish(dict.fromkeys(keys))
        assert len(await state_of(source)) == 128
        second = await source.publish(remove=keys)
        assert await state_of(source) == {}
        entries = (await source.history()).entries
        assert [(each.id, len(each.keys)) for each in entries] == [(second, 128), (first, 128)]


async def test_a_publish_of_127_keys_expects_as_many_and_can_be_rolled_back(open_source):
    keys = [str(index) for index in range(127)]
    async with open_source() as source:
        await source.publish(dict.fromkeys(keys), expect=dict.fromkeys(keys))
        assert len(await state_of(source)) == 127
        await source.rollback((await source.history()).entries[0].id)
        assert await state_of(source) == {}


async def test_a_burst_of_publishes_takes_a_bounded_number_of_connections(
    namespace, proxy, rare_checks, monkeypatch
):
    monkeypatch.setattr("trio_longpoll._stores.etcd.cluster.WRITES_AT_ONCE", 4)
    async with open_etcd(proxy.url, namespace=namespace) as source:
        async with trio.open_nursery() as nursery:
            for index in range(50):
                nursery.start_soon(source.publish, {str(index): 1})
        assert len(await state_of(source)) == 50
        assert proxy.count_connections() <= 4 + 2  # The watch, and the check before it.


async def test_a_conflict_names_its_keys_and_the_next_get_shows_why(open_source):
    async with open_source() as one, open_source() as other:
        first = await one.publish({"a": 1, "b": 1, "c": 1})
        await other.publish({"a": 2, "d": 2}, remove=["b"])
        with pytest.raises(ConflictError) as caught:
            await one.publish({"e": 1}, expect={"a": first, "b": first, "c": first, "d": None})
        assert caught.value.keys == {"a", "b", "d"}
        assert await state_of(one) == {"a": 2, "c": 1, "d": 2}


async def test_only_the_very_id_of_a_key_meets_an_expectation(open_source):
    async with open_source() as source:
        life, revision = (await source.publish({"a": 1})).split("-")
        for wrong in (
            f"0-{revision}",
            f"{life}-0{revision}",
            f"{life}-0",
            f"{life}-{'9' * 19}",
            "",
        ):
            with pytest.raises(ConflictError) as caught:
                await source.publish({"a": 2}, expect={"a": wrong, "absent": wrong})
            assert caught.value.keys == {"a", "absent"}


async def test_a_publish_whose_reply_is_lost_is_not_sent_again(etcd, namespace, proxy, rare_checks):
    async with open_etcd(proxy.url, namespace=namespace) as source:
        proxy.paths.clear()
        proxy.lose_reply = "kv/txn"
        with pytest.raises(SourceUnavailableError) as caught:
            await source.publish({"a": 1})
        assert caught.value.maybe_applied
        await wait_for_state(source, {"a": 1})
        assert proxy.paths.count("kv/txn") == 1


async def test_a_publish_that_cannot_be_sent_has_not_applied(
    etcd, namespace, mock_clock, one_round
):
    async with trio.open_nursery() as nursery:

        async def serve(task_status):
            async with open_proxy(etcd.members[0].port) as proxy:
                task_status.started(proxy)
                await stop.wait()
            stopped.set()

        stop, stopped = trio.Event(), trio.Event()
        proxy = await nursery.start(serve)
        async with open_etcd(proxy.url, namespace=namespace) as source:
            await source.publish({"a": 1})
            stop.set()
            await stopped.wait()
            one_round(mock_clock)
            with pytest.raises(SourceUnavailableError, match=r"after 10 s.*refused") as caught:
                await source.publish({"a": 2})
            assert not caught.value.maybe_applied
            assert trio.current_time() == pytest.approx(10)
            assert await state_of(source) == {"a": 1}


async def test_reads_wait_for_a_publish_that_the_watch_has_yet_to_bring(
    namespace, proxy, rare_checks, monkeypatch
):
    monkeypatch.setattr(etcd_source, "ECHO_SECONDS", 0)
    async with open_etcd(proxy.url, namespace=namespace) as source:
        await proxy.wait_for_watch()
        proxy.hold_watches()
        await source.publish({"a": 1})
        with source.listen("a") as listener:
            with pytest.raises(trio.WouldBlock):
                listener.receive_nowait()
            backend_of(source)._cluster.failover.timeout = 0.05
            with pytest.raises(SourceUnavailableError, match="out of date"):
                await source.get("a")
            proxy.release_watches()
            assert (await listener.receive()).changed["a"].value == 1


async def test_a_full_database_says_what_to_do_and_still_takes_removals(tmp_path):
    with run_etcd(tmp_path, flags=["--quota-backend-bytes=500000"]) as etcd:
        async with open_etcd(etcd.url) as source:
            await source.publish({"a": 1})
            async with source.lease(600) as lease:
                await source.publish({"removed": 1, "revoked": 1}, lease=lease)
                with pytest.raises(SourceUnavailableError, match="alarm disarm"):
                    await source.publish({"b": "x" * 1_000_000})
                await source.publish(remove=["a", "removed"])
            assert await state_of(source) == {}


async def test_a_ttl_is_raised_to_what_etcd_grants(open_source):
    async with open_source() as source:
        for asked, granted in ((0.1, 2), (10.5, 11)):
            async with source.lease(asked) as lease:
                assert lease.ttl == granted
        with pytest.raises(LimitError, match="shorter ttl"):
            async with source.lease(1e30):
                pass


async def test_a_lease_that_etcd_has_ended_is_lost(etcd, open_source):
    async with open_source() as source:
        for use in (
            lambda lease: source.publish({"a": 2}, lease=lease),
            lambda lease: source.publish(remove=["b"], lease=lease),
            lambda lease: backend_of(source).renew(lease.id),
        ):
            async with source.lease(60) as lease:
                await source.publish({"b": 1})
                await source.publish({"a": 1}, lease=lease)
                await source.publish(remove=["absent"], lease=lease)
                etcd.ctl("lease", "revoke", lease.id)
                with pytest.raises(LeaseLostError):
                    await use(lease)
                await wait_for_state(source, {"b": 1})


async def test_a_grant_whose_reply_is_lost_gives_one_lease(namespace, proxy):
    async with open_etcd(proxy.url, namespace=namespace) as source:
        proxy.lose_reply = "lease/grant"
        async with source.lease(60) as lease:
            await source.publish({"a": 1}, lease=lease)
            assert (lease.ttl, proxy.paths.count("lease/grant")) == (60, 2)
        assert await state_of(source) == {}


async def test_a_cancelled_opening_leaves_no_connection(etcd, namespace):
    async def action(step):
        async with open_etcd(etcd.url, namespace=f"{namespace}{step}/"):
            await trio.lowlevel.checkpoint()

    async def check(step, _):
        async with open_etcd(etcd.url, namespace=f"{namespace}{step}/") as source:
            assert await state_of(source) == {}

    await cancel_at_every_checkpoint(action, check)
    gc.collect()  # A socket left open would warn, and so fail the test.


async def test_a_cancelled_publish_applies_wholly_or_not_at_all(open_source):
    async def check(step, finished):
        await source.publish({"later": step})
        state = await state_of(source)
        assert all((f"a{each}" in state) == (f"b{each}" in state) for each in range(step + 1))
        assert f"a{step}" in state or not finished

    async with open_source() as source:
        await cancel_at_every_checkpoint(lambda n: source.publish({f"a{n}": n, f"b{n}": n}), check)


async def test_a_cancelled_lease_leaves_no_key(open_source):
    async def action(step):
        async with source.lease(60) as lease:
            await source.publish({"a": step}, lease=lease)

    async def check(*_):
        assert (source.statistics().leases, await state_of(source)) == (0, {})

    async with open_source() as source:
        await cancel_at_every_checkpoint(action, check)
