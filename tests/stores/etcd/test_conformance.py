import pytest

from tests.conformance.suite import JSONConformance
from tests.support.serving import open_served


class TestEtcd(JSONConformance):
    @pytest.fixture
    async def source(self, open_source):
        async with open_source() as source:
            yield source


class TestServedEtcd(JSONConformance):
    @pytest.fixture(params=["stream", "poll"])
    async def source(self, request, open_source):
        async with open_source() as source, open_served(source, mode=request.param) as client:
            yield client
