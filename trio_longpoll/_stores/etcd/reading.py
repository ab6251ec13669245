"""Reading a namespace: its marker, its keys at one revision, and its recent past."""

import heapq
from collections.abc import Sequence
from contextlib import suppress

import attrs
import trio

from ..._core.errors import AuthError, LimitError, SourceUnavailableError
from ..errors import StoreError
from .cluster import Cluster
from .member import EtcdMember, EtcdRequest
from .messages import EtcdReply, KeyValue
from .namespace import Namespace, revision_is
from .refusals import CompactedError, NoSpaceError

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


@attrs.frozen
class Head:
    """Where a namespace stood, by a linearizable read."""

    marker: bytes
    epoch: str
    revision: int


async def read_head(cluster: Cluster, namespace: Namespace, only: EtcdMember | None = None) -> Head:
    """Read the marker, and write one first if there is none."""
    key = namespace.marker_key
    while not (reply := await cluster.call("kv/range", {"key": key}, only=only)).kvs:
        absent = revision_is(key, 0)
        # The revision is read after the raft index, so that the count cannot be too high.
        status = await _read_status(cluster)
        revision = (await cluster.call("kv/range", {"key": key})).header.revision
        marker = namespace.new_marker(status.raft_index - revision if status else 0)
        put = {"request_put": {"key": key, "value": marker}}
        try:
            await cluster.call("kv/txn", {"compare": [absent], "success": [put]})
        except AuthError as error:
            raise MarkerMissingError(
                f"namespace {namespace.name!r} has no marker, and this user cannot write one; "
                f"open it once as a user who can ({error})"
            ) from None
    marker = reply.kvs[0].value
    return Head(marker, namespace.epoch_of(marker, reply.header.cluster_id), reply.header.revision)


async def migrate(cluster: Cluster, namespace: Namespace) -> None:
    """Bring a namespace to the present format, in one transaction. Only its marker differs."""
    marker = (await read_head(cluster, namespace)).marker
    if (migrated := namespace.migrated(marker)) != marker:
        put = {"request_put": {"key": namespace.marker_key, "value": migrated}}
        # A source that cannot write adds no history either, and reads the old format as it is.
        with suppress(AuthError, NoSpaceError):
            await cluster.call(
                "kv/txn", {"compare": [namespace.marker_is(marker)], "success": [put]}
            )


async def was_restored(cluster: Cluster, namespace: Namespace, marker: KeyValue) -> bool:
    """Whether the cluster's counters show that it was restored after the marker was written.

    A source that has just opened has no copy to compare with etcd, yet its clients may come with
    ids from a history that a restore has lost. So it looks at etcd's raft log. Each revision takes
    an entry there, and some entries make no revision, so the number of *spare* entries (the raft
    index less the revision) never falls. A restore keeps the revision and starts a new log, so
    that number falls below the one in the marker.
    """
    status = await _read_status(cluster)
    if status is None or status.header.revision < marker.mod_revision:
        return False
    return status.raft_index - status.header.revision < namespace.spare_in(marker.value)


async def _read_status(cluster: Cluster) -> EtcdReply | None:
    """A member's status, or None if it keeps its raft index from this user."""
    with suppress(AuthError):
        if (status := await cluster.call("maintenance/status", {})).raft_index:
            return status
    return None


class MarkerMissingError(AuthError):
    """There is no marker, and this user may not write one. Any source that may write will."""


async def read_keys(
    cluster: Cluster, namespace: Namespace, revision: int, keys: EtcdRequest | None = None
) -> list[KeyValue]:
    """A range of keys at one revision. Raises CompactedError if that revision goes meanwhile.

    The default range is the marker and then the whole state.
    """
    found: list[KeyValue] = []
    request = {**(keys or namespace.everything), "revision": revision, "limit": FIRST_PAGE_KEYS}
    while True:
        try:
            page = await cluster.call("kv/range", request)
        except LimitError as error:
            if request["limit"] == 1:
                raise StoreError(f"a value in {namespace.name!r} is too large: {error}") from None
            request["limit"] = max(1, request["limit"] // 8)
            continue
        found += page.kvs
        if not page.more:
            return found
        # etcd walks all the keys that are left for each page, so small pages would be quadratic.
        size = sum(len(each.key) + len(each.value) for each in page.kvs)
        request["limit"] = max(1, min(MOST_PAGE_KEYS, PAGE_BYTES * len(page.kvs) // size))
        request["key"] = page.kvs[-1].key + b"\0"


async def read_recent_history(
    cluster: Cluster, namespace: Namespace, found: Sequence[KeyValue], revision: int
) -> tuple[int, dict[bytes, int]]:
    """Return an earlier revision, and the last change since of each key that had one.

    A read shows no removals, and without them every client that comes from another server would
    need a reset. If the past cannot be had quickly, the earlier revision is ``revision`` itself.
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
                return since, await _replay(cluster, namespace, since, revision)
            except CompactedError as error:
                since = max(error.oldest, since + 1)
    return revision, {}


async def _replay(cluster: Cluster, namespace: Namespace, since: int, end: int) -> dict[bytes, int]:
    changes = {}
    with await cluster.watch({**namespace.everything, "start_revision": since}) as watch:
        while True:
            reply = await watch.receive()
            for event in reply.events:
                if event.kv.mod_revision <= end:
                    changes[event.kv.key] = event.kv.mod_revision
            if _whole_up_to(reply) >= end:
                return changes


def _whole_up_to(reply: EtcdReply) -> int:
    revisions = {event.kv.mod_revision for event in reply.events}
    if 0 < len(revisions) < REVISIONS_A_REPLY:
        return reply.header.revision
    return max(revisions, default=0)
