"""The feed: one watch that keeps the copy up to date, and the checks beside it.

A watch is silent both when nothing changes and when it is dead. And revisions move with every
write to the cluster, so a server that started later, or a reply to a write, can name a revision
that our watch will never reach. One check settles both: ask etcd whether the namespace is still
as we have it. If so, move to etcd's revision; if not, an event must still come on the watch.

etcd's progress requests would be cheaper, but in older releases their answer can overtake events,
and over HTTP/1.1 they cannot be sent once the watch has begun.

While the watch was down, etcd may have been restored from a backup and written to since, so that
its revisions look right and mean something else. So a new watch counts only once etcd's keys, at
the copy's revision, have been found equal to the copy. If they differ, the epoch is ended.
"""

import logging
from collections.abc import Callable, Collection
from contextlib import closing, suppress

import trio

from ..._core.errors import AuthError, LimitError, SourceUnavailableError
from ..._core.listening.hub import Demand, Hub
from ..._core.listening.topics import Name
from ..._core.tasks.alarm import Alarm
from ..._core.tasks.backoff import Backoff
from ..._core.tasks.nursery import open_hidden_nursery
from ..errors import StoreError
from .cluster import Cluster, EtcdMember, Watch
from .copy import Copy
from .expiry import find_expired
from .namespace import Head, Namespace
from .replies import CompactedError, WatchEvent
from .watchdog import Watchdog

logger = logging.getLogger("trio_longpoll.etcd")

#: How long the watch may be silent before it is checked.
QUIET_SECONDS = 2.0
#: A check that a caller asks for waits this long, since the watch usually brings the revision by
#: itself. The wait also bounds how many checks callers can cause.
HEAD_START_SECONDS = 0.02


class StartOverError(Exception):
    """The copy cannot be continued."""


class EtcdFeed(Demand):
    """Keeps the copy up to date, and holds reads back until it has the source's own writes."""

    def __init__(self, hub: Hub, cluster: Cluster, namespace: Namespace) -> None:
        self.copy = Copy(hub, namespace)
        self.watchdog = Watchdog(hub)
        self._hub = hub
        self._changes = hub.changes
        self._cluster = cluster
        self._namespace = namespace
        #: The read barrier: the newest revision in a reply to our writes. Reads wait for it.
        self._floor = 0
        self._check_wanted = False
        self._check_alarm = Alarm()
        self._progress = trio.lowlevel.ParkingLot()
        self._lost = False
        self._backoff = Backoff(0.1, 2)
        self._retry_alarm = Alarm()
        #: Whether events from the watch are on their way into the copy.
        self._applying = False
        #: Every change that etcd made before this time is in the copy.
        self._complete_at = 0.0
        #: An epoch in which etcd was caught repeating a revision.
        self._repeating = ""
        #: Whether the copy was read so lately that the next watch need not compare it with etcd.
        self._just_loaded = False

    # For listeners and writers

    def read_barrier(self, names: Collection[Name], *, refresh: bool) -> int:
        if refresh:
            self.check_soon()
        return self._floor

    def is_ready(self, names: Collection[Name], read_barrier: int) -> bool:
        # A new epoch resets the floor, which frees the readers that wait for a revision of the old.
        return min(read_barrier, self._floor) <= self._changes.position

    def check_soon(self) -> None:
        self._check_wanted = True
        self._check_alarm.ring_at(trio.current_time() + HEAD_START_SECONDS)

    def newest_revision(self) -> int:
        return max(self._changes.position, self._floor)

    def note_repeat(self, epoch: str) -> None:
        """A write has got a revision that its epoch had before, so etcd has been restored.

        This is remembered, since later writes may take etcd past our revision before the check.
        """
        self._repeating = epoch
        self.check_soon()

    async def catch_up(self, epoch: str, revision: int, seconds: float) -> None:
        """Hold new readers back until the copy has a revision, and wait a while for that."""
        self._retry_alarm.ring()  # etcd has just answered, so a lost watch need not wait.
        old_epoch = self._changes.epoch
        if epoch == old_epoch != self._repeating:
            self._floor = max(self._floor, revision)
            await self._wait_until(lambda: self.is_ready((), revision), seconds)
        else:
            self.check_soon()
            await self._wait_until(lambda: self._changes.epoch != old_epoch, seconds)

    async def wait_for_new_marker(self, marker: bytes) -> None:
        self.check_soon()
        timeout = self._cluster.failover.timeout
        renewed = await self._wait_until(lambda: self.copy.marker != marker, timeout)
        self._hub.check()
        if not renewed:
            raise SourceUnavailableError(
                f"the marker of {self._namespace.name!r} has changed in etcd, and the namespace "
                "has not been read anew yet"
            )

    async def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        with trio.move_on_after(seconds):
            while not (condition() or self._hub.failure or self._hub.guard.closed):
                await self._progress.park()
        return condition()

    # Following

    async def load(self) -> None:
        """Replace the copy with the state that etcd has now."""
        while True:
            started = trio.current_time()
            with suppress(CompactedError):
                head = await self._namespace.read_head()
                found = await self._namespace.read_keys(head.revision)
                if not found or found[0].value != head.marker:
                    continue
                same_epoch = head.epoch == self._changes.epoch
                if await self._namespace.was_restored(found[0]) or (
                    same_epoch and await self.copy.is_contradicted_by(found)
                ):
                    await self._namespace.end_epoch(head.marker)
                else:
                    break
        since, recent = await self._namespace.read_recent_history(found, head.revision)
        old_epoch = self._changes.epoch
        await self.copy.replace(head, found, since, recent)
        self._complete_at = started
        self._just_loaded = True
        if head.epoch != old_epoch:
            self._floor = 0
            self._hub.wake_waiting()
        self._progress.unpark_all()

    async def run(self) -> None:
        start_over = refused = False
        try:
            while True:
                try:
                    if start_over:
                        await self.load()
                        start_over = False
                    await self._follow()
                except StartOverError as reason:
                    logger.warning("reading %r anew: %s", self._namespace.name, reason)
                    self.watchdog.doubt(f"reading etcd's {self._namespace.name!r} anew: {reason}")
                    start_over = True
                except (SourceUnavailableError, AuthError) as error:
                    # The user was good when the source opened, so a refusal may pass too.
                    refused, was_refused = isinstance(error, AuthError), refused
                    news = not self._lost or (refused and not was_refused)
                    level = logging.WARNING if news else logging.DEBUG
                    logger.log(level, "lost the watch on %r: %s", self._namespace.name, error)
                    self.watchdog.doubt(str(error))
                    self._lost = True
                self._retry_alarm.clear()
                await self._retry_alarm.sleep_until(
                    trio.current_time() + self._backoff.next_delay()
                )
        except StoreError as error:
            self._hub.fail(error)
        finally:
            self._progress.unpark_all()

    async def _follow(self) -> None:
        self.watchdog.await_answer("etcd does not answer")
        trusted, self._just_loaded = self._just_loaded, False
        await self._read_head(None)
        # Start at the last revision that we have, not at the next. If the next is a deletion, and
        # etcd was compacted at it, some releases accept a watch from there but omit the deletion.
        request = {**self._namespace.everything, "start_revision": self.copy.watched}
        try:
            with closing(await self._cluster.watch(request)) as watch:
                if not trusted:
                    await self._compare_with_etcd()
                await self._apply_from(watch)
        except CompactedError as error:
            if error.oldest > self._changes.position:
                raise StartOverError(error) from None
            self.copy.watched = error.oldest
        except LimitError:
            raise StartOverError("the changes are too large for etcd's gateway") from None

    async def _compare_with_etcd(self) -> None:
        try:
            found = await self._namespace.read_keys(self._changes.position)
        except CompactedError as error:
            raise StartOverError(error) from None
        if len(found) != self.copy.count() or await self.copy.is_contradicted_by(found):
            await self._namespace.end_epoch(self.copy.marker)
            raise StartOverError("etcd was restored from a backup")

    async def _apply_from(self, watch: Watch) -> None:
        if self._lost:
            logger.info("watching %r again, on %s", self._namespace.name, watch.member)
            self._hub.reconnects += 1
            self._lost = False
            self.check_soon()  # The source stays stale until the new watch has caught up.
        else:
            self.watchdog.clear()
        try:
            async with open_hidden_nursery() as nursery:
                nursery.start_soon(self._keep_checking, watch)
                while True:
                    await self._apply((await watch.receive()).events, watch.member)
        except SourceUnavailableError:
            self._cluster.failover.pass_over(watch.member)
            raise

    async def _apply(self, events: list[WatchEvent], member: EtcdMember) -> None:
        self._applying = True
        try:
            steps, marker_changed = await self.copy.plan(events)
            expired = set()
            if removals := [each for step in steps for each in step.removals]:
                expired = await find_expired(self._cluster, member, removals, self._complete_at)
            await self.copy.apply(steps, expired)
        finally:
            self._applying = False
            self._progress.unpark_all()
        if marker_changed:
            raise StartOverError("its marker has changed")

    async def _read_head(self, member: EtcdMember | None) -> Head:
        """Read where the namespace stands, and make sure that the copy leads there."""
        known = self.newest_revision()
        head = await self._namespace.read_head(member)
        if head.epoch != self._changes.epoch:
            raise StartOverError("its marker or its cluster has changed")
        if head.revision < known or head.epoch == self._repeating:
            await self._namespace.end_epoch(head.marker)
            raise StartOverError(f"etcd has gone back to before revision {known}")
        return head

    # Checking

    async def _keep_checking(self, watch: Watch) -> None:
        """Make sure, every few seconds, that the member answers and the watch keeps up."""
        silent = f"{watch.member} does not answer"
        # The revision that etcd had at the last check, and the time at which that check began.
        owed, owed_at = 0, self._complete_at
        full_check_due = 0.0
        while True:
            position = self._changes.position
            await self._check_alarm.sleep_until(trio.current_time() + QUIET_SECONDS)
            wanted, self._check_wanted = self._check_wanted, False
            if not wanted:
                self._backoff.reset()
            if caught_up := self._changes.position >= owed:
                self._complete_at = max(self._complete_at, owed_at)
            # A watch that is bringing changes on time has proved itself, and needs no full check.
            proven = caught_up and self._changes.position != position

            owed_at = trio.current_time()
            self.watchdog.await_answer(silent)
            owed = (await self._read_head(watch.member)).revision
            wanted |= not self.is_ready((), self._floor)
            if wanted or (owed_at >= full_check_due and not proven):
                await self._reach(owed, watch)
                # etcd reads the whole namespace for that, which must be a small part of its work.
                now = trio.current_time()
                full_check_due = now + min(20 * (now - owed_at), 10)
            self.watchdog.clear()

    async def _reach(self, revision: int, watch: Watch) -> None:
        """Bring the copy to a revision that etcd has had, or raise."""
        while (position := self._changes.position) < revision:
            if not self._applying and (now := await self._unchanged_until(watch.member)):
                if self._changes.position == position and not self._applying:
                    self.copy.advance(now)
                    self._progress.unpark_all()
                continue
            self.watchdog.doubt(f"the watch on {watch.member} is behind")
            while self._changes.position == position:
                heard = watch.bytes_received
                with trio.move_on_after(self._cluster.failover.patience):
                    await self._progress.park()
                    break
                if watch.bytes_received == heard and not self._applying:
                    raise SourceUnavailableError(f"{watch.member} has stopped sending changes")
            await trio.sleep(HEAD_START_SECONDS)

    async def _unchanged_until(self, member: EtcdMember) -> int | None:
        """etcd's revision, if no key is newer than the copy and none is missing."""
        everything = self._namespace.everything
        count = self.copy.count()
        none_newer = {"target": "MOD", "result": "LESS", "mod_revision": self._changes.position + 1}
        transaction = {
            "compare": [{**everything, **none_newer}],
            "success": [{"request_range": {**everything, "count_only": True}}],
        }
        reply = await self._cluster.call("kv/txn", transaction, only=member)
        if reply.succeeded and reply.responses[0]["response_range"].count == count:
            return reply.header.revision
        return None
