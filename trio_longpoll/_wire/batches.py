"""Reading a batch, in slices if it is long.

A program reads the values that it gets, so they are decoded here, where that can be done a piece
at a time. A relay only passes them on, so it keeps their bytes.
"""

import re
from typing import Annotated, Any

import attrs
from msgspec import Meta, Raw, Struct

from .._core.errors import LimitError
from .._core.state.batch import Batch, Update, encoded_update
from .._core.state.changes import RemovalHistory
from .._core.state.snapshots import parse_id
from .._core.tasks.slices import in_slices, take_turn
from .codec import BadJSONError, Buffer, decode
from .long_json import WINDOW
from .values import decode_sliced, receive_values

#: The least that is decoded in one step, of a batch that is long enough.
PIECE = 2 * WINDOW

_START = re.compile(rb'\s*\{"snapshot_id":"[\w-]*","changed":\{')
_ENTRY_END = re.compile(rb',"snapshot_id":"[\w-]*"\}(?=,")')


@attrs.frozen
class BatchMessage:
    """A batch, and what its server has said along with it."""

    batch: Batch
    #: The number of the round that it answers, or 0.
    round: int = 0
    history: RemovalHistory | None = None
    #: Whether the server is cut off from its own source; if it says so, for how long and why.
    stale: bool = False
    stale_seconds: float = 0.0
    stale_reason: str = ""


class RawUpdate(Struct, gc=False):
    value: Raw
    snapshot_id: str


class _History(Struct):
    since: str
    removed: dict[str, str] = {}
    earlier: list[str] = []


class _Fields(Struct):
    snapshot_id: str
    removed: frozenset[str] = frozenset()
    expired: frozenset[str] = frozenset()
    reset: bool = False
    complete: tuple[str, ...] = ()
    round: int = 0
    history: _History | None = None
    stale: bool = False
    stale_seconds: Annotated[float, Meta(ge=0, le=1e15)] = 0.0
    stale_reason: str = ""


class _WithEntries(_Fields):
    changed: dict[str, RawUpdate] = {}


class _WithUpdates(_Fields):
    changed: dict[str, Update] = {}


async def decode_batch(data: Buffer, *, keep_bytes: bool = False) -> BatchMessage:
    """Raises BadJSONError for anything but a batch. A short one takes no checkpoint."""
    fields: _Fields
    changed: dict[str, Update]
    try:
        if len(data) <= WINDOW and not keep_bytes:
            whole: _WithUpdates = decode(data, _WithUpdates)
            fields, changed = whole, whole.changed
        else:
            changed, rest = await _take_short_entries(data, keep_bytes)
            undecoded: _WithEntries = await decode_sliced(rest, _WithEntries)
            fields = undecoded
            changed |= await updates_of(undecoded.changed, keep_bytes)
    except LimitError as error:  # It is about depth, and no server accepts a value that deep.
        raise BadJSONError(str(error)) from None

    if not parse_id(fields.snapshot_id)[0]:
        raise BadJSONError(f"{fields.snapshot_id[:60]!r} is no snapshot id")
    removed = fields.removed
    if removed and not removed.isdisjoint(changed):
        raise BadJSONError("a key is both changed and removed")
    expired = fields.expired & removed
    batch = Batch(changed, removed, fields.snapshot_id, fields.reset, fields.complete, expired)
    told = fields.history
    history = None if told is None else RemovalHistory(told.since, told.removed, told.earlier)
    return BatchMessage(
        batch, fields.round, history, fields.stale, fields.stale_seconds, fields.stale_reason
    )


async def _take_short_entries(data: Buffer, keep_bytes: bool) -> tuple[dict[str, Update], Buffer]:
    """Decode the leading entries of ``changed``. Return them, and the message without them.

    The general way to slice JSON scans every byte for where members end, which costs as much as
    decoding them. In a batch as our servers write it, the end of an entry can be guessed from its
    text. A value may hold the same text, but a piece that is cut there is not valid JSON, so a
    wrong guess only leaves the rest to the general way.
    """
    changed: dict[str, Update] = {}
    if len(data) <= WINDOW or (start := _START.match(data)) is None:
        return changed, data
    view = memoryview(data)
    at = start.end()
    last = len(data) - WINDOW // 2  # What is left after this is short enough for one step.
    while at < last and (cut := _ENTRY_END.search(data, min(at + PIECE, last), at + 2 * PIECE)):
        piece = b"".join((b"{", view[at : cut.end()], b"}"))
        try:
            entries: Any = decode(piece, dict[str, RawUpdate] if keep_bytes else dict[str, Update])
        except BadJSONError:
            break
        changed |= await updates_of(entries, keep_bytes) if keep_bytes else entries
        at = cut.end() + len(b",")
        await take_turn()
    return changed, b"".join((view[: start.end()], view[at:])) if changed else data


async def updates_of(entries: dict[str, RawUpdate], keep_bytes: bool) -> dict[str, Update]:
    """Check or decode the value of each entry. Raises BadJSONError and LimitError."""
    updates: dict[str, Update] = {}
    async for part in in_slices(entries.items()):
        if keep_bytes:
            values = await receive_values({key: entry.value for key, entry in part})
            updates |= {key: encoded_update(values[key], entry.snapshot_id) for key, entry in part}
            continue
        effort = 0
        for key, entry in part:
            value: Any = await decode_sliced(memoryview(entry.value), Any)
            updates[key] = Update(value, entry.snapshot_id)
            if (effort := effort + len(entry.value)) > WINDOW:
                effort = 0
                await take_turn()
    return updates
