"""Values as JSON, with nothing lost on the way.

A value becomes compact JSON once, when it is published or received. Those bytes stay with its
update, and go as they are into the store and into every batch.

msgspec alone would turn NaN into null, bytes into base64 and a number used as a key into a string,
all in silence, so an object is checked before it is encoded. Received JSON is checked by decoding
and encoding it, a piece at a time if it is long, so that no later decode can fail.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, TypeVar

import attrs
import msgspec

from .._core.errors import LimitError
from .._core.state.batch import Update, keep_json, kept_json
from .._core.state.pages import pages_of
from .._core.tasks.slices import SLICE, Steps, run_at_once, run_sliced
from .codec import BadJSONError, Buffer, compact, decode, encode, nests_past
from .limits import DEEPEST, Limits, past_limit
from .long_json import WINDOW, LongJSON, TooManyItemsError

__all__ = [
    "BadJSONError",
    "TooManyItemsError",
    "decode",
    "decode_sliced",
    "encode",
    "encode_changed",
    "encode_sliced",
    "encode_value",
    "json_of",
    "receive_value",
    "receive_values",
]

T = TypeVar("T")

#: A value of this many bytes or more is sent from where it is kept, and never copied into a batch.
LARGE_VALUE = 4096

#: Work is counted in bytes. Each value counts for this many more, as even a short one takes time.
EFFORT_OF_A_VALUE = 32

Received = Buffer | msgspec.Raw

_PLAIN = frozenset({str, int, bool, type(None)})


# Objects that a program publishes


def encode_value(key: str, value: object) -> bytes:
    """Encode the value of a key.

    Raises:
        TypeError, ValueError: JSON cannot hold the value.
        LimitError: It is too deep.
    """
    json = run_at_once(_encode_steps(key, value))
    # Only a msgspec.Raw inside a class can bring a line break, which would end an event early.
    return receive_value(key, json) if b"\n" in json or b"\r" in json else json


async def encode_sliced(updates: Mapping[str, Any]) -> dict[str, bytes]:
    """Encode the values of a publish, refusing any that would not come back."""

    def steps() -> Steps[dict[str, bytes]]:
        encoded = {}
        effort = 0
        for key, value in updates.items():
            json = encoded[key] = yield from _encode_steps(key, value)
            if (effort := effort + len(json) + EFFORT_OF_A_VALUE) > WINDOW:
                effort = 0
                yield
        return (yield from _receive_steps(encoded, None))

    return await run_sliced(steps())


def _encode_steps(key: str, value: object) -> Steps[bytes]:
    try:
        if type(value) not in _PLAIN:
            yield from _check_steps(value)
        return encode(value)
    except RecursionError:
        raise LimitError(
            f"the value of {key!r} holds itself, or nests past the limit of {DEEPEST} (max_depth)"
        ) from None
    except TypeError as error:
        raise TypeError(f"JSON cannot hold the value of {key!r}: {error}") from None
    except (ValueError, OverflowError, msgspec.EncodeError) as error:
        raise ValueError(f"JSON cannot hold the value of {key!r}: {error}") from None


def _check_steps(value: object) -> Steps[None]:
    """Walk a value depth first. Each level has its children, ``typed``, and the depth left."""
    path: list[tuple[Iterator[Any], bool, int]] = [(iter((value,)), False, DEEPEST)]
    seen = 0
    while path:
        children, typed, room = path[-1]
        for child in children:
            if not (seen := seen + 1) % (4 * SLICE):
                yield
            if type(child) in _PLAIN or (inside := _look_inside(child, typed)) is None:
                continue
            if not isinstance(child, Enum):  # An enum is encoded as its value, and adds no level.
                room -= 1
            if room < 0:
                raise RecursionError
            path.append((iter(inside[0]), inside[1], room))
            break
        else:
            path.pop()


def _look_inside(value: Any, typed: bool) -> tuple[Iterable[Any], bool] | None:
    """Check one object, and return its children, if it can have any, and whether they are typed.

    ``typed`` is true within a class, whose annotations say how to read a date or a set back.
    """
    if isinstance(value, (list, tuple)):
        return value, typed
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"it holds {value}")
        return None
    if isinstance(value, (dict, Mapping)):
        if not typed:
            for key in value:
                if not isinstance(key, str):
                    raise TypeError(f"it has the key {key!r}, and JSON's keys are strings")
        return list(value.values()), typed
    if typed and isinstance(value, set | frozenset):
        return list(value), typed
    if isinstance(value, Enum):
        return [value.value], typed
    if (fields := _field_names(type(value))) is not None:
        return [getattr(value, name) for name in fields], True
    if typed or isinstance(value, str | int | None):
        return None
    raise TypeError(f"it holds a {type(value).__name__}; convert that first")


def _field_names(cls: type) -> list[str] | None:
    if attrs.has(cls):
        return [field.name for field in attrs.fields(cls)]
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if issubclass(cls, msgspec.Struct):
        return list(cls.__struct_fields__)
    return None


# JSON that was received


async def decode_sliced(data: Buffer, type: type[T] | Any, max_items: int | None = None) -> T:
    """Like ``decode``, for a message of any length.

    Where the type has ``msgspec.Raw``, a value is only passed over. The long fields of a struct
    are set after its ``__post_init__`` has run.

    Raises:
        TooManyItemsError: A long message has a field of more than ``max_items``. This spares
            memory, and is no exact check: a short message is decoded whatever it has.
    """
    if len(data) <= WINDOW:
        decoded: T = decode(data, type)
    else:
        decoded = await run_sliced(LongJSON(data, max_items).decode(type))
    return decoded


def receive_value(key: str, raw: Received, limits: Limits | None = None) -> bytes:
    """Check the JSON of a value, and return it in compact form.

    Raises:
        BadJSONError: It is not JSON, or has a number or a string that could not be decoded.
        LimitError: It is too long or too deep.
    """
    return run_at_once(_receive_steps({key: raw}, limits))[key]


async def receive_values(
    raws: Mapping[str, Received], limits: Limits | None = None
) -> dict[str, bytes]:
    """Like ``receive_value``, for any number of values of any length."""
    return await run_sliced(_receive_steps(raws, limits))


def _receive_steps(raws: Mapping[str, Received], limits: Limits | None) -> Steps[dict[str, bytes]]:
    max_depth = DEEPEST if limits is None else limits.max_depth
    received: dict[str, bytes] = {}
    effort = 0
    for key, raw in raws.items():
        if effort > WINDOW:
            effort = 0
            yield
        effort += len(raw) + EFFORT_OF_A_VALUE
        try:
            if len(raw) > WINDOW:
                json = yield from LongJSON(raw).compact(max_depth)
            elif nests_past(json := compact(raw), max_depth):
                raise RecursionError
        except BadJSONError as error:
            raise BadJSONError(f"JSON cannot hold the value of {key!r}: {error}") from None
        except (RecursionError, LimitError):
            raise LimitError(
                f"the value of {key!r} nests past the limit of {max_depth} (max_depth)"
            ) from None
        if limits is not None and (size := len(json)) > limits.max_value_bytes:
            raise past_limit(f"the value of {key!r} has {size} bytes", "max_value_bytes", limits)
        received[key] = json
    return received


# JSON that is sent


def json_of(key: str, update: Update) -> bytes:
    """The JSON of an update's value. It is encoded now only if it never was before."""
    json = kept_json(update)
    if json is None:
        keep_json(update, json := encode_value(key, update.value))
    return json


def encode_changed(changed: Mapping[str, Update]) -> Steps[list[bytes | memoryview]]:
    """Encode a batch's ``changed``, as the parts of a JSON object.

    Other batches share the parts, so send them one by one: joining them would make a copy.
    """
    parts: list[bytes | memoryview] = []
    effort = 0
    for page in pages_of(changed):
        if effort >= SLICE and page.encoded is None:
            effort = 0
            yield
        if page.encoded is None:  # Another caller may have done it meanwhile.
            page.encoded = _encode_members(zip(page.keys, page.updates, strict=True))
            effort += len(page.keys)
        parts += page.encoded
    return [b"{", memoryview(parts[0])[1:], *parts[1:], b"}"] if parts else [b"{}"]


def _encode_members(members: Iterable[tuple[str, Update]]) -> list[bytes]:
    """Each member begins with its comma, so that pages can be sent with nothing between them."""
    parts: list[bytes] = []
    small: list[bytes] = []
    snapshot_id, ending = None, b""
    for key, update in members:
        if update.snapshot_id != snapshot_id:
            snapshot_id = update.snapshot_id
            ending = b',"snapshot_id":%b}' % encode(snapshot_id)
        json = json_of(key, update)
        if len(json) < LARGE_VALUE:
            small += (b",", encode(key), b':{"value":', json, ending)
        else:
            parts += (b"".join([*small, b",", encode(key), b':{"value":']), json)
            small = [ending]
    return [*parts, b"".join(small)]
