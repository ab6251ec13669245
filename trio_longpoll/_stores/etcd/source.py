"""The source whose state lives in an etcd cluster."""

import logging
import math
import ssl
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager, closing
from typing import final
from weakref import WeakValueDictionary

import trio

from ..._core.arguments import check_seconds
from ..._core.backend import Backend
from ..._core.errors import ConflictError, LimitError, SourceUnavailableError, lease_lost
from ..._core.history import (
    TOO_LARGE,
    History,
    Query,
    check_history,
    forgotten,
    no_history,
    record_of,
)
from ..._core.listening.topics import Name
from ..._core.publish import Publish
from ..._core.source import Source
from ..._core.state.batch import Batch
from ..._core.state.snapshots import format_id, parse_id
from ..._core.tasks.guard import refuse_asyncio
from ..._core.tasks.slices import in_slices
from ..._http.messages.credentials import refuse_plaintext
from ..._http.messages.endpoint import Endpoint
from ..._wire.values import encode_sliced
from .cluster import Cluster
from .copy import Held
from .expiry import leave_tombstones, tombstone_id
from .feed import EtcdFeed
from .journal import EtcdJournal, revision_is
from .member import EtcdMember, EtcdRequest
from .messages import EtcdReply
from .namespace import Namespace
from .reading import migrate
from .refusals import LeaseExistsError, NoSpaceError, NoSuchLeaseError

logger = logging.getLogger("trio_longpoll.etcd")

#: How long a write that etcd has answered waits to come back on the watch.
ECHO_SECONDS = 1.0
#: No key has this revision, and it is the largest that etcd takes.
NEVER = 2**63 - 1
#: How often a publish finds that others have just written its keys before it stops asking what
#: they wrote, and is stored without its values. So keeping a history never starves a writer.
TRIES = 32


@final
class EtcdBackend(Backend):
    """Makes the writes, and owns the feed that keeps a copy of the namespace for reads."""

    def __init__(self, cluster: Cluster, namespace: Namespace, kept_entries: int) -> None:
        super().__init__("etcd source")
        self._cluster = cluster
        self._namespace = namespace
        self.hub.demand = self._feed = EtcdFeed(self.hub, cluster, namespace)
        self._records = EtcdJournal(cluster, namespace, kept_entries) if kept_entries else None
        self._turns: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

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
        self._check()
        values = publish.encoded
        if values is None:
            values = await encode_sliced(publish.updates)
        operations = await self._operations(publish, values)
        if publish.lease_id is not None and not values:
            await self._ask_about_lease("lease/timetolive", publish.lease_id)
        if removals := self._feed.copy.removals_of(map(self._namespace.stored_key, publish.remove)):
            await leave_tombstones(self._cluster, [tombstone_id(*each) for each in removals])
        with ExitStack() as turns:
            recorded = self._recorded_keys(publish, values)
            await self._take_turns(recorded, turns)
            marker, reply, changed, wrong = await self._write(publish, values, operations, recorded)
        snapshot_id = await self._catch_up(marker, reply, on_watch=changed)
        if wrong:  # The copy has caught up all the same, for the caller's next get.
            raise ConflictError(wrong)
        return snapshot_id

    def _recorded_keys(self, publish: Publish, values: Mapping[str, bytes]) -> list[str]:
        """The keys whose old values the history may need. A heartbeat has none."""
        if self._records is None:
            return []
        held, leased = self._feed.copy.held, publish.lease_id is not None
        return [*(key for key in values if not leased or held(key)[1]), *publish.remove]

    async def _take_turns(self, keys: Iterable[str], turns: ExitStack) -> None:
        """Wait for this source's other publishes of the keys, which would outdate their values."""
        with trio.move_on_after(self._cluster.failover.timeout):
            for key in sorted(keys):
                lock = self._turns.setdefault(key, trio.Lock())
                try:
                    lock.acquire_nowait()
                except trio.WouldBlock:
                    await lock.acquire()
                turns.callback(lock.release)
            return
        raise SourceUnavailableError(
            "earlier publishes of the same keys are still waiting for etcd"
        )

    async def _write(
        self,
        publish: Publish,
        values: Mapping[str, bytes],
        operations: list[EtcdRequest],
        recorded: list[str],
    ) -> tuple[bytes, EtcdReply, bool, list[str]]:
        """Apply a publish together with its record.

        The record takes the old values from the copy, which may be behind. So the transaction
        compares their revisions, and otherwise reads the keys, for another try.

        Returns the marker, etcd's reply, whether keys changed, and those that failed ``expect``.
        """
        copy, records = self._feed.copy, self._records
        held = {key: copy.held(key) for key in recorded}
        erased, tries = "", 0  # Why the record has no values, once it cannot have them.
        while True:
            marker, epoch = copy.marker, self.hub.changes.epoch
            known = self._feed.newest_revision()
            expected = self._expected_revisions(publish.expect)
            puts, record = [], None
            if records and (record := record_of(publish, values, epoch, _json_in(held))):
                record = record.without(record.keys(), erased) if erased else record
                puts.append(records.put(record, known))
            needed = {} if erased else held
            try:
                reply = await self._cluster.write(
                    self._transaction(marker, expected, needed, operations + puts)
                )
            except NoSuchLeaseError:
                raise lease_lost(publish.lease_id or "") from None
            except LimitError:
                if erased or not held:
                    raise
                erased = TOO_LARGE
                continue
            except NoSpaceError:
                if values or not puts:
                    raise
                # Removing keys is how an operator makes room, so that must not need any.
                logger.warning("etcd is full, so the history will lack a removal of %r", recorded)
                records = None
                continue
            if reply.succeeded:
                if records and record:
                    records.note_written(record)
                # Only a change is sure to come back on the watch.
                changed = bool(values) or any(
                    each["response_delete_range"].deleted
                    for each in reply.responses[: len(operations)]
                )
                if reply.header.revision < known + changed:
                    self._feed.note_repeat(epoch)
                return marker, reply, changed, []
            markers, *answers = (each["response_range"].kvs for each in reply.responses)
            if not markers or markers[0].value != marker:
                await self._wait_for_marker_after(marker)
                held = {key: copy.held(key) for key in recorded}
                continue
            found = dict(zip({**expected, **needed}, answers, strict=True))
            revisions = {key: kvs[0].mod_revision if kvs else 0 for key, kvs in found.items()}
            if wrong := [key for key in expected if expected[key] != revisions[key]]:
                return marker, reply, False, wrong
            held = {key: await copy.held_in(key, found[key]) for key in needed}
            if (tries := tries + 1) == TRIES:
                erased = "others kept writing it at the same time"

    async def _operations(self, publish: Publish, values: Mapping[str, bytes]) -> list[EtcdRequest]:
        stored_key = self._namespace.stored_key
        lease = "0" if publish.lease_id is None else self._namespace.lease_number(publish.lease_id)
        operations: list[EtcdRequest] = []
        async for puts in in_slices(values.items()):
            operations += (
                {"request_put": {"key": stored_key(key), "value": json, "lease": lease}}
                for key, json in puts
            )
        async for keys in in_slices(publish.remove):
            operations += ({"request_delete_range": {"key": stored_key(key)}} for key in keys)
        return operations

    def _expected_revisions(self, expect: Mapping[str, str | None]) -> dict[str, int]:
        """The revision that each key must have in etcd, where an absent key's is zero."""
        revisions = {}
        for key, snapshot_id in expect.items():
            if snapshot_id is None:
                revisions[key] = 0
            else:
                revision = parse_id(snapshot_id)[1]
                ours = snapshot_id == format_id(self.hub.changes.epoch, revision)
                revisions[key] = revision if ours and 0 < revision < NEVER else NEVER
        return revisions

    def _transaction(
        self,
        marker: bytes,
        expected: Mapping[str, int],
        held: Mapping[str, Held],
        operations: list[EtcdRequest],
    ) -> EtcdRequest:
        # Revisions mean something within one epoch only, so the marker is compared too.
        compare = [self._namespace.marker_is(marker)]
        failure: list[EtcdRequest] = [{"request_range": {"key": self._namespace.marker_key}}]
        revisions = dict(expected)
        for name, (revision, _) in held.items():
            revisions[name] = revision if expected.get(name, revision) == revision else NEVER
        for name, revision in revisions.items():
            key = self._namespace.stored_key(name)
            compare.append(revision_is(key, revision))
            failure.append({"request_range": {"key": key, "keys_only": name not in held}})
        return {"compare": compare, "success": operations, "failure": failure}

    async def _catch_up(self, marker: bytes, reply: EtcdReply, *, on_watch: bool) -> str:
        """Let the copy reach the revision of a reply, and return its snapshot id."""
        epoch = self._namespace.epoch_of(marker, reply.header.cluster_id)
        revision = reply.header.revision
        if not on_watch and revision > self.hub.changes.position:
            self._feed.check_soon()
        await self._feed.catch_up(epoch, revision, ECHO_SECONDS)
        return format_id(epoch, revision)

    async def _wait_for_marker_after(self, marker: bytes) -> None:
        feed = self._feed
        feed.check_soon()
        renewed = await feed.wait_until(
            lambda: feed.copy.marker != marker, self._cluster.failover.timeout
        )
        self._check()
        if not renewed:
            raise SourceUnavailableError(
                f"the marker of {self._namespace.name!r} has changed in etcd, and the namespace "
                "has not been read anew yet"
            )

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
        self._check()
        if self._records is None:
            raise no_history()
        return self._records

    # Leases

    async def grant(self, ttl: float) -> tuple[str, float]:
        self._check()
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
        # A holder may tidy up after a lease that has run out, which must still count as expired.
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

    def _check(self) -> None:
        self.hub.guard.check()
        if self.hub.failure is not None:
            raise self.hub.raising(self.hub.failure)


def _json_in(held: Mapping[str, Held]) -> Callable[[str], bytes | None]:
    return {key: json for key, (_, json) in held.items()}.get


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
