import math

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.stores.states import state_of
from trio_longpoll import open_etcd
from trio_longpoll._core.listening.hub import Hub
from trio_longpoll._core.source import backend_of
from trio_longpoll._core.tasks.alarm import Alarm
from trio_longpoll._core.tasks.guard import Guard
from trio_longpoll._stores.etcd.watchdog import Watchdog


async def until_current(source):
    freshness = backend_of(source).hub.freshness
    changed = Alarm()
    freshness.observers.append(changed.ring)
    with trio.fail_after(60):
        while freshness.reason is not None:
            await changed.sleep_until()


async def seconds_until_stale(source, clock):
    """Move the clock on, letting etcd answer what it can at each step."""
    for tenths in range(100):
        await wait_all_tasks_blocked(0.01)
        if source.statistics().stale_reason:
            return tenths / 10
        clock.jump(0.1)
    pytest.fail("the source never said that it was stale")


async def test_a_silent_etcd_shows_within_seconds_whatever_the_timeout(
    namespace, proxy, mock_clock
):
    async with open_etcd(proxy.url, namespace=namespace, timeout=600) as source:
        await source.publish({"a": 1})
        assert source.statistics().stale_reason is None
        proxy.silent = True
        assert await seconds_until_stale(source, mock_clock) < 5
        assert "does not answer" in source.statistics().stale_reason
        assert source.statistics().stale_seconds >= 2
        assert await state_of(source) == {"a": 1}

        proxy.silent = False
        proxy.cut()
        mock_clock.rate = 1
        await until_current(source)


async def test_a_watch_that_holds_a_change_back_shows(etcd, namespace, proxy, mock_clock):
    async with open_etcd(proxy.url, namespace=namespace, timeout=600) as source:
        await source.publish({"a": 1})
        proxy.hold_watches()
        etcd.put(f"{namespace}a", "2")
        assert await seconds_until_stale(source, mock_clock) < 9
        proxy.release_watches()
        mock_clock.rate = 1
        await until_current(source)
        assert await state_of(source) == {"a": 2}


async def test_a_watch_that_moves_but_lags_shows(etcd, namespace, proxy, mock_clock):
    async def wait_for(condition):
        while not condition():
            await wait_all_tasks_blocked(0.01)

    async with open_etcd(proxy.url, namespace=namespace, timeout=600) as source:
        await source.publish({"a": 1})
        proxy.hold_watches()
        etcd.put(f"{namespace}a", "2")
        await wait_for(lambda: proxy.messages_held)
        etcd.put(f"{namespace}a", "3")
        proxy.paths.clear()
        mock_clock.jump(2)
        watchdog = backend_of(source)._feed.watchdog
        await wait_for(lambda: proxy.paths and watchdog._since == math.inf)  # The check is over.
        # One change gets through before the next check, but not the newest.
        proxy.release_watches()
        proxy.hold_watches()
        await wait_for(lambda: source.statistics().publishes == 2)
        assert await seconds_until_stale(source, mock_clock) < 5.5


async def test_a_doubt_that_is_cleared_in_time_never_shows(nursery, autojump_clock):
    hub = Hub(Guard("source"))
    watchdog = Watchdog(hub)
    nursery.start_soon(watchdog.run)
    for _ in range(5):
        watchdog.doubt("an election")
        await trio.sleep(1.9)
        assert hub.freshness.reason is None
        watchdog.clear()
    watchdog.doubt("no leader")
    watchdog.await_answer("no answer")
    await trio.sleep(3)
    assert (hub.freshness.reason, hub.freshness.seconds()) == ("no leader", pytest.approx(3))
