"""Keeping a table in step with a service's records and settings.

One listener carries both, so no replica is ever used before the drains and the split of its time.
"""

import logging
from contextlib import suppress

import attrs
import trio

from ..._core.errors import AuthError
from ..._core.source import Source
from ..._core.state.batch import Batch
from ..operating.service_settings import ServiceSettings, read_settings, settings_key
from ..replica import Replica, from_record, prefix_of
from ..replicas import outages
from ..replicas.table import Table

logger = logging.getLogger("trio_longpoll.router")


class Membership:
    """Applies the batches of a service's keys to its table."""

    def __init__(self, source: Source, table: Table) -> None:
        self._table = table
        self._arguments = table.settings
        self._key, self._prefix = settings_key(table.service), prefix_of(table.service)
        self._listener = source.listen(self._key, prefixes=[self._prefix])
        self._live = ServiceSettings()
        #: Set by the first batch, or when the router closes without one.
        self.arrived = trio.Event()

    def close(self) -> None:
        self._listener.close()

    def start(self, nursery: trio.Nursery) -> None:
        """Take in what the source has at hand, and follow it from then on."""
        with suppress(trio.WouldBlock, AuthError):
            self._apply(self._listener.receive_nowait())
        nursery.start_soon(self._follow)

    async def _follow(self) -> None:
        try:
            async for batch in self._listener:
                self._apply(batch)
        except trio.ClosedResourceError:
            logger.debug("the source of %r has closed; its replicas stay", self._table.service)
        except AuthError as error:
            raise AuthError(
                f"{error}; to know the replicas, the drains and the split, a router's token needs "
                f"`read` on {self._prefix!r} and {self._key!r}"
            ) from None

    def _apply(self, batch: Batch) -> None:
        # A batch, a reset too, names only the keys that differ from what this listener was given.
        if self._key in batch.changed:
            self._configure(read_settings(batch.changed[self._key].value, self._live))
        elif self._key in batch.removed and batch.reset and self._table.settings.reset_grace:
            # No one has lifted the drains, and replicas list themselves again before a restore.
            lost = f"a reset has lost {self._key!r}; it stays in force until it is published again"
            self._table.settings_error = lost
            logger.warning("%s", lost)
        elif self._key in batch.removed:
            self._configure(ServiceSettings())
        self._apply_records(batch, trio.current_time())
        self._table.snapshot_id = batch.snapshot_id
        self.arrived.set()

    def _configure(self, live: ServiceSettings) -> None:
        logger.info("applying the new settings of %r", self._table.service)
        for problem in live.problems.values():
            logger.error("keeping the last good value of a setting in %r: %s", self._key, problem)
        if live.unknown:
            logger.warning("ignoring unknown fields in %r: %r", self._key, list(live.unknown))
        self._live = live
        self._table.settings_error = "; ".join(live.problems.values())
        settings = attrs.evolve(self._arguments, **live.overrides)
        self._table.aliases = live.models
        self._table.configure(settings, live.split, live.drained)

    def _apply_records(self, batch: Batch, now: float) -> None:
        table, prefix = self._table, self._prefix
        listed: list[Replica] = []
        for key in (*batch.changed, *batch.removed):
            table.malformed.pop(key.removeprefix(prefix), None)
        for key, update in batch.changed.items():
            try:
                if key != self._key:
                    listed.append(from_record(key.removeprefix(prefix), update.value))
            except (TypeError, ValueError) as error:
                table.malformed[key.removeprefix(prefix)] = str(error)
                logger.error("skipping the malformed record %r: %s", key, error)
        gone = {key.removeprefix(prefix) for key in batch.removed if key != self._key}
        if prefix in batch.complete:
            gone.update(id for id in table.members if prefix + id not in batch.changed)
        # A record that was lost in a reset, or whose lease ran out, was removed by no one. Its
        # replica may well be alive, so one that can be reached is kept for now.
        for id in list(gone) if table.settings.reset_grace else ():
            member, expired = table.members.get(id), prefix + id in batch.expired
            if (expired or batch.reset) and member is not None and member.reachable:
                outages.keep_unlisted(table, member, now, while_it_answers=expired)
                gone.remove(id)
        table.apply(listed, sorted(gone), now)
