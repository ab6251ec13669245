"""Requests that share a commit.

Memory changes only after the file has. So a group is first worked out on the side, each request
against the state that those before it would leave, then written, and only then applied. A group
that cannot be written is simply dropped.
"""

from collections.abc import Collection, Container, Mapping
from itertools import chain

from ..._core.backend import check_expectations
from ..._core.errors import lease_lost
from ..._core.history import Journal, record_of
from ..._core.leases.table import LeaseTable
from ..._core.listening.hub import Hub
from ..._core.publish import Publish
from ..._core.state.batch import NO_KEYS, Update, encoded_update, kept_json
from ..._core.state.snapshots import format_id
from ..._core.state.sorted_keys import sort_steps
from ..._core.tasks.slices import SLICE, Steps, run_sliced, slices_of
from .tables import Change, Commit


class Group:
    """A commit that is being put together from requests.

    A request that raises has added nothing. One that returns gives the snapshot id that it leaves.
    """

    def __init__(
        self, hub: Hub, leases: LeaseTable, expired: Container[str], journal: Journal | None
    ) -> None:
        self._journal = journal
        self._hub = hub
        self._leases = leases
        self._expired = expired
        self.commit = Commit(hub.changes.position, hub.changes.horizon)
        self.commit.dropped = 0 if journal is None else journal.dropped
        self._snapshot_id = hub.changes.snapshot_id
        self._next_id = format_id(hub.changes.epoch, hub.changes.position + 1)
        self._changes: list[Change] = []

    def is_empty(self) -> bool:
        commit = self.commit
        return not (self._changes or commit.granted or commit.ended or commit.forgotten)

    def publish(self, publish: Publish, values: Mapping[str, bytes]) -> str:
        if publish.lease_id is not None:
            if publish.lease_id in self._expired:
                raise lease_lost(publish.lease_id)
            self._keys_of(publish.lease_id)
        if publish.expect:
            check_expectations(publish.expect, self._get)
        remove = [key for key in publish.remove if self._get(key)] if publish.remove else []
        if self._journal and (record := record_of(publish, values, self._next_id, self._lasting)):
            self.commit.records.append(record)
        return self._add(values, remove, publish.lease_id)

    def forget(self, key: str, reason: str) -> str:
        self.commit.forgotten[key] = reason
        return self._snapshot_id

    def grant(self, lease_id: str, ttl: float) -> str:
        self.commit.granted[lease_id] = ttl
        return self._snapshot_id

    def end(self, lease_id: str, expired: bool) -> Steps[str]:
        """End a lease. It may have many keys, which nothing but a group's ``apply`` changes."""
        latest = self.commit.latest
        before = (key for key in self._keys_of(lease_id) if key not in latest)
        in_group = (
            key
            for change in self._changes
            if change.lease_id == lease_id
            for key in change.values
            if latest[key] is change
        )
        held = yield from sort_steps(chain(before, in_group))
        self.commit.ended.add(lease_id)
        return self._add({}, held, None, frozenset(held) if expired else NO_KEYS)

    async def apply(self) -> None:
        """Bring memory to where the commit has brought the file. It must not be cancelled."""
        for lease_id, ttl in self.commit.granted.items():
            self._leases.grant(ttl, lease_id)
        if self._journal is not None:
            self._journal.extend(self.commit.records)
            for key, reason in self.commit.forgotten.items():
                self._journal.forget(key, reason)
        hub = self._hub
        effort = 0
        for change in self._changes:
            if (effort := effort + len(change.values) + len(change.removed)) <= SLICE:
                changed = self._prepare(change, change.values, change.removed)
                hub.changes.step()
                hub.apply(changed, change.removed, change.expired)
            else:
                effort = 0
                changed = await run_sliced(self._prepare_steps(change))
                hub.changes.step()
                await hub.apply_sliced(changed, change.removed, change.expired)
        for lease_id in self.commit.ended:
            self._leases.end(lease_id)

    def _get(self, key: str) -> Update | None:
        if (change := self.commit.latest.get(key)) is None:
            return self._hub.changes.get(key)
        json = change.values.get(key)
        return None if json is None else encoded_update(json, change.snapshot_id)

    def _lasting(self, key: str) -> bytes | None:
        if (change := self.commit.latest.get(key)) is not None:
            return change.values.get(key) if change.lease_id is None else None
        update = self._hub.changes.updates.get(key)
        return None if update is None or key in self._leases.owners else kept_json(update)

    def _keys_of(self, lease_id: str) -> set[str]:
        """The keys that a lease had before this group. Raises LeaseLostError."""
        if lease_id in self.commit.ended:
            raise lease_lost(lease_id)
        return self._leases.find(lease_id).keys

    def _add(
        self,
        values: Mapping[str, bytes],
        remove: list[str],
        lease_id: str | None,
        expired: frozenset[str] = NO_KEYS,
    ) -> str:
        if values or remove:
            position = self.commit.position = self.commit.position + 1
            self._snapshot_id = self._next_id
            self._next_id = format_id(self._hub.changes.epoch, position + 1)
            change = Change(values, remove, expired, lease_id, position, self._snapshot_id)
            self._changes.append(change)
            latest = self.commit.latest
            for key in chain(values, remove):
                latest[key] = change
        return self._snapshot_id

    def _prepare(
        self, change: Change, keys: Collection[str], removed: Collection[str]
    ) -> dict[str, Update]:
        """Move some of a change's keys to their lease, and make their updates."""
        if change.lease_id is not None or self._leases.owners:
            self._leases.assign(removed, None)
            self._leases.assign(keys, change.lease_id)
        changed = {}
        for key in keys:
            changed[key] = encoded_update(change.values[key], change.snapshot_id)
        return changed

    def _prepare_steps(self, change: Change) -> Steps[dict[str, Update]]:
        changed = {}
        for keys in slices_of(change.values):
            yield
            changed.update(self._prepare(change, keys, ()))
        for removed in slices_of(change.removed):
            yield
            self._prepare(change, (), removed)
        return changed
