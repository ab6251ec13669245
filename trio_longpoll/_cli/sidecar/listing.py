"""Keeping a server listed while it runs, and waiting for routers to let go of it when it stops.

Only a router's own word counts as letting go: a report that does not use the replica, written when
the router knew of it, or the removal of its report as it closes. A report that is late, lost or
unreadable says nothing, and its router is waited for.
"""

import logging
import math
from argparse import Namespace
from contextlib import suppress
from functools import partial

import attrs
import trio

from ..._core.errors import AuthError, LimitError, LongPollError, SourceUnavailableError
from ..._core.source import Source
from ..._core.state.batch import Batch
from ..._core.state.snapshots import parse_id
from ..._core.tasks.nursery import open_hidden_nursery
from ..._routing.discovery.registration import Registrar
from ..._routing.operating.reports import TTL as REPORT_TTL
from ..._routing.operating.reports import fingerprint, read_report, reports_prefix
from ..._routing.replica import Replica
from ..connecting import connect
from .checks import Checker

logger = logging.getLogger("trio_longpoll.register")

#: How often to look again while no report changes. Time passes, and a relay may catch up.
LOOK_SECONDS = 0.1

_CANNOT_TELL = (
    "cannot tell whether routers still use the server, so it runs on for all of --drain-timeout; "
    "for a prompt stop, let the token read %r: %s"
)


class ServerListing:
    """A server's registration, and what is known of when routers could see it."""

    def __init__(self, source: Source, service: str, replica: Replica, ttl: float) -> None:
        self._source = source
        self.service = service
        self.replica = replica
        self._ttl = ttl
        self._registrar = Registrar(source, service, replica, ttl)
        self._unlisted_at = -math.inf
        self._refused = False
        #: When the source last lost keys. Infinite if it was out of reach as ``follow`` ended.
        self._disturbed_at = -math.inf

    async def follow(self, checker: Checker) -> None:
        """List the server once it is well. Cancel this to unlist it, and then ``drain``."""
        await checker.wait_until_well()
        # Other tasks write, so that a slow source delays no check, nor a slow check a write.
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(self._watch_for_losses)
            nursery.start_soon(self._stay_listed)
            while True:
                trouble = await checker.wait_until_sick()
                logger.warning("the check fails, so %r is unhealthy: %s", self.replica.id, trouble)
                self._registrar.replace(attrs.evolve(self.replica, unhealthy=trouble[:200]))
                await checker.wait_until_well()
                logger.info("the check passes, so %r is healthy again", self.replica.id)
                self._registrar.replace(self.replica)

    async def confirm_removal(self) -> bool:
        """See that the record is gone, and log and return whether it is.

        Ending its lease should have removed it, but that is given up if the source is slow.
        """
        if not self._registrar.may_have_written:
            return True
        try:
            if await self._registrar.remove_leftover():
                self._unlisted_at = trio.current_time()
        except (AuthError, SourceUnavailableError) as error:
            message = "could not unlist %r, so it may stay listed for %g s (--ttl): %s"
            logger.warning(message, self.replica.id, self._ttl, error)
            return False
        logger.info("unlisted %r", self.replica.id)
        return True

    async def drain(self, options: Namespace, exited: trio.Event) -> None:
        """Wait until routers have let go of the unlisted server, or until it has ended anyway."""

        async def cancel_at_exit() -> None:
            await exited.wait()
            nursery.cancel_scope.cancel()

        if not await self.confirm_removal():
            self._disturbed_at = math.inf
        registrar = self._registrar
        is_answered = registrar.snapshot_id is not None
        may_be_known = is_answered or (registrar.may_have_written and not self._refused)
        heard_at = self._unlisted_at + options.drain_delay
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(cancel_at_exit)
            if not may_be_known or not options.drain_timeout:
                await trio.sleep_until(heard_at)
                return
            # A source that has lost our record may have lost routers' reports too.
            patience = min(REPORT_TTL, self._disturbed_at + REPORT_TTL - trio.current_time())
            # Reports are judged by the snapshot id of a listing, so one must have been answered.
            if patience > 0 or not is_answered:
                nursery.start_soon(self._turn_routers_away)
            routers = RouterWatch(self.service, self.replica)
            with trio.move_on_at(max(heard_at, trio.current_time()) + options.drain_timeout):
                await registrar.has_written.wait()
                routers.listed_at = registrar.snapshot_id or ""
                await routers.wait_until_done(options, heard_at, patience)
                return
            message = "giving up after %g s (--drain-timeout): %s"
            logger.warning(message, options.drain_timeout, routers.doubts())

    async def _turn_routers_away(self) -> None:
        """List the server with no weight, as soon as the source answers and until cancelled.

        Routers go on calling a replica whose record was lost, and a record that is lost cannot be
        removed. This is the way to tell them that the server is going.
        """
        self._registrar.replica = attrs.evolve(self.replica, weight=0)
        with suppress(LongPollError):
            await self._registrar.keep(True, trio.TASK_STATUS_IGNORED)

    async def _stay_listed(self) -> None:
        replica = self.replica
        try:
            async with open_hidden_nursery() as nursery:
                await nursery.start(partial(self._registrar.keep, wait_for_source=True))
                if not self._registrar.superseded:
                    logger.info("listed %r in %r, at %s", replica.id, self.service, replica.address)
                await trio.sleep_forever()
        except (AuthError, LimitError):
            self._refused = True
            raise
        finally:
            # Even a first write that was cut short may have been applied, and seen by routers.
            self._unlisted_at = trio.current_time()

    async def _watch_for_losses(self) -> None:
        with self._source.listen(self._registrar.key) as listener:
            await listener.receive()
            try:
                async for batch in listener:
                    if batch.reset or batch.expired:
                        self._disturbed_at = trio.current_time()
            finally:
                if self._source.statistics().stale_reason is not None:
                    self._disturbed_at = math.inf


@attrs.define
class RouterWatch:
    """Follows routers' reports, to know which of them may still be calling one replica."""

    service: str
    replica: Replica
    #: The snapshot id of the publish that listed the replica.
    listed_at: str = ""
    #: Why each router is waited for, by the key of its report.
    _awaited: dict[str, str] = attrs.field(factory=dict, init=False)
    #: Why there may be routers that we do not know of.
    _blind: str | None = attrs.field(default="the reports cannot be read", init=False)

    def doubts(self) -> str:
        """What is still waited for, in words. Empty if nothing is."""
        prefix = reports_prefix(self.service)
        doubts = [
            f"router {key.removeprefix(prefix)!r} {why}" for key, why in self._awaited.items()
        ]
        return "; ".join(sorted(doubts) + ([self._blind] if self._blind else []))

    async def wait_until_done(self, options: Namespace, not_before: float, patience: float) -> None:
        """Wait until no router uses the replica. The caller limits the time.

        Args:
            not_before: The time by which a router that has only just opened will have reported.
            patience: If reports may have been lost before this call, the seconds that they need to
                come back once the source answers.
        """
        try:
            # A refusal ends a client, and the token need not allow reading reports. So this has a
            # client of its own.
            async with connect(options) as client:
                await self._follow(client, not_before, patience)
        except (AuthError, LimitError) as error:
            logger.warning(_CANNOT_TELL, reports_prefix(self.service), error)
            await trio.sleep_forever()

    async def _follow(self, source: Source, not_before: float, patience: float) -> None:
        complete_at, logged = math.inf, ""
        with source.listen(prefixes=[reports_prefix(self.service)]) as listener:
            while True:
                with trio.move_on_after(LOOK_SECONDS):
                    self._take_in(batch := await listener.receive())
                    now = trio.current_time()
                    if complete_at == math.inf or (batch.reset and now < complete_at):
                        complete_at = now + patience
                if (stale := source.statistics().stale_reason) or complete_at == math.inf:
                    self._blind = f"the reports cannot be read: {stale or 'no answer yet'}"
                elif trio.current_time() < complete_at:
                    self._blind = "the state server may have lost reports"
                else:
                    self._blind = None
                if trio.current_time() >= not_before:
                    if not (doubts := self.doubts()):
                        return
                    if doubts != logged:
                        logger.info("waiting: %s", logged := doubts)

    def _take_in(self, batch: Batch) -> None:
        for key in batch.removed & self._awaited.keys():
            if batch.reset or key in batch.expired:
                self._awaited[key] = "has lost its report"
            else:
                del self._awaited[key]
        for key, update in batch.changed.items():
            if why := self._judge(update.value, batch.snapshot_id):
                self._awaited[key] = why
            else:
                self._awaited.pop(key, None)

    def _judge(self, value: object, present: str) -> str | None:
        """Why a report's router must be waited for, if it must."""
        try:
            report = read_report(value)
        except ValueError:
            return "has a report that cannot be read"
        if fingerprint(self.replica) in report.using:
            return "still uses it"
        epoch, position = parse_id(report.snapshot_id or "")
        listed_in, listed_position = parse_id(self.listed_at)
        # Positions compare only within an epoch, but the present epoch is later than any other.
        knew = position >= listed_position if epoch == listed_in else epoch == parse_id(present)[0]
        return None if knew else "is late with its report"
