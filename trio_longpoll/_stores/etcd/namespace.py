"""A namespace in etcd: where its keys go, its marker, the ids of its leases, and reading it."""

import heapq
import re
import secrets
import zlib
from collections.abc import Sequence
from contextlib import closing, suppress

import attrs
import msgspec
import trio

from ..._core.arguments import check_key
from ..._core.errors import AuthError, LimitError, SourceUnavailableError, lease_lost
from ..._core.state.snapshots import new_epoch
from ..errors import StoreError, newer_format
from .cluster import Cluster, EtcdMember, EtcdRequest
from .replies import CompactedError, EtcdReply, KeyValue, NoSpaceError

FORMAT_VERSION = 2

FIRST_PAGE_KEYS = 128
MOST_PAGE_KEYS = 10_000
#: The gateway of some 3.4 releases passes on no reply of more than 4 MiB.
PAGE_BYTES = 2 * 1024 * 1024

#: etcd sends a watch that is behind this many revisions at a time (``watchBatchMaxRevs``).
REVISIONS_A_REPLY = 1000
#: Replaying history downloads the old values too, so it covers at most this many revisions before
#: the last write, and this many keys.
RECALLED_REVISIONS = 500
RECALLED_KEYS = 5000
#: etcd reads every revision since a watch's start, in the namespace or not, so it cannot be far.
OLDEST_RECALLED = 10_000
RECALL_SECONDS = 3.0


class Marker(msgspec.Struct):
    format: int
    life: object = None
    #: The cluster's spare raft entries when the marker was written; see ``was_restored``.
    spare: object = 0


@attrs.frozen
class Head:
    """Where a namespace stood, by a linearizable read."""

    marker: bytes
    epoch: str
    revision: int


class Namespace:
    """The keys of a cluster that start with one name."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"namespace must be a string, not {name!r}")
        if not name:
            raise ValueError("namespace must not be empty; use a prefix such as 'my-app/'")
        self.name = name
        self._cluster = cluster
        #: The namespace itself, which no key can collide with, since no key is empty.
        self.marker_key = check_key(name).encode()
        # UTF-8 has no byte 0xff. So every key sorts before this, and the history can lie past it.
        self.end = self.marker_key + b"\xff"
        self.everything: EtcdRequest = {"key": self.marker_key, "range_end": self.end}
        self._lease_tag = 0x4000 | zlib.crc32(self.marker_key) & 0x3FFF

    def stored_key(self, key: str) -> bytes:
        return self.marker_key + key.encode()

    def key_of(self, stored_key: bytes) -> str:
        """Empty for the marker, and for a key that is not UTF-8."""
        try:
            return stored_key[len(self.marker_key) :].decode()
        except UnicodeDecodeError:
            return ""

    # The marker. It stands for an epoch, which it calls a life.

    def marker_is(self, marker: bytes) -> EtcdRequest:
        """The comparison that holds while the epoch that a marker stands for lasts."""
        return {"key": self.marker_key, "target": "VALUE", "result": "EQUAL", "value": marker}

    def epoch_of(self, marker: bytes, cluster_id: int) -> str:
        """The cluster's id is part of it, so a copy in another cluster is another epoch."""
        try:
            parsed = msgspec.json.decode(marker, type=Marker)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            parsed = Marker(0)
        if parsed.format > FORMAT_VERSION:
            raise newer_format(f"etcd namespace {self.name!r}", parsed.format, FORMAT_VERSION)
        life = parsed.life if parsed.format > 0 else None
        if not (isinstance(life, str) and re.fullmatch("[0-9a-f]{1,32}", life)):
            raise StoreError(
                f"etcd's key {self.name!r} holds something other than a trio-longpoll marker; "
                "choose another namespace, or delete that key"
            )
        return f"{life}{cluster_id & 0xFFFFFFFF:08x}"

    async def read_head(self, only: EtcdMember | None = None) -> Head:
        """Read the marker, and write one first if there is none."""
        key = self.marker_key
        while not (reply := await self._cluster.call("kv/range", {"key": key}, only=only)).kvs:
            # The revision is read after the raft index, so that the count cannot be too high.
            status = await self._read_status()
            revision = (await self._cluster.call("kv/range", {"key": key})).header.revision
            spare = status.raft_index - revision if status else 0
            marker = msgspec.json.encode(Marker(FORMAT_VERSION, new_epoch(), spare))
            try:
                await self._cluster.call_if([revision_is(key, 0)], put(key, marker))
            except AuthError as error:
                raise AuthError(
                    f"namespace {self.name!r} has no marker, and this user cannot write one; "
                    f"open it once as a user who can ({error})"
                ) from None
        marker = reply.kvs[0].value
        return Head(marker, self.epoch_of(marker, reply.header.cluster_id), reply.header.revision)

    async def migrate(self) -> None:
        """Bring a namespace to the present format, in one transaction. Only its marker differs."""
        marker = (await self.read_head()).marker
        old = msgspec.json.decode(marker, type=Marker)
        if old.format < FORMAT_VERSION:
            new = msgspec.json.encode(Marker(FORMAT_VERSION, old.life, old.spare))
            # A source that cannot write adds no history either, and reads the old format as it is.
            with suppress(AuthError, NoSpaceError):
                await self._cluster.call_if([self.marker_is(marker)], put(self.marker_key, new))

    async def end_epoch(self, marker: bytes) -> None:
        """etcd was restored from a backup, so ids would repeat. The next read starts an epoch."""
        delete = {"request_delete_range": {"key": self.marker_key}}
        try:
            await self._cluster.call_if([self.marker_is(marker)], delete)
        except AuthError:
            raise AuthError(
                f"etcd was restored from a backup; delete its key {self.name!r}"
            ) from None

    async def was_restored(self, marker: KeyValue) -> bool:
        """Whether the cluster's counters show that it was restored after the marker was written.

        A source that has just opened has no copy to compare with etcd, yet its clients may come
        with ids from a history that a restore has lost. So it looks at etcd's raft log. Each
        revision takes an entry there, and some entries make no revision, so the number of *spare*
        entries (the raft index less the revision) never falls. A restore keeps the revision and
        starts a new log, so that number falls below the one in the marker.
        """
        status = await self._read_status()
        if status is None or status.header.revision < marker.mod_revision:
            return False
        spare = msgspec.json.decode(marker.value, type=Marker).spare
        return isinstance(spare, int) and status.raft_index - status.header.revision < spare

    async def _read_status(self) -> EtcdReply | None:
        """A member's status, or None if it keeps its raft index from this user."""
        with suppress(AuthError):
            if (status := await self._cluster.call("maintenance/status", {})).raft_index:
                return status
        return None

    # Keys

    async def read_keys(self, revision: int, keys: EtcdRequest | None = None) -> list[KeyValue]:
        """A range of keys at one revision: by default the marker, and then the whole state.

        Raises CompactedError if that revision goes meanwhile.
        """
        found: list[KeyValue] = []
        request = {**(keys or self.everything), "revision": revision, "limit": FIRST_PAGE_KEYS}
        while True:
            try:
                page = await self._cluster.call("kv/range", request)
            except LimitError as error:
                if request["limit"] == 1:
                    raise StoreError(f"a value in {self.name!r} is too large: {error}") from None
                request["limit"] = max(1, request["limit"] // 8)
                continue
            found += page.kvs
            if not page.more:
                return found
            # For each page etcd walks all the keys that are left, so small pages are quadratic.
            size = sum(len(each.key) + len(each.value) for each in page.kvs)
            request["limit"] = max(1, min(MOST_PAGE_KEYS, PAGE_BYTES * len(page.kvs) // size))
            request["key"] = page.kvs[-1].key + b"\0"

    async def read_recent_history(
        self, found: Sequence[KeyValue], revision: int
    ) -> tuple[int, dict[bytes, int]]:
        """Return an earlier revision, and the last change since of each key that had one.

        A read shows no removals, and without them every client that comes from another server
        would need a reset. If the past cannot be had quickly, this returns ``revision`` itself.
        """
        newest, *older = heapq.nlargest(RECALLED_KEYS, (each.mod_revision for each in found))
        since = max(
            found[0].mod_revision,  # The epoch began there.
            min(older, default=0) if len(found) > RECALLED_KEYS else 0,
            newest - RECALLED_REVISIONS,
            revision - OLDEST_RECALLED,
        )
        with trio.move_on_after(RECALL_SECONDS), suppress(SourceUnavailableError, LimitError):
            # A watch with nothing to tell is silent, so it has to cover a change that we know of.
            while since <= newest and since < revision:
                try:
                    return since, await self._replay(since, revision)
                except CompactedError as error:
                    since = max(error.oldest, since + 1)
        return revision, {}

    async def _replay(self, since: int, end: int) -> dict[bytes, int]:
        changes = {}
        request = {**self.everything, "start_revision": since}
        with closing(await self._cluster.watch(request)) as watch:
            while True:
                reply = await watch.receive()
                for event in reply.events:
                    if event.kv.mod_revision <= end:
                        changes[event.kv.key] = event.kv.mod_revision
                # A reply with fewer revisions than the most has all up to the one in its header.
                revisions = {event.kv.mod_revision for event in reply.events}
                is_last = 0 < len(revisions) < REVISIONS_A_REPLY
                if (reply.header.revision if is_last else max(revisions, default=0)) >= end:
                    return changes

    # Leases. etcd's belong to no namespace. Ours start with a tag, so that a server's clients
    # cannot end the leases of the cluster's other users by counting.

    def new_lease_id(self) -> str:
        return f"{self._lease_tag:04x}{secrets.token_hex(6)}"

    def owns_lease(self, lease: int) -> bool:
        return lease >> 48 == self._lease_tag

    def lease_number(self, lease_id: str) -> str:
        """A lease's id as the gateway takes it."""
        if not re.fullmatch(f"{self._lease_tag:04x}[0-9a-f]{{12}}", lease_id):
            raise lease_lost(lease_id)
        return str(int(lease_id, 16))


def revision_is(key: bytes, revision: int) -> EtcdRequest:
    """The comparison that a key was last written at a revision. An absent key's is zero."""
    # Equality is the default. It is left out, because etcd is slow to read each field of JSON.
    return {"key": key, "target": "MOD", "mod_revision": str(revision)}


def put(key: bytes, value: bytes) -> EtcdRequest:
    return {"request_put": {"key": key, "value": value}}
