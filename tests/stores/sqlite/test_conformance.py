import pytest

from tests.conformance.suite import JSONConformance
from tests.support.serving import open_served
from trio_longpoll import open_sqlite


class TestSQLite(JSONConformance):
    @pytest.fixture
    async def source(self, path):
        async with open_sqlite(path) as source:
            yield source


class TestServedSQLite(JSONConformance):
    @pytest.fixture(params=["stream", "poll"])
    async def source(self, request, path):
        async with open_sqlite(path) as source, open_served(source, mode=request.param) as client:
            yield client
