"""JSON in one step, with errors that say what is wrong."""

import gc
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from .._core.errors import LimitError

T = TypeVar("T")

Buffer = bytes | bytearray | memoryview

_decode_any = msgspec.json.Decoder().decode
_BOM = b"\xef\xbb\xbf"
_QUOTE = ord('"')
# An escaped backslash and a whole pair are matched too, so that neither is taken for a lone half.
_SURROGATES = re.compile(rb"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})")
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")


class BadJSONError(ValueError):
    """What was received is not JSON, or not of the expected shape."""


def _as_builtin(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    for builtin in (str, int, float):
        if isinstance(value, builtin):
            return str.__str__(value) if builtin is str else builtin(value)
    raise TypeError(f"it holds a {type(value).__name__}")


#: Encodes what has been checked already.
encode = msgspec.json.Encoder(enc_hook=_as_builtin).encode


def decode(data: Buffer | msgspec.Raw, type: type[T] | Any = Any) -> T:
    """Decode JSON as people send it, a byte order mark included.

    Raises:
        BadJSONError: It is not JSON, or not of the type.
        LimitError: It nests too deep to decode.
    """
    try:
        decoded: T = msgspec.json.decode(data, type=type)
    except RecursionError:
        raise too_deep_to_decode() from None
    except msgspec.ValidationError as error:
        raise BadJSONError(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        rest = without_bom(data)
        if len(rest) == len(data) or rest[:3] == _BOM:
            raise malformed(str(error), data) from None
        decoded = decode(rest, type)
    return decoded


def compact(data: Buffer | msgspec.Raw) -> bytes:
    """Check JSON by decoding it, and encode it again. It raises what ``decode`` raises."""
    # The decoded objects die within this call. If the garbage collector ran meanwhile, it would
    # count them as long-lived, and so start full collections far more often.
    pause = len(data) > 1024 and gc.isenabled()
    try:
        if pause:
            gc.disable()
        return encode(_decode_any(data))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return encode(decode(data))  # This is slower, but skips a byte order mark and words errors.
    finally:
        if pause:
            gc.enable()


def without_bom(data: Buffer | msgspec.Raw) -> memoryview:
    view = memoryview(data)
    return view[3:] if view[:3] == _BOM else view


def malformed(problem: str, data: Buffer | msgspec.Raw) -> BadJSONError:
    """Name a lone surrogate if there is one, since msgspec calls it truncated input."""
    for match in _SURROGATES.finditer(memoryview(data)):
        if match[1]:
            return BadJSONError(
                f"a string has the lone surrogate {match[1].decode()}, which is not valid Unicode; "
                "it may have been cut in the middle of a character"
            )
    return BadJSONError(problem)


def too_deep_to_decode() -> LimitError:
    return LimitError("the JSON nests too deep to decode, past the limit (max_depth)")


def nests_past(json: bytes, depth: int) -> bool:
    """Whether the arrays and objects of valid JSON nest deeper than ``depth``."""
    if len(json) <= 2 * depth or json[0] == _QUOTE:
        return False
    if json.count(b"[") + json.count(b"{") <= depth:
        return False
    unescaped = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = unescaped.translate(_AS_SQUARE, _ALL_BUT_STRUCTURE).split(b'"')[::2]
    brackets = b"".join(outside_strings)
    for _ in range(depth):
        # Each pass takes away the innermost level.
        if not (brackets := brackets.replace(b"[]", b"")):
            return False
    return bool(brackets)
