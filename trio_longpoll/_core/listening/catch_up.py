"""Batches that start from a caller's cursors rather than from a subscription's marks."""

from collections.abc import Collection
from types import MappingProxyType

import attrs

from ..state.batch import Batch, Update
from ..state.snapshots import is_ahead, parse_id
from .hub import Hub
from .topics import Mark, Name, expired_among


@attrs.define
class CatchUp:
    """What a subscription's next batch must bring, besides the changes that it has marks for."""

    hub: Hub
    #: The names that it has just begun to watch, each with the id that the caller has seen of it.
    cursors: dict[Name, str | None] = attrs.Factory(dict)
    #: Whether an id for a key says that the caller *holds* the key, and so must hear that it is
    #: absent. Otherwise the id is only a point in time, at which the key may not have existed.
    holds_keys: bool = False
    #: A state that the caller has seen: the source must not answer from before it.
    after: str | None = None
    #: What the source's feed must have done first, as ``Demand.read_barrier`` gave it.
    read_barrier: int = 0
    #: Deliver the batch even if it is empty.
    force_batch: bool = False
    #: The source itself was reset.
    reset: bool = False
    #: Keys that the caller may still hold through a name that it has discarded. A name that it has
    #: just added may cover them, but has no cursor, and so would not show that one was removed.
    held: set[str] = attrs.Factory(set)
    #: The keys that ``resolve`` has found the caller to lack, set or removed.
    changed: dict[str, Update] = attrs.Factory(dict)
    removed: set[str] = attrs.Factory(set)
    #: The state at which ``resolve`` began.
    resolved_at: str | None = None

    def is_unseen(self, name: Name) -> bool:
        """Whether a name has just been added, and the caller has seen nothing of it."""
        return name in self.cursors and self.cursors[name] is None

    def resolve(self, names: Collection[Name]) -> None:
        """Compare the cursors of some keys with the state now, and so leave less for the batch.

        The subscription must watch them from now until that batch, since only its marks tell of
        their later changes. A cursor that history cannot tell about stays, and so does a prefix's.
        """
        changes = self.hub.changes
        if self.held or self.hub.committing is not None or not self._is_fed(names):
            return
        for name in names:
            if not name.is_prefix and (keys := self._outdated(name)) is not None:
                del self.cursors[name]
                for key in keys:
                    if (update := changes.get(key)) is None:
                        self.removed.add(key)
                    else:
                        self.changed[key] = update
                self.resolved_at = self.resolved_at or changes.snapshot_id

    def discard(self, name: Name, mark: Mark | None) -> None:
        """Stop catching up on a name, and note which of its keys the caller may still hold."""
        never_seen = self.is_unseen(name)
        self.cursors.pop(name, None)
        if not name.is_prefix:
            self.changed.pop(name.text, None)
            self.removed.discard(name.text)
        if never_seen or not self.cursors:
            return
        if not name.is_prefix:
            self.held.add(name.text)
            return
        self.held.update(self.hub.changes.keys_under(name.text), mark.keys() if mark else ())
        added_keys = (each.text for each in self.cursors if not each.is_prefix)
        self.held.update(key for key in added_keys if key.startswith(name.text))

    def is_ready(self) -> bool:
        """Whether the hub has the new names, and has reached every state that the caller has."""
        epoch, now = self.hub.changes.epoch, self.hub.changes.snapshot_id
        return self._is_fed(self.cursors) and not any(
            seen and seen.startswith(epoch) and is_ahead(seen, now)
            for seen in {*self.cursors.values(), self.after}
        )

    def batch(self, names: Collection[Name], marks: Collection[Mark], remote: bool) -> Batch | None:
        """The batch for a subscription with these names and marks, or None if it needs none."""
        changes, cursors = self.hub.changes, self.cursors
        complete: list[str] = []
        keys = None if self.reset and remote else self._compare(complete, remote)
        if keys is None:
            # A reset tells of the named keys that exist, and of those that the caller may hold.
            self.reset = True
            complete = [name.text for name in names if name.is_prefix]
            keys = [
                name.text
                for name in names
                if not name.is_prefix
                and (name.text in changes.updates or cursors.get(name, "") is not None)
            ]
        else:
            for mark in marks:
                if mark.topic.name not in cursors:
                    keys += mark.keys()
        keys += [key for key in self.held if key not in changes.updates and self._takes_over(key)]
        if complete or self.reset:  # Such a batch is made whole, or of shared pages.
            keys += self.changed
            self.changed.clear()
        batch = self._shared_batch(keys, tuple(complete), expired_among(marks), paged=remote)
        if self.changed:
            # Add the keys that `resolve` has found, but for those of which the batch has news.
            for key in batch.removed:
                self.changed.pop(key, None)
            self.changed |= batch.changed
            batch = attrs.evolve(batch, changed=MappingProxyType(self.changed))
        return batch if batch.changed or batch.removed or self.reset or self.force_batch else None

    def _is_fed(self, names: Collection[Name]) -> bool:
        hub = self.hub
        return bool(hub.changes.snapshot_id) and hub.demand.is_ready(names, self.read_barrier)

    def _compare(self, complete: list[str], remote: bool) -> list[str] | None:
        """The keys that the cursors lack, or None if history cannot tell.

        Prefixes that are to be sent whole are added to ``complete`` instead.
        """
        changes = self.hub.changes
        for seen in (self.after, self.resolved_at):
            if seen is not None and changes.locate(seen) is None:
                return None
        keys = sorted(self.removed)
        for name, cursor in self.cursors.items():
            if not name.is_prefix:
                if (outdated := self._outdated(name)) is None:
                    return None
                keys += outdated
            elif cursor is None:
                complete.append(name.text)
            elif (position := changes.locate(cursor)) is None or position < changes.horizon:
                return None
            elif remote and changes.mostly_changed_after(position, name.text):
                # A list of changes is made anew for each caller, while all share the pages of a
                # whole prefix. This matters when a fleet reconnects after a large publish.
                complete.append(name.text)
                keys += changes.removed_after(position, name.text)
            else:
                keys += changes.changed_after(position, name.text)
        return keys

    def _outdated(self, name: Name) -> list[str] | None:
        """A key alone if its cursor is outdated, nothing if not, or None if history cannot tell."""
        changes, key, cursor = self.hub.changes, name.text, self.cursors[name]
        exists = key in changes.updates
        if cursor is None:
            return [key] if exists else []
        last_change = changes.last_change(key)
        if exists and last_change == cursor:
            return []
        if (position := changes.locate(cursor)) is None:
            return None
        if self.holds_keys and not exists:
            return [key]
        if last_change is not None:
            return [key] if parse_id(last_change)[1] > position else []
        return None if position < changes.horizon else []

    def _takes_over(self, key: str) -> bool:
        """Whether a name that has no cursor covers a key."""
        prefixes = (topic.name for topic in self.hub.topics.prefixes_of(key))
        return any(map(self.is_unseen, (Name(key, False), *prefixes)))

    def _shared_batch(
        self, keys: list[str], complete: tuple[str, ...], expired: frozenset[str], paged: bool
    ) -> Batch:
        """The batch of some keys and whole prefixes. Callers who ask alike get the same object."""
        changes, reset = self.hub.changes, self.reset
        if not keys and not complete:
            return changes.batch((), reset)
        content = (changes.tick, changes.snapshot_id, tuple(keys), expired, reset, complete, paged)
        if (batch := self.hub.catch_up_batches.get(content)) is None:
            if paged and complete:
                batch = changes.batch(keys, reset, complete, expired)
                batch = attrs.evolve(batch, changed=changes.pages.of(batch.changed, complete))
            else:
                whole = [key for prefix in complete for key in changes.keys_under(prefix)]
                batch = changes.batch(keys + whole if keys else whole, reset, complete, expired)
            self.hub.catch_up_batches[content] = batch
        return batch
