import dataclasses
import datetime
import enum
import math
from collections import OrderedDict, namedtuple
from types import MappingProxyType

import attrs
import msgspec
import pytest
import trio.testing

from trio_longpoll import LimitError, Limits
from trio_longpoll._core.publish import Publish
from trio_longpoll._core.source import backend_of
from trio_longpoll._core.state.batch import kept_json
from trio_longpoll._core.tasks.slices import run_sliced
from trio_longpoll._wire.long_json import WINDOW
from trio_longpoll._wire.values import (
    BadJSONError,
    decode,
    encode_changed,
    encode_sliced,
    encode_value,
    receive_value,
)


@attrs.frozen
class Typed:
    anything: object


@dataclasses.dataclass
class Data:
    x: float


class Record(msgspec.Struct):
    x: float


class Colour(enum.Enum):
    RED = "red"
    NONE = math.nan


class Text(str):
    pass


class Number(float):
    pass


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (MappingProxyType({"a": OrderedDict(b=1)}), {"a": {"b": 1}}),
        (namedtuple("Pair", "a b")(1, Text("x")), [1, "x"]),
        ([Data(1.5), Record(2.5), Colour.RED, Number(0.5)], [{"x": 1.5}, {"x": 2.5}, "red", 0.5]),
        (Typed([datetime.date(2030, 1, 2), {1}]), {"anything": ["2030-01-02", [1]]}),
    ],
)
def test_what_has_a_json_form_is_encoded(value, expected):
    assert decode(encode_value("k", value)) == expected


@pytest.mark.parametrize(
    "value",
    [
        Data(math.nan),
        Record(math.inf),
        Typed({math.nan}),
        Typed(object()),
        Colour.NONE,
        datetime.date(2030, 1, 2),
        msgspec.Raw(b"\n"),
        {None: 1},
        Data,
    ],
)
def test_what_would_not_come_back_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="'the key'"):
        encode_value("the key", value)


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(LimitError, match="holds itself"):
        encode_value("k", loop)


def short_and_long(json):
    """A value alone, and at the end of one that is checked in pieces."""
    return [json, b"[%b%b]" % (b"0," * WINDOW, json)]


@pytest.mark.parametrize(
    ("json", "problem"),
    [
        (b"1e999", "out of range"),
        (b"9" * 5000, "out of range"),
        (b'"\xff"', "(?i:utf-8)"),
        (b'"\\ud800"', r"lone surrogate \\ud800"),
        (b'{"\\\\ud800 \\ud83d\\ude00 \\uDC00":1}', r"lone surrogate \\uDC00"),
        (b'"%b\\ud800"' % (b"x" * 2 * WINDOW), r"lone surrogate \\ud800"),
        (b'"a\nb"', "malformed"),
        (b"[1,]", "malformed"),
        (b"NaN", "malformed"),
    ],
    ids=lambda each: repr(each[:20]),
)
def test_received_json_that_could_not_be_decoded_is_refused(json, problem):
    for each in short_and_long(json):
        with pytest.raises(BadJSONError, match=f"'the key'.*{problem}"):
            receive_value("the key", each)


def test_received_json_is_made_compact_and_the_last_of_a_repeated_name_wins():
    sent = short_and_long(b'{ "a": 0,\r\n"b": [1e2, "\\u00e9\\n"], "a": 1 }')
    kept = short_and_long('{"a":1,"b":[100.0,"é\\n"]}'.encode())
    assert [receive_value("k", each) for each in sent] == kept


@pytest.mark.parametrize("depth", [101, 20_000, 200_000])
def test_a_received_value_that_is_too_deep_is_a_limit(depth):
    receive_value("a", b"[" * 100 + b'"[["' + b"]" * 100, Limits())
    with pytest.raises(LimitError, match=r"'a'.*max_depth"):
        receive_value("a", b"[" * depth + b"]" * depth, Limits())


def test_the_length_of_a_received_value_is_that_of_its_compact_form():
    assert receive_value("a", b"[1,    2]", Limits(max_value_bytes=5)) == b"[1,2]"
    with pytest.raises(LimitError, match=r"'a'.*max_value_bytes"):
        receive_value("a", b"[1,22]", Limits(max_value_bytes=5))


def test_raw_json_within_a_class_brings_no_line_break():
    assert encode_value("k", Typed(msgspec.Raw(b"[1,\n2]"))) == b'{"anything":[1,2]}'


async def test_one_large_object_is_checked_in_slices():
    with trio.testing.assert_checkpoints(), pytest.raises(ValueError, match=r"'k'.*nan"):
        await encode_sliced({"k": [[1, 2]] * 10_000 + [math.nan]})


async def test_a_served_host_encodes_each_value_once_and_an_unserved_one_never(host):
    encoded = []

    def counting(key, value):
        encoded.append(key)
        return encode_value(key, value)

    host.notify_changed({"before": 0})
    assert kept_json((await host.get("before")).changed["before"]) is None
    backend_of(host).serve(counting)
    await host.publish({"object": (value := [1])})
    await backend_of(host).publish(Publish.of_json({"json": b"[2]"}, [], None, {}))
    value.append("too late")
    changed = (await host.get(prefixes=[""])).changed
    sent = decode(b"".join(await run_sliced(encode_changed(changed))))
    assert [sent[key]["value"] for key in ("before", "object", "json")] == [0, [1], [2]]
    assert encoded == ["before", "object"]
