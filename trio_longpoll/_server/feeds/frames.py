"""Batches as bytes, put together from the values' stored JSON once for all who are due them."""

from collections.abc import Mapping, Sequence

import trio

from ..._core.state.batch import Batch
from ..._core.state.sorted_keys import sort_steps
from ..._core.tasks.slices import SLICE, Steps, run_at_once, run_sliced
from ..._http.sockets.wire import Bytes
from ..._wire.events import EVENT_END, event_start
from ..._wire.values import encode, encode_changed

#: Parts that together are no longer than this are copied into one, which saves system calls.
JOINED_BYTES = 65536


class Frame:
    """The bytes of one batch. They come in parts, which are shared and never copied."""

    __slots__ = ("_event_start", "_open_json", "event")

    def __init__(self, batch: Batch, members: Sequence[Bytes]) -> None:
        start = b'{"snapshot_id":%b,"changed":' % encode(batch.snapshot_id)
        self._event_start = event_start(batch.snapshot_id)
        # The closing brace is left off, so that each caller's own fields can follow.
        self._open_json = _joined([start, *members])
        #: The batch as an event, with no further fields.
        self.event = self.as_event({})

    @property
    def is_small(self) -> bool:
        return len(self.event) == 1

    def as_json(self, fields: Mapping[str, object]) -> list[Bytes]:
        return [*self._open_json, b"," + encode(fields)[1:] if fields else b"}"]

    def as_event(self, fields: Mapping[str, object]) -> list[Bytes]:
        return _joined([self._event_start, *self.as_json(fields), EVENT_END])


# A frame is kept among its batch's attributes, so that all who are due that batch find it.


def frame_nowait(batch: Batch) -> Frame | None:
    """A batch's frame, unless it is so large that making it would hold up other callers."""
    frame: Frame | None = vars(batch).get("_frame")
    if frame is None and len(batch.changed) + len(batch.removed) <= SLICE:
        frame = run_at_once(_encode(batch))
    return frame


async def make_frame(batch: Batch) -> Frame:
    """A batch's frame, made in slices. If its maker is cancelled, the next caller takes over."""
    if (frame := vars(batch).get("_frame")) is None:
        async with vars(batch).setdefault("_framing", trio.Lock()):
            frame = vars(batch).get("_frame") or await run_sliced(_encode(batch))
    return frame


def _encode(batch: Batch) -> Steps[Frame]:
    changed = yield from encode_changed(batch.changed)
    removed = encode((yield from sort_steps(batch.removed))) if batch.removed else b"[]"
    flags = encode({"reset": batch.reset, "complete": batch.complete})[1:-1]
    parts = [*changed, b',"removed":', removed, b"," + flags]
    if batch.expired is batch.removed and batch.expired:
        parts += (b',"expired":', removed)
    elif batch.expired:
        parts += (b',"expired":', encode((yield from sort_steps(batch.expired))))
    frame = vars(batch)["_frame"] = Frame(batch, parts)
    return frame


def _joined(parts: list[Bytes]) -> list[Bytes]:
    return [b"".join(parts)] if sum(map(len, parts)) <= JOINED_BYTES else parts
