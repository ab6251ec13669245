"""A publish as one etcd transaction, which also stores its record in the history.

The record needs the old values. They come from the source's copy, which may be behind, so the
transaction compares their revisions. If one has moved, the values are read from etcd for another
try.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import trio

from ..._core.errors import LimitError, SourceUnavailableError, lease_lost
from ..._core.history import TOO_LARGE, record_of
from ..._core.listening.hub import Hub
from ..._core.publish import Publish
from ..._core.state.snapshots import format_id, parse_id
from ..._core.tasks.slices import in_slices
from .cluster import Cluster
from .copy import Held
from .feed import EtcdFeed
from .journal import EtcdJournal
from .member import EtcdRequest
from .messages import EtcdReply
from .namespace import Namespace, revision_is
from .refusals import NoSpaceError, NoSuchLeaseError

logger = logging.getLogger("trio_longpoll.etcd")

#: No key has this revision, and it is the largest that etcd takes.
NEVER = 2**63 - 1
#: After losing this many races with other writers of its keys, a publish is recorded without its
#: values. So keeping a history never starves a writer.
TRIES = 32


class Outcome(NamedTuple):
    marker: bytes
    reply: EtcdReply
    changed: bool
    #: The keys that failed ``expect``.
    conflicts: Sequence[str] = ()


class Writer:
    """Makes the transactions of one source's publishes."""

    def __init__(
        self,
        hub: Hub,
        cluster: Cluster,
        namespace: Namespace,
        feed: EtcdFeed,
        journal: EtcdJournal | None,
    ) -> None:
        self._hub = hub
        self._cluster = cluster
        self._namespace = namespace
        self._feed = feed
        self._journal = journal
        #: For each key that is being written, the end of the last publish in line for it.
        self._last_in_line: dict[str, trio.Event] = {}

    async def write(self, publish: Publish, values: Mapping[str, bytes]) -> Outcome:
        """Publishes of the same keys go in turn, since each outdates the next one's old values."""
        keys = self._recorded_keys(publish, values)
        line, done = self._last_in_line, trio.Event()
        earlier = [line[key] for key in keys if key in line]
        line |= dict.fromkeys(keys, done)
        try:
            if earlier:
                await self._wait_for(earlier)
            return await self._write(publish, values, keys, copy_is_behind=bool(earlier))
        finally:
            done.set()
            for key in keys:
                if line.get(key) is done:
                    del line[key]

    def _recorded_keys(self, publish: Publish, values: Mapping[str, bytes]) -> list[str]:
        """The keys whose old values the history may need. A heartbeat has none."""
        if self._journal is None:
            return []
        if publish.lease_id is None:
            return [*values, *publish.remove]
        return [*(key for key in values if self._feed.copy.held(key).json), *publish.remove]

    async def _wait_for(self, earlier: list[trio.Event]) -> None:
        with trio.move_on_after(self._cluster.failover.timeout):
            for done in dict.fromkeys(earlier):
                await done.wait()
            return
        raise SourceUnavailableError(
            "earlier publishes of the same keys are still waiting for etcd"
        )

    async def _write(
        self,
        publish: Publish,
        values: Mapping[str, bytes],
        keys: list[str],
        *,
        copy_is_behind: bool,
    ) -> Outcome:
        feed, journal = self._feed, self._journal
        operations = await self._operations(publish, values)
        erased = ""  # Why the record has no values, once it cannot have them.
        nested, tries = False, 0
        while True:
            marker, epoch = feed.copy.marker, self._hub.changes.epoch
            known = feed.newest_revision()
            expected = self._expected_revisions(publish.expect)
            stored = None
            try:
                if copy_is_behind and not erased:
                    held = await self._read_held(keys)
                else:
                    held = {key: feed.copy.held(key) for key in keys}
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
                if reply.header.revision < known + changed:
                    feed.note_repeat(epoch)
                if journal and stored:
                    await journal.complete(stored, reply.header.revision)
                return Outcome(marker, reply, changed)
            markers, *found = (each["response_range"].kvs for each in reply.responses)
            if not markers or markers[0].value != marker:
                await feed.wait_for_marker_after(marker)
                continue
            revisions = (kvs[0].mod_revision if kvs else 0 for kvs in found)
            if wrong := [k for k, at in zip(expected, revisions, strict=True) if expected[k] != at]:
                return Outcome(marker, reply, False, wrong)
            copy_is_behind = True
            if (tries := tries + 1) == TRIES:
                erased = "others kept writing it at the same time"

    async def _read_held(self, keys: list[str]) -> dict[str, Held]:
        reads = [{"request_range": {"key": self._namespace.stored_key(key)}} for key in keys]
        try:
            reply = await self._cluster.call("kv/txn", {"success": reads})
        except SourceUnavailableError as error:
            error.maybe_applied = False  # The publish itself has not been sent.
            raise
        return {
            key: await self._feed.copy.held_in(key, each["response_range"].kvs)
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
                ours = snapshot_id == format_id(self._hub.changes.epoch, revision)
                revisions[key] = revision if ours and 0 < revision < NEVER else NEVER
        return revisions

    def _conditions(
        self, marker: bytes, expected: Mapping[str, int], held: Mapping[str, Held]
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
