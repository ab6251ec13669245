import pytest
import trio

from tests.stores.states import first_batch, state_of, wait_for_state
from tests.support.batches import values
from trio_longpoll import ConflictError, open_etcd
from trio_longpoll._core.source import backend_of
from trio_longpoll._stores.etcd.namespace import REVISIONS_A_REPLY


async def test_a_first_read_of_many_pages_is_at_one_revision(etcd, namespace, open_source, proxy):
    def meddle(path):
        if path == "kv/range" and proxy.paths.count(path) == 3:
            etcd.put(f"{namespace}000", '"new"')
            etcd.delete(f"{namespace}299")

    wanted = {f"{index:03}": index for index in range(300)}
    async with open_source() as source:
        for start in range(0, 300, 100):
            await source.publish(dict(list(wanted.items())[start : start + 100]))
    proxy.on_request = meddle
    async with open_etcd(proxy.url, namespace=namespace) as source:
        assert values(source.listen(prefixes=[""]).receive_nowait()) == wanted
        del wanted["299"]
        await wait_for_state(source, wanted | {"000": "new"})


async def test_a_first_read_starts_over_if_its_revision_is_compacted(
    etcd, namespace, open_source, proxy
):
    def meddle(_):
        if len(proxy.paths) == 2:
            etcd.put(f"{namespace}a", "2")
            etcd.compact()

    async with open_source() as source:
        await source.publish({"a": 1})
    proxy.on_request = meddle
    async with open_etcd(proxy.url, namespace=namespace) as source:
        assert values(source.listen("a").receive_nowait()) == {"a": 2}


async def test_a_namespace_larger_than_a_grpc_message_loads(open_source):
    wanted = dict.fromkeys("abcde", "x" * 1_000_000)
    async with open_source() as source:
        for key, value in wanted.items():
            await source.publish({key: value})
    async with open_source() as source:
        assert await state_of(source) == wanted


async def test_a_watch_catches_up_on_more_than_a_grpc_message(etcd, namespace, proxy):
    async with open_etcd(proxy.url, namespace=namespace) as source:
        await proxy.wait_for_watch()
        proxy.cut()
        for key in "abcde":
            etcd.put(namespace + key, f'"{"x" * 1_000_000}"')
        await wait_for_state(source, dict.fromkeys("abcde", "x" * 1_000_000))


async def test_a_cursor_from_a_source_at_a_later_revision_is_served(etcd, open_source, rare_checks):
    async with open_source() as early:
        await early.publish({"a": 1})
        etcd.put("elsewhere", "1")
        async with open_source() as late:
            cursor = (await late.get()).snapshot_id
        assert cursor != (await early.get()).snapshot_id
        batch = await first_batch(early, cursor)
        assert (batch.reset, batch.changed, batch.snapshot_id) == (False, {}, cursor)


@pytest.mark.parametrize("compacted", [False, True])
async def test_a_source_that_has_just_opened_serves_earlier_cursors(etcd, open_source, compacted):
    async with open_source() as early:
        await early.publish({"kept": 1, "changed": 1, "gone": 1})
        cursor = await early.publish({"came and went": 1})
        if compacted:
            etcd.compact()
        await early.publish({"changed": 2})
        await early.publish(remove=["gone", "came and went"])
    etcd.put("elsewhere", "1")
    async with open_source() as late:
        batch = await first_batch(late, cursor)
    assert not batch.reset
    assert (values(batch), batch.removed) == ({"changed": 2}, {"gone", "came and went"})


async def test_removals_are_recalled_past_etcds_first_reply(open_source):
    async def remove(keys):
        for key in keys:
            await early.publish(remove=[key])

    keys = [str(index) for index in range(REVISIONS_A_REPLY + 100)]
    groups = [keys[start::20] for start in range(20)]
    async with open_source() as early:
        for group in groups:
            await early.publish(dict.fromkeys(group))
        cursor = await early.publish({"kept": 1})
        async with trio.open_nursery() as nursery:
            for group in groups:
                nursery.start_soon(remove, group)
    async with open_source() as late:
        assert (await first_batch(late, cursor)).removed == set(keys)


async def test_a_cursor_from_before_a_compaction_is_reset_by_a_new_source(etcd, open_source):
    async with open_source() as early:
        cursor = await early.publish({"a": 1, "b": 1})
        await early.publish(remove=["b"])
    etcd.compact()
    async with open_source() as late:
        batch = await first_batch(late, cursor)
    assert (batch.reset, values(batch)) == (True, {"a": 1})


async def test_a_lost_watch_resumes_without_a_reset(etcd, namespace, proxy):
    async with open_etcd(proxy.url, namespace=namespace) as source:
        await source.publish({"a": 1, "b": 1})
        proxy.cut()
        etcd.delete(f"{namespace}a")
        await wait_for_state(source, {"b": 1})
        assert (source.statistics().reconnects, source.statistics().resyncs) == (1, 0)


async def test_a_removal_at_the_very_revision_of_a_compaction_is_delivered(etcd, namespace, proxy):
    async with open_etcd(proxy.url, namespace=namespace) as source:
        await source.publish({"a": 1, "b": 1})
        with source.listen(prefixes=[""]) as listener:
            await listener.receive()
            proxy.cut()
            etcd.delete(f"{namespace}a")
            etcd.compact()
            batch = await listener.receive()
    assert (batch.reset, batch.changed, batch.removed) == (True, {}, {"a"})


async def test_an_idle_namespace_in_a_busy_cluster_needs_no_reset_after_a_compaction(
    etcd, namespace, proxy
):
    async with open_etcd(proxy.url, namespace=namespace) as source:
        await source.publish({"a": 1})
        etcd.put("elsewhere", "1")
        await source.publish(remove=["absent"])
        await source.get()
        proxy.cut()
        etcd.compact()
        etcd.put(f"{namespace}a", "2")
        await wait_for_state(source, {"a": 2})
        assert source.statistics().resyncs == 0


async def test_a_watch_that_has_gone_silent_is_replaced(etcd, namespace, proxy, frequent_checks):
    async with open_etcd(proxy.url, namespace=namespace) as source:
        await source.publish({"a": 1})
        backend_of(source)._cluster.failover.patience = 0.5
        proxy.hold_watches()
        etcd.delete(f"{namespace}a")
        await wait_for_state(source, {})
        assert source.statistics().reconnects >= 1


async def test_a_key_that_came_and_went_ahead_of_the_watch_is_still_reported(
    namespace, open_source, proxy
):
    async with open_etcd(proxy.url, namespace=namespace) as slow, open_source() as other:
        await slow.publish({"a": 1})
        proxy.hold_watches()
        cursor = await other.publish({"brief": 1})
        await other.publish(remove=["brief"])
        with slow.listen(prefixes=[""], since=cursor) as listener, trio.fail_after(30):
            assert not (await listener.receive()).reset
            proxy.release_watches()
            assert (await listener.receive()).removed == {"brief"}


async def test_deleting_the_marker_starts_one_new_life_on_every_source(
    etcd, namespace, open_source
):
    async with open_source() as one, open_source() as other, other.listen("b") as listener:
        await listener.receive()
        old = await one.publish({"a": 1})
        etcd.ctl("del", namespace)
        with pytest.raises(ConflictError):
            await one.publish({"a": 2}, expect={"a": old})
        assert (await listener.receive()).reset
        new = await one.publish({"b": 1})
        assert new.split("-")[0] != old.split("-")[0]
        assert (await listener.receive()).snapshot_id == new
        assert await state_of(other) == {"a": 1, "b": 1}
