"""What a program starts on, when its key holds a bad value or a reset has taken the key."""

import shutil
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import attrs
import pytest
import trio

from tests.support.batches import until, values
from tests.support.network import MemoryNetwork
from tests.support.programs import ROOT
from trio_longpoll import open_client, open_server, open_value, open_view

SAMPLES = Path(__file__).parent / "samples"
GOOD, BAD = {"closed": True, "percent": 5}, {"closed": True, "percent": "5"}


@attrs.frozen
class Flags:
    closed: bool = False
    percent: int = 0


CLOSED = Flags(True, 5)


@pytest.fixture
async def network():
    """On the real clock: a virtual one would jump while a worker thread writes."""
    with MemoryNetwork().installed() as network:
        yield network


@pytest.fixture
def run(server, tmp_path):
    """One run of a program, which has heard from its server before it opens anything."""

    @asynccontextmanager
    async def run():
        async with open_client(server.url, cache=tmp_path / "cache") as client:
            await client.connected.wait_value(True)
            yield client

    return run


async def start(run, type=Flags, **options):
    async with (
        run() as client,
        open_value(client, "flags", type=type, default=Flags(), **options) as flags,
    ):
        return flags.value, flags.stale


PROGRAM = """
import dataclasses, sys
from trio_longpoll import blocking

@dataclasses.dataclass
class Flags:
    closed: bool = False
    percent: int = 0

with blocking.open_client(sys.argv[1], cache=sys.argv[2]) as client:
    client.get("flags")
    with blocking.open_value(client, "flags", type=Flags, default=Flags()) as flags:
        print(flags.value)
"""


async def test_a_restarted_program_runs_on_the_last_good_value_or_not_at_all(host, tmp_path):
    async def restart(cache):
        command = [sys.executable, "-c", PROGRAM, server.url, tmp_path / cache]
        return await trio.run_process(
            command, cwd=ROOT, capture_stdout=True, capture_stderr=True, check=False
        )

    async with open_server(host, port=0) as server:
        for value in (GOOD, BAD):
            host.notify_changed({"flags": value})
            assert b"closed=True" in (await restart("cache")).stdout
        refused = await restart("another cache")
    assert (refused.returncode, refused.stdout) == (1, b"")
    assert b"publish one that fits" in refused.stderr


@pytest.mark.parametrize("options", [{}, {"wait": False}, {"require_valid": False}])
async def test_the_last_good_value_outlasts_restarts_until_there_is_a_better(server, run, options):
    for value in ({"percent": 1}, GOOD):
        server.host.notify_changed({"flags": value})
        await start(run)
    server.host.notify_changed({"flags": BAD})
    async with run() as client, open_value(client, "flags") as untyped:
        assert untyped.value == BAD
    assert await start(run, **options) == await start(run, **options) == (CLOSED, True)
    assert await start(run, Flags | None, **options) == (CLOSED, True)
    server.host.notify_changed({"flags": {"percent": 7}})
    assert await start(run) == (Flags(percent=7), False)


async def test_a_value_that_was_removed_is_not_brought_back(server, run):
    server.host.notify_changed({"flags": GOOD})
    await start(run)
    server.host.notify_changed(remove=["flags"])
    assert await start(run, keep_on_reset=True) == (Flags(), False)
    server.host.notify_changed({"flags": BAD})
    with pytest.raises(ValueError, match="does not fit"):
        await start(run)


@pytest.mark.parametrize("as_view", [False, True])
async def test_what_is_kept_past_a_reset_outlasts_a_restart_too(server, run, as_view):
    def follow(client):
        if as_view:
            return open_view(client, prefixes=["fl"], keep_on_reset=True)
        return open_value(client, "flags", default=None, keep_on_reset=True)

    kept = {"flags": GOOD} if as_view else GOOD
    server.host.notify_changed({"flags": GOOD})
    async with run() as client, follow(client) as value:
        await server.stop()
        await server.start()
        await until(lambda: client.statistics().resyncs)
        await client.get("flags")
    for _ in range(2):
        async with run() as client, follow(client) as value:
            assert (value.value, value.stale) == (kept, True)
    assert await start(run) == (Flags(), False)
    async with run() as client:
        await client.publish({"flags": 1})
        await client.publish(remove=["flags"])
        await client.get("flags")
    async with run() as client, follow(client) as value:
        assert (value.value or None, value.stale) == (None, False)


async def test_a_cache_of_format_1_gives_a_last_good_value(server, run, tmp_path):
    shutil.copy(SAMPLES / "cache-v1", tmp_path / "cache")
    server.host.notify_changed({"limits": "bad"})
    async with run() as client, open_value(client, "limits", type=dict[str, int]) as limits:
        assert (limits.value, limits.stale) == ({"rps": 10}, True)


async def test_the_sample_of_format_2_opens_whole(network, tmp_path):
    shutil.copy(SAMPLES / "cache-v2", tmp_path / "cache")
    async with (
        open_client("http://127.0.0.1", cache=tmp_path / "cache") as client,
        open_value(client, "limits", type=dict[str, int]) as limits,
    ):
        batch = await client.listen("limits", "absent", prefixes=["routes/"]).receive()
    assert values(batch) == {"limits": {"rps": "ten"}, "routes/a": "/a", "routes/ü": None}
    assert limits.value == {"rps": 10}
