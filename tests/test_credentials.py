"""Secrets stay off unencrypted networks and out of errors. No test here reaches another machine:
the network is in memory, and gRPC's channels all lead to a server of the test's own."""

import ssl
import traceback
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.serving import Restartable
from trio_longpoll import (
    Replica,
    SourceUnavailableError,
    open_client,
    open_etcd,
    open_host,
    open_router,
)
from trio_longpoll._cli.program import run
from trio_longpoll._http.messages.credentials import hide_password
from trio_longpoll.transports import grpc as grpc_transport
from trio_longpoll.transports.http import HTTPTransport, Request, open_replica

REMOTE = "http://state.invalid:7411"
ADVICE = "unencrypted.*allow_plaintext=True.*--allow-plaintext"


@pytest.mark.parametrize(
    "urls", [[REMOTE], ["http://127.0.0.1:7411", REMOTE], ["http://localhost.invalid"]]
)
async def test_a_token_or_password_is_refused_before_any_connection_without_tls(network, urls):
    with pytest.raises(ValueError, match=ADVICE):
        async with open_client(*urls, token="hunter2"):
            pass
    with pytest.raises(ValueError, match=ADVICE):
        async with open_etcd(*urls, username="me", password="hunter2"):
            pass
    assert network.attempts == []


@pytest.mark.parametrize(
    ("url", "options"),
    [
        (REMOTE, {"allow_plaintext": True}),
        ("http://localhost:7411", {}),
        ("http://[::1]:7411", {}),
    ],
)
async def test_a_token_goes_to_this_machine_or_where_allowed(network, nursery, url, options):
    await Restartable(nursery, token="hunter2").start()
    async with open_client(url, token="hunter2", **options) as client:
        await client.publish({"a": 1})


@pytest.mark.parametrize(
    ("url", "options"),
    [
        (REMOTE, {"allow_plaintext": True}),
        ("https://state.invalid", {"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}),
    ],
)
async def test_a_password_goes_over_tls_or_where_allowed(network, url, options):
    with pytest.raises(SourceUnavailableError, match="cannot connect"):
        async with open_etcd(url, username="me", password="hunter2", **options):
            pass


async def test_a_command_sends_its_token_in_clear_only_with_the_flag(network, nursery, capfd):
    await Restartable(nursery, token="hunter2").start()
    put = ["put", "a", "1", "--url", REMOTE, "--token", "hunter2"]
    assert await run(put) == 2
    assert "--allow-plaintext" in capfd.readouterr().err
    assert network.attempts == []
    assert await run([*put, "--allow-plaintext"]) == 0
    assert await run(["--allow-plaintext", *put]) == 0


SECRET_REQUESTS = [
    *(
        Request("GET", "/", {name: "hunter2"})
        for name in ["Authorization", "Cookie", "X-API-Key", "api-key", "X-Auth-Token"]
    ),
    Request("GET", "/?q=1&api_key=hunter2"),
]


@pytest.mark.parametrize("request_", SECRET_REQUESTS)
async def test_an_http_call_with_a_credential_is_refused_before_it_connects(network, request_):
    async with HTTPTransport().connect(Replica("a", REMOTE)) as connection:
        with pytest.raises(ValueError, match=ADVICE):
            await connection.call(request_)
        with pytest.raises(ValueError, match=ADVICE):
            async with connection.stream(request_):
                pass
    assert network.attempts == []
    assert "hunter2" not in repr(request_.headers)


async def test_refused_calls_cost_a_replica_nothing_and_allowed_ones_reach_it(network):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})

    async with (
        open_host() as host,
        open_replica(host, "s", app, address="http://replica.invalid:{port}"),
        open_router(host, "s", HTTPTransport()) as strict,
        open_router(host, "s", HTTPTransport(allow_plaintext=True)) as lax,
    ):
        for request in SECRET_REQUESTS * 3:
            with pytest.raises(ValueError, match=ADVICE):
                await strict.call(request)
            assert (await lax.call(request)).status == 204
        harmless = Request("GET", "/?page_token=7", {"x-max-tokens": "5", "x-page-token": "7"})
        assert (await strict.call(harmless)).status == 204


async def test_a_grpc_call_carries_a_credential_in_clear_only_where_allowed(monkeypatch):
    seen = []
    echo = grpc.unary_unary_rpc_method_handler(lambda message, _: seen.append(message) or message)
    request = grpc_transport.Request("/t.T/Echo", b"hi", metadata={"authorization": "hunter2"})
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler("t.T", {"Echo": echo})])
        ours = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        open_channel = grpc.insecure_channel
        monkeypatch.setattr(grpc, "insecure_channel", lambda _, opts: open_channel(ours, opts))
        server.start()
        try:
            remote, transport = Replica("a", "replica.invalid:1"), grpc_transport.GRPCTransport
            async with transport().connect(remote) as connection:
                with pytest.raises(ValueError, match=ADVICE):
                    await connection.call(request)
                with pytest.raises(ValueError, match=ADVICE):
                    async with connection.stream(request):
                        pass
            assert seen == []
            async with transport(allow_plaintext=True).connect(remote) as connection:
                await connection.call(request)
            async with transport().connect(Replica("a", "[::1]:1")) as connection:
                await connection.call(request)
            assert seen == [b"hi", b"hi"]
        finally:
            server.stop(None).wait()


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("http://me:hunter2@db.invalid:1/a", "http://***@db.invalid:1/a"),
        ("https://hunter2@db.invalid", "https://***@db.invalid"),
        ("me:hunter2@db.invalid:1", "***@db.invalid:1"),
        ("http:/me:hunter2@db.invalid", "***@db.invalid"),
        ("ftp://me:hunter2@db.invalid", "ftp://***@db.invalid"),
        ("http://me:hunter2/a@b #?@db.invalid", "http://***@db.invalid"),
        ("http://db.invalid/?a=1&password=hunter2&b=2", "http://db.invalid/?a=1&password=***&b=2"),
    ],
)
async def test_no_error_shows_the_password_in_an_address(network, capfd, address, shown):
    assert hide_password(address) == shown
    for block in (
        open_client(address),
        open_client([address]),
        open_etcd(address),
        HTTPTransport().connect(Replica("a", address)),
        grpc_transport.GRPCTransport().connect(Replica("a", address)),
    ):
        with pytest.raises((TypeError, ValueError)) as caught:
            async with block:
                pass
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert await run(["get", "a", "--url", address]) == 2
    assert "hunter2" not in capfd.readouterr().err
    assert network.attempts == []


async def test_a_misplaced_argument_is_quoted_without_its_password(capfd):
    assert await run(["get", "a", "--uri=http://me:hunter2@db.invalid"]) == 2
    assert "--uri=http://***@db.invalid" in capfd.readouterr().err
