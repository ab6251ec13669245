"""``discover``, for addresses and DNS. No name is looked up outside the test."""

import socket
from contextlib import asynccontextmanager

import pytest
import trio

from tests.support.serving import Restartable, open_served
from trio_longpoll import (
    Access,
    SourceUnavailableError,
    discover,
    open_client,
    open_host,
    open_view,
)
from trio_longpoll._core.source import backend_of


class Resolver(trio.abc.HostnameResolver):
    def __init__(self, **names):
        self.names = names

    async def getaddrinfo(self, host, port, family=0, type=0, proto=0, flags=0):
        if (found := self.names[host.decode().removesuffix(".test")]) == "hang":
            await trio.sleep_forever()
        if found is None:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, port)) for each in found]

    async def getnameinfo(self, sockaddr, flags):
        raise NotImplementedError


async def addresses(source):
    listed = await source.get(prefixes=["replicas/s/"])
    return sorted(each.value["address"] for each in listed.changed.values())


@asynccontextmanager
async def open_listing(*targets):
    async with open_host() as host, discover(host, "s", *targets):
        yield host


async def test_every_address_of_a_name_is_listed_and_followed(autojump_clock):
    trio.socket.set_custom_hostname_resolver(dns := Resolver(llm=["127.0.0.2", "::1", "::1"]))
    async with open_listing("dns+http://llm.test:81/base") as source:
        assert await addresses(source) == ["http://127.0.0.2:81/base", "http://[::1]:81/base"]
        dns.names["llm"] = ["127.0.0.3"]
        await trio.sleep(11)
        assert await addresses(source) == ["http://127.0.0.3:81/base"]


@pytest.mark.parametrize("failure", [None, "hang", []])
async def test_the_addresses_stay_while_look_ups_fail(autojump_clock, caplog, failure):
    trio.socket.set_custom_hostname_resolver(dns := Resolver(llm=["127.0.0.2"], late=failure))
    async with open_listing("dns+http://llm.test", "dns+http://late.test") as source:
        dns.names["llm"] = failure
        await trio.sleep(100)
        assert await addresses(source) == ["http://127.0.0.2"]
        assert caplog.text.count("cannot read dns+http://llm.test") == 1
        dns.names["late"] = ["127.0.0.3"]
        await trio.sleep(20)
        assert await addresses(source) == ["http://127.0.0.2", "http://127.0.0.3"]


async def test_an_address_that_is_named_twice_stays_while_either_names_it(autojump_clock):
    trio.socket.set_custom_hostname_resolver(dns := Resolver(llm=["127.0.0.2"]))
    async with open_listing("http://127.0.0.2", "dns+http://llm.test") as source:
        assert await addresses(source) == ["http://127.0.0.2"]
        dns.names["llm"] = ["127.0.0.3"]
        await trio.sleep(11)
        assert await addresses(source) == ["http://127.0.0.2", "http://127.0.0.3"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("127.0.0.1:1", "needs the scheme"),
        ("srv+http://a", r"after dns\+ or k8s\+"),
        ("dns+grpc://a", "must end with a port"),
        ("k8s+http://a.b.svc:1", "SERVICE.NAMESPACE"),
        ("dns+http://me:secret@a", "must not hold credentials"),
        ("ftp://me:secret@a", "must start with"),
    ],
)
async def test_a_malformed_target_is_refused(target, message):
    with pytest.raises(ValueError, match=message) as caught:
        await open_listing(target).__aenter__()
    assert "secret" not in str(caught.value)


async def test_a_record_is_put_back_and_others_are_left_alone(autojump_clock, host):
    await host.publish({"replicas/s/other": {"address": "other"}})
    async with discover(host, "s", "grpc://a:80", "grpc://b:1"):
        await host.publish({"replicas/s/a": {"address": "edited"}}, remove=["replicas/s/b:1"])
        await trio.sleep(1)
        assert await addresses(host) == ["a:80", "b:1", "other"]
    assert await addresses(host) == ["other"]


@pytest.mark.parametrize("leaving", [0, 1])
async def test_two_that_disagree_do_not_fight_and_either_may_stop(autojump_clock, host, leaving):
    async def run(scope, capacity, task_status):
        with scope:
            async with discover(host, "s", "http://a", max_ongoing_requests=capacity):
                task_status.started()
                await trio.sleep_forever()

    scopes = [trio.CancelScope(), trio.CancelScope()]
    async with trio.open_nursery() as nursery:
        for capacity, scope in enumerate(scopes, 1):
            await nursery.start(run, scope, capacity)
        await trio.sleep(100)
        assert host.statistics().publishes == 2
        scopes[leaving].cancel()
        await trio.sleep(1)
        assert await addresses(host) == ["http://a"]
        nursery.cancel_scope.cancel()


async def test_a_change_among_many_writes_one_record(autojump_clock, host, monkeypatch):
    async def note(publish):
        sizes.append(len(publish.updates) + len(publish.remove))
        return await usual(publish)

    sizes, usual = [], backend_of(host).publish
    monkeypatch.setattr(backend_of(host), "publish", note)
    many = [f"127.0.0.{number}" for number in range(250)]
    trio.socket.set_custom_hostname_resolver(Resolver(llm=many))
    async with discover(host, "s", "dns+http://llm.test"):
        many.pop()
        await trio.sleep(100)
        assert sizes == [100, 100, 50, 1]  # etcd takes no more than 127 at once.


async def test_it_outlasts_a_state_server_that_starts_late_and_loses_its_state(network, nursery):
    async def start_later():
        await trio.sleep(60)
        await server.start()

    trio.socket.set_custom_hostname_resolver(dns := Resolver(llm=["127.0.0.2"]))
    server = Restartable(nursery)
    async with open_client(server.url) as client:
        with pytest.raises(SourceUnavailableError):
            await discover(client, "s", "http://a").__aenter__()
        nursery.start_soon(start_later)
        async with discover(client, "s", "dns+http://llm.test", "http://a", wait_for_source=True):
            assert await addresses(server.host) == ["http://127.0.0.2", "http://a"]
            await server.stop()
            dns.names["llm"] = ["127.0.0.3"]
            await start_later()
            await trio.sleep(20)
            assert await addresses(server.host) == ["http://127.0.0.3", "http://a"]


@pytest.mark.parametrize("may_tell", [True, False])
async def test_the_manuals_grants_are_enough(network, host, may_tell):
    write = ["replicas/s/", *["_services/s/discover/"] * may_tell]
    access = Access({"it": {"token": "t", "read": ["replicas/s/"], "write": write}})
    trio.socket.set_custom_hostname_resolver(dns := Resolver(llm=None))
    async with (
        open_served(host, {"access": access}, token="t") as client,
        discover(client, "s", "dns+http://llm.test"),
        open_view(host, prefixes=["_services/"]) as troubles,
    ):
        assert bool(troubles.value) == may_tell
        dns.names["llm"] = ["127.0.0.2"]
        await trio.sleep(20)
        assert await addresses(host) == ["http://127.0.0.2"] and not troubles.value
