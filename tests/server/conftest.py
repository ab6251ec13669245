from contextlib import asynccontextmanager

import pytest

from tests.support.serving import open_hypercorn
from trio_longpoll import asgi_app, open_server


@pytest.fixture(params=["built in", "asgi"])
def serve(request):
    """Serves a source on a real socket, in each of the two ways, and gives the URL."""

    @asynccontextmanager
    async def serve(source, **options):
        if request.param == "asgi":
            async with open_hypercorn(asgi_app(source, **options)) as url:
                yield url
        else:
            async with open_server(source, port=0, **options) as server:
                yield server.url

    return serve


@pytest.fixture
async def url(serve, host):
    async with serve(host) as url:
        yield url
