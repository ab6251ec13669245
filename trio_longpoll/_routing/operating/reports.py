"""The keys ``_routers/{service}/{id}``, in which routers say what they see.

Rates are a second, over the last few seconds. Fields at their defaults are left out, and unknown
ones are ignored.
"""

import zlib
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..replica import Replica

FORMAT = 1
#: The seconds for which a report outlives a router that has died or is cut off.
TTL = 10.0

# Bounded, so that sums of them stay finite.
Count = Annotated[int, Meta(ge=0, le=10**15)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]


class ReplicaReport(Struct, omit_defaults=True, gc=False):
    state: str = "usable"
    #: Why it is not usable, or that it is kept although it is not listed.
    reason: str = ""
    in_flight: Count = 0
    calls: Amount = 0.0
    errors: Amount = 0.0
    latency: Amount | None = None
    #: How many times as long as its peers it has proved to take.
    slowness: Amount = 1.0


class RouterReport(Struct, omit_defaults=True):
    format: int
    #: The seconds from one report to the next, while anything changes.
    interval: Amount = 1.0
    queued: Count = 0
    in_flight: Count = 0
    calls: Amount = 0.0
    shed: Amount = 0.0
    failures: Amount = 0.0
    #: The calls to each version, with the empty string for replicas that have none.
    versions: dict[str, Amount] = {}
    settings_error: str | None = None
    replicas: dict[str, ReplicaReport] = {}
    #: How many replicas there was no room for.
    omitted: Count = 0
    #: The ``fingerprint`` of every replica that has calls from the router or may get some. None is
    #: left out, so a replica that is stopping can tell from this that the router has let go of it.
    using: list[str] = []
    #: The router has taken in the service's records up to this snapshot id, at least.
    snapshot_id: str | None = None


def fingerprint(replica: Replica) -> str:
    """A short name that tells a replica from a successor with the same id at another address."""
    return f"{zlib.crc32(f'{replica.id} {replica.address}'.encode(errors='replace')):08x}"


def reports_prefix(service: str) -> str:
    return f"_routers/{service}/"


def read_report(value: object) -> RouterReport:
    """Raises ValueError if the value is no report, or is of a later format."""
    try:
        report = msgspec.convert(value, RouterReport)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
    if report.format != FORMAT:
        raise ValueError(f"it is in format {report.format}, and this release reads {FORMAT}")
    return report
