"""A client's last state, on disk.

The file has two lines of JSON: a header with the format, its version and the SHA-256 of the second
line, and then the state, with the last good values of the keys that followers read. The file's
modification time is when that state was last known to be current.
"""

import logging
import os
import tempfile
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import asdict

from .._core.errors import LimitError
from .._core.listening.hub import Hub
from .._core.listening.last_good import LastGood
from .._core.listening.mirror import mirror
from .._core.listening.topics import names_of
from .._core.state.batch import NO_KEYS, Batch
from .._core.state.snapshots import parse_id
from .._core.tasks.slices import in_slices, run_sliced
from .._wire.batches import RawUpdate, updates_of
from .._wire.messages import Names
from .._wire.values import BadJSONError, decode, decode_sliced, encode, encode_changed
from .interest import Interest

logger = logging.getLogger("trio_longpoll.cache")

FORMAT = "trio-longpoll-cache"
VERSION = 2

#: The least time between two writes.
WRITE_SECONDS = 1.0
#: While nothing changes, the file's time is brought up to date this often.
TOUCH_SECONDS = 60.0


class CacheHeader(Struct):
    format: str
    version: int
    sha256: str = ""


class GoodValue(Struct):
    key: str
    reader: str
    value: Any


class CacheBody(Struct):
    snapshot_id: str
    keys: list[str]
    prefixes: list[str]
    state: dict[str, RawUpdate]
    #: Version 1 lacks this.
    last_good: list[GoodValue] | None = None


def _checked_body(data: bytes) -> bytes:
    """Check a file's first line, and return its second."""
    first, _, body = data.partition(b"\n")
    header: CacheHeader = decode(first, CacheHeader)
    if header.format != FORMAT:
        raise BadJSONError("it is not a trio-longpoll cache")
    if not 1 <= header.version <= VERSION:
        raise BadJSONError(
            f"it has format version {header.version}, and this release reads up to {VERSION}"
        )
    body = body.rstrip(b"\r\n")
    if sha256(body).hexdigest() != header.sha256:
        raise BadJSONError("its checksum is wrong")
    return body


class Cache:
    """Loads the mirror from a file at the start, and saves it there after each change."""

    def __init__(self, path: str | os.PathLike[str], hub: Hub, interest: Interest) -> None:
        self._path = Path(path).absolute()
        self._hub = hub
        self._interest = interest
        self._outdated = trio.Event()
        self._failing = False
        self._last_good = hub.last_good = LastGood(self._note_change)
        interest.on_change = self._note_change

    async def load(self) -> None:
        try:
            if (body := await trio.to_thread.run_sync(self._read)) is None:
                return
            saved: CacheBody = await decode_sliced(body, CacheBody)
            state = await updates_of(saved.state, keep_bytes=False)
            if not parse_id(saved.snapshot_id)[0]:
                raise BadJSONError("its snapshot id is malformed")
            if "" in saved.keys:  # Every server would refuse the feed.
                raise BadJSONError("a key must not be empty")
        except (BadJSONError, LimitError) as error:
            await trio.to_thread.run_sync(self._set_aside, error)
            return
        await mirror(self._hub, Batch(state, NO_KEYS, saved.snapshot_id))
        with suppress(OSError):
            age = time.time() - (await trio.Path(self._path).stat()).st_mtime
            self._hub.freshness.mark_stale(self._hub.freshness.reason or "", max(0, age))
        self._interest.restore(names_of(saved.keys, saved.prefixes))
        last_good = saved.last_good
        if last_good is None:  # Any value of a watched key may be the last good one.
            last_good = [GoodValue(key, "", state[key].value) for key in saved.keys if key in state]
        for each in last_good:
            self._last_good.remember(each.key, each.reader, each.value)

    def _note_change(self) -> None:
        self._outdated.set()

    async def keep_saved(self) -> None:
        """Save after each change, and once more when cancelled."""
        try:
            while True:
                with trio.move_on_after(TOUCH_SECONDS):
                    await self._outdated.wait()
                await self._save()
                await trio.sleep(WRITE_SECONDS)
        finally:
            await self._save()

    async def _save(self) -> None:
        try:
            with trio.CancelScope(shield=True):
                if self._outdated.is_set():
                    await trio.to_thread.run_sync(self._write, await self._encode_body())
                if self._hub.changes.snapshot_id:  # Else the file, if there is one, is not ours.
                    current_at = time.time() - self._hub.freshness.seconds()
                    await trio.to_thread.run_sync(os.utime, self._path, (current_at, current_at))
        except OSError as error:
            if not self._failing:
                logger.error("cannot write the cache %s: %s", self._path, error)
            self._failing = True
            self._outdated.set()
        else:
            self._failing = False

    async def _encode_body(self) -> list[bytes | memoryview]:
        """The file's second line, in parts."""
        await self._hub.settled()
        self._outdated = trio.Event()
        changes, interest = self._hub.changes, self._interest
        snapshot_id, names = changes.snapshot_id, Names.of(interest.mirrored)
        state = changes.updates.copy()
        self._last_good.forget({key for key, *_ in self._last_good if not interest.holds_key(key)})
        last_good = [GoodValue(*each) for each in self._last_good]
        if interest.is_dropping:
            keys, prefixes = set(names.keys), tuple(names.prefixes)
            async for part in in_slices(list(state)):
                for key in part:
                    if key not in keys and not key.startswith(prefixes):
                        del state[key]
        start = encode({"snapshot_id": snapshot_id, **asdict(names), "last_good": last_good})
        return [start[:-1], b',"state":', *await run_sliced(encode_changed(state)), b"}"]

    # On a worker thread

    def _read(self) -> bytes | None:
        try:
            return _checked_body(self._path.read_bytes())
        except FileNotFoundError:
            pass
        except IsADirectoryError:
            raise ValueError(f"cache must name a file, and {self._path} is a directory") from None
        except OSError as error:
            logger.warning("ignoring the cache %s: %s", self._path, error)
        return None

    def _set_aside(self, error: Exception) -> None:
        """It may be someone's file, named by mistake, so it must not be written over."""
        aside = self._path.with_name(self._path.name + ".bad")
        logger.warning("ignoring the cache %s, now at %s: %s", self._path, aside.name, error)
        with suppress(OSError):
            if self._path.is_file():
                self._path.replace(aside)

    def _write(self, body: list[bytes | memoryview]) -> None:
        if self._path.exists() and not self._path.is_file():
            raise OSError("it is not a regular file")
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        checksum = sha256()
        for part in body:
            checksum.update(part)
        header = encode(CacheHeader(FORMAT, VERSION, checksum.hexdigest()))
        # mkstemp makes the file readable by its owner alone.
        descriptor, draft = tempfile.mkstemp(dir=self._path.parent, prefix=f".{self._path.name}.")
        try:
            with open(descriptor, "wb") as file:
                file.writelines([header, b"\n", *body, b"\n"])
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, self._path)
        except BaseException:
            os.unlink(draft)
            raise
