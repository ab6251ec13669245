"""The hub joins one change set to its subscriptions. Every source has one.

A publish of a few keys is applied in one step. One of many keys would hold up every other task, so
it is a *long commit*, applied in slices. It stays atomic because no one sees it half done: a
subscription that overlaps it is *held*, and takes no batch until it has ended. A writer that
overlaps it waits too. Everyone else goes on as if it had already ended, which is safe because it
has its snapshot id from the start and can no longer fail.
"""

import copy
from collections.abc import Collection, Container, Hashable, Iterable, Mapping, Set
from itertools import islice
from types import MappingProxyType
from weakref import WeakValueDictionary

import trio

from ..state.batch import NO_KEYS, Batch, Update
from ..state.changes import ChangeSet
from ..tasks.guard import Guard
from ..tasks.slices import SLICE, Steps, is_long, run_at_once, slices_of, take_turn
from .footprint import Footprint
from .freshness import Freshness
from .last_good import LastGood
from .topics import DueBatches, Mark, Name, Subscriber, Topic, Topics


class Demand:
    """How a hub tells its feed what subscribers need. A source that holds every key needs none."""

    #: Whether the feed brings only what is watched, and so must hear of each name without delay.
    is_selective = False

    def want(self, name: Name) -> None:
        """A name has got its first subscriber."""

    def release(self, name: Name) -> None:
        """A name has lost its last subscriber."""

    def read_barrier(self, names: Collection[Name], *, refresh: bool) -> int:
        """A subscriber is about to watch these names; return what to pass to ``is_ready``.

        The number stands for what the feed must bring before the subscriber may read, such as the
        source's own last write. ``refresh`` says that the hub may be behind, so the feed must ask.
        """
        return 0

    def is_ready(self, names: Collection[Name], read_barrier: int) -> bool:
        """Whether the hub has these names now. After a no, call ``Hub.wake_waiting`` in time."""
        return True


class Hub:
    """Records each publish in the change set, and wakes the subscriptions that watch its keys."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.now = trio.lowlevel.current_clock().current_time
        self.changes = ChangeSet()
        self.due_batches = DueBatches(self.changes)
        #: The batches made from cursors. They are held weakly, since one can be the whole state.
        self.catch_up_batches: WeakValueDictionary[Hashable, Batch] = WeakValueDictionary()
        self.demand = Demand()
        self.freshness = Freshness(self.now)
        #: Set by a client's cache, which alone can keep these past the end of the program.
        self.last_good: LastGood | None = None
        self.topics = Topics()
        self.subscriptions: dict[Subscriber, None] = {}
        #: Subscriptions that are due something which the change set cannot give yet.
        self.waiting: dict[Subscriber, None] = {}
        #: The keys of the long commit that is in progress, if one is.
        self.committing: Footprint | None = None
        #: Subscriptions that wait for the end of the long commit.
        self.held: dict[Subscriber, None] = {}
        self._rest_of_commit: Steps[None] | None = None
        self._commit_ended = trio.Event()
        #: Set once the feed has failed for good; subscriptions raise it.
        self.failure: Exception | None = None
        self.failure_raised = False
        self.failed = trio.Event()
        #: For the source's background work, while it is open.
        self.nursery: trio.Nursery | None = None

        self.publishes = 0
        self.batches_sent = 0
        self.updates_sent = 0
        self.delivery_seconds = 0.0
        self.reconnects = 0
        self.resyncs = 0
        self.bad_values = 0

    # Changes

    def apply(
        self,
        changed: Mapping[str, Update],
        removed: Collection[str],
        expired: Container[str] = NO_KEYS,
    ) -> None:
        """Record one publish at the change set's position, and wake those who watch it.

        The caller must not change ``changed`` afterwards.
        """
        changes = self.changes
        self.publishes += 1
        touched: dict[Topic, int] = {}
        if changed:
            changes.record(changed)
            self.topics.note_changes(changed, changes.tick, touched)
        if removed:
            changes.record_removals(removed, changes.snapshot_id, expired)
            self.topics.note_changes(removed, changes.tick, touched)
        if not touched:
            self.due_batches.clear()
        elif len(changed) == 1 and not removed:
            # Most publishes set one key. Whoever was up to date is then due just this publish.
            batch = Batch(MappingProxyType(changed), NO_KEYS, changes.snapshot_id)
            self._mark(touched.items(), batch)
        else:
            self._mark(touched.items())
        if self.waiting:
            self.wake_waiting()
        if removed and self.committing is None and (surplus := changes.surplus_removals()):
            # Drop removals faster than they come, but not all at once, which could take long.
            run_at_once(self.drop_removals(min(surplus, SLICE + 3 * len(removed))))

    async def apply_sliced(
        self,
        changed: Mapping[str, Update],
        removed: Collection[str],
        expired: Container[str] = NO_KEYS,
    ) -> None:
        """Like ``apply``, but as a long commit if there are many keys."""
        if is_long(len(changed) + len(removed)):
            footprint = Footprint(changed, removed if isinstance(removed, Set) else set(removed))
            steps = self.apply_steps(self.changes.snapshot_id, changed.items(), removed, expired)
            await self.commit(footprint, steps)
        else:
            self.apply(changed, removed, expired)

    def apply_steps(
        self,
        snapshot_id: str,
        changed: Iterable[tuple[str, Update]],
        removed: Iterable[str],
        expired: Container[str] = NO_KEYS,
    ) -> Steps[None]:
        """The work of ``apply`` in slices, to be run by ``commit``."""
        changes = self.changes
        self.publishes += 1
        touched: dict[Topic, int] = {}
        topics = self.topics.already_synced()

        def note(keys: Iterable[str]) -> None:
            # No subscriber of a touched topic can take a batch before the commit ends, so a mark
            # from an earlier slice still stands. Mark only the topics that this slice adds.
            marked = len(touched)
            topics.note_changes(keys, changes.tick, touched)
            self._mark(islice(reversed(touched.items()), len(touched) - marked))

        for updates in changes.record_sliced(changed):
            note(updates)
            yield
        for keys in slices_of(removed):
            changes.record_removals(keys, snapshot_id, expired)
            note(keys)
            yield
        yield from self.drop_removals(changes.surplus_removals())

    def drop_removals(self, count: int) -> Steps[None]:
        """Drop the oldest removals from the history."""
        for part in slices_of(range(count)):
            self.topics.note_dropped(self.changes.drop_removals(len(part)))
            yield
        self.changes.shrink()

    def forget(self, keys: Collection[str]) -> None:
        """Drop keys that the feed no longer keeps up to date."""
        self.changes.forget(keys)
        self.changes.shrink()
        self.topics.forget(keys)

    def moved(self) -> None:
        """The change set has a new snapshot id, or has lost keys, without a publish.

        No one is marked, but cached batches are outdated, and those who wait may now be served.
        """
        self.due_batches.clear()
        self.wake_waiting()

    def wake_waiting(self) -> None:
        waiting, self.waiting = self.waiting, {}
        for subscriber in waiting:
            subscriber.wake()

    def _mark(self, touched: Iterable[tuple[Topic, int]], batch: Batch | None = None) -> None:
        """Mark topics, each at its tick. ``batch`` is what each new mark is due, if known."""
        self.due_batches.clear()
        now = self.now()
        for topic, tick in touched:
            mark = Mark(topic, tick)
            if batch is not None:
                self.due_batches[mark] = batch
            for subscriber in topic.subscribers:
                subscriber.add_mark(mark, now)

    # Long commits

    @trio.lowlevel.enable_ki_protection
    async def commit(self, footprint: Footprint, steps: Steps[None]) -> None:
        """Run a long commit. It cannot be cancelled, and no checkpoint follows its last step."""
        self.finish_commit()
        self.committing = footprint
        self._commit_ended = trio.Event()
        rest = self._rest_of_commit = self._commit_steps(footprint, steps)
        try:
            with trio.CancelScope(shield=True):
                for _ in rest:
                    await take_turn()
        finally:
            run_at_once(rest)  # A shield does not stop Ctrl-C, and the commit must still end.

    async def settled(self) -> None:
        """Wait until no long commit is in progress. If none is, this is no checkpoint."""
        while self.committing is not None:
            await self._commit_ended.wait()

    def finish_commit(self) -> None:
        """Do the rest of any long commit now, for a caller that cannot wait."""
        if self._rest_of_commit is not None:
            run_at_once(self._rest_of_commit)

    def _commit_steps(self, footprint: Footprint, steps: Steps[None]) -> Steps[None]:
        try:
            self.due_batches.clear()
            yield from footprint.index()
            self._resume_held()
            yield from steps
        finally:
            self.committing = self._rest_of_commit = None
            self._commit_ended.set()
            self._resume_held()
            self.moved()

    def _resume_held(self) -> None:
        held, self.held = self.held, {}
        for subscriber in held:
            subscriber.resume()

    # Subscriptions

    def watch(self, subscriber: Subscriber, name: Name) -> Topic:
        topic = self.topics.get(name)
        if topic is None:
            topic = Topic(name)
            self.topics.add(name, topic)
            self.demand.want(name)
        topic.subscribers[subscriber] = None
        return topic

    def unwatch(self, subscriber: Subscriber, topic: Topic) -> None:
        del topic.subscribers[subscriber]
        if not topic.subscribers:
            self.topics.remove(topic.name)
            self.demand.release(topic.name)

    def fail(self, error: Exception) -> None:
        """End every subscription, present and future, with an error."""
        self.failure = error
        self.failed.set()
        for subscriber in list(self.subscriptions):
            subscriber.close(error)

    def check(self) -> None:
        """Raise unless the source is open, on its own thread, and its feed has not failed."""
        self.guard.check()
        if self.failure is not None:
            raise self.raising(self.failure)

    def raising(self, error: Exception) -> Exception:
        """Copy an error for one caller to raise, since tasks must not share a traceback.

        If it is the feed's failure, note that someone has been told. A failure of which no one
        has been told is raised when the source's block ends.
        """
        self.failure_raised |= error is self.failure
        return copy.copy(error)

    def close(self) -> None:
        self.guard.closed, self.nursery = True, None
        for subscriber in list(self.subscriptions):
            subscriber.close(self.guard.closed_error())
