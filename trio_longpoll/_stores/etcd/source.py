"""The source whose state lives in an etcd cluster.

A publish is one transaction, which also stores its record in the history. The record needs the old
values. They come from the source's copy, which may be behind, so the transaction compares their
revisions. If one has moved, the values are read from etcd for another try.
"""

import logging
import math
import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from typing import NamedTuple, final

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
from .cluster import Cluster, EtcdMember, EtcdRequest
from .copy import OldValue
from .expiry import leave_tombstones, tombstone_id
from .feed import EtcdFeed
from .journal import EtcdJournal
from .namespace import Namespace, revision_is
from .replies import EtcdReply, LeaseExistsError, NoSpaceError, NoSuchLeaseError

logger = logging.getLogger("trio_longpoll.etcd")

#: How long a write that etcd has answered waits to come back on the watch.
ECHO_SECONDS = 1.0
#: No key has this revision, and it is the largest that etcd takes.
NEVER = 2**63 - 1
#: After losing this many races with other writers of its keys, a publish is recorded without its
#: values. So keeping a history never starves a writer.
TRIES = 32


class Outcome(NamedTuple):
    """What came of a publish's transaction."""

    marker: bytes
    reply: EtcdReply
    changed: bool
    #: The keys that failed ``expect``.
    conflicts: Sequence[str] = ()


@final
class EtcdBackend(Backend):
    """Writes to etcd, and answers reads from a copy of the namespace that its feed keeps."""

    def __init__(self, cluster: Cluster, namespace: Namespace, kept_entries: int) -> None:
        super().__init__("etcd source")
        self._cluster = cluster
        self._namespace = namespace
        self.hub.demand = self._feed = EtcdFeed(self.hub, cluster, namespace)
        self._records = EtcdJournal(cluster, namespace, kept_entries) if kept_entries else None
        #: For each key that is being written, the end of the last publish in line for it.
        self._last_in_line: dict[str, trio.Event] = {}

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        if self._records is not None:
            await self._namespace.migrate()
        await self._feed.load()
        self.hub.publishes = 0
        async with self.running() as nursery:
            nursery.start_soon(self._feed.run)
            nursery.start_soon(self._feed.watchdog.run)
            if self._records is not None:
                nursery.start_soon(self._records.keep_trimmed)
            for member in self._cluster.failover.peers:
                nursery.start_soon(member.pool.reactor.run)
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
        values = publish.encoded or await encode_sliced(publish.updates)
        if publish.lease_id is not None and not values:
            await self._ask_about_lease("lease/timetolive", publish.lease_id)
        if removals := self._feed.copy.removals_of(map(self._namespace.stored_key, publish.remove)):
            await leave_tombstones(self._cluster, [tombstone_id(*each) for each in removals])
        outcome = await self._write_in_turn(publish, values)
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

    async def _write_in_turn(self, publish: Publish, values: Mapping[str, bytes]) -> Outcome:
        """Publishes of the same keys go in turn, since each outdates the next one's old values."""
        keys = self._recorded_keys(publish, values)
        line, done = self._last_in_line, trio.Event()
        earlier = dict.fromkeys(line[key] for key in keys if key in line)
        line |= dict.fromkeys(keys, done)
        try:
            if earlier:
                with trio.move_on_after(self._cluster.failover.timeout) as waiting:
                    for each in earlier:
                        await each.wait()
                if waiting.cancelled_caught:
                    raise SourceUnavailableError(
                        "earlier publishes of the same keys are still waiting for etcd"
                    )
            return await self._write(publish, values, keys, copy_is_behind=bool(earlier))
        finally:
            done.set()
            for key in keys:
                if line.get(key) is done:
                    del line[key]

    def _recorded_keys(self, publish: Publish, values: Mapping[str, bytes]) -> list[str]:
        """The keys whose old values the history may need. It leaves out leased values."""
        if self._records is None:
            return []
        if publish.lease_id is None:
            return [*values, *publish.remove]
        return [*(key for key in values if self._feed.copy.old_value(key).json), *publish.remove]

    async def _write(
        self, publish: Publish, values: Mapping[str, bytes], keys: list[str], copy_is_behind: bool
    ) -> Outcome:
        feed, journal = self._feed, self._records
        operations = await self._operations(publish, values)
        erased = ""  # Why the record has no values, once it cannot have them.
        nested, tries = False, 0
        while True:
            marker, epoch = feed.copy.marker, self.hub.changes.epoch
            known = feed.newest_revision()
            expected = self._expected_revisions(publish.expect)
            stored = None
            try:
                if copy_is_behind and not erased:
                    held = await self._read_old_values(keys)
                else:
                    held = {key: feed.copy.old_value(key) for key in keys}
                old = {key: each.json for key, each in held.items()}
                if journal and (record := record_of(publish, values, epoch, old.get)):
                    record = record.without(record.keys(), erased) if erased else record
                    stored = journal.prepare(record, known)
                success = _nest(operations) if nested else operations
                reply = await self._cluster.write(
                    {
                        **self._conditions(marker, expected, {} if erased else held),
                        "success": [*success, stored.put] if stored else success,
                    }
                )
            except NoSuchLeaseError:
                raise lease_lost(publish.lease_id or "") from None
            except LimitError:
                if nested or not keys:
                    raise
                # The record may be what does not fit. First leave out its values and their
                # comparisons. If that is not enough, nest operations to make room for it.
                erased, nested = TOO_LARGE, bool(erased)
                continue
            except NoSpaceError:
                if values or not stored:
                    raise
                # Removing keys is how an operator makes room, so that must not need any.
                logger.warning("etcd is full, so the history will lack a removal of %r", keys)
                journal = None
                continue

            if reply.succeeded:
                changed = bool(values) or _deleted_any(reply)
                # A write that changes something gets a new revision, unless etcd has gone back.
                if reply.header.revision < known + changed:
                    feed.note_repeat(epoch)
                if journal and stored:
                    await journal.complete(stored, reply.header.revision)
                return Outcome(marker, reply, changed)
            markers, *found = (each["response_range"].kvs for each in reply.responses)
            if not markers or markers[0].value != marker:
                await feed.wait_for_new_marker(marker)
                continue
            revisions = (kvs[0].mod_revision if kvs else 0 for kvs in found)
            if wrong := [k for k, at in zip(expected, revisions, strict=True) if expected[k] != at]:
                return Outcome(marker, reply, False, wrong)
            copy_is_behind = True
            if (tries := tries + 1) == TRIES:
                erased = "others kept writing it at the same time"

    async def _read_old_values(self, keys: list[str]) -> dict[str, OldValue]:
        reads = [{"request_range": {"key": self._namespace.stored_key(key)}} for key in keys]
        try:
            reply = await self._cluster.call("kv/txn", {"success": reads})
        except SourceUnavailableError as error:
            error.maybe_applied = False  # The publish itself has not been sent.
            raise
        return {
            key: await self._feed.copy.old_value_in(key, each["response_range"].kvs)
            for key, each in zip(keys, reply.responses, strict=True)
        }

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

    def _conditions(
        self, marker: bytes, expected: Mapping[str, int], held: Mapping[str, OldValue]
    ) -> EtcdRequest:
        """What a transaction compares, and the reads that tell which comparison has failed."""
        namespace = self._namespace
        revisions = dict(expected)
        for key, (revision, _) in held.items():
            revisions[key] = revision if expected.get(key, revision) == revision else NEVER
        # Revisions mean something within one epoch only, so the marker is compared too.
        compare = [namespace.marker_is(marker)]
        failure: list[EtcdRequest] = [{"request_range": {"key": namespace.marker_key}}]
        for key, revision in revisions.items():
            compare.append(revision_is(stored_key := namespace.stored_key(key), revision))
            if key in expected:
                failure.append({"request_range": {"key": stored_key, "keys_only": True}})
        return {"compare": compare, "failure": failure}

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
        """Return the ttl in etcd's answer. A lease that is gone has 0 if renewed, and else -1."""
        reply = await self._cluster.call(path, {"ID": self._namespace.lease_number(lease_id)})
        if reply.ttl < (1 if path == "lease/keepalive" else 0):
            raise lease_lost(lease_id)
        return float(reply.ttl)


def _nest(operations: list[EtcdRequest]) -> list[EtcdRequest]:
    """Make room for the record in a transaction that is at etcd's limit of operations.

    etcd counts a transaction's own operations plus those of its largest inner one. So six
    operations in two inner transactions count as five.
    """
    inner = [{"request_txn": {"success": operations[at : at + 3]}} for at in (0, 3)]
    return [*inner, *operations[6:]]


def _deleted_any(reply: EtcdReply) -> bool:
    inner = (each for response in reply.responses for each in response.values())
    return bool(reply.deleted) or any(map(_deleted_any, inner))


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
        backend = EtcdBackend(cluster, Namespace(cluster, namespace), check_history(history))
        backend.has_credentials = credentials is not None or ssl_context is not None
        async with backend.opened():
            yield Source(backend)
