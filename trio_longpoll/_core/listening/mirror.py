"""Keeping a hub in step with state that lives elsewhere."""

from collections.abc import Mapping
from json import JSONEncoder

import attrs
import trio

from ..state.batch import Batch, Update, kept_json
from ..state.changes import ChangeSet, RemovalHistory
from ..state.snapshots import parse_id
from ..state.sorted_keys import sort_steps
from ..tasks.slices import Steps, is_long, run_at_once, run_sliced, slices_of
from .footprint import Footprint
from .hub import Hub

#: Values with more JSON than this are compared by their bytes alone, since decoding takes long.
LONGEST_DECODED = 64 * 1024

# Equal values are also compared as text, since Python takes `0` for `False` and `1` for `1.0`.
_canonical_json = JSONEncoder(sort_keys=True).encode


@attrs.define
class Differences:
    """What a batch changes in a change set."""

    changed: Mapping[str, Update]
    #: Keys whose value is the same in a new epoch. They get their new ids, and no one is told.
    relabeled: dict[str, Update] = attrs.Factory(dict)
    removed: dict[str, None] = attrs.Factory(dict)


@trio.lowlevel.enable_ki_protection
async def mirror(hub: Hub, batch: Batch, history: RemovalHistory | None = None) -> None:
    """Apply a batch from elsewhere, keeping its snapshot ids. Listeners get real differences only.

    Keys under ``batch.complete`` that the batch lacks are removed. A first batch or a reset starts
    the hub's history anew: older cursors are served only as far as ``history`` allows.

    No one else may write meanwhile. If it raises ``Cancelled``, nothing was applied. No checkpoint
    follows the end of the commit.
    """
    restart = batch.reset or not hub.changes.snapshot_id
    found = await run_sliced(_compare(hub.changes, batch, restart))
    steps = _apply(hub, batch, history, found, restart)
    learned = 0 if history is None else len(history.removed)
    dropped = hub.changes.count_removals() if restart else 0
    if is_long(len(found.changed) + len(found.relabeled) + len(found.removed) + learned + dropped):
        await hub.commit(Footprint(found.changed, found.removed, everything=restart), steps)
    else:
        run_at_once(steps)


def _compare(changes: ChangeSet, batch: Batch, restart: bool) -> Steps[Differences]:
    updates = changes.updates
    found = (yield from _compare_values(changes, batch)) if updates else Differences(batch.changed)

    # Record the removal of a key even if this hub never had it. A caller may have seen the key on
    # another server, and then come here with its cursor.
    # The keys are sorted so that a run does not depend on the hashes of strings.
    for index, keys in enumerate(slices_of((yield from sort_steps(batch.removed)))):
        if index:
            yield
        found.removed |= {key: None for key in keys if not restart or key in updates}
    for prefix in batch.complete:
        for index, keys in enumerate(slices_of(changes.changes_under(prefix))):
            if index:
                yield
            found.removed |= {k: None for k in keys if k not in batch.changed and k in updates}
    return found


def _compare_values(changes: ChangeSet, batch: Batch) -> Steps[Differences]:
    changed: dict[str, Update] = {}
    relabeled: dict[str, Update] = {}
    other_epoch = batch.reset and parse_id(batch.snapshot_id)[0] != changes.epoch
    for index, part in enumerate(slices_of(batch.changed.items())):
        if index:
            yield
        for key, update in part:
            held = changes.updates.get(key)
            if held is None:
                changed[key] = update
            elif held.snapshot_id != update.snapshot_id:
                (relabeled if other_epoch and _same_value(held, update) else changed)[key] = update
    return Differences(changed, relabeled)


def _apply(
    hub: Hub, batch: Batch, history: RemovalHistory | None, found: Differences, restart: bool
) -> Steps[None]:
    changes = hub.changes
    is_resync = batch.reset and bool(changes.snapshot_id)
    if restart:
        yield from hub.drop_removals(changes.count_removals())
        changes.restart_at(batch.snapshot_id)
    else:
        changes.move_to(batch.snapshot_id)

    for relabeled in slices_of(found.relabeled.items()):
        changes.record(dict(relabeled))
        yield
    if is_long(count := len(found.changed) + len(found.removed)):
        changed = found.changed.items()
        yield from hub.apply_steps(batch.snapshot_id, changed, found.removed, batch.expired)
    elif count:
        hub.apply(found.changed, found.removed, batch.expired)
    if history is not None:
        changes.learn(history, whole=restart)
        for removals in slices_of(history.removed.items()):
            changes.learn_removals(removals)
            yield
    if is_resync:
        hub.resyncs += 1
        for subscriber in hub.subscriptions:
            subscriber.note_reset()
    hub.moved()


def _same_value(one: Update, other: Update) -> bool:
    json, other_json = kept_json(one), kept_json(other)
    if json is not None and other_json is not None:
        if json == other_json:
            return True
        # Equal values can still differ in the order of an object's members, but not in length.
        if len(json) != len(other_json) or len(json) > LONGEST_DECODED:
            return False
    return one.value == other.value and _canonical_json(one.value) == _canonical_json(other.value)
