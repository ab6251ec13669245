import os
import subprocess
import sys

import pytest

from tests.support.programs import ROOT
from tests.support.soak import SOAK

from .simulation import describe, simulate

SEEDS = 10_000 if SOAK else 100
SEEDS_A_TEST = 50


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_A_TEST))
def test_every_promise_holds_through_random_faults(first):
    for seed in range(first, first + SEEDS_A_TEST):
        try:
            simulate(seed, [])
        except Exception as error:
            error.add_note(f"Replay it with: python -m tests.proof.simulation {seed}")
            raise


@pytest.mark.parametrize("seed", [1, 2])
def test_a_seed_replays_exactly_in_another_process(seed):
    simulate(seed, trace := [])
    replay = subprocess.check_output(
        [sys.executable, "-m", "tests.proof.simulation", str(seed)],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "random"},
        text=True,
    )
    assert len(trace) > 20
    assert replay.splitlines() == describe(trace).splitlines()
