import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
import trio

from tests.stores.histories import StoredHistory, check_sample
from tests.stores.states import state_of
from trio_longpoll import SourceUnavailableError, open_sqlite
from trio_longpoll._stores.sqlite import file

HERE = Path(__file__).parent

#: Opens copies of a file, and is killed just before one statement of each opening after another.
KILLED_WHILE_OPENING = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from trio_longpoll._stores.sqlite.file import File

class Doomed(File):
    def _connect(self):
        db, seen = super()._connect(), itertools.count()
        db.set_trace_callback(lambda _: next(seen) == fatal and signal.raise_signal(9))
        return db

for fatal in itertools.count():
    copy = Path(shutil.copy(sys.argv[1], f"{sys.argv[2]}/{fatal}.sqlite"))
    if not os.fork():
        Doomed(copy, 1000).open()
        os._exit(0)
    print(code := os.waitstatus_to_exitcode(os.wait()[1]))
    if code != -signal.SIGKILL:
        break
"""


class TestHistory(StoredHistory):
    @pytest.fixture
    def place(self, path):
        return "open_sqlite", str(path), {}


async def test_the_sample_of_format_2_opens(path):
    async with open_sqlite(shutil.copy(HERE / "format-2.sqlite", path)) as source:
        await check_sample(source)


async def test_a_file_of_format_1_opens_whole_wherever_its_migration_was_killed(tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_OPENING, HERE / "format-1.sqlite", tmp_path]
    *killed, last = map(int, (await trio.run_process(command, capture_stdout=True)).stdout.split())
    assert (set(killed), last) == ({-signal.SIGKILL}, 0)
    before = {"limits": {"rps": 10}, "clé": [None, 1.5], "leased": True}
    for copy in tmp_path.glob("*.sqlite"):
        async with open_sqlite(copy) as source:
            await source.rollback(await source.publish({"limits": 0}))
            assert await state_of(source) == before


def on_disk(path):
    return b"".join(each.read_bytes() for each in path.parent.glob(f"{path.name}*"))


@pytest.mark.parametrize("kept", [1, 1000], ids=["dropped from the history", "in the history"])
async def test_a_forgotten_secret_leaves_the_file_and_its_log(path, kept):
    async with open_sqlite(path, history=kept) as source:
        await source.publish({"secret": "hunter2" * 5000, "other": 1})
    async with open_sqlite(path, history=kept) as source:
        for value in ("hunter2", "new", "newer"):
            await source.publish({"secret": value})
        assert b"hunter2" in on_disk(path)
        await source.forget_history("secret")
        assert b"hunter2" not in on_disk(path)
        await source.publish({"other": 2})
    async with open_sqlite(path) as source:
        assert await state_of(source) == {"secret": "newer", "other": 2}
        assert all(each.erased for each in (await source.history("secret")).entries)


async def test_forgetting_says_so_if_a_reader_keeps_the_secret_in_the_log(path, monkeypatch):
    monkeypatch.setattr(file, "BUSY_SECONDS", 0)
    async with open_sqlite(path) as source:
        await source.publish({"secret": "hunter2"})
        await source.publish(remove=["secret"])
        with closing(sqlite3.connect(path)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM keys").fetchall()
            with pytest.raises(SourceUnavailableError, match="forget the key again"):
                await source.forget_history("secret")
        await source.forget_history("secret")
        assert b"hunter2" not in on_disk(path)


async def test_old_entries_leave_the_file(path, monkeypatch):
    monkeypatch.setattr(file, "TRIM_COMMITS", 4)
    async with open_sqlite(path, history=3) as source:
        for number in range(30):
            await source.publish({"a": number})
    with closing(sqlite3.connect(path)) as db:
        assert 3 <= db.execute("SELECT count(*) FROM history").fetchone()[0] <= 3 + 4
