"""The host against a plain dict with a history."""

from functools import partial
from unittest import mock

import pytest
import trio
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.batches import apply
from trio_longpoll import ConflictError, Update, open_host
from trio_longpoll._core.publish import Publish
from trio_longpoll._core.source import backend_of
from trio_longpoll._core.state import changes

KEYS = ["a", "ab", "abc", "abd", "b", "ba", "bb", "c"]
keys = st.sampled_from(KEYS)
key_sets = st.sets(keys, max_size=3).map(sorted)
prefix_sets = st.sets(st.sampled_from(["", "a", "ab", "b", "x"]), max_size=2).map(sorted)
indexes = st.integers(0, 100)


class Watcher:
    """A listener, and what a program that applies its batches would hold."""

    def __init__(self, listener, keys, prefixes):
        self.listener = listener
        self.keys = set(keys)
        self.prefixes = set(prefixes)
        self.state = {}
        #: Keys that it may be sent: all others would be news of nothing.
        self.due = {key for key in KEYS if self.watches(key)}
        self.cursor = None
        self.first = True

    def watches(self, key):
        return key in self.keys or key.startswith(tuple(self.prefixes))


class HostMachine(RuleBasedStateMachine):
    """Hypothesis runs on a worker thread, and each step crosses to the trio thread."""

    def __init__(self, open_one):
        super().__init__()
        self.host, self.close = trio.from_thread.run(open_one)
        self.state = {}
        self.count = 0
        self.watchers = []
        self.leases = {}
        self.snapshot_id = self.on_trio(self.host.notify_changed, {})
        self.ids = {self.snapshot_id}

    def teardown(self):
        self.on_trio(self.close)

    def on_trio(self, call, *arguments, **options):
        return trio.from_thread.run_sync(lambda: call(*arguments, **options))

    def pick(self, index):
        return self.watchers[index % len(self.watchers)]

    def changed(self, snapshot_id, updates, removed):
        removed = [key for key in removed if key in self.state]
        if updates or removed:
            assert snapshot_id not in self.ids
            self.ids.add(snapshot_id)
            self.snapshot_id = snapshot_id
        assert snapshot_id == self.snapshot_id
        self.state.update({key: Update(value, snapshot_id) for key, value in updates.items()})
        for key in removed:
            del self.state[key]
        for owned in self.leases.values():
            owned -= {*updates, *removed}
        for watcher in self.watchers:
            watcher.due.update(filter(watcher.watches, [*updates, *removed]))

    @rule(sets=key_sets, removes=key_sets)
    def notify(self, sets, removes):
        self.count += 1
        updates = dict.fromkeys(sets, self.count)
        removes = [key for key in removes if key not in sets]
        snapshot_id = self.on_trio(self.host.notify_changed, updates, remove=removes)
        self.changed(snapshot_id, updates, removes)

    @rule()
    def remove_everything(self):
        self.notify([], KEYS)

    @rule(key=keys, right=st.booleans())
    def publish_if(self, key, right):
        held = self.state[key].snapshot_id if key in self.state else None
        expected = held if right else (None if held else self.snapshot_id)
        self.count += 1
        updates = {key: self.count}

        def publish():
            return trio.from_thread.run(partial(self.host.publish, updates, expect={key: expected}))

        if right:
            self.changed(publish(), updates, [])
        else:
            with pytest.raises(ConflictError):
                publish()

    @rule(sets=key_sets)
    def publish_under_a_new_lease(self, sets):
        lease_id, _ = trio.from_thread.run(backend_of(self.host).grant, 1e6)
        self.count += 1
        updates = dict.fromkeys(sets, self.count)
        publish = Publish(updates, [], lease_id, {})
        self.changed(trio.from_thread.run(backend_of(self.host).publish, publish), updates, [])
        self.leases[lease_id] = set(sets)

    @precondition(lambda self: self.leases)
    @rule()
    def end_the_oldest_lease(self):
        lease_id = next(iter(self.leases))
        trio.from_thread.run(backend_of(self.host).revoke, lease_id)
        self.changed(self.on_trio(self.host.notify_changed, {}), {}, self.leases.pop(lease_id))

    @precondition(lambda self: len(self.watchers) < 4)
    @rule(keys=key_sets, prefixes=prefix_sets)
    def listen(self, keys, prefixes):
        listener = self.on_trio(self.host.listen, *keys, prefixes=prefixes)
        self.watchers.append(Watcher(listener, keys, prefixes))

    @precondition(lambda self: self.watchers)
    @rule(index=indexes, keys=key_sets, prefixes=prefix_sets)
    def add(self, index, keys, prefixes):
        watcher = self.pick(index)
        self.on_trio(watcher.listener.add, *keys, prefixes=prefixes)
        watcher.keys.update(keys)
        watcher.prefixes.update(prefixes)
        watcher.due.update(filter(Watcher(None, keys, prefixes).watches, KEYS))
        watcher.cursor = None

    @precondition(lambda self: self.watchers)
    @rule(index=indexes, keys=key_sets, prefixes=prefix_sets)
    def discard(self, index, keys, prefixes):
        watcher = self.pick(index)
        self.on_trio(watcher.listener.discard, *keys, prefixes=prefixes)
        watcher.keys.difference_update(keys)
        watcher.prefixes.difference_update(prefixes)
        watcher.due = set(filter(watcher.watches, watcher.due))
        watcher.state = {key: value for key, value in watcher.state.items() if watcher.watches(key)}

    @precondition(lambda self: self.watchers)
    @rule(index=indexes)
    def resume(self, index):
        watcher = self.pick(index)
        if watcher.cursor is not None:
            self.on_trio(watcher.listener.close)
            watcher.listener = self.on_trio(
                self.host.listen, *watcher.keys, prefixes=watcher.prefixes, since=watcher.cursor
            )
            watcher.first = True

    @precondition(lambda self: self.watchers)
    @rule(index=indexes)
    def receive(self, index):
        watcher = self.pick(index)
        watched = {key: update for key, update in self.state.items() if watcher.watches(key)}
        try:
            batch = self.on_trio(watcher.listener.receive_nowait)
        except trio.WouldBlock:
            assert not watcher.first
        else:
            assert batch.snapshot_id == self.snapshot_id
            assert batch.changed.items() <= watched.items()
            assert batch.removed.isdisjoint(self.state)
            assert batch.changed or batch.removed or watcher.first
            if batch.reset:
                assert watcher.first
            else:
                assert {*batch.changed, *batch.removed} <= watcher.due
            apply(watcher.state, batch)
            watcher.cursor = batch.snapshot_id
        assert watcher.state == {key: update.value for key, update in watched.items()}
        watcher.due.clear()
        watcher.first = False

    @invariant()
    def counts_agree(self):
        statistics = self.host.statistics()
        assert (statistics.keys, statistics.listeners, statistics.leases) == (
            len(self.state),
            len(self.watchers),
            len(self.leases),
        )


async def test_the_host_agrees_with_a_dict_and_its_history(nursery):
    async def run_host(task_status):
        with trio.CancelScope() as scope:
            async with open_host() as host:
                task_status.started((host, scope.cancel))
                await trio.sleep_forever()

    async def open_one():
        return await nursery.start(run_host)

    # With one removal kept, eight keys are enough to run history out again and again.
    with mock.patch.object(changes, "KEPT_REMOVALS", 1):
        await trio.to_thread.run_sync(run_state_machine_as_test, lambda: HostMachine(open_one))
