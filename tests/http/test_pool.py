"""HTTP/1.1 as the pool speaks it, against scripted answers."""

import pytest
import trio

from trio_longpoll._http.endpoint import Endpoint
from trio_longpoll._http.pool import ConnectionFailedError, Pool, ResponseTooLargeError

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
            nursery.start_soon(answer, await acceptor.accept())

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
