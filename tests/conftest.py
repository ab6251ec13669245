import pytest

from tests.support.network import MemoryNetwork


@pytest.fixture
async def network(autojump_clock):
    """A network in memory and a virtual clock, for all that the test opens."""
    with MemoryNetwork().installed() as network:
        yield network
