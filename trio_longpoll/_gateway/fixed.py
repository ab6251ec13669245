"""Replicas that the operator names, by address or by DNS, in place of a state server.

They are published as ordinary records in a source of the gateway's own, so the router treats them
like any others.
"""

import logging
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NoReturn

import attrs
import trio

from .._core.arguments import check_count, check_seconds
from .._core.source import Source
from .._core.tasks.nursery import open_hidden_nursery
from .._http.messages.endpoint import Endpoint
from .._routing.replica import Replica, prefix_of, to_record
from .._stores.memory import open_host
from ..transports.http._names import SERVER_NAME

logger = logging.getLogger("trio_longpoll.gateway")

DNS_SCHEME = "dns+"

#: How long a look-up may take before it counts as failed.
LOOK_UP_SECONDS = 5.0


class FixedReplicas:
    """Owns the records of the replicas that the operator has named for one service."""

    def __init__(self, source: Source, service: str, capacity: int) -> None:
        self._source = source
        self._prefix = prefix_of(service)
        self._capacity = capacity
        #: For each endpoint that the operator gave, the addresses that it stands for.
        self._addresses: dict[Endpoint, list[Endpoint]] = {}
        self._failing: set[Endpoint] = set()
        self._published: dict[str, object] = {}
        self._publishing = trio.Lock()

    async def set(self, given: Endpoint, addresses: list[Endpoint]) -> None:
        self._addresses[given] = addresses
        async with self._publishing:
            # Two names may share an address, so the records are worked out from all of them.
            records: dict[str, object] = {}
            for name, found in self._addresses.items():
                for address in found:
                    replica = self._describe(name, address)
                    records.setdefault(self._prefix + replica.id, to_record(replica))
            if records != self._published:
                await self._source.publish(records, remove=self._published.keys() - records.keys())
                self._published = records

    async def look_up(self, name: Endpoint) -> None:
        """List every address of a name. If that fails, those from last time stay."""
        try:
            with trio.fail_after(LOOK_UP_SECONDS):
                found = await trio.socket.getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
            if not found:
                raise OSError("it has no address")
        except (OSError, trio.TooSlowError) as error:
            if name not in self._failing:
                kept, why = len(self._addresses.get(name, ())), str(error) or "no answer"
                logger.warning("cannot look up %r (%s); keeping %d addresses", name.host, why, kept)
            self._failing.add(name)
            return
        self._failing.discard(name)
        hosts = sorted({str(each[4][0]) for each in found})
        await self.set(name, [attrs.evolve(name, host=host) for host in hosts])

    async def follow(self, name: Endpoint, interval: float) -> NoReturn:
        while True:
            await trio.sleep(interval)
            await self.look_up(name)

    def _describe(self, name: Endpoint, address: Endpoint) -> Replica:
        return Replica(
            address.authority + address.prefix,
            str(address),
            max_ongoing_requests=self._capacity,
            metadata={} if name == address else {SERVER_NAME: name.host},
        )


@asynccontextmanager
async def open_fixed_replicas(
    service: str, urls: Sequence[str], *, capacity: int, dns_interval: float
) -> AsyncIterator[Source]:
    """Give a source that lists these URLs, and every address of those that start with ``dns+``."""
    check_count(capacity, "max_ongoing_requests", 1)
    check_seconds(dns_interval, "dns_interval")
    fixed = [Endpoint.parse(url) for url in urls if not url.startswith(DNS_SCHEME)]
    names = [Endpoint.parse(url[len(DNS_SCHEME) :]) for url in urls if url.startswith(DNS_SCHEME)]
    async with open_host() as host, open_hidden_nursery() as nursery:
        replicas = FixedReplicas(host, service, capacity)
        for endpoint in fixed:
            await replicas.set(endpoint, [endpoint])
        async with trio.open_nursery() as first_round:
            for name in names:
                first_round.start_soon(replicas.look_up, name)
                nursery.start_soon(replicas.follow, name, dns_interval)
        yield host
