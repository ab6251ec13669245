"""Who has stored each response, conversation, file and batch, and on which replica.

An engine does not know a gateway's tenants, and bodies pass unchanged, so an id cannot say whose it
is. A gateway with tenants therefore notes that in the state, under ``_stored/{service}/{id}``. The
other gateways and its own successor find it there. One without tenants only remembers the replica.
"""

import logging
import re
import time
from collections import defaultdict
from contextlib import closing, suppress
from itertools import islice

import msgspec
import trio

from ..._core.errors import AuthError, LongPollError
from ..._core.history import STORED
from ..._core.source import Source, backend_of
from ..._core.state.batch import Batch
from ..._core.tasks.alarm import Alarm
from ..._core.tasks.backoff import Backoff
from ..errors import GatewayError

logger = logging.getLogger("trio_longpoll.gateway")

#: Past this many notes, the oldest goes of whichever tenant's collection has most.
KEPT = 100_000
#: How long a request waits for another gateway's note of an id that it names.
WAIT_SECONDS = 1.0
#: The most notes in one publish.
BATCH = 100

_CLOSED = trio.ClosedResourceError
_is_id = re.compile(r"[\w.:-]{1,200}", re.ASCII).fullmatch


class Note(msgspec.Struct, frozen=True):
    owner: str
    collection: str
    replica: str
    time: float
    format: int = 1


class Owners:
    """The notes of one service. With a source, they are those of all its gateways."""

    def __init__(self, service: str, source: Source | None) -> None:
        self._source, self._prefix = source, f"{STORED}{service}/"
        self.notes: dict[str, Note] = {}
        #: The ids of each owner's collections, the oldest first.
        self._groups = defaultdict[tuple[str, str], dict[str, None]](dict)
        self._unwritten: dict[str, Note | None] = {}
        self._to_write, self._changed = Alarm(), trio.Event()
        self._is_loaded = False

    def add(self, id: object, owner: str, collection: str, replica: str) -> None:
        """Note a thing, unless it is another's already."""
        if not isinstance(id, str) or not _is_id(id):
            return
        if (old := self.notes.get(id)) is None or (old.owner == owner and old.replica != replica):
            self._change(id, Note(owner, collection, replica, round(time.time(), 3)))
        if len(self.notes) > KEPT:
            largest = max(self._groups.values(), key=len)
            self.remove(next(iter(largest)))

    def remove(self, id: str) -> None:
        if id in self.notes:
            self._change(id, None)

    async def check(self, id: str, owner: str) -> None:
        """Raise GatewayError unless a thing is this owner's. Another's looks like none at all."""
        if self._source is None:
            return
        with trio.move_on_after(WAIT_SECONDS):
            while (note := self.notes.get(id)) is None or note.owner != owner:
                await self._changed.wait()
            return
        if not self._is_loaded or backend_of(self._source).hub.freshness.reason is not None:
            raise GatewayError(503, "no_state", "the gateway cannot tell now whose this is")
        raise GatewayError(404, "not_found", f"nothing is stored as {id[:200]!r} for this key")

    def _change(self, id: str, note: Note | None) -> None:
        self._set(id, note)
        if self._source is not None:
            self._unwritten[id] = note
            self._to_write.ring()

    def _set(self, id: str, note: Note | None) -> None:
        if (old := self.notes.pop(id, None)) is not None:
            del self._groups[group := (old.owner, old.collection)][id]
            if not self._groups[group]:
                del self._groups[group]
        if note is not None:
            self.notes[id] = note
            self._groups[note.owner, note.collection][id] = None

    # The state

    async def run(self) -> None:
        if (source := self._source) is None:
            return
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_writing, source)
                await self._follow(source)
        finally:
            with trio.move_on_after(WAIT_SECONDS, shield=True), suppress(LongPollError, _CLOSED):
                await self._write(source)

    async def _follow(self, source: Source) -> None:
        try:
            with suppress(_CLOSED), closing(source.listen(prefixes=[self._prefix])) as listener:
                async for batch in listener:
                    self._take(batch)
        except AuthError as error:
            self._is_loaded = True
            self._complain(error)

    def _take(self, batch: Batch) -> None:
        notes = {}
        for key, update in batch.changed.items():
            with suppress(msgspec.ValidationError):
                notes[key.removeprefix(self._prefix)] = msgspec.convert(update.value, Note)
        for id in sorted(notes, key=lambda id: notes[id].time):
            if id not in self._unwritten:
                self._set(id, notes[id])
        for id in (key.removeprefix(self._prefix) for key in batch.removed):
            if batch.reset and id in self.notes:  # The state has lost it, and no one deleted it.
                self._change(id, self.notes[id])
            elif id not in self._unwritten:
                self._set(id, None)
        self._is_loaded = True
        self._changed.set()
        self._changed = trio.Event()

    async def _keep_writing(self, source: Source) -> None:
        backoff, has_failed = Backoff(0.2, 30), False
        with suppress(_CLOSED):
            while True:
                await self._to_write.sleep_until()
                try:
                    await self._write(source)
                    backoff.reset()
                    has_failed = False
                except LongPollError as error:
                    if not has_failed:
                        self._complain(error)
                    has_failed = True
                    # Notes that have gone again were most likely never written.
                    self._unwritten = {id: each for id, each in self._unwritten.items() if each}
                    await trio.sleep(backoff.next_delay())
                    self._to_write.ring()

    async def _write(self, source: Source) -> None:
        while self._unwritten:
            batch = dict(islice(self._unwritten.items(), BATCH))
            keyed = {self._prefix + id: note for id, note in batch.items()}
            await source.publish(
                {key: msgspec.to_builtins(note) for key, note in keyed.items() if note},
                remove=[key for key, note in keyed.items() if note is None],
            )
            for id, note in batch.items():
                if self._unwritten[id] is note:
                    del self._unwritten[id]

    def _complain(self, error: Exception) -> None:
        logger.warning(
            "until this gateway can read and write %r, what tenants store through it is found only "
            "through it, and only while it runs: %s",
            self._prefix,
            error,
        )
