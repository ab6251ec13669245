"""Records, the table and the members, with no clock."""

import math

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from trio_longpoll import Replica, ReplicaSet
from trio_longpoll._routing.replica import from_record, to_record
from trio_longpoll._routing.replicas.load import Load

A, B, C = (Replica(id, f"at-{id}", max_ongoing_requests=1) for id in "abc")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("id", ""),
        ("address", None),
        ("max_ongoing_requests", 0),
        ("max_ongoing_requests", True),
        ("weight", math.nan),
        ("weight", "2"),
        ("node", 1),
        ("zone", ""),
        ("models", "llama"),
        ("models", [1]),
    ],
)
def test_a_bad_field_of_a_replica_is_named(field, value):
    with pytest.raises((TypeError, ValueError), match=field):
        Replica(**{"id": "a", "address": "x", field: value})


def test_a_record_keeps_every_field_and_ignores_unknown_ones():
    replica = Replica("a", "x", weight=0.5, node="n", zone="z", models=["m"], metadata={"k": [1]})
    assert from_record("a", to_record(replica) | {"colour": "red"}) == replica
    assert from_record("a", {"address": "at-a", "max_ongoing_requests": 1.0, "weight": None}) == A


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from([*to_record(A), "node", "zone"]), JSON))
def test_any_record_gives_a_usable_replica_or_a_clean_error(fields):
    try:
        replica = from_record("a", {"address": "x"} | fields)
    except (TypeError, ValueError):
        return
    assert from_record("a", to_record(replica)).max_ongoing_requests >= 1
    assert replica in {replica}


def test_a_set_changes_by_difference_and_keeps_the_counts_of_those_that_stay():
    replicas = ReplicaSet("s")
    assert replicas.update([A, B]).added == {"a", "b"}
    with replicas.reserve("a") as replica:
        assert replica == A
        change = replicas.update([A, C])
        assert (change.added, change.removed) == ({"c"}, {"b"})
        assert replicas.in_flight == {"a": 1, "c": 0}
        with pytest.raises(trio.WouldBlock), replicas.reserve("a"):
            pytest.fail("entered")
    assert replicas.in_flight == {"a": 0, "c": 0}


def test_none_keeps_the_set_and_an_empty_list_empties_it():
    replicas = ReplicaSet("s")
    replicas.update([A])
    assert not replicas.update(None).removed
    assert dict(replicas) == {"a": A}
    assert replicas.update([]).removed == {"a"}


@pytest.mark.parametrize("bad", [[B, "c"], [B, Replica("b", "elsewhere")]])
def test_a_bad_update_changes_nothing(bad):
    replicas = ReplicaSet("s")
    replicas.update([A])
    with pytest.raises((TypeError, ValueError)):
        replicas.update(bad)
    assert list(replicas) == ["a"]


def test_a_reply_that_was_overtaken_invents_no_load():
    load = Load()
    load.report(0, ours=1, now=1)
    load.report(1, ours=0, now=1)
    assert load.others_at(1) == 0
    load.report(4, ours=0, now=1)
    assert load.others_at(1) == 4
