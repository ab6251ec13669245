"""HTTP/1.1 as the built-in server speaks it."""

import contextvars

import pytest
import trio

from tests.support.network import Connection
from tests.support.serving import ask, open_raw, read_until
from tests.support.wires import WireStream
from trio_longpoll._http.machines import server as machine
from trio_longpoll._http.server import ServerSettings, open_http_server

URL = "http://127.0.0.1"


async def echo(exchange):
    body = b""
    while chunk := await exchange.receive_chunk():
        body += chunk
    if exchange.path == b"/fail":
        raise KeyError("a bug")
    if exchange.path == b"/slow":
        await trio.sleep(float(exchange.query))
    host = dict(exchange.headers).get(b"host", b"")
    exchange.start(200, [])
    exchange.write(b"<", host, exchange.path, b" ", body, b">")
    await exchange.finish()


@pytest.fixture
async def server(network):
    async with open_http_server(echo, "127.0.0.1", 80, ServerSettings()) as server:
        yield server


@pytest.mark.parametrize("step", [1, 7, 10_000])
async def test_pipelined_requests_are_answered_in_order_however_they_are_split(server, step):
    data = (
        b"\r\nPOST /a HTTP/1.1\r\nHOST: h \r\nContent-Length: 2\r\n\r\nhi"
        b"POST /b HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: Chunked\r\n\r\n"
        b"1 ;x=y\r\nh\r\n1\r\no\r\n0\r\n"
        b"Host: trailer\r\n\r\n"
        b"POST /c HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
        b"Content-Length: 2\r\n\r\nup"
        b"HEAD /d HTTP/1.1\r\nHost: h\r\n\r\n"
        b"GET http://absolute/e HTTP/1.1\r\nHost: ignored\r\n\r\n"
        b"GET /f HTTP/1.0\r\n\r\n"
    )
    async with open_raw(URL) as link:
        for start in range(0, len(data), step):
            await link.send_all(data[start : start + step])
            await trio.sleep(0.001)
        answers = (await read_until(link)).split(b"HTTP/1.1 200 OK\r\n")[1:]
    assert [answer.partition(b"\r\n\r\n")[2] for answer in answers] == [
        b"8\r\n<h/a hi>\r\n0\r\n\r\n",
        b"8\r\n<h/b ho>\r\n0\r\n\r\n",
        b"8\r\n<h/c up>\r\n0\r\n\r\n",
        b"",
        b"d\r\n<absolute/e >\r\n0\r\n\r\n",
        b"</f >",
    ]


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01\x02\x00", 400),
        (b"GET /a b HTTP/1.1\r\nHost: h\r\n\r\n", 400),
        (
            b"POST / HTTP/1.1\r\nHost: h\r\n"
            b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
            400,
        ),
        (b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
        (b"POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", 501),
        (b"CONNECT localhost:80 HTTP/1.1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (b"GET / HTTP/2.0\r\n\r\n", 505),
        (b"GET / HTTP/1.1\r\nHost: h\r\nX: " + b"x" * 200_000, 431),
        (b"GET /" + b"x" * 200_000, 414),
        (b"BREW / HTTP/1.1\r\nHost: h\r\n\r\n", 501),
        (b"GETTER / HTTP/1.1\r\nHost: h\r\n\r\n", 501),
        (b"PLAY / HTTP/1.1\r\nHost: h\r\n\r\n", 501),
        (b"hello there\r\n", 400),
        (b"GET /fail HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n", 500),
    ],
    ids=lambda each: repr(each)[:50],
)
async def test_what_cannot_be_answered_gets_a_problem_and_a_close(server, data, status):
    async with open_raw(URL, data) as link:
        answer = await read_until(link)
    assert answer.startswith(b"HTTP/1.1 %d " % status)
    assert b"application/problem+json" in answer
    assert trio.current_time() == 0


async def test_an_idle_connection_is_closed_in_silence(server):
    async with open_raw(URL) as link:
        assert await read_until(link) == b""
    assert trio.current_time() == 75


async def test_a_caller_that_leaves_mid_request_leaves_nothing(server):
    async with open_raw(URL, b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n\r\nhalf"):
        await trio.sleep(1)
        assert server.connections == 1
    await trio.sleep(0.001)
    assert server.connections == 0


async def test_leaving_the_block_lets_quick_requests_finish_and_ends_the_rest(network, nursery):
    answers = {}

    async def call(seconds):
        async with open_raw(URL, b"GET /slow?%g HTTP/1.1\r\nHost: h\r\n\r\n" % seconds) as link:
            answers[seconds] = await read_until(link)

    async with open_http_server(echo, "127.0.0.1", 80, ServerSettings()):
        nursery.start_soon(call, 1.5)
        nursery.start_soon(call, 100)
        await trio.sleep(1)
    assert trio.current_time() == 2
    await trio.sleep(1)
    assert (b"200 OK" in answers[1.5], answers[100]) == (True, b"")


GET = b"GET / HTTP/1.1\r\nHost: h\r\n\r\n"


async def test_a_detached_connection_has_no_task_and_counts_until_it_is_closed(network):
    held = []

    async def detach(exchange):
        if exchange.connection.no_room:
            raise exchange.connection.no_room
        exchange.start(200, [], until_close=True)
        await exchange.flush()
        held.append(exchange.connection.take_over(WireStream())[0])

    async with open_http_server(
        detach, "127.0.0.1", 80, ServerSettings(max_connections=1)
    ) as server:
        await trio.sleep(1)
        tasks = trio.lowlevel.current_statistics().tasks_living
        async with open_raw(URL, GET) as link:
            await trio.sleep(1000)
            assert trio.lowlevel.current_statistics().tasks_living == tasks
            async with open_raw(URL, GET) as refused:
                assert (await read_until(refused)).startswith(b"HTTP/1.1 503 ")
            await trio.sleep(1)
            assert server.connections == 1
            held[0].write(b"later")
            held[0].close()
            assert server.connections == 0
            assert (await read_until(link)).endswith(b"\r\n\r\nlater")


@pytest.mark.parametrize("error", [MemoryError, KeyError])
@pytest.mark.parametrize("step", ["recv", "send"])
async def test_an_error_on_one_connection_ends_no_other(network, server, caplog, step, error):
    def fail(*_):
        raise error

    network.on_connect = lambda connection: setattr(connection.server, step, fail)
    async with open_raw(URL, GET) as link:
        assert await read_until(link) == b""
    assert error.__name__ in caplog.text
    assert server.connections == 0
    network.on_connect = None
    assert (await ask(URL, "GET", "/")).status == 200


async def test_a_server_that_had_no_memory_to_accept_goes_on(network, server, monkeypatch):
    def fail():
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(network.acceptors[80], "accept", fail)
    assert [(await ask(URL, "GET", "/")).status for _ in range(2)] == [200, 200]


async def test_a_caller_that_does_not_speak_tls_ends_only_its_own_connection(network, contexts):
    async with open_http_server(echo, "127.0.0.1", 80, ServerSettings(ssl_context=contexts.server)):
        async with open_raw(URL, GET) as link:
            assert b"HTTP" not in await read_until(link)
        async with open_raw(URL) as link:
            secured = trio.SSLStream(link, contexts.client, server_hostname="127.0.0.1")
            await secured.send_all(GET)
            assert b"200 OK" in await secured.receive_some()


async def test_a_crowd_is_accepted_in_bursts(network):
    waiting = []

    async def note(exchange):
        waiting.append(server.connections)
        await trio.sleep_forever()

    async with open_http_server(note, "127.0.0.1", 80, ServerSettings()) as server:
        for _ in range(1000):
            connection = Connection(80, network)
            connection.client.send_nowait(GET)
            network.acceptors[80].waiting.append(connection.server)
        network.acceptors[80].lots[0].unpark_all()
        await trio.sleep(1)
    assert len(waiting) == 1000
    assert 5 < len(set(waiting)) < 50


async def test_a_bug_of_ours_in_reading_a_request_is_not_blamed_on_the_caller(
    server, monkeypatch, caplog
):
    monkeypatch.setattr(machine.Connection, "on_url", lambda self, part: int("a bug"))
    async with open_raw(URL, GET) as link:
        assert await read_until(link) == b""
    assert "a bug" in caplog.text


@pytest.mark.parametrize(("data", "status"), [(GET, 200), (b"", 503)])
async def test_a_full_server_can_word_its_refusal_to_suit_the_request(network, data, status):
    async def refuse(exchange):
        await exchange.respond(200, [], exchange.connection.no_room.body)

    settings = ServerSettings(max_connections=0)
    async with open_http_server(refuse, "127.0.0.1", 80, settings), open_raw(URL, data) as link:
        answer = await read_until(link)
    assert answer.startswith(b"HTTP/1.1 %d " % status)
    assert b"connection: close" in answer and b"max_connections" in answer
    assert trio.current_time() <= 2


@pytest.mark.parametrize(("version", "count"), [(b"1.1", 1), (b"1.0", 0)])
async def test_interim_responses_go_only_where_they_are_understood(network, version, count):
    async def inform(exchange):
        await exchange.inform(102)
        exchange.start(200, [], until_close=True)
        await exchange.inform(102)
        await exchange.finish()

    async with (
        open_http_server(inform, "127.0.0.1", 80, ServerSettings()),
        open_raw(URL, GET.replace(b"1.1", version)) as link,
    ):
        answer = await read_until(link)
    assert answer.startswith(count * b"HTTP/1.1 102 Processing\r\n\r\n" + b"HTTP/1.1 200 ")
    assert answer.count(b" 102 ") == count


async def test_a_large_response_that_never_has_to_wait_still_gives_others_a_turn(network):
    sent_at_turn = []

    async def flood(exchange):
        exchange.start(200, [])
        for _ in range(100):
            exchange.write(bytes(100_000))
            await exchange.flush()

    async with (
        open_http_server(flood, "127.0.0.1", 80, ServerSettings()),
        open_raw(URL, GET) as link,
    ):
        link.incoming.tap = lambda data: b""
        while link.incoming.total < 10_000_000:
            sent_at_turn.append(link.incoming.total)
            await trio.lowlevel.checkpoint()
    assert len(set(sent_at_turn)) >= 4


async def test_a_request_has_the_context_of_its_own_server(network):
    async def tell(exchange):
        await exchange.respond(200, [], name.get())

    name = contextvars.ContextVar("name")
    name.set(b"first")
    async with open_http_server(tell, "127.0.0.1", 80, ServerSettings()):
        name.set(b"second")
        async with open_http_server(tell, "127.0.0.1", 81, ServerSettings()):
            answers = [(await ask(f"{URL}:{port}", "GET", "/")).body for port in (80, 81)]
    assert answers == [b"first", b"second"]
