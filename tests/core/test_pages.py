"""First syncs for a server's callers, which share their pages and so their bytes."""

import pytest

from tests.support.batches import values
from tests.support.memory import allocations
from trio_longpoll._core.listening.topics import Name
from trio_longpoll._core.source import backend_of
from trio_longpoll._core.state.changes import growth_of
from trio_longpoll._core.state.sorted_keys import RUN_LENGTH
from trio_longpoll._core.tasks.slices import run_at_once
from trio_longpoll._wire.values import decode, encode_changed, encode_value


@pytest.fixture
def first_sync(host):
    backend_of(host).serve(encode_value)

    def take(*prefixes, keys=()):
        names = [*(Name(key, False) for key in keys), *(Name(each, True) for each in prefixes)]
        with backend_of(host).listen(dict.fromkeys(names).items(), remote=True) as listener:
            batch = listener.receive_nowait()
        return batch, run_at_once(encode_changed(batch.changed))

    return take


def sent(parts):
    return {key: each["value"] for key, each in decode(b"".join(parts)).items()}


async def test_a_first_sync_is_current_and_encodes_only_the_pages_that_changed(host, first_sync):
    state = {f"p/{index:05}": index for index in range(20_000)}
    host.notify_changed(state)
    _, before = first_sync("")
    state["p/07000"] = "new"
    host.notify_changed({"p/07000": "new"}, remove=["p/07001"])
    del state["p/07001"]
    batch, after = first_sync("")
    assert sent(after) == values(batch) == state
    assert len({*map(id, after[2:])} - {*map(id, before)}) == 1


@pytest.mark.parametrize(("count", "size"), [(3000, 1000), (300, 1000), (3, 1_000_000)])
async def test_callers_that_stall_share_one_copy_while_other_keys_change(
    host, first_sync, count, size
):
    host.notify_changed({f"big/{index}": "x" * size for index in range(count)} | {"a": 0})
    stalled = []
    with allocations() as grown:
        for index in range(50):
            host.notify_changed({"a": index, "other": index})
            stalled.append(first_sync("big/"))
        assert grown() < 1.5 * count * size


async def test_names_that_overlap_send_each_key_once(host, first_sync):
    host.notify_changed({"a": 1, "p/a": 2, "p/q/a": 3, "z": 4})
    batch, parts = first_sync("p/q/", "p/", "none/", keys=["a", "p/a", "absent"])
    assert sent(parts) == {"a": 1, "p/a": 2, "p/q/a": 3}
    assert len(batch.changed) == b"".join(parts).count(b'"value"') == 3


async def test_a_page_is_not_used_again_once_its_run_has_split(host, first_sync):
    state = {f"p/{index:04}": index for index in range(2 * RUN_LENGTH - 10)}
    host.notify_changed(state | {"a": 0})
    still_sending = first_sync("p/")
    host.notify_changed({f"a/{index}": 0 for index in range(20)})
    assert list(first_sync("p/")[0].changed) == list(still_sending[0].changed) == list(state)


async def test_the_size_of_the_state_follows_every_change(host, first_sync):
    changes = backend_of(host).hub.changes
    host.notify_changed({"é": "abc", "b": [1]})
    assert changes.size == (2 + 5) + (1 + 3)
    growth = growth_of({"b": b"1", "c": b"22"}, ["é", "absent"], changes.updates)
    host.notify_changed({"b": 1, "c": 22}, remove=["é", "absent"])
    assert changes.size == 11 + growth == (1 + 1) + (1 + 2)


@pytest.mark.parametrize(("rewritten", "whole"), [(100, False), (9000, True)])
async def test_a_caller_that_missed_most_of_a_large_prefix_gets_its_pages(
    host, first_sync, rewritten, whole
):
    keys = [f"p/{index:05}" for index in range(10_000)]
    host.notify_changed(dict.fromkeys([*keys, "p/gone", "p/long gone"], 1))
    cursor = host.notify_changed(remove=["p/long gone"])
    host.notify_changed(dict.fromkeys(keys[:rewritten], 2), remove=["p/gone"])
    batch = backend_of(host).listen([(Name("p/", True), cursor)], remote=True).receive_nowait()
    assert (batch.reset, batch.removed, bool(batch.complete)) == (False, {"p/gone"}, whole)
    assert len(batch.changed) == (10_000 if whole else rewritten)
    shared = {*map(id, run_at_once(encode_changed(batch.changed)))} & {
        *map(id, first_sync("p/")[1])
    }
    assert (len(shared) > 10) == whole
