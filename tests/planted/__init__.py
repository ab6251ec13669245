"""The faults that ``nox -s faults`` plants. Each breaks a promise that the manual makes."""

from typing import NamedTuple


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    tests: str


FAULTS = [
    Fault(
        "let a token remove keys outside its grant",
        "_server/access/callers.py",
        "chain(publish.updates, publish.remove)",
        "publish.updates",
        "tests/server/test_grants_hold.py",
    ),
    Fault(
        "keep the streams of a token whose grant has narrowed",
        "_server/access/grants.py",
        "or not after[digest].read.includes(grant.read)",
        "",
        "tests/server/test_named_tokens.py",
    ),
    Fault(
        "let the read token write",
        "_server/authorizer.py",
        'raise Refusal(403, "the token is read-only")',
        "return self._writer",
        "tests/server tests/client",
    ),
    Fault(
        "show keys outside the grant, in the history",
        "_server/routes/history.py",
        "Query(keys, prefixes, query.limit, query.before, query.id)",
        "query",
        "tests/server/test_history.py",
    ),
    Fault(
        "show a long commit half done",
        "_core/listening/subscription.py",
        "return self in hub.held or hub.committing.overlaps(self.names)",
        "return False",
        "tests/core/test_long_commits.py tests/core/test_slices.py",
    ),
    Fault(
        "drop the removals that a resync finds",
        "_core/listening/mirror.py",
        "for prefix in batch.complete:",
        "for prefix in ():",
        "tests/server tests/client",
    ),
    Fault(
        "take another epoch's cursor for our own",
        "_core/state/snapshots.py",
        "self._earlier_epochs.get(epoch, -1)",
        "self._earlier_epochs.get(epoch, self.position)",
        "tests/server tests/client",
    ),
    Fault(
        "count the server's own stall against leases",
        "_core/leases/table.py",
        "self._stalled += stall",
        "pass",
        "tests/core/test_leases.py",
    ),
    Fault(
        "send a publish of unknown outcome again",
        "_http/failover.py",
        "(error.maybe_applied and not repeatable)",
        "False",
        "tests/client/test_recovery.py",
    ),
    Fault(
        "tell no feed that the server is stale",
        "_server/routes/listening.py",
        "            feed.force_batch()",
        "            pass",
        "tests/server/test_staleness.py",
    ),
    Fault(
        "check expect against memory, not the commit under way",
        "_stores/sqlite/group.py",
        "check_expectations(publish.expect, self._get)",
        "check_expectations(publish.expect, self._hub.changes.get)",
        "tests/stores/sqlite",
    ),
    Fault(
        "leave expect out of etcd's transaction",
        "_stores/etcd/source.py",
        '{"compare": compare, ',
        '{"compare": compare[:1], ',
        "tests/stores/etcd",
    ),
    Fault(
        "acknowledge a publish without storing its entry",
        "_stores/sqlite/file.py",
        "if group.records:",
        "if len(group.records) > 1:",
        "tests/stores/sqlite/test_history.py",
    ),
    Fault(
        "leave a forgotten secret in the SQLite file",
        "_stores/sqlite/file.py",
        'self._db.execute("VACUUM")',
        "pass",
        "tests/stores/sqlite/test_history.py",
    ),
    Fault(
        "let a leader publish on its own word that it leads",
        "_lead.py",
        "expect = {**expect, term.key: term.snapshot_id}",
        "pass",
        "tests/test_lead.py -k never_both",
    ),
    Fault(
        "write a service's settings over another's edit",
        "_cli/writing.py",
        "change, ids | expect",
        "change, expect",
        "tests/cli/test_steering.py",
    ),
    Fault(
        "leave the call of a cancelled asyncio task running",
        "_bridge/portal.py",
        "            self._request_cancel()\n            await self.ended.future()\n",
        "",
        "tests/bridge/test_aio.py -k cancelling_a_task",
    ),
    Fault(
        "stop a registered server before routers hear of its removal",
        "_cli/sidecar/listing.py",
        "self._unlisted_at + options.drain_delay\n",
        "self._unlisted_at\n",
        "tests/cli/test_register.py -k whole_delay",
    ),
    Fault(
        "register over a successor",
        "_routing/discovery/registration.py",
        "if not superseded and not intact",
        "if not intact",
        "tests/routing/discovery/test_registration.py",
    ),
    Fault(
        "take an expiry for a removal",
        "_routing/discovery/membership.py",
        "(expired or batch.reset)",
        "batch.reset",
        "tests/routing/discovery/test_membership.py",
    ),
    Fault(
        "have a gateway with no key answer to any name",
        "_gateway/headers.py",
        "self._local_names_only = local_names_only",
        "self._local_names_only = False",
        "tests/gateway/test_hosts.py",
    ),
    Fault(
        "let an encoded path climb out through the gateway",
        "_gateway/paths.py",
        'path, before = unquote_to_bytes(_shorten_escapes(b"%", path)), path',
        "before = path",
        "tests/gateway/test_fuzzing.py",
    ),
]
