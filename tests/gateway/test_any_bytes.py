"""However bytes are cut up and wherever a peer stops, a caller gets its answer or a clean error."""

import random
from contextlib import suppress

import h11
import pytest
import trio

from .rig import chunked, open_rig, read_all, read_response, request

BODY = bytes(range(256)) * 2
IN_CHUNKS = chunked(BODY[:1], BODY[1:300], BODY[300:], b"")
REQUESTS = [
    request("POST", body=BODY),
    request("POST", headers=["Expect: 100-continue"], body=BODY),
    request("PUT", headers=["Transfer-Encoding: chunked"]) + IN_CHUNKS,
    request("POST", headers=["Connection: Upgrade, close", "Upgrade: h2c"], body=BODY),
]
RESPONSES = [
    b"HTTP/1.1 200 OK\r\nContent-Length: 512\r\n\r\n" + BODY,
    b"HTTP/1.1 200 OK\r\nX: a\r\n b\r\nContent-Length: 512\r\nContent-Length: 512\r\n\r\n" + BODY,
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + IN_CHUNKS,
    b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.0 200 OK\r\nContent-Length: 512\r\n\r\n" + BODY,
]
ENDINGS = ["closes", "resets", "stands still"]


async def in_pieces(chance, data):
    while data:
        size = chance.choice([1, 2, 7, 50, 1000])
        yield data[:size]
        data = data[size:]
        if chance.random() < 0.7:
            await trio.sleep(0.001)


@pytest.mark.parametrize("who_stops", ["no one", "the caller", "the replica"])
@pytest.mark.parametrize("seed", range(10))
async def test_a_caller_gets_the_whole_answer_or_none_and_nothing_is_left(network, seed, who_stops):
    chance, bodies = random.Random(seed), []

    def cut_short(data, by):
        return data[: chance.randrange(len(data))] if by == who_stops else data

    async def replica(exchange):
        bodies.append(await read_all(exchange))
        async for piece in in_pieces(chance, cut_short(chance.choice(RESPONSES), "the replica")):
            exchange.connection.wire.write(piece)
        if who_stops != "the replica" or ending == "stands still":
            exchange.on_change = lambda: None
            await trio.sleep(1000)

    async def call(link):
        data = cut_short(chance.choice(REQUESTS), "the caller")
        async for piece in in_pieces(chance, data):
            await link.send_all(piece)
        if who_stops == "the caller" and ending != "stands still":
            await (link.send_eof() if ending == "closes" else link.aclose())
        with suppress(h11.RemoteProtocolError, trio.ClosedResourceError):
            return await read_response(link)

    async with open_rig(replica, report=False) as rig:
        for _ in range(10):
            ending = chance.choice(ENDINGS)
            async with rig.connect() as link:
                response = await call(link)
            if who_stops == "no one":
                assert (response.status, response.body) == (200, BODY)
            else:
                assert response is None or response.status in (408, 502, 503, 504)
            await trio.sleep(1100)
            assert rig.statistics.in_flight == rig.statistics.queued == rig.running == 0
            assert not network.connections(int(rig.gateway.url.rpartition(":")[2]))
    assert bodies == [BODY] * len(bodies) and bool(bodies) == (who_stops != "the caller")
    assert not network.sockets
