"""The source whose state lives in this process."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from heapq import merge
from itertools import chain
from typing import Any, final

import trio

from .arguments import check_changes
from .backend import Backend, Encode, check_expectations
from .errors import LeaseLostError
from .history import Journal, record_of
from .leases.table import LeaseTable
from .listening.footprint import Footprint
from .publish import Publish
from .source import NO_UPDATES, Source
from .state.batch import NO_KEYS, Update, encoded_update, keep_json, kept_json
from .state.snapshots import format_id, new_epoch
from .tasks.slices import in_slices, is_long, slices_of


class HostBackend(Backend):
    """Applies publishes straight to its hub, and expires its own leases.

    Its methods take a publish's values as ``updates`` and their JSON as ``encoded``. There are
    three cases. A host that is not served has objects, and ``encoded`` is None. A served host has
    both for the program's own publishes. A publish from the network has only JSON, which is not
    decoded here: it passes the same mapping as both arguments.
    """

    expires_leases = True
    revoke_seconds = math.inf  # It waits for nothing but a long commit, which is sure to end.

    def __init__(self) -> None:
        super().__init__("host")
        self.hub.changes.restart_at(format_id(new_epoch(), 0))
        self._leases = LeaseTable()
        self._encode: Encode | None = None
        #: The lease of the latest long commit. The commit gives it keys a slice at a time, so it
        #: must not end meanwhile: the later keys would belong to a dead lease.
        self._committing_lease: str | None = None

    # Publishing

    def publish_nowait(self, updates: Mapping[str, Any], remove: Sequence[str]) -> str:
        hub = self.hub
        encoded = None if self._encode is None else _encode_all(updates.items(), self._encode)
        if hub.committing is not None and hub.committing.has_any(chain(updates, remove)):
            hub.finish_commit()
        if self.journal is not None:
            self._record(self.journal, Publish(updates, remove, None, {}), encoded)
        return self._apply(updates, encoded, remove, None)

    @trio.lowlevel.enable_ki_protection
    async def publish(self, publish: Publish) -> str:
        await trio.lowlevel.checkpoint()
        encoded, remove, lease_id = publish.encoded, publish.remove, publish.lease_id
        updates = publish.updates if encoded is None else encoded
        while True:
            if encoded is None and self._encode is not None:
                encoded = {}
                async for part in in_slices(updates.items()):
                    encoded |= _encode_all(part, self._encode)
            if not self._must_wait(updates, remove, publish.expect):
                break
            await self.hub.settled()

        self.hub.guard.check()
        if lease_id is not None:
            self._leases.find(lease_id)
        if publish.expect:
            check_expectations(publish.expect, self.hub.changes.updates.get)
        if self.journal is not None:
            self._record(self.journal, publish, encoded)
        if is_long(len(updates) + len(remove)):
            return await self._apply_long(updates, encoded, set(remove), lease_id)
        return self._apply(updates, encoded, remove, lease_id)

    def serve(self, encode: Encode) -> None:
        if self._encode is None:
            self.hub.finish_commit()
            for key, update in self.hub.changes.updates.items():
                keep_json(update, encode(key, update.value))
        self._encode = encode

    def _record(
        self, journal: Journal, publish: Publish, encoded: Mapping[str, bytes] | None
    ) -> None:
        """Add the entry of a publish that takes the next snapshot id, and can no longer fail."""
        assert encoded is not None  # A host with a history has the JSON of every value.
        changes = self.hub.changes
        snapshot_id = format_id(changes.epoch, changes.position + 1)
        if record := record_of(publish, encoded, snapshot_id, self._lasting):
            journal.extend([record])

    def _lasting(self, key: str) -> bytes | None:
        update = self.hub.changes.get(key)
        return None if update is None or self.is_leased(key) else kept_json(update)

    def _must_wait(self, *keys: Collection[str]) -> bool:
        """Whether work on these keys has to wait for the long commit in progress."""
        footprint = self.hub.committing
        return footprint is not None and (
            is_long(sum(map(len, keys))) or footprint.has_any(chain(*keys))
        )

    def _apply(
        self,
        updates: Mapping[str, Any],
        encoded: Mapping[str, bytes] | None,
        remove: Collection[str],
        lease_id: str | None,
        expired: Collection[str] = NO_KEYS,
    ) -> str:
        changes = self.hub.changes
        if remove:
            remove = [key for key in remove if key in changes.updates]
        if not updates and not remove:
            return changes.snapshot_id
        if lease_id is not None or self._leases.owners:
            self._leases.assign(remove, None)
            self._leases.assign(updates, lease_id)
        snapshot_id = changes.step()
        self.hub.apply(_make_updates(updates, updates, encoded, snapshot_id), remove, expired)
        return snapshot_id

    async def _apply_long(
        self,
        updates: Mapping[str, Any],
        encoded: Mapping[str, bytes] | None,
        remove: set[str],
        lease_id: str | None,
        expired: Collection[str] = NO_KEYS,
    ) -> str:
        """Like ``_apply``, as a long commit. The work for each key is done within its slices."""
        changes = self.hub.changes
        if not updates and changes.updates.keys().isdisjoint(remove):
            return changes.snapshot_id
        snapshot_id = changes.step()

        def changed() -> Iterator[tuple[str, Update]]:
            for keys in slices_of(updates):
                self._leases.assign(keys, lease_id)
                yield from _make_updates(keys, updates, encoded, snapshot_id).items()

        def removed() -> Iterator[str]:
            # In order, so that a run does not depend on the hashes of strings.
            for keys in slices_of(merge(*map(sorted, slices_of(remove)))):
                self._leases.assign(keys, None)
                yield from [key for key in keys if key in changes.updates]

        self._committing_lease = lease_id
        steps = self.hub.apply_steps(snapshot_id, changed(), removed(), expired)
        await self.hub.commit(Footprint(updates, remove), steps)
        return snapshot_id

    # Leases

    async def grant(self, ttl: float) -> tuple[str, float]:
        await trio.lowlevel.checkpoint()
        self.hub.guard.check()
        return self._leases.grant(ttl), ttl

    async def renew(self, lease_id: str) -> float:
        await trio.lowlevel.checkpoint()
        return self._leases.renew(lease_id)

    async def revoke(self, lease_id: str) -> str:
        await trio.lowlevel.checkpoint()
        return await self._end_lease(lease_id, expired=False)

    def count_leases(self) -> int:
        return len(self._leases)

    def is_leased(self, key: str) -> bool:
        return key in self._leases.owners

    async def expire_leases(self) -> None:
        while True:
            lease_id = await self._leases.next_expired()
            with suppress(LeaseLostError):  # Its holder may revoke it while this waits.
                await self._end_lease(lease_id, expired=True)

    @trio.lowlevel.enable_ki_protection
    async def _end_lease(self, lease_id: str, *, expired: bool) -> str:
        if lease_id == self._committing_lease or self._must_wait(self._leases.find(lease_id).keys):
            await self.hub.settled()
        keys = self._leases.end(lease_id)
        self.lease_ended(lease_id)
        lapsed = keys if expired else NO_KEYS
        if is_long(len(keys)):
            return await self._apply_long(NO_UPDATES, None, keys, None, lapsed)
        return self._apply(NO_UPDATES, None, sorted(keys), None, lapsed)


def _encode_all(values: Iterable[tuple[str, Any]], encode: Encode) -> dict[str, bytes]:
    return {key: encode(key, value) for key, value in values}


def _make_updates(
    keys: Iterable[str],
    updates: Mapping[str, Any],
    encoded: Mapping[str, bytes] | None,
    snapshot_id: str,
) -> dict[str, Update]:
    changed = {}
    for key in keys:
        if encoded is updates:  # There is only JSON.
            changed[key] = encoded_update(updates[key], snapshot_id)
        else:
            changed[key] = Update(updates[key], snapshot_id)
            if encoded is not None:
                keep_json(changed[key], encoded[key])
    return changed


@final
class Host(Source):
    """A :class:`Source` in this process's memory, made by :func:`open_host`.

    Values are any objects, shared and not copied. A host that has been served, or that keeps a
    history, refuses values that JSON cannot hold, so that the mistake shows where it is made.
    """

    _backend: HostBackend

    @trio.lowlevel.enable_ki_protection
    def notify_changed(
        self, updates: Mapping[str, Any] = NO_UPDATES, *, remove: Iterable[str] = ()
    ) -> str:
        """Like :meth:`~Source.publish`, but synchronous. It never blocks.

        Every key set is delivered, whether or not its value is equal to the one before.
        """
        self._hub.guard.check()
        return self._backend.publish_nowait(updates, check_changes(updates, remove))
