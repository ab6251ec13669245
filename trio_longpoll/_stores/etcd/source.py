"""The source whose state lives in an etcd cluster."""

import math
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import final

import trio

from ..._core.arguments import check_seconds
from ..._core.backend import Backend
from ..._core.errors import ConflictError, SourceUnavailableError, lease_lost
from ..._core.history import (
    History,
    Query,
    check_history,
    forgotten,
    no_history,
)
from ..._core.listening.topics import Name
from ..._core.publish import Publish
from ..._core.source import Source
from ..._core.state.batch import Batch
from ..._core.state.snapshots import format_id, parse_id
from ..._core.tasks.guard import refuse_asyncio
from ..._http.messages.credentials import refuse_plaintext
from ..._http.messages.endpoint import Endpoint
from ..._wire.values import encode_sliced
from .cluster import Cluster
from .expiry import leave_tombstones, tombstone_id
from .feed import EtcdFeed
from .journal import EtcdJournal
from .member import EtcdMember
from .messages import EtcdReply
from .namespace import Namespace
from .reading import migrate
from .refusals import LeaseExistsError, NoSuchLeaseError
from .writing import NEVER, Writer

#: How long a write that etcd has answered waits to come back on the watch.
ECHO_SECONDS = 1.0


@final
class EtcdBackend(Backend):
    """Writes to etcd, and answers reads from a copy of the namespace that its feed keeps."""

    def __init__(self, cluster: Cluster, namespace: Namespace, kept_entries: int) -> None:
        super().__init__("etcd source")
        self._cluster = cluster
        self._namespace = namespace
        self.hub.demand = self._feed = EtcdFeed(self.hub, cluster, namespace)
        self._records = EtcdJournal(cluster, namespace, kept_entries) if kept_entries else None
        self._writer = Writer(self.hub, cluster, namespace, self._feed, self._records)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        if self._records is not None:
            await migrate(self._cluster, self._namespace)
        await self._feed.load()
        self.hub.publishes = 0
        async with self.running() as nursery:
            nursery.start_soon(self._feed.run)
            nursery.start_soon(self._feed.watchdog.run)
            if self._records is not None:
                nursery.start_soon(self._records.keep_trimmed)
            for member in self._cluster.failover.peers:
                nursery.start_soon(member.close_expired)
            yield
            if self._records is not None:
                await self._records.finish()

    async def get(self, names: list[Name]) -> Batch:
        with trio.move_on_after(self._cluster.failover.timeout):
            return await super().get(names)
        raise SourceUnavailableError(
            f"a publish has not come back from etcd in {self._cluster.failover.timeout:g} s, "
            "so what this source holds is out of date"
        )

    # Publishing

    async def publish(self, publish: Publish) -> str:
        self.hub.check()
        values = publish.encoded
        if values is None:
            values = await encode_sliced(publish.updates)
        if publish.lease_id is not None and not values:
            await self._ask_about_lease("lease/timetolive", publish.lease_id)
        if removals := self._feed.copy.removals_of(map(self._namespace.stored_key, publish.remove)):
            await leave_tombstones(self._cluster, [tombstone_id(*each) for each in removals])
        outcome = await self._writer.write(publish, values)
        snapshot_id = await self._catch_up(outcome.marker, outcome.reply, on_watch=outcome.changed)
        if outcome.conflicts:  # The copy has caught up all the same, for the caller's next get.
            raise ConflictError(outcome.conflicts)
        return snapshot_id

    async def _catch_up(self, marker: bytes, reply: EtcdReply, *, on_watch: bool) -> str:
        """Let the copy reach the revision of a reply, and return its snapshot id."""
        epoch = self._namespace.epoch_of(marker, reply.header.cluster_id)
        revision = reply.header.revision
        if not on_watch and revision > self.hub.changes.position:
            self._feed.check_soon()
        await self._feed.catch_up(epoch, revision, ECHO_SECONDS)
        return format_id(epoch, revision)

    # History

    async def history(self, query: Query) -> History:
        journal = await self._kept_records().read()
        if journal.records:  # A rollback compares the entry with the copy, which must not be older.
            epoch, revision = parse_id(journal.records[-1].id)
            if epoch == self.hub.changes.epoch:
                await self._feed.catch_up(epoch, revision, ECHO_SECONDS)
        return await journal.read(query)

    async def forget(self, key: str, author: str | None, message: str) -> None:
        await self._kept_records().forget(key, forgotten(author, message))

    def _kept_records(self) -> EtcdJournal:
        self.hub.check()
        if self._records is None:
            raise no_history()
        return self._records

    # Leases

    async def grant(self, ttl: float) -> tuple[str, float]:
        self.hub.check()
        seconds = min(math.ceil(ttl), NEVER)
        while True:
            lease_id = self._namespace.new_lease_id()
            request = {"ID": self._namespace.lease_number(lease_id), "TTL": str(seconds)}
            try:
                return lease_id, float((await self._cluster.call("lease/grant", request)).ttl)
            except LeaseExistsError as error:
                if error.maybe_applied:  # It is ours: the reply to an earlier try was lost.
                    return lease_id, await self.renew(lease_id)

    async def renew(self, lease_id: str) -> float:
        return await self._ask_about_lease("lease/keepalive", lease_id)

    async def revoke(self, lease_id: str) -> str:
        marker = self._feed.copy.marker
        # Check first that the lease lives. A tombstone for one that has run out would make its keys
        # count as removed on purpose.
        await self._ask_about_lease("lease/timetolive", lease_id)
        number = self._namespace.lease_number(lease_id)
        await leave_tombstones(self._cluster, [tombstone_id(int(number))])
        try:
            reply = await self._cluster.call("lease/revoke", {"ID": number})
        except NoSuchLeaseError:
            raise lease_lost(lease_id) from None
        self.lease_ended(lease_id)
        return await self._catch_up(marker, reply, on_watch=False)

    def is_leased(self, key: str) -> bool:
        return self._feed.copy.is_leased(self._namespace.stored_key(key))

    async def _ask_about_lease(self, path: str, lease_id: str) -> float:
        """Return the ttl in the answer. For a lease that is gone, etcd's is no error."""
        reply = await self._cluster.call(path, {"ID": self._namespace.lease_number(lease_id)})
        if reply.ttl < (1 if path == "lease/keepalive" else 0):
            raise lease_lost(lease_id)
        return float(reply.ttl)


@asynccontextmanager
async def open_etcd(
    *urls: str,
    namespace: str = "trio-longpoll/",
    username: str | None = None,
    password: str | None = None,
    ssl_context: ssl.SSLContext | None = None,
    allow_plaintext: bool = False,
    timeout: float = 10.0,  # noqa: ASYNC109
    history: bool | int = True,
) -> AsyncIterator[Source]:
    """Open a :class:`Source` that keeps its state in etcd, for an ``async with`` block.

    Opening reads the whole namespace. From then on one watch keeps it up to date, and reads are
    answered from memory, also while etcd is away. A publish is one transaction; if it is
    cancelled, it applies wholly or not at all. Sources on one namespace share their snapshot ids.

    Args:
        urls: The client URLs of the members of one cluster, of etcd 3.4 or later.
        namespace: What etcd's keys start with. The rest of each is the key here.
        username, password: An etcd user, if the cluster has authentication on.
        ssl_context: For ``https`` URLs: the authority to trust, and any client certificate.
        allow_plaintext: Send the password to ``http://`` URLs of other machines, where anyone on
            the network can read it. Without this, such a URL raises :exc:`ValueError`.
        timeout: Seconds for which a call tries to find a member that can answer it.
        history: How many publishes :meth:`~Source.history` keeps: 1,000 if true, none if false.

    Raises:
        SourceUnavailableError: No member answered within ``timeout``.
        AuthError: etcd refuses the user. If it does so later, the source goes stale, and retries.
        StoreError: The namespace has a newer format, or is something else's.
    """
    refuse_asyncio()
    endpoints = [Endpoint.parse(url) for url in urls]
    if not endpoints:
        raise TypeError("open_etcd needs the URL of a member, such as 'http://127.0.0.1:2379'")
    if not isinstance(ssl_context, ssl.SSLContext | None):
        raise TypeError(f"ssl_context must be an ssl.SSLContext, not {ssl_context!r}")
    if ssl_context is not None and not all(endpoint.tls for endpoint in endpoints):
        raise ValueError("an ssl_context is of no use with an http:// URL; use https://")
    credentials = None
    if username is not None or password is not None:
        if not (isinstance(username, str) and isinstance(password, str)):
            raise TypeError("username and password go together, and both must be strings")
        for each in endpoints:
            refuse_plaintext(
                "etcd's password", each.host, tls=each.tls, allow_plaintext=allow_plaintext
            )
        credentials = username, password
    members = [EtcdMember(endpoint, ssl_context) for endpoint in endpoints]

    with closing(Cluster(members, credentials, check_seconds(timeout, "timeout"))) as cluster:
        backend = EtcdBackend(cluster, Namespace(namespace), check_history(history))
        backend.has_credentials = credentials is not None or ssl_context is not None
        async with backend.opened():
            yield Source(backend)
