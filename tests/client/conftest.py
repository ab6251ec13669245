import pytest

from tests.support.serving import Restartable


@pytest.fixture(params=["stream", "poll"])
def mode(request):
    return request.param


@pytest.fixture
async def server(network, nursery):
    return await Restartable(nursery).start()
