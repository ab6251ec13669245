import os
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest
import trio

from tests.stores.states import cancel_at_every_checkpoint, state_of
from tests.support.programs import open_child
from trio_longpoll import SourceUnavailableError, StoreError, open_sqlite
from trio_longpoll._core.source import backend_of
from trio_longpoll._stores.sqlite import file

HOLDER = """
import os, sys, trio, trio_longpoll

async def main():
    async with trio_longpoll.open_sqlite(sys.argv[1]) as source:
        await source.publish({"a": 1})
        if os.fork() == 0:
            print("open", flush=True)  # Only once it runs has a fork let go of the lock.
            sys.stdin.read()
            os._exit(0)
        await trio.sleep_forever()

trio.run(main)
"""


def execute(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


async def assert_refused(path, message):
    before = path.read_bytes()
    with pytest.raises(StoreError, match=message) as caught:
        async with open_sqlite(path):
            pass
    assert path.name in str(caught.value)
    assert path.read_bytes() == before


async def make(path):
    async with open_sqlite(path) as source:
        await source.publish({"a": 1})


async def test_a_new_file_is_its_owners_alone(path):
    await make(str(path))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


async def test_an_empty_file_is_taken_for_a_new_one(path):
    path.touch()
    await make(path)
    async with open_sqlite(path) as source:
        assert await state_of(source) == {"a": 1}


async def test_a_file_opens_once_in_a_process_by_any_name(path, tmp_path):
    (tmp_path / "link").symlink_to(path)
    async with open_sqlite(path) as source:
        for name in (path, tmp_path / "link"):
            with pytest.raises(StoreError, match="in use"):
                async with open_sqlite(name):
                    pass
        # The failures have not let go of the lock.
        command = [sys.executable, "-c", HOLDER, path]
        other = await trio.run_process(command, capture_stderr=True, check=False)
        assert b"is in use" in other.stderr
        await source.publish({"a": 1})


async def test_a_file_is_free_as_soon_as_its_holder_is_killed_though_a_fork_lives_on(path):
    async with open_child(sys.executable, "-c", HOLDER, path, stdin=subprocess.PIPE) as holder:
        assert await holder.read_line() == "open"
        await assert_refused(path, "in use by another open_sqlite")
        holder.process.kill()
        await holder.process.wait()
        async with open_sqlite(path) as source:
            assert await state_of(source) == {"a": 1}


async def test_a_source_whose_lock_was_deleted_stops_when_another_takes_over(path):
    async with open_sqlite(path) as first, first.listen("a") as listener:
        os.remove(f"{path}-lock")
        async with open_sqlite(path) as second:
            await second.publish({"a": 2})
        with pytest.raises(StoreError, match="lock file was deleted"):
            await first.publish({"a": 1})
        with pytest.raises(StoreError):
            await listener.receive()
    async with open_sqlite(path) as source:
        assert await state_of(source) == {"a": 2}


async def test_a_publish_to_a_file_that_was_deleted_is_not_acknowledged(path):
    async with open_sqlite(path) as source:
        path.unlink()
        with pytest.raises(StoreError, match="deleted, moved or replaced"):
            await source.publish({"a": 1})


async def test_a_file_swapped_while_open_is_not_mixed_with_its_replacement(path, tmp_path):
    await make(tmp_path / "backup")
    async with open_sqlite(path) as source:
        await source.publish({"b": 1})
        path.rename(tmp_path / "old")
        (tmp_path / "backup").rename(path)
        with pytest.raises(StoreError, match="deleted, moved or replaced"):
            await source.publish({"c": 1})
    async with open_sqlite(path) as restored, open_sqlite(tmp_path / "old") as old:
        assert (await state_of(restored), await state_of(old)) == ({"a": 1}, {"b": 1})


async def test_a_directory_is_called_one(tmp_path):
    with pytest.raises(StoreError, match="it is a directory"):
        async with open_sqlite(tmp_path):
            pass


@pytest.mark.parametrize("content", [b"\n", b"{}", b"not a database\n" * 1000], ids=len)
async def test_a_file_that_is_no_database_is_refused_unharmed(path, content):
    path.write_bytes(content)
    await assert_refused(path, "no SQLite database")
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    "script",
    [
        "CREATE TABLE keys (a)",
        "PRAGMA journal_mode = WAL; CREATE TABLE t (a); PRAGMA user_version = 1",
        "PRAGMA application_id = 7",
    ],
)
async def test_another_programs_database_is_refused_unharmed(path, script):
    execute(path, script)
    await assert_refused(path, "another program's database")
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("PRAGMA user_version = 3", "format version 3.*upgrade"),
        ("UPDATE history SET entries = 'x'", "damaged: its history"),
        ("UPDATE keys SET value = '{'", "damaged: the value of 'a'"),
        ("UPDATE keys SET lease = 'x'", "damaged: the lease of 'a'"),
        ("DROP TABLE leases", "damaged: no such table"),
    ],
)
async def test_a_newer_or_damaged_file_is_refused_unharmed(path, script, message):
    await make(path)
    execute(path, script)
    await assert_refused(path, message)


async def test_a_truncated_file_is_refused_unharmed(path):
    await make(path)
    os.truncate(path, 5000)
    await assert_refused(path, "damaged")


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("", ValueError),
        (":memory:", ValueError),
        (None, TypeError),
        ("absent/state", FileNotFoundError),
        (".", StoreError),
    ],
)
async def test_a_path_that_names_no_file_is_refused(name, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error):
        async with open_sqlite(name):
            pass
    assert os.listdir(tmp_path) == []


async def test_a_publish_fails_cleanly_while_another_program_writes(path, monkeypatch):
    monkeypatch.setattr(file, "BUSY_SECONDS", 0)
    async with open_sqlite(path) as source:
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(SourceUnavailableError, match="another program") as caught:
                await source.publish({"a": 1})
        assert not caught.value.maybe_applied
        await source.publish({"b": 1})
        assert await state_of(source) == {"b": 1}


async def test_the_log_says_once_why_writes_fail_and_when_they_work(path, monkeypatch, caplog):
    caplog.set_level("INFO", "trio_longpoll.sqlite")
    monkeypatch.setattr(file, "BUSY_SECONDS", 0)
    async with open_sqlite(path) as source:
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            for key in "ab":
                with pytest.raises(SourceUnavailableError):
                    await source.publish({key: 1})
        for key in "ab":
            await source.publish({key: 1})
    assert caplog.messages == [
        f"cannot write to {path}: another program is writing to it",
        f"{path} takes writes again",
    ]


async def test_publishes_that_share_a_commit_wait_for_another_program_once(path, monkeypatch):
    async def publish(key):
        with pytest.raises(SourceUnavailableError, match="another program"):
            await source.publish({key: 1})

    monkeypatch.setattr(file, "BUSY_SECONDS", 0)
    async with open_sqlite(path) as source:
        statements = []
        backend_of(source)._file._db.set_trace_callback(statements.append)
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            async with trio.open_nursery() as nursery:
                for key in "abcdefgh":
                    nursery.start_soon(publish, key)
        assert statements == ["BEGIN IMMEDIATE"]


async def test_a_ttl_too_large_for_a_float_fails_its_caller_alone(path):
    async with open_sqlite(path) as source:
        with pytest.raises((OverflowError, ValueError)):
            async with source.lease(10**400):
                pass
        await source.publish({"a": 1})


async def test_a_cancelled_opening_leaves_the_file_free(path):
    async def action(_):
        async with open_sqlite(path):
            await trio.lowlevel.checkpoint()

    await cancel_at_every_checkpoint(action, lambda *_: make(path))
