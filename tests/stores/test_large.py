"""Large states and publishes, which must leave the rest of the program its turns."""

from functools import partial

import pytest
import trio

from tests.support.etcd import run_etcd
from trio_longpoll import open_etcd, open_sqlite
from trio_longpoll._core.publish import Publish
from trio_longpoll._core.source import backend_of
from trio_longpoll._core.state import batch
from trio_longpoll._core.tasks.slices import SLICE
from trio_longpoll._stores.etcd import copy
from trio_longpoll._stores.sqlite import group

KEYS = 8 * SLICE


@pytest.fixture(params=["sqlite", "etcd"])
def open_store(request, tmp_path):
    if request.param == "sqlite":
        yield partial(open_sqlite, tmp_path / "state.sqlite")
    else:
        flags = [f"--max-txn-ops={KEYS + 1}", "--heartbeat-interval=20", "--election-timeout=100"]
        with run_etcd(tmp_path, flags=flags) as etcd:
            yield partial(open_etcd, etcd.url, timeout=60)


class Work(trio.abc.Instrument):
    """Finds the most updates that a store has made without a pause, and counts decoded values."""

    def __init__(self, monkeypatch):
        self.most = self.in_step = self.decoded = 0
        self._decode = batch._decode
        monkeypatch.setattr(batch, "_decode", self.decode)
        for module in (copy, group):
            monkeypatch.setattr(module, "encoded_update", self.make_update)
        trio.lowlevel.add_instrument(self)

    def before_task_step(self, task):
        self.in_step = 0

    def make_update(self, *arguments):
        self.in_step += 1
        self.most = max(self.most, self.in_step)
        return batch.encoded_update(*arguments)

    def decode(self, text):
        self.decoded += 1
        return self._decode(text)


async def test_many_keys_are_published_and_loaded_in_slices_as_bytes_and_seen_whole(
    open_store, monkeypatch
):
    work = Work(monkeypatch)
    encoded = {str(index): b"[%d]" % index for index in range(KEYS)}
    async with open_store() as source, source.listen(prefixes=[""]) as listener:
        await listener.receive()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(backend_of(source).publish, Publish.of_json(encoded, [], None, {}))
            assert (await listener.receive()).changed.keys() == encoded.keys()
    async with open_store() as source:
        changed = (await source.get(prefixes=[""])).changed
    assert {key: batch.kept_json(update) for key, update in changed.items()} == encoded
    assert (work.decoded, changed["7"].value, work.decoded) == (0, [7], 1)
    assert 0 < work.most <= 2 * SLICE
