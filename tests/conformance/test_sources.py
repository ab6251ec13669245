import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.conformance.history import HistoryConformance
from tests.conformance.suite import JSONConformance, SourceConformance
from tests.support.serving import open_hypercorn, open_served
from trio_longpoll import asgi_app, open_client, open_host

MODES = ["stream", "poll"]


class TestHost(SourceConformance):
    @pytest.fixture
    async def source(self, autojump_clock):
        async with open_host() as host:
            yield host


class TestHostWithHistory(SourceConformance, HistoryConformance):
    @pytest.fixture
    async def source(self, autojump_clock):
        async with open_host(history=True) as host:
            yield host


class TestClient(JSONConformance):
    @pytest.fixture(params=[*MODES, "auto"])
    async def source(self, request):
        async with open_host(history=True) as host, open_served(host, mode=request.param) as client:
            yield client


class TestTwoRelaysDeep(JSONConformance):
    @pytest.fixture(params=MODES)
    async def source(self, request, network):
        async with (
            open_host(history=True) as host,
            open_served(host, mode=request.param) as first,
            open_served(first, mode=request.param) as second,
            open_served(second, mode=request.param) as client,
        ):
            yield client


class TestUnderHypercorn(JSONConformance):
    @pytest.fixture(params=MODES)
    async def source(self, request):
        async with (
            open_host(history=True) as host,
            open_hypercorn(asgi_app(host)) as url,
            open_client(url, mode=request.param) as client,
        ):
            yield client


class TestMountedInStarlette(JSONConformance):
    @pytest.fixture(params=MODES)
    async def source(self, request):
        async with open_host(history=True) as host:
            app = Starlette(routes=[Mount("/live/state", asgi_app(host, token="secret"))])
            async with (
                open_hypercorn(app) as url,
                open_client(f"{url}/live/state/", token="secret", mode=request.param) as client,
            ):
                yield client
