import secrets
from functools import partial

import pytest

from tests.stores.etcd.proxy import open_proxy
from tests.support.etcd import run_etcd
from trio_longpoll import open_etcd
from trio_longpoll._stores.etcd import feed


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    """One member for all tests that leave it running."""
    with run_etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def namespace():
    return f"{secrets.token_hex(4)}/"


@pytest.fixture
def open_source(etcd, namespace):
    return partial(open_etcd, etcd.url, namespace=namespace)


@pytest.fixture
async def proxy(etcd):
    async with open_proxy(etcd.members[0].port) as proxy:
        yield proxy


@pytest.fixture
def frequent_checks(monkeypatch):
    monkeypatch.setattr(feed, "QUIET_SECONDS", 0.1)


@pytest.fixture
def rare_checks(monkeypatch):
    monkeypatch.setattr(feed, "QUIET_SECONDS", 1000)
