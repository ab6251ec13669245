"""Keeping a service's records equal to what some targets name.

The records are under one lease, so they do not outlive a process that dies. Several processes may
list the same replicas, for safety or during an update, and must not overwrite each other forever
when they disagree. So each marks its records, as a registration does. It writes one when its own
target changes, or when the record is missing or edited, but not because it bears another's mark.
"""

import logging
import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import islice
from typing import Any, NoReturn

import trio

from ..._core.arguments import check_count, check_seconds
from ..._core.errors import AuthError, LeaseLostError, SourceUnavailableError
from ..._core.leases.lease import Lease
from ..._core.source import Source, check_source
from ..._core.tasks.alarm import Alarm
from ..._core.tasks.backoff import Backoff
from ..._core.tasks.nursery import open_hidden_nursery
from ..operating.service_settings import troubles_prefix
from ..replica import check_service, prefix_of, to_record
from .registration import MARK, mark_of
from .targets import Findings, Target, follow_name

logger = logging.getLogger("trio_longpoll.discover")

#: The most keys in one publish. By default, etcd takes no more than 127.
MOST_KEYS = 100


class Publisher:
    """Writes what the targets have found to a source. A change costs one record, not all."""

    def __init__(self, source: Source, service: str, targets: list[Target], capacity: int) -> None:
        self._source = source
        self._prefix = prefix_of(service)
        self._mark = secrets.token_hex(8)
        self._troubles_key = troubles_prefix(service) + self._mark
        self.findings = [Findings(target, capacity, self._note) for target in targets]
        #: The ids whose records are to be written or removed, and the troubles last written.
        self._due: set[str] = set()
        self._troubles: list[str] = []
        self._alarm = Alarm()

    async def keep(
        self, ttl: float, wait_for_source: bool, task_status: trio.TaskStatus[None]
    ) -> NoReturn:
        """Take one lease after another, and report the start once all is first written."""
        backoff = Backoff(ttl / 100, ttl / 5)
        entered = warned = False
        while True:
            try:
                async with self._source.lease(ttl) as lease, open_hidden_nursery() as nursery:
                    self._troubles = []
                    self._note(self._named())
                    if not entered:
                        await self._write(lease)
                        entered = True
                        task_status.started()
                    backoff.reset()
                    warned = False
                    nursery.start_soon(self._watch)
                    nursery.start_soon(self._keep_written, lease, backoff)
                    await lease.wait_lost()
            except (SourceUnavailableError, LeaseLostError) as error:
                if not entered and not wait_for_source:
                    raise
                if not warned:
                    logger.warning("waiting for the source, to write %r: %s", self._prefix, error)
                warned = True
            await trio.sleep(backoff.next_delay())

    def _note(self, ids: Iterable[str]) -> None:
        self._due.update(ids)
        self._alarm.ring()

    def _named(self) -> list[str]:
        return [id for each in self.findings for id in each.replicas]

    def _record(self, id: str) -> dict[str, Any] | None:
        """Two targets may name one replica. The first that does describes it."""
        for each in self.findings:
            if id in each.replicas:
                return to_record(each.replicas[id]) | {MARK: self._mark}
        return None

    async def _watch(self) -> None:
        with self._source.listen(prefixes=[self._prefix]) as listener:
            async for batch in listener:
                ids = {key.removeprefix(self._prefix) for key in (*batch.changed, *batch.removed)}
                for id in ids.union(self._named() if batch.complete else ()):
                    found = batch.changed.get(self._prefix + id)
                    wanted, mark = self._record(id), mark_of(found)
                    is_ours = mark == self._mark or (mark is None and wanted is not None)
                    if is_ours and (found is None or found.value != wanted):
                        self._note([id])

    async def _keep_written(self, lease: Lease, backoff: Backoff) -> NoReturn:
        """A write that fails must not end the lease, which would unlist every replica."""
        while True:
            try:
                await self._write(lease)
            except SourceUnavailableError:
                await trio.sleep(backoff.next_delay())
            else:
                backoff.reset()
                await self._alarm.sleep_until()

    async def _write(self, lease: Lease) -> None:
        due, self._due = self._due, set()
        try:
            # Removals come last, so that a service whose replicas are all replaced is never empty.
            order = iter(sorted(due, key=lambda id: self._record(id) is None))
            while ids := list(islice(order, MOST_KEYS)):
                await self._publish({self._prefix + id: self._record(id) for id in ids}, lease)
                due.difference_update(ids)
        finally:
            self._due |= due
        troubles = [each.trouble for each in self.findings if each.trouble is not None]
        if troubles != self._troubles:
            with suppress(AuthError):  # A token that may only list replicas still does that.
                await self._publish({self._troubles_key: troubles or None}, lease)
            self._troubles = troubles

    async def _publish(self, values: dict[str, Any], lease: Lease) -> None:
        present = {key: value for key, value in values.items() if value is not None}
        await self._source.publish(present, remove=values.keys() - present, lease=lease)


@asynccontextmanager
async def discover(
    source: Source,
    service: str,
    *targets: str,
    max_ongoing_requests: int = 100,
    dns_interval: float = 10,
    ttl: float = 10,
    wait_for_source: bool = False,
) -> AsyncIterator[None]:
    """List the replicas that some targets name, for the length of an ``async with`` block.

    Entering reads each target and publishes what it names. Whenever one cannot be read, its last
    replicas stay, and the log and ``status`` say so. Leaving the block, by cancellation too,
    removes the records.

    Args:
        targets: ``http://10.0.0.5:8001`` is one replica, ``dns+http://llm.internal:8001`` one for
            each address of the name, and ``k8s+http://SERVICE.NAMESPACE:PORT`` one for each ready
            Pod that the Service selects. ``https`` or ``grpc`` may stand for ``http``.
        max_ongoing_requests: The capacity of each replica, unless its Pod states one.
        dns_interval: Seconds between two look-ups of a name.
        ttl: How many seconds the records outlive a process that dies or is cut off.
        wait_for_source: If the source cannot be reached on entering, keep trying until it can.

    Raises:
        TypeError, ValueError: A target is malformed, or Kubernetes is not set up for it.
        SourceUnavailableError: On entering only, and not with ``wait_for_source``.
        AuthError: The source does not allow reading and writing the records; or, on entering only,
            Kubernetes refuses the credentials or a right.
    """
    if not targets:
        raise ValueError("name at least one target, such as 'http://10.0.0.5:8001'")
    check_seconds(dns_interval, "dns_interval")
    check_seconds(ttl, "ttl")
    publisher = Publisher(
        check_source(source),
        check_service(service),
        [Target.parse(each) for each in targets],
        check_count(max_ongoing_requests, "max_ongoing_requests", 1),
    )
    async with open_hidden_nursery() as nursery:
        for findings in publisher.findings:
            nursery.start_soon(_follow, findings, dns_interval)
        for findings in publisher.findings:
            await findings.tried.wait()
        await nursery.start(publisher.keep, ttl, wait_for_source)
        yield


async def _follow(findings: Findings, dns_interval: float) -> None:
    target, to = findings.target, findings.target.endpoint
    if target.kind == "dns":
        await follow_name(findings, dns_interval)
    elif target.kind == "k8s":
        try:
            from .kubernetes import follow_service
        except ModuleNotFoundError:
            raise ValueError(f"{target.text} needs the extra trio-longpoll[kubernetes]") from None
        await follow_service(findings)
    else:
        findings.replace([findings.replica_at(to.host, to.port)])
