"""The promises of every source's history. A subclass supplies the fixture `source`, as ever."""

from datetime import UTC, datetime

import pytest
import trio

from tests.support.batches import values
from trio_longpoll import ConflictError, HistoryError


async def state(source):
    return values(await source.get(prefixes=[""]))


async def changes(source, *keys, **options):
    return [(each.old, each.new) for each in (await source.history(*keys, **options)).entries]


class HistoryConformance:
    async def test_an_entry_tells_when_why_and_what_changed(self, source):
        started = datetime.now(UTC)
        first = await source.publish({"a": {"x": 1}, "b": None})
        second = await source.publish({"a": 2, "é&c": 3}, remove=["b", "absent"], message="why\n✓")
        await source.publish(remove=["absent"])
        with pytest.raises(ConflictError):
            await source.publish({"a": 3}, expect={"a": first})

        history = await source.history()
        new, old = history.entries
        assert (history.more, history.cut) == (False, None)
        assert (old.id, old.message, old.old, old.new) == (
            first,
            "",
            {},
            {"a": {"x": 1}, "b": None},
        )
        assert (new.id, new.message, new.keys) == (second, "why\n✓", ["a", "b", "é&c"])
        assert (new.old, new.new) == ({"a": {"x": 1}, "b": None}, {"a": 2, "é&c": 3})
        assert (new.erased, new.partial) == ({}, False)
        assert started <= old.time <= new.time <= datetime.now(UTC)

    async def test_history_is_read_by_key_by_prefix_and_a_page_at_a_time(self, source):
        ids = [await source.publish({"p/a&": number, f"q/{number}": 0}) for number in range(3)]
        assert await changes(source, "q/1", "q/") == [({}, {"q/1": 0})]
        page = await source.history(prefixes=["p/"], limit=2)
        assert [(each.id, each.keys, each.partial) for each in page.entries] == [
            (ids[2], ["p/a&"], True),
            (ids[1], ["p/a&"], True),
        ]
        rest = await source.history("p/a&", limit=1, before=ids[1])
        assert (page.more, rest.more, rest.entries[0].id) == (True, False, ids[0])
        with pytest.raises(ValueError, match="limit"):
            await source.history(limit=0)
        with pytest.raises(ValueError, match="1000"):
            await source.publish({"a": 1}, message="x" * 1001)

    async def test_concurrent_publishes_each_record_the_value_that_they_replaced(self, source):
        async with trio.open_nursery() as nursery:
            for number in range(6):
                nursery.start_soon(source.publish, {"a": number})
        olds, news = zip(*await changes(source), strict=True)
        assert len(news) == 6
        assert olds == (*news[1:], {})

    async def test_a_rollback_is_one_publish_and_earlier_ones_can_follow(self, source):
        first = await source.publish({"kept": 0, "changed": [1.0], "removed": None})
        bad = await source.publish({"changed": 2, "added": 2}, remove=["removed"])
        await source.publish({"other": 3})
        undone = await source.rollback(bad, message="oops")
        assert await state(source) == {"kept": 0, "changed": [1.0], "removed": None, "other": 3}
        entry, *earlier = (await source.history()).entries
        assert (entry.id, entry.message, len(earlier)) == (undone, f"rollback of {bad}: oops", 3)
        await source.rollback(first, message="x" * 1000)
        assert await state(source) == {"other": 3}

    async def test_a_rollback_of_a_changed_key_or_an_unknown_id_applies_nothing(self, source):
        first = await source.publish({"a": 1, "b": 1, "c": 1})
        await source.publish({"a": True}, remove=["b"])
        with pytest.raises(ConflictError, match=f"changed after {first}") as caught:
            await source.rollback(first)
        assert caught.value.keys == {"a", "b"}
        for id in (first + "0", "nonsense", ""):
            with pytest.raises(HistoryError, match="unknown"):
                await source.rollback(id)
        assert await state(source) == {"a": True, "c": 1}

    async def test_leased_keys_leave_no_entry_and_no_rollback_touches_them(self, source):
        await source.publish({"retaken": "lasting"})
        removal = await source.publish(remove=["retaken"])
        async with source.lease(60) as lease:
            beat = await source.publish({"beat": 1, "taken": 1, "retaken": 1}, lease=lease)
            await source.publish({"beat": 2}, lease=lease)
            await source.publish(remove=["beat"])
            assert len(await changes(source)) == 2
            with pytest.raises(HistoryError, match="leased"):
                await source.rollback(beat)
            with pytest.raises(ConflictError):
                await source.rollback(removal)
            # Put back without its lease, the old value would never expire.
            await source.rollback(await source.publish({"taken": 2}))
            assert await state(source) == {"retaken": 1}
        assert len(await changes(source)) == 4

    async def test_a_value_that_a_leased_key_replaces_can_be_put_back(self, source):
        await source.publish({"a": "lasting"})
        async with source.lease(60) as lease:
            replaced = await source.publish({"a": "leased"}, lease=lease)
        await source.rollback(replaced)
        assert await state(source) == {"a": "lasting"}

    async def test_a_forgotten_key_keeps_its_entries_without_their_values(self, source):
        await source.publish({"secret": "leaked", "a": 1})
        replaced = await source.publish({"secret": "new"})
        await source.history()
        await source.forget_history("secret", message="it leaked")
        assert await changes(source) == [({}, {}), ({}, {"a": 1})]
        for entry in (await source.history("secret")).entries:
            assert entry.erased["secret"].startswith("forgotten")
        with pytest.raises(HistoryError, match="it leaked"):
            await source.rollback(replaced)
        assert await state(source) == {"secret": "new", "a": 1}
