"""Long JSON must be judged exactly as msgspec judges it in one step, wherever it is cut."""

import gc
import json
import random
import tracemalloc
from itertools import islice
from typing import Any

import msgspec
import pytest

from trio_longpoll import LimitError
from trio_longpoll._core.tasks.slices import run_at_once
from trio_longpoll._wire import long_json
from trio_longpoll._wire.codec import BadJSONError, compact, decode, encode, nests_past
from trio_longpoll._wire.limits import DEEPEST
from trio_longpoll._wire.long_json import WINDOW, LongJSON, TooManyItemsError

TEXTS = ["", "a", 'q"[{', "\\", '\\"', "é€😀", "\n,]}", "😀" * 9, "x" * 40]
NOISE = [*(bytes([each]) for each in b'[]{},:"\\ \n0e-\xff'), b"", b"\\ud800", b"1e999", b"\\u00"]


class Entry(msgspec.Struct):
    value: msgspec.Raw
    id: str


class Names(msgspec.Struct, forbid_unknown_fields=True):
    keys: list[str] = []


class Message(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    changed: dict[str, Entry] | None = None
    removed: frozenset[str] = frozenset()
    complete: tuple[str, ...] = ()
    names: Names | None = None
    extra: Any = None


def any_value(rng, room=5):
    kind = rng.randrange(5 if room else 2)
    if kind == 0:
        return rng.choice(TEXTS)
    if kind == 1:
        return rng.choice([0, -1, 10**30, 1.5, 1e300, True, None])
    children = [any_value(rng, room - 1) for _ in range(rng.randrange(4))]
    if kind == 2:
        return children
    return {f"{index}{index}{rng.choice(TEXTS)}": each for index, each in enumerate(children)}


def written(rng, value):
    text = json.dumps(value, indent=rng.choice([None, 1, 9]), ensure_ascii=rng.random() < 0.5)
    data = text.encode()
    if rng.random() < 0.5:
        at = rng.randrange(len(data))
        data = data[:at] + rng.choice(NOISE) + data[at + rng.randrange(2) :]
    return data


def outcome(work):
    try:
        return work()
    except BadJSONError:
        return "refused"


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@pytest.mark.parametrize("window", [16, 17, 40, 200])
def test_a_value_in_pieces_gives_what_it_gives_whole(window, monkeypatch):
    monkeypatch.setattr(long_json, "WINDOW", window)
    rng = random.Random(window)
    refused = 0
    for _ in range(600):
        data = written(rng, any_value(rng))
        whole = outcome(lambda: encode(decode(data)))  # noqa: B023
        assert outcome(lambda: run_at_once(LongJSON(data).compact(100))) == whole, data  # noqa: B023
        assert outcome(lambda: encode(run_at_once(LongJSON(data).decode(Any)))) == whole  # noqa: B023
        if whole == "refused":
            refused += 1
        elif depth := depth_of(decode(data)):
            assert nests_past(whole, depth - 1)
            assert not nests_past(whole, depth)
            run_at_once(LongJSON(data).compact(depth))
            with pytest.raises(RecursionError):
                run_at_once(LongJSON(data).compact(depth - 1))
    assert 100 < refused < 300


@pytest.mark.parametrize("window", [16, 60, 300])
def test_a_message_in_pieces_gives_what_it_gives_whole(window, monkeypatch):
    def with_values_decoded(message):
        for entry in (message.changed or {}).values():
            entry.value = decode(entry.value)
        return message

    monkeypatch.setattr(long_json, "WINDOW", window)
    rng = random.Random(window)
    for _ in range(400):
        changed = {key: {"value": any_value(rng, 2), "id": key} for key in rng.sample(TEXTS, 3)}
        fields = {"changed": changed, "removed": TEXTS, "complete": TEXTS, "names": {"keys": TEXTS}}
        fields["extra"] = any_value(rng, 3)
        data = written(rng, {"id": "a", **dict(rng.sample(list(fields.items()), 2))})
        whole = outcome(lambda: with_values_decoded(decode(data, Message)))  # noqa: B023
        steps = LongJSON(data).decode(Message)
        assert outcome(lambda: with_values_decoded(run_at_once(steps))) == whole, data  # noqa: B023


SHAPES = {
    "pairs": lambda size: encode([[1, 2]] * (size // 6)),
    "object": lambda size: encode({f"{index:07}": 1 for index in range(size // 12)}),
    "string": lambda size: encode('é"\n' * (size // 6)),
    "deep": lambda size: b"[%b0]" % ((b"[" * 98 + b"]" * 98 + b",") * (size // 197)),
    "wrapped": lambda size: b'{"a":' * 90 + encode([0] * (size // 2)) + b"}" * 90,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_no_shape_is_decoded_more_than_a_window_at_a_time(shape, monkeypatch):
    data = SHAPES[shape](12 * WINDOW)
    decoded = [0]

    def counting(piece):
        decoded[-1] += len(piece)
        return compact(piece)

    monkeypatch.setattr(long_json, "compact", counting)
    for _ in LongJSON(data).compact(100):
        decoded.append(0)
    assert sum(decoded) > 11 * WINDOW
    assert max(decoded) <= WINDOW + 2
    assert run_at_once(LongJSON(data).compact(100)) == data


def test_a_long_value_needs_memory_for_its_text_and_one_window():
    def peak(size):
        data = SHAPES["pairs"](size)
        tracemalloc.start()
        try:
            run_at_once(LongJSON(data).compact(100))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10 * WINDOW) - peak(2 * WINDOW) < 3 * 8 * WINDOW


def test_checking_a_long_value_sets_off_no_collections():
    data = SHAPES["pairs"](10 * WINDOW)
    before = gc.get_stats()[0]["collections"]
    run_at_once(LongJSON(data).compact(100))
    assert gc.get_stats()[0]["collections"] - before < 30  # Else there are some 140.
    assert gc.isenabled()


def test_a_message_that_nests_without_end_is_a_limit():
    with pytest.raises(LimitError, match="max_depth"):
        run_at_once(LongJSON(b'{"changed":{"a":{"value":' + b"[" * 200_000).decode(Message))


@pytest.mark.parametrize("type", [Any, dict[str, list[Entry]]])
def test_a_long_message_can_hold_the_deepest_value(type):
    value = b"[" * DEEPEST + encode("x" * 2 * WINDOW) + b"]" * DEEPEST
    data = b'{"a":[{"value":%b,"id":"a"}]}' % value
    assert encode(run_at_once(LongJSON(data).decode(type))) == data


def test_a_message_with_too_many_items_is_refused_before_they_are_all_built():
    steps = LongJSON(encode({"id": "a", "removed": ["k"] * 10 * WINDOW}), 100).decode(Message)
    with pytest.raises(TooManyItemsError):
        list(islice(steps, 5))  # The whole of it would take forty.
