"""The history of publishes: what a source stores of each, and what readers get. No I/O.

History sees only the lasting state, in which a key under a lease counts as absent. So the
heartbeats of a fleet leave no trace, and no rollback can bring back a leased value without the
lease that would have removed it.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import NamedTuple, Self, final

import attrs

from .errors import HistoryError
from .publish import JSONValues, Publish
from .tasks.slices import SLICE, take_turn

KEPT_ENTRIES = 1000
KEPT_BYTES = 64 * 1024 * 1024
#: The values of a larger publish are not kept, so that it cannot push out all the others.
ENTRY_BYTES = KEPT_BYTES // 4
#: One answer ends with the entry that takes it past this.
PAGE_BYTES = KEPT_BYTES // 8
#: What an entry counts for beyond its text: its id, its time and its framing.
OVERHEAD_BYTES = 128

TOO_LARGE = "too large to keep"


@final
@attrs.frozen
class Entry:
    """One publish in a source's history.

    Attributes:
        id: The snapshot id that the publish returned. :meth:`Source.rollback` takes it.
        time: When it was made, by the clock of the process that stored it.
        author: The name of its token, as ``"ops"`` or ``"ops via relay"``. ``None`` without one.
        message: What its writer said of it.
        old: A mapping of the values before it. A key that was absent is left out.
        new: A mapping of the values after it. A key that it removed is left out.
        erased: Its keys whose values are not kept, each with the reason.
        partial: It also changed keys that were not asked for, or that the reader may not read.
    """

    id: str
    time: datetime
    author: str | None
    message: str
    old: JSONValues
    new: JSONValues
    erased: Mapping[str, str]
    partial: bool

    @property
    def keys(self) -> list[str]:
        """Every key of ``old``, ``new`` and ``erased``, in order."""
        return sorted({*self.old, *self.new, *self.erased})


@final
@attrs.frozen
class History:
    """What :meth:`Source.history` returns.

    Attributes:
        entries: The entries, newest first.
        more: There are older ones. To get them, pass the last entry's id as ``before``.
        cut: The id of the oldest publish that is kept, if older ones have been dropped.
    """

    entries: Sequence[Entry]
    more: bool
    cut: str | None


@attrs.frozen
class Query:
    """The checked arguments of ``Source.history``."""

    keys: Sequence[str] = ()
    prefixes: Sequence[str] = ()
    limit: int = 1
    before: str | None = None
    id: str | None = None


class Record(NamedTuple):
    """An entry as it is stored. The order of the fields is part of both stored formats."""

    id: str
    time: float
    author: str | None
    message: str
    old: Mapping[str, bytes]
    new: Mapping[str, bytes]
    erased: Mapping[str, str]
    #: What it counts for against ``KEPT_BYTES``.
    size: int

    def keys(self) -> set[str]:
        return {*self.old, *self.new, *self.erased}

    def holds(self, key: str) -> bool:
        return key in self.old or key in self.new

    def without(self, keys: set[str], reason: str) -> Self:
        """The same publish, with the values of some of its keys erased."""
        old, new = dict(self.old), dict(self.new)
        freed = sum(len(old.pop(key, b"")) + len(new.pop(key, b"")) for key in keys)
        erased = {**self.erased, **dict.fromkeys(keys, reason)}
        size = self.size - freed + len(keys) * len(reason.encode())
        return self._replace(old=old, new=new, erased=erased, size=size)


#: Programs keep notes under this prefix as they serve requests. A publish of nothing else has no
#: entry, since such entries would soon push out every change that a person has made.
STORED = "_stored/"


def record_of(
    publish: Publish, values: Mapping[str, bytes], id: str, lasting: Callable[[str], bytes | None]
) -> Record | None:
    """The record of a publish that is about to apply, or None if it touches no lasting key.

    Args:
        values: The JSON of what it sets.
        lasting: Gives the JSON of a key, or None if the key is absent or under a lease.
    """
    new = values if publish.lease_id is None else {}
    old = {}
    size, only_notes = OVERHEAD_BYTES, True
    for key in chain(values, publish.remove):
        only_notes = only_notes and key.startswith(STORED)
        if (json := lasting(key)) is not None:
            old[key] = json
            size += len(key.encode()) + len(json)
        if key in new:
            size += len(key.encode()) + len(new[key])
    if only_notes or not (old or new):
        return None
    if publish.message or publish.author:
        size += len(f"{publish.message}{publish.author}".encode())
    record = Record(id, time.time(), publish.author, publish.message, old, new, {}, size)
    return record if size <= ENTRY_BYTES else record.without(record.keys(), TOO_LARGE)


def forgotten(author: str | None, message: str) -> str:
    """The reason that entries give for a value that someone has had erased."""
    return "forgotten" + (f" by {author}" if author else "") + (f": {message}" if message else "")


def count_kept(sizes: Iterable[int], most: int) -> int:
    """How many records are within the bounds, given their sizes from the newest on."""
    count = total = 0
    for size in sizes:
        if count and (count == most or total + size > KEPT_BYTES):
            break
        count, total = count + 1, total + size
    return count


class Journal:
    """The records that are within the bounds, oldest first."""

    def __init__(self, most: int, records: Iterable[Record] = (), dropped: int = 0) -> None:
        self.most = most
        self.records: deque[Record] = deque()
        #: How many older records there have been.
        self.dropped = dropped
        self._size = 0
        self.extend(records)

    def extend(self, added: Iterable[Record]) -> None:
        records = self.records
        for record in added:
            records.append(record)
            self._size += record.size
        while len(records) > self.most or (self._size > KEPT_BYTES and len(records) > 1):
            self._size -= records.popleft().size
            self.dropped += 1

    def forget(self, key: str, reason: str) -> None:
        records = erase(self.records, key, reason)
        self.records.clear()
        self._size = 0
        self.extend(records)

    async def read(self, query: Query) -> History:
        records = list(reversed(self.records))
        cut = records[-1].id if self.dropped and records else None
        ids = [record.id for record in records]
        for id in (query.before, query.id):
            if id is not None and id not in ids:
                raise _no_entry(id, cut)
        if query.before is not None:
            records = records[ids.index(query.before) + 1 :]
        if query.id is not None:
            records = [record for record in records if record.id == query.id]

        keys, prefixes = set(query.keys), tuple(query.prefixes)
        entries: list[Entry] = []
        size = effort = 0
        for record in records:
            if effort > SLICE:
                effort = 0
                await take_turn()
            shown = changed = record.keys()
            effort += len(changed)
            if keys or prefixes:
                shown = {key for key in changed if key in keys or key.startswith(prefixes)}
            if shown:
                if len(entries) == query.limit or size > PAGE_BYTES:
                    return History(entries, True, cut)
                entries.append(_entry_of(record, shown, shown != changed))
                size += record.size
        if query.id is not None and not entries:
            raise _no_entry(query.id, cut)
        return History(entries, False, cut)


def erase(records: Iterable[Record], key: str, reason: str) -> list[Record]:
    return [each.without({key}, reason) if each.holds(key) else each for each in records]


def _entry_of(record: Record, keys: set[str], partial: bool) -> Entry:
    old, new = (
        JSONValues({key: json for key, json in values.items() if key in keys})
        for values in (record.old, record.new)
    )
    erased = {key: reason for key, reason in record.erased.items() if key in keys}
    when = datetime.fromtimestamp(record.time, UTC)
    return Entry(record.id, when, record.author, record.message, old, new, erased, partial)


def _no_entry(id: str, cut: str | None) -> HistoryError:
    too_old = "" if cut is None else f", it is older than {cut} (the oldest that is kept)"
    return HistoryError(
        f"the history has no publish {id[:100]!r}: the id is unknown{too_old}, or it changed "
        "only keys that are leased or that you may not read; list the history for the ids"
    )


def no_history() -> HistoryError:
    return HistoryError(
        "this state keeps no history; open its host or store with history=True, "
        "or run serve without --history 0"
    )


def check_history(history: object) -> int:
    """How many entries the ``history`` argument of a source asks for."""
    if not isinstance(history, int):
        raise TypeError(f"history must be True, False or a number of entries, not {history!r}")
    if history < 0:
        raise ValueError(f"history must be zero or more entries, not {history}")
    return KEPT_ENTRIES if history is True else int(history)
