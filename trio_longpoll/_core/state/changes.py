"""The change set: the newest change of each key, in the order of change.

A change's *position* is the number in its snapshot id, and belongs to whichever source made it. On
a mirror a position can repeat (more keys arrive at the same snapshot) or fall (a reset). So the
change set also counts its own changes, as *ticks*, and listeners keep their place by those.

A removal is remembered for a while, so that a cursor from before it learns of it. As many removals
are kept as there are keys, or ``KEPT_REMOVALS`` if that is more: past that, the whole state is
cheaper to send than its history. The ``horizon`` is the position after which every removal is
known.

A *log* has the keys in the order of their last change, so that a recent cursor needs no look at the
others. The keys of a *first load*, which fills an empty change set, are left out of it: they share
one position and one tick until they change.

Each key costs just one object that the garbage collector tracks, its ``Update``. More would
lengthen every full collection, which stops the whole process.
"""

from collections import OrderedDict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from types import MappingProxyType
from typing import Any, NamedTuple

import attrs

from ..tasks.slices import slices_of
from .batch import NO_KEYS, Batch, Update, kept_json
from .pages import PageCache
from .snapshots import Timeline, format_id, parse_id
from .sorted_keys import SortedKeys

KEPT_REMOVALS = 500
#: How many keys of a prefix are taken for each step along the log, which costs more.
KEYS_A_STEP = 8


class Removal(NamedTuple):
    snapshot_id: str
    #: Whether a lease ran out, rather than someone removing the key.
    expired: bool


class Dropped(NamedTuple):
    """A removal that the change set has forgotten."""

    key: str
    #: The tick at which the key entered the change set.
    born: int
    expired: bool


@attrs.frozen
class RemovalHistory:
    """What a copy of the state needs, beyond the keys, to serve the same cursors."""

    #: Every removal after this snapshot id is in ``removed``.
    since: str
    #: The snapshot id at which each key was removed.
    removed: Mapping[str, str] = attrs.Factory(dict)
    #: The last snapshot id of each earlier epoch, oldest first.
    earlier: Sequence[str] = ()


class ChangeSet(Timeline):
    """The keys, their recent removals, and the snapshot id at which they stand."""

    def __init__(self) -> None:
        super().__init__()
        self.tick = 0
        #: The keys that exist. Others only read this.
        self.updates: dict[str, Update] = {}
        self._removals: dict[str, Removal] = {}
        self._sorted = SortedKeys()
        # The position at which each key last arrived, oldest first. On a mirror that may be later
        # than the key's own position.
        self._log: OrderedDict[str, int] = OrderedDict()
        #: The tick at which each key entered.
        self._born: dict[str, int] = {}
        self._loaded_at = self._loaded_tick = 0
        self._forgotten = 0
        # These two cost every publish something, so they are kept only once someone has asked.
        self._pages: PageCache | None = None
        self._size: int | None = None

    def __len__(self) -> int:
        return len(self.updates)

    # Reading

    def get(self, key: str) -> Update | None:
        return self.updates.get(key)

    def last_change(self, key: str) -> str | None:
        """The id at which a key was last set or removed, if that is remembered."""
        change = self.updates.get(key) or self._removals.get(key)
        return None if change is None else change.snapshot_id

    def keys_under(self, prefix: str) -> list[str]:
        keys = self._sorted.under(prefix)
        return [key for key in keys if key not in self._removals] if self._removals else list(keys)

    def changes_under(self, prefix: str) -> Iterator[str]:
        """The keys under a prefix, removed ones included."""
        return self._sorted.under(prefix)

    def first_from(self, bound: str) -> str | None:
        """The least key that is not below a bound, removed ones included."""
        return self._sorted.first_from(bound)

    @property
    def pages(self) -> PageCache:
        if self._pages is None:
            self._pages = PageCache(self._sorted, self.updates, self._removals)
        return self._pages

    def changed_after(self, position: int, prefix: str) -> list[str]:
        """The keys under a prefix that were set or removed after a position."""
        candidates = self._candidates(position, prefix)
        updates, removals = self.updates, self._removals
        ids = [(updates.get(key) or removals[key]).snapshot_id for key in candidates]
        distinct = set(ids)
        later = {snapshot_id for snapshot_id in distinct if parse_id(snapshot_id)[1] > position}
        if later == distinct:
            return candidates
        return [key for key, each in zip(candidates, ids, strict=True) if each in later]

    def _candidates(self, position: int, prefix: str) -> list[str]:
        """Keys under a prefix, among which are all that arrived after a position.

        Either the tail of the log or all the keys under the prefix would do. Walking both together
        costs about as much as the cheaper of the two.
        """
        tail: list[str] = []
        under: list[str] = []
        # The log does not tell which keys of the first load came after a position within it.
        is_logged = self._loaded_at <= position
        newest_first = chain(reversed(self._log.items()), [("", self._loaded_at)])
        for span in self._sorted.spans_under(prefix):
            under += span.keys
            steps = 1 + len(span.keys) // KEYS_A_STEP if is_logged else 0
            for key, arrived in islice(newest_first, steps):
                if arrived <= position:
                    return tail
                if key.startswith(prefix):
                    tail.append(key)
        return under

    def mostly_changed_after(self, position: int, prefix: str) -> bool:
        """Whether a prefix has thousands of keys, of which most seem newer than a position."""
        sample = self._sorted.sample(prefix)
        ids = [self.updates[key].snapshot_id for key in sample if key in self.updates]
        return len(ids) > 4 and 2 * sum(parse_id(each)[1] > position for each in ids) > len(ids)

    def removed_after(self, position: int, prefix: str) -> list[str]:
        removed = self.history((), [prefix]).removed
        return [key for key, each in removed.items() if parse_id(each)[1] > position]

    def batch(
        self,
        keys: Sequence[str],
        reset: bool = False,
        complete: tuple[str, ...] = (),
        expired: Container[str] = NO_KEYS,
    ) -> Batch:
        """The keys as they are now. Those that do not exist count as removed.

        ``expired`` tells of the keys whose removals have been dropped.
        """
        updates = self.updates
        changed = {}
        removed = []
        if len(keys) == len(updates) > 1 and keys == list(updates):
            changed, keys = updates.copy(), ()  # A client's first batch. A copy needs no lookups.
        for key in keys:
            if (update := updates.get(key)) is not None:
                changed[key] = update
            else:
                removed.append(key)
        gone = lapsed = NO_KEYS
        if removed:
            gone = frozenset(removed)
            lapsed_keys = [
                key
                for key in removed
                if (removal.expired if (removal := self._removals.get(key)) else key in expired)
            ]
            # When a lease runs out, all that is removed has expired, and one set serves for both.
            lapsed = gone if len(lapsed_keys) == len(removed) else frozenset(lapsed_keys)
        return Batch(MappingProxyType(changed), gone, self.snapshot_id, reset, complete, lapsed)

    def history(self, keys: Iterable[str], prefixes: Iterable[str]) -> RemovalHistory:
        removals = self._removals
        removed = [key for key in keys if key in removals]
        for prefix in prefixes:
            # Look through the keys under the prefix or through the removals, whichever are fewer.
            under = list(islice(self._sorted.under(prefix), len(removals)))
            if len(under) < len(removals):
                removed += [key for key in under if key in removals]
            else:
                removed += [key for key in removals if key.startswith(prefix)]
        return RemovalHistory(
            since=format_id(self.epoch, self.horizon),
            removed={key: removals[key].snapshot_id for key in removed},
            earlier=self.earlier_ids(),
        )

    @property
    def size(self) -> int:
        """The bytes of all keys and of their values' JSON, in a source that is served."""
        if self._size is None:
            self._size = size_of(self.updates, self.updates)
        return self._size

    # Writing

    def restart_at(self, snapshot_id: str) -> None:
        super().restart_at(snapshot_id)
        self._loaded_at = min(self._loaded_at, self.position)

    def learn(self, history: RemovalHistory, *, whole: bool) -> None:
        """Take in how far back the keys that just arrived are known: all keys, if ``whole``."""
        since = parse_id(history.since)[1]
        self.horizon = since if whole else max(self.horizon, since)
        for snapshot_id in history.earlier:
            self._add_earlier_epoch(snapshot_id)

    def record(self, changed: Mapping[str, Update], is_first_load: bool = False) -> None:
        """Set keys, as one tick."""
        self._enter(changed, is_first_load)
        self.updates |= changed
        if self._removals:
            for key in changed:
                self._removals.pop(key, None)
        if self._size is not None:
            self._size += size_of(changed, changed)

    def record_sliced(self, changed: Iterable[tuple[str, Update]]) -> Iterator[dict[str, Update]]:
        """Set keys a slice at a time, and yield each slice once it is set."""
        if is_first_load := not (self.updates or self._removals):
            self._loaded_at, self._loaded_tick = self.position, self.tick + 1
        for part in map(dict, slices_of(changed)):
            self.record(part, is_first_load)
            yield part

    def record_removals(
        self, keys: Collection[str], snapshot_id: str, expired: Container[str] = NO_KEYS
    ) -> None:
        """Remove keys, as one tick."""
        self._enter(keys)
        deliberate, lapsed = Removal(snapshot_id, False), Removal(snapshot_id, True)
        for key in keys:
            self.updates.pop(key, None)
            self._removals[key] = lapsed if key in expired else deliberate

    def learn_removals(self, removed: Iterable[tuple[str, str]]) -> None:
        """Take in the ids at which keys were removed, as a ``RemovalHistory`` has them."""
        ids = {key: snapshot_id for key, snapshot_id in removed if key not in self.updates}
        # One that is known already may have been set and removed again since, so it too is news.
        self._enter(ids)
        for key, snapshot_id in ids.items():
            known = self._removals.get(key)
            self._removals[key] = Removal(snapshot_id, known is not None and known.expired)

    # Forgetting

    def count_removals(self) -> int:
        return len(self._removals)

    def surplus_removals(self) -> int:
        """How many removals to drop now. They go in bulk, so most publishes drop none."""
        kept = max(KEPT_REMOVALS, len(self.updates))
        return len(self._removals) - kept if len(self._removals) > 2 * kept else 0

    def drop_removals(self, count: int) -> list[Dropped]:
        """Drop the oldest removals, and return them."""
        oldest = dict(islice(self._removals.items(), count))
        for removal in set(oldest.values()):
            self.horizon = max(self.horizon, parse_id(removal.snapshot_id)[1])
        dropped = [
            Dropped(key, self._born.get(key, self._loaded_tick), removal.expired)
            for key, removal in oldest.items()
        ]
        self.forget(oldest)
        return dropped

    def forget(self, keys: Iterable[str]) -> None:
        """Drop keys without a trace."""
        known = [key for key in dict.fromkeys(keys) if key in self.updates or key in self._removals]
        self.tick += bool(known)
        self._release(known)
        for key in known:
            self._log.pop(key, None)
            self._born.pop(key, None)
            self.updates.pop(key, None)
            self._removals.pop(key, None)
            self._sorted.remove(key)
        self._forgotten += len(known)

    def shrink(self) -> None:
        """A dict keeps the memory of deleted keys. Give it back, once most keys are forgotten."""
        if self._forgotten > 2 * (len(self.updates) + len(self._removals)):
            self._forgotten = 0
            tables: list[dict[str, Any]] = [self.updates, self._removals, self._log, self._born]
            for table in tables:  # Each stays the same object, since others hold some.
                items = table.copy()
                table.clear()
                table.update(items.items())

    def _enter(self, keys: Collection[str], is_first_load: bool = False) -> None:
        """Begin a tick, and move the keys that it changes to the end of the log."""
        self.tick += 1
        if self._pages is not None or self._size is not None:
            self._release(keys)
        if is_first_load:
            self._sorted.add(keys)
            return
        log, position = self._log, self.position
        new = []
        for key in keys:
            if key in log:
                log.move_to_end(key)
            elif key not in self.updates:
                new.append(key)
                self._born[key] = self.tick
            log[key] = position
        if new:
            self._sorted.add(new)

    def _release(self, keys: Collection[str]) -> None:
        """Take the present values of keys out of the pages and the size."""
        if self._pages is not None:
            self._pages.invalidate(keys)
        if self._size is not None:
            self._size -= size_of(keys, self.updates)


def size_of(keys: Iterable[str], updates: Mapping[str, Update]) -> int:
    """The size of those keys that exist."""
    held = [key for key in keys if key in updates]
    values = map(kept_json, map(updates.__getitem__, held))
    return len("".join(held).encode()) + sum(map(len, filter(None, values)))


def growth_of(
    encoded: Mapping[str, bytes], remove: Iterable[str], updates: Mapping[str, Update]
) -> int:
    """By how many bytes a publish would change the size."""
    added = len("".join(encoded).encode()) + sum(map(len, encoded.values()))
    return added - size_of(chain(encoded, remove), updates)
