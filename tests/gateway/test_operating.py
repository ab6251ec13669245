"""Who may call, the gateway's own paths, its limits, and how it stops."""

import errno

import pytest
import trio

from tests.support.serving import open_raw, read_until
from trio_longpoll import AuthError, RoundRobin, open_client, open_gateway, open_host, open_server

from .rig import echo, hang, open_rig, read_response, request

pytestmark = pytest.mark.usefixtures("network")


@pytest.mark.parametrize(("own", "sent"), [(None, []), ("inner", ["Bearer inner"])])
async def test_only_a_caller_with_a_key_gets_in_and_no_replica_sees_that_key(own, sent):
    async with open_rig(echo, api_keys=["old", "new"], replica_api_key=own) as rig:
        for headers in ([], ["Authorization: Bearer wrong"], ["Authorization: Basic new"]):
            response = await rig.call(headers=headers)
            assert response.error == (401, "invalid_api_key")
            assert response.all("www-authenticate") == ["Bearer"] and not rig.seen
        for key in ("old", "new"):
            assert (await rig.call(headers=[f"Authorization: bearer {key}"])).status == 200
            assert rig.last.all("authorization") == sent


async def test_health_and_metrics_are_apart_from_the_proxied_paths():
    key = ["Authorization: Bearer k"]
    async with open_rig(api_keys=["k"]) as rig:
        assert (await rig.call(target="/_gateway/health")).status == 200
        assert (await rig.call(target="/_gateway/ready")).error == (503, "no_replica")
        await rig.add("a", echo)
        assert (await rig.call(target="/_gateway/ready")).status == 200
        assert (await rig.call(target="/_gateway/metrics")).status == 401
        assert (await rig.call("GET", "/_gateway/other", key)).status == 404
        assert (await rig.call("POST", "/_gateway/health")).status == 405
        for path in ("/health", "/metrics", "/../x"):
            await rig.call("GET", path, key)
        metrics = (await rig.call("GET", "/_gateway/metrics", key)).body.decode().splitlines()
    assert [seen.first[1] for _, seen in rig.seen] == [b"/health", b"/metrics"]
    assert 'trio_longpoll_gateway_responses_total{status="200"} 2.0' in metrics
    assert 'trio_longpoll_gateway_errors_total{code="bad_path"} 1.0' in metrics
    assert 'trio_longpoll_router_calls_total{router="s"} 2.0' in metrics


async def test_a_connection_past_the_limit_is_told_to_come_back():
    async with open_rig(echo, max_connections=1) as rig, rig.connect():
        response = await rig.call()
    assert response.error == (503, "overloaded") and response.all("retry-after") == ["1"]


async def test_a_full_gateway_still_passes_its_health_check():
    async with open_rig(echo, max_connections=1) as rig, rig.connect():
        assert (await rig.call(target="/_gateway/health")).status == 200
        assert (await rig.call(target="/_gateway/ready")).error == (503, "overloaded")


async def test_a_gateway_with_no_descriptors_left_blames_no_replica(network, monkeypatch):
    connect = network.connect

    async def connect_callers_only(host, port):
        if port != rig.gateway.port:
            raise OSError(errno.EMFILE, "Too many open files")
        return await connect(host, port)

    async with open_rig(echo) as rig:
        await trio.sleep(10)
        monkeypatch.setattr(network, "connect", connect_callers_only)
        for _ in range(10):
            response = await rig.call()
            assert response.error == (503, "overloaded") and b"no socket left" in response.body
            await trio.sleep(10)
            assert rig.statistics.replicas["a"].state == "usable"
        monkeypatch.undo()
        assert (await rig.call()).status == 200


@pytest.mark.parametrize("cancelled", [False, True])
async def test_leaving_finishes_running_and_waiting_requests_and_takes_no_more(cancelled):
    async def slow(exchange):
        await trio.sleep(3)
        await exchange.respond(200, [], b"done")

    async def call(url):
        async with open_raw(url, request()) as link:
            responses.append(await read_response(link))

    async def come_late(url):
        await trio.sleep(2)
        with pytest.raises(ConnectionRefusedError):
            await call(url)

    responses = []
    async with (
        open_rig(slow, fields={"max_ongoing_requests": 1}) as rig,
        trio.open_nursery() as callers,
    ):
        began = trio.current_time()
        with trio.move_on_after(1):
            async with open_gateway(rig.host, {"/": "s"}, port=0) as gateway:
                for caller in (call, call, come_late):
                    callers.start_soon(caller, gateway.url)
                await trio.sleep(100 if cancelled else 0.5)
        assert trio.current_time() - began == pytest.approx(6, abs=0.1)
    assert [each.body for each in responses] == [b"done", b"done"]


async def test_a_cancelled_gateway_still_finds_a_new_replica_for_a_waiting_request():
    async def call(url):
        async with open_raw(url, request()) as link:
            await trio.sleep(2)
            await rig.host.publish({"replicas/late/a": record})
            assert (await read_response(link)).status == 200

    async with open_rig(echo) as rig, trio.open_nursery() as callers:
        record = (await rig.host.get("replicas/s/a")).changed["replicas/s/a"].value
        with trio.move_on_after(1):
            async with open_gateway(rig.host, {"/": "late"}, port=0) as gateway:
                callers.start_soon(call, gateway.url)
                await trio.sleep_forever()


async def test_requests_that_outlast_the_drain_timeout_are_cut():
    async def call(url):
        async with open_raw(url, request()) as link:
            assert await read_until(link) == b""

    async with open_rig(hang) as rig, trio.open_nursery() as callers:
        async with open_gateway(rig.host, {"/": "s"}, port=0, drain_timeout=7) as gateway:
            callers.start_soon(call, gateway.url)
            await trio.sleep(1)
            left = trio.current_time()
        assert trio.current_time() - left == pytest.approx(7, abs=0.1)


async def test_a_token_that_the_state_server_refuses_ends_the_gateway():
    async with open_host() as host, open_server(host, port=0, token="right") as server:
        with trio.fail_after(60), pytest.raises(AuthError):
            async with (
                open_client(server.url, token="wrong") as client,
                open_gateway(client, {"/": "s"}),
            ):
                await trio.sleep_forever()


@pytest.mark.parametrize(
    "permission", [{"api_keys": ["k"], "allow_plaintext": True}, {"allow_anonymous": True}]
)
async def test_another_address_than_loopback_needs_a_key_or_consent(network, permission):
    async with open_host() as host:  # The network is in memory, so nothing is exposed.
        with pytest.raises(ValueError, match="with no API key"):
            await open_gateway(host, {"/": "s"}, bind="0.0.0.0").__aenter__()
        async with open_gateway(host, {"/": "s"}, bind="0.0.0.0", **permission) as gateway:
            assert (gateway.url, gateway.port) == ("http://127.0.0.1:8000", 8000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"routes": {}}, "at least one route"),
        ({"routes": "llm"}, "must be a mapping"),
        ({"routes": {"v1": "s"}}, "plain path"),
        ({"routes": {"/a/../b": "s"}}, "plain path"),
        ({"routes": {"/a": "s", "/a/": "t"}}, "twice"),
        ({"routes": {"/_gateway": "s"}}, "own paths"),
        ({"routes": {"/": "a/b"}}, "slash"),
        ({"api_keys": "key"}, "must be a list"),
        ({"api_keys": [""]}, "not empty"),
        ({"key_header": "X-Key:"}, "one word"),
        ({"idempotent_methods": "POST"}, "must be a list"),
        ({"reply_timeout": 0}, "reply_timeout"),
        ({"max_queued_requests": -1}, "max_queued_requests"),
        ({"routes": {"/": "s", "/t": "t"}, "policy": RoundRobin()}, "must be a mapping"),
        ({"policy": {"t": RoundRobin()}}, "no route's service"),
        ({"port": -1}, "port"),
        ({"retrys": 1}, "open_gateway.*retrys"),
    ],
)
async def test_a_bad_argument_is_named(arguments, message):
    async with open_host() as host:
        with pytest.raises((TypeError, ValueError), match=message):
            await open_gateway(host, **{"routes": {"/": "s"}, **arguments}).__aenter__()
