"""The history in etcd: one key for each record, written in the transaction of its publish.

These keys are in the namespace, so that the user's role covers them, but past the range that the
feed reads and watches. A source fetches them only when someone asks for the history.

A record cannot hold its own snapshot id, which etcd gives out as it applies the transaction. So it
holds the epoch, and its key's ``create_revision`` is the rest.

A large record would not fit in the transaction beside the publish. It goes there without its
values, and the whole record follows in *parts*, whose keys begin with its own. Readers use the
parts only if all are there.
"""

import logging
import re
import secrets
from collections import deque
from contextlib import suppress
from itertools import count
from typing import NamedTuple, NoReturn

import msgspec
import trio

from ..._core.errors import LongPollError
from ..._core.history import KEPT_BYTES, TOO_LARGE, Journal, Record, count_kept
from ..._core.state.snapshots import format_id
from ..errors import StoreError
from .cluster import Cluster, EtcdRequest
from .namespace import Namespace, put, revision_is
from .replies import KeyValue

logger = logging.getLogger("trio_longpoll.etcd")

#: A source drops old records once it has written this share of what is kept, and at most once in
#: this many seconds.
TRIM_SHARE = 0.1
TRIM_SECONDS = 1.0
#: How long closing a source waits for that.
FINISH_SECONDS = 2.0
#: The largest record that is stored in one key, and the size of a part. With the publish's own
#: values, a transaction then stays under the 1.5 MiB that etcd takes by default.
PART_BYTES = 700 * 1024

_RECORD_NAME = re.compile(rb"\d{19}-\w+-(\d{1,19})")


class Prepared(NamedTuple):
    """A record that is about to be stored."""

    key: bytes
    size: int
    #: The operation for the transaction.
    put: EtcdRequest
    #: What must follow in parts, if anything.
    rest: bytes


class EtcdJournal:
    """Writes, reads and drops the records of one namespace."""

    def __init__(self, cluster: Cluster, namespace: Namespace, most: int) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._most = most
        self._prefix = namespace.end + b"history/"
        self._range = {"key": self._prefix, "range_end": namespace.end + b"history0"}
        #: It exists once records have been dropped, and sorts after all of them.
        self._cut_key = self._prefix + b"cut"
        self._writer_id, self._numbers = secrets.token_hex(6).encode(), count()
        #: The records of the last read. Each goes by its last key and that key's revision, which
        #: change whenever a part is added or a value is erased.
        self._fetched: dict[tuple[bytes, int], Record] = {}
        #: The keys of the newest records that this source has written since the last trim.
        self._written: deque[bytes] = deque(maxlen=most)
        self._written_bytes = 0
        self._has_trimmed = False
        self._trim_due = trio.Event()
        self._trimming = False

    def prepare(self, record: Record, revision: int) -> Prepared:
        """``revision`` is the newest that the source knows."""
        # Keys sort roughly by age, so that one range deletes the oldest. Each tells its record's
        # size, so that finding that range needs no values.
        unique = b"%b%x" % (self._writer_id, next(self._numbers))
        return _prepare(b"%b%019d-%b-%d" % (self._prefix, revision, unique, record.size), record)

    async def complete(self, stored: Prepared, revision: int) -> None:
        """Do what remains once a record's transaction has applied, at this revision."""
        self._written.append(stored.key)
        self._written_bytes += stored.size
        share = max(len(self._written) / self._most, self._written_bytes / KEPT_BYTES)
        if share >= TRIM_SHARE or not self._has_trimmed:
            self._trim_due.set()
        try:
            await self._put_parts(stored, revision)
        except LongPollError as error:  # The publish has applied, and must not seem to fail.
            logger.warning("the history will lack the values of a large publish: %s", error)

    async def read(self) -> Journal:
        found, is_cut = await self._read()
        records = [
            record._replace(id=format_id(record.id, stored.create_revision))
            for stored, record in reversed(found)
        ]
        return Journal(self._most, records, dropped=is_cut)

    async def forget(self, key: str, reason: str) -> None:
        # A record that seems to lack the key's values may have them in some of its parts.
        while found := [
            (stored, record)
            for stored, record in (await self._read())[0]
            if record.holds(key) or record.erased.get(key) == TOO_LARGE
        ]:
            for stored, record in found:
                erased = _prepare(stored.key, record.without({key}, reason))
                parts = {"key": stored.key + b"/", "range_end": stored.key + b"0"}
                drop_parts = {"request_delete_range": parts}
                # Meanwhile another source may have dropped it, or erased another of its keys.
                unchanged = [revision_is(stored.key, stored.mod_revision)]
                reply = await self._cluster.call_if(unchanged, erased.put, drop_parts)
                if reply.succeeded:
                    await self._put_parts(erased, reply.header.revision)

    async def _put_parts(self, stored: Prepared, revision: int) -> None:
        for number, at in enumerate(range(0, len(stored.rest), PART_BYTES)):
            key, value = b"%b/%03d" % (stored.key, number), stored.rest[at : at + PART_BYTES]
            await self._cluster.call_if([revision_is(stored.key, revision)], put(key, value))

    async def keep_trimmed(self) -> NoReturn:
        while True:
            await self._trim_due.wait()
            await self._try_trim()
            await trio.sleep(TRIM_SECONDS)

    async def finish(self) -> None:
        """Do a trim that is due, so that programs that write once and end keep to the bounds."""
        if self._trim_due.is_set() or self._trimming:
            with trio.move_on_after(FINISH_SECONDS):
                await self._try_trim()

    async def _try_trim(self) -> None:
        self._trim_due, self._trimming, self._has_trimmed = trio.Event(), True, True
        try:
            await self._trim()
        except LongPollError as error:
            logger.warning("old entries of the history stay for now: %s", error)
        self._trimming = False

    async def _trim(self) -> None:
        kept, size = list(self._written), self._written_bytes
        self._written.clear()
        self._written_bytes = 0
        revision = (await self._namespace.read_head()).revision
        # A busy source has written all that is to be kept by itself, and need list nothing.
        if len(kept) < self._most or size > KEPT_BYTES:
            listed = [head.key for head, *_ in (await self._list(revision))[0]]
            sizes = (self._size_of(key) or 0 for key in listed)
            kept = listed[: count_kept(sizes, self._most)]
            if len(kept) == len(listed):
                return
        old = {**self._range, "range_end": min(kept)}
        # The first comparison fails if the range is empty, and then nothing is marked as cut.
        some_old = {"target": "CREATE", "result": "GREATER", "create_revision": 0}
        none_new = {"target": "CREATE", "result": "LESS", "create_revision": revision + 1}
        drop = [{"request_delete_range": old}, put(self._cut_key, b"")]
        await self._cluster.call_if([old | some_old, old | none_new], *drop)

    def _size_of(self, key: bytes) -> int | None:
        """The size that a record's key tells, or None if it is no such key."""
        match = _RECORD_NAME.fullmatch(key, len(self._prefix))
        return int(match[1]) if match else None

    async def _list(self, revision: int) -> tuple[list[list[KeyValue]], bool]:
        """The keys of each record at a revision, newest first, and whether any are gone."""
        keys_only = {**self._range, "keys_only": True}
        found = await self._namespace.read_keys(revision, keys_only)
        records: list[list[KeyValue]] = []
        for each in found:
            if self._size_of(each.key) is not None:
                records.append([each])
            elif records and each.key.startswith(records[-1][0].key + b"/"):
                records[-1].append(each)
        is_cut = any(each.key == self._cut_key for each in found)
        return sorted(records, key=lambda keys: -keys[0].create_revision), is_cut

    async def _read(self) -> tuple[list[tuple[KeyValue, Record]], bool]:
        """Each record with its key, newest first. Those of the last read are not fetched again."""
        revision = (await self._namespace.read_head()).revision
        listed, is_cut = await self._list(revision)
        wanted = {(keys[-1].key, keys[-1].mod_revision): keys for keys in listed}
        known = self._fetched.copy()
        if missing := wanted.keys() - known.keys():
            request = {**self._range, "key": min(wanted[at][0].key for at in missing)}
            found = await self._namespace.read_keys(revision, request)
            values = {each.key: each.value for each in found}
            known |= {at: _decode([each.key for each in wanted[at]], values) for at in missing}
        self._fetched = {at: known[at] for at in wanted}
        return [(keys[0], known[at]) for at, keys in wanted.items()], is_cut


def _prepare(key: bytes, record: Record) -> Prepared:
    value, rest = msgspec.msgpack.encode(record), b""
    if len(value) > PART_BYTES:
        held = {*record.old, *record.new}
        value, rest = msgspec.msgpack.encode(record.without(held, TOO_LARGE)), value
    return Prepared(key, record.size, put(key, value), rest)


def _decode(keys: list[bytes], values: dict[bytes, bytes]) -> Record:
    head, *parts = keys
    if parts:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):  # The last parts are missing.
            return msgspec.msgpack.decode(b"".join(values[key] for key in parts), type=Record)
    try:
        return msgspec.msgpack.decode(values[head], type=Record)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StoreError(
            f"etcd's key {head!r} is no entry of the history ({error}); delete that key"
        ) from None
