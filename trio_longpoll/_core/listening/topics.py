"""Who watches what.

A *topic* is a key or a prefix that someone watches; all its subscribers share it. A publish leaves
one *mark* on each topic that it touches, and hands that mark to the subscribers that hold none for
the topic yet. A subscriber thus holds one mark a topic at most, however far it falls behind, and
the keys that it is due are read from the topic when it takes a batch.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from sys import getsizeof
from typing import Generic, NamedTuple, Protocol, TypeVar

from ..state.batch import Batch
from ..state.changes import ChangeSet, Dropped

T = TypeVar("T")


class Name(NamedTuple):
    """A key or a prefix."""

    text: str
    is_prefix: bool


def iter_names(keys: Iterable[str], prefixes: Iterable[str]) -> Iterator[Name]:
    return chain(map(Name, keys, repeat(False)), map(Name, prefixes, repeat(True)))


def names_of(keys: Iterable[str], prefixes: Iterable[str]) -> list[Name]:
    return list(iter_names(keys, prefixes))


class NameIndex(Generic[T]):
    """A mapping by key or prefix, which can find every prefix that matches a key.

    It tries the start of the key at each length that some prefix has. The cost thus depends on
    the key's length, and not on the number of prefixes.
    """

    def __init__(self) -> None:
        self.keys: dict[str, T] = {}
        self.prefixes: dict[str, T] = {}
        self._length_counts: dict[int, int] = {}
        self._lengths: list[int] = []

    def __iter__(self) -> Iterator[Name]:
        return iter(names_of(self.keys, self.prefixes))

    def get(self, name: Name) -> T | None:
        return (self.prefixes if name.is_prefix else self.keys).get(name.text)

    def add(self, name: Name, item: T) -> None:
        """Add a name that is not in the index."""
        if name.is_prefix:
            self.prefixes[name.text] = item
            self._count_length(len(name.text), +1)
        else:
            self.keys[name.text] = item

    def remove(self, name: Name) -> None:
        if name.is_prefix:
            del self.prefixes[name.text]
            self._count_length(len(name.text), -1)
        else:
            del self.keys[name.text]

    def prefixes_of(self, text: str) -> list[T]:
        found = []
        for length in self._lengths:
            if length > len(text):
                break
            if (item := self.prefixes.get(text[:length])) is not None:
                found.append(item)
        return found

    def _count_length(self, length: int, step: int) -> None:
        count = self._length_counts.pop(length, 0) + step
        if count:
            self._length_counts[length] = count
        if len(self._length_counts) != len(self._lengths):
            self._lengths = sorted(self._length_counts)


class Subscriber(Protocol):
    """What topics and the hub need of a subscription."""

    marks: dict[Topic, Mark]

    def add_mark(self, mark: Mark, now: float) -> None: ...
    def awaits_first_sync(self, name: Name) -> bool: ...
    def wake(self) -> None: ...
    def resume(self) -> None: ...
    def note_reset(self) -> None: ...
    def close(self, error: Exception | None = None) -> None: ...


class Topic:
    """A key or a prefix, with its subscribers."""

    __slots__ = ("log", "name", "subscribers")

    def __init__(self, name: Name) -> None:
        self.name = name
        self.subscribers: dict[Subscriber, None] = {}
        #: For a prefix: the tick of each key that changed under it while watched, oldest first.
        self.log: OrderedDict[str, int] | None = OrderedDict() if name.is_prefix else None

    def marks(self) -> set[Mark]:
        return {each.marks[self] for each in self.subscribers if self in each.marks}


class Mark:
    """The first tick at which a topic changed without the mark's holders having seen it."""

    __slots__ = ("owed", "tick", "topic")

    def __init__(self, topic: Topic, tick: int) -> None:
        self.topic = topic
        self.tick = tick
        #: Keys that the holders still have, and whose removals the change set has dropped. Each
        #: maps to whether it expired.
        self.owed: dict[str, bool] | None = None

    def keys(self) -> list[str]:
        """The keys that a holder of this mark is due."""
        if self.topic.log is None:
            return [self.topic.name.text]
        keys = []
        for key, tick in reversed(self.topic.log.items()):
            if tick < self.tick:
                break
            keys.append(key)
        keys.extend(self.owed or ())
        keys.reverse()
        return keys

    def owe(self, dropped: Dropped) -> None:
        """Remember a removal since the mark, if its holders can have seen the key."""
        if self.owed is None:
            self.owed = {}
        if dropped.born < self.tick or dropped.key in self.owed:
            self.owed[dropped.key] = dropped.expired


def expired_among(marks: Iterable[Mark]) -> frozenset[str]:
    """The expired keys that the holder of some marks is owed."""
    return frozenset(
        key for mark in marks if mark.owed for key, expired in mark.owed.items() if expired
    )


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


class Topics(NameIndex[Topic]):
    """The topics of one source. It logs each change under the prefixes that match its key."""

    def already_synced(self) -> Topics:
        """These topics, less the prefixes that need no log as no one has read them yet."""
        synced = Topics()
        synced.keys = self.keys
        for topic in self.prefixes.values():
            if not all(each.awaits_first_sync(topic.name) for each in topic.subscribers):
                synced.add(topic.name, topic)
        return synced

    def note_changes(self, keys: Iterable[str], tick: int, touched: dict[Topic, int]) -> None:
        """Log changed keys, and give ``touched`` the tick of each topic that is not in it yet."""
        if not self.keys and not self.prefixes:
            return
        for key in keys:
            if key in self.keys:
                touched.setdefault(self.keys[key], tick)
            for length in self._lengths:
                if length > len(key):
                    break
                if (topic := self.prefixes.get(key[:length])) is not None:
                    assert topic.log is not None
                    topic.log[key] = tick
                    topic.log.move_to_end(key)
                    touched.setdefault(topic, tick)

    def note_dropped(self, removals: Iterable[Dropped]) -> None:
        """Move dropped removals from the logs to the marks whose holders must still hear of them.

        Those are keys that existed when the mark was made, so a stalled subscriber costs at most
        the state that it last saw.
        """
        marks: dict[Topic, set[Mark]] = {}
        for dropped in removals:
            exact = self.keys.get(dropped.key)
            for topic in self.prefixes_of(dropped.key) + ([exact] if exact else []):
                if topic not in marks:
                    marks[topic] = topic.marks()
                tick = None if topic.log is None else topic.log.pop(dropped.key, 0)
                for mark in marks[topic]:
                    if tick is None or mark.tick <= tick:
                        mark.owe(dropped)
        for topic in marks:
            if topic.log is not None and getsizeof(topic.log) > 500 * (len(topic.log) + 8):
                topic.log = OrderedDict(topic.log)  # A dict never gives memory back by itself.

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            for topic in self.prefixes_of(key):
                assert topic.log is not None
                topic.log.pop(key, None)
