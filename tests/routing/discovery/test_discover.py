"""Replicas named by address or by DNS. No name is looked up outside the test."""

import socket
from contextlib import asynccontextmanager

import pytest
import trio

from trio_longpoll import discover, open_host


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
