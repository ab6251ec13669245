import json
import math
import sys

import msgspec
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from tests.cli.running import state_of
from trio_longpoll import Reply, open_host, open_router
from trio_longpoll._core.tasks.slices import run_at_once
from trio_longpoll._routing.operating.reports import ReplicaReport, RouterReport
from trio_longpoll._routing.operating.status import status_steps
from trio_longpoll.testing import ScriptedReplicas


def status_of(state):
    return run_at_once(status_steps(state))


def fleet(*reports, settings=None, **records):
    """The keys of the service "s". A report is given as its fields."""
    state = {f"replicas/s/{id}": {"address": id, **fields} for id, fields in records.items()}
    state |= {f"_routers/s/r{n}": {"format": 1, **each} for n, each in enumerate(reports)}
    return state if settings is None else state | {"_services/s": settings}


def verdict(*views, settings=None, **record):
    """The state and the reason of a replica that routers see so."""
    reports = [{"replicas": {"a": view}} for view in views]
    [replica] = status_of(fleet(*reports, settings=settings, a=record))[0].replicas
    return replica.state, replica.reason


DOWN = {"state": "unavailable", "reason": "refused"}
EJECTED = {"state": "ejected", "reason": "5 failed"}
FAILED = {"recent": 10, "failed": 10}
DRAINING = {"state": "draining", "reason": "it is stopping"}


@pytest.mark.parametrize(
    ("views", "state", "reason"),
    [
        ([], "listed", ""),
        ([{"recent": 100, "failed": 9, "latency": 1, "slowness": 1.9}], "ok", ""),
        ([DOWN, DOWN], "unavailable", "refused"),
        ([EJECTED, {}, EJECTED], "ejected", "5 failed (for 2 of 3 routers)"),
        ([DOWN, {}, EJECTED], "unavailable", "refused (for 1 of 3 routers)"),
        ([{}, DOWN], "disputed", "unavailable for 1 of 2 routers, such as r1: refused"),
        ([{"recent": 30}, FAILED | {"errors": 1}], "failing", "10 of its last 40 calls failed"),
        ([{"recent": 30}, FAILED], "suspect", "10 of its last 40 calls failed"),
        ([{"slowness": 25}, {"latency": 1}], "ok", ""),
        ([{"recent": 30}, FAILED | {"age": 30}], "ok", ""),
        ([FAILED | {"age": 30}], "failing", "10 of its last 10 calls failed, 30 s ago"),
        ([FAILED | {"age": 60}], "suspect", "10 of its last 10 calls failed, over a minute ago"),
        ([{"recent": 2, "failed": 2}], "suspect", "2 of its last 2 calls failed"),
        ([{"recent": 10, "failed": 2}], "ok", ""),
        (
            [{"slowness": 4}, {}, {}],
            "slow",
            "it took 4.0 times as long as others that do the same work",
        ),
        ([{"slowness": 4}, {"latency": 1}, {"latency": 1}], "ok", ""),
        ([DRAINING], "draining", "it is stopping"),
        ([{"state": "connecting"}, {}], "connecting", "it is connecting (for 1 of 2 routers)"),
    ],
)
def test_a_replica_is_judged_by_what_most_routers_see(views, state, reason):
    assert verdict(*views) == (state, reason)


def test_a_replica_that_is_out_of_use_on_purpose_says_so():
    drained, by_whom = {"drained": ["a"]}, "an operator has drained it"
    assert verdict(DRAINING, settings=drained) == ("drained", by_whom)
    late = f"{by_whom}; 1 of 2 routers have yet to apply that"
    assert verdict(DRAINING, {}, settings=drained) == ("drained", late)
    assert verdict(DOWN, settings=drained) == ("drained", f"{by_whom}; also unavailable: refused")
    assert verdict(DRAINING, weight=0) == ("drained", "its weight is 0")
    assert verdict({}, settings={"split": {"v2": 1}}, version="v1")[0] == "standby"


def test_the_sickest_come_first():
    views = {"a": {}, "b": {"reason": "kept"}, "c": {"slowness": 9}, "d": DOWN}
    state = fleet({"replicas": views}, a={}, c={}, d={}, e={"weight": "heavy"})
    state |= {"replicas/fine/a": {"address": "a"}, "_routers/fine/r": {"format": 1}}
    sick, fine = status_of(state)
    assert [(each.service, each.severity) for each in (sick, fine)] == [
        ("s", "sick"),
        ("fine", "ok"),
    ]
    assert [(each.id, each.state) for each in sick.replicas] == [
        ("e", "malformed"),
        ("d", "unavailable"),
        ("c", "slow"),
        ("b", "unlisted"),
        ("a", "ok"),
    ]
    assert sick.replicas[3].reason == "kept"


def test_figures_are_summed_over_routers_and_latency_is_weighed_by_calls():
    first = {"in_flight": 1, "calls": 30, "recent": 90, "failed": 3, "latency": 0.1}
    second = {"in_flight": 2, "calls": 10, "recent": 30, "failed": 3, "latency": 0.5}
    totals = {"queued": 2, "in_flight": 3, "calls": 20, "shed": 1.5, "failures": 2}
    reports = [{**totals, "replicas": {"a": each}} for each in (first, second)]
    [service] = status_of(fleet(*reports, a={}))
    [a] = service.replicas
    assert (a.routers, a.in_flight, a.calls, a.error_rate, a.latency) == (2, 3, 40, 0.05, 0.2)
    assert {field: getattr(service, field) / 2 for field in totals} == totals


def test_the_real_split_stands_beside_the_wanted_one():
    reports = [{"versions": {"v1": 50, "": 10}}, {"versions": {"v1": 40}}]
    settings = {"split": {"v1": 3, "v2": 1}, "drained": ["gone"], "splat": 1}
    [service] = status_of(fleet(*reports, settings=settings, a={"version": "v1"}, c={}))
    shares = list(map(msgspec.structs.astuple, service.split))
    assert shares == [("", 0, 0.1, 1), ("v1", 0.75, 0.9, 1), ("v2", 0.25, 0, 0)]
    assert [note.rpartition(": ")[2] for note in service.notes] == ["'v2'", "'gone'", "'splat'"]


def test_with_no_reports_it_says_how_to_get_them_and_claims_no_figures():
    [service] = status_of(fleet(a={}))
    assert "`_routers/`" in service.notes[0]
    assert (service.calls, service.replicas[0].in_flight, service.split) == (None, None, [])


@pytest.mark.parametrize(
    ("state", "problem"),
    [
        (fleet(settings={"split": 5}, a={}), "split must be an object"),
        (fleet({"settings_error": "cannot read"}, a={}), "cannot read"),
        (fleet({"queued": 1}), "no replica can take calls"),
        (fleet(settings={"drained": ["a"]}, a={}), "no replica can take calls"),
        (fleet({"calls": math.nan}, {"format": 2}, {}, a={}), "router r0 is left out"),
    ],
)
def test_a_service_is_sick_with(state, problem):
    [service] = status_of(state)
    assert service.severity == "sick" and problem in service.problems[0]


def test_only_the_keys_that_routers_read_count():
    state = dict.fromkeys(["replicas/s", "replicas//a", "_services/", "_services/s/x", "other"], 1)
    assert status_of(state) == []


WORDS = st.sampled_from(
    [
        *RouterReport.__struct_fields__,
        *ReplicaReport.__struct_fields__,
        *("a", "split", "drained", "address", "weight", "version", "hedge", "ejected", "draining"),
    ]
)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.just(10**400) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)
FIELDS = st.dictionaries(WORDS, ANYTHING, max_size=2)


@given(FIELDS, FIELDS, FIELDS, FIELDS, ANYTHING)
def test_no_value_breaks_it(report, view, settings, record, junk):
    state = fleet(
        report, {"replicas": {"a": view}, "models": {"": view}}, settings=settings, a=record
    )
    state |= {"_routers/s/junk": junk, "replicas/s/junk": junk}
    [service] = status_of(state)
    assert {"a", "junk"} <= {each.id for each in service.replicas}
    json.dumps(msgspec.to_builtins(service), allow_nan=False)


def test_a_hundred_routers_on_a_hundred_replicas_take_little_work_in_short_steps():
    ids = [f"r{n}" for n in range(100)]
    report = {"replicas": {id: {"calls": 1, "latency": 0.1} for id in ids}}
    steps = status_steps(fleet(*[report] * 100, **{id: {} for id in ids}))
    calls = [0]

    def count(frame, event, argument):
        calls[-1] += event == "call"

    sys.setprofile(count)
    try:
        for _ in steps:
            calls.append(0)
    finally:
        sys.setprofile(None)
    assert sum(calls) < 10_000 and max(calls) < 1500


@pytest.mark.parametrize("error_share", [1, 1 / 3])
@pytest.mark.parametrize("callers", [1, 16])
async def test_a_slow_and_a_failing_replica_are_named_within_seconds(
    autojump_clock, error_share, callers
):
    async def call(task_status):
        async with open_router(host, "s", replicas, report=True) as router:
            for _ in range(callers):
                nursery.start_soon(keep_calling, router)
            task_status.started()
            await trio.sleep_forever()

    async def keep_calling(router):
        while True:
            await router.call(None)

    async def sick():
        [service] = status_of(await state_of(host))
        assert service.routers == 2
        return {each.id: each for each in service.replicas if each.severity != "ok"}

    async with open_host() as host, trio.open_nursery() as nursery:
        replicas = ScriptedReplicas(host)
        _, _, slow, failing = (replicas.add("s", id, delay=0.05) for id in "abcd")
        for _ in range(2):
            await nursery.start(call)
        await trio.sleep(5)
        assert await sick() == {}

        slow.delay = 0.5
        every = round(1 / error_share)
        failing.respond = lambda _: Reply(None, failed=len(failing.requests) % every == 0)
        await trio.sleep(5 if callers > 1 else 12)  # A verdict needs enough calls.
        found = await sick()
        nursery.cancel_scope.cancel()
    assert found.keys() == {"c", "d"}
    assert found["c"].state == "slow" and "times as long" in found["c"].reason
    assert found["d"].state in ("ejected", "failing") and "fail" in found["d"].reason
