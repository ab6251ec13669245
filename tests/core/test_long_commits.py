"""Commits of many keys, which are applied in slices and must still be atomic."""

import random
import sys
from functools import partial

import pytest
import trio
import trio.testing

from tests.support.batches import apply, is_idle, values
from trio_longpoll import Batch, ConflictError, Update, open_host
from trio_longpoll._core.listening.mirror import mirror
from trio_longpoll._core.listening.topics import Name
from trio_longpoll._core.publish import Publish
from trio_longpoll._core.source import backend_of
from trio_longpoll._core.state import changes, sorted_keys
from trio_longpoll._core.tasks import slices


def many(value, count=20 * slices.SLICE):
    return {f"big/{index}": value for index in range(count)}


async def half_done(host, nursery, work):
    """Start a long commit, and return once some of its keys have been written."""
    hub = backend_of(host).hub
    tick = hub.changes.tick
    nursery.start_soon(work)
    while hub.changes.tick < tick + 2:
        await trio.lowlevel.checkpoint()
    assert hub.committing is not None


class LongestStep(trio.abc.Instrument):
    """Counts the lines of Python that run between two checkpoints, which no load can sway."""

    def __init__(self):
        self.lines = self.longest = self.total = 0

    def trace(self, frame, event, argument):
        self.lines += 1
        return self.trace

    def after_task_step(self, task):
        self.longest = max(self.longest, self.lines)
        self.total += self.lines
        self.lines = 0

    async def measure(self, work):
        before = sys.gettrace()
        trio.lowlevel.add_instrument(self)
        sys.settrace(self.trace)
        try:
            await work()
            await trio.lowlevel.checkpoint()
        finally:
            sys.settrace(before)
            trio.lowlevel.remove_instrument(self)
        return self.longest / self.total


def whole_state(updates, snapshot_id):
    changed = {key: Update(value, snapshot_id) for key, value in updates.items()}
    return Batch(changed, frozenset(), snapshot_id, True, ("",))


async def test_no_step_of_long_work_is_a_tenth_of_it(host, monkeypatch):
    monkeypatch.setattr(slices, "SLICE", 64)
    backend = backend_of(host)
    host.listen(prefixes=["big/"]).receive_nowait()
    lease_id, _ = await backend.grant(1000)
    for work in [
        partial(backend.publish, Publish(many(1, 3000), [], lease_id, {})),
        partial(backend.revoke, lease_id),
        partial(mirror, backend.hub, whole_state(many(1, 3000), "other-1")),
        partial(mirror, backend.hub, whole_state(many(1, 1500), "another-1")),
    ]:
        assert await LongestStep().measure(work) < 0.1


@pytest.fixture
def subscribe_in_slices(host, monkeypatch):
    """Subscribes as a server does for a caller that names many keys."""
    monkeypatch.setattr(slices, "SLICE", 64)

    def subscribe(cursors):
        subscription = backend_of(host).subscribe({}, lambda _: None, remote=True)
        for part in slices.slices_of(cursors.items()):
            subscription.add({Name(key, False): cursor for key, cursor in part}, holds_keys=True)
        return subscription

    return subscribe


async def test_the_cursors_of_many_keys_are_compared_as_they_are_added(host, subscribe_in_slices):
    cursors = {key: host.notify_changed({key: 1}) for key in many(1, 3000)}
    host.notify_changed({"big/2000": 2}, remove=["big/2001"])

    async def catch_up():
        subscription = subscribe_in_slices(cursors)
        await trio.lowlevel.checkpoint()
        step.longest = 0
        batch = subscription.take()
        assert (values(batch), batch.removed) == ({"big/2000": 2}, {"big/2001"})

    step = LongestStep()
    assert await step.measure(catch_up) < 0.05


async def test_keys_that_change_after_their_cursors_were_compared_are_in_the_first_batch(
    host, subscribe_in_slices
):
    cursor = host.notify_changed(many(1, 300))
    subscription = subscribe_in_slices(many(cursor, 300) | {"new": None, "absent": None})
    host.notify_changed({"big/200": 2, "new": 3}, remove=["big/201"])
    batch = subscription.take()
    assert (values(batch), batch.removed) == ({"big/200": 2, "new": 3}, {"big/201"})


async def test_history_that_is_lost_after_cursors_were_compared_gives_a_reset(
    host, subscribe_in_slices
):
    cursor = host.notify_changed(many(1, 300))
    # The first slice is not compared early, so it has no cursors that would show the loss.
    subscription = subscribe_in_slices(many(cursor, 300) | many(None, 64))
    await mirror(backend_of(host).hub, whole_state(many(1, 300), "other-1"))
    batch = subscription.take()
    assert batch.reset and {update.snapshot_id for update in batch.changed.values()} == {"other-1"}
    assert len(batch.changed) == 300


async def test_those_who_watch_other_keys_are_served_meanwhile(host, nursery):
    other, inside = host.listen("a", prefixes=["p/"]), host.listen("a", "big/0")
    other.receive_nowait(), inside.receive_nowait()
    await half_done(host, nursery, partial(host.publish, many(1)))
    await host.publish({"a": 2})
    assert values(other.receive_nowait()) == {"a": 2}
    assert is_idle(inside)
    assert values(await inside.receive()) == {"a": 2, "big/0": 1}


async def test_a_read_meanwhile_sees_all_of_it(host, nursery):
    await half_done(host, nursery, partial(host.publish, many(1)))
    assert values(await host.get(prefixes=["big/1"])).items() <= many(1).items()
    assert host.statistics().keys == len(many(1))


async def test_a_subscription_that_it_has_not_reached_yet_has_no_cursor(host, nursery):
    last = Name(max(many(1), key=lambda key: int(key[4:])), False)
    subscription = backend_of(host).subscribe({last: None}, lambda _: None)
    subscription.take()
    await half_done(host, nursery, partial(host.publish, many(1)))
    assert subscription.cursor() is None


async def test_a_held_listener_can_be_closed(host, nursery):
    await half_done(host, nursery, partial(host.publish, many(1)))
    calls = []
    subscription = backend_of(host).subscribe({Name("big/", True): None}, calls.append)
    assert (subscription.take(), subscription.is_due) == (None, False)
    subscription.close()
    assert len(calls) == 2
    with pytest.raises(trio.ClosedResourceError):
        subscription.take()


@pytest.mark.parametrize("waits", [True, False])
async def test_a_later_write_of_one_of_its_keys_wins(host, nursery, waits):
    *_, last = many(1)
    await half_done(host, nursery, partial(host.publish, many(1)))
    if waits:
        with pytest.raises(ConflictError):
            await host.publish({last: 0}, expect={last: None})
        await host.publish({last: 2})
    else:
        host.notify_changed({last: 2})
    await trio.testing.wait_all_tasks_blocked()
    assert values(await host.get(last)) == {last: 2}


async def test_a_lease_that_ends_meanwhile_takes_all_of_its_keys(host, nursery, mock_clock):
    async def slow_down():
        while backend_of(host).hub.committing is not None:
            mock_clock.jump(1)
            await trio.lowlevel.checkpoint()

    async with host.lease(1000) as lease:
        await half_done(host, nursery, partial(host.publish, many(1), lease=lease))
        nursery.start_soon(slow_down)
    assert host.statistics().keys == 0


async def test_once_begun_it_cannot_be_cancelled(host):
    async with trio.open_nursery() as nursery:
        await half_done(host, nursery, partial(host.publish, many(1)))
        nursery.cancel_scope.cancel()
    assert host.statistics().keys == len(many(1))


@pytest.mark.parametrize("seed", range(40))
async def test_every_batch_brings_a_state_that_there_was(seed, monkeypatch):
    """Writers and readers of every kind race, with slices of two keys and runs of four."""
    monkeypatch.setattr(slices, "SLICE", 2)
    monkeypatch.setattr(sorted_keys, "RUN_LENGTH", 2)
    monkeypatch.setattr(changes, "KEPT_REMOVALS", seed % 3)
    rng = random.Random(seed)
    keys = [f"{group}/{index}" for group in "abc" for index in range(8)]
    writes, seen, kept = {}, [], []

    async def write(host):
        for _ in range(25):
            group = rng.choice(["", "a", "b", "c"])
            candidates = [key for key in keys if key.startswith(group)]
            first, *rest = rng.sample(candidates, rng.choice([1, 2, 8]))
            cut = rng.randrange(len(rest) + 1)
            updates, remove = dict.fromkeys([first, *rest[:cut]], rng.random()), rest[cut:]
            if rng.random() < 0.2:
                snapshot_id = host.notify_changed(updates, remove=remove)
            else:
                snapshot_id = await host.publish(updates, remove=remove)
            writes[int(snapshot_id.partition("-")[2])] = updates, remove

    async def read(host):
        while True:
            names = (*rng.sample(keys, rng.randrange(3)), *rng.sample(["a/", "b/", ""], seed % 3))
            cursors = {Name(name, name not in keys): None for name in names or ["c/"]}
            state = {}
            for _ in range(3):  # Each time it resumes from where it was.
                with backend_of(host).listen(
                    cursors.items(), remote=rng.random() < 0.5
                ) as listener:
                    for _ in range(rng.randrange(1, 4)):
                        kept.append(batch := await listener.receive())
                        assert len(set(batch.changed)) == len(batch.changed)
                        seen.append((cursors, batch.snapshot_id, dict(apply(state, batch))))
                        for _ in range(rng.choice([0, 0, 20])):
                            await trio.lowlevel.checkpoint()
                cursors = dict.fromkeys(cursors, batch.snapshot_id)

    async with open_host() as host, trio.open_nursery() as readers:
        for _ in range(5):
            readers.start_soon(read, host)
        async with trio.open_nursery() as writers:
            for _ in range(3):
                writers.start_soon(write, host)
        readers.cancel_scope.cancel()

    states = [{}]
    for _, (updates, remove) in sorted(writes.items()):
        states.append({k: v for k, v in (states[-1] | updates).items() if k not in remove})
    assert len(states) == 76
    assert len(seen) > 15
    for names, snapshot_id, state in seen:
        whole = states[int(snapshot_id.partition("-")[2])]
        watched = tuple(name.text for name in names)
        assert state == {key: value for key, value in whole.items() if key.startswith(watched)}


async def test_a_short_publish_never_drops_a_long_history_at_once(host):
    host.notify_changed(many(1, 15_000))
    history = backend_of(host).hub.changes
    host.notify_changed(remove=many(1, 10_000))
    assert history.count_removals() == 10_000
    host.notify_changed(remove=["big/10000"])
    assert 8000 < history.count_removals() < 10_000


@pytest.mark.parametrize("later", [0, 3])
async def test_a_cursor_from_before_a_first_load_gets_its_keys(host, later):
    before = (await host.get()).snapshot_id
    loaded = await host.publish(many(1, 2000))
    host.notify_changed(many(2, later))
    for cursor, count in [(before, 2000), (loaded, later)]:
        batch = await host.listen(prefixes=[""], since=cursor).receive()
        assert (batch.reset, len(batch.changed)) == (False, count)


async def test_a_listener_of_many_keys_opens_and_closes_in_short_steps(host):
    async def listen():
        with host.listen(*state) as listener:
            assert (await listener.receive()).changed.keys() == state.keys()
        await trio.testing.wait_all_tasks_blocked()

    await host.publish(state := many(1))
    assert await LongestStep().measure(listen) < 0.1
    assert not list(backend_of(host).hub.topics)


async def test_a_listener_of_many_keys_misses_nothing_while_it_opens(host, nursery):
    async def change():
        for key in list(state)[:: slices.SLICE // 2]:
            if not listening.is_set():
                state[key] = 2
                host.notify_changed({key: 2})
            await trio.lowlevel.checkpoint()

    await host.publish(state := many(1))
    listening = trio.Event()
    with host.listen(*state) as listener:
        nursery.start_soon(change)
        batch = await listener.receive()
        listening.set()
    assert values(batch) == state and 2 in state.values()


async def test_a_listener_of_many_keys_can_be_used_without_waiting(host):
    await host.publish(state := many(1, 3 * slices.SLICE))
    with host.listen(*state) as listener:
        listener.discard(last := state.popitem()[0])
        assert values(listener.receive_nowait()) == state
    host.notify_changed({last: 2, "big/0": 2})
    with pytest.raises(trio.ClosedResourceError):
        listener.receive_nowait()
