import secrets
from functools import partial

import pytest
import trio

from tests.stores.etcd.proxy import open_proxy
from tests.support.etcd import run_etcd
from trio_longpoll import open_etcd
from trio_longpoll._core.tasks.backoff import Backoff
from trio_longpoll._http import failover
from trio_longpoll._stores.etcd import feed, source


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


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A source goes on without these when etcd is slow, and a slow machine must not decide that."""
    monkeypatch.setattr("trio_longpoll._stores.etcd.namespace.RECALL_SECONDS", 30)
    monkeypatch.setattr(source, "ECHO_SECONDS", 30)


@pytest.fixture
def one_round(monkeypatch):
    """Given the clock, makes this task's calls time out as soon as each member has failed them."""

    def one_round(clock):
        task = trio.lowlevel.current_task()

        class Jumping(Backoff):
            def next_delay(self):
                if trio.lowlevel.current_task() is task:
                    clock.jump(10)
                return super().next_delay()

        monkeypatch.setattr(failover, "Backoff", Jumping)

    return one_round


@pytest.fixture
def frequent_checks(monkeypatch):
    monkeypatch.setattr(feed, "QUIET_SECONDS", 0.1)


@pytest.fixture
def rare_checks(monkeypatch):
    monkeypatch.setattr(feed, "QUIET_SECONDS", 1000)
