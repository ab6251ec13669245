"""JSON that is too long to decode in one step.

msgspec holds the interpreter for as long as it decodes, on any thread, and the objects of a value
can take twenty times the memory of its text. So long JSON is cut into pieces that are each valid by
themselves, and msgspec is given one at a time.

Within an array or an object, a regular expression finds as many whole members as fit in a window.
Between brackets, those are a *run*. A member that does not fit is *long*, and is cut in the same
way one level down. The expression only finds where members end; msgspec judges what is in them.
"""

import re
from collections.abc import Iterator
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import msgspec

from .._core.errors import LimitError
from .._core.tasks.slices import Steps
from .codec import (
    BadJSONError,
    Buffer,
    compact,
    decode,
    encode,
    malformed,
    nests_past,
    too_deep_to_decode,
    without_bom,
)
from .limits import DEEPEST

#: The most bytes that are worked through in one slice.
WINDOW = 64 * 1024
#: The most levels that a run can have. Compiling the expression takes stack for each.
RUN_DEPTH = 104
#: The most levels of a message, which wraps its values in a few of its own.
MESSAGE_DEPTH = DEEPEST + 4

CLOSERS = {b"[": b"]", b"{": b"}"}
_OPENERS: dict[Any, bytes] = {dict: b"{", list: b"[", tuple: b"[", frozenset: b"["}
_UNTYPED = {b"{": dict[str, Any], b"[": list[Any]}
_SPACE = re.compile(rb"[ \t\r\n]*")
_SCALAR = re.compile(rb"[-+.\w]*")
# Whole characters and escapes only. The two escapes of a surrogate pair stay together.
_TEXT = re.compile(rb'(?s)(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*')


@cache
def _run_pattern() -> re.Pattern[bytes]:
    """Matches whole members. It stops after a comma, or before the closing bracket."""
    string = rb'"[^"\\]*+(?:\\.[^"\\]*+)*"'
    nested = rb"(?!)"
    for _ in range(RUN_DEPTH):
        nested = rb'[\[{][^"\[\]{}]*+(?:(?:%b|%b)[^"\[\]{}]*+)*[\]}]' % (string, nested)
    member = rb'(?>[^"\[\]{},]*+(?:(?:%b|%b)[^"\[\]{},]*+)*)' % (string, nested)
    return re.compile(rb"(?s)(?:%b,)*(%b(?=[\]}]))?" % (member, member))


class TooManyItemsError(LimitError):
    """A list or a mapping of a message is longer than its reader allows."""


class LongJSON:
    """A cursor in one JSON document. It is used once."""

    def __init__(self, data: Buffer | msgspec.Raw, max_items: int | None = None) -> None:
        self._data = without_bom(data)
        self._max_items = max_items
        self._at = 0
        self._window = WINDOW

    def compact(self, max_depth: int) -> Steps[bytes]:
        """Check the document, and return it as decoding and encoding it would.

        The one difference is that a name repeated in two runs of an object stays twice. Whoever
        decodes that keeps the last, as with any other. Raises RecursionError past ``max_depth``.
        """
        parts: list[bytes] = []
        yield from self._value(max_depth, parts)
        yield from self._finish()
        return b"".join(parts)

    def decode(self, type: Any) -> Steps[Any]:
        """Read the document as a msgspec type."""
        try:
            decoded = yield from self._typed(type, MESSAGE_DEPTH)
        except RecursionError:
            raise too_deep_to_decode() from None
        yield from self._finish()
        return decoded

    # Values as objects. Here and below, `room` is how many more levels a value may have.

    def _typed(self, type: Any, room: int) -> Steps[Any]:
        opener = yield from self._peek()
        shape = _UNTYPED.get(opener) if type is Any else _without_none(type)
        origin: Any = get_origin(shape)
        if opener == b"{" and _is_struct(shape):
            return (yield from self._struct(shape, room))
        if opener != _OPENERS.get(origin):
            start = self._at
            yield from self._value(room, None)
            text = self._data[start : self._at]
            return msgspec.Raw(text) if type is msgspec.Raw else decode(text, type)
        if room <= 0:
            raise RecursionError
        item_type: Any = get_args(shape)[1 if origin is dict else 0]
        items: Any = {} if origin is dict else []
        for member in self._members(opener):
            yield
            if isinstance(member, bytes) and origin is dict:
                items |= decode(member, shape)
            elif isinstance(member, bytes):
                items += decode(member, list[item_type])
            elif member is not None and origin is dict:
                items[member] = yield from self._typed(item_type, room - 1)
            elif member is not None:
                items.append((yield from self._typed(item_type, room - 1)))
            if self._max_items is not None and len(items) > self._max_items:
                raise TooManyItemsError(f"a field has more than {self._max_items} items")
        return items if origin in (dict, list) else origin(items)

    def _struct(self, type: Any, room: int) -> Steps[Any]:
        """Let msgspec build the struct with its long fields empty, and then fill those in."""
        fields = _fields_of(type)
        texts: dict[str, msgspec.Raw] = {}
        long: dict[str, Any] = {}
        unknown: dict[str, None] = {}
        for member in self._members(b"{"):
            yield
            found: dict[str, msgspec.Raw] = {}
            if isinstance(member, bytes):
                found = decode(member, dict[str, msgspec.Raw])
            elif member is not None:
                opener = yield from self._peek()
                if member in fields and _can_be_empty(fields[member].type, opener):
                    long[member] = yield from self._typed(fields[member].type, room - 1)
                    texts[member] = msgspec.Raw(opener + CLOSERS.get(opener, opener))
                else:
                    found = {member: (yield from self._typed(msgspec.Raw, room - 1))}
            for name, text in found.items():
                if name in fields:
                    texts[name] = text
                    long.pop(name, None)
                elif not unknown:  # One is enough for msgspec to refuse, if the type says so.
                    unknown[name] = None
        struct = decode(encode(unknown | texts), type)
        for name, value in long.items():
            setattr(struct, fields[name].name, value)
        return struct

    # Values as text

    def _value(self, room: int, parts: list[bytes] | None) -> Steps[None]:
        """Pass over one value. Given ``parts``, also check it and add its compact form to them."""
        opener = yield from self._peek()
        if opener == b'"':
            yield from self._string(parts)
        elif opener not in CLOSERS:
            scalar = self._take(_SCALAR, len(self._data))
            if not scalar:
                raise self._unexpected("a value")
            if parts is not None:
                parts.append(compact(scalar))
        elif room <= 0:
            raise RecursionError
        elif parts is None:
            for member in self._members(opener):
                yield
                if isinstance(member, str):
                    yield from self._value(room - 1, None)
        else:
            separator = opener
            for member in self._members(opener):
                yield
                if isinstance(member, bytes):
                    if nests_past(run := compact(member), room):
                        raise RecursionError
                    parts += (separator, run[1:-1])
                    separator = b","
                elif isinstance(member, str):
                    parts += (separator, encode(member) + b":" if opener == b"{" else b"")
                    separator = b","
                    yield from self._value(room - 1, parts)
            parts.append(CLOSERS[opener] if separator == b"," else opener + CLOSERS[opener])

    def _string(self, parts: list[bytes] | None) -> Steps[None]:
        data = self._data
        self._at += 1
        pieces = [b'"']
        while bytes(data[self._at : self._at + 1]) != b'"':
            end = self._at + WINDOW
            for _ in range(3):  # The window must not end inside a character of UTF-8.
                if end < len(data) and data[end] & 0xC0 == 0x80:
                    end -= 1
            if not (text := self._take(_TEXT, end)):
                raise malformed("a string is malformed or has no end", data[self._at :][:12])
            if parts is not None:
                pieces.append(compact(b'"%b"' % bytes(text))[1:-1])
            yield
        self._at += 1
        if parts is not None:
            parts += (*pieces, b'"')

    def _members(self, opener: bytes) -> Iterator[bytes | str | None]:
        """Go through an array or an object, and yield each run of its members as bytes.

        For a long member, yield its name (empty in an array); the caller must then read its value.
        None is only a chance to pause.
        """
        closer = CLOSERS[opener]
        self._at += 1
        if (yield from self._peek()) == closer:
            self._at += 1
            return
        while True:
            match = _run_pattern().match(self._data, self._at, self._at + self._window)
            assert match is not None
            if match.end() > self._at:
                # Stop at the comma or the bracket that follows the run.
                end = match.end() if match[1] is not None else match.end() - 1
                run = self._data[self._at : end]
                if _SPACE.fullmatch(run):
                    raise self._unexpected("a value")
                self._at = end
                self._window = min(WINDOW, 2 * self._window)
                yield b"".join((opener, run, closer))
            else:
                # The search has failed after a whole window. Shrink that, or a deeply nested long
                # member would cost a whole window again at every level.
                self._window = max(WINDOW // 64, self._window // 2)
                yield (yield from self._name()) if opener == b"{" else ""
            following = yield from self._peek()
            if following not in (b",", closer):
                raise self._unexpected(f"',' or '{closer.decode()}'")
            self._at += 1
            if following == closer:
                return

    def _name(self) -> Steps[str]:
        if (yield from self._peek()) != b'"':
            raise self._unexpected("a name in quotes")
        parts: list[bytes] = []
        yield from self._string(parts)
        if (yield from self._peek()) != b":":
            raise self._unexpected("':'")
        self._at += 1
        name: str = decode(b"".join(parts))
        return name

    # Single tokens

    def _peek(self) -> Steps[bytes]:
        """Skip white space, and return the next byte, or none at the end."""
        while len(self._take(_SPACE, self._at + WINDOW)) == WINDOW:
            yield
        return bytes(self._data[self._at : self._at + 1])

    def _take(self, pattern: re.Pattern[bytes], end: int) -> memoryview:
        match = pattern.match(self._data, self._at, end)
        assert match is not None
        self._at = match.end()
        return self._data[match.start() : match.end()]

    def _finish(self) -> Steps[None]:
        if (yield from self._peek()):
            raise self._unexpected("the end")

    def _unexpected(self, expected: str) -> BadJSONError:
        return BadJSONError(f"JSON is malformed: expected {expected} (byte {self._at})")


@cache
def _fields_of(type: Any) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.encode_name: field for field in msgspec.structs.fields(type)}


def _is_struct(shape: Any) -> bool:
    return isinstance(shape, type) and issubclass(shape, msgspec.Struct)


def _without_none(type: Any) -> Any:
    if get_origin(type) in (Union, UnionType):
        first, *others = (each for each in get_args(type) if each is not NoneType)
        return type if others else first
    return type


def _can_be_empty(type: Any, opener: bytes) -> bool:
    """Whether an empty value that starts with ``opener`` can stand in for a field of this type."""
    shape = _without_none(type)
    if _is_struct(shape):
        return opener == b"{" and not any(field.required for field in _fields_of(shape).values())
    if shape in (msgspec.Raw, Any):
        return opener in (b"[", b"{", b'"')
    return opener in CLOSERS and get_origin(shape) in _OPENERS
