"""Waiting until routers have let go of a replica that is no longer listed.

Only a router's own word counts: a report that does not use the replica, written when the router
knew of it, or the removal of its report as it closes. A report that is late, lost or unreadable
says nothing, and its router is waited for.
"""

import logging
import math

import attrs
import trio

from ..._core.source import Source
from ..._core.state.batch import Batch
from ..._core.state.snapshots import parse_id
from ..._routing.operating.reports import fingerprint, read_report, reports_prefix
from ..._routing.replica import Replica

logger = logging.getLogger("trio_longpoll.register")

#: How often to look again while no report changes. Time passes, and a relay may catch up.
LOOK_SECONDS = 0.1


@attrs.define
class Routers:
    """The routers of a service that may still be calling one replica."""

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
