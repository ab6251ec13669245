"""Reading the state without its leased keys."""

from contextlib import asynccontextmanager

import pytest
import trio

from tests.support.batches import values
from tests.support.etcd import encoded, run_etcd
from tests.support.serving import open_served
from trio_longpoll import (
    Access,
    AuthError,
    LimitError,
    open_etcd,
    open_host,
    open_sqlite,
)
from trio_longpoll._core.listening.topics import names_of
from trio_longpoll._core.source import backend_of


async def unleased(source, *keys, prefixes=()):
    return values(await backend_of(source).get_unleased(names_of(keys, prefixes)))


@asynccontextmanager
async def open_kind(kind, directory):
    if kind == "etcd":
        with run_etcd(directory) as etcd:
            async with open_etcd(etcd.url) as source:
                # A lease that was not granted by this release counts as well.
                lease = etcd.call("lease/grant", TTL=600)["ID"]
                key = encoded("trio-longpoll/a/foreign")
                etcd.call("kv/put", key=key, value=encoded("1"), lease=lease)
                yield source
    else:
        async with open_host() if kind == "host" else open_sqlite(directory / "db") as source:
            yield source


@pytest.mark.parametrize("kind", ["host", "sqlite", "etcd"])
async def test_leased_keys_are_left_out_directly_and_through_a_relay(kind, tmp_path):
    async with (
        open_kind(kind, tmp_path) as source,
        open_served(source) as relay,
        open_served(relay) as client,
        source.lease(600) as lease,
    ):
        await source.publish({"a/plain": 1, "a/taken": 1, "b": 1, "unasked": 1})
        await source.publish({"a/leased": 2, "a/taken": 2, "a/freed": 2, "c": 2}, lease=lease)
        await source.publish({"a/freed": 3})
        for reader in (source, relay, client):
            found = await unleased(reader, "b", "c", "absent", prefixes=["a/"])
            assert found == {"a/plain": 1, "a/freed": 3, "b": 1}


async def test_a_large_state_comes_whole_within_the_grant_and_the_limit(network, host):
    state = {f"a/{n}": n for n in range(5000)}
    host.notify_changed(state)
    options = {"access": Access({"shop": {"token": "t", "read": ["a/"]}})}
    async with open_served(host, options, token="t") as client:
        assert await unleased(client, prefixes=["a/"]) == state
        with pytest.raises(AuthError, match="may not read"):
            await unleased(client, prefixes=[""])
    async with open_served(host, max_batch_bytes=1000) as client:
        with pytest.raises(LimitError, match="max_batch_bytes"):
            await unleased(client, prefixes=[""])


async def test_a_server_that_is_slow_at_it_is_waited_for_through_a_relay(network, host):
    get = backend_of(host).get

    async def slowly(names):
        await trio.sleep(60)
        return await get(names)

    host.notify_changed({"a": 1})
    backend_of(host).get = slowly
    async with open_served(host) as relay, open_served(relay) as client:
        assert await unleased(client, "a") == {"a": 1}
