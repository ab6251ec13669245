"""The Python in the release's reference pages, with the names that each snippet takes for granted.

They run on a network in memory, so the addresses and ports in them reach nothing.
"""

import ast
import logging
import math
import re
from collections.abc import Sequence
from contextlib import asynccontextmanager

import attrs
import pytest
import trio

import trio_longpoll
from tests.test_docs import blocks
from tests.transports.work import respond
from trio_longpoll import open_client, open_server
from trio_longpoll.transports import http
from trio_longpoll.transports.grpc import GRPCTransport

from .manual import PAGES, page

#: Pages whose Python is whole programs, which ``test_programs.py`` and ``test_commands.py`` run.
WITH_PROGRAMS = (
    "README.md",
    "docs/tutorial.md",
    "docs/asyncio.md",
    "docs/testing.md",
    "docs/guides/",
)

#: A snippet with one of these is not run, for the reason given.
NOT_RUN = {
    "trio.run(main)": "it is a program, or the last lines of one",
    "search_pb2": "it needs the reader's own gRPC stubs",
    "grpc.server(": "it makes a server of grpcio's, for those stubs",
    "etcd-1:2379": "it needs a cluster, as cluster.py has",
    "/var/cache": "it is the first line of a block",
    "clients.pem": "it has only the standard library in it",
    "logging.basicConfig": "it has only the standard library in it",
    "start_http_server": "it listens on a fixed port",
    "hypercorn.trio.serve": "it listens on a fixed port",
    "RouterInstrumentor": "it changes every router of the process",
}


#: A snippet with one of these waits for what never comes here.
ENDLESS = re.compile(
    r"sleep_forever|serve_replica|wait_lost|wait_value|leadership\.publish|a\.example"
)


def snippets_of(text):
    return [each for each in blocks(text, "python") if not any(map(each.__contains__, NOT_RUN))]


@attrs.frozen
class Quota:
    rps: int


async def app(scope, receive, send):
    if scope["type"] == "http":
        await respond(send, b"hello")


async def make_schedule():
    return []


async def run_snippet(snippet, host):
    """Run it to its end, or for six seconds of the virtual clock if it has none."""
    code = compile(snippet, "snippet", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    async with (
        open_server(host, port=1, token="secret") as upstream,
        open_client(upstream.url, token="secret") as client,
        http.open_replica(host, "search", app),
    ):
        names = {
            **{name: getattr(trio_longpoll, name) for name in trio_longpoll.__all__},
            **vars(http),
            "trio": trio,
            "attrs": attrs,
            "asynccontextmanager": asynccontextmanager,
            "Sequence": Sequence,
            "GRPCTransport": GRPCTransport,
            "Limits": Quota,
            "host": host,
            "source": host,
            "client": client,
            "token": "secret",
            "app": app,
            "upstream_url": upstream.url,
            "my_url": "mine",
            "make_schedule": make_schedule,
            "logger": logging.getLogger(__name__),
        }
        with trio.move_on_after(6 if ENDLESS.search(snippet) else math.inf):
            if running := eval(code, names):
                await running


@pytest.mark.parametrize(
    "snippet",
    [
        pytest.param(snippet, id=f"{name}-{number}")
        for name in PAGES
        if not name.startswith(WITH_PROGRAMS)
        for number, snippet in enumerate(snippets_of(page(name)))
    ],
)
async def test_a_snippet_runs(network, autojump_clock, host, snippet, tmp_path, monkeypatch):
    autojump_clock.autojump_threshold = 0.02  # Those with a file wait for a thread.
    monkeypatch.chdir(tmp_path)
    (tmp_path / "access.toml").write_text('[shop]\ntoken = "t"\nread = ["flags/"]')
    await run_snippet(snippet, host)
