"""TLS on both sides of the gateway, with client certificates."""

import ssl
from contextlib import asynccontextmanager

import pytest
import trio
import trustme

from tests.support.serving import read_until
from tests.support.wires import switch
from trio_longpoll._http.server import ServerSettings, open_http_server

from .rig import echo, open_rig, read_response, request

pytestmark = pytest.mark.usefixtures("network")

AUTHORITY, STRANGER = trustme.CA(), trustme.CA()


def server_context():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)
    AUTHORITY.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    return context


def client_context(issuer):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    AUTHORITY.configure_trust(context)
    if issuer is not None:
        issuer.issue_cert("client.test").configure_cert(context)
    return context


@asynccontextmanager
async def open_secure_rig(handler, issuer=AUTHORITY):
    """``issuer`` signs the certificate that the gateway shows its replica."""
    contexts = {"ssl_context": server_context(), "replica_ssl_context": client_context(issuer)}
    settings = ServerSettings(ssl_context=server_context())
    async with (
        open_http_server(handler, "127.0.0.1", 0, settings) as replica,
        open_rig(**contexts) as rig,
    ):
        await rig.list("a", str(replica.endpoint))
        yield rig


@asynccontextmanager
async def connect(rig, data, issuer=AUTHORITY):
    """By trio's TLS, which shares no code with ours, and fails at a close with no alert."""
    async with rig.connect() as link:
        stream = trio.SSLStream(link, client_context(issuer), server_hostname="127.0.0.1")
        await stream.send_all(data)
        yield stream


async def test_a_secure_websocket_passes_and_ends_with_a_closure_alert():
    message = bytes(range(256)) * 400

    async def handler(exchange):
        if not exchange.head.upgrade:
            await echo(exchange)
            return
        schemes.append(dict(exchange.headers)[b"x-forwarded-proto"])
        with switch(exchange, b"websocket") as link:
            data = b""
            while len(data) < len(message):
                data += await link.receive_some()
            await link.send_all(data[::-1])

    schemes = []
    offer = request("GET", "/", ["Connection: Upgrade", "Upgrade: websocket"])
    async with open_secure_rig(handler) as rig, connect(rig, offer) as stream:
        assert (await read_until(stream, b"\r\n\r\n")).startswith(b"HTTP/1.1 101")
        await stream.send_all(message)
        assert b"".join([part async for part in stream]) == message[::-1]
    assert schemes == [b"https"]


@pytest.mark.parametrize("issuer", [None, STRANGER], ids=["none", "a stranger's"])
async def test_a_caller_needs_a_certificate_from_the_authority(issuer):
    async with open_secure_rig(echo) as rig:
        with pytest.raises(trio.BrokenResourceError):
            async with connect(rig, request(), issuer) as stream:
                await read_response(stream)
        assert rig.statistics.calls == 0
        async with connect(rig, request("POST", body=b"mine")) as stream:
            assert (await read_response(stream)).body == b"mine"


async def test_a_replica_that_wants_a_certificate_is_unavailable_and_the_log_says_why(caplog):
    async with open_secure_rig(echo, issuer=None) as rig, connect(rig, request()) as stream:
        assert (await read_response(stream)).error == (503, "no_replica")
    assert "certificate required" in caplog.text
