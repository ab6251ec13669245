import dataclasses
import datetime
import enum
import math
from collections import OrderedDict, namedtuple
from types import MappingProxyType

import attrs
import msgspec
import pytest

from trio_longpoll import LimitError, Limits
from trio_longpoll._wire.values import decode, encode_received, encode_value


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


def test_a_received_value_too_deep_to_encode_is_a_limit():
    value = []
    for _ in range(20_000):
        value = [value]
    with pytest.raises(LimitError, match=r"'a'.*max_depth"):
        encode_received("a", value, Limits())
