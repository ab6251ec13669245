"""Values on their way into a store, and out of it."""

from collections.abc import Mapping
from typing import Any

import attrs

from .._core.errors import LimitError
from .._wire.limits import DEEPEST
from .._wire.values import decode, encode_value


@attrs.frozen(weakref_slot=False)
class StoredValue:
    json: bytes
    #: What reading ``json`` gives, which is what listeners get, now and after a restart.
    value: Any


def store_values(updates: Mapping[str, Any]) -> dict[str, StoredValue]:
    """Encode the values of a publish, refusing any that would not come back."""
    stored = {}
    for key, value in updates.items():
        json = encode_value(key, value)
        try:
            stored[key] = StoredValue(json, decode(json))
        except ValueError as error:
            raise ValueError(f"JSON cannot hold the value of {key!r}: {error}") from None
    return stored


def read_value(key: str, json: bytes) -> Any:
    """Decode what anyone may have stored. Raises ValueError unless a server could send it on."""
    try:
        value: Any = decode(json)
        if len(json) > 2 * DEEPEST and json.count(b"[") + json.count(b"{") > DEEPEST:
            encode_value(key, value)
    except LimitError as error:
        raise ValueError(str(error)) from None
    return value
