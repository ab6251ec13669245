"""A replica, and the record by which it is known."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, final

import attrs

from .._core.arguments import check_count, check_text
from .._http.messages.credentials import hide_password


def check_service(service: object) -> str:
    name = check_text(service, "a service's name")
    if "/" in name:
        raise ValueError(f"a service's name must not hold a slash, which ends it in keys: {name!r}")
    return name


def _as_models(models: Iterable[str]) -> tuple[str, ...]:
    if isinstance(models, str | bytes | Mapping) or not isinstance(models, Iterable):
        raise TypeError(f"a replica's models must be a list of strings, not {models!r}")
    return tuple(check_text(model, "each of a replica's models") for model in models)


@final
@attrs.frozen
class Replica:
    """One instance of a service: the key ``replicas/{service}/{id}`` and its value.

    Attributes:
        id: Its name, unique in the service.
        address: Where the transport finds it.
        max_ongoing_requests: Its capacity.
        weight: Its share of the traffic, relative to the others. With 0 it gets nothing new.
        node: The machine that it runs on, for :class:`Locality`.
        zone: The zone that it runs in, for :class:`Locality`.
        models: What it has loaded, for :class:`ModelAffinity`.
        metadata: Any JSON, for filters and policies of your own.
        version: What it runs, for a service's ``split``.
        unhealthy: Why it fails its own health check, if it does. It then gets calls only while no
            healthy replica can take them.

    Raises:
        TypeError, ValueError: A field is of the wrong type, empty or out of range.
    """

    id: str
    address: str = attrs.field(repr=lambda address: repr(hide_password(address)))
    max_ongoing_requests: int = attrs.field(default=100, kw_only=True)
    weight: float = attrs.field(default=1, kw_only=True)
    node: str | None = attrs.field(default=None, kw_only=True)
    zone: str | None = attrs.field(default=None, kw_only=True)
    models: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_as_models)
    metadata: Any = attrs.field(factory=dict, kw_only=True, hash=False)
    version: str | None = attrs.field(default=None, kw_only=True)
    unhealthy: str | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        of = f"of replica {check_text(self.id, 'the id of a replica')!r}"
        check_text(self.address, f"the address {of}")
        check_count(self.max_ongoing_requests, f"max_ongoing_requests {of}", 1)
        if isinstance(self.weight, bool) or not isinstance(self.weight, int | float):
            raise TypeError(f"the weight {of} must be a number, not {self.weight!r}")
        # Bounded, so that sums and ratios of weights stay finite.
        if self.weight != 0 and not math.ulp(1) < self.weight < 1e15:
            raise ValueError(f"the weight {of} must be 0, or from 1e-15 to 1e15, not {self.weight}")
        for name in "node", "zone", "version", "unhealthy":
            if (text := getattr(self, name)) is not None:
                check_text(text, f"the {name} {of}")


_OPTIONAL = [field.name for field in attrs.fields(Replica) if field.kw_only]


def check_replica(replica: object) -> Replica:
    if not isinstance(replica, Replica):
        raise TypeError(f"expected a Replica(id, address), not {replica!r}")
    return replica


def prefix_of(service: str) -> str:
    return f"replicas/{service}/"


def to_record(replica: Replica) -> dict[str, Any]:
    record = {name: getattr(replica, name) for name in ("address", *_OPTIONAL)}
    record["models"] = list(replica.models)
    if replica.unhealthy is not None:
        # A reader that knows nothing of this field sees a weight of 0, and sends it nothing.
        record["unhealthy"] = {"reason": replica.unhealthy, "weight": replica.weight}
        record["weight"] = 0
    return {name: value for name, value in record.items() if value is not None}


def from_record(replica_id: str, record: object) -> Replica:
    """Read a key's value. Unknown fields are ignored, and a null is an absent field.

    Raises:
        TypeError, ValueError: The record is malformed.
    """
    if isinstance(record, Replica):  # Published as it is, in this process.
        return attrs.evolve(record, id=replica_id)
    if not isinstance(record, Mapping):
        raise TypeError(f'it must be an object with an "address", not {type(record).__name__}')
    if "address" not in record:
        raise ValueError('it has no "address"')
    fields = {name: record[name] for name in _OPTIONAL if record.get(name) is not None}
    capacity = fields.get("max_ongoing_requests")
    if isinstance(capacity, float) and capacity.is_integer():  # Some languages have only floats.
        fields["max_ongoing_requests"] = int(capacity)
    if (check := fields.get("unhealthy")) is not None:
        if not isinstance(check, Mapping) or "reason" not in check:
            raise TypeError('its "unhealthy" must be an object with a "reason"')
        fields["unhealthy"], fields["weight"] = check["reason"], check.get("weight", 1)
    version = fields.pop("version", "")
    if type(version) not in (str, int):  # As a number, 1.10 has become 1.1 before we see it.
        raise TypeError(
            f"its version must be a string or a whole number, not {version!r}; quote it"
        )
    fields["version"] = str(version) or None
    return Replica(replica_id, record["address"], **fields)
