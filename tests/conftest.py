import os

import hypothesis
import pytest

pytest.register_assert_rewrite("tests.conformance.suite", "tests.support")

from tests.support.network import MemoryNetwork  # noqa: E402

# `nox -s soak` sets the variable, for long runs from fresh seeds.
ANY_SPEED = {"deadline": None, "suppress_health_check": [hypothesis.HealthCheck.too_slow]}
hypothesis.settings.register_profile("quick", max_examples=100, derandomize=True, **ANY_SPEED)
hypothesis.settings.register_profile("soak", max_examples=3000, derandomize=False, **ANY_SPEED)
hypothesis.settings.load_profile("soak" if os.environ.get("TRIO_LONGPOLL_SOAK") else "quick")


@pytest.fixture
async def network(autojump_clock):
    """A network in memory and a virtual clock, for all that the test opens."""
    with MemoryNetwork().installed() as network:
        yield network
