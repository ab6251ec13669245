"""Telling a caller that has left from one that only sends no more. It takes real sockets."""

import pytest
import trio

from tests.support.serving import read_until
from tests.support.wires import WireStream
from trio_longpoll._http.server import ServerSettings, open_http_server
from trio_longpoll._http.sockets.network import current_network
from trio_longpoll._http.sockets.tls import TLS
from trio_longpoll._http.sockets.wire import Wire


class Handler:
    """Waits for its caller to go, and answers if it is released first."""

    def __init__(self, by_callback):
        self.by_callback = by_callback
        self.called, self.gone = trio.Event(), trio.Event()
        self.waiting = trio.CancelScope()

    async def __call__(self, exchange):
        self.called.set()
        with self.waiting:
            if self.by_callback:
                exchange.on_gone = self.gone.set
                exchange.watch()
                await self.gone.wait()
            else:
                await exchange.wait_gone()
                self.gone.set()
            return
        size = 0
        while chunk := await exchange.receive_chunk():
            size += len(chunk)
        await exchange.respond(200, [], b"%d" % size)


@pytest.fixture(params=["plain", "tls", "plain, by callback", "tls, by callback"])
async def call(request, contexts):
    """A handler, and a connection to its server."""
    handler = Handler("callback" in request.param)
    settings = ServerSettings(ssl_context=contexts.server if "tls" in request.param else None)
    async with open_http_server(handler, "127.0.0.1", 0, settings) as server:
        link = WireStream()
        link.wire = Wire(server.reactor, link)
        connected = await current_network.get().connect("127.0.0.1", server.endpoint.port)
        link.wire.attach(connected, settings.ssl_context and TLS(contexts.client, "127.0.0.1"))
        with link, trio.fail_after(20):
            yield handler, link


def post(size, version=b"1.1"):
    return b"POST / HTTP/%b\r\nHost: h\r\nContent-Length: %d\r\n\r\n" % (version, size)


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
async def test_a_caller_that_half_closes_gets_its_answer(call, version):
    handler, link = call
    await link.send_all(post(2, version) + b"hi")
    await handler.called.wait()
    link.wire.write_end()
    first = await link.receive_some()
    handler.waiting.cancel()
    answer = first + await read_until(link)
    assert answer.startswith(b"HTTP/1.1 200 OK\r\n") and answer.endswith(b"\r\n\r\n2")


@pytest.mark.parametrize("half_closes_first", [False, True])
async def test_a_caller_that_closes_has_gone(call, half_closes_first):
    handler, link = call
    await link.send_all(post(0))
    await handler.called.wait()
    if half_closes_first:
        link.wire.write_end()
        await link.receive_some()
    link.wire.close(cleanly=True)
    await handler.gone.wait()


async def test_a_caller_whose_close_is_stuck_behind_its_unread_body_has_gone(call):
    handler, link = call
    await link.send_all(post(10**9))
    await handler.called.wait()
    link.wire.write(bytes(50_000_000))
    await link.receive_some()  # With nothing left unread, its close sends no reset.
    link.wire.close()
    await handler.gone.wait()


async def test_watching_takes_nothing_of_the_body_and_spoils_no_answer(call, nursery):
    handler, link = call
    await link.send_all(post(1_000_000))
    nursery.start_soon(link.send_all, bytes(1_000_000))
    first = await link.receive_some()
    handler.waiting.cancel()
    answer = first + await read_until(link, b"\r\n\r\n1000000")
    assert answer.startswith(b"HTTP/1.1 200 OK\r\n")
