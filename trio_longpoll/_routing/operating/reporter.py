"""Writing a router's report, at a bounded rate."""

import logging
import math
import random
import secrets
import socket
import time
from contextlib import suppress

import msgspec
import trio

from ..._core.errors import AuthError, LimitError, LongPollError, SourceUnavailableError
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
        self._started = round(time.time(), 1)
        self._has_warned = False

    async def run(self) -> None:
        """Report for as long as the source is open. No fault of the source stops the routing."""
        # A replica that is stopping gives lost reports one TTL to come back, so retry sooner.
        backoff = Backoff(1, TTL / 3)
        with suppress(trio.ClosedResourceError):
            while True:
                try:
                    await self._report_under_a_lease(backoff)
                except LongPollError as error:
                    self._log(error)
                    refused = isinstance(error, AuthError | LimitError)
                    await trio.sleep(REFUSED_SECONDS if refused else backoff.next_delay())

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
                report.started = self._started
                if report != written or trio.current_time() - written_at > rewrite_after:
                    try:
                        value = msgspec.to_builtins(report)
                        await self._source.publish({self._key: value}, lease=lease)
                    except (LimitError, SourceUnavailableError) as error:
                        self._log(error)
                        if isinstance(error, SourceUnavailableError) and error.maybe_applied:
                            written, rewrite_after = None, TTL
                        await trio.sleep(backoff.next_delay())
                        continue
                    written, written_at = report, trio.current_time()
                    backoff.reset()
                # Routers that started together must not keep writing together.
                await trio.sleep(report.interval * random.uniform(0.9, 1.1))
        await trio.sleep(backoff.next_delay())

    def _log(self, error: LongPollError) -> None:
        """Only the first refusal is worth a warning. The client itself logs an outage."""
        is_news = isinstance(error, AuthError | LimitError) and not self._has_warned
        self._has_warned |= is_news
        level = logging.WARNING if is_news else logging.DEBUG
        logger.log(level, "cannot write the report %r: %s", self._key, error)
