"""The drill runs only in ``soak``. Its plan and its verdict are checked in every run."""

import sys
from random import Random

import pytest

from tests.support.soak import in_the_soak

from .drill import judge_calls, run_drill
from .faults import Fault, choose_round, kind_of
from .load import Call
from .truth import Look, judge_status

SECONDS = 500


@in_the_soak
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.timeout(SECONDS + 700)
async def test_a_fleet_under_faults_loses_no_retryable_request_and_stays_flat(tmp_path):
    assert await run_drill(tmp_path, SECONDS, seed=Random().randrange(10_000)) == []


def test_a_round_leaves_a_quorum_a_server_and_a_gateway():
    names = [f"{kind}-{index}" for kind in ("etcd", "server", "gateway") for index in range(2)]
    rounds = [choose_round(Random(seed), names, warming_up=True) for seed in range(200)]
    assert {len(faults) for faults in rounds} == {1, 2}
    assert all(len({kind_of(each.name) for each in faults}) == len(faults) for faults in rounds)


@pytest.mark.parametrize(
    ("name", "action", "avoidable", "ledger", "problems"),
    [
        ("native-1", "kill", False, ["1"], 0),
        ("native-1", "kill", True, ["1"], 1),
        ("native-1", "kill", False, ["1", "1"], 1),
        ("native-1", "restart", False, ["1"], 1),
        ("server-1", "kill", False, ["1"], 1),
    ],
)
def test_only_a_request_that_a_fault_cut_off_may_fail(name, action, avoidable, ledger, problems):
    fault = Fault(name, action, 1, 0, hits_server=False, moves=False, began=0, ended=2)
    call = Call(1, "POST", "/", 0, began=1, ended=2, error="502", avoidable=avoidable)
    assert len(list(judge_calls([call], [fault], ledger))) == problems


@pytest.mark.parametrize(
    ("out", "problems"), [("native-1", 0), ("gateway-0", 0), ("native-0", 1), ("gateway-1", 1)]
)
def test_a_flood_may_shed_others_only_if_it_meets_a_fault_on_their_path(out, problems):
    hits = ("chat", "flood"), (out, "restart")
    faults = [Fault(*each, 1, 0, False, False, began=0, ended=2) for each in hits]
    shed = {"error": "503 overloaded", "avoidable": True, "gateway": "gateway-0"}
    call = Call(1, "POST", "/v1/chat/completions", 0, began=1, ended=2, **shed)
    assert len(list(judge_calls([call], faults, []))) == problems


@pytest.mark.parametrize(
    ("path", "problems"), [("/v1/chat/completions", 0), ("/", 0), ("/v1/embeddings", 1)]
)
def test_a_flood_may_time_out_only_calls_that_share_its_replicas(path, problems):
    flood = Fault("chat", "flood", 1, 0, False, False, began=0, ended=2)
    call = Call(1, "POST", path, 0, began=1, ended=2, error="504 attempt_timeout")
    assert len(list(judge_calls([call], [flood], []))) == problems


@pytest.mark.parametrize("trouble", [{"error": "500"}, {"ended": 20}], ids=["failing", "waiting"])
@pytest.mark.parametrize(
    ("sick_from", "sick_until", "wrong"), [(14, 34, 0), (17, 34, 1), (14, 37, 1)]
)
def test_the_status_must_follow_callers_within_seconds(trouble, sick_from, sick_until, wrong):
    calls = [
        Call(at, "GET", "/", 0, began=at, **{"ended": at} | (trouble if 10 <= at < 20 else {}))
        for at in range(40)
    ]
    looks = [Look(at, at, 2, *[sick_from <= at < sick_until] * 2) for at in range(40)]
    assert len(list(judge_status(looks, calls, [], print))) == wrong
