import random

import pytest


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """Policies and backoffs draw from ``random``, and so the order of trio's tasks matters too."""
    monkeypatch.setattr("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True)
    monkeypatch.setattr("trio._core._run._r", random.Random(0))
    state = random.getstate()
    random.seed(0)
    yield
    random.setstate(state)
