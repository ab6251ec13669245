"""Bounds on what crosses the wire."""

import math
from typing import Any, final

import attrs
from attrs.validators import optional

from .._core.arguments import check_count, check_number
from .._core.errors import LimitError

MIB = 1024 * 1024

#: Deeper JSON than this risks Python's recursion limit wherever it is decoded.
DEEPEST = 400


def _positive(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if check_number(value, field.name, -math.inf) <= 0:
        raise ValueError(f"{field.name} must be above zero, not {value}")


def _count(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    check_count(value, field.name, 0)


@final
@attrs.frozen(kw_only=True)
class Limits:
    """Bounds for :func:`open_server` and :func:`asgi_app`.

    Going past one applies nothing, and gives an error that names it.

    Attributes:
        max_key_bytes: The length of a key or a prefix, in UTF-8.
        max_value_bytes: The length of one value, as compact JSON.
        max_depth: How deep a value's arrays and objects nest; 400 at most.
        max_request_bytes: The length of a request's body.
        max_keys: The keys and prefixes in one request, or on one stream.
        max_connections: Open connections to the built-in server.
        max_leases: Live leases granted through one server.
        max_lease_ttl: The longest ttl of a lease, in seconds.
        request_timeout: Seconds that a caller gets to send a request's head, and again its body.
        max_buffered_bytes: The bodies of large requests that are in memory at once. Two requests
            at a time may go past it, and the others wait their turn. Bodies of up to 64 KiB are
            not counted, and never wait.
        max_queued_requests: How many requests may wait for that turn. ``None`` is any number.
        max_state_bytes: The whole state: its keys in UTF-8, and its values as compact JSON. A
            publish that would grow it past this is refused. ``None`` is any size.
    """

    max_key_bytes: int = attrs.field(default=4096, validator=_positive)
    max_value_bytes: int = attrs.field(default=16 * MIB, validator=_positive)
    max_depth: int = attrs.field(default=100, validator=[_positive, attrs.validators.le(DEEPEST)])
    max_request_bytes: int = attrs.field(default=64 * MIB, validator=_positive)
    max_keys: int = attrs.field(default=250_000, validator=_positive)
    max_connections: int = attrs.field(default=50_000, validator=_positive)
    max_leases: int = attrs.field(default=100_000, validator=_positive)
    max_lease_ttl: float = attrs.field(default=86_400.0, validator=_positive)
    request_timeout: float = attrs.field(default=30.0, validator=_positive)
    max_buffered_bytes: int = attrs.field(default=128 * MIB, validator=_positive)
    max_queued_requests: int | None = attrs.field(default=None, validator=optional(_count))
    max_state_bytes: int | None = attrs.field(default=None, validator=optional(_positive))


def past_limit(what: str, name: str, limits: Limits) -> LimitError:
    return LimitError(f"{what}, past the limit of {getattr(limits, name)} ({name})")
