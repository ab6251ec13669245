"""The state of a fleet, as the ``status`` command and the live page show it.

It is a pure function of three kinds of key: replicas' records, services' settings and routers'
reports. Anyone who may write those keys may write anything there, so whatever cannot be read
becomes a problem in the result, and never an error.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

from ..._core.tasks.slices import SLICE, Steps
from ..._http.messages.credentials import hide_password
from ..replica import Replica, from_record
from .reports import RouterReport, read_report
from .service_settings import ServiceSettings, read_settings
from .verdicts import SEVERITIES, Observations, Severity, judge

RECORDS, SETTINGS, REPORTS = PREFIXES = ("replicas/", "_services/", "_routers/")

NO_REPORTS = (
    "no router reports, so health and traffic are unknown; "
    "a gateway or a router on a client reports if its token may write `_routers/`"
)

_STATE_ORDER = {state: place for place, state in enumerate(SEVERITIES)}
_SEVERITY_ORDER = {"sick": 0, "notice": 1, "ok": 2}
#: The states in which no router sends a replica new calls.
_OUT_OF_USE = {"malformed", "unavailable", "ejected", "draining", "drained", "standby"}


class ReplicaStatus(msgspec.Struct, kw_only=True):
    """One replica. Figures are over all routers, and None where none of them knows."""

    id: str
    state: str
    severity: Severity
    reason: str
    address: str | None = None
    version: str | None = None
    zone: str | None = None
    node: str | None = None
    capacity: int | None = None
    routers: int
    in_flight: int | None
    calls: float | None
    error_rate: float | None
    latency: float | None


class VersionShare(msgspec.Struct):
    """A version's share of the calls, from 0 to 1. Replicas with no version are under ""."""

    version: str
    wanted: float | None
    real: float | None
    replicas: int


class ServiceStatus(msgspec.Struct, kw_only=True):
    """One service. ``calls``, ``shed`` and ``failures`` are a second."""

    service: str
    severity: Severity
    routers: int
    queued: int | None
    in_flight: int | None
    calls: float | None
    shed: float | None
    failures: float | None
    split: list[VersionShare]
    problems: list[str]
    notes: list[str]
    replicas: list[ReplicaStatus]


def parse_key(key: str) -> tuple[str, str, str] | None:
    """Which of ``PREFIXES`` a key is under, its service and its id; None if routers ignore it."""
    kind, _, rest = key.partition("/")
    service, slash, id = rest.partition("/")
    prefix = f"{kind}/"
    if prefix in PREFIXES and service and bool(slash) == (prefix != SETTINGS):
        return prefix, service, id
    return None


def read_record(id: str, value: object) -> Replica | str:
    """The replica, or what is wrong with its record."""
    try:
        return from_record(id, value)
    except (TypeError, ValueError) as error:
        return str(error)


def status_steps(
    state: Mapping[str, Any], service: str | None = None
) -> Steps[list[ServiceStatus]]:
    """The status of one service or of all, the sickest first, from keys and their values."""
    services: defaultdict[str, _Service] = defaultdict(_Service)
    for count, key in enumerate(sorted(state), 1):
        if not count % (SLICE // 8):
            yield
        if (parsed := parse_key(key)) is None or service not in (None, parsed[1]):
            continue
        prefix, name, id = parsed
        if prefix == RECORDS:
            services[name].records[id] = read_record(id, state[key])
        elif prefix == SETTINGS:
            services[name].settings = read_settings(state[key])
        else:
            services[name].add_report(id, state[key])
            yield
    found = []
    for name, each in services.items():
        found.append((yield from each.status(name)))
    return sorted(found, key=lambda each: (_SEVERITY_ORDER[each.severity], each.service))


@attrs.define(eq=False)
class _Service:
    """Owns what the keys of one service have said so far."""

    records: dict[str, Replica | str] = attrs.Factory(dict)
    settings: ServiceSettings | None = None
    reports: list[RouterReport] = attrs.Factory(list)
    bad_reports: list[str] = attrs.Factory(list)
    seen: defaultdict[str, Observations] = attrs.Factory(lambda: defaultdict(Observations))

    def add_report(self, router: str, value: object) -> None:
        try:
            report = read_report(value)
        except ValueError as error:
            self.bad_reports.append(f"the report of router {router} is left out: {error}")
            return
        self.reports.append(report)
        for id, replica in report.replicas.items():
            self.seen[id].add(router, replica)

    def status(self, name: str) -> Steps[ServiceStatus]:
        replicas = []
        for count, id in enumerate(self.records.keys() | self.seen.keys(), 1):
            replicas.append(self._replica_status(id))
            if not count % (SLICE // 8):
                yield
        replicas.sort(key=lambda each: (_STATE_ORDER[each.state], each.id))
        split = self._split()
        problems, notes = self._problems(replicas), self._notes(split)
        severities = [each.severity for each in replicas[:1]]
        severities += ["sick"] if problems else ["notice"] if notes else ["ok"]

        def total(field: str) -> Any:
            return sum(getattr(each, field) for each in self.reports) if self.reports else None

        return ServiceStatus(
            service=name,
            severity=min(severities, key=_SEVERITY_ORDER.__getitem__),
            routers=len(self.reports),
            queued=total("queued"),
            in_flight=total("in_flight"),
            calls=total("calls"),
            shed=total("shed"),
            failures=total("failures"),
            split=split,
            problems=problems,
            notes=notes,
            replicas=replicas,
        )

    def _replica_status(self, id: str) -> ReplicaStatus:
        record, seen = self.records.get(id), self.seen[id]
        state, reason = judge(id, record, self.settings, seen)
        status = ReplicaStatus(
            id=id,
            state=state,
            severity=SEVERITIES[state],
            reason=reason,
            routers=seen.routers,
            in_flight=seen.in_flight if seen.routers else None,
            calls=seen.calls if seen.routers else None,
            error_rate=seen.error_rate,
            latency=seen.latency,
        )
        if isinstance(record, Replica):
            status.address, status.version = hide_password(record.address), record.version
            status.zone, status.node = record.zone, record.node
            status.capacity = record.max_ongoing_requests
        return status

    def _split(self) -> list[VersionShare]:
        wanted = (self.settings and self.settings.split) or {}
        listed = Counter(
            each.version or "" for each in self.records.values() if isinstance(each, Replica)
        )
        calls: defaultdict[str, float] = defaultdict(float)
        for report in self.reports:
            for version, rate in report.versions.items():
                calls[version] += rate
        versions = sorted({*wanted, *listed, *filter(calls.get, calls)})
        if not any(versions):
            return []
        all_wanted, all_calls = sum(wanted.values()), sum(calls.values())
        return [
            VersionShare(
                version,
                wanted.get(version, 0) / all_wanted if all_wanted else None,
                calls[version] / all_calls if all_calls else None,
                listed[version],
            )
            for version in versions
        ]

    def _problems(self, replicas: list[ReplicaStatus]) -> list[str]:
        problems = []
        reported = (each.settings_error for each in self.reports if each.settings_error)
        bad = self.settings.problems.values() if self.settings else ()
        if error := "; ".join(bad) or next(reported, None):
            problems.append(f"a setting is bad, so routers keep its last good value: {error}")
        # A service that is scaled down to nothing is well, for as long as no one calls it.
        needed = replicas or any(each.queued or each.calls for each in self.reports)
        if needed and all(each.state in _OUT_OF_USE for each in replicas):
            problems.append("no replica can take calls")
        problems += self.bad_reports[:1]
        if len(self.bad_reports) > 1:
            problems[-1] += f" (and {len(self.bad_reports) - 1} more)"
        return problems

    def _notes(self, split: list[VersionShare]) -> list[str]:
        notes = [] if self.reports else [NO_REPORTS]
        if any(each.shed for each in self.reports):
            notes.append("routers are shedding calls; add replicas, or send less")
        if omitted := max((each.omitted for each in self.reports), default=0):
            notes.append(f"reports leave out up to {omitted} of the healthiest replicas")
        if missing := [each.version for each in split if each.wanted and not each.replicas]:
            notes.append(f"in the split, but no replica has that version: {_some(missing)}")
        if self.settings is not None:
            if gone := sorted(self.settings.drained - self.records.keys() - self.seen.keys()):
                notes.append(f"drained, but not listed: {_some(gone)}")
            if unknown := sorted(self.settings.unknown):
                notes.append(f"unknown settings, which routers ignore: {_some(unknown)}")
        return notes


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more
