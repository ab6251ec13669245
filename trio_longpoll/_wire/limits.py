"""Bounds on what crosses the wire."""

from collections.abc import Collection
from typing import Any, final

import attrs

from .._core.errors import LimitError

MIB = 1024 * 1024

#: Deeper JSON than this risks Python's recursion limit wherever it is decoded.
DEEPEST = 400


def _positive(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{field.name} must be a number, not {value!r}")
    if not value > 0:
        raise ValueError(f"{field.name} must be above zero, not {value}")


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


def past_limit(what: str, name: str, limits: Limits) -> LimitError:
    return LimitError(f"{what}, past the limit of {getattr(limits, name)} ({name})")


def check_key_limits(keys: Collection[str], limits: Limits) -> None:
    """Check the keys and prefixes of one request."""
    if len(keys) > limits.max_keys:
        raise past_limit(f"the request names {len(keys)} keys", "max_keys", limits)
    for key in keys:
        if (size := len(key.encode())) > limits.max_key_bytes:
            raise past_limit(f"key {key[:60]!r}... has {size} bytes", "max_key_bytes", limits)
