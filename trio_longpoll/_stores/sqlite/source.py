"""The source whose state lives in a SQLite file."""

import logging
import os
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import final

import attrs
import trio

from ..._core.backend import Backend
from ..._core.errors import (
    ConflictError,
    LeaseLostError,
    LongPollError,
    SourceUnavailableError,
    lease_lost,
)
from ..._core.history import check_history, forgotten, no_history
from ..._core.leases.table import LeaseTable
from ..._core.listening.mirror import mirror
from ..._core.publish import Publish
from ..._core.source import Source
from ..._core.tasks.backoff import Backoff
from ..._core.tasks.slices import SLICE, Steps, in_slices, run_sliced
from ..._wire.values import encode_sliced
from ..errors import StoreError
from .file import File, LockedError
from .group import Group

logger = logging.getLogger("trio_longpoll.sqlite")

#: A publish with more JSON than this, or with more than a slice of keys, gets a commit of its own.
LARGE_BYTES = 1024 * 1024

#: Adds a request to a group, and gives its snapshot id: at once, or as the result of long work.
Join = Callable[[Group], str | Steps[str]]


@attrs.define(eq=False)
class QueuedWrite:
    """A request that waits for the disk, and its outcome."""

    join: Join
    task: trio.lowlevel.Task
    large: bool
    outcome: str | Exception = ""


@final
class SQLiteBackend(Backend):
    """Writes to the file by group commit, and to its hub afterwards.

    One task writes. Whatever is asked for while it waits on the disk makes its next commit.
    """

    expires_leases = True

    def __init__(self, file: File) -> None:
        super().__init__("SQLite source")
        self._file = file
        self._leases = LeaseTable()
        #: Leases whose time is up, until the file has that too.
        self._expired: set[str] = set()
        self._queue: dict[QueuedWrite, None] = {}
        self._large_is_due = self._writes_fail = False
        self._idle_writer = trio.lowlevel.ParkingLot()
        # The application's threads, which fill trio's default limiter, must not hold up the disk.
        self._in_thread = partial(trio.to_thread.run_sync, limiter=trio.CapacityLimiter(1))

    async def publish(self, publish: Publish) -> str:
        values = publish.encoded or await encode_sliced(publish.updates)
        keys = len(values) + len(publish.remove) + len(publish.expect)
        large = keys > SLICE or sum(map(len, values.values())) > LARGE_BYTES
        return await self._request(lambda group: group.publish(publish, values), large)

    async def grant(self, ttl: float) -> tuple[str, float]:
        lease_id = secrets.token_hex(12)
        await self._request(lambda group: group.grant(lease_id, ttl))
        return lease_id, ttl

    async def renew(self, lease_id: str) -> float:
        # The file holds no deadlines: every opening gives each lease a whole ttl.
        await trio.lowlevel.checkpoint()
        if lease_id in self._expired:
            raise lease_lost(lease_id)
        return self._leases.renew(lease_id)

    async def revoke(self, lease_id: str) -> str:
        return await self._request(lambda group: group.end(lease_id, expired=False))

    async def forget(self, key: str, author: str | None, message: str) -> None:
        if self.journal is None:
            raise no_history()
        # It is large work, and alone in its commit, so no publish shares the wait or the outcome.
        await self._request(lambda group: group.forget(key, forgotten(author, message)), True)

    def is_leased(self, key: str) -> bool:
        return key in self._leases.owners

    def count_leases(self) -> int:
        return len(self._leases)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        try:
            await self._load()
            async with self.running() as nursery:
                nursery.start_soon(self._write_requests)
                nursery.start_soon(self._expire_leases, nursery)
                yield
        finally:
            with trio.CancelScope(shield=True):
                await self._in_thread(self._file.close)

    async def _load(self) -> None:
        contents = await self._in_thread(self._file.open)
        await mirror(self.hub, contents.state, contents.history)
        self.hub.publishes = 0
        self.journal = contents.journal
        async for leases in in_slices(contents.leases.items()):
            for lease_id, (ttl, keys) in leases:
                self._leases.grant(ttl, lease_id)
                async for part in in_slices(keys):
                    self._leases.assign(part, lease_id)

    # Writing

    @trio.lowlevel.enable_ki_protection
    async def _request(self, join: Join, large: bool = False) -> str:
        self.hub.guard.check()
        request = QueuedWrite(join, trio.lowlevel.current_task(), large)
        self._queue[request] = None
        if self._idle_writer:
            self._idle_writer.unpark()

        def withdraw(_: object) -> trio.lowlevel.Abort:
            if request not in self._queue:  # The disk has it: the caller must hear the outcome.
                return trio.lowlevel.Abort.FAILED
            del self._queue[request]
            return trio.lowlevel.Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(withdraw)
        if isinstance(request.outcome, Exception):
            raise self.hub.raising(request.outcome)
        return request.outcome

    @trio.lowlevel.enable_ki_protection
    async def _write_requests(self) -> None:
        requests: list[QueuedWrite] = []
        try:
            while True:
                if not self._queue:
                    await self._idle_writer.park()
                # Yield once, so that all the callers that the last commit woke can join this one.
                await trio.lowlevel.checkpoint()
                requests = self._take_requests()
                with trio.CancelScope(shield=True):
                    await self._commit(requests)
                while requests:
                    trio.lowlevel.reschedule(requests.pop().task)
        finally:
            self.hub.guard.closed = True
            for request in (*requests, *self._queue):
                request.outcome = self.hub.guard.closed_error()
                trio.lowlevel.reschedule(request.task)
            self._queue.clear()

    def _take_requests(self) -> list[QueuedWrite]:
        """Take all the small requests, or the oldest large one. The two kinds take turns.

        A commit holds up every write behind it, so a small one must not wait for many large ones.
        """
        small = [request for request in self._queue if not request.large]
        if len(small) == len(self._queue):
            self._queue, self._large_is_due = {}, False
            return small
        take_large = self._large_is_due or not small
        taken = [next(each for each in self._queue if each.large)] if take_large else small
        for request in taken:
            del self._queue[request]
        self._large_is_due = not take_large
        return taken

    async def _commit(self, requests: Sequence[QueuedWrite]) -> None:
        group = Group(self.hub, self._leases, self._expired, self.journal)
        for request in requests:
            try:
                joined = request.join(group)
                request.outcome = joined if isinstance(joined, str) else await run_sliced(joined)
            except (ConflictError, LeaseLostError) as error:
                request.outcome = error.with_traceback(None)
        if group.is_empty():
            return
        try:
            await self._in_thread(self._file.write, group)
        except LongPollError as error:
            if isinstance(error, SourceUnavailableError) and not self._writes_fail:
                self._writes_fail = True
                logger.warning("%s", error)
            await self._fail(requests, error)
        else:
            if self._writes_fail:
                self._writes_fail = False
                logger.info("%s takes writes again", self._file.path)
            await group.apply()
            for lease_id in group.ended:
                self._expired.discard(lease_id)
                self.lease_ended(lease_id)
            if group.forgotten:
                try:
                    await self._in_thread(self._file.scrub)
                except SourceUnavailableError as error:
                    await self._fail(requests, error)

    async def _fail(self, requests: Sequence[QueuedWrite], error: LongPollError) -> None:
        if isinstance(error, StoreError):
            self.hub.fail(error)
        elif len(requests) > 1 and not (
            isinstance(error, LockedError) or getattr(error, "maybe_applied", False)
        ):
            # One of them may be too large for what is left of the disk, and the others not.
            await self._commit(requests[: len(requests) // 2])
            await self._commit(requests[len(requests) // 2 :])
            return
        for request in requests:
            request.outcome = error

    # Leases

    async def _expire_leases(self, nursery: trio.Nursery) -> None:
        while True:
            lease_id = await self._leases.next_expired()
            self._expired.add(lease_id)
            self.lease_ended(lease_id)
            nursery.start_soon(self._remove_expired, lease_id)

    async def _remove_expired(self, lease_id: str) -> None:
        backoff = Backoff(0.1, 5)
        warned = False
        while True:
            try:
                await self._request(lambda group: group.end(lease_id, expired=True))
                return
            except (LeaseLostError, StoreError, trio.ClosedResourceError):
                return
            except SourceUnavailableError as error:
                if not warned:
                    logger.warning("the keys of expired lease %s stay for now: %s", lease_id, error)
                    warned = True
            await trio.sleep(backoff.next_delay())


@asynccontextmanager
async def open_sqlite(
    path: str | os.PathLike[str], *, history: bool | int = True
) -> AsyncIterator[Source]:
    """Open a :class:`Source` that keeps its state in a file, for an ``async with`` block.

    ``publish`` returns once the change is on disk, and listeners see nothing that is not. Values
    are JSON. Keys, snapshot ids and leases all continue at the next opening.

    A publish can be cancelled until its commit begins; from then on it waits for the disk and
    returns. So one that raises :exc:`trio.Cancelled` has changed nothing.

    Args:
        path: The file, on a local disk. If absent, it is made, readable by its owner alone.
        history: How many publishes :meth:`~Source.history` keeps: 1,000 if true, none if false.

    Raises:
        StoreError: The file is in use, not ours, damaged or of a newer format, or the disk is full.
        OSError: The file cannot be made.
    """
    if os.fspath(path) in ("", ":memory:"):
        raise ValueError(f"path must name a file, not {path!r}; open_host keeps state in memory")
    backend = SQLiteBackend(File(Path(path), check_history(history)))
    async with backend.opened():
        yield Source(backend)
