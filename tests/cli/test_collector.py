import gc
import sys
import weakref

import pytest

from trio_longpoll._cli import daemon


class Cycle:
    def __init__(self):
        self.itself = self


async def test_a_collection_looks_only_at_what_is_new_since_the_last():
    async with daemon.short_collections():
        state = [[] for _ in range(10_000)]
        assert len(gc.get_objects()) >= len(state)
        garbage = weakref.ref(Cycle())
        gc.collect()
        assert garbage() is None and len(gc.get_objects()) < 100


@pytest.mark.parametrize(
    ("seconds", "growth", "freed"), [(0, 3, True), (0, 1, False), (60, 3, False)]
)
async def test_old_garbage_is_freed_once_time_has_passed_and_memory_has_doubled(
    monkeypatch, seconds, growth, freed
):
    monkeypatch.setattr(daemon, "THAW_SECONDS", seconds)
    monkeypatch.setattr(sys, "getallocatedblocks", lambda: 1000)
    async with daemon.short_collections():
        garbage = weakref.ref(cycle := Cycle())
        gc.collect()
        del cycle
        monkeypatch.setattr(sys, "getallocatedblocks", lambda: 1000 * growth)
        gc.collect()
        assert (garbage() is None) == freed
