"""Writing a router's report, at a bounded rate."""

import logging
import math
import random
import secrets
import socket
from collections import Counter, deque
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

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
from ..replicas.member import Member
from .reports import FORMAT, TTL, ReplicaReport, RouterReport, fingerprint, reports_prefix

logger = logging.getLogger("trio_longpoll.router")

#: How long to wait before trying again what the credentials do not allow.
REFUSED_SECONDS = 30.0
MOST_REPLICAS = 200
MOST_VERSIONS = 20
LONGEST_TEXT = 200
#: A report comes once a second, or less often if that would send more replicas than this.
REPLICAS_A_SECOND = 50
#: Rates are taken over this many intervals.
WINDOW = 3


class Sample(NamedTuple):
    """The running totals at one time."""

    at: float
    calls: int
    shed: int
    failures: int
    #: The calls and the errors of each member.
    members: dict[Member, tuple[int, int]]


class Reporter:
    """Owns a router's report: its key, its lease, and the readings that its rates come from."""

    def __init__(self, source: Source, queue: Queue) -> None:
        self._source = source
        self._queue = queue
        self._table = table = queue.table
        self._key = f"{reports_prefix(table.service)}{socket.gethostname()}-{secrets.token_hex(4)}"
        self._samples = deque([self._read()], maxlen=WINDOW)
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
                report = self._compose()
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

    def _read(self) -> Sample:
        table, totals = self._table, self._table.totals
        known = chain(table.retiring.values(), table.members.values())
        members = {each: (each.calls, each.health.all_errors) for each in known}
        return Sample(table.clock(), totals.calls, totals.rejections, totals.failures, members)

    def _compose(self) -> RouterReport:
        before, now = self._samples[0], self._read()
        self._samples.append(now)
        seconds = max(now.at - before.at, 0.5)
        replicas: dict[str, ReplicaReport] = {}
        versions = Counter[str]()
        for member, (calls, errors) in now.members.items():
            calls_before, errors_before = before.members.get(member, (0, 0))
            calls = max(0, calls - calls_before)
            rates = calls / seconds, (errors - errors_before) / seconds
            replicas[member.replica.id] = self._describe(member, *rates)
            if calls:
                versions[member.replica.version or ""] += calls
        kept = sorted(replicas, key=lambda id: _sickest_first(replicas[id]))[:MOST_REPLICAS]
        return RouterReport(
            FORMAT,
            interval=max(1.0, len(kept) / REPLICAS_A_SECOND),
            queued=self._queue.length,
            in_flight=self._table.in_flight,
            calls=_rounded((now.calls - before.calls) / seconds),
            shed=_rounded((now.shed - before.shed) / seconds),
            failures=_rounded((now.failures - before.failures) / seconds),
            versions={
                version[:LONGEST_TEXT]: _rounded(calls / seconds)
                for version, calls in versions.most_common(MOST_VERSIONS)
            },
            settings_error=self._table.settings_error[:LONGEST_TEXT] or None,
            replicas={id: replicas[id] for id in kept},
            omitted=len(replicas) - len(kept),
            using=[
                fingerprint(each.replica)
                for each in now.members
                if each.in_flight or each.replica.weight
            ],
            snapshot_id=self._table.snapshot_id,
        )

    def _describe(self, member: Member, calls: float, errors: float) -> ReplicaReport:
        return ReplicaReport(
            member.state,
            member.reason[:LONGEST_TEXT],
            member.in_flight,
            _rounded(calls),
            _rounded(errors),
            _rounded(member.speed.mean) or None,
            _rounded(member.speed.last_slowness()),
        )


def _sickest_first(report: ReplicaReport) -> tuple[object, ...]:
    return not report.reason, -report.errors, -report.slowness, -report.calls


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")
