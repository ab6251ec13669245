import pytest

from tests.support.seeding import seeded


@pytest.fixture(autouse=True)
def repeatable():
    """Policies and backoffs draw from ``random``, and so the order of trio's tasks matters too."""
    with seeded(0):
        yield
