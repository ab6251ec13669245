"""HTTP over TLS: how a connection ends, and whose certificate is accepted."""

from contextlib import closing

import pytest
import trio

from tests.support.serving import open_raw, read_until
from trio_longpoll._http.messages.endpoint import Endpoint
from trio_longpoll._http.pool import ConnectionFailedError, Pool
from trio_longpoll._http.server import ServerSettings, open_http_server

BODY = bytes(1_000_000)


async def answer(exchange):
    length = len(BODY) if exchange.path == b"/framed" else None
    exchange.start(200, [], length=length, until_close=length is None)
    exchange.write(BODY)
    await (exchange.flush() if exchange.query == b"cut" else exchange.finish())


@pytest.fixture
async def fetch(network, contexts):
    async def fetch(target, host="127.0.0.1"):
        with (
            closing(Pool(Endpoint.parse(f"https://{host}"), contexts.client)) as pool,
            await pool.send("GET", target) as response,
        ):
            return await response.read(len(BODY))

    async with open_http_server(
        answer, "127.0.0.1", 443, ServerSettings(ssl_context=contexts.server)
    ):
        yield fetch


async def test_a_body_that_lasts_until_the_close_is_whole_only_with_a_closure_alert(fetch):
    assert await fetch("/") == BODY
    with pytest.raises(ConnectionFailedError, match="closure alert"):
        await fetch("/?cut")


async def test_a_body_of_known_length_needs_no_closure_alert(fetch):
    assert await fetch("/framed?cut") == BODY


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"GET / HTTP/1.0\r\n\r\n",
        b"GET /framed HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n",
        b"GET /framed HTTP/1.1\r\nHost: h\r\n\r\n",
        b"nonsense\0",
    ],
)
async def test_the_server_sends_a_closure_alert_before_it_closes(fetch, contexts, request_bytes):
    async with open_raw("https://127.0.0.1") as link:
        # Unless it is told to be lenient, trio's own stream fails on a close with no alert.
        stream = trio.SSLStream(link, contexts.client, server_hostname="127.0.0.1")
        await stream.send_all(request_bytes)
        assert (await read_until(stream)).startswith(b"HTTP/1.1 ")


async def test_the_pool_sends_a_closure_alert_before_it_closes(network, contexts, nursery):
    async def call():
        with closing(Pool(Endpoint.parse("https://127.0.0.1"), contexts.client)) as pool:
            (await pool.send("GET", "/")).close()

    acceptor = await network.listen("127.0.0.1", 443)
    nursery.start_soon(call)
    link = trio.SSLStream(await acceptor.next(), contexts.server, server_side=True)
    await link.receive_some()
    await link.send_all(b"HTTP/1.1 204 None\r\n\r\n")
    assert await link.receive_some() == b""


@pytest.mark.parametrize(
    "host",
    ["state.svc.test.", "STATE.svc.Test", "state。svc。test。", "straße.test", "Straße.test."],
)
async def test_a_host_name_matches_its_certificate_however_it_is_written(fetch, host):
    assert await fetch("/", host) == BODY


async def test_another_host_name_does_not_match(fetch):
    with pytest.raises(ConnectionFailedError, match="Hostname mismatch") as caught:
        await fetch("/", "svc.test.")
    assert not caught.value.sent
