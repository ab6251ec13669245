"""The promises of a history that outlives its process."""

import json
import sys
from contextlib import suppress
from functools import partial

import pytest

import trio_longpoll
from tests.stores.states import state_of
from tests.support.programs import open_child
from trio_longpoll import HistoryError

#: Several tasks count up, each in a key of its own, and print each id that is acknowledged.
WRITER = """
import itertools, json, sys, trio, trio_longpoll

async def write(source, key):
    for number in itertools.count(1):
        print(await source.publish({key: number}), flush=True)

async def main(opener, where, options):
    opened = getattr(trio_longpoll, opener)(where, history=10**6, **options)
    async with opened as source, trio.open_nursery() as nursery:
        for task in range(8):
            nursery.start_soon(write, source, f"{sys.argv[2]}/{task}")

trio.run(main, *json.loads(sys.argv[1]))
"""


async def check_sample(source):
    """What the sample of format 2 holds, in either store."""
    assert await state_of(source) == {"limits": {"rps": 10}, "clé": [None, 1.5]}
    removal, change, first = (await source.history()).entries
    assert (change.author, change.message, change.old) == ("ops", "más", {"limits": {"rps": 5}})
    assert removal.erased == first.erased == {"secret": "forgotten by ops"}
    await source.rollback(change.id)
    assert await state_of(source) == {"limits": {"rps": 5}}


class StoredHistory:
    """A subclass supplies `place`: the name of an opener, its argument, and its options."""

    @pytest.fixture
    def open_store(self, place):
        opener, where, options = place
        return partial(getattr(trio_longpoll, opener), where, **options)

    async def test_under_sigkill_each_publish_has_its_entry_and_each_entry_its_publish(
        self, place, open_store
    ):
        acknowledged = set()
        for run, lines in enumerate((3, 60)):
            async with open_child(sys.executable, "-c", WRITER, json.dumps(place), run) as writer:
                acknowledged |= {await writer.read_line() for _ in range(lines)}
                writer.process.kill()
                with suppress(AssertionError):  # The end of its output.
                    while True:
                        acknowledged.add(await writer.read_line())
        async with open_store(history=10**6) as source:
            # etcd may still apply a write of the dead process, so read until nothing moves.
            while True:
                before = await source.history(limit=10**6)
                state = await state_of(source)
                if before == await source.history(limit=10**6):
                    break
        assert acknowledged <= {entry.id for entry in before.entries}
        replayed = {}
        for entry in reversed(before.entries):
            [(key, number)] = entry.new.items()
            assert entry.old.get(key, 0) == replayed.get(key, 0) == number - 1
            replayed[key] = number
        assert replayed == state

    async def test_the_history_and_its_cut_survive_a_restart(self, open_store):
        async with open_store(history=3) as source:
            ids = [await source.publish({"a": number}) for number in range(8)]
        async with open_store(history=3) as source:
            history = await source.history()
            assert ([each.id for each in history.entries], history.cut) == (ids[:4:-1], ids[5])
            with pytest.raises(HistoryError, match=f"older than {ids[5]}"):
                await source.rollback(ids[4])
            await source.rollback(ids[-1])
            assert await state_of(source) == {"a": 6}

    async def test_a_store_can_be_opened_without_a_history(self, open_store):
        async with open_store(history=False) as source:
            await source.publish({"a": 1})
            with pytest.raises(HistoryError, match="history=True"):
                await source.history()
        async with open_store() as source:
            assert not (await source.history()).entries
