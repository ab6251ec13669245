"""A replica that answers without reading a request's body, as Python's http.server lets one do."""

from contextlib import asynccontextmanager, suppress

import pytest
import trio

from trio_longpoll._core.tasks.nursery import open_hidden_nursery

from .rig import echo, open_rig, read_response, request

#: The text of a request, as the body of another.
QUOTED = b"GET /quoted HTTP/1.1\r\nHost: h\r\n\r\n"


@asynccontextmanager
async def open_careless_rig(network):
    """Give a rig, and the targets that its replica has taken for requests."""
    targets = []

    async def serve(link):
        data = b""
        with suppress(trio.BrokenResourceError):
            while True:
                while b"\r\n\r\n" not in data:
                    if not (more := await link.receive_some()):
                        return
                    data += more
                head, _, data = data.partition(b"\r\n\r\n")
                if (target := head.split()[1]) != b"/_replica/probe":
                    targets.append(target)
                await trio.sleep(0.1)
                await link.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n" + target[:2])
                if b"connection: close" in head:
                    return  # The link stays open, as if the close were still on its way.

    async def accept():
        while True:
            nursery.start_soon(serve, await acceptor.next())

    acceptor = await network.listen("127.0.0.1", 0)
    async with open_rig(reply_timeout=10) as rig, open_hidden_nursery() as nursery:
        nursery.start_soon(accept)
        await rig.list("a", f"http://127.0.0.1:{acceptor.address[1]}")
        yield rig, targets


@pytest.mark.parametrize(
    ("method", "body"),
    [
        ("GET", b'{"query": 1}'),
        ("DELETE", QUOTED),
        ("POST", QUOTED),
        ("POST", b"\r\n" + QUOTED),
        ("PUT", QUOTED + b" " * 70_000),
    ],
    ids=range(5),
)
async def test_an_unread_body_is_no_request_and_spoils_no_other(network, method, body):
    async with open_careless_rig(network) as (rig, targets):
        assert (await rig.call(method, "/a", body=body)).body == b"/a"
        assert (await rig.call("POST", "/b")).body == b"/b"
    assert targets == [b"/a", b"/b"]


async def test_nor_is_one_that_comes_after_its_head(network):
    body = QUOTED + b" " * 70_000
    head = request("POST", "/a", [f"Content-Length: {len(body)}"])
    async with open_careless_rig(network) as (rig, targets), rig.connect(head) as link:
        await trio.sleep(0.05)
        await link.send_all(body)
        assert (await read_response(link)).body == b"/a"
        await trio.sleep(1)
    assert targets == [b"/a"]


async def test_usual_bodies_share_a_connection(network):
    async with open_rig(echo) as rig:
        await rig.call()
        before = len(network.attempts)
        for body in (
            b'{"a": "GET / HTTP/1.1"}',
            b"Once upon a time",
            b"[%b]" % (b" " * 70_000),
        ) * 2:
            assert (await rig.call("POST", "/", body=body)).body == body
            assert not rig.last.all("connection")
        ports = [port for _, port in network.attempts[before:]]
    assert ports == [rig.gateway.port] * 6
