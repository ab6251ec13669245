"""Batches, made once for all the subscriptions that are due the same."""

from bisect import bisect_right
from collections.abc import Hashable, Iterable
from weakref import WeakValueDictionary

import attrs

from ..state.batch import Batch
from ..state.changes import ChangeSet
from ..state.pages import Page, PagedUpdates, pages_of
from .topics import Mark


class DueBatches(dict[Mark | tuple[Mark, ...] | tuple[str, ...], Batch | None]):
    """The batch that the holder of a mark, or of several, is due; None if that is nothing.

    Each is made when it is first looked up. The hub clears them whenever the change set changes.
    """

    __slots__ = ("_changes",)

    def __init__(self, changes: ChangeSet) -> None:
        self._changes = changes

    def __missing__(self, held: Mark | tuple[Mark, ...]) -> Batch | None:
        marks = held if isinstance(held, tuple) else (held,)
        keys: list[str] = []
        owed = False
        for mark in marks:
            keys += mark.keys()
            owed = owed or mark.owed is not None
        if not keys:
            batch = None
        elif owed:
            batch = self._changes.batch(keys, expired=expired_among(marks))
        elif (batch := self.get(content := tuple(keys))) is None:
            # Subscribers of different topics can be due the same keys.
            batch = self[content] = self._changes.batch(keys)
        self[held] = batch
        return batch


class CatchUpBatches:
    """A cache of the batches made from cursors. It is weak, since one can be the whole state."""

    def __init__(self, changes: ChangeSet) -> None:
        self._changes = changes
        self._made: WeakValueDictionary[Hashable, Batch] = WeakValueDictionary()

    def of(
        self,
        keys: list[str],
        expired: frozenset[str],
        reset: bool,
        complete: tuple[str, ...],
        paged: bool,
    ) -> Batch:
        """The batch of some keys, and of all that exist under the prefixes in ``complete``."""
        changes = self._changes
        if not keys and not complete:
            return changes.batch((), reset)
        content = (changes.tick, changes.snapshot_id, tuple(keys), expired, reset, complete, paged)
        batch = self._made.get(content)
        if batch is None:
            if paged and complete:
                batch = self._with_pages(changes.batch(keys, reset, complete, expired))
            else:
                whole = [key for prefix in complete for key in changes.keys_under(prefix)]
                batch = changes.batch(keys + whole if keys else whole, reset, complete, expired)
            self._made[content] = batch
        return batch

    def _with_pages(self, batch: Batch) -> Batch:
        pages: list[Page] = []
        prefixes: list[str] = []
        for prefix in sorted(batch.complete):  # Each comes just before the ones that it covers.
            if not prefixes or not prefix.startswith(prefixes[-1]):
                prefixes.append(prefix)
                pages += self._changes.pages_under(prefix)

        def is_covered(key: str) -> bool:
            index = bisect_right(prefixes, key)
            return index > 0 and key.startswith(prefixes[index - 1])

        others = {key: update for key, update in batch.changed.items() if not is_covered(key)}
        return attrs.evolve(batch, changed=PagedUpdates([*pages_of(others), *pages]))


def expired_among(marks: Iterable[Mark]) -> frozenset[str]:
    """The expired keys that the holder of some marks is owed."""
    return frozenset(
        key for mark in marks if mark.owed for key, expired in mark.owed.items() if expired
    )
