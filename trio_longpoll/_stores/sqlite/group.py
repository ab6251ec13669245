"""Requests that share a commit.

Memory changes only after the file has. So a group is first worked out on the side, each request
against the state that those before it would leave, then written, and only then applied. A group
that cannot be written is simply dropped.
"""

from collections.abc import Collection, Container, Mapping, Sequence
from itertools import chain

import attrs

from ..._core.backend import check_expectations
from ..._core.errors import lease_lost
from ..._core.history import Journal, Record, record_of
from ..._core.leases.table import LeaseTable
from ..._core.listening.hub import Hub
from ..._core.publish import Publish
from ..._core.state.batch import NO_KEYS, Update, encoded_update, kept_json
from ..._core.state.snapshots import format_id
from ..._core.state.sorted_keys import sort_steps
from ..._core.tasks.slices import SLICE, Steps, run_sliced, slices_of


@attrs.define(eq=False, weakref_slot=False)
class Change:
    """One publish, or the end of one lease."""

    values: Mapping[str, bytes]
    removed: Sequence[str]
    expired: frozenset[str]
    lease_id: str | None
    position: int
    snapshot_id: str


class Group:
    """All that one transaction writes, put together from requests.

    A request that raises has added nothing. One that returns gives the snapshot id that it leaves.
    """

    def __init__(
        self, hub: Hub, leases: LeaseTable, expired: Container[str], journal: Journal | None
    ) -> None:
        self._journal = journal
        self._hub = hub
        self._leases = leases
        self._expired = expired
        self._snapshot_id = hub.changes.snapshot_id
        self._next_id = format_id(hub.changes.epoch, hub.changes.position + 1)
        self._changes: list[Change] = []
        self.position = hub.changes.position
        #: Removals up to this position may be dropped.
        self.horizon = hub.changes.horizon
        #: The last change that sets or removes each key.
        self.latest: dict[str, Change] = {}
        self.granted: dict[str, float] = {}
        self.ended: set[str] = set()
        self.records: list[Record] = []
        #: How many records have gone past the bounds of the history, since the file was made.
        self.dropped = 0 if journal is None else journal.dropped
        #: The keys whose values are to leave the history, each with the reason.
        self.forgotten: dict[str, str] = {}

    def is_empty(self) -> bool:
        return not (self._changes or self.granted or self.ended or self.forgotten)

    def publish(self, publish: Publish, values: Mapping[str, bytes]) -> str:
        if (lease_id := publish.lease_id) is not None:
            if lease_id in self._expired or lease_id in self.ended:
                raise lease_lost(lease_id)
            self._leases.find(lease_id)
        if publish.expect:
            check_expectations(publish.expect, self._get)
        remove = [key for key in publish.remove if self._get(key)] if publish.remove else []
        if self._journal and (record := record_of(publish, values, self._next_id, self._lasting)):
            self.records.append(record)
        return self._add(values, remove, lease_id)

    def forget(self, key: str, reason: str) -> str:
        self.forgotten[key] = reason
        return self._snapshot_id

    def grant(self, lease_id: str, ttl: float) -> str:
        self.granted[lease_id] = ttl
        return self._snapshot_id

    def end(self, lease_id: str, expired: bool) -> Steps[str]:
        """End a lease. Its keys can be listed in slices, since only ``apply`` changes them."""
        if lease_id in self.ended:
            raise lease_lost(lease_id)
        before = (key for key in self._leases.find(lease_id).keys if key not in self.latest)
        in_group = (
            key
            for change in self._changes
            if change.lease_id == lease_id
            for key in change.values
            if self.latest[key] is change
        )
        held = yield from sort_steps(chain(before, in_group))
        self.ended.add(lease_id)
        return self._add({}, held, None, frozenset(held) if expired else NO_KEYS)

    async def apply(self) -> None:
        """Bring memory to where the commit has brought the file. It must not be cancelled."""
        for lease_id, ttl in self.granted.items():
            self._leases.grant(ttl, lease_id)
        if self._journal is not None:
            self._journal.extend(self.records)
            for key, reason in self.forgotten.items():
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
        for lease_id in self.ended:
            self._leases.end(lease_id)

    def _get(self, key: str) -> Update | None:
        if (change := self.latest.get(key)) is None:
            return self._hub.changes.get(key)
        json = change.values.get(key)
        return None if json is None else encoded_update(json, change.snapshot_id)

    def _lasting(self, key: str) -> bytes | None:
        """The JSON of a key as the history sees it: None if it is absent or under a lease."""
        if (change := self.latest.get(key)) is not None:
            return change.values.get(key) if change.lease_id is None else None
        update = self._hub.changes.updates.get(key)
        return None if update is None or key in self._leases.owners else kept_json(update)

    def _add(
        self,
        values: Mapping[str, bytes],
        remove: list[str],
        lease_id: str | None,
        expired: frozenset[str] = NO_KEYS,
    ) -> str:
        if values or remove:
            self.position += 1
            self._snapshot_id = self._next_id
            self._next_id = format_id(self._hub.changes.epoch, self.position + 1)
            change = Change(values, remove, expired, lease_id, self.position, self._snapshot_id)
            self._changes.append(change)
            for key in chain(values, remove):
                self.latest[key] = change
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
