"""HTTP/1.1 as the pool speaks it, against scripted answers."""

from contextlib import closing
from itertools import pairwise

import pytest
import trio

from trio_longpoll._http.machines.client import Client
from trio_longpoll._http.messages.endpoint import Endpoint
from trio_longpoll._http.messages.heads import end_to_end
from trio_longpoll._http.pool import ConnectionFailedError, Pool, ResponseTooLargeError
from trio_longpoll._http.server import ServerSettings, open_http_server

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"


@pytest.fixture
async def script(network, nursery):
    """A list of answers. A connection closes after one that is followed by None."""
    answers = []
    acceptor = await network.listen("127.0.0.1", 80)

    async def answer(link):
        async with link:
            while await link.receive_some():
                await link.send_all(answers.pop(0))
                if answers[:1] == [None]:
                    answers.pop(0)
                    return

    async def accept():
        while True:
            nursery.start_soon(answer, await acceptor.next())

    nursery.start_soon(accept)
    return answers


@pytest.fixture
async def pool(network):
    pool = Pool(Endpoint.parse("http://127.0.0.1"))
    yield pool
    pool.close()


async def fetch(pool, method="GET", limit=100):
    with await pool.send(method, "/") as response:
        return response.status, await response.read(limit)


@pytest.mark.parametrize(
    ("method", "answers", "expected", "connections"),
    [
        ("GET", [b"HTTP/1.1 103 Hints\r\nLink: x\r\n\r\n" + OK], (200, b"hi"), 1),
        ("GET", [OK.replace(b"OK", b"OK\r\nContent-Length: 2")], (200, b"hi"), 1),
        ("GET", [b"HTTP/1.1 204 None\r\n\r\n"], (204, b""), 1),
        ("HEAD", [OK[:-2]], (200, b""), 1),
        ("HEAD", [OK], (200, b""), 2),
        ("GET", [b"HTTP/1.0 200 OK\r\n\r\nto the end", None], (200, b"to the end"), 2),
        ("GET", [OK + OK], (200, b"hi"), 2),
        ("GET", [OK, None], (200, b"hi"), 2),
    ],
)
async def test_a_connection_is_used_again_only_if_it_is_clean(
    network, script, pool, method, answers, expected, connections
):
    script += [*answers, OK]
    assert await fetch(pool, method) == expected
    await trio.sleep(1)
    assert await fetch(pool) == (200, b"hi")
    assert len(network.attempts) == connections


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        OK[:-1],
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n",
        b"SSH-2.0\r\n",
        b"HTTP/1.1 200 OK\r\nX: " + b"x" * 200_000,
    ],
    ids=lambda each: repr(each)[:30],
)
async def test_a_broken_answer_is_a_failure_of_a_request_that_was_sent(script, pool, answer):
    script += [answer, None]
    with pytest.raises(ConnectionFailedError) as caught:
        await fetch(pool)
    assert caught.value.sent


async def test_a_long_body_is_refused(script, pool):
    script.append(OK)
    with pytest.raises(ResponseTooLargeError):
        await fetch(pool, limit=1)


async def test_a_connection_idle_for_long_is_not_used(network, script, pool):
    script += [OK, OK]
    await fetch(pool)
    await trio.sleep(31)
    await fetch(pool)
    assert len(network.attempts) == 2


@pytest.mark.parametrize(
    ("target", "headers"), [("/a b", []), ("/", [(b"x", b"1\r\ny: 2")]), ("/", [(b"x y", b"1")])]
)
async def test_nothing_is_sent_that_could_split_a_request(network, pool, target, headers):
    with pytest.raises(ValueError, match=r"ASCII|forbidden"):
        await pool.send("GET", target, headers)
    assert not network.attempts


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize("before", [b"", b"HTTP/1.1 103 Hints\r\n\r\n"])
@pytest.mark.parametrize("step", [1, 1000])
async def test_a_folded_header_is_unfolded(network, nursery, pool, before, step):
    answer = before + b"HTTP/1.1 200 OK\r\nA: 1\r\nX: a\r\n b\r\nContent-Length: 2\r\n\r\nhi"
    acceptor = await network.listen("127.0.0.1", 80)

    async def drip():
        link = await acceptor.next()
        while await link.receive_some():
            for start in range(0, len(answer), step):
                await trio.sleep(0.001)
                await link.send_all(answer[start : start + step])

    nursery.start_soon(drip)
    for _ in range(2):
        with await pool.send("GET", "/") as response:
            assert response.headers == [(b"a", b"1"), (b"x", b"a b"), (b"content-length", b"2")]
            assert await response.read(100) == b"hi"
    assert len(network.attempts) == 1


@pytest.mark.parametrize("line", [b"Y: a\x00b", b"Y: a\rb", b"Content-Length : 1"])
async def test_a_fold_excuses_nothing_else_in_its_head(script, pool, line):
    script += [b"HTTP/1.1 200 OK\r\nX: a\r\n b\r\n%b\r\n\r\nhi" % line, None]
    with pytest.raises(ConnectionFailedError, match="not HTTP"):
        await fetch(pool)


async def test_space_may_come_before_a_chunk_extension(script, pool):
    script.append(CHUNKED + b"2 \t;a=b\r\nhi\r\n0\r\n\r\n")
    assert await fetch(pool) == (200, b"hi")


async def test_idle_connections_are_closed_though_no_further_call_comes(
    network, script, pool, nursery
):
    nursery.start_soon(pool.reactor.run)
    for _ in range(2):
        script += [OK, OK]
        with await pool.send("GET", "/"):
            await fetch(pool)
            await trio.sleep(10)
        await trio.sleep(19)
        assert len(network.connections()) == 2
        await trio.sleep(2)
        assert len(network.connections()) == 1
        await trio.sleep(10)
        assert not network.connections()


async def test_steady_calls_follow_a_host_name_that_moves(network, monkeypatch):
    ports = {"replica.test": 81}
    connect = network.connect
    monkeypatch.setattr(network, "connect", lambda host, port: connect(host, ports[host]))

    def serve(name, port):
        return open_http_server(
            lambda each: each.respond(200, [], name), "::1", port, ServerSettings()
        )

    async with serve(b"old", 81), serve(b"new", 82):
        with closing(Pool(Endpoint.parse("http://replica.test"))) as pool:
            answers = []
            for _ in range(300):
                answers.append((await fetch(pool))[1])
                ports["replica.test"] = 82
                await trio.sleep(1)
    assert set(answers[125:]) == {b"new"}
    assert len(network.attempts) <= 3


async def test_progress_is_reported_both_ways_and_only_to_the_request_that_asked(network, pool):
    async def slow(exchange):
        while await exchange.receive_chunk():  # noqa: ASYNC110
            await trio.sleep(1)
        for _ in range(3):
            await exchange.inform(102)
            await trio.sleep(5)
        await exchange.respond(200, [])

    times = [0]
    async with open_http_server(slow, "127.0.0.1", 80, ServerSettings()):
        connection = await pool.connect()
        connection.on_progress = lambda: times.append(trio.current_time())
        body = bytes(3_000_000)
        with await connection.exchange(pool.encode_head("PUT", "/", [], len(body)), body):
            assert times[-1] == trio.current_time() > 30
        assert max(later - earlier for earlier, later in pairwise(times)) <= 6
        count = len(times)
        await fetch(pool)
    assert len(times) == count


async def test_a_bug_of_ours_in_reading_a_response_is_logged_as_one(
    script, pool, monkeypatch, caplog
):
    monkeypatch.setattr(Client, "on_header", lambda *_: int("a bug"))
    script.append(OK)
    with pytest.raises(ConnectionFailedError, match="HttpParserCallbackError"):
        await fetch(pool)
    assert "a bug" in caplog.text


@pytest.mark.parametrize(
    ("options", "kept"),
    [([b"keep-alive"], [b"a", b"b"]), ([b"keep-alive", b"A"], [b"b"]), ([b"a ,\tb"], [])],
)
def test_headers_that_any_connection_header_names_are_not_passed_on(options, kept):
    headers = [(b"a", b"1"), *((b"connection", each) for each in options), (b"b", b"2")]
    assert [name for name, _ in end_to_end(headers)] == kept
