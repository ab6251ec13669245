"""Keeping a server listed, and marked as unhealthy while its check fails."""

import logging
import math
from contextlib import suppress
from functools import partial

import attrs
import trio

from ..._core.errors import AuthError, LongPollError, SourceUnavailableError
from ..._core.source import Source
from ..._core.tasks.backoff import Backoff
from ..._core.tasks.nursery import open_hidden_nursery
from ..._routing.discovery.registration import Registrar
from ..._routing.replica import Replica
from .checks import Check

logger = logging.getLogger("trio_longpoll.register")

#: A server that is starting fails its check, which is worth a warning only after this long.
QUIET_START_SECONDS = 5.0


@attrs.frozen
class Checker:
    """A check, and how to repeat it."""

    check: Check
    interval: float
    timeout: float
    #: How many checks in a row must fail before the server counts as sick.
    failures: int

    async def wait_until_well(self) -> None:
        backoff = Backoff(self.interval / 20, self.interval)
        warn_at, warned_of = trio.current_time() + QUIET_START_SECONDS, None
        while (trouble := await self._ask()) is not None:
            if trouble != warned_of and trio.current_time() >= warn_at:
                logger.warning("waiting for the check to pass: %s", warned_of := trouble)
            await trio.sleep(backoff.next_delay())

    async def wait_until_sick(self) -> str:
        """Return what the last check found."""
        failures = 0
        while True:
            await trio.sleep(self.interval)
            trouble = await self._ask()
            failures = 0 if trouble is None else failures + 1
            if trouble is not None and failures >= self.failures:
                return trouble

    async def _ask(self) -> str | None:
        with trio.move_on_after(self.timeout):
            return await self.check()
        return f"no answer in {self.timeout:g} s"


class ServerListing:
    """A server's registration, and what is known of when routers could see it."""

    def __init__(self, source: Source, service: str, replica: Replica, ttl: float) -> None:
        self._source = source
        self.service = service
        self.replica = replica
        self._ttl = ttl
        self._registrar = Registrar(source, service, replica, ttl)
        self.unlisted_at = -math.inf
        #: When the source last lost keys. Infinite if it was out of reach as ``follow`` ended.
        self.disturbed_at = -math.inf

    @property
    def snapshot_id(self) -> str | None:
        """The publish that last listed the server, if any has."""
        return self._registrar.snapshot_id

    async def follow(self, checker: Checker) -> None:
        """List the server once it is well. Follow this with ``confirm_removal``."""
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
                self.unlisted_at = trio.current_time()
        except (AuthError, SourceUnavailableError) as error:
            message = "could not unlist %r, so it may stay listed for %g s (--ttl): %s"
            logger.warning(message, self.replica.id, self._ttl, error)
            return False
        logger.info("unlisted %r", self.replica.id)
        return True

    async def turn_routers_away(self) -> None:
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
        finally:
            # Even a first write that was cut short may have been applied, and seen by routers.
            self.unlisted_at = trio.current_time()

    async def _watch_for_losses(self) -> None:
        with self._source.listen(self._registrar.key) as listener:
            await listener.receive()
            try:
                async for batch in listener:
                    if batch.reset or batch.expired:
                        self.disturbed_at = trio.current_time()
            finally:
                if self._source.statistics().stale_reason is not None:
                    self.disturbed_at = math.inf
