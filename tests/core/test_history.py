import pytest

from trio_longpoll import HistoryError, open_host
from trio_longpoll._core import history
from trio_longpoll._core.tasks.slices import SLICE


async def test_a_plain_host_keeps_no_history_and_says_how_to_get_one(host):
    id = host.notify_changed({"a": object()})
    for call in (host.history, host.rollback, host.forget_history):
        with pytest.raises(HistoryError, match="history=True"):
            await call(id)


async def test_the_last_thousand_publishes_are_kept_however_many_heartbeats_follow():
    async with open_host(history=True) as host, host.lease(60) as lease:
        ids = [host.notify_changed({"a": number}) for number in range(1000)]
        for number in range(50):
            await host.publish({"beat": number}, lease=lease)
        assert (await host.history()).cut is None
        ids.append(host.notify_changed(remove=["a"]))
        found = await host.history(limit=2000)
        assert ([each.id for each in found.entries], found.cut) == (ids[:0:-1], ids[1])


async def test_the_history_and_each_answer_are_bounded_in_bytes(monkeypatch):
    for name, size in {"KEPT_BYTES": 10_000, "ENTRY_BYTES": 2500, "PAGE_BYTES": 3000}.items():
        monkeypatch.setattr(history, name, size)
    async with open_host(history=True) as host:
        ids = [host.notify_changed({str(number): "x" * 2000}) for number in range(9)]
        page = await host.history()
        assert (len(page.entries), page.more, page.cut) == (2, True, ids[-4])
        large = host.notify_changed({"large": "x" * 100_000})
        assert (await host.history()).cut == ids[-4]
        with pytest.raises(HistoryError, match="too large"):
            await host.rollback(large)


async def test_an_object_that_is_changed_in_place_keeps_its_old_value_in_the_history():
    async with open_host(history=True) as host:
        host.notify_changed({"a": (value := [1])})
        value.append(2)
        await host.rollback(host.notify_changed({"a": value}))
        assert (await host.get("a")).changed["a"].value == [1]


async def test_a_long_commit_is_rolled_back_whole():
    async with open_host(history=True) as host:
        await host.rollback(await host.publish({str(key): 1 for key in range(2 * SLICE)}))
        assert host.statistics().keys == 0
