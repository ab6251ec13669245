"""Waiting until routers have let go of a replica that is no longer listed.

Only a router's own word counts: a report that does not use the replica, written when the router
knew of it, or the removal of its report as it closes. A report that is late, lost or unreadable
says nothing, and its router is waited for.
"""

import logging
import math
from argparse import Namespace

import attrs
import trio

from ..._core.errors import AuthError, LimitError
from ..._core.source import Source
from ..._core.state.batch import Batch
from ..._core.state.snapshots import parse_id
from ..._core.tasks.nursery import open_hidden_nursery
from ..._routing.operating.reports import TTL as REPORT_TTL
from ..._routing.operating.reports import fingerprint, read_report, reports_prefix
from ..._routing.replica import Replica
from ..connecting import connect
from .listing import ServerListing

logger = logging.getLogger("trio_longpoll.register")

#: How often to look again while no report changes. Time passes, and a relay may catch up.
LOOK_SECONDS = 0.1


_CANNOT_TELL = (
    "cannot tell whether routers still use the server, so it runs on for all of --drain-timeout; "
    "for a prompt stop, let the token read %r: %s"
)


async def drain(options: Namespace, listing: ServerListing, exited: trio.Event) -> None:
    """Wait until the routers have let go of the unlisted server, or until it has ended anyway."""

    async def cancel_at_exit() -> None:
        await exited.wait()
        nursery.cancel_scope.cancel()

    if not await listing.confirm_removal():
        listing.disturbed_at = math.inf
    async with open_hidden_nursery() as nursery:
        nursery.start_soon(cancel_at_exit)
        heard_at = listing.unlisted_at + options.drain_delay
        if listing.snapshot_id is None or not options.drain_timeout:
            await trio.sleep_until(heard_at)
            return
        # A source that has lost our record may have lost routers' reports too.
        patience = min(REPORT_TTL, listing.disturbed_at + REPORT_TTL - trio.current_time())
        if patience > 0:
            nursery.start_soon(listing.turn_routers_away)
        routers = RouterWatch(listing.service, listing.replica, listing.snapshot_id)
        with trio.move_on_at(max(heard_at, trio.current_time()) + options.drain_timeout):
            try:
                # A refusal ends a client, and the token need not allow reading reports. So this
                # has a client of its own.
                async with connect(options) as client:
                    await routers.wait_until_done(client, heard_at, patience)
                return
            except (AuthError, LimitError) as error:
                logger.warning(_CANNOT_TELL, reports_prefix(listing.service), error)
                await trio.sleep_forever()
        logger.warning(
            "giving up after %g s (--drain-timeout): %s", options.drain_timeout, routers.doubts()
        )


@attrs.define
class RouterWatch:
    """Follows routers' reports, to know which of them may still be calling one replica."""

    service: str
    replica: Replica
    #: The snapshot id of the publish that listed the replica.
    listed_at: str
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

    async def wait_until_done(self, source: Source, not_before: float, patience: float) -> None:
        """Wait until no router uses the replica. The caller limits the time.

        Args:
            not_before: The time by which a router that has only just opened will have reported.
            patience: If reports may have been lost before this call, the seconds that they need to
                come back once the source answers.

        Raises:
            AuthError, LimitError: The source refuses to give the reports.
        """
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
