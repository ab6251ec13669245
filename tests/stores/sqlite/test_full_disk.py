import resource
import sqlite3
import sys
from contextlib import closing, contextmanager

import pytest
import trio

from tests.stores.states import let_pass, state_of
from tests.support.programs import require
from trio_longpoll import LeaseLostError, SourceUnavailableError, StoreError, open_sqlite
from trio_longpoll._core.publish import Publish
from trio_longpoll._core.source import backend_of


@contextmanager
def files_limited_to(size):
    """The kernel refuses this process's writes past an offset, as a quota does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def no_room_for_writes(source):
    with files_limited_to(200_000):
        yield


@contextmanager
def no_room_for_pages(source):
    """SQLite gives the error of a full disk."""
    backend_of(source)._file._db.execute("PRAGMA max_page_count = 50")
    yield
    backend_of(source)._file._db.execute("PRAGMA max_page_count = 1000000")


@pytest.mark.parametrize("no_room", [no_room_for_writes, no_room_for_pages])
async def test_a_full_disk_refuses_what_does_not_fit_and_harms_nothing(path, no_room):
    async def too_large():
        with pytest.raises(SourceUnavailableError, match=r"the disk .* space") as caught:
            await source.publish({"a": 2, "large": "x" * 500_000})
        assert not caught.value.maybe_applied

    async with open_sqlite(path) as source:
        await source.publish({"a": 1})
        with no_room(source):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(too_large)
                nursery.start_soon(source.publish, {"neighbour": 1})
        assert await state_of(source) == {"a": 1, "neighbour": 1}
        await source.publish({"later": "x" * 500_000})
        wanted = await source.get(prefixes=[""])
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    async with open_sqlite(path) as source:
        assert (await source.get(prefixes=[""])).changed == wanted.changed


FILLER = """
import sys, trio, trio_longpoll

async def main():
    count = 0
    async with trio_longpoll.open_sqlite(sys.argv[1]) as source:
        try:
            while True:
                await source.publish({str(count): "x" * 10_000, "count": count + 1})
                count += 1
        except trio_longpoll.SourceUnavailableError as error:
            print(error, error.maybe_applied)
    await trio.Path(sys.argv[2]).unlink()
    async with trio_longpoll.open_sqlite(sys.argv[1]) as source:
        assert (await source.get("count")).changed["count"].value == count > 0
        assert source.statistics().keys == count + 1

trio.run(main)
"""


async def test_a_file_system_that_fills_up_keeps_every_acknowledged_publish(tmp_path):
    # The mount exists for the child alone, and goes with it.
    mount = 'mount -t tmpfs -o size=1m tmpfs "$0" && head -c 500000 /dev/zero >"$0/ballast"'
    shell = [require("unshare"), "-rm", "sh", "-c", f'{mount} && exec "$@"', tmp_path]
    if (await trio.run_process([*shell, "true"], check=False, capture_stderr=True)).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    command = [*shell, sys.executable, "-c", FILLER, tmp_path / "state", tmp_path / "ballast"]
    run = await trio.run_process(command, capture_stdout=True)
    assert run.stdout.endswith(b"the disk is full; free some space False\n")


async def test_opening_on_a_full_disk_says_so_and_harms_nothing(path):
    async with open_sqlite(path) as source:
        await source.publish({"a": 1})
    with files_limited_to(0), pytest.raises(StoreError, match=r"the disk .* space"):
        async with open_sqlite(path):
            pass
    async with open_sqlite(path) as source:
        assert await state_of(source) == {"a": 1}


async def test_a_lease_that_expires_on_a_full_disk_loses_its_keys_once_there_is_room(
    path, mock_clock, caplog
):
    async with open_sqlite(path) as source, source.listen("a") as listener:
        lease_id, _ = await backend_of(source).grant(10)
        leased = Publish({"a": 1}, [], lease_id, {})
        await backend_of(source).publish(leased)
        await listener.receive()
        with files_limited_to(0):
            await let_pass(mock_clock, 11)
            await trio.testing.wait_all_tasks_blocked()
            with pytest.raises(LeaseLostError):
                await backend_of(source).renew(lease_id)
            with pytest.raises(LeaseLostError):
                await backend_of(source).publish(leased)
        await trio.testing.wait_all_tasks_blocked()
        assert await state_of(source) == {"a": 1}
        assert "stay for now" in caplog.text
        mock_clock.jump(5)
        assert (await listener.receive()).removed == {"a"}
