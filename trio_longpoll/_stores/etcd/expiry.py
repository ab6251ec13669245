"""Telling a lease that ran out from keys that someone removed.

In a watch the two look alike: both are deletions of leased keys. A note in the same transaction
would settle it, but a note in the namespace is one of the user's keys, and an etcd user may
have no right to write elsewhere. Any user may grant leases, though, and choose their ids.

So before a source removes leased keys on purpose, it leaves a *tombstone*: an empty lease whose id
is a hash of what is about to go, and which soon expires by itself. A source that sees leased keys
deleted asks etcd, and counts them as expired only if all of this holds:

- The lease was granted by a source of this namespace, which its id shows.
- The lease is gone. If it is not, someone deleted the keys, perhaps with ``etcdctl``.
- There is no tombstone for the lease, and none for those keys.
- The deletion is recent enough for its tombstone to be there still.
"""

import hashlib
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import NamedTuple, TypeVar

import trio

from .cluster import Cluster, EtcdMember
from .replies import LeaseExistsError, NoSpaceError

T = TypeVar("T")

TOMBSTONE_SECONDS = 120
#: Each call takes a connection.
CALLS_AT_ONCE = 16


class LeasedRemoval(NamedTuple):
    """Keys of one lease that go in one revision."""

    lease: int
    #: Each key as etcd has it, with the revision that set it.
    keys: frozenset[tuple[bytes, int]]


def tombstone_id(lease: int, keys: Collection[tuple[bytes, int]] = ()) -> int:
    """The id of the tombstone for some keys of a lease, or with no keys, for the lease itself."""
    first = min((key for key, _ in keys), default=b"")
    summary = b"%d %d %d %b" % (lease, len(keys), sum(revision for _, revision in keys), first)
    # No namespace's leases start with these four bits, so a server's clients cannot end this one.
    return 0x2 << 60 | int.from_bytes(hashlib.sha256(summary).digest()[:8]) >> 4


async def leave_tombstones(cluster: Cluster, ids: Collection[int]) -> None:
    async def leave(tombstone: int) -> None:
        # A full cluster grants no lease, and removing keys is how its operator makes room.
        with suppress(LeaseExistsError, NoSpaceError):
            await cluster.call("lease/grant", {"ID": str(tombstone), "TTL": TOMBSTONE_SECONDS})

    await _for_each(ids, leave)


async def find_expired(
    cluster: Cluster, member: EtcdMember, removals: Collection[LeasedRemoval], since: float
) -> set[LeasedRemoval]:
    """Return those of the removals that came from a lease running out.

    Args:
        member: The one whose watch brought them. Another might not have applied them yet.
        since: A time before any of them happened.
    """
    expired = set()

    async def exists(lease: int) -> bool:
        reply = await cluster.call("lease/timetolive", {"ID": str(lease)}, only=member)
        return reply.granted_ttl > 0

    async def judge(removal: LeasedRemoval) -> None:
        # The lease comes first: by the time that a revoked lease is gone, its tombstone is there.
        for lease in (removal.lease, tombstone_id(removal.lease), tombstone_id(*removal)):
            # Half of a tombstone's time is kept for the delay between it and its removal.
            if trio.current_time() > since + TOMBSTONE_SECONDS / 2 or await exists(lease):
                return
        expired.add(removal)

    await _for_each(removals, judge)
    return expired


async def _for_each(items: Collection[T], call: Callable[[T], Awaitable[None]]) -> None:
    """Make a call for each item, a few at a time. The first error ends the rest, and is raised."""
    remaining = iter(items)
    errors: list[Exception] = []

    async def work() -> None:
        try:
            for item in remaining:
                await call(item)
        except Exception as error:
            errors.append(error)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for _ in range(min(len(items), CALLS_AT_ONCE)):
            nursery.start_soon(work)
    if errors:
        raise errors[0]
