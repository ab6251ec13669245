"""The promises of every source. A subclass supplies the fixture `source`, empty and open.

The tests wait only on the source itself, so they run on any clock and any network. To show that
something is not delivered, they publish a later change and see it come alone.
"""

import itertools
import math
from functools import partial

import attrs
import pytest
import trio
import trio.testing

from tests.conformance.history import HistoryConformance
from tests.support.batches import apply, is_idle, values
from trio_longpoll import (
    ConflictError,
    LeaseLostError,
    Update,
    open_host,
    open_value,
    open_view,
    run_callbacks,
)
from trio_longpoll._core.publish import Publish
from trio_longpoll._core.source import backend_of


async def started(listener):
    await listener.receive()
    return listener


@attrs.frozen
class Quota:
    rps: int


class SourceConformance:
    # Batches

    async def test_the_first_batch_is_the_current_state(self, source):
        old = await source.publish({"a": 1, "p/x": [1], "other": 0})
        new = await source.publish({"p/y": {"b": None}})
        async with source.listen("a", "missing", prefixes=["p/"]) as listener:
            batch = await listener.receive()
        assert batch.changed == {
            "a": Update(1, old),
            "p/x": Update([1], old),
            "p/y": Update({"b": None}, new),
        }
        assert (batch.removed, batch.reset, batch.snapshot_id) == (frozenset(), False, new)

    async def test_unknown_keys_give_an_empty_first_batch_and_come_once_they_exist(self, source):
        async with source.listen("a") as listener:
            assert not (await listener.receive()).changed
            await source.publish({"a": None})
            assert values(await listener.receive()) == {"a": None}

    async def test_one_batch_holds_every_pending_key_at_its_newest_value(self, source):
        async with await started(source.listen("a", "b", prefixes=["c"])) as listener:
            for change in ({"a": 1}, {"b": 1}, {"c1": 1}, {"a": 2}, {"unwatched": 1}):
                await source.publish(change)
            await source.get("a", "b", "c1")
            assert values(await listener.receive()) == {"a": 2, "b": 1, "c1": 1}
            assert is_idle(listener)

    async def test_an_equal_value_is_delivered_again(self, source):
        await source.publish({"a": 0})
        async with await started(source.listen("a")) as listener:
            for value in (0, False, 0.0):
                snapshot_id = await source.publish({"a": value})
                update = (await listener.receive()).changed["a"]
                assert (update.snapshot_id, type(update.value)) == (snapshot_id, type(value))

    async def test_no_batch_shows_part_of_a_publish_or_goes_back(self, source, nursery):
        async def write():
            for count in range(1, 41):
                await source.publish({"a": count, "p/b": count, "p/c": count})

        async with await started(source.listen("a", prefixes=["p/"])) as listener:
            nursery.start_soon(write)
            seen = 0
            while seen < 40:
                batch = values(await listener.receive())
                assert batch["a"] > seen
                seen = batch["a"]
                assert batch == {"a": seen, "p/b": seen, "p/c": seen}

    async def test_added_keys_come_at_one_snapshot_with_the_rest(self, source, nursery):
        keys = [f"k{index}" for index in range(12)]

        async def write():
            for count in itertools.count():
                await source.publish(dict.fromkeys(keys, count))

        await source.publish(dict.fromkeys(keys, -1))
        nursery.start_soon(write)
        state = {}
        async with source.listen() as listener:
            for key in keys:
                listener.add(key)
                while key not in state:
                    apply(state, await listener.receive())
                    assert len(set(state.values())) <= 1
        nursery.cancel_scope.cancel()

    async def test_listeners_woken_by_one_change_share_its_batch(self, source):
        async with (
            await started(source.listen("a")) as one,
            await started(source.listen("a", "b")) as two,
            await started(source.listen(prefixes=["a"])) as three,
        ):
            await source.publish({"a": 1})
            batch = await one.receive()
            assert two.receive_nowait() is batch
            assert three.receive_nowait() is batch
        with pytest.raises(TypeError):
            batch.changed["a"] = None

    async def test_keys_of_any_text_work(self, source):
        keys = [
            "a/b//c/",
            " a b ",
            "100%",
            "%2F",
            "line\nbreak\r",
            "ключ/鍵/🔑",
            "\0",
            "..",
            "?#&=",
        ]
        async with await started(source.listen(prefixes=[""])) as listener:
            await source.publish({key: key for key in keys})
            assert values(await listener.receive()) == {key: key for key in keys}
        assert set((await source.get(*keys)).changed) == set(keys)

    # Changing what is watched

    async def test_add_brings_current_values_to_a_waiting_listener(self, source, nursery):
        await source.publish({"a": 1, "p/x": 2})
        send, received = trio.open_memory_channel(1)

        async def receive():
            await send.send(await listener.receive())

        async with await started(source.listen("other")) as listener:
            nursery.start_soon(receive)
            await trio.testing.wait_all_tasks_blocked()
            listener.add("a", prefixes=["p/"])
            assert values(await received.receive()) == {"a": 1, "p/x": 2}

    async def test_adding_absent_keys_gives_no_empty_batch(self, source):
        async with await started(source.listen("a")) as listener:
            listener.add("absent", prefixes=["none/"])
            await source.get("absent")
            assert is_idle(listener)
            await source.publish({"a": 1})
            assert values(await listener.receive()) == {"a": 1}

    async def test_discard_drops_pending_changes_but_not_a_watched_prefix(self, source):
        async with await started(source.listen("a", "b", "p/x", prefixes=["p/", "q/"])) as listener:
            await source.publish({"a": 1, "q/x": 1})
            listener.discard("a", "p/x", "never watched", prefixes=["q/"])
            await source.publish({"a": 2, "b": 2, "p/x": 2, "q/x": 2})
            assert values(await listener.receive()) == {"b": 2, "p/x": 2}

    # Removals

    async def test_removals_are_delivered_with_the_rest_of_their_publish(self, source):
        await source.publish({"a": 1, "p/x": 1})
        async with await started(source.listen("a", prefixes=["p/"])) as listener:
            await source.publish({"p/y": 2}, remove=["a", "p/x", "p/never"])
            batch = await listener.receive()
        assert (values(batch), batch.removed) == ({"p/y": 2}, {"a", "p/x"})

    async def test_a_key_removed_and_set_again_is_only_changed(self, source):
        await source.publish({"a": 1})
        async with await started(source.listen("a")) as listener:
            await source.publish(remove=["a"])
            await source.publish({"a": 2})
            await source.get("a")
            batch = await listener.receive()
        assert (values(batch), batch.removed) == ({"a": 2}, set())

    async def test_a_publish_that_changes_nothing_notifies_no_one(self, source):
        current = await source.publish({"b": 1})
        async with await started(source.listen("a", "b")) as listener:
            assert await source.publish(remove=["a"]) == current
            assert await source.publish() == current
            await source.publish({"b": 2})
            batch = await listener.receive()
        assert (values(batch), batch.removed) == ({"b": 2}, set())

    # Cursors

    async def test_since_resumes_with_only_what_was_missed(self, source):
        await source.publish({"a": 1, "b": 1, "p/same": 1, "p/gone": 1, "p/old": 1})
        await source.publish(remove=["p/old"])
        watched = ("a", "b", "absent")
        cursor = (await source.get(*watched, prefixes=["p/"])).snapshot_id
        await source.publish({"a": 2, "p/new": 2, "unwatched": 2}, remove=["b", "p/gone"])
        async with source.listen(*watched, prefixes=["p/"], since=cursor) as listener:
            batch = await listener.receive()
        assert (values(batch), batch.removed) == ({"a": 2, "p/new": 2}, {"b", "p/gone"})
        assert not batch.reset

    @pytest.mark.parametrize("cursor", ["0123456789ab-1", "nonsense", "", "-1", "x-" + "9" * 30])
    async def test_a_foreign_cursor_gives_one_reset(self, source, cursor):
        await source.publish({"a": 1, "p/x": 1})
        async with source.listen("a", "b", prefixes=["p/"], since=cursor) as listener:
            batch = await listener.receive()
        assert (values(batch), batch.removed) == ({"a": 1, "p/x": 1}, {"b"})
        assert (batch.reset, batch.complete) == (True, ("p/",))
        async with source.listen("a", "b", prefixes=["p/"], since=batch.snapshot_id) as listener:
            batch = await listener.receive()
        assert not (batch.changed or batch.removed or batch.reset)

    async def test_listen_for_change_returns_every_outdated_key_at_once(self, source):
        old = await source.publish({"current": 1, "stale": 1, "gone": 1, "new": 1})
        await source.publish({"stale": 2}, remove=["gone"])
        batch = await source.listen_for_change(
            {"current": old, "stale": old, "gone": old, "new": None, "absent": None}
        )
        assert (values(batch), batch.removed) == ({"stale": 2, "new": 1}, {"gone"})

    async def test_listen_for_change_waits_while_all_is_current(self, source):
        snapshot_id = await source.publish({"a": 1})
        batches = []

        async def wait():
            batches.append(await source.listen_for_change({"a": snapshot_id, "b": None}))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait)
            await source.get("a", "b")
            await trio.testing.wait_all_tasks_blocked()
            assert not batches
            await source.publish({"a": 2, "b": 2})
        assert values(batches[0]) == {"a": 2, "b": 2}

    async def test_get_and_new_listeners_see_the_sources_own_publishes(self, source):
        async with await started(source.listen("a")):
            for count in range(10):
                await source.publish({"a": count, "b": count})
                async with source.listen("a") as listener:
                    assert values(await listener.receive()) == {"a": count}
                assert values(await source.get("a", "b")) == {"a": count, "b": count}

    # Conditions

    async def test_expect_applies_only_on_the_right_ids(self, source):
        first = await source.publish({"a": 1}, expect={"a": None})
        second = await source.publish({"a": 2, "b": 2}, expect={"a": first, "b": None})
        for wrong in (first, None, "nonsense"):
            with pytest.raises(ConflictError, match="'a'") as caught:
                await source.publish({"c": 3}, remove=["b"], expect={"a": wrong, "b": second})
            assert caught.value.keys == {"a"}
        assert values(await source.get("a", "b", "c")) == {"a": 2, "b": 2}

    async def test_racing_writers_with_expect_lose_no_update(self, source):
        async def increment():
            while True:
                update = (await source.get("n")).changed["n"]
                try:
                    await source.publish({"n": update.value + 1}, expect={"n": update.snapshot_id})
                    return
                except ConflictError:
                    pass

        await source.publish({"n": 0})
        async with trio.open_nursery() as nursery:
            for _ in range(6):
                nursery.start_soon(increment)
        assert values(await source.get("n")) == {"n": 6}

    # Leases

    async def test_a_leases_keys_go_together_unless_written_again(self, source):
        async with await started(source.listen(prefixes=[""])) as listener:
            async with source.lease(60) as other:
                async with source.lease(60) as lease:
                    assert lease.ttl >= 60
                    assert lease.id != other.id
                    await source.publish({"a": 1, "b": 1, "kept": 1, "moved": 1}, lease=lease)
                    await source.publish({"kept": 2})
                    await source.publish({"moved": 2}, lease=other)
                    await source.get("moved")
                    await listener.receive()
                assert (await listener.receive()).removed == {"a", "b"}
            assert values(await source.get(prefixes=[""])) == {"kept": 2}

    async def test_a_lease_that_is_not_renewed_expires(self, source):
        async with await started(source.listen("a")) as listener:
            lease_id, _ = await backend_of(source).grant(1.0)
            await publish_under(source, lease_id, {"a": 1})
            while "a" not in (batch := await listener.receive()).removed:
                assert not batch.expired
            assert batch.expired == {"a"}
        with pytest.raises(LeaseLostError):
            await backend_of(source).renew(lease_id)

    async def test_keys_that_are_given_up_or_removed_have_not_expired(self, source):
        async with await started(source.listen("a", "b")) as listener:
            async with source.lease(60) as lease:
                await source.publish({"a": 1, "b": 1}, lease=lease)
                await listener.receive()
                await source.publish(remove=["a"])
                removal = await listener.receive()
            revocation = await listener.receive()
        assert (removal.removed, removal.expired) == ({"a"}, set())
        assert (revocation.removed, revocation.expired) == ({"b"}, set())

    async def test_a_lease_of_another_state_is_refused_and_left_alone(self, source):
        async with open_host() as other, other.lease(60) as lease:
            await other.publish({"a": 1}, lease=lease)
            with pytest.raises(LeaseLostError, match="belongs to another"):
                await source.publish({"a": 2}, lease=lease)
            assert not lease.lost
            await other.publish({"b": 1}, lease=lease)
            assert not (await source.get("a")).changed

    async def test_a_lost_lease_cancels_nothing_and_refuses_use(self, source):
        async with source.lease(3) as lease:
            await backend_of(source).revoke(lease.id)
            with pytest.raises(LeaseLostError, match=lease.id):
                await source.publish({"a": 1}, lease=lease)
            await lease.wait_lost()
            assert not (await source.get("a")).changed

    async def test_a_cancelled_holder_gives_its_keys_up(self, source):
        with trio.CancelScope() as scope:
            async with source.lease(600) as lease:
                await source.publish({"a": 1}, lease=lease)
                scope.cancel()
                await trio.sleep_forever()
        assert not (await source.get("a")).changed

    # Cancellation and closing

    async def test_a_cancelled_receive_loses_nothing(self, source):
        async with await started(source.listen("a")) as listener:
            await source.publish({"a": 1})
            await source.get("a")
            with trio.CancelScope() as scope:
                scope.cancel()
                await listener.receive()
            assert scope.cancelled_caught
            assert values(await listener.receive()) == {"a": 1}

    async def test_a_publish_cancelled_before_it_starts_applies_nothing(self, source):
        await source.publish({"warm": 1})
        with trio.CancelScope() as scope:
            scope.cancel()
            await source.publish({"a": 1})
        assert scope.cancelled_caught
        await source.publish({"warm": 2})
        assert not (await source.get("a")).changed

    async def test_every_call_is_a_checkpoint(self, source):
        await source.publish({"a": 1})
        async with source.listen("a") as listener:
            for call in (
                listener.receive,
                lambda: source.get("a"),
                lambda: source.publish({"a": 2}),
                source.publish,
                lambda: source.listen_for_change({"a": None}),
                listener.aclose,
            ):
                with trio.testing.assert_checkpoints():
                    await call()

    async def test_closing_a_listener_wakes_its_receiver_and_frees_it(self, source):
        async def receive():
            with pytest.raises(trio.ClosedResourceError):
                await listener.receive()

        listener = await started(source.listen("a"))
        assert source.statistics().listeners == 1
        async with trio.open_nursery() as nursery:
            nursery.start_soon(receive)
            await trio.testing.wait_all_tasks_blocked()
            await listener.aclose()
        assert source.statistics().listeners == 0
        for call in (listener.receive_nowait, listener.add, listener.discard):
            with pytest.raises(trio.ClosedResourceError):
                call()

    async def test_another_thread_is_told_of_from_thread(self, source):
        async with source.listen("a") as listener:
            receive = partial(trio.run, listener.receive)
            for call in (
                source.listen,
                listener.add,
                listener.receive_nowait,
                receive,
                listener.close,
            ):
                with pytest.raises(RuntimeError, match=r"trio\.from_thread"):
                    await trio.to_thread.run_sync(call)

    # Bad input

    @pytest.mark.parametrize(
        ("arguments", "error", "cause"),
        [
            ({"updates": {"ok": 1, "": 1}}, ValueError, "empty"),
            ({"updates": {"ok": 1, 7: 1}}, TypeError, "string, not int"),
            ({"updates": {"ok": 1, "\ud800": 1}}, ValueError, "surrogate"),
            ({"updates": [("ok", 1)]}, TypeError, "mapping"),
            ({"updates": {"ok": 1}, "remove": ["ok"]}, ValueError, "'ok' is both set and removed"),
            ({"updates": {"ok": 1}, "remove": "key"}, TypeError, r"use \['key'\]"),
            ({"updates": {"ok": 1}, "remove": None}, TypeError, "list of strings"),
            ({"updates": {"ok": 1}, "expect": {"ok": 3}}, TypeError, "snapshot id"),
            ({"updates": {"ok": 1}, "lease": "id"}, TypeError, r"source\.lease"),
        ],
    )
    async def test_a_bad_publish_names_its_cause_and_changes_nothing(
        self, source, arguments, error, cause
    ):
        with pytest.raises(error, match=cause):
            await source.publish(**arguments)
        assert not (await source.get(prefixes=[""])).changed

    async def test_bad_reads_name_their_cause_and_leave_nothing(self, source):
        with pytest.raises(TypeError, match=r"use \['routes/'\]"):
            source.listen(prefixes="routes/")
        with pytest.raises(TypeError, match="prefix must be a string"):
            source.listen(prefixes=[1])
        with pytest.raises(TypeError, match="not list"):
            source.listen(["a"])
        with pytest.raises(TypeError, match="since"):
            source.listen("a", since=3)
        with pytest.raises(ValueError, match="empty"):
            await source.get("")
        with pytest.raises(ValueError, match="name a key"):
            await source.listen_for_change({})
        for ttl in (0, -1, math.inf, math.nan, "3"):
            with pytest.raises((TypeError, ValueError), match="ttl"):
                source.lease(ttl)
        assert source.statistics().listeners == 0

    # What is built on listeners

    async def test_statistics_count_what_was_sent(self, source):
        async with await started(source.listen("a", "b")) as listener:
            before = source.statistics()
            await source.publish({"a": 1, "b": 1})
            await listener.receive()
            after = source.statistics()
        assert (after.keys, after.listeners) == (2, 1)
        assert after.batches_sent - before.batches_sent == 1
        assert after.updates_sent - before.updates_sent == 2

    async def test_values_views_and_callbacks_follow(self, source, nursery):
        await source.publish({"quota": Quota(1), "p/a": 1})
        send, calls = trio.open_memory_channel(10)
        await nursery.start(run_callbacks, source, {"p/a": send.send_nowait})
        async with (
            open_value(source, "quota", type=Quota) as quota,
            open_view(source, prefixes=["p/"]) as view,
        ):
            assert (quota.value, view.value, calls.receive_nowait()) == (Quota(1), {"p/a": 1}, 1)
            await source.publish({"quota": {"rps": 2}, "p/a": 2, "p/b": 2})
            await quota.wait_value(Quota(2))
            await view.wait_value({"p/a": 2, "p/b": 2})
            assert await calls.receive() == 2
        nursery.cancel_scope.cancel()


class JSONConformance(SourceConformance, HistoryConformance):
    """For every source but a bare host."""

    @pytest.mark.parametrize(
        "value", [math.nan, [{"x": math.inf}], b"bytes", {1, 2}, {1: 2}, object(), "\ud800"]
    )
    async def test_what_json_cannot_hold_is_refused_by_key(self, source, value):
        with pytest.raises((TypeError, ValueError), match="'bad'"):
            await source.publish({"ok": 1, "bad": value})
        assert not (await source.get("ok", "bad")).changed

    async def test_values_come_back_as_json(self, source):
        value = {"quota": Quota(1), "pair": (1, 2.5), "big": 2**70, "text": "a\n\u2028"}
        await source.publish({"a": value})
        expected = {"quota": {"rps": 1}, "pair": [1, 2.5], "big": 2**70, "text": "a\n\u2028"}
        assert values(await source.get("a")) == {"a": expected}


async def publish_under(source, lease_id, updates):
    """Publish under a lease that no one renews."""
    return await backend_of(source).publish(Publish(updates, [], lease_id, {}))
