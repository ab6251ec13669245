"""Whatever a caller sends, the gateway and a replica agree on what it means."""

import json
import posixpath
from contextlib import suppress
from urllib.parse import unquote

import h11
import trio.testing
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.network import MemoryNetwork
from trio_longpoll._gateway.errors import GatewayError
from trio_longpoll._gateway.models import reading
from trio_longpoll._gateway.paths import Routes

from .rig import open_rig, read_all

ROUTES = Routes({"/": "web", "/v1": "llm"})
PIECES = [
    *("/", "/", "/", "%2f", "%5c", "\\"),
    *(".", "..", "..", "%2e", "%2E%2e", "%252e"),
    *(";", "%3b", "%00", "%20", "%", "v1", "%761", "a"),
]


def readings(path):
    """What servers of different kinds take a path to be."""
    for _ in range(3):
        for each in (path, path.replace("\\", "/")):
            yield each
            yield "/".join(segment.partition(";")[0] for segment in each.split("/"))
        path = unquote(path)


@given(st.lists(st.sampled_from(PIECES), max_size=8))
@example(["v1", "/", "%2E%2e", "%2f", "a"])
@example(["..", ";", "/", "a"])
@example(["%761", "/", "a"])
def test_no_reading_of_a_path_that_is_let_through_leaves_its_base_or_its_route(pieces):
    path = "/" + "".join(pieces)
    try:
        service = ROUTES.find(path.encode())
    except GatewayError:
        return
    for each in readings(path):
        resolved = posixpath.normpath("/base" + each) + "/"
        assert resolved.startswith("/base/")
        assert resolved.startswith("/base/v1/") == (service == "llm")


HONEST = [
    "",
    "a",
    ".well-known",
    "a..b",
    "...",
    "a%20b",
    "org%2Fm",
    "a;x=1",
    "100%25",
    "_x",
    "@a:b",
]


@given(st.lists(st.sampled_from(HONEST), max_size=4))
def test_an_honest_path_is_let_through(segments):
    assert ROUTES.find("/".join(["/v1", *segments]).encode()) == "llm"


FIELDS = st.sampled_from(["model", "messages", "prompt", "input", "role", "content", "text", "x"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=4),
)


@given(st.binary(max_size=30) | st.dictionaries(FIELDS, JSON).map(lambda v: json.dumps(v).encode()))
@example(b'{"messages": ' + b"[" * 100_000)
@example(b'{"model": "\\ud800"}')
@example(b'{"model": "\xff"}')
@example(b'{"prompt": [1' + b"0" * 5000 + b"]}")
@example(b'{"model": "a", "model": "b"}')
@example(b'{"model": 5, "x": NaN}')
def test_any_body_is_read_without_an_error_and_its_model_is_the_one_that_a_replica_sees(body):
    if (fields := reading.read_json(body)) is not None:
        if isinstance(fields.model, str):
            assert fields.model == json.loads(body)["model"].encode(errors="replace").decode()
        texts = [*reading.read_conversation(fields, fields.messages), reading.read_prompt(fields)]
        assert all(isinstance(each, str | None) for each in texts)
        assert all(isinstance(id, str) for _, id in reading.find_references(fields, body))


TEXT = st.text(min_size=1, max_size=10)
CONTENT = TEXT | st.lists(st.builds(dict, type=st.just("text"), text=TEXT), min_size=1, max_size=2)
MESSAGES = st.lists(st.builds(dict, role=st.just("user"), content=CONTENT), min_size=1, max_size=3)


@given(MESSAGES, MESSAGES)
def test_a_conversation_that_goes_on_extends_its_prefix_however_it_is_written(start, more):
    start = [{"role": "system", "content": "s" * reading.SHORT}, *start]
    later = json.dumps({"messages": start + more}, indent=1, sort_keys=True)
    both = (reading.read_json(each.encode()) for each in (json.dumps({"messages": start}), later))
    (key, before), (same, after) = (reading.read_conversation(each, each.messages) for each in both)
    assert key == same and after.startswith(before) and len(after) > len(before)


FRAMING = st.sampled_from(
    [
        *(b"Content-Length: %b" % each for each in (b"0", b"5", b"15", b"05", b"5, 5", b"-1")),
        *(b"Transfer-Encoding:%b" % each for each in (b" chunked", b"\tChunked", b" x", b"")),
        *(
            b"Connection: %b" % each
            for each in (b"content-length", b"transfer-encoding", b"upgrade")
        ),
        *(b"Upgrade: websocket", b"Expect: 100-continue", b"Content_Length: 1", b"X: a\rb"),
    ]
)
BODY = st.sampled_from([b"hello", b"5\r\nhello\r\n", b"0\r\n\r\n", b"5;x\nhello\n", b"\r\n"])


@given(st.lists(FRAMING, max_size=3), st.lists(BODY, max_size=3), st.integers(1, 200))
@example([b"Transfer-Encoding: chunked"], [b"5\r\nhello\r\n", b"0\r\n\r\n"], 1)
@example([b"Content-Length: 5", b"Connection: content-length"], [b"hello"], 200)
def test_a_replica_gets_only_the_requests_that_another_parser_finds_too(lines, parts, step):
    data = b"\r\n".join([b"POST /first HTTP/1.1", b"Host: localhost", *lines, b"", b"".join(parts)])
    data += b"GET /second HTTP/1.1\r\nHost: localhost\r\n\r\n"
    got = []

    async def handler(exchange):
        got.append((exchange.path, await read_all(exchange)))
        await exchange.respond(200, [])

    async def send():
        async with open_rig(handler, report=False) as rig, rig.connect() as link:
            with suppress(trio.BrokenResourceError):
                for start in range(0, len(data), step):
                    await link.send_all(data[start : start + step])
            await trio.sleep(1)

    with MemoryNetwork().installed():
        trio.run(send, clock=trio.testing.MockClock(autojump_threshold=0))
    assert got == parsed_by_h11(data)[: len(got)]
    if not lines and not parts:
        assert len(got) == 2


def parsed_by_h11(data):
    requests = []
    # RFC 9112 §2.2 lets a server pass over empty lines before a request.
    while data := data.lstrip(b"\r\n"):
        parser, body = h11.Connection(h11.SERVER), b""
        parser.receive_data(data)
        try:
            head = parser.next_event()
            while isinstance(event := parser.next_event(), h11.Data):
                body += event.data
        except h11.RemoteProtocolError:
            break
        if not isinstance(event, h11.EndOfMessage):
            break
        requests.append((head.target, body))
        data = parser.trailing_data[0]
    return requests
