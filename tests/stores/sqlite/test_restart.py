import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.stores.states import first_batch, let_pass, state_of
from tests.support.batches import values
from trio_longpoll import ConflictError, StoreError, open_sqlite
from trio_longpoll._core.publish import Publish
from trio_longpoll._core.source import backend_of
from trio_longpoll._core.state.changes import KEPT_REMOVALS
from trio_longpoll._core.state.snapshots import KEPT_EPOCHS

SAMPLE = Path(__file__).with_name("format-1.sqlite")


async def test_values_and_their_snapshot_ids_survive_a_restart(path):
    async with open_sqlite(path) as source:
        await source.publish({"a": {"x": [1, 2.0, None]}, "nul\0é": "\0", "1": 10**30, "n": None})
        await source.publish({"01": False})
        before = await source.get(prefixes=[""])
    async with open_sqlite(path) as source:
        assert (await source.get(prefixes=[""])).changed == before.changed
        assert source.statistics().publishes == 0
        await source.publish({"a": 1}, expect={"a": before.changed["a"].snapshot_id})


async def test_a_cursor_resumes_without_a_reset_across_restarts(path):
    async with open_sqlite(path) as source:
        cursor = await source.publish({"kept": 1, "changed": 1, "gone": 1, "gone later": 1})
        await source.publish({"changed": 2}, remove=["gone"])
    async with open_sqlite(path) as source:
        await source.publish({"new": 1}, remove=["gone later"])
    async with open_sqlite(path) as source:
        batch = await first_batch(source, cursor)
    assert not batch.reset
    assert values(batch) == {"changed": 2, "new": 1}
    assert batch.removed == {"gone", "gone later"}


async def test_a_restored_backup_resets_later_cursors_and_reuses_no_id(path, tmp_path):
    backup = tmp_path / "backup"
    async with open_sqlite(path) as source:
        saved = await source.publish({"a": 1})
        with closing(sqlite3.connect(path)) as reader:
            reader.execute("VACUUM INTO ?", (str(backup),))
        lost = [await source.publish({"a": value}) for value in (2, 3)]
    used = {saved, *lost}
    for _ in range(2):
        shutil.copy(backup, path)
        async with open_sqlite(path) as source:
            assert not (await first_batch(source, saved)).reset
            ids = {await source.publish({"b": value}) for value in range(3)}
            assert not ids & used
            used |= ids
            batch = await first_batch(source, lost[0])
            assert batch.reset
            assert values(batch) == {"a": 1, "b": 2}
            with pytest.raises(ConflictError):
                await source.publish({"a": 0}, expect={"a": lost[0]})


async def test_a_backup_is_not_mixed_with_the_log_that_a_crash_left(path, tmp_path):
    restored, log = tmp_path / "restored", tmp_path / "restored-wal"
    async with open_sqlite(path) as source:
        await source.publish({"a": 1})
        with closing(sqlite3.connect(path)) as reader:
            reader.execute("VACUUM INTO ?", (str(restored),))
        await source.publish({"a": 2})
        shutil.copy(f"{path}-wal", log)
    with pytest.raises(StoreError, match=f"delete {log}"):
        async with open_sqlite(restored):
            pass
    log.unlink()
    async with open_sqlite(restored) as source:
        assert values(await source.get("a")) == {"a": 1}


async def test_removals_leave_the_file_and_a_cursor_from_before_them_is_reset(path):
    keys = [f"key/{index}" for index in range(3 * KEPT_REMOVALS)]
    async with open_sqlite(path) as source:
        old = await source.publish(dict.fromkeys(keys))
        await source.publish(remove=keys)
        recent = await source.publish({"a": 1, "b": 1})
        await source.publish(remove=["a"])
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT count(*) FROM keys").fetchone() == (2,)
    async with open_sqlite(path) as source:
        assert (await first_batch(source, old)).reset
        batch = await first_batch(source, recent)
        assert (batch.reset, batch.removed) == (False, {"a"})


async def test_only_recent_lives_are_kept_but_every_key_keeps_its_id(path):
    async with open_sqlite(path) as source:
        first = await source.publish({"a": 1})
    for _ in range(KEPT_EPOCHS):
        async with open_sqlite(path) as source:
            assert not (await first_batch(source, first)).reset
    async with open_sqlite(path) as source:
        assert (await first_batch(source, first)).reset
        await source.publish({"a": 2}, expect={"a": first})
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT count(*) FROM lives").fetchone() == (KEPT_EPOCHS + 1,)


async def test_a_lease_gets_a_whole_ttl_after_a_restart(path, mock_clock):
    async with open_sqlite(path) as source:
        lease_id, _ = await backend_of(source).grant(10)
        await backend_of(source).publish(Publish({"a": 1, "b": 1, "c": 1}, [], lease_id, {}))
        await source.publish({"c": 2})
        mock_clock.jump(9)
    mock_clock.jump(100)
    async with open_sqlite(path) as source, source.listen(prefixes=[""]) as listener:
        await listener.receive()
        await let_pass(mock_clock, 9)
        assert await backend_of(source).renew(lease_id) == 10
        await let_pass(mock_clock, 11)
        assert (await listener.receive()).removed == {"a", "b"}
    async with open_sqlite(path) as source:
        assert await state_of(source) == {"c": 2}
        assert source.statistics().leases == 0


async def test_the_sample_of_format_1_opens(path, mock_clock):
    shutil.copy(SAMPLE, path)
    async with open_sqlite(path) as source, source.listen(prefixes=[""]) as listener:
        batch = await listener.receive()
        assert values(batch) == {"limits": {"rps": 10}, "clé": [None, 1.5], "leased": True}
        assert batch.changed["limits"].snapshot_id == "f680aaa87d6a-1"
        resumed = await first_batch(source, "f680aaa87d6a-1")
        assert (set(resumed.changed), resumed.removed) == ({"clé", "leased"}, {"gone"})
        await let_pass(mock_clock, 31)
        assert (await listener.receive()).removed == {"leased"}


async def test_a_new_file_and_a_migrated_one_have_the_schema_of_the_latest_sample(path, tmp_path):
    def schema(file):
        with closing(sqlite3.connect(file)) as db:
            version = db.execute("SELECT * FROM pragma_application_id, pragma_user_version")
            return version.fetchall(), set(db.execute("SELECT name, sql FROM sqlite_master"))

    latest = shutil.copy(SAMPLE.with_name("format-2.sqlite"), tmp_path / "latest")
    for file in (path, shutil.copy(SAMPLE, tmp_path / "migrated")):
        async with open_sqlite(file):
            assert schema(file) == schema(latest)
