"""The hub as a copy of a namespace. Positions are etcd's revisions. No I/O."""

import logging
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import attrs

from ..._core.errors import LimitError
from ..._core.listening.hub import Hub
from ..._core.listening.mirror import mirror
from ..._core.state.batch import NO_KEYS, Batch, Update, encoded_update, kept_json
from ..._core.state.changes import RemovalHistory
from ..._core.state.snapshots import format_id, parse_id
from ..._core.tasks.slices import SLICE, in_slices, take_turn
from ..._wire.values import BadJSONError, encode, receive_values
from .expiry import LeasedRemoval
from .namespace import Head, Namespace
from .replies import KeyValue, WatchEvent

logger = logging.getLogger("trio_longpoll.etcd")

#: For each key under a lease: that lease, and the revision that set the key.
Leased = dict[bytes, tuple[int, int]]


class OldValue(NamedTuple):
    """A key before a publish."""

    #: The revision that set it, or zero if it is absent.
    revision: int
    #: None if it is absent or under a lease.
    json: bytes | None


@attrs.define
class Step:
    """What one revision did to the namespace."""

    revision: int
    events: list[WatchEvent]
    #: The leased keys among those that it deleted.
    removals: list[LeasedRemoval]


class Copy:
    """Applies etcd's reads and watch events to the hub."""

    def __init__(self, hub: Hub, namespace: Namespace) -> None:
        self._hub = hub
        self._namespace = namespace
        self.marker = b""
        #: The watch has told of everything up to here. The position may be further on.
        self.watched = 0
        #: A hash of the revision and the value of each key, as etcd has them.
        self._fingerprints: dict[bytes, int] = {}
        self._leased: Leased = {}

    def count(self) -> int:
        """How many keys etcd has in the namespace, the marker included."""
        return len(self._fingerprints) + 1

    async def is_contradicted_by(self, found: Sequence[KeyValue]) -> bool:
        """Whether a read of the namespace shows a write, up to our revision, that we lack."""
        async for part in in_slices(found[1:]):
            for each in part:
                seen = self._fingerprints.get(each.key) == _fingerprint(each)
                if not seen and each.mod_revision <= self._hub.changes.position:
                    return True
        return False

    def is_leased(self, stored_key: bytes) -> bool:
        return stored_key in self._leased

    def old_value(self, key: str) -> OldValue:
        if (update := self._hub.changes.get(key)) is None:
            return OldValue(0, None)
        leased = self.is_leased(self._namespace.stored_key(key))
        return OldValue(parse_id(update.snapshot_id)[1], None if leased else kept_json(update))

    async def old_value_in(self, key: str, found: Sequence[KeyValue]) -> OldValue:
        """Like ``old_value``, from etcd's answer to a read of the key."""
        if not found:
            return OldValue(0, None)
        json = None if found[0].lease else (await _check_values([key], found))[key]
        return OldValue(found[0].mod_revision, json)

    def removals_of(self, keys: Iterable[bytes]) -> list[LeasedRemoval]:
        """The removals that a watch would find, if these keys were deleted now."""
        return self._removals({key: self._leased[key] for key in keys if key in self._leased})

    async def replace(
        self, head: Head, found: Sequence[KeyValue], since: int, recent: Mapping[bytes, int]
    ) -> None:
        """Take a whole read. ``recent`` has the last revision of each key changed ``since``."""
        changed, fingerprints, leased = await self._read(found[1:], head.epoch)
        removed = {}
        async for part in in_slices(sorted(recent, key=recent.__getitem__)):
            for stored_key in part:
                if (key := self._namespace.key_of(stored_key)) and key not in changed:
                    removed[key] = format_id(head.epoch, recent[stored_key])
        state = Batch(changed, NO_KEYS, format_id(head.epoch, head.revision), True, ("",))
        await mirror(self._hub, state, RemovalHistory(format_id(head.epoch, since), removed))
        self.marker, self.watched = head.marker, head.revision
        self._fingerprints, self._leased = fingerprints, leased

    def advance(self, revision: int) -> None:
        """Move to a later revision, at which the keys are known to be the same."""
        self._hub.changes.move_to(format_id(self._hub.changes.epoch, revision))
        self._hub.moved()

    async def plan(self, events: Iterable[WatchEvent]) -> tuple[list[Step], bool]:
        """Group a watch's events into steps. Stop at a change of the marker, and say if so."""
        steps: list[Step] = []
        leased: dict[bytes, tuple[int, int] | None] = {}  # What earlier steps will have changed.
        seen = 0
        for revision, together in groupby(events, lambda event: event.kv.mod_revision):
            if revision <= self.watched:
                continue
            step = list(together)
            deleted: Leased = {}
            for event in step:
                if not (seen := seen + 1) % SLICE:
                    await take_turn()
                key = event.kv.key
                if key == self._namespace.marker_key:
                    return steps, True
                if event.type == "DELETE" and (entry := leased.get(key, self._leased.get(key))):
                    deleted[key] = entry
                ours = self._namespace.owns_lease(event.kv.lease)
                leased[key] = (event.kv.lease, revision) if ours else None
            steps.append(Step(revision, step, self._removals(deleted)))
        return steps, False

    async def apply(self, steps: Iterable[Step], expired: Container[LeasedRemoval]) -> None:
        """Apply the steps of a plan. If cancelled, each has applied wholly or not at all."""
        effort = 0
        for step in steps:
            if effort >= SLICE:
                effort = 0
                await take_turn()
            effort += sum(4 + len(event.kv.value) // 64 for event in step.events)
            await self._apply_step(step, expired)
            self.watched = step.revision

    async def _apply_step(self, step: Step, expired: Container[LeasedRemoval]) -> None:
        changes, key_of = self._hub.changes, self._namespace.key_of
        puts = [event.kv for event in step.events if event.type == "PUT"]
        ran_out = {key_of(key) for each in step.removals if each in expired for key, _ in each.keys}
        if step.revision <= changes.position:
            # ``advance`` got here first, so these keys came and went. A client that saw them on
            # another server must still hear that they are gone.
            gone = await self._keys_gone(step, {key_of(each.key) for each in puts}, held=False)
            await mirror(self._hub, Batch({}, gone, changes.snapshot_id, expired=gone & ran_out))
            return
        changed, fingerprints, leased = await self._read(puts, changes.epoch)
        gone = await self._keys_gone(step, changed, held=True)
        snapshot_id = format_id(changes.epoch, step.revision)
        await mirror(self._hub, Batch(changed, gone, snapshot_id, expired=gone & ran_out))
        for event in step.events:
            self._fingerprints.pop(event.kv.key, None)
            self._leased.pop(event.kv.key, None)
        self._fingerprints |= fingerprints
        self._leased |= leased

    async def _keys_gone(self, step: Step, kept: Container[str], *, held: bool) -> frozenset[str]:
        """The step's keys outside ``kept``, of those that the hub holds or of those it does not."""
        gone = set()
        async for part in in_slices(step.events):
            for event in part:
                key = self._namespace.key_of(event.kv.key)
                if key and key not in kept and (self._hub.changes.get(key) is not None) == held:
                    gone.add(key)
        return frozenset(gone)

    async def _read(
        self, found: Iterable[KeyValue], epoch: str
    ) -> tuple[dict[str, Update], dict[bytes, int], Leased]:
        """Return the updates, the keys' fingerprints, and the keys that are leased."""
        changed, fingerprints, leased = {}, {}, {}
        async for part in in_slices(found):
            keys = [self._namespace.key_of(stored.key) for stored in part]
            values = await _check_values(keys, part)
            for key, stored in zip(keys, part, strict=True):
                if key in values:
                    snapshot_id = format_id(epoch, stored.mod_revision)
                    changed[key] = encoded_update(values[key], snapshot_id)
                fingerprints[stored.key] = _fingerprint(stored)
                if stored.lease:
                    leased[stored.key] = stored.lease, stored.mod_revision
        return changed, fingerprints, leased

    def _removals(self, leased: Leased) -> list[LeasedRemoval]:
        """Group keys by their lease, for our own leases, which alone leave tombstones."""
        keys = defaultdict(list)
        for key, (lease, revision) in leased.items():
            if self._namespace.owns_lease(lease):
                keys[lease].append((key, revision))
        return [LeasedRemoval(lease, frozenset(each)) for lease, each in keys.items()]


def _fingerprint(stored: KeyValue) -> int:
    return hash((stored.mod_revision, stored.value))


async def _check_values(keys: Sequence[str], found: Sequence[KeyValue]) -> dict[str, bytes]:
    """Return the JSON of each key that has a name.

    A value that is not JSON, such as a slip with ``etcdctl``, is passed on as a string. Typed
    readers then keep their last good value, where a removal would send them to their default.
    """
    try:
        if all(keys):
            return await receive_values(
                {k: each.value for k, each in zip(keys, found, strict=True)}
            )
    except (BadJSONError, LimitError) as error:
        if len(keys) == 1:
            logger.warning("taking etcd's key %r as a string: %s", found[0].key.decode(), error)
            return {keys[0]: encode(found[0].value.decode(errors="replace"))}
    if len(keys) == 1:
        logger.warning("skipping etcd's key %r, whose name is not UTF-8", found[0].key)
        return {}
    half = len(keys) // 2
    first = await _check_values(keys[:half], found[:half])
    await take_turn()
    return first | await _check_values(keys[half:], found[half:])
