"""The public face of every source. It checks its arguments, and leaves the work to a backend."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from types import MappingProxyType
from typing import Any, final

import attrs

from .arguments import (
    check_changes,
    check_count,
    check_key,
    check_keys,
    check_message,
    check_prefixes,
    check_seconds,
    check_snapshot_ids,
    check_string,
)
from .backend import Backend
from .errors import LeaseLostError, lease_lost
from .history import History, Query
from .leases.lease import Lease
from .listening.listener import Listener
from .listening.topics import Name, iter_names, names_of
from .publish import Publish
from .rollback import find_entry, plan_rollback
from .state.batch import Batch
from .tasks.guard import refuse_asyncio

NO_UPDATES: Mapping[str, Any] = MappingProxyType({})


@final
@attrs.frozen
class SourceStatistics:
    """What :meth:`Source.statistics` returns. Totals count from the opening of the source.

    Attributes:
        keys: Keys held now. A client holds only those that it watches.
        listeners: Open listeners, those of a server's connections included.
        leases: Live leases: on a host or a SQLite file all of them, else those held through it.
        publishes: Changes applied. A client counts each batch from its server as one.
        batches_sent: Batches that listeners have received.
        updates_sent: Changed and removed keys in those batches.
        delivery_seconds: Total time for which those batches were pending before their receipt.
        reconnects: Times that the feed came back after it was lost.
        resyncs: Times that the state was replaced by comparing full states.
        stale_seconds: For how long the source has been cut off from the state that it copies,
            itself or through its server. Zero while it is current.
        stale_reason: Why it is cut off, or ``None`` while it is current.
        bad_values: Values that :func:`open_value` could not convert.
    """

    keys: int
    listeners: int
    leases: int
    publishes: int
    batches_sent: int
    updates_sent: int
    delivery_seconds: float
    reconnects: int
    resyncs: int
    stale_seconds: float
    stale_reason: str | None
    bad_values: int


class Source:
    """State that can be read, watched and changed.

    Get one from :func:`open_host`, :func:`open_client`, :func:`open_sqlite` or :func:`open_etcd`;
    it cannot be subclassed. After its block has ended, calls raise
    :exc:`trio.ClosedResourceError`. From another thread they raise :exc:`RuntimeError`.
    """

    def __init_subclass__(cls) -> None:
        if cls.__module__.partition(".")[0] != "trio_longpoll":
            raise TypeError("Source is sealed: publish into a Host instead of subclassing")

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._hub = backend.hub

    def listen(
        self, *keys: str, prefixes: Iterable[str] = (), since: str | None = None
    ) -> Listener:
        """Watch keys, and every key under some prefixes. They need not exist yet.

        Args:
            since: The ``snapshot_id`` of a batch from a listener of the same keys and prefixes.
                The first batch then holds only what has changed since, or is a ``reset`` with
                the whole state if the source cannot tell.
        """
        self._hub.guard.check()
        if not isinstance(since, str | None):
            raise TypeError(f"since must be a batch's snapshot_id or None, not {since!r}")
        names = iter_names(check_keys(keys), check_prefixes(prefixes))
        return self._backend.listen((name, since) for name in names)

    async def listen_for_change(self, snapshot_ids: Mapping[str, str | None]) -> Batch:
        """Return every key that is newer than its id, waiting until there is one.

        ``None`` stands for a key that the caller does not hold. An absent key is current for
        ``None``, and ``removed`` for any other id.
        """
        self._hub.guard.check()
        ids = check_snapshot_ids(snapshot_ids, "snapshot_ids")
        if not ids:
            raise ValueError("snapshot_ids is empty, so no change could ever come; name a key")
        cursors = ((Name(key, False), cursor) for key, cursor in ids.items())
        with self._backend.listen(cursors, holds_keys=True) as listener:
            batch = await listener.receive()
            return batch if batch.changed or batch.removed else await listener.receive()

    async def get(self, *keys: str, prefixes: Iterable[str] = ()) -> Batch:
        """Return the current values of keys and prefixes, at one snapshot.

        It reflects every publish that this source has made or delivered. Absent keys are left out.

        Raises:
            SourceUnavailableError: The source does not hold these keys, and cannot get them.
        """
        self._hub.guard.check()
        return await self._backend.get(names_of(check_keys(keys), check_prefixes(prefixes)))

    async def publish(
        self,
        updates: Mapping[str, Any] = NO_UPDATES,
        *,
        remove: Iterable[str] = (),
        lease: Lease | None = None,
        expect: Mapping[str, str | None] | None = None,
        message: str = "",
    ) -> str:
        """Set and remove keys in one atomic step, and return its snapshot id.

        A publish that changes nothing returns the current id and notifies no one. One that is
        cancelled applies wholly or not at all.

        Args:
            updates: The new values: any objects on a host that is not served, else JSON.
            lease: The keys set belong to this lease, until they are written again.
            expect: Apply only if each of these keys has this snapshot id (``None``: is absent).
            message: Why it is made, for the :meth:`history`. Up to 1,000 characters.

        Raises:
            ConflictError: ``expect`` did not hold.
            LeaseLostError: The lease has ended or expired, or is not of this state.
            LimitError: The publish is too large.
            AuthError: The credentials do not allow writing.
            SourceUnavailableError: See its ``maybe_applied``.
            TypeError, ValueError: An argument is wrong, or JSON cannot hold a value.
        """
        self._hub.guard.check()
        removed = check_changes(updates, remove)
        expected = {} if expect is None else check_snapshot_ids(expect, "expect")
        publish = Publish(dict(updates), removed, None, expected, None, check_message(message))
        if lease is None:
            return await self._backend.publish(publish)
        if not isinstance(lease, Lease):
            raise TypeError(f"lease must come from `async with source.lease(ttl)`, not {lease!r}")
        if lease.lost:
            raise lease_lost(lease.id)
        publish.lease_id = lease.id
        try:
            return await self._backend.publish(publish)
        except LeaseLostError:
            # Another source's lease is good here only if both are of one state. If they are
            # not, this refusal says nothing about the lease.
            if lease.id not in self._backend.held_leases:
                raise LeaseLostError(
                    f"lease {lease.id!r} is unknown to this source: it has ended, or it belongs "
                    "to another; publish through the source whose `lease` made it"
                ) from None
            self._backend.lease_ended(lease.id)
            raise

    async def history(
        self,
        *keys: str,
        prefixes: Iterable[str] = (),
        limit: int = 100,
        before: str | None = None,
    ) -> History:
        """Return the latest publishes that changed some keys or prefixes, newest first.

        With no key and no prefix, that is every key that the caller may read. Keys under leases
        have no history.

        Args:
            limit: The most entries to return. There are fewer if they are large: see ``more``.
            before: The id of an entry. Only older ones are returned.

        Raises:
            HistoryError: The source keeps no history, or none of its entries is ``before``.
        """
        self._hub.guard.check()
        check_count(limit, "limit", 1)
        before = None if before is None else check_string(before, "before")
        query = Query(check_keys(keys), check_prefixes(prefixes), limit, before)
        return await self._backend.history(query)

    async def rollback(self, id: str, *, message: str = "") -> str:
        """Undo one publish, in one new publish, and return the new one's snapshot id.

        Args:
            id: What :meth:`publish` returned, or an :attr:`Entry.id`.

        Raises:
            HistoryError: The id is unknown or too old, or the entry's values are gone.
            ConflictError: One of its keys does not have the value that it left.
            AuthError: The credentials do not allow reading and writing all of its keys.
            SourceUnavailableError: See its ``maybe_applied``.
        """
        self._hub.guard.check()
        check_message(message)
        entry = await find_entry(self._backend, check_string(id, "id"))
        return await self._backend.publish(await plan_rollback(self._backend, entry, message))

    async def forget_history(self, key: str, *, message: str = "") -> None:
        """Erase every value of a key from the history, for good. Its present value stays.

        The entries remain, with the key and the message in their ``erased``.
        """
        self._hub.guard.check()
        await self._backend.forget(check_key(key), None, check_message(message))

    def lease(self, ttl: float) -> AbstractAsyncContextManager[Lease]:
        """Hold a lease for the length of an ``async with`` block, renewing it meanwhile.

        Its keys are removed together when the block ends, or ``ttl`` seconds after the last
        renewal if the holder dies or is cut off.
        """
        return self._backend.hold_lease(check_seconds(ttl, "ttl"))

    def statistics(self) -> SourceStatistics:
        """Return counts for monitoring and debugging. This works from any thread."""
        hub = self._hub
        return SourceStatistics(
            keys=len(hub.changes),
            listeners=len(hub.subscriptions),
            leases=self._backend.count_leases(),
            publishes=hub.publishes,
            batches_sent=hub.batches_sent,
            updates_sent=hub.updates_sent,
            delivery_seconds=hub.delivery_seconds,
            reconnects=hub.reconnects,
            resyncs=hub.resyncs,
            stale_seconds=hub.freshness.seconds(),
            stale_reason=hub.freshness.reason,
            bad_values=hub.bad_values,
        )


def check_source(source: object) -> Source:
    refuse_asyncio()
    if not isinstance(source, Source):
        raise TypeError(f"source must come from open_host, open_client or the like, not {source!r}")
    return source


def backend_of(source: Source) -> Backend:
    """Unwrap a source, for the parts of this package that need its private face."""
    return source._backend  # noqa: SLF001
