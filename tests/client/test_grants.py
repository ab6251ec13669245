"""A client whose token covers only some keys."""

import pytest
import trio

from tests.client.cache_files import state_in
from tests.support.batches import until, values
from tests.support.serving import open_served
from trio_longpoll import (
    Access,
    AuthError,
    Replica,
    open_router,
    register,
)
from trio_longpoll._core.source import backend_of
from trio_longpoll.transports.local import LocalTransport


def reading(*prefixes, write=()):
    return {"shop": {"token": "t", "read": prefixes, "write": write}}


def limited(host, access, **options):
    return open_served(host, {"access": access}, token="t", **options)


@pytest.mark.parametrize("live", [False, True], ids=["at the start", "on a live feed"])
async def test_a_listener_that_asks_for_too_much_fails_alone(network, host, mode, live):
    host.notify_changed({"a/1": 1, "b": 1})
    async with limited(host, Access(reading("a/")), mode=mode) as client:
        good = client.listen(prefixes=["a/"])
        if live:
            await good.receive()
        greedy = {"'b'": client.listen("a/1", "b"), "'a'": client.listen(prefixes=["a"])}
        beside = client.listen("a/2")
        for name, listener in greedy.items():
            with pytest.raises(AuthError, match=f"may not read [a-z ]*{name}"):
                await listener.receive()
        with pytest.raises(AuthError, match="'b'"):
            await client.get("b")
        assert values(await beside.receive()) == {}
        host.notify_changed({"a/1": 2, "b": 2})
        assert values(await client.get("a/1")) == values(await good.receive()) == {"a/1": 2}
        assert client.connected.value and client.statistics().reconnects == 0
        assert client.statistics().keys == 1


async def test_a_refused_listener_leaves_the_stream_open(network, host):
    async with limited(host, Access(reading("a")), mode="stream") as client:
        await client.listen("a").receive()
        feeds = set(backend_of(host).hub.subscriptions)
        with pytest.raises(AuthError):
            await client.get("b")
        await trio.sleep(100)
        assert set(backend_of(host).hub.subscriptions) == feeds


async def test_a_narrowed_grant_fails_only_the_listeners_outside_it(network, host, mode):
    access = Access(reading("a/", "b/"))
    host.notify_changed({"a/1": 1, "b/1": 1, "b/2": 1})
    async with limited(host, access, mode=mode) as client:
        kept, lost = client.listen(prefixes=["a/"]), client.listen(prefixes=["b/"])
        await kept.receive()
        await lost.receive()
        access.replace(reading("a/"))
        host.notify_changed({"a/1": 2, "b/1": 2}, remove=["b/2"])
        with pytest.raises(AuthError, match="'b/'"):
            await lost.receive()
        assert values(await kept.receive()) == {"a/1": 2}
        await until(lambda: client.statistics().keys == 1)

        access.replace(reading(""))
        assert values(await client.get(prefixes=["b/"])) == {"b/1": 2}


async def test_a_key_that_was_served_under_a_refused_prefix_stays_right(network, host, mode):
    access = Access(reading("a/"))
    host.notify_changed({"a/1": 1})
    async with limited(host, access, mode=mode) as client:
        await client.listen(prefixes=["a/"]).receive()
        await trio.sleep(1)  # Only a poll that is waiting is cut off; a later one is just refused.
        access.replace(reading("a/1"))
        await client.connected.wait_value(False)
        host.notify_changed(remove=["a/1"])
        narrow = client.listen("a/1")
        assert values(narrow.receive_nowait()) == {"a/1": 1}
        with trio.fail_after(60):
            assert (await narrow.receive()).removed == {"a/1"}


async def test_a_cache_from_a_wider_grant_loses_what_is_now_refused(host, tmp_path, mode):
    host.notify_changed({"a": 1, "b": 1})
    options = {"mode": mode, "cache": tmp_path / "cache"}
    async with limited(host, Access(reading("")), **options) as client:
        await client.get("a", "b")
    async with limited(host, Access(reading("a")), **options) as client:
        await client.connected.wait_value(True)
    assert set(state_in(tmp_path / "cache")) == {"a"}


@pytest.mark.parametrize("write", [[], ["replicas/"]])
async def test_a_router_routes_while_it_may_not_report(network, host, mode, write):
    async def echo(request):
        return request

    access = Access(reading("replicas/s/", "_services/s", write=write))
    async with (
        limited(host, access, mode=mode) as client,
        open_router(client, "s", LocalTransport({"here": echo}), report=True) as router,
    ):
        await trio.sleep(200)
        async with register(host, "s", Replica("a", "here")):
            assert await router.call("hello") == "hello"
            assert client.statistics().reconnects == 0 and host.statistics().keys == 1

            access.replace(reading("replicas/s/", "_services/s", write=["_routers/s/"]))
            await trio.sleep(200)
            (report,) = values(await host.get(prefixes=["_routers/s/"])).values()
            assert "settings_error" not in report


async def test_a_replica_needs_only_its_own_key(network, host, mode):
    key = "replicas/s/a"
    async with limited(host, Access(reading(key, write=[key])), mode=mode) as client:
        async with register(client, "s", Replica("a", "here"), ttl=3):
            await trio.sleep(60)
            assert host.statistics().keys == host.statistics().publishes == 2  # And its lease's.
        assert host.statistics().keys == host.statistics().leases == 0
