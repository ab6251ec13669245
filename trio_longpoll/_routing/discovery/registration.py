"""Keeping a replica's record in a source for as long as the replica lives.

A record can go missing, so a registration must be able to write it again. But a newer replica may
have taken the same id meanwhile, and must not be overwritten. To tell the two cases apart, each
record carries a random mark, in a field that routers ignore. The first write replaces whatever is
there. Every later one is conditional on the key being absent, ours, or that of the predecessor whom
the first write replaced.
"""

import logging
import math
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn, final

import attrs
import trio

from ..._core.arguments import check_seconds
from ..._core.errors import ConflictError, LeaseLostError, SourceUnavailableError
from ..._core.leases.lease import Lease
from ..._core.source import Source, check_source
from ..._core.state.batch import Update
from ..._core.tasks.alarm import Alarm
from ..._core.tasks.backoff import Backoff
from ..._core.tasks.guard import Guard
from ..._core.tasks.nursery import open_hidden_nursery
from ..._wire.values import encode_value
from ..replica import Replica, check_replica, check_service, prefix_of, to_record

logger = logging.getLogger("trio_longpoll.register")

MARK = "registration"


class Registrar:
    """Writes one replica's record under a lease, and writes it again whenever it is lost."""

    _lease: Lease

    def __init__(self, source: Source, service: str, replica: Replica, ttl: float) -> None:
        self._source = source
        self.key = prefix_of(service) + replica.id
        self.replica = self._checked(replica)
        self._ttl = ttl
        #: How long one attempt may take, so that a silent source stalls nothing for good.
        self._timeout = max(ttl, 3)
        self.guard = Guard("registration")
        self._mark = secrets.token_hex(8)
        self._replaceable = [self._mark]
        #: The lease, the snapshot id and the replica of the last write, if known.
        self._written: tuple[Lease, str, Replica] | None = None
        #: The snapshot id of our last write that was answered.
        self.snapshot_id: str | None = None
        self.has_written = trio.Event()
        #: A write that was never answered may have applied all the same.
        self.may_have_written = False
        #: Whether the key held a successor's record when it was last read.
        self.superseded = False
        self._busy = False
        self._writing = trio.Lock()
        #: Rung when the key may no longer hold our record.
        self._may_differ = Alarm()

    async def update(self, fields: Mapping[str, Any]) -> None:
        self.guard.check()
        if "id" in fields:
            raise ValueError(f"the id in {self.key!r} cannot change; register another replica")
        async with self._writing:
            self.guard.check()
            before = self.replica
            self.replica = self._checked(attrs.evolve(before, **fields))
            self._written = None
            try:
                if not await self._try_restore():
                    logger.warning("the update of %r waits for the source", self.key)
            except Exception:
                self.replica = before
                raise
            finally:
                self._may_differ.ring()

    def replace(self, replica: Replica) -> None:
        """Have ``keep`` write another record, as soon as it can."""
        self.replica = replica
        self._may_differ.ring()

    def _checked(self, replica: Replica) -> Replica:
        # The write may be put off until the source is back, too late to tell the caller of a
        # record that JSON cannot hold. So that is checked now.
        encode_value(self.key, to_record(replica))
        return replica

    async def keep(self, wait_for_source: bool, task_status: trio.TaskStatus[None]) -> NoReturn:
        """Take one lease after another, and report the start once the record is first written.

        It may be run again after it was cancelled, and then leaves a successor's record alone.
        """
        backoff = Backoff(self._ttl / 100, self._ttl / 5)
        entered = warned = False
        while True:
            try:
                with trio.move_on_after(self._timeout) as granting:
                    async with self._source.lease(self._ttl) as self._lease:
                        if not entered:
                            await (self._restore() if self.snapshot_id else self._claim())
                            entered = True
                            task_status.started()
                        granting.deadline = math.inf
                        backoff.reset()
                        async with open_hidden_nursery() as nursery:
                            nursery.start_soon(self._watch)
                            nursery.start_soon(self._keep_restored)
                            await self._lease.wait_lost()
                if granting.cancelled_caught:
                    raise SourceUnavailableError(
                        f"{self.key!r} is not registered: no answer in {self._timeout:g} s", True
                    )
            except (SourceUnavailableError, ConflictError, LeaseLostError) as error:
                if not entered and not wait_for_source:
                    raise
                level = logging.DEBUG if entered or warned else logging.WARNING
                logger.log(level, "waiting for the source, to register %r: %s", self.key, error)
                warned = True
            await self._pause(backoff.next_delay())

    async def _pause(self, seconds: float) -> None:
        """Sleep between two leases, and say so if this process is why they do not last.

        A renewal has a third of the ttl and takes a few turns of the scheduler, so it fails if
        tasks hold the loop for long. That looks like a fault of the source. Only the program can
        cure it: a longer lease would break the promise of ``ttl``, and renewals from a thread
        would keep a replica listed whose loop has hung for good.
        """
        due = trio.current_time() + seconds
        await trio.sleep_until(due)
        late = trio.current_time() - due
        was_busy, self._busy = self._busy, late > self._ttl / 6
        if self._busy and not was_busy:
            logger.warning(
                "this process is too busy to keep %r listed: its tasks run %.1f s late. Move "
                "blocking work to threads, or raise both ttl and the source's timeout to %.0f s",
                self.key,
                late,
                math.ceil(20 * late),
            )

    async def _claim(self) -> None:
        if (predecessor := mark_of(await self._read())) is not None:
            self._replaceable.append(predecessor)
        self.may_have_written = True
        await self._write(None)

    async def _watch(self) -> None:
        with self._source.listen(self.key) as listener:
            async for _ in listener:
                self._may_differ.ring()

    async def _keep_restored(self) -> NoReturn:
        backoff = Backoff(self._ttl / 100, self._ttl / 5)
        while True:
            async with self._writing:
                self._may_differ.clear()
                restored = await self._try_restore()
            if restored:
                backoff.reset()
                await self._may_differ.sleep_until()
            else:
                await trio.sleep(backoff.next_delay())

    async def _try_restore(self) -> bool:
        """Like ``_restore``, but return False if it must be tried again later."""
        with (
            trio.move_on_after(self._timeout),
            suppress(SourceUnavailableError, ConflictError, LeaseLostError),
        ):
            if await self._restore():
                logger.info("%r is listed again", self.key)
            return True
        return False

    async def _restore(self) -> bool:
        """Make the key hold our record, unless it holds a successor's. Say if it was missing."""
        found = await self._read()
        superseded = found is not None and mark_of(found) not in self._replaceable
        if superseded and not self.superseded:
            logger.warning("%r was written by a successor, and is left to it", self.key)
        self.superseded = superseded
        snapshot_id = None if found is None else found.snapshot_id
        # The mark does not prove that the record is intact. A copy that someone has edited
        # keeps the mark, but is not under our lease, and would outlive us.
        intact = self._written == (self._lease, snapshot_id, self.replica)
        if not superseded and not intact:
            await self._write({self.key: snapshot_id})
        return found is None

    async def remove_leftover(self) -> bool:
        """After ``keep`` has ended, remove our record if it is still there, and say if it was.

        Ending the lease removes it, but that is given up if the source is slow.
        """
        found = await self._read()
        if found is None or mark_of(found) != self._mark:
            return False
        with suppress(ConflictError):
            await self._source.publish(remove=[self.key], expect={self.key: found.snapshot_id})
        return True

    async def _read(self) -> Update | None:
        return (await self._source.get(self.key)).changed.get(self.key)

    async def _write(self, expect: Mapping[str, str | None] | None) -> None:
        lease, replica = self._lease, self.replica
        record = to_record(replica) | {MARK: self._mark}
        snapshot_id = await self._source.publish({self.key: record}, lease=lease, expect=expect)
        self._written, self.snapshot_id = (lease, snapshot_id, replica), snapshot_id
        self.has_written.set()


@final
class Registration:
    """A replica's place in a service, made by :func:`register`."""

    def __init__(self, registrar: Registrar) -> None:
        self._registrar = registrar

    def __repr__(self) -> str:
        return f"<trio_longpoll.Registration of {self._registrar.key!r}>"

    @property
    def replica(self) -> Replica:
        """The replica, with every update so far."""
        return self._registrar.replica

    async def update(self, **fields: Any) -> None:
        """Change fields of the replica, such as ``models`` or ``max_ongoing_requests``.

        It returns once the change is published. If the source is unavailable it returns too, and
        the change is published when the source is back. A cancelled call applies wholly or not at
        all; :attr:`replica` tells which.

        Raises:
            TypeError, ValueError: A field is unknown, is the ``id``, or has a bad value.
            LimitError: The record is too large for the source.
        """
        await self._registrar.update(fields)


def mark_of(found: Update | None) -> Any:
    return found.value.get(MARK) if found and isinstance(found.value, Mapping) else None


@asynccontextmanager
async def register(
    source: Source,
    service: str,
    replica: Replica,
    *,
    ttl: float = 10,
    wait_for_source: bool = False,
) -> AsyncIterator[Registration]:
    """List a replica in a service, under a lease, for the length of an ``async with`` block.

    Entering publishes the record, over any that has the same id. From then on the registration
    rides out an unavailable source, and puts the record back whenever it is missing or edited, but
    never over a successor's. Leaving the block, by cancellation too, removes it.

    Args:
        ttl: How many seconds the record outlives a process that dies or is cut off.
        wait_for_source: If the source cannot be reached on entering, log a warning and keep
            trying until it can, or until cancelled. Programs can then start in any order.

    Raises:
        SourceUnavailableError: On entering only, and not with ``wait_for_source``: the source
            cannot be reached.
        AuthError: The credentials do not allow writing, or no longer do.
    """
    registrar = Registrar(
        check_source(source),
        check_service(service),
        check_replica(replica),
        check_seconds(ttl, "ttl"),
    )
    async with open_hidden_nursery() as nursery:
        try:
            await nursery.start(registrar.keep, wait_for_source)
            yield Registration(registrar)
        finally:
            registrar.guard.closed = True
