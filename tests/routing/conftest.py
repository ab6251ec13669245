import random

import pytest


@pytest.fixture(autouse=True)
def seeded():
    """Policies and backoffs draw from ``random``."""
    state = random.getstate()
    random.seed(0)
    yield
    random.setstate(state)
