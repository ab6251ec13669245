"""Batches that start from a caller's cursors rather than from a subscription's marks."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

import attrs

from ..state.batch import Batch, Update
from ..state.changes import ChangeSet
from ..state.snapshots import is_ahead, parse_id
from .topics import Mark, Name, NameIndex, Topic


@attrs.define
class CatchUp:
    """What a subscription's next batch must bring, besides the changes that it has marks for."""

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
    #: Prefixes that have a cursor, and are sent whole all the same.
    resent: set[Name] = attrs.Factory(set)
    #: The keys that ``resolve`` has found the caller to lack, set or removed.
    changed: dict[str, Update] = attrs.Factory(dict)
    removed: set[str] = attrs.Factory(set)
    #: The state at which ``resolve`` began.
    resolved_at: str | None = None

    def is_unseen(self, name: Name) -> bool:
        """Whether a name has just been added, and the caller has seen nothing of it."""
        return name in self.cursors and self.cursors[name] is None

    def resolve(self, names: Iterable[Name], changes: ChangeSet) -> None:
        """Compare the cursors of some keys with the state now, and so leave less for the batch.

        The subscription must watch them from now until that batch, since only its marks tell of
        their later changes. A cursor that history cannot tell about stays, and so does a prefix's.
        """
        if self.held:
            return
        for name in names:
            if not name.is_prefix and (keys := self._outdated(changes, name)) is not None:
                del self.cursors[name]
                for key in keys:
                    if (update := changes.get(key)) is None:
                        self.removed.add(key)
                    else:
                        self.changed[key] = update
                self.resolved_at = self.resolved_at or changes.snapshot_id

    def discard(self, name: Name, mark: Mark | None, changes: ChangeSet) -> None:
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
        self.held.update(changes.keys_under(name.text), mark.keys() if mark else ())
        added_keys = (each.text for each in self.cursors if not each.is_prefix)
        self.held.update(key for key in added_keys if key.startswith(name.text))

    def lost_in_handover(self, changes: ChangeSet, topics: NameIndex[Topic]) -> list[str]:
        """The held keys that are gone, and that a name with no cursor has taken over."""

        def taken_over(key: str) -> bool:
            names = (Name(key, False), *(topic.name for topic in topics.prefixes_of(key)))
            return any(map(self.is_unseen, names))

        return [key for key in self.held if changes.get(key) is None and taken_over(key)]

    def is_ahead_of(self, changes: ChangeSet) -> bool:
        """Whether the caller has seen a state that the change set has yet to reach."""
        epoch, now = changes.epoch, changes.snapshot_id
        seen = {*self.cursors.values(), self.after}
        return any(each and each.startswith(epoch) and is_ahead(each, now) for each in seen)

    def resend_where_cheaper(self, changes: ChangeSet) -> None:
        """Send a large prefix whole if most of it has changed since its cursor.

        A list of changes is made anew for each caller, while all share the pages of a whole
        prefix. This matters when a fleet reconnects after a large publish.
        """
        for name, cursor in self.cursors.items():
            position = changes.locate(cursor) if name.is_prefix and cursor is not None else None
            if position is not None and changes.mostly_changed_after(position, name.text):
                self.resent.add(name)

    def outdated_keys(self, changes: ChangeSet) -> list[str] | None:
        """The keys that the cursors lack, whole prefixes apart; None if history cannot tell."""
        for seen in (self.after, self.resolved_at):
            if seen is not None and changes.locate(seen) is None:
                return None
        keys = sorted(self.removed)
        for name in self.cursors:
            if (outdated := self._outdated(changes, name)) is None:
                return None
            keys += outdated
        return keys

    def with_resolved(self, batch: Batch) -> Batch:
        """Add the keys that ``resolve`` has found, but for those of which the batch has news."""
        for key in batch.removed:
            self.changed.pop(key, None)
        self.changed |= batch.changed
        return attrs.evolve(batch, changed=MappingProxyType(self.changed))

    def whole_prefixes(self) -> tuple[str, ...]:
        return prefixes_among(
            name for name, cursor in self.cursors.items() if cursor is None or name in self.resent
        )

    def _outdated(self, changes: ChangeSet, name: Name) -> list[str] | None:
        cursor = self.cursors[name]
        exists = not name.is_prefix and name.text in changes.updates
        if cursor is None:
            return [name.text] if exists else []
        last_change = None if name.is_prefix else changes.last_change(name.text)
        if exists and last_change == cursor:
            return []
        position = changes.locate(cursor)
        if position is None:
            return None
        if self.holds_keys and not name.is_prefix and not exists:
            return [name.text]
        if last_change is not None:
            return [name.text] if parse_id(last_change)[1] > position else []
        if position < changes.horizon:
            return None
        if name in self.resent:
            return changes.removed_after(position, name.text)
        return changes.changed_after(position, name.text) if name.is_prefix else []


def keys_of_reset(
    changes: ChangeSet, names: Iterable[Name], cursors: Mapping[Name, str | None]
) -> list[str]:
    """The named keys that a reset tells of: those that exist, and those the caller may hold."""
    return [
        name.text
        for name in names
        if not name.is_prefix
        and (name.text in changes.updates or cursors.get(name, "") is not None)
    ]


def prefixes_among(names: Iterable[Name]) -> tuple[str, ...]:
    return tuple(name.text for name in names if name.is_prefix)
