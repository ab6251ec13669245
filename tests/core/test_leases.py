"""Leases under stalls. A jump of the mock clock is a stall: time passes, and no task runs."""

import pytest
import trio

from tests.support.batches import values
from trio_longpoll import SourceUnavailableError
from trio_longpoll._core.publish import Publish
from trio_longpoll._core.source import backend_of


async def remote_lease(host, *keys):
    """A lease of ten seconds whose holder is in another process, so that no one here renews it."""
    lease_id, _ = await backend_of(host).grant(10)
    await backend_of(host).publish(Publish(dict.fromkeys(keys, 1), [], lease_id, {}))
    return lease_id


async def held_keys(host):
    return set(values(await host.get(prefixes=[""])))


async def test_with_no_stall_a_lease_expires_on_time(autojump_clock, host):
    await remote_lease(host, "a")
    listener = host.listen("a")
    await listener.receive()
    assert (await listener.receive()).expired == {"a"}
    assert trio.current_time() == pytest.approx(10)


@pytest.mark.parametrize("stall", [7.1, 13, 1000])
@pytest.mark.parametrize("renewed_at_once", [True, False])
async def test_a_stall_expires_only_the_dead(autojump_clock, host, stall, renewed_at_once):
    alive = await remote_lease(host, "alive")
    await remote_lease(host, "dead")
    await trio.sleep(3)
    autojump_clock.jump(stall)
    if renewed_at_once:
        await backend_of(host).renew(alive)
    await trio.sleep(9)
    assert await held_keys(host) == {"alive", "dead"}
    await backend_of(host).renew(alive)
    await trio.sleep(1.1)
    assert await held_keys(host) == {"alive"}


async def test_a_short_stall_across_the_deadline_is_made_up_for(autojump_clock, host):
    lease_id = await remote_lease(host, "a")
    await trio.sleep(8)
    autojump_clock.jump(3)
    await trio.sleep(1)
    await backend_of(host).renew(lease_id)


async def test_stall_after_stall_does_not_keep_the_dead(autojump_clock, host):
    await remote_lease(host, "dead")
    for _ in range(5):
        autojump_clock.jump(13)
        await trio.sleep(3)
    assert await held_keys(host) == set()


async def test_a_holder_that_is_paused_with_its_host_keeps_its_lease(autojump_clock, host):
    async with host.lease(10) as lease:
        await host.publish({"a": 1}, lease=lease)
        autojump_clock.jump(13)
        await trio.sleep(60)
        assert not lease.lost
        assert await held_keys(host) == {"a"}


async def test_a_holder_that_could_not_renew_in_time_does_not_revoke(autojump_clock, host):
    backend = backend_of(host)
    renew = backend.renew

    async def never_answered(lease_id):
        await renew(lease_id)
        raise SourceUnavailableError("the reply was lost")

    backend.renew, backend.expires_leases = never_answered, False
    listener = host.listen("a")
    async with host.lease(10) as lease:
        await host.publish({"a": 1}, lease=lease)
        await listener.receive()
        await lease.wait_lost()
        assert trio.current_time() == pytest.approx(10)
    assert await held_keys(host) == {"a"}
    assert (await listener.receive()).expired == {"a"}


async def test_a_stalled_listener_learns_of_expiries_that_the_history_has_dropped(
    autojump_clock, host
):
    keys = {f"p/{index}" for index in range(3000)}
    await remote_lease(host, *keys)
    host.notify_changed({"p/removed": 1})
    listeners = [host.listen(prefixes=["p/"]), host.listen(*keys, "p/removed")]
    for listener in listeners:
        await listener.receive()
    host.notify_changed(remove=["p/removed"])
    await trio.sleep(11)
    assert backend_of(host).hub.changes.count_removals() < 1000
    for listener in listeners:
        batch = await listener.receive()
        assert (batch.removed, batch.expired) == (keys | {"p/removed"}, keys)
