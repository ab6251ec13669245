"""The state of a fleet, as the ``status`` command and the live page show it.

It comes from three kinds of key: replicas' records, services' settings and routers'
reports. Anyone who may write those keys may write anything there, so whatever cannot be read
becomes a problem in the result, and never an error.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean
from typing import Any

import attrs
import msgspec

from ..._core.tasks.slices import SLICE, Steps
from ..._http.messages.credentials import hide_password
from ..replica import Replica, from_record
from .reports import Ages, Calls, RouterReport, add_up, read_report
from .service_settings import ServiceSettings, read_settings, troubles_prefix
from .verdicts import SEVERITIES, Severity, Views, judge, judge_callers

RECORDS, SETTINGS, REPORTS = PREFIXES = ("replicas/", "_services/", "_routers/")

LATE = "the router has died or is cut off, or the state server hangs"
NO_REPORTS = (
    "no router reports, so health and traffic are unknown; "
    "a gateway or a router on a client reports if its token may write `_routers/`"
)

_STATE_ORDER = {state: place for place, state in enumerate(SEVERITIES)}
_SEVERITY_ORDER = {"sick": 0, "notice": 1, "ok": 2}


class ReplicaStatus(msgspec.Struct):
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
    routers: int = 0
    in_flight: int | None = None
    calls: float | None = None
    error_rate: float | None = None
    latency: float | None = None
    #: The seconds since the last of the calls that those two figures rest on.
    age: int | None = None


class ModelStatus(Calls, kw_only=True, omit_defaults=False):
    """What the callers of one model get. Calls with no listed model are under ""."""

    model: str
    problem: str


class VersionShare(msgspec.Struct):
    """A version's share of the calls, from 0 to 1. Replicas with no version are under ""."""

    version: str
    wanted: float | None
    real: float | None
    replicas: int


class ServiceStatus(msgspec.Struct, kw_only=True):
    """One service. ``calls``, ``shed`` and ``failures`` are rates per second."""

    service: str
    severity: Severity
    routers: int
    #: Of the oldest report in the sums. None if no router has had a call in the last minute.
    age: float | None
    queued: int | None
    in_flight: int | None
    calls: float | None
    shed: float | None
    failures: float | None
    models: list[ModelStatus]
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


def status_steps(state: Mapping[str, Any], ages: Ages | None = None) -> Steps[list[ServiceStatus]]:
    """The status of each service, the sickest first. Pass the same ``ages`` each time."""
    services: defaultdict[str, _Service] = defaultdict(_Service)
    ages = ages or Ages()
    for key, age in ages.of_lost({key for key in state if key.startswith(REPORTS)}).items():
        _, name, id = key.split("/", 2)
        services[name].left_out.append(f"router {id} has been silent for {age:.0f} s; {LATE}")
    for count, key in enumerate(sorted(state), 1):
        if not count % (SLICE // 8):
            yield
        name = key.partition("/")[2].partition("/")[0]
        if key.startswith(troubles_prefix(name)) and isinstance(state[key], list):
            services[name].troubles.update(dict.fromkeys(map(str, state[key])))
        if (parsed := parse_key(key)) is None:
            continue
        prefix, name, id = parsed
        if prefix == RECORDS:
            services[name].records[id] = read_record(id, state[key])
        elif prefix == SETTINGS:
            services[name].settings = read_settings(state[key])
        else:
            services[name].add_report(id, state[key], key, ages)
            yield
    found = []
    for name, each in services.items():
        found.append((yield from each.status(name)))
    return sorted(found, key=lambda each: (_SEVERITY_ORDER[each.severity], each.service))


@attrs.define(eq=False)
class _Service:
    """What the keys of one service have said so far."""

    records: dict[str, Replica | str] = attrs.Factory(dict)
    settings: ServiceSettings = attrs.Factory(ServiceSettings)
    reports: list[RouterReport] = attrs.Factory(list)
    ages: list[float] = attrs.Factory(list)
    #: Why the targets of ``discover`` cannot be read. Several processes may say the same.
    troubles: dict[str, None] = attrs.Factory(dict)
    left_out: list[str] = attrs.Factory(list)
    views: defaultdict[str, Views] = attrs.Factory(lambda: defaultdict(dict))

    def add_report(self, router: str, value: object, key: str, ages: Ages) -> None:
        try:
            report = read_report(value)
            ages.note_start(key, report)
            if report.time is not None:
                if (age := ages.of(key, report.time)) > 2 * report.interval + 1:
                    ages.late.add(key)
                    raise ValueError(f"it is {age:.0f} s old; {LATE}")
                self.ages.append(round(age, 1))
        except ValueError as error:
            self.left_out.append(f"the report of router {router} is left out: {error}")
            return
        self.reports.append(report)
        for id, replica in report.replicas.items():
            self.views[id][router] = replica

    def status(self, name: str) -> Steps[ServiceStatus]:
        replicas = []
        for count, id in enumerate(self.records.keys() | self.views.keys(), 1):
            replicas.append(self._replica_status(id))
            if not count % (1 + SLICE // 4 // (2 + len(self.reports))):
                yield
        replicas.sort(key=lambda each: (_STATE_ORDER[each.state], each.id))
        split, models = self._split(), self._models()
        problems, notes = self._problems(models, replicas), self._notes(split)
        severities = [each.severity for each in replicas[:1]]
        severities += ["sick"] if problems else ["notice"] if notes else ["ok"]

        def total(field: str) -> Any:
            return sum(getattr(each, field) for each in self.reports) if self.reports else None

        return ServiceStatus(
            service=name,
            severity=min(severities, key=_SEVERITY_ORDER.__getitem__),
            routers=len(self.reports),
            age=max(self.ages, default=None),
            **{each: total(each) for each in ("queued", "in_flight", "calls", "shed", "failures")},
            models=models,
            split=split,
            problems=problems,
            notes=notes,
            replicas=replicas,
        )

    def _models(self) -> list[ModelStatus]:
        parts = defaultdict(list)
        for report in self.reports:
            for model, calls in report.models.items():
                parts[model].append(calls)
        totals = {model: add_up(parts[model]) for model in sorted(parts)}
        return [
            ModelStatus(*msgspec.structs.astuple(calls), model=model, problem=judge_callers(calls))
            for model, calls in totals.items()
        ]

    def _replica_status(self, id: str) -> ReplicaStatus:
        record, views = self.records.get(id), list(self.views[id].values())
        calls = add_up(views)
        state, reason = judge(id, record, self.settings, self.views[id], calls)
        status = ReplicaStatus(id, state, SEVERITIES[state], reason, routers=len(views))
        if views:
            status.in_flight, status.calls = sum([each.in_flight for each in views]), calls.calls
        if calls.recent:
            status.error_rate, status.age = calls.failed / calls.recent, calls.age
        # Weighted by calls. The tiny weight keeps a last known latency if no router calls it now.
        if timed := [(v.latency, v.calls or 1e-9) for v in views if v.latency is not None]:
            status.latency = fmean(*zip(*timed, strict=True))
        if isinstance(record, Replica):
            status.address, status.version = hide_password(record.address), record.version
            status.zone, status.node = record.zone, record.node
            status.capacity = record.max_ongoing_requests
        return status

    def _split(self) -> list[VersionShare]:
        wanted = self.settings.split or {}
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

    def _problems(self, models: list[ModelStatus], replicas: list[ReplicaStatus]) -> list[str]:
        problems = [
            f"{f'model {each.model}: ' if each.model else ''}{each.problem}"
            for each in models
            if each.problem
        ]
        reported = (each.settings_error for each in self.reports if each.settings_error)
        if error := "; ".join(self.settings.problems.values()) or next(reported, None):
            problems.append(f"a setting is bad, so routers keep its last good value: {error}")
        # A service that is scaled down to nothing is well, for as long as no one calls it.
        needed = replicas or any(each.queued or each.calls for each in self.reports)
        if needed and all(map(self._is_out_of_use, replicas)):
            problems.append("no replica can take calls")
        if more := len(self.left_out[1:]):
            self.left_out[0] += f" (and {more} more)"
        return [*problems, *self.troubles, *self.left_out[:1]]

    def _is_out_of_use(self, replica: ReplicaStatus) -> bool:
        if replica.state == "malformed" and self.reports:  # Routers keep its last good record.
            return all(each.state != "usable" for each in self.views[replica.id].values())
        return replica.state in ("unavailable", "ejected", "draining", "drained", "standby")

    def _notes(self, split: list[VersionShare]) -> list[str]:
        notes = [] if self.reports or self.left_out else [NO_REPORTS]
        if omitted := max((each.omitted for each in self.reports), default=0):
            notes.append(f"reports leave out up to {omitted} of the healthiest replicas")
        if missing := [
            each.version for each in split if each.wanted and not (each.replicas or each.real)
        ]:
            notes.append(f"in the split, but no replica has that version: {some_of(missing)}")
        if gone := self.settings.drained - self.records.keys() - self.views.keys():
            notes.append(f"drained, but not listed: {some_of(gone)}")
        if unknown := self.settings.unknown:
            notes.append(f"unknown settings, which routers ignore: {some_of(unknown)}")
        return notes


def some_of(names: Collection[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, sorted(names)[:5])) + more
