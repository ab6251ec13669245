"""Values on their way into a store, and out of it."""

from typing import Any

import attrs

from .._core.errors import LimitError
from .._core.source import Publish
from .._wire.limits import DEEPEST
from .._wire.values import decode, encode_value, may_nest_past


@attrs.define(weakref_slot=False)
class StoredValue:
    json: bytes
    #: What reading ``json`` gives, which is what listeners get, now and after a restart.
    value: Any


def store_values(publish: Publish) -> dict[str, StoredValue]:
    """Encode the values of a publish, refusing any that would not come back."""
    if publish.encoded is not None:
        values = publish.updates
        return {key: StoredValue(json, values[key]) for key, json in publish.encoded.items()}
    stored = {}
    for key, value in publish.updates.items():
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
        if may_nest_past(json, DEEPEST):
            encode_value(key, value)
    except LimitError as error:
        raise ValueError(str(error)) from None
    return value
