import pytest

from tests.support.soak import SOAK

from . import ordinary, simulation


def run_seeds(module, seeds):
    for seed in seeds:
        try:
            module.simulate(seed, [])
        except Exception as error:
            error.add_note(f"Replay it with: python -m {module.__name__} {seed}")
            raise


@pytest.mark.parametrize("seed", range(60) if SOAK else [2, 3, 4, 5, 16, 39])
def test_a_fleet_that_is_told_nothing_rides_out_a_flood_and_gets_every_slot_back(seed):
    run_seeds(ordinary, [seed])


@pytest.mark.parametrize("first", range(0, 10_000 if SOAK else 20, 20))
def test_a_fleet_makes_progress_through_random_faults_and_recovers(first):
    run_seeds(simulation, range(first, first + 20))


def test_a_replica_that_hangs_under_overload_costs_its_healthy_peers_no_slots():
    run_seeds(simulation, [663, 8215])


@pytest.mark.parametrize("module", [ordinary, simulation])
def test_a_seed_replays_exactly(module):
    module.simulate(2, first := [])
    module.simulate(2, second := [])
    assert len(first) > 3
    assert first == second
