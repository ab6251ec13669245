"""What a proxy needs of both ends: framing that leaves no doubt, upgrades, and departures."""

from contextlib import AsyncExitStack, asynccontextmanager, closing

import pytest
import trio

from tests.support.serving import open_raw, read_until
from tests.support.wires import switch
from trio_longpoll._gateway.headers import response_lines
from trio_longpoll._http.messages.endpoint import Endpoint
from trio_longpoll._http.pool import ConnectionFailedError, Pool
from trio_longpoll._http.server import ServerSettings, open_http_server

URL = "http://127.0.0.1"
GET = b"GET / HTTP/1.1\r\nHost: h\r\n\r\n"
OFFER = b"GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: chat\r\n\r\n"
SWITCH = b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: chat\r\n\r\n"


@asynccontextmanager
async def serving(handler):
    async with open_http_server(handler, "127.0.0.1", 80, ServerSettings()):
        with closing(Pool(Endpoint.parse(URL))) as pool:
            yield pool


async def count(exchange):
    size = 0
    while chunk := await exchange.receive_chunk():
        size += len(chunk)
    await exchange.respond(200, [], b"%d" % size)


async def answered_with(network, answer):
    acceptor = await network.listen("127.0.0.1", 80)
    connection = await Pool(Endpoint.parse(URL)).connect()
    link = await acceptor.next()
    await link.send_all(answer)
    await link.send_eof()
    return await connection.exchange(GET, b"")


async def test_a_connection_whose_body_is_unfinished_is_not_used_again(network):
    acceptor = await network.listen("127.0.0.1", 80)
    pool = Pool(Endpoint.parse(URL))
    with await pool.connect() as connection:
        connection.begin(pool.encode_head("PUT", "/", [], 9), chunked=False)
        await (await acceptor.next()).send_all(b"HTTP/1.1 204 Enough\r\n\r\n")
        await connection.receive_head()
    assert network.connections()[0].client.closed


async def test_a_handler_takes_over_with_what_came_after_the_offer(network):
    async def accept(exchange):
        exchange.on_gone = pytest.fail
        exchange.watch()
        await trio.sleep(1)
        with switch(exchange, exchange.head.upgrade) as link:
            await link.send_all(await link.receive_some() + await link.receive_some())

    async with serving(accept), open_raw(URL, OFFER + b"\x00one") as link:
        await trio.sleep(0.5)
        await link.send_all(b"\x00two")
        assert (await read_until(link, b"\r\n\r\n")).endswith(b"upgrade: chat\r\n\r\n")
        await link.send_all(b"\x00three")
        assert await read_until(link) == b"\x00one\x00two\x00three"


async def test_requests_after_a_declined_offer_are_answered(network):
    async with serving(count), open_raw(URL, OFFER + OFFER + GET) as link:
        await link.send_eof()
        assert (await read_until(link)).count(b" 200 OK") == 3


@pytest.mark.parametrize(
    "answer",
    [
        SWITCH,
        b"HTTP/1.1 101 Switching\r\n\r\nHTTP/1.1 204 None\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nhi",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1, 2\r\n\r\nhi",
        b"HTTP/1.1 200 OK\r\nContent-Length: +2\r\n\r\nhi",
        b"HTTP/1.1 200 OK\r\nContent-Length : 1\r\n\r\nhi",
        b"HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked, gzip\r\n\r\n0\r\n\r\n",
    ],
)
async def test_a_response_with_ambiguous_framing_is_not_passed_on(network, answer):
    with pytest.raises(ConnectionFailedError):
        response_lines(await answered_with(network, answer))


@pytest.mark.parametrize(
    "head",
    [
        b"HTTP/1.0\r\nTransfer-Encoding: chunked",
        b"HTTP/1.1\r\nTransfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        b"HTTP/1.1\r\nTransfer-Encoding: chunked\r\nTransfer-Encoding: gzip",
        b"HTTP/1.1\r\nTransfer-Encoding: chunked\r\nContent-Length: 5",
        b"HTTP/1.1\r\nTransfer-Encoding:\r\nContent-Length: 5",
        b"HTTP/1.1\r\nTransfer-Encoding : chunked",
        b"HTTP/1.1\r\nContent-Length: 5, 5",
        b"HTTP/1.1\r\nContent-Length: +5",
        b"HTTP/1.1\r\nContent-Length:",
    ],
)
async def test_a_request_with_ambiguous_framing_reaches_no_handler(network, head):
    data = b"POST / %b\r\nHost: h\r\n\r\n0\r\n\r\n" % head
    async with serving(count), open_raw(URL, data + GET) as link:
        answer = await read_until(link)
    assert answer[9:12] in (b"400", b"501") and b" 200 OK" not in answer


@pytest.mark.parametrize("data", [GET, b"PUT / HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n\r\n"])
@pytest.mark.parametrize("stays", [0.001, 5])
async def test_a_handler_hears_that_its_caller_has_left(network, data, stays):
    gone = trio.Event()

    async def wait(exchange):
        exchange.on_gone = gone.set
        exchange.watch()
        await gone.wait()

    async with serving(wait):
        async with open_raw(URL, data):
            await trio.sleep(stays)
            assert not gone.is_set()
        with trio.fail_after(0.3):
            await gone.wait()


async def test_a_quiet_caller_is_watched_without_a_task(network):
    async def hang(exchange):
        await exchange.wait_gone()

    async def tasks_after_a_call(stack):
        await stack.enter_async_context(open_raw(URL, GET))
        await trio.sleep(1)
        return trio.lowlevel.current_statistics().tasks_living

    async with serving(hang):
        async with AsyncExitStack() as stack:
            counts = [await tasks_after_a_call(stack) for _ in range(3)]
        await trio.sleep(1)
        assert counts == [counts[0], counts[0] + 1, counts[0] + 2]
        assert not network.connections()


async def test_a_watch_ends_with_its_request_and_loses_none_of_the_next(network):
    async def slow(exchange):
        exchange.on_gone = pytest.fail
        exchange.watch()
        await trio.sleep(0.5)
        await count(exchange)

    async with serving(slow):
        async with open_raw(URL) as link:
            for _ in range(50):  # Each arrives at the very moment that the one before is answered.
                await link.send_all(GET)
                await trio.sleep(0.5)
            await trio.sleep(10)
            assert link.receive_nowait().count(b" 200 OK") == 50
        await trio.sleep(10)


async def test_a_response_that_starts_after_the_server_has_stopped_announces_the_close(network):
    async def stop_first(exchange):
        server.stop()
        await count(exchange)

    async with (
        open_http_server(stop_first, "127.0.0.1", 80, ServerSettings()) as server,
        open_raw(URL, GET) as link,
    ):
        assert b"connection: close" in await read_until(link)


async def test_a_pool_reaches_an_address_under_its_servers_name(network, contexts):
    async def tell_host(exchange):
        await exchange.respond(200, [], dict(exchange.headers)[b"host"])

    endpoint = Endpoint.parse("https://127.0.0.2:81")
    async with open_http_server(
        tell_host, "127.0.0.2", 81, ServerSettings(ssl_context=contexts.server)
    ):
        pool = Pool(endpoint, contexts.client, server_name="state.svc.test")
        with closing(pool), await pool.send("GET", "/") as response:
            assert await response.read(100) == b"state.svc.test:81"
