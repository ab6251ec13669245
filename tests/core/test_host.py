import pickle
import sys

import pytest
import trio
import trio.testing

from tests.support.batches import apply, is_idle, values
from tests.support.memory import allocations, living_tasks
from trio_longpoll import (
    ConflictError,
    LeaseLostError,
    Source,
    SourceUnavailableError,
    open_host,
)


async def test_three_publishes_before_the_listener_runs_are_one_wake_up(host, nursery):
    batches = []

    async def listen():
        async for batch in host.listen("a", "b", "c"):
            batches.append(values(batch))

    nursery.start_soon(listen)
    await trio.testing.wait_all_tasks_blocked()
    for key in "abc":
        host.notify_changed({key: 1})
    await trio.testing.wait_all_tasks_blocked()
    assert batches == [{}, {"a": 1, "b": 1, "c": 1}]
    nursery.cancel_scope.cancel()


async def test_values_are_any_object_and_are_not_copied(host):
    value = object()
    host.notify_changed({"a": value})
    assert (await host.get("a")).changed["a"].value is value


async def test_polls_that_time_out_leave_nothing(host, autojump_clock):
    tasks = living_tasks()
    with allocations() as grown:
        for index in range(2500):
            with trio.move_on_after(1):
                await host.listen_for_change({f"key {index}": None})
        assert grown() < 50_000
    assert (host.statistics().listeners, living_tasks()) == (0, tasks)


@pytest.mark.parametrize("at_once", [50, 100_000])
async def test_churn_under_a_stalled_listener_gives_memory_back_and_loses_nothing(host, at_once):
    host.notify_changed({"p/gone": 1, "p/back": 1, "p/kept": 1, "exact": 1})
    stalled = host.listen("exact", prefixes=["p/"])
    state = apply({}, await stalled.receive())
    host.notify_changed(remove=["p/gone", "p/back", "exact"])
    with allocations() as grown:
        for start in range(0, 100_000, at_once):
            keys = [f"p/{index}" for index in range(start, start + at_once)]
            host.notify_changed(dict.fromkeys(keys))
            host.notify_changed(remove=keys)
        del keys
        assert grown() < 600_000
    host.notify_changed({"p/back": 2})
    batch = await stalled.receive()
    assert apply(state, batch) == {"p/kept": 1, "p/back": 2}
    assert not batch.reset


async def test_a_stalled_listener_does_not_grow_with_publishes(host):
    stalled = host.listen("a", prefixes=["p/"])
    await stalled.receive()
    with allocations() as grown:
        for count in range(20_000):
            host.notify_changed({"a": count, "p/a": count})
        assert grown() < 20_000
    assert values(await stalled.receive()) == {"a": 19_999, "p/a": 19_999}


async def test_a_cursor_older_than_the_kept_removals_gives_a_reset(host):
    cursor = host.notify_changed({"p/gone": 1, "p/kept": 1, "a": 1})
    host.notify_changed(dict.fromkeys(map(str, range(3000))), remove=["p/gone"])
    host.notify_changed(remove=map(str, range(3000)))
    batch = await host.listen(prefixes=["p/"], since=cursor).receive()
    assert batch.reset
    assert apply({"p/gone": 1, "p/kept": 1}, batch) == {"p/kept": 1}
    assert not (await host.listen("a", since=cursor).receive()).reset
    assert (await host.listen("p/gone", since=cursor).receive()).removed == {"p/gone"}


def count_steps(work):
    """The lines of Python that some work runs: a cost that no clock or load can sway."""
    steps = 0

    def trace(frame, event, argument):
        nonlocal steps
        steps += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return steps


async def steps_of_a_round_trip(size):
    async with open_host() as host:
        cursor = host.notify_changed({f"{group}/{n}": 0 for group in "akpz" for n in range(size)})
        listener = host.listen(*(f"k/{n}" for n in range(size)), prefixes=["p/"])
        for n in range(size):
            host.listen(f"z/{n}", prefixes=[f"other/{n:06}"])
        listener.receive_nowait()

        def work():
            host.notify_changed({"k/0": 1, "p/0": 1, "p/new": 1, "few/x": 1}, remove=["p/1"])
            assert len(listener.receive_nowait().changed) == 3
            listener.add("a/0", prefixes=["few/"])
            assert len(listener.receive_nowait().changed) == 2
            listener.discard("a/0", prefixes=["few/"])
            with host.listen(prefixes=["p/"], since=cursor) as resumed:
                assert len(resumed.receive_nowait().changed) == 2

        return count_steps(work)


async def test_cost_does_not_grow_with_other_keys_or_listeners():
    assert await steps_of_a_round_trip(3000) <= 1.1 * await steps_of_a_round_trip(10)


async def test_many_keys_to_many_listeners_cost_their_sum_not_their_product(host):
    listeners = [host.listen(prefixes=["p/"]) for _ in range(300)]

    def deliver(count):
        host.notify_changed({f"p/{index}": 0 for index in range(count)})
        for listener in listeners:
            assert len(listener.receive_nowait().changed) >= count

    deliver(300)
    assert count_steps(lambda: deliver(300)) < 2 * count_steps(lambda: deliver(1))


async def test_adding_what_is_watched_keeps_its_pending_removal(host):
    host.notify_changed({"a": 1})
    listener = host.listen("a")
    await listener.receive()
    host.notify_changed(remove=["a"])
    listener.add("a")
    assert (await listener.receive()).removed == {"a"}


async def test_two_receivers_of_one_listener_get_each_batch_once(host):
    listener = host.listen("a")
    await listener.receive()
    seen = []

    async def receive():
        seen.append(values(await listener.receive())["a"])

    async with trio.open_nursery() as nursery:
        nursery.start_soon(receive)
        nursery.start_soon(receive)
        for count in (1, 2):
            await trio.testing.wait_all_tasks_blocked()
            host.notify_changed({"a": count})
    assert seen == [1, 2]
    assert is_idle(listener)


async def test_a_listener_closed_after_its_bell_rang_raises(host):
    listener = host.listen("a")
    await listener.receive()

    async def receive():
        with pytest.raises(trio.ClosedResourceError):
            await listener.receive()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(receive)
        await trio.testing.wait_all_tasks_blocked()
        host.notify_changed({"a": 1})
        listener.close()


async def test_a_lease_renews_itself(autojump_clock, host):
    async with host.lease(3) as lease:
        await host.publish({"a": 1}, lease=lease)
        await trio.sleep(100)
        assert not lease.lost
        assert (host.statistics().keys, host.statistics().leases) == (1, 1)
    assert lease.lost
    assert (host.statistics().keys, host.statistics().leases) == (0, 0)
    with pytest.raises(LeaseLostError):
        await host.publish({"a": 1}, lease=lease)


async def test_ended_leases_leave_nothing(host, monkeypatch):
    # Else trio keeps up to a thousand spent deadlines, which is more than this test allows.
    monkeypatch.setattr("trio._core._run.DEADLINE_HEAP_MIN_PRUNE_THRESHOLD", 10)
    with allocations() as grown:
        for _ in range(2000):
            async with host.lease(1000) as lease:
                await host.publish({"a": 1}, lease=lease)
        assert grown() < 200_000


async def test_closing_the_host_ends_its_listeners_and_leases(nursery):
    async def hold(host, task_status):
        async with host.lease(10) as lease:
            task_status.started(lease)
            await trio.sleep_forever()

    async with open_host() as host:
        listener = host.listen("a")
        lease = await nursery.start(hold, host)
    assert lease.lost
    for call in (host.listen, host.notify_changed, listener.receive_nowait):
        with pytest.raises(trio.ClosedResourceError, match="host is closed"):
            call()
    for call in (host.get, host.publish, listener.receive, host.lease(1).__aenter__):
        with pytest.raises(trio.ClosedResourceError, match="host is closed"):
            await call()
    nursery.cancel_scope.cancel()


async def test_notify_changed_from_a_thread_is_refused(host):
    with pytest.raises(RuntimeError, match=r"trio\.from_thread"):
        await trio.to_thread.run_sync(host.notify_changed, {"a": 1})
    assert host.statistics().keys == 0


def test_source_is_sealed():
    with pytest.raises(TypeError, match="sealed"):
        type("Mine", (Source,), {"__module__": __name__})


def test_errors_survive_pickling():
    conflict = pickle.loads(pickle.dumps(ConflictError("abcdefg")))
    assert conflict.keys == set("abcdefg")
    assert "and 2 more" in str(conflict)
    assert pickle.loads(pickle.dumps(SourceUnavailableError("x", True))).maybe_applied


@pytest.mark.parametrize("removed_first", [True, False])
@pytest.mark.parametrize(("old", "new"), [("a/", "a/1"), ("a/1", "a/"), ("a/", ""), ("", "a/")])
async def test_a_key_handed_from_one_name_to_another_keeps_its_removal(
    host, old, new, removed_first
):
    def call(method, name):
        return method(name) if name == "a/1" else method(prefixes=[name])

    host.notify_changed({"a/1": 1})
    listener = call(host.listen, old)
    await listener.receive()
    call(listener.add, new)
    if removed_first:
        host.notify_changed(remove=["a/1"])
    call(listener.discard, old)
    host.notify_changed(remove=["a/1"])
    assert listener.receive_nowait().removed == {"a/1"}


@pytest.mark.parametrize(("keys", "prefixes"), [(["p/a"], []), ([], ["p/"])])
async def test_a_resumed_listener_hears_no_removal_of_a_key_that_never_was(host, keys, prefixes):
    with host.listen("p/a", prefixes=["p/"], since=host.notify_changed({"b": 1})) as listener:
        listener.discard(*keys, prefixes=prefixes)
        assert not (await listener.receive()).removed
