"""Values as JSON, with nothing lost on the way.

msgspec alone would turn NaN into null, bytes into base64 and a number used as a key into a string,
all in silence, so a value is checked before it is encoded.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, TypeVar

import attrs
import msgspec

from .._core.errors import LimitError
from .limits import DEEPEST, Limits, past_limit

T = TypeVar("T")

_PLAIN = frozenset({str, int, bool, type(None)})
_BOM = b"\xef\xbb\xbf"


def _as_builtin(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    for builtin in (str, int, float):
        if isinstance(value, builtin):
            return str.__str__(value) if builtin is str else builtin(value)
    raise TypeError(f"it holds a {type(value).__name__}")


#: Encodes what has been checked already.
encode = msgspec.json.Encoder(enc_hook=_as_builtin).encode


def encode_values(updates: Mapping[str, Any]) -> dict[str, bytes]:
    return {key: encode_value(key, value) for key, value in updates.items()}


def encode_value(key: str, value: object, max_depth: int = DEEPEST) -> bytes:
    """Encode the value of a key.

    Raises:
        TypeError, ValueError: JSON cannot hold the value.
        LimitError: It is too deep.
    """
    try:
        if type(value) not in _PLAIN:
            _check(value, max_depth, typed=False)
        return encode(value)
    except RecursionError:
        raise LimitError(
            f"the value of {key!r} holds itself, or nests past the limit of {max_depth} (max_depth)"
        ) from None
    except TypeError as error:
        raise TypeError(f"JSON cannot hold the value of {key!r}: {error}") from None
    except (ValueError, OverflowError, msgspec.EncodeError) as error:
        raise ValueError(f"JSON cannot hold the value of {key!r}: {error}") from None


def encode_received(key: str, value: object, limits: Limits) -> bytes:
    """Encode a value that was decoded from JSON, and so can be wrong only in size and depth."""
    try:
        encoded = encode(value)
    except (RecursionError, ValueError, OverflowError, msgspec.EncodeError):
        encoded = encode_value(key, value, limits.max_depth)  # It words the error.
    if len(encoded) > limits.max_value_bytes:
        what = f"the value of {key!r} has {len(encoded)} bytes"
        raise past_limit(what, "max_value_bytes", limits)
    if type(value) not in _PLAIN and may_nest_past(encoded, limits.max_depth):
        encode_value(key, value, limits.max_depth)
    return encoded


def may_nest_past(json: bytes, depth: int) -> bool:
    """A test that clears most values far faster than a walk through them."""
    return len(json) > 2 * depth and json.count(b"[") + json.count(b"{") > depth


def decode(data: bytes | bytearray | memoryview, type: type[T] | Any = Any) -> T:
    """Decode JSON as people send it, a byte order mark included.

    Raises:
        ValueError: It is not JSON, or not of the type.
        LimitError: It nests too deep to decode.
    """
    try:
        decoded: T = msgspec.json.decode(data[3:] if data[:3] == _BOM else data, type=type)
    except RecursionError:
        raise LimitError("the JSON nests too deep to decode, past the limit (max_depth)") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(str(error)) from None
    return decoded


def _check(value: Any, room: int, typed: bool) -> None:
    """``typed`` is true within a class, whose annotations say how to read a date or a set back."""
    children: Iterable[Any]
    if isinstance(value, dict | Mapping):
        if not typed:
            for key in value:
                if not isinstance(key, str):
                    raise TypeError(f"it has the key {key!r}, and JSON's keys are strings")
        children = value.values()
    elif isinstance(value, list | tuple) or (typed and isinstance(value, set | frozenset)):
        children = value
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"it holds {value}")
        return
    elif isinstance(value, Enum):
        children, room = [value.value], room + 1
    elif (fields := _field_names(type(value))) is not None:
        children, typed = [getattr(value, name) for name in fields], True
    elif typed or isinstance(value, str | int | None):
        return
    else:
        raise TypeError(f"it holds a {type(value).__name__}; convert that first")

    if room <= 0:
        raise RecursionError
    for child in children:
        if type(child) not in _PLAIN:
            _check(child, room - 1, typed)


def _field_names(cls: type) -> list[str] | None:
    if attrs.has(cls):
        return [field.name for field in attrs.fields(cls)]
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if issubclass(cls, msgspec.Struct):
        return list(cls.__struct_fields__)
    return None
