import base64
import json
from pathlib import Path

import pytest
import trio

from tests.stores.histories import StoredHistory, check_sample
from tests.stores.states import state_of
from tests.support.batches import until
from tests.support.etcd import encoded
from trio_longpoll import HistoryError, open_etcd


class TestHistory(StoredHistory):
    @pytest.fixture
    def place(self, etcd, namespace):
        return "open_etcd", etcd.url, {"namespace": namespace}


def stored_records(etcd, namespace):
    start = namespace.encode() + b"\xff"
    found = etcd.call("kv/range", key=encoded(start), range_end=encoded(start + b"\xff"))
    return [base64.b64decode(each["value"]) for each in found["kvs"] if "value" in each]


async def test_the_sample_of_format_2_opens(etcd):
    for each in json.loads(Path(__file__).with_name("format-2.json").read_bytes()):
        etcd.call("kv/put", **each)
    async with open_etcd(etcd.url, namespace="sample-2/") as source:
        await check_sample(source)


async def test_a_namespace_of_format_1_is_migrated_in_one_write_and_keeps_its_ids(
    etcd, namespace, open_source
):
    etcd.put(namespace, '{"format":1,"life":"5f0c9a1be274"}')
    revision = etcd.put(namespace + "a", "1")
    async with open_source(history=False) as source:
        before = (await source.get("a")).changed
    assert json.loads(etcd.read(namespace)[namespace])["format"] == 1
    async with open_source() as source:
        assert (await source.get("a")).changed == before
        assert etcd.put(namespace + "b", "1") == revision + 2
        await source.rollback(await source.publish({"a": 2}))
        assert (await state_of(source))["a"] == 1
    assert json.loads(etcd.read(namespace)[namespace])["format"] == 2


async def test_sources_that_race_for_a_key_share_one_true_history(open_source):
    async with open_source() as one, open_source() as other:
        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon((one, other)[number % 2].publish, {"a": number})
        history = await one.history()
        assert history == await other.history()
        olds, news = zip(*[(each.old, each.new) for each in history.entries], strict=True)
        assert (len(news), olds) == (20, (*news[1:], {}))
        await other.rollback(await one.publish({"a": "bad"}))
        assert await state_of(other) == news[0]


@pytest.mark.parametrize("tries", [1, 2])
async def test_an_entry_never_has_an_old_value_that_its_source_only_believed(
    etcd, namespace, open_source, monkeypatch, tries
):
    monkeypatch.setattr("trio_longpoll._stores.etcd.source.TRIES", tries)
    async with open_source() as source:
        await source.publish({"a": 1})
        etcd.put(namespace + "a", "2")  # This blocks, so the watch has not brought it.
        await source.publish({"a": 3})
        [entry] = (await source.history(limit=1)).entries
        assert (entry.old, list(entry.erased)) == (({}, ["a"]) if tries == 1 else ({"a": 2}, []))


async def test_values_as_large_as_etcd_takes_can_be_rolled_back(open_source):
    async with open_source() as source, open_source() as other:
        await source.publish({"a": "x" * 1_500_000})
        await other.rollback(await source.publish({"a": "y" * 1_500_000}))
        assert await state_of(other) == {"a": "x" * 1_500_000}


async def test_forgetting_a_key_of_a_large_publish_keeps_its_other_values(
    etcd, namespace, open_source
):
    async with open_source() as source:
        await source.publish({"secret": "hunter2", "a": "x" * 800_000})
        await source.history()
        await source.forget_history("secret")
        [entry] = (await source.history()).entries
        assert (entry.new, list(entry.erased)) == ({"a": "x" * 800_000}, ["secret"])
    assert b"hunter2" not in b"".join(stored_records(etcd, namespace))


async def test_a_large_entry_that_a_crash_left_half_written_has_no_values_and_can_be_forgotten(
    etcd, namespace, open_source
):
    async with open_source() as source:
        id = await source.publish({"secret": "hunter2" * 150_000})
        start = namespace.encode() + b"\xff"
        keys = etcd.call("kv/range", key=encoded(start), range_end=encoded(start + b"\xff"))["kvs"]
        etcd.call("kv/deleterange", key=keys[-1]["key"])
        with pytest.raises(HistoryError, match="too large to keep"):
            await source.rollback(id)
        assert b"hunter2" in b"".join(stored_records(etcd, namespace))
        await source.forget_history("secret")
    assert b"hunter2" not in b"".join(stored_records(etcd, namespace))


@pytest.mark.parametrize("count", [3, 4])
async def test_the_history_is_cut_only_once_an_entry_has_been_dropped(open_source, count):
    async with open_source(history=3) as source, trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(source.publish, {str(number): 1})
    async with open_source(history=3) as source:
        assert bool((await source.history()).cut) == (count > 3)


async def test_old_entries_and_forgotten_values_leave_etcd(etcd, namespace, open_source):
    async with open_source(history=3) as source, open_source(history=3) as other:
        for number in range(12):
            await source.publish({"secret": f"hunter{number}"})
        await until(lambda: len(stored_records(etcd, namespace)) == 3)
        await source.history()
        await other.forget_history("secret")
        assert b"hunter" not in b"".join(stored_records(etcd, namespace))
        assert [each.new for each in (await source.history()).entries] == [{}] * 3


async def test_programs_that_write_once_and_end_keep_to_the_bounds(etcd, namespace, open_source):
    for number in range(4):
        async with open_source(history=1) as source:
            await source.publish({"a": number})
    assert len(stored_records(etcd, namespace)) == 1
    async with open_source() as source:
        assert (await source.history()).cut
