"""Each sample of a stored format opens whole. What a sample holds is read without the package."""

import json
import re
import shutil
import sqlite3
from base64 import b64decode
from contextlib import closing

import msgspec
import pytest

from tests.support.batches import values
from tests.support.etcd import run_etcd
from tests.support.programs import ROOT
from trio_longpoll import open_client, open_etcd, open_sqlite

from .manual import FILES

SQLITE, ETCD, CACHE = PATTERNS = (
    "tests/stores/sqlite/format-*.sqlite",
    "tests/stores/etcd/format-*.json",
    "tests/client/samples/cache-v*",
)


def each_sample(pattern):
    samples = sorted(ROOT.glob(pattern))
    return pytest.mark.parametrize("sample", samples, ids=lambda sample: sample.name)


def has_sample(pattern, version):
    return (ROOT / pattern.replace("*", str(version))).exists()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_releases_samples_are_kept_as_they_were(pattern):
    released = [name for name in FILES if re.fullmatch(pattern.replace("*", r"\d+"), name)]
    assert released
    assert [name for name in released if (ROOT / name).read_bytes() != FILES[name]] == []


@each_sample(SQLITE)
async def test_a_sqlite_file_opens_whole(sample, tmp_path):
    path = shutil.copy(sample, tmp_path / "state.sqlite")
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT key, value, life, position FROM keys WHERE value NOT NULL")
        stored = {key: (json.loads(value), f"{life}-{at}") for key, value, life, at in rows}
        history = []
        if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'history'").fetchone():
            for (entries,) in db.execute("SELECT entries FROM history ORDER BY number"):
                history += (entry[0] for entry in msgspec.msgpack.decode(entries))
    assert stored
    for _ in range(2):  # The second time, after any migration.
        async with open_sqlite(path) as source:
            found = (await source.get(prefixes=[""])).changed
            assert [each.id for each in (await source.history()).entries] == history[::-1]
        assert {key: (each.value, each.snapshot_id) for key, each in found.items()} == stored


async def test_the_format_of_a_new_sqlite_file_has_a_sample(tmp_path):
    async with open_sqlite(tmp_path / "new.sqlite"):
        pass
    with closing(sqlite3.connect(tmp_path / "new.sqlite")) as db:
        assert has_sample(SQLITE, *db.execute("PRAGMA user_version").fetchone())


@pytest.fixture
def etcd(tmp_path):
    with run_etcd(tmp_path) as etcd:
        yield etcd


def read_etcd_sample(sample):
    """Its keys and values, as bytes. A sample is an object of texts, or a list in base64."""
    entries = json.loads(sample.read_bytes())
    if isinstance(entries, dict):
        return {key.encode(): value.encode() for key, value in entries.items()}
    return {b64decode(each["key"]): b64decode(each["value"]) for each in entries}


@each_sample(ETCD)
async def test_etcd_keys_open_whole(sample, etcd):
    entries = read_etcd_sample(sample)
    for key, value in entries.items():
        etcd.put(key, value)
    namespace = min(entries)
    stored = {
        key.removeprefix(namespace).decode(): json.loads(value)
        for key, value in entries.items()
        if not key.startswith(namespace + b"\xff")
    }
    marker = stored.pop("")
    async with open_etcd(etcd.url, namespace=namespace.decode()) as source:
        batch = await source.get(prefixes=[""])
        history = await source.history()
    assert values(batch) == stored != {}
    assert batch.snapshot_id.startswith(marker["life"])
    assert len(history.entries) == len(entries) - len(stored) - 1


async def test_the_format_of_a_new_etcd_namespace_has_a_sample(etcd):
    async with open_etcd(etcd.url, namespace="new/"):
        assert has_sample(ETCD, json.loads(etcd.read("new/")["new/"])["format"])


@each_sample(CACHE)
async def test_a_client_cache_opens_whole_while_no_server_is_up(sample, network, tmp_path):
    stored = json.loads(sample.read_bytes().splitlines()[1])
    path = shutil.copy(sample, tmp_path / "cache")
    async with (
        open_client("http://127.0.0.1:7411", cache=path) as client,
        client.listen(*stored["keys"], prefixes=stored["prefixes"]) as listener,
    ):
        found = (await listener.receive()).changed
    assert stored["state"] == {
        key: {"value": each.value, "snapshot_id": each.snapshot_id} for key, each in found.items()
    }


async def test_the_format_of_a_new_client_cache_has_a_sample(server, tmp_path):
    async with (
        open_client(server.url, cache=tmp_path / "cache") as client,
        client.listen("key") as listener,
    ):
        await listener.receive()
    header = (tmp_path / "cache").read_bytes().splitlines()[0]
    assert has_sample(CACHE, json.loads(header)["version"])
