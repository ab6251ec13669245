"""Fixtures for pytest-trio, and replicas that do as a test tells them.

Enable the fixtures with ``pytest_plugins = ["trio_longpoll.testing"]`` in ``conftest.py``. It may
import from here as well, since the module is marked ``PYTEST_DONT_REWRITE``.
"""

from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

try:
    import pytest_trio
except ModuleNotFoundError as error:
    error.add_note("trio_longpoll.testing needs pytest-trio: pip install pytest-trio")
    raise

from .. import Client, Host, Server, open_client, open_host, open_server
from ._scripted import ScriptedReplica, ScriptedReplicas

__all__ = ["ScriptedReplica", "ScriptedReplicas", "client", "host", "replicas", "server"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: Unlike ``pytest.fixture``, this works with or without ``trio_mode``.
_fixture: Callable[[_Function], _Function] = pytest_trio.trio_fixture


@_fixture
async def host() -> AsyncIterator[Host]:
    """An empty :class:`~trio_longpoll.Host`. It works on ``autojump_clock``."""
    async with open_host() as host:
        yield host


@_fixture
async def server(host: Host) -> AsyncIterator[Server]:
    """A :class:`~trio_longpoll.Server` of ``host`` on a free loopback port, for the real clock."""
    async with open_server(host, port=0) as server:
        yield server


@_fixture
async def client(server: Server) -> AsyncIterator[Client]:
    """A :class:`~trio_longpoll.Client` of ``server``, for the real clock."""
    async with open_client(server.url) as client:
        yield client


@_fixture
def replicas(host: Host) -> ScriptedReplicas:
    """:class:`ScriptedReplicas` that are listed in ``host``. They work on ``autojump_clock``."""
    return ScriptedReplicas(host)
