"""A head that the gateway has seen before is not parsed again, and nothing else changes."""

import pytest
import trio

from tests.support.serving import read_until
from trio_longpoll._http.machines.client import Client
from trio_longpoll._http.machines.server import Connection

from .rig import chunked, echo, in_turn, open_rig, read_all, read_response, request

pytestmark = pytest.mark.usefixtures("network")


def answering(data):
    async def handler(exchange):
        await read_all(exchange)
        exchange.started = exchange.finished = True
        exchange.connection.wire.write(data)
        exchange.connection.go_on()

    return handler


async def test_heads_that_differ_only_in_their_length_are_parsed_once(monkeypatch):
    parsed = []
    for machine in Connection, Client:

        def count(self, parse=machine.on_headers_complete):
            parsed.append(self)
            parse(self)

        monkeypatch.setattr(machine, "on_headers_complete", count)

    async def dated_echo(exchange):
        await exchange.respond(200, [(b"date", b"today")], await read_all(exchange))

    async with open_rig(dated_echo) as rig, rig.connect() as link:
        for size in 1, 7, 1000, 10, 0:
            parsed.clear()
            await link.send_all(request("POST", body=b"{" * size))
            assert (await read_response(link)).body == b"{" * size
            assert rig.last.all("content-length") == [str(size)]
            assert len(parsed) == 1 or size == 1  # The replica's own parser.


@pytest.mark.parametrize(
    ("data", "bodies"),
    [
        (request("POST", body=b"{}") + request("POST", body=b"{1}"), [b"{}", b"{1}"]),
        (request("POST", body=b"{}") + b"\r\n", [b"{}"]),
        (request("GET") + request("GET"), [b"", b""]),
        (request("POST", headers=["X-Length: 2"], body=b"{123}")[:-3], []),
        (request("POST", headers=["X-Length: 5"], body=b"{123}"), [b"{123}"]),
    ],
)
async def test_a_known_head_does_not_move_the_end_of_a_request(data, bodies):
    async with open_rig(echo) as rig:
        for known in request("GET"), request("POST", body=b"{}"):
            await rig.send(known)
        await rig.call("POST", headers=["X-Length: 5"], body=b"{123}")
        await rig.call("POST", headers=["X-Length: 2"], body=b"{}")
        rig.seen.clear()
        async with rig.connect(data) as link:
            await trio.sleep(1)
            await link.send_eof()
            answers = (await read_until(link)).split(b"HTTP/1.1 200")[1:]
    assert [each.partition(b"\r\n\r\n")[2] for each in answers] == bodies
    assert len(rig.seen) == len(bodies)


async def test_a_known_response_is_not_taken_for_whole_when_it_is_cut_or_answers_a_head():
    whole = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
    handlers = [answering(each) for each in (whole, whole, whole[:-2], whole[:-1])]
    async with open_rig(in_turn(*handlers), reply_timeout=5, stall_timeout=5) as rig:
        for _ in range(2):
            assert (await rig.call()).body == b"ok"
        assert (await rig.call("HEAD")).all("content-length") == ["2"]
        async with rig.connect(request()) as link:
            answer = await read_until(link)
        assert b"content-length: 2\r\n" in answer and answer.endswith(b"\r\n\r\no")


async def test_a_head_that_was_refused_is_refused_each_time():
    async with open_rig(echo, api_keys=["right"]) as rig:
        for key, status in [("right", 200), ("wrong", 401)] * 2:
            assert (await rig.call(headers=[f"Authorization: Bearer {key}"])).status == status


@pytest.mark.parametrize("size", [1, 2, 5, 9, 14, 1000])
async def test_chunks_that_are_passed_on_unparsed_make_the_same_body_however_they_are_cut(size):
    parts = [b"data: 1\n\n", b"4\r\nab\n\n\r\n", b"x", b"3\r\nab\n", b"\n", b"0\r\n\r\n"] * 2

    async def stream(exchange):
        wire = exchange.connection.wire
        wire.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for chunk in [*map(chunked, parts), b"0\r\nTrailer: 3\r\n\r\n"]:
            head, content = chunk.split(b"\n", 1)  # A part may look like a chunk by itself.
            for piece in (
                [chunk] if size == 1000 else [head + b"\n", content[:size], content[size:]]
            ):
                await trio.sleep(0.01)
                wire.write(piece)
        await exchange.wait_gone()

    async with open_rig(stream) as rig:
        assert (await rig.call()).body == b"".join(parts)
