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

from collections.abc import Callable, Iterable, Mapping

import attrs
import trio

from ..state.batch import Batch
from ..tasks.slices import SLICE, Steps, is_long, run_at_once, run_sliced
from .catch_up import CatchUp
from .hub import Hub
from .topics import Mark, Name, Topic


@attrs.define(eq=False, repr=False, weakref_slot=False)
class Subscription:
    """One reader's keys and prefixes, with a mark for each under which something has changed.

    ``on_due`` is called in the middle of a publish. It must only note that and wake someone: it
    must not raise, or use this or any other subscription.
    """

    _hub: Hub
    on_due: Callable[[Subscription], object]
    #: Whether it stands for a caller of a server. After a reset such a caller is sent every key,
    #: since it needs the new ids of unchanged values too. And it need not wait for this source's
    #: writes, since it names its own.
    _remote: bool
    names: dict[Name, Topic] = attrs.Factory(dict)
    marks: dict[Topic, Mark] = attrs.Factory(dict)
    #: What ``take`` raises, once the subscription is closed.
    error: Exception | None = None
    _catch_up: CatchUp | None = None
    #: Whether its first batch has been taken.
    _started: bool = False
    #: None while it is idle.
    _due_since: float | None = None

    def __attrs_post_init__(self) -> None:
        self._hub.subscriptions[self] = None
        if self._hub.failure is not None:
            self.close(self._hub.failure)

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
        catch_up = self._catch_up = self._catch_up or CatchUp(hub)
        added = {name: cursor for name, cursor in cursors.items() if name not in self.names}
        catch_up.cursors.update(added)
        catch_up.holds_keys |= holds_keys
        catch_up.force_batch |= force_batch or not self._started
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
        if is_sliced and is_long(len(self.names)):
            catch_up.resolve(added)
        self.wake()

    def discard(self, names: Iterable[Name]) -> None:
        for name in names:
            if (topic := self.names.pop(name, None)) is not None:
                mark = self.marks.pop(topic, None)
                self._hub.unwatch(self, topic)
                if self._catch_up is not None:
                    self._catch_up.discard(name, mark)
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
            if not self._catch_up.is_ready():
                hub.waiting[self] = None
                return None
            batch = self._catch_up.batch(self.names, marks.values(), self._remote)
            marks.clear()
            self._catch_up, self._started = None, True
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
        self.on_due = _ignore  # The callback usually refers to the owner: break that cycle.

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
            self._catch_up = self._catch_up or CatchUp(self._hub)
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


def _ignore(_: Subscription) -> None:
    pass
