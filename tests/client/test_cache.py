import shutil
from pathlib import Path

import pytest
import trio

from tests.support.batches import is_idle, values
from tests.support.network import MemoryNetwork
from tests.support.serving import Restartable
from trio_longpoll import SourceUnavailableError, open_client

from .cache_files import with_checksum

SAMPLE = Path(__file__).parent / "samples" / "cache-v1"
STATE = {"limits": {"rps": 10}, "routes/a": "/a", "routes/ü": None}
WITH_EMPTY_KEY = {"snapshot_id": "x-1", "keys": [""], "prefixes": [], "state": {}}
WATCHED = {"prefixes": ["routes/"]}


@pytest.fixture
async def network():
    """On the real clock: a virtual one would jump while a worker thread writes."""
    with MemoryNetwork().installed() as network:
        yield network


@pytest.fixture
async def saved(server, tmp_path):
    """The path of a cache of STATE, whose server has stopped."""
    path = tmp_path / "new folder" / "cache"
    server.host.notify_changed({**STATE, "unwatched": 1})
    async with (
        open_client(server.url, cache=path) as client,
        client.listen("limits", "absent", **WATCHED) as listener,
    ):
        await listener.receive()
    await server.stop()
    return path


async def test_a_program_starts_on_its_cache_and_catches_up_later(server, saved, mode):
    assert saved.stat().st_mode & 0o777 == 0o600
    assert list(saved.parent.iterdir()) == [saved]
    async with open_client(server.url, cache=saved, mode=mode, timeout=0.5) as client:
        listener = client.listen("limits", "absent", **WATCHED)
        assert values(await listener.receive()) == STATE
        assert values(await client.get("routes/a", "routes/none")) == {"routes/a": "/a"}
        assert is_idle(client.listen("unwatched"))
        with pytest.raises(SourceUnavailableError):
            await client.get("unwatched")

        await server.start(state={"limits": {"rps": 10}, "routes/b": "/b"})
        batch = await listener.receive()
        assert (values(batch), batch.removed) == ({"routes/b": "/b"}, {"routes/a", "routes/ü"})


async def test_get_prefers_a_server_to_the_cache(server, saved):
    await server.start(state={"limits": 2})
    async with open_client(server.url, cache=saved) as client:
        assert values(await client.get("limits")) == {"limits": 2}


async def test_the_last_change_before_closing_is_saved(server, tmp_path):
    async with open_client(server.url, cache=tmp_path / "cache") as client:
        listener = client.listen("a")
        for count in range(5):
            await client.publish({"a": count})
            await client.get("a")
        await listener.aclose()
    await server.stop()
    async with open_client(server.url, cache=tmp_path / "cache") as client:
        assert values(await client.get("a")) == {"a": 4}


async def test_a_cache_resumes_without_a_reset(network, nursery, host, tmp_path):
    server = await Restartable(nursery).start(host)
    host.notify_changed(STATE)
    async with open_client(server.url, cache=tmp_path / "cache") as client:
        await client.get(**WATCHED)
    host.notify_changed(remove=["routes/a"])
    sent = host.statistics().updates_sent
    async with open_client(server.url, cache=tmp_path / "cache") as client:
        assert values(await client.get(**WATCHED)) == {"routes/ü": None}
        assert client.statistics().resyncs == 0
    assert host.statistics().updates_sent == sent + 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:-20], "checksum"),
        (lambda data: data.replace(b'"rps":10', b'"rps":90'), "checksum"),
        (lambda data: data.replace(b'"version":2', b'"version":3'), "version 3"),
        (lambda data: b'{"format": "other", "version": 1}', "not a trio-longpoll cache"),
        (lambda data: b"\xff" * 100, "malformed"),
        (lambda data: with_checksum(WITH_EMPTY_KEY), "must not be empty"),
    ],
)
async def test_a_damaged_cache_is_logged_ignored_and_kept_aside(
    server, saved, damage, cause, caplog
):
    damaged = damage(saved.read_bytes())
    saved.write_bytes(damaged)
    async with open_client(server.url, cache=saved) as client:
        listener = client.listen("limits")
        assert is_idle(listener)
        assert cause in caplog.text
        await server.start(state={"limits": 1})
        assert values(await client.get("limits")) == {"limits": 1}
    assert saved.with_name("cache.bad").read_bytes() == damaged
    assert saved.exists()


async def test_a_cache_that_cannot_be_written_is_logged_once(server, tmp_path, caplog):
    (tmp_path / "file").touch()
    async with open_client(server.url, cache=tmp_path / "file" / "cache") as client:
        await client.publish({"a": 1})
        assert values(await client.get("a")) == {"a": 1}
    assert caplog.text.count("cannot write the cache") == 1


async def test_a_directory_is_refused(network, tmp_path):
    with pytest.raises(ValueError, match="is a directory"):
        await open_client("http://127.0.0.1", cache=tmp_path).__aenter__()


async def test_the_sample_of_format_1_opens_whole(network, tmp_path):
    shutil.copy(SAMPLE, tmp_path / "cache")
    async with open_client("http://127.0.0.1", cache=tmp_path / "cache") as client:
        with trio.fail_after(30):
            batch = await client.listen("limits", "absent", **WATCHED).receive()
    assert values(batch) == STATE
