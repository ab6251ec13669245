import logging
import socket
import ssl

import httpx
import pytest
import trio
import trustme

from tests.support.batches import values
from tests.support.serving import ask
from trio_longpoll import AuthError, SourceUnavailableError, asgi_app, open_client, open_server

READS = [("GET", "/v1/keys/a"), ("GET", "/v1/listen?key=a"), ("PATCH", "/v1/feeds/x")]
WRITES = [
    ("POST", "/v1/publish"),
    ("PUT", "/v1/keys/a"),
    ("DELETE", "/v1/keys/a"),
    ("POST", "/v1/leases"),
    ("PUT", "/v1/leases/x"),
    ("DELETE", "/v1/leases/x"),
]


async def test_each_token_opens_its_own_routes_and_is_never_logged(host, serve, caplog):
    caplog.set_level(logging.DEBUG)
    host.notify_changed({"a": 1})
    async with serve(host, token="secret-w", read_token="secret-r") as url:
        for method, target in READS + WRITES:
            for wrong in ("", "Bearer", "Bearer secret-", "Basic secret-w", "Bearer sécret"):
                answer = await ask(url, method, target, authorization=wrong)
                assert (answer.status, answer.headers["www-authenticate"]) == (401, "Bearer")
            reader = await ask(url, method, target, authorization="bearer  secret-r")
            assert (reader.status == 403) == ((method, target) in WRITES)
            assert host.statistics().publishes == 1
        for method, target in READS + WRITES:
            writer = await ask(url, method, target, authorization="Bearer secret-w")
            assert writer.status not in (401, 403)
        assert (await ask(url, "GET", "/healthz")).status == 200
    assert "secret" not in caplog.text


async def test_a_read_token_alone_lets_no_one_write(host, serve):
    async with serve(host, read_token="r") as url, open_client(url, token="r") as client:
        with pytest.raises(AuthError, match="read-only"):
            await client.publish({"a": 1})
        assert (await ask(url, "PUT", "/v1/keys/a", 1)).status == 401
        assert not (await client.get("a")).changed


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:1", "host": "localhost:2"}, 403),
        ({"host": "rebound.example:7411"}, 403),
        ({"host": "127.0.0.1.rebound.example"}, 403),
        ({"host": "[bad"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"host": "LOCALHOST:2", "origin": "http://localhost:2"}, 200),
        ({"host": "[::1]:7411"}, 200),
    ],
)
async def test_other_origins_can_neither_read_nor_write_without_a_token(host, url, headers, status):
    write = await ask(url, "POST", "/v1/publish", {"set": {"a": 1}}, **headers)
    read = await ask(url, "GET", "/v1/listen?prefix=", **headers)
    assert (write.status, read.status) == (status, status)
    assert "access-control-allow-origin" not in read.headers
    assert host.statistics().keys == (status == 200)


@pytest.mark.parametrize("header", ["forwarded", "x_forwarded_for", "x_real_ip"])
async def test_a_proxy_does_not_make_other_machines_local(network, host, header):
    for options, status in (({}, 403), ({"allow_anonymous": True}, 200)):
        async with open_server(host, **options) as server:
            answer = await ask(server.url, "PUT", "/v1/keys/a", 1, **{header: "192.0.2.1"})
        assert (answer.status, host.statistics().keys) == (status, status == 200)


async def test_cors_is_opt_in_by_origin(host, serve):
    app = "https://app.example"
    async with serve(host, token="t", allow_origins=["https://APP.example/"]) as url:
        preflight = await ask(url, "OPTIONS", "/v1/keys/a", origin=app)
        assert (preflight.status, preflight.headers["access-control-allow-origin"]) == (204, app)
        assert "authorization" in preflight.headers["access-control-allow-headers"]
        refused = await ask(url, "GET", "/v1/keys/a", origin=app)
        assert (refused.status, refused.headers["access-control-allow-origin"]) == (401, app)
        other = await ask(url, "OPTIONS", "/v1/keys/a", origin="https://other.example")
        assert "access-control-allow-origin" not in other.headers
    async with serve(host, allow_origins=["*"]) as url:
        assert (await ask(url, "PUT", "/v1/keys/a", 1, origin=app)).status == 200


async def test_binding_beyond_loopback_needs_a_token_or_an_opt_out(network, host):
    for bind in ("0.0.0.0", "::", "name.example"):
        with pytest.raises(ValueError, match="allow_anonymous"):
            await open_server(host, bind=bind).__aenter__()
    assert not network.acceptors
    async with open_server(host, bind="0.0.0.0", allow_anonymous=True) as server:
        assert (server.url, server.port) == ("http://127.0.0.1:7411", 7411)
        assert (await ask(server.url, "PUT", "/v1/keys/a", 1, host="name.example")).status == 200


async def test_a_tokenless_asgi_app_refuses_other_machines(host):
    # The transport calls the app in this process; the address is only a label in its scope.
    for options, status in (({}, 403), ({"allow_anonymous": True}, 200)):
        transport = httpx.ASGITransport(asgi_app(host, **options), client=("192.0.2.1", 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            assert (await http.put("/v1/keys/a", json=1)).status_code == status


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"token": ""}, "not empty"),
        ({"token": "a", "read_token": "a"}, "readers could write"),
        ({"allow_origins": "https://a.example"}, "must be a list"),
        ({"allow_origins": ["a.example"]}, "no origin"),
        ({"port": 70000}, "port"),
        ({"port": "80"}, "port"),
        ({"bind": None}, "bind"),
        ({"ssl_context": "cert.pem"}, "ssl_context"),
        ({"limits": {"max_keys": 1}}, "Limits"),
        ({"heartbeat": 0}, "heartbeat"),
    ],
)
async def test_bad_arguments_name_their_cause(network, host, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        await open_server(host, **options).__aenter__()
    with pytest.raises(TypeError, match="source"):
        await open_server("http://127.0.0.1").__aenter__()


async def test_a_port_in_use_is_named_and_changes_nothing(host):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"port {port}: the port is in use"):
            await open_server(host, port=port).__aenter__()
    host.notify_changed({"still any object": object()})


async def test_ipv6(host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    async with open_server(host, bind="::1", port=0) as server, open_client(server.url) as client:
        assert server.url.startswith("http://[::1]:")
        await client.publish({"a": 1})
        assert values(await client.get("a")) == {"a": 1}


@pytest.mark.parametrize("mode", ["stream", "poll"])
async def test_tls_with_client_certificates(network, host, mode):
    authority = trustme.CA()
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    serving.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    anonymous, known, distrustful = (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for _ in range(3))
    for context in (serving, anonymous, known):
        authority.configure_trust(context)
    authority.issue_cert("client.example").configure_cert(known)

    async with open_server(host, ssl_context=serving) as server:
        for url, context, cause in (
            (server.url, distrustful, "certificate verify failed"),
            (server.url, anonymous, "127.0.0.1"),
            (server.url.replace("https", "http"), None, "127.0.0.1"),
        ):
            async with open_client(url, ssl_context=context, mode=mode) as client:
                with pytest.raises(SourceUnavailableError, match=cause):
                    await client.publish({"a": 0})
        assert host.statistics().keys == 0

        async with open_client(server.url, ssl_context=known, mode=mode) as client:
            listener = client.listen("a")
            await listener.receive()
            await trio.sleep(100)
            await client.publish({"a": "x" * 300_000})
            assert len(values(await listener.receive())["a"]) == 300_000
            assert client.statistics().reconnects == 0
