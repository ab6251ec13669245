"""httpx on a router: the rules on a virtual clock, and then each face on real sockets."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from queue import Queue

import httpx
import httpx2
import openai
import pytest
import trio

from tests.gateway.rig import read_all
from tests.support.programs import ROOT
from tests.test_docs import blocks
from trio_longpoll import Hedge, aio, blocking, open_router
from trio_longpoll._http.server import ServerSettings, open_http_server
from trio_longpoll.httpx import RouterTransport
from trio_longpoll.transports.http import HTTPTransport, _upload

# httpx does not close the generators around a body that is not sent whole.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator:ResourceWarning")


async def send(exchange, part):
    exchange.write(part)
    await exchange.flush()


async def echo(exchange):
    """Send each part of the body back as it comes."""
    exchange.start(200, [])
    while part := await exchange.receive_chunk():
        await send(exchange, part)
    await exchange.finish()


def saying(text, status=200):
    async def answer(exchange):
        await exchange.respond(status, [], text.encode() + await read_all(exchange))

    return answer


async def hang(exchange):
    await trio.sleep_forever()


async def die(exchange):
    await read_all(exchange)


async def refuse(exchange):
    await exchange.receive_chunk()
    report = exchange.named[b"replica-token"] + b" busy 1"
    await exchange.respond(503, [(b"replica-report", report)], b"")


@pytest.fixture
def serve(host):
    @asynccontextmanager
    async def serve(*handlers, **fields):
        async with AsyncExitStack() as stack:
            for id, handler in zip("ab", handlers, strict=False):
                opening = open_http_server(handler, "127.0.0.1", 0, ServerSettings(grace=0))
                server = await stack.enter_async_context(opening)
                record = {"address": server.url, "models": [id], **fields}
                await host.publish({f"replicas/s/{id}": record})
            yield

    return serve


@pytest.fixture
def open_http(network, host, serve):
    """Gives a client, whose requests prefer the first of the replicas, and its router."""

    @asynccontextmanager
    async def open_http(*handlers, **options):
        async with (
            serve(*handlers, max_ongoing_requests=1),
            open_router(host, "s", HTTPTransport(), **options) as router,
            httpx.AsyncClient(
                transport=RouterTransport(router, model="a"), base_url="http://s"
            ) as http,
        ):
            yield http, router
            assert router.statistics().in_flight == 0

    return open_http


async def parts(*values, pause=0):
    for value in values:
        await trio.sleep(pause)
        if isinstance(value, Exception):
            raise value
        yield value


async def test_a_request_arrives_as_it_was_made_and_extensions_choose_its_replica(open_http):
    async def describe(exchange):
        await exchange.respond(201, [(b"seen", exchange.target + exchange.named[b"host"])], b"")

    async with open_http(saying("a"), describe) as (http, _):
        assert (await http.post("/", content=b"!")).text == "a!"
        response = await http.get("/é", params={"q": "a&b"}, extensions={"model": "b"})
        assert (response.status_code, response.headers["seen"]) == (201, "/%C3%A9?q=a%26bs")
        assert response.extensions["replica"].id == "b"
        for content in (b"", parts(b"x")):
            with pytest.raises(TypeError, match="key must be a string"):
                await http.post("/", content=content, extensions={"key": 1})


@pytest.mark.parametrize("first", [die, saying("full", 429)])
async def test_only_an_idempotent_request_is_sent_again(open_http, first):
    async with open_http(first, saying("b")) as (http, _):
        assert (await http.get("/")).text == "b"
    async with open_http(first, saying("b")) as (http, _):
        assert (await http.post("/", extensions={"idempotent": True})).text == "b"
    async with open_http(die, saying("b")) as (http, _):
        with pytest.raises(httpx.ReadError):
            await http.post("/")


async def test_a_slow_request_is_hedged(open_http):
    async def usually_quick(exchange):
        await trio.sleep(1000 if exchange.path == b"/slow" else 0.1)
        await exchange.respond(200, [], b"a")

    async with open_http(usually_quick, saying("b"), hedge=Hedge()) as (http, router):
        for _ in range(200):
            await http.get("/")
        assert (await http.get("/slow")).text == "b" and router.statistics().hedges


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_read_timeout_bounds_the_queue_the_head_and_each_part(open_http, streamed):
    async def trickle(exchange):
        await read_all(exchange)
        if exchange.path == b"/head":
            await trio.sleep_forever()
        exchange.start(200, [])
        for pause in (4, 4, 4, 1000):
            await send(exchange, b".")
            await trio.sleep(pause)

    async def times_out(call):
        start = trio.current_time()
        with pytest.raises(httpx.ReadTimeout):
            await call
        return round(trio.current_time() - start)

    def post(path):
        return http.post(path, content=parts(b"x") if streamed else b"x")

    async with open_http(trickle) as (http, router):
        assert await times_out(post("/body")) == 17
        async with router.reserve():
            assert await times_out(post("/body")) == 5
        assert await times_out(post("/head")) == 5


async def test_the_routers_refusals_are_errors_of_httpx(open_http, host):
    async with open_http(max_queued_requests=1) as (http, router):
        with pytest.raises(httpx.ConnectError) as caught:
            await http.get("/", timeout=None)
        assert caught.value.request.url == "http://s/"
    async with open_http(saying("a"), max_queued_requests=0) as (http, router), router.reserve():
        with pytest.raises(httpx.PoolTimeout):
            await http.get("/")


async def test_a_response_that_breaks_off_is_an_error(open_http):
    async def break_off(exchange):
        exchange.start(200, [])
        await send(exchange, b"half")

    async with open_http(break_off) as (http, _):
        with pytest.raises(httpx.ReadError):
            await http.get("/")


async def test_a_slow_upload_passes_no_timeout_and_is_not_held_against_its_replica(open_http):
    async with open_http(saying("a"), saying("b"), attempt_timeout=1) as (http, router):
        assert (await http.post("/", content=parts(b"x", b"", b"y", pause=60))).text == "axy"
        for _ in range(20):
            with trio.move_on_after(60):
                await http.post("/", content=parts(b"x", pause=100))
            with pytest.raises(FileNotFoundError):
                await http.post("/", content=parts(b"x", FileNotFoundError(), pause=1))
            await http.get("/", extensions={"model": "b"})
        assert router.statistics().ejections == 0


async def test_a_refused_upload_goes_elsewhere_while_its_start_is_kept(open_http, monkeypatch):
    async with open_http(refuse, saying("b")) as (http, _):
        assert (await http.post("/", content=parts(b"x", b"y", pause=1))).text == "bxy"
    monkeypatch.setattr(_upload, "REPLAY_BYTES", 1)
    async with open_http(refuse, saying("b")) as (http, _):
        with pytest.raises(httpx.WriteError, match="cannot be sent again"):
            await http.post("/", content=parts(b"xx", b"y", pause=1))


@pytest.mark.parametrize("size", [99_999, 100_001])
async def test_an_upload_must_be_of_its_stated_length(open_http, size):
    stated = {"content-length": "100000"}
    async with open_http(saying("")) as (http, _):
        with pytest.raises(httpx.WriteError, match="100000 bytes"):
            await http.post("/", content=parts(b"x" * size), headers=stated)
        assert (
            len((await http.post("/", content=parts(b"x" * 100_000), headers=stated)).text) == 1e5
        )


async def test_an_upload_goes_no_faster_than_it_is_taken_and_ends_at_an_early_answer(open_http):
    async def endless():
        nonlocal made
        while True:
            made += 1
            yield bytes(2**20)

    async def too_large(exchange):
        await exchange.respond(413, [], b"too large")

    made = 0
    async with open_http(hang, too_large) as (http, _):
        with pytest.raises(httpx.WriteTimeout):
            await http.post("/", content=endless())
        assert made < 10
        response = await http.post("/", content=endless(), extensions={"model": "b"})
        assert response.text == "too large"


async def test_closing_the_router_ends_an_upload(network, host, serve, nursery):
    async def post():
        with pytest.raises(httpx.ReadError, match="closed"):
            await http.post("http://s", content=parts(b"x", b"y", pause=100), timeout=None)
        ended.set()

    ended = trio.Event()
    async with serve(saying("a")):
        async with open_router(host, "s", HTTPTransport()) as router:
            http = httpx.AsyncClient(transport=RouterTransport(router))
            nursery.start_soon(post)
            await trio.sleep(150)
        with trio.fail_after(1):
            await ended.wait()


async def converse(library, router, channel):
    """Send each part only once the last has come back, and then fail with an error of our own."""

    async def body():
        for part in (b"one", b"two"):
            yield part
            assert await channel[1]() == part
        raise KeyError

    async with library.AsyncClient(transport=RouterTransport(router)) as http:
        assert (await http.post("http://s", files={"f": bytes(10**6)})).content.count(0) == 10**6
        async with http.stream("POST", "http://s", content=body(), timeout=60) as response:
            with pytest.raises(KeyError):  # noqa: PT012
                async for part in response.aiter_raw():
                    channel[0](part)
        with pytest.raises(library.ReadTimeout):
            await http.get("http://s", timeout=0)
    assert router.statistics().in_flight == 0


@pytest.mark.parametrize("library", [httpx, httpx2])
async def test_bodies_stream_both_ways_on_trio(host, serve, library):
    sender, receiver = trio.open_memory_channel(1)
    async with serve(echo), open_router(host, "s", HTTPTransport()) as router:
        await converse(library, router, (sender.send_nowait, receiver.receive))


@pytest.mark.parametrize("library", [httpx, httpx2])
async def test_bodies_stream_both_ways_on_asyncio(server, serve, library):
    async def main():
        queue = asyncio.Queue()
        async with (
            aio.open_client(server.url) as client,
            aio.open_router(client, "s", HTTPTransport()) as router,
        ):
            await converse(library, router, (queue.put_nowait, queue.get))

    async with serve(echo):
        await trio.to_thread.run_sync(asyncio.run, main())


@pytest.mark.parametrize("library", [httpx, httpx2])
async def test_bodies_stream_both_ways_on_threads(server, serve, library):
    def body():
        for part in (b"one", b"two"):
            yield part
            assert heard.get() == part

    def main():
        with (
            blocking.open_client(server.url) as client,
            blocking.open_router(client, "s", HTTPTransport()) as router,
            library.Client(transport=RouterTransport(router), timeout=60) as http,
        ):
            with http.stream("POST", "http://s", content=body()) as response:
                assert [heard.put(part) or part for part in response.iter_raw()] == [b"one", b"two"]
            with pytest.raises(library.ReadTimeout):
                http.get("http://s", timeout=0)
            assert router.statistics().in_flight == 0

    heard = Queue()
    async with serve(echo):
        await trio.to_thread.run_sync(main)


async def test_the_manuals_openai_client_streams_from_the_replica_with_its_model(server, serve):
    def engine(name):
        async def answer(exchange):
            await read_all(exchange)
            exchange.start(200, [(b"content-type", b"text/event-stream")])
            for word in ("from", name):
                event = json.dumps({"choices": [{"index": 0, "delta": {"content": word}}]})
                await send(exchange, f"data: {event}\n\n".encode())
            await exchange.finish()

        return answer

    def main():
        with (
            blocking.open_client(server.url) as client,
            blocking.open_router(client, "s", HTTPTransport()) as router,
            names["open_openai"](router) as api,
        ):
            for model in "abab":
                stream = api.chat.completions.create(model=model, messages=[], stream=True)
                assert [each.choices[0].delta.content for each in stream] == ["from", model]
            assert router.statistics().in_flight == 0

    names = {"json": json, "httpx": httpx, "openai": openai, "RouterTransport": RouterTransport}
    exec(blocks(ROOT / "docs" / "httpx.md", "python")[1], names)
    async with serve(engine("a"), engine("b")):
        await trio.to_thread.run_sync(main)


async def test_mistakes_in_setting_it_up_are_named(host):
    async with open_router(host, "s", HTTPTransport()) as router:
        with pytest.raises(TypeError, match="open_router"):
            RouterTransport(host)
        with pytest.raises(TypeError, match="'timeout'"):
            RouterTransport(router, timeout=1)
        with pytest.raises(TypeError, match="blocking"):
            httpx.Client(transport=RouterTransport(router)).get("http://s")
