"""Whatever comes in, the outcome is a clean error: never a crash, a 500 or a hang."""

import json
import re
from contextlib import suppress

import trio
from hypothesis import example, given
from hypothesis import strategies as st
from trio.testing import MockClock

from tests.client.cache_files import state_in, with_checksum
from tests.support.batches import values
from tests.support.memory import living_tasks
from tests.support.network import MemoryNetwork
from tests.support.serving import ask, open_raw, read_until
from trio_longpoll import LimitError, LongPollError, open_client, open_host, open_server
from trio_longpoll._core.state.snapshots import format_id, parse_id
from trio_longpoll._http.messages.endpoint import Endpoint
from trio_longpoll._http.pool import ConnectionFailedError, Pool
from trio_longpoll._http.server import ServerSettings, open_http_server
from trio_longpoll._routing.replica import from_record, to_record
from trio_longpoll._wire.events import EventParser

FEED = "f" * 16

keys = st.sampled_from(["a", "p/", "p/1", "p/2", "", "\ud800", "\n"]) | st.text(max_size=4)
good_ids = st.builds(format_id, st.sampled_from("xy"), st.integers(0, 4))
ids = good_ids | st.text('xy-09\u0663\n"', max_size=24) | st.text()
scalars = st.none() | st.booleans() | st.integers() | st.floats() | keys | st.just(10**400)
anything = st.recursive(
    scalars, lambda each: st.lists(each) | st.dictionaries(keys, each), max_leaves=5
)


def mostly(usual, rare=anything):
    return st.integers(0, 9).flatmap(lambda roll: rare if roll == 9 else usual)


def shaped(required=None, **optional):
    fields = {name: mostly(each) for name, each in optional.items()}
    return mostly(st.fixed_dictionaries(required or {}, optional=fields))


def as_json(document):
    return json.dumps(document).encode()


def mangled(samples):
    """Samples with a few spans replaced, by random bytes or by ones that mean something."""
    words = [b"\r\n", b"\n", b"\0", b" ", b":", b"%", b"%ff", b"\xff", b"-1", b"9" * 30, b"[" * 999]
    patches = st.sampled_from(words) | st.binary(max_size=4)

    @st.composite
    def mangle(draw):
        data = draw(samples)
        for _ in range(draw(st.integers(0, 3))):
            at = draw(st.integers(0, len(data)))
            data = data[:at] + draw(patches) + data[at + draw(st.integers(0, 4)) :]
        return data

    return mangle()


def run(test):
    async def main():
        tasks = living_tasks()
        with MemoryNetwork().installed() as network, trio.fail_after(2000):
            await test(network)
        assert living_tasks() == tasks

    trio.run(main, clock=MockClock(autojump_threshold=0))


# Requests

names = st.lists(keys, max_size=3)
cursors = st.dictionaries(keys, st.none() | ids, max_size=3)
BODIES = {
    "POST /v1/publish": shaped(
        set=st.dictionaries(keys, anything, max_size=3), remove=names, lease=keys, expect=cursors
    ),
    "POST /v1/listen": shaped(
        keys=cursors, prefixes=cursors, wait=st.floats(), after=ids, history=st.booleans(), feed=ids
    ),
    f"PATCH /v1/feeds/{FEED}": shaped(
        {"round": mostly(st.integers(0, 3))},
        add=shaped(keys=cursors, prefixes=cursors),
        discard=shaped(keys=names, prefixes=names),
        after=ids,
    ),
    "POST /v1/leases": shaped({"ttl": mostly(st.floats())}),
    "PUT /v1/leases/x": anything,
    "DELETE /v1/leases/x": anything,
    "PUT /v1/keys/a": anything,
    "DELETE /v1/keys/": anything,
}
calls = st.sampled_from(sorted(BODIES)).flatmap(lambda r: st.tuples(st.just(r), BODIES[r]))


@given(st.lists(calls, min_size=1, max_size=4))
def test_any_json_gets_an_answer_and_a_refusal_changes_nothing(calls):
    async def test(network):
        async with open_host() as host, open_server(host, heartbeat=1000) as server:
            body = as_json({"feed": FEED})
            head = b"POST /v1/listen HTTP/1.1\r\nhost: localhost\r\naccept: text/event-stream\r\n"
            head += b"content-length: %d\r\n\r\n" % len(body)
            async with open_raw(server.url, head + body) as stream:
                await read_until(stream, b"data:")
                for route, document in calls:
                    before = host.statistics().publishes
                    answer = await ask(server.url, *route.split(), as_json(document))
                    assert answer.status in (200, 202, 400, 404, 409, 413)
                    if answer.status >= 400:
                        assert answer.detail
                        assert host.statistics().publishes == before

    run(test)


LINES = [
    b"GET /v1/listen?key=a&prefix=p%2F&since=x-1&wait=0.5",
    b"GET http://localhost/v1/keys/a",
    b"HEAD /v1/keys/a",
    b"PUT /v1/keys/a?lease=",
    b"DELETE /v1/keys/a",
    b"POST /v1/publish",
    b"OPTIONS *",
    b"CONNECT localhost:1",
    b"GET /healthz",
    b"GET /",
]
HEADERS = [
    b"accept: text/event-stream;q=0.5",
    b"last-event-id: x-1",
    b'if-match: W/"x-1", "y"',
    b"if-none-match: *",
    b"origin: http://localhost",
    b"authorization: Bearer x",
    b"expect: 100-continue",
    b"connection: upgrade\r\nupgrade: h2c",
    b"connection: close",
    b"content-encoding: gzip",
]
FRAMED = [
    b"\r\n",
    b'content-length: 15\r\n\r\n{"set":{"a":2}}',
    b"transfer-encoding: chunked\r\n\r\n2;x=y\r\n{}\r\n0\r\nx: y\r\n\r\n",
]


def messages(lines, headers):
    parts = st.tuples(
        lines, st.lists(st.sampled_from(headers), max_size=3), st.sampled_from(FRAMED)
    )
    return mangled(parts.map(lambda each: b"\r\n".join([each[0], *each[1], each[2]])))


request_lines = st.sampled_from(LINES).map(lambda line: line + b" HTTP/1.1\r\nhost: localhost")


@given(st.lists(messages(request_lines, HEADERS), min_size=1, max_size=3), st.integers(1, 400))
def test_any_bytes_get_answers_or_a_close_and_the_server_goes_on(requests, step):
    async def test(network):
        async with open_host() as host, open_server(host) as server:
            host.notify_changed({"a": 1})
            data = b"".join(requests)
            async with open_raw(server.url) as link:
                with suppress(trio.BrokenResourceError):
                    for start in range(0, len(data), step):
                        await link.send_all(data[start : start + step])
                await trio.sleep(2)
                await link.send_eof()
                answers = await read_until(link)
            assert not answers or answers.startswith(b"HTTP/1.1 ")
            assert not re.search(rb"HTTP/1.1 500", answers)
            assert (await ask(server.url, "GET", "/healthz")).status == 200
            assert host.statistics().listeners == 0

    run(test)


# Responses

status_lines = st.sampled_from([100, 101, 200, 204, 304, 503]).map(lambda n: b"HTTP/1.1 %d X" % n)


@given(st.lists(messages(status_lines, HEADERS), max_size=3), st.sampled_from(["GET", "HEAD"]))
def test_any_bytes_give_the_pool_a_response_or_its_own_error(responses, method):
    async def test(network):
        def answer(connection):
            connection.server.send_nowait(b"".join(responses))
            connection.down.ended = True

        await network.listen("127.0.0.1", 80)
        network.on_connect = answer
        pool = Pool(Endpoint.parse("http://127.0.0.1"))
        with suppress(ConnectionFailedError), await pool.send(method, "/") as response:
            assert response.status >= 200
            await response.read(2**20)
        pool.close()
        assert all(each.client.closed for each in network.connections())

    run(test)


plain_keys = mostly(st.sampled_from(["a", "b", "p/1", "p/2"]), keys)
updates = st.fixed_dictionaries({"value": st.integers(0, 1), "snapshot_id": mostly(good_ids, ids)})
replies = shaped(
    {"snapshot_id": mostly(good_ids, ids)},
    changed=st.dictionaries(plain_keys, updates, max_size=3),
    removed=st.lists(plain_keys, max_size=2),
    reset=st.booleans(),
    complete=st.just(["p/"]),
    round=st.integers(0, 3),
    history=shaped({"since": ids}, removed=st.dictionaries(plain_keys, ids, max_size=2)),
    id=keys,
    ttl=st.floats(),
    code=st.sampled_from(["conflict", "lease_lost", "limit"]),
)
statuses = mostly(st.just(200), st.sampled_from([202, 204, 301, 400, 404, 409, 413, 500, 503]))


@example([(200, {"snapshot_id": "x-0"}), (413, {"snapshot_id": "x-0", "code": "conflict"})], "auto")
@given(
    st.lists(st.tuples(statuses, replies), min_size=1, max_size=6),
    st.sampled_from(["auto", "stream", "poll"]),
)
def test_a_client_outlasts_any_answers_and_recovers_with_a_real_server(answers, mode):
    script = iter(answers * 3)

    async def answer(exchange):
        while await exchange.receive_chunk():
            pass
        status, document = next(script, (503, {}))
        if status == 200 and (b"accept", b"text/event-stream") in exchange.headers:
            exchange.start(200, [(b"content-type", b"text/event-stream")], until_close=True)
            for each in (document, next(script, (200, {}))[1]):
                exchange.write(b"data: %b\n\n" % as_json(each))
                await exchange.flush()
                await trio.sleep(1)
        else:
            kind = b"application/json" if status < 300 else b"application/problem+json"
            await exchange.respond(status, [(b"content-type", kind)], as_json(document))

    async def use(client):
        with suppress(LongPollError), client.listen("a") as listener:
            await listener.receive()
            listener.add(prefixes=["p/"])
            with suppress(LongPollError, ValueError):
                await client.publish({"a": 1})
            with suppress(LongPollError, ValueError):
                async with client.lease(5):
                    await trio.sleep(2)
            async for _ in listener:
                pass

    async def test(network):
        with suppress(LimitError):  # A 413 may end the feed for good.
            async with open_client("http://127.0.0.1:7411", mode=mode) as client:
                async with open_http_server(answer, "127.0.0.1", 7411, ServerSettings()):
                    with trio.move_on_after(20):
                        await use(client)
                async with open_host() as host, open_server(host):
                    host.notify_changed({"a": "real"})
                    await trio.sleep(40)
                    assert values(await client.get("a", prefixes=["p/"])) == {"a": "real"}

    run(test)


@given(mangled(st.just(b"\xef\xbb\xbfid: x-1\r\nevent: e\rdata: 1\ndata\n\n: c\n\n")), st.data())
def test_any_bytes_give_the_same_events_however_they_are_split(stream, data):
    at = data.draw(st.integers(0, len(stream)))
    parser = EventParser(2**20)
    assert parser.feed(stream[:at]) + parser.feed(stream[at:]) == EventParser(2**20).feed(stream)


# Ids, records and the cache


@given(ids)
def test_any_text_as_a_snapshot_id_gives_a_reset(snapshot_id):
    life, position = parse_id(snapshot_id)
    assert not life or parse_id(format_id(life, position)) == (life, position)

    async def test(network):
        async with open_host() as host:
            host.notify_changed({"a": 1})
            batch = await host.listen("a", since=snapshot_id).receive()
            assert (batch.reset, values(batch)) == (True, {"a": 1})

    run(test)


@given(
    shaped(
        {"address": mostly(st.just("x"))},
        max_ongoing_requests=scalars,
        weight=scalars,
        node=keys,
        zone=keys,
        models=names,
        metadata=anything,
    )
)
def test_any_value_is_a_replica_or_a_malformed_record(record):
    try:
        replica = from_record("a", record)
    except (TypeError, ValueError):
        return
    assert replica.max_ongoing_requests >= 1 and 0 <= replica.weight < float("inf")
    assert to_record(from_record("a", to_record(replica))) == to_record(replica)


EMPTY_CACHE = with_checksum({"snapshot_id": "x-1", "keys": [], "prefixes": [], "state": {}})
saved_states = shaped(
    {
        "snapshot_id": mostly(good_ids, ids),
        "keys": mostly(st.lists(plain_keys, max_size=3)),
        "prefixes": mostly(st.lists(st.sampled_from(["", "p/"]), max_size=2)),
        "state": mostly(st.dictionaries(plain_keys, updates, max_size=3)),
    }
)


@given(saved_states.map(with_checksum) | mangled(st.just(EMPTY_CACHE)))
def test_any_file_is_a_cache_or_is_set_aside(tmp_path_factory, content):
    path = tmp_path_factory.mktemp("fuzzed") / "cache"
    path.write_bytes(content)

    async def test():
        with MemoryNetwork().installed():
            async with (
                open_host() as host,
                open_server(host) as server,
                open_client(server.url, cache=path, timeout=30) as client,
            ):
                host.notify_changed({"a": "real"})
                assert values(await client.get("a", prefixes=["p/"])) == {"a": "real"}

    trio.run(test)
    assert state_in(path)["a"]["value"] == "real"
