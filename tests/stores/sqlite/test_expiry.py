from functools import partial

import trio
from trio.testing import wait_all_tasks_blocked

from tests.stores.sqlite.test_commits import Disk
from tests.stores.states import let_pass, state_of
from trio_longpoll import open_sqlite
from trio_longpoll._core.publish import Publish
from trio_longpoll._core.source import backend_of


async def abandoned_lease(source, key):
    lease_id, _ = await backend_of(source).grant(10)
    await backend_of(source).publish(Publish({key: 1}, [], lease_id, {}))
    return lease_id


async def test_a_revoke_that_waits_for_the_disk_past_the_ttl_is_no_expiry(path, mock_clock):
    async with open_sqlite(path) as source, source.listen(prefixes=[""]) as listener:
        revoked = await abandoned_lease(source, "revoked")
        await abandoned_lease(source, "ran out")
        await listener.receive()
        disk = Disk(source)
        disk.free.clear()
        async with trio.open_nursery() as nursery:
            for call in (
                partial(source.publish, {"a": 1}),
                partial(backend_of(source).revoke, revoked),
            ):
                nursery.start_soon(call)
                await wait_all_tasks_blocked()
            await let_pass(mock_clock, 11)
            disk.free.set()
        batch = await listener.receive()
    assert (batch.removed, batch.expired) == ({"revoked", "ran out"}, {"ran out"})


async def test_a_pause_of_the_process_ends_no_lease_but_a_dead_holders_still_goes(path, mock_clock):
    async with open_sqlite(path) as source, source.lease(10) as lease:
        await source.publish({"alive": 1}, lease=lease)
        await abandoned_lease(source, "dead")
        mock_clock.jump(13)
        await let_pass(mock_clock, 1)
        await source.publish({"later": 1})
        assert (await state_of(source)).keys() == {"alive", "dead", "later"}
        await let_pass(mock_clock, 10)
        await source.publish(remove=["later"])
        assert (await state_of(source), lease.lost) == ({"alive": 1}, False)
