import sqlite3
import threading
from contextlib import closing
from functools import partial

import attrs
import msgspec
import outcome
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.stores.states import cancel_at_every_checkpoint, state_of
from trio_longpoll import (
    ConflictError,
    LeaseLostError,
    LimitError,
    SourceUnavailableError,
    open_sqlite,
)
from trio_longpoll._core.publish import Publish
from trio_longpoll._core.source import backend_of


class Disk:
    """Counts a source's commits, and can hold them back."""

    def __init__(self, source):
        self.commits = 0
        self.threads = set()
        self.free = threading.Event()
        self.free.set()
        backend_of(source)._file._db.set_trace_callback(self._trace)

    def _trace(self, statement):
        self.threads.add(threading.current_thread())
        if statement == "COMMIT":
            self.commits += 1
            self.free.wait(30)


async def in_one_group(source, *calls):
    """Make calls in this order while the disk is busy. Return their results or errors."""
    results = {}

    async def run(index, call):
        result = await outcome.acapture(call)
        results[index] = result.error if isinstance(result, outcome.Error) else result.value

    disk = Disk(source)
    disk.free.clear()
    async with trio.open_nursery() as nursery:
        for index, call in enumerate([partial(backend_of(source).grant, 1000), *calls]):
            nursery.start_soon(run, index, call)
            await wait_all_tasks_blocked()
        disk.free.set()
    return [results[index + 1] for index in range(len(calls))]


async def assert_stored(path, wanted):
    async with open_sqlite(path) as source:
        assert await state_of(source) == wanted


async def test_concurrent_publishes_share_a_commit_off_the_trio_thread(path):
    async def write(key):
        for value in range(5):
            ids.add(await source.publish({key: value}))

    ids = set()
    async with open_sqlite(path) as source:
        disk = Disk(source)
        async with trio.open_nursery() as nursery:
            for index in range(200):
                nursery.start_soon(write, str(index))
    assert len(ids) == 1000
    assert disk.commits == 5
    assert threading.current_thread() not in disk.threads


async def test_a_small_publish_waits_for_no_more_than_one_large_one(path):
    async with open_sqlite(path) as source:
        many_keys = dict.fromkeys(map(str, range(2000)))
        publishes = [many_keys, {"long": "x" * 2_000_000}, {"small": 1}]
        ids = await in_one_group(source, *(partial(source.publish, each) for each in publishes))
    assert [each.rpartition("-")[2] for each in ids] == ["2", "3", "1"]


async def test_large_publishes_get_their_turn_among_endless_small_ones(path):
    async def write(key):
        while True:
            await source.publish({key: 1})

    async with open_sqlite(path) as source, trio.open_nursery() as nursery:
        for key in "abc":
            nursery.start_soon(write, key)
        with trio.fail_after(60):
            await source.publish({"long": "x" * 2_000_000})
        assert "long" in await state_of(source)
        nursery.cancel_scope.cancel()


async def test_every_commit_is_synced(path):
    async with open_sqlite(path) as source:
        assert backend_of(source)._file._db.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL


async def test_nobody_sees_a_publish_until_it_is_on_disk(path):
    async with open_sqlite(path) as source, source.listen("a") as listener:
        await listener.receive()
        disk = Disk(source)
        disk.free.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(source.publish, {"a": 1})
            await wait_all_tasks_blocked()
            assert nursery.child_tasks
            assert await state_of(source) == {}
            disk.free.set()
            await listener.receive()
            with closing(sqlite3.connect(path)) as reader:
                assert reader.execute("SELECT key, value FROM keys").fetchall() == [("a", b"1")]


async def test_expect_is_checked_against_earlier_publishes_of_the_group(path):
    async with open_sqlite(path) as source:
        first = await source.publish({"a": 0, "b": 0})
        results = await in_one_group(
            source,
            partial(source.publish, {"a": 1}, expect={"a": first}),
            partial(source.publish, {"a": 2, "loser": 1}, expect={"a": first}),
            partial(source.publish, remove=["b"]),
            partial(source.publish, remove=["b"]),
            partial(source.publish, {"b": 3}, expect={"b": None}),
        )
        assert [type(each) for each in results] == [str, ConflictError, str, str, str]
        assert results[2] == results[3]
        assert await state_of(source) == {"a": 1, "b": 3}
    await assert_stored(path, {"a": 1, "b": 3})


async def test_leases_are_checked_against_earlier_requests_of_the_group(path):
    def leased(*keys):
        return partial(
            backend_of(source).publish, Publish(dict.fromkeys(keys, 1), [], lease_id, {})
        )

    async with open_sqlite(path) as source:
        lease_id, _ = await backend_of(source).grant(1000)
        await leased("old", "old, taken")()
        results = await in_one_group(
            source,
            leased("new", "new, taken"),
            partial(source.publish, {"old, taken": 2, "new, taken": 2}),
            partial(backend_of(source).revoke, lease_id),
            leased("late"),
            partial(backend_of(source).revoke, lease_id),
        )
        assert [type(each) for each in results[3:]] == [LeaseLostError, LeaseLostError]
        assert await state_of(source) == {"old, taken": 2, "new, taken": 2}
    await assert_stored(path, {"old, taken": 2, "new, taken": 2})


async def test_a_publish_that_sqlite_refuses_fails_alone(path):
    async with open_sqlite(path) as source:
        backend_of(source)._file._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 5000)
        results = await in_one_group(
            source,
            partial(source.publish, {"a": 1}),
            partial(source.publish, {"b": 1, "large": "x" * 6000}),
            partial(source.publish, {"b": 2}, expect={"b": None}),
        )
        assert [type(each) for each in results] == [str, LimitError, str]
    await assert_stored(path, {"a": 1, "b": 2})


async def test_an_unknown_disk_error_may_have_applied_and_is_not_tried_again(path):
    def deny_rows(action, table, *_):
        denied.append(action == sqlite3.SQLITE_INSERT and table == "keys")
        return sqlite3.SQLITE_DENY if denied[-1] else sqlite3.SQLITE_OK

    denied = []
    async with open_sqlite(path) as source:
        backend_of(source)._file._db.set_authorizer(deny_rows)
        calls = [partial(source.publish, {key: 1}) for key in "ab"]
        for error in await in_one_group(source, *calls):
            assert isinstance(error, SourceUnavailableError)
            assert error.maybe_applied
        assert sum(denied) == 1


async def test_listeners_get_the_value_as_json_returns_it(path):
    @attrs.define
    class Limit:
        rates: tuple

    value = {"limit": Limit((1, 2))}
    async with open_sqlite(path) as source:
        await source.publish({"a": value})
        value.clear()
        assert await state_of(source) == {"a": {"limit": {"rates": [1, 2]}}}


class Verbatim(msgspec.Struct):
    json: msgspec.Raw


@pytest.mark.parametrize("value", [10**5000, Verbatim(msgspec.Raw(b"{"))], ids=["long", "raw"])
async def test_a_value_that_could_not_be_read_back_is_refused(path, value):
    async with open_sqlite(path) as source:
        with pytest.raises(ValueError, match="'bad'"):
            await source.publish({"good": 1, "bad": value})
    await assert_stored(path, {})


async def test_a_publish_that_is_cancelled_has_changed_nothing(path):
    async def check(step, finished):
        if finished:
            wanted.update({"a": step, f"b{step}": step})
        assert await state_of(source) == wanted

    wanted = {}
    async with open_sqlite(path) as source:
        await cancel_at_every_checkpoint(lambda n: source.publish({"a": n, f"b{n}": n}), check)
    await assert_stored(path, wanted)


async def test_cancelling_withdraws_a_waiting_publish_and_lets_one_on_the_disk_finish(path):
    async def publish(key):
        await source.publish({key: 1})
        returned.append(key)

    returned = []
    async with open_sqlite(path) as source:
        disk = Disk(source)
        disk.free.clear()
        async with trio.open_nursery() as nursery:
            for key in ("on the disk", "waiting"):
                nursery.start_soon(publish, key)
                await wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
            disk.free.set()
        assert returned == ["on the disk"]
        assert await state_of(source) == {"on the disk": 1}
    await assert_stored(path, {"on the disk": 1})


async def test_a_cancelled_lease_leaves_nothing_behind(path):
    async def action(_):
        async with source.lease(1000) as lease:
            await source.publish({"a": 1}, lease=lease)

    async def check(*_):
        assert (source.statistics().leases, await state_of(source)) == (0, {})

    async with open_sqlite(path) as source:
        await cancel_at_every_checkpoint(action, check)


async def test_closing_finishes_the_commit_under_way_and_refuses_the_rest(path):
    async def refused():
        with pytest.raises(trio.ClosedResourceError):
            await source.publish({"waiting": 1})

    async def free_the_disk():
        await wait_all_tasks_blocked()
        disk.free.set()

    async with trio.open_nursery() as nursery, open_sqlite(path) as source:
        disk = Disk(source)
        disk.free.clear()
        nursery.start_soon(source.publish, {"on the disk": 1})
        await wait_all_tasks_blocked()
        nursery.start_soon(refused)
        await wait_all_tasks_blocked()
        nursery.start_soon(free_the_disk)
    await assert_stored(path, {"on the disk": 1})
