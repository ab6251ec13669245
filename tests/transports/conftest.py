import gc
import os
import ssl
from contextlib import suppress

import pytest
import trustme

from tests.transports.rigs import RIGS
from tests.transports.work import Work
from trio_longpoll import open_host


@pytest.fixture
async def host():
    async with open_host() as host:
        yield host


@pytest.fixture
async def work():
    work = Work()
    yield work
    work.release()


@pytest.fixture(params=RIGS)
def rig(request, host, work):
    return RIGS[request.param](host, work)


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def server_context(authority):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


@pytest.fixture
def client_context(authority):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    return context


@pytest.fixture
def sockets():
    """A function that gives this process's open sockets. No collection hides a leak meanwhile."""

    def find():
        found = set()
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(FileNotFoundError):
                found.add(os.readlink(f"/proc/self/fd/{descriptor}"))
        return {name for name in found if name.startswith("socket:")}

    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("sockets are listed through /proc")
    gc.disable()
    yield find
    gc.enable()
