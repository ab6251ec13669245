"""Writing a router's report, at a bounded rate."""

import logging
import math
import random
import secrets
import socket
from contextlib import suppress
from typing import Any

import msgspec
import trio

from ..._core.errors import (
    AuthError,
    LeaseLostError,
    LimitError,
    LongPollError,
    SourceUnavailableError,
)
from ..._core.source import Source
from ..._core.tasks.backoff import Backoff
from ..calls.queue import Queue
from .readings import Readings
from .reports import TTL, reports_prefix

logger = logging.getLogger("trio_longpoll.router")

#: How long to wait before trying again what the credentials do not allow.
REFUSED_SECONDS = 30.0


class Reporter:
    """Keeps a router's report published, under a lease."""

    def __init__(self, source: Source, queue: Queue) -> None:
        self._source = source
        self._readings = Readings(queue)
        name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._key = reports_prefix(queue.table.service) + name
        self._refusal_level = logging.WARNING

    async def run(self) -> None:
        """Report for as long as the source is open. No fault of the source stops the routing."""
        # A replica that is stopping gives lost reports one TTL to come back, so retry sooner.
        backoff = Backoff(1, TTL / 3)
        with suppress(trio.ClosedResourceError):
            while True:
                try:
                    await self._report_under_a_lease(backoff)
                except (AuthError, LimitError) as error:
                    self._log_refusal(error)
                    await trio.sleep(REFUSED_SECONDS)
                except LongPollError as error:
                    logger.debug("cannot write the report %r yet: %s", self._key, error)
                    await trio.sleep(backoff.next_delay())

    async def _report_under_a_lease(self, backoff: Backoff) -> None:
        """Keep the report current until its lease is lost.

        A write that fails must not end the lease. That would remove the report, which tells a
        replica that is shutting down that this router no longer uses it. But such a write may still
        arrive, after newer ones, so from then on even an unchanged report is written now and then.
        """
        written = None
        rewrite_after, written_at = math.inf, trio.current_time()
        async with self._source.lease(TTL) as lease:
            while not lease.lost:
                report = self._readings.report()
                if report != written or trio.current_time() - written_at > rewrite_after:
                    value: Any = msgspec.to_builtins(report)
                    try:
                        await self._source.publish({self._key: value}, lease=lease)
                    except LimitError as error:
                        self._log_refusal(error)
                        await trio.sleep(backoff.next_delay())
                        continue
                    except SourceUnavailableError as error:
                        logger.debug("cannot write the report %r yet: %s", self._key, error)
                        if error.maybe_applied:
                            written, rewrite_after = None, TTL
                        await trio.sleep(backoff.next_delay())
                        continue
                    written, written_at = report, trio.current_time()
                    backoff.reset()
                # Routers that started together must not keep writing together.
                await trio.sleep(report.interval * random.uniform(0.9, 1.1))
        raise LeaseLostError("the report's lease is lost")

    def _log_refusal(self, error: LongPollError) -> None:
        logger.log(self._refusal_level, "cannot write the report %r: %s", self._key, error)
        self._refusal_level = logging.DEBUG
