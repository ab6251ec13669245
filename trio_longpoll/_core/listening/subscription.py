"""A subscription: what one reader watches, and what it is due. It never waits.

A subscription is in one of four states:

* *Idle.* Nothing is pending, or what is pending waits for the source's feed. A mark or a call of
  ``wake`` makes it due.
* *Due.* It has called ``on_due``, and does not call it again until its owner has called ``take``.
* *Held.* ``take`` found a long commit on its keys. The end of that commit makes it due.
* *Closed.* It has become due for a last time, and ``take`` raises its error.

A ``Listener`` is a subscription with a memory channel. A server's stream has one without.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

import trio

from ..state.batch import Batch
from ..tasks.slices import SLICE, Steps, is_long, run_at_once, run_sliced
from .batches import expired_among
from .catch_up import CatchUp, keys_of_reset, prefixes_among
from .hub import Hub
from .topics import Mark, Name, Topic


class Subscription:
    """One reader's keys and prefixes, with a mark for each under which something has changed.

    ``on_due`` is called in the middle of a publish. It must only note that and wake someone: it
    must not raise, or use this or any other subscription.
    """

    __slots__ = (
        "_catch_up",
        "_due_since",
        "_hub",
        "_remote",
        "_started",
        "error",
        "marks",
        "names",
        "on_due",
    )

    def __init__(
        self, hub: Hub, on_due: Callable[[Subscription], object], *, remote: bool = False
    ) -> None:
        self.on_due = on_due
        self.names: dict[Name, Topic] = {}
        self.marks: dict[Topic, Mark] = {}
        #: What ``take`` raises, once the subscription is closed.
        self.error: Exception | None = None
        self._hub = hub
        self._catch_up: CatchUp | None = CatchUp(force_batch=True)
        self._started = False
        #: Whether it stands for a caller of a server. After a reset such a caller is sent every
        #: key, since it needs the new ids of unchanged values too. And it need not wait for this
        #: source's writes, since it names its own.
        self._remote = remote
        #: None while it is idle.
        self._due_since: float | None = None
        hub.subscriptions[self] = None
        if hub.failure is not None:
            self.close(hub.failure)

    # For its owner

    @property
    def is_due(self) -> bool:
        return self._due_since is not None and self not in self._hub.held

    def add(
        self,
        cursors: Mapping[Name, str | None],
        *,
        holds_keys: bool = False,
        after: str | None = None,
        force_batch: bool = False,
        refresh: bool = False,
    ) -> None:
        """Watch more names, each from the snapshot id that the reader has seen of it, if any.

        Args:
            holds_keys: A key's id says that the reader has the key, and must hear if it is absent.
            after: A snapshot id that the source must have reached before the next batch.
            force_batch: Deliver the next batch even if it is empty.
            refresh: Have a source that mirrors another ask that one first.
        """
        if self.error is not None:
            return
        hub = self._hub
        catch_up = self._catch_up = self._catch_up or CatchUp()
        added = {name: cursor for name, cursor in cursors.items() if name not in self.names}
        catch_up.cursors.update(added)
        catch_up.holds_keys |= holds_keys
        catch_up.force_batch |= force_batch
        catch_up.after = after or catch_up.after
        refresh = refresh or any(
            cursor is not None and hub.changes.locate(cursor) is None
            for cursor in {*added.values(), after}
        )
        read_barrier = hub.demand.read_barrier(() if self._remote else added, refresh=refresh)
        catch_up.read_barrier = max(catch_up.read_barrier, read_barrier)
        for name in added:
            self.names[name] = hub.watch(self, name)
        # Taking a batch is one step, and comparing many thousands of cursors in it would hold up
        # other tasks. Such names are added a slice at a time, so compare each slice now.
        is_sliced = self._remote or not (self._started or hub.demand.is_selective)
        many = is_sliced and is_long(len(self.names))
        if many and hub.committing is None and self._is_ready(added, catch_up):
            catch_up.resolve(added, hub.changes)
        self.wake()

    def discard(self, names: Iterable[Name]) -> None:
        for name in names:
            if (topic := self.names.pop(name, None)) is not None:
                mark = self.marks.pop(topic, None)
                self._hub.unwatch(self, topic)
                if self._catch_up is not None:
                    self._catch_up.discard(name, mark, self._hub.changes)
                    self.wake()  # It may have been waiting for this name alone.

    def take(self) -> Batch | None:
        """Take all that is pending. None means that there is nothing yet; ``on_due`` will tell."""
        hub = self._hub
        due_since = self._due_since
        if self.error is not None:
            raise hub.raising(self.error)
        if due_since is None:
            return None
        if hub.committing is not None and self._must_hold():
            hub.held[self] = None
            return None
        self._due_since = None
        marks = self.marks
        if self._catch_up is not None:
            batch = self._take_catch_up(self._catch_up)
        elif len(marks) == 1:
            batch = hub.due_batches[marks.popitem()[1]]
        elif marks:
            batch = hub.due_batches[tuple(marks.values())]
            marks.clear()
        else:
            return None
        if batch is not None:
            hub.batches_sent += 1
            hub.updates_sent += len(batch.changed) + len(batch.removed)
            hub.delivery_seconds += hub.now() - due_since
        return batch

    def cursor(self) -> str | None:
        """The source's newest id, if nothing is pending and so the reader is current at it."""
        if self.marks or self._catch_up or self._must_hold():
            return None
        return self._hub.changes.snapshot_id

    def close(self, error: Exception | None = None) -> None:
        if self.error is not None:
            return
        hub = self._hub
        self.error = error or trio.ClosedResourceError("this listener is closed")
        self._catch_up = None
        names, self.names = self.names, {}
        may_wait = self._remote or not hub.demand.is_selective
        if is_long(len(names)) and may_wait and hub.nursery is not None:
            hub.nursery.start_soon(run_sliced, self._unwatch(names), name="close a listener")
        else:
            run_at_once(self._unwatch(names))
        del hub.subscriptions[self]
        hub.waiting.pop(self, None)
        if self in hub.held:
            del hub.held[self]
            self.resume()
        self.wake()
        self.on_due = _ignore  # The callback usually holds the owner, which holds this.

    # For the hub

    def add_mark(self, mark: Mark, now: float) -> None:
        self.marks.setdefault(mark.topic, mark)
        if self._due_since is None:
            self._due_since = now
            self.on_due(self)

    def awaits_first_sync(self, name: Name) -> bool:
        return self._catch_up is not None and self._catch_up.is_unseen(name)

    def wake(self) -> None:
        if self._due_since is None:
            self._due_since = self._hub.now()
            self.on_due(self)

    def resume(self) -> None:
        """Make a held subscription due."""
        self.on_due(self)

    def note_reset(self) -> None:
        if self._started:
            self._catch_up = self._catch_up or CatchUp()
            self._catch_up.reset = True
            self.wake()

    def _unwatch(self, names: dict[Name, Topic]) -> Steps[None]:
        while names:
            self._hub.unwatch(self, names.popitem()[1])
            if not len(names) % SLICE:
                yield
        self.marks.clear()

    def _must_hold(self) -> bool:
        hub = self._hub
        if hub.committing is None or self.error is not None:
            return False
        return self in hub.held or hub.committing.overlaps(self.names)

    def _is_ready(self, names: Collection[Name], catch_up: CatchUp) -> bool:
        hub = self._hub
        return bool(hub.changes.snapshot_id) and hub.demand.is_ready(names, catch_up.read_barrier)

    def _take_catch_up(self, catch_up: CatchUp) -> Batch | None:
        hub = self._hub
        changes = hub.changes
        if not self._is_ready(catch_up.cursors, catch_up) or catch_up.is_ahead_of(changes):
            hub.waiting[self] = None
            return None

        if self._remote:
            catch_up.resend_where_cheaper(changes)
        keys = None if catch_up.reset and self._remote else catch_up.outdated_keys(changes)
        if keys is None:
            keys = keys_of_reset(changes, self.names, catch_up.cursors)
            reset, complete = True, prefixes_among(self.names)
        else:
            reset, complete = catch_up.reset, catch_up.whole_prefixes()
            for topic, mark in self.marks.items():
                if topic.name not in catch_up.cursors:
                    keys += mark.keys()
        keys += catch_up.lost_in_handover(changes, hub.topics)
        expired = expired_among(self.marks.values())
        self.marks.clear()
        self._catch_up = None
        self._started = True
        if complete or reset:  # Such a batch is made whole, or of shared pages.
            keys += catch_up.changed
            catch_up.changed.clear()
        batch = hub.catch_up_batches.of(keys, expired, reset, complete, paged=self._remote)
        if catch_up.changed:
            batch = catch_up.with_resolved(batch)
        return batch if batch.changed or batch.removed or reset or catch_up.force_batch else None


def _ignore(_: Subscription) -> None:
    pass
