"""The history in etcd: one key for each record, written in the transaction of its publish.

These keys are in the namespace, so that the user's role covers them, but past the range that the
feed reads and watches. A source fetches them only when someone asks for the history.

A record cannot hold its own snapshot id, which etcd gives out as it applies the transaction. So it
holds the epoch, and its key's ``create_revision`` is the rest.
"""

import logging
import secrets
from typing import NoReturn

import msgspec
import trio

from ..._core.errors import LongPollError
from ..._core.history import KEPT_BYTES, Journal, Record, count_kept
from ..._core.state.snapshots import format_id
from ..errors import StoreError
from .cluster import Cluster
from .member import EtcdRequest
from .messages import KeyValue
from .namespace import Namespace
from .reading import read_head, read_keys

logger = logging.getLogger("trio_longpoll.etcd")

#: A source drops old records each time that it has written this share of what is kept.
TRIM_SHARE = 0.1
#: How long closing a source waits for that.
FINISH_SECONDS = 2.0


class EtcdJournal:
    """Writes, reads and drops the records of one namespace."""

    def __init__(self, cluster: Cluster, namespace: Namespace, most: int) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._most = most
        #: The records of the last read, by their keys and the revisions that last wrote those.
        self._fetched: dict[tuple[bytes, int], Record] = {}
        #: The share written since the last trim. It starts full, so that the first write trims.
        self._written = TRIM_SHARE
        self._trim_due = trio.Event()
        self._trimming = False

    def put(self, record: Record, revision: int) -> EtcdRequest:
        """The operation that stores a record. ``revision`` is the newest that the source knows."""
        # Keys sort roughly by age, so that one range deletes the oldest. Each tells its record's
        # size, so that finding that range needs no values.
        key = self._namespace.record_key(revision, secrets.token_hex(6), record.size)
        return {"request_put": {"key": key, "value": msgspec.msgpack.encode(record)}}

    def note_written(self, record: Record) -> None:
        self._written += max(1 / self._most, record.size / KEPT_BYTES)
        if self._written >= TRIM_SHARE:
            self._trim_due.set()

    async def read(self) -> Journal:
        found, is_cut = await self._read()
        records = [
            record._replace(id=format_id(record.id, stored.create_revision))
            for stored, record in reversed(found)
        ]
        return Journal(self._most, records, dropped=is_cut)

    async def forget(self, key: str, reason: str) -> None:
        while found := [
            (at, record) for at, record in (await self._read())[0] if record.holds(key)
        ]:
            for stored, record in found:
                value = msgspec.msgpack.encode(record.without({key}, reason))
                # Meanwhile another source may have dropped it, or erased another of its keys.
                await self._cluster.call(
                    "kv/txn",
                    {
                        "compare": [revision_is(stored.key, stored.mod_revision)],
                        "success": [{"request_put": {"key": stored.key, "value": value}}],
                    },
                )

    async def keep_trimmed(self) -> NoReturn:
        while True:
            await self._trim_due.wait()
            await self._try_trim()

    async def finish(self) -> None:
        """Do a trim that is due, so that programs that write once and end keep to the bounds."""
        if self._trim_due.is_set() or self._trimming:
            with trio.move_on_after(FINISH_SECONDS):
                await self._try_trim()

    async def _try_trim(self) -> None:
        self._trim_due, self._written, self._trimming = trio.Event(), 0.0, True
        try:
            await self._trim()
        except LongPollError as error:
            logger.warning("old entries of the history stay for now: %s", error)
        self._trimming = False

    async def _trim(self) -> None:
        revision, listed, _ = await self._list()
        sizes = (self._namespace.record_size(each.key) or 0 for each in listed)
        kept = listed[: count_kept(sizes, self._most)]
        if len(kept) < len(listed):
            old = {**self._namespace.records, "range_end": min(each.key for each in kept)}
            none_new = {"target": "CREATE", "result": "LESS", "create_revision": revision + 1}
            drop = [
                {"request_delete_range": old},
                {"request_put": {"key": self._namespace.cut_key}},
            ]
            await self._cluster.call("kv/txn", {"compare": [old | none_new], "success": drop})

    async def _list(self) -> tuple[int, list[KeyValue], bool]:
        """The present revision, the records' keys at it, newest first, and whether any are gone."""
        revision = (await read_head(self._cluster, self._namespace)).revision
        keys_only = {**self._namespace.records, "keys_only": True}
        found = await read_keys(self._cluster, self._namespace, revision, keys_only)
        is_cut = any(each.key == self._namespace.cut_key for each in found)
        found = [each for each in found if self._namespace.record_size(each.key) is not None]
        return revision, sorted(found, key=lambda each: -each.create_revision), is_cut

    async def _read(self) -> tuple[list[tuple[KeyValue, Record]], bool]:
        """Like ``_list``, with each key's record. Those of the last read are not fetched again."""
        revision, listed, is_cut = await self._list()
        known = self._fetched.copy()
        wanted = dict.fromkeys((each.key, each.mod_revision) for each in listed)
        if missing := wanted.keys() - known.keys():
            request = {**self._namespace.records, "key": min(missing)[0]}
            for each in await read_keys(self._cluster, self._namespace, revision, request):
                if (each.key, each.mod_revision) in missing:
                    known[each.key, each.mod_revision] = _decode(each)
        self._fetched = {name: known[name] for name in wanted}
        return list(zip(listed, self._fetched.values(), strict=True)), is_cut


def revision_is(key: bytes, revision: int) -> EtcdRequest:
    """The comparison that a key was last written at a revision. An absent key's is zero."""
    return {"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": str(revision)}


def _decode(stored: KeyValue) -> Record:
    try:
        return msgspec.msgpack.decode(stored.value, type=Record)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StoreError(
            f"etcd's key {stored.key!r} is no entry of the history ({error}); delete that key"
        ) from None
