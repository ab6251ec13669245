"""Every route against random grants: nothing outside a grant is read, written or revealed.

The same requests are made in two worlds that differ only in what the caller may not read. If any
byte of any answer differs, something has been revealed. Each request also says what it needs, so a
server that refuses too much fails as well.
"""

import json
import re
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from unittest.mock import patch
from urllib.parse import quote, urlencode

import attrs
import pytest
import trio
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from trio.testing import MockClock, wait_all_tasks_blocked

from tests.support.grants import covers
from tests.support.network import MemoryNetwork
from tests.support.serving import ask, open_raw, read_until
from trio_longpoll import Access, Limits, open_client, open_host, open_server
from trio_longpoll._server.access.grants import Scope
from trio_longpoll._server.api import StateAPI
from trio_longpoll._server.authorizer import Authorizer

KEYS = ["a", "a/1", "a/b/1", "a/b/2", "ab/1", "b/1", "é/1"]
KEYS += ["replicas/s/1", "replicas/s/2", "replicas/t/1", "_services/s", "_routers/s/1"]
PREFIXES = ["", "a", "a/", "a/b/", "a/1", "ab", "b/", "é", "_", "_services/", "_routers/"]
PREFIXES += ["replicas/", "replicas/s/", "replicas/s/1"]
OWN_FEED, OTHERS_FEED = "own-feed-own-feed", "others-feed-others"

keys = st.sampled_from(KEYS)
few_keys = st.lists(keys, max_size=2, unique=True)
few_prefixes = st.lists(st.sampled_from(PREFIXES), max_size=1)
granted = st.lists(st.sampled_from([*PREFIXES, "a*", "_services/s", "_s*"]), max_size=5)
# Words in capitals stand for what is known only once a world is running.
cursors = st.sampled_from([None, "EPOCH-0", "EPOCH-1", "EPOCH-2", "lost-1"])
leases = st.sampled_from(["OWN_LEASE", "OTHERS_LEASE", "ROOTS_LEASE"])
conditions = st.dictionaries(
    st.sampled_from(["if_match", "if_none_match"]), st.sampled_from(["*", '"EPOCH-1"']), max_size=1
)


@attrs.define
class Request:
    target: str
    body: object = b""
    headers: dict = attrs.Factory(dict)
    #: The keys and prefixes that it reads, and the keys that it writes if it is a write.
    reads: list = attrs.Factory(list)
    writes: list | None = None
    #: The lease or feed that it names.
    uses: str | None = None
    #: What it needs depends on the history, so any refusal may be right.
    may_refuse: bool = False


def read_by(keys, prefixes):
    return [*keys, *(prefix + "…" for prefix in prefixes)]


@st.composite
def listen_by_query(draw):
    names = {"key": [draw(keys)], "prefix": draw(few_prefixes)}
    query = urlencode({**names, "since": draw(cursors) or "", "wait": 0}, doseq=True)
    return Request(f"/v1/listen?{query}", reads=read_by(names["key"], names["prefix"]))


@st.composite
def watched(draw):
    return {
        "keys": {key: draw(cursors) for key in draw(few_keys)},
        "prefixes": {prefix: draw(cursors) for prefix in draw(few_prefixes)},
    }


@st.composite
def listen_by_body(draw):
    names = draw(watched())
    feed = draw(st.sampled_from(["a-feed-of-a-new-name", OTHERS_FEED]))
    body = {**names, "wait": 0, "history": True, "feed": feed}
    return Request("/v1/listen", body, reads=read_by(**names))


@st.composite
def change_feed(draw):
    add, feed = draw(watched()), draw(st.sampled_from([OWN_FEED, OWN_FEED, OTHERS_FEED]))
    body = {"round": 1, "add": add, "discard": {"prefixes": draw(few_prefixes)}}
    return Request(f"/v1/feeds/{feed}", body, reads=read_by(**add), uses=feed)


@st.composite
def publish(draw):
    written, lease = draw(few_keys), draw(st.none() | leases)
    split = draw(st.integers(0, 2))
    expect = {key: draw(cursors) for key in draw(st.lists(keys, max_size=1))}
    body = {"set": dict.fromkeys(written[:split], 0), "remove": written[split:], "expect": expect}
    body["lease"] = lease
    return Request("/v1/publish", body, reads=list(expect), writes=written, uses=lease)


@st.composite
def one_key(draw, method):
    key, headers = draw(keys), draw(conditions)
    request = Request(f"/v1/keys/{quote(key)}", headers=headers)
    if method == "GET" or headers:
        request.reads = [key]
    if method != "GET":
        request.writes = [key]
    if method == "PUT":
        request.body, request.uses = 0, draw(st.none() | leases)
        request.target += f"?lease={request.uses or ''}"
    return request


def unleased(keys, prefixes):
    return Request(
        "/v1/unleased", {"keys": keys, "prefixes": prefixes}, reads=read_by(keys, prefixes)
    )


def history(keys, prefixes):
    query = urlencode({"key": keys, "prefix": prefixes}, doseq=True)
    return Request(f"/v1/history?{query}", reads=read_by(keys, prefixes), may_refuse=not query)


def forget(key):
    return Request(f"/v1/history?key={quote(key)}", writes=[key])


def rollback(id):
    return Request("/v1/rollback", {"id": id or ""}, may_refuse=True)


one_lease = leases.map(lambda lease: Request(f"/v1/leases/{lease}", writes=[], uses=lease))

ROUTES = {
    "GET /v1/listen": listen_by_query(),
    "POST /v1/listen": listen_by_body(),
    "PATCH /v1/feeds/*": change_feed(),
    "POST /v1/publish": publish(),
    "GET /v1/keys/*": one_key("GET"),
    "PUT /v1/keys/*": one_key("PUT"),
    "DELETE /v1/keys/*": one_key("DELETE"),
    "POST /v1/unleased": st.builds(unleased, few_keys, few_prefixes),
    "GET /v1/history": st.builds(history, few_keys, few_prefixes),
    "DELETE /v1/history": keys.map(forget),
    "POST /v1/rollback": cursors.map(rollback),
    "POST /v1/leases": st.just(Request("/v1/leases", {"ttl": 500}, writes=[])),
    "PUT /v1/leases/*": one_lease,
    "DELETE /v1/leases/*": one_lease,
    "GET /v1/statistics": st.just(Request("/v1/statistics", reads=[""])),
    "GET /v1/status": st.just(Request("/v1/status")),
    "GET /metrics": st.just(Request("/metrics", reads=[""])),
    "GET /healthz": st.just(Request("/healthz")),
    "GET /readyz": st.just(Request("/readyz")),
    "GET /": st.just(Request("/")),
}


async def test_every_route_of_the_server_is_held_against_grants_here(host):
    service = StateAPI(host, Authorizer(None, None, None, False, (), False), Limits(), 10)
    routes = {f"{m} {path.decode()}" for path, methods in service.routes.items() for m in methods}
    assert routes == set(ROUTES), "give each new route a strategy in ROUTES"


def value_of(key, mark):
    """A value that the routes for operators can make sense of."""
    if key.startswith("replicas/"):
        return {"address": f"http://127.0.0.1:1/{mark}", "version": mark}
    if key.startswith("_services/"):
        return {"split": {mark: 1}, "drained": ["1"] if "off-limits" in mark else []}
    if key.startswith("_routers/"):
        rates = dict.fromkeys(["queued", "in_flight", "calls", "shed", "failures"], len(mark))
        return {"format": 1, "interval": 1, **rates, "versions": {mark: 1}, "replicas": {}}
    return mark


@attrs.define
class World:
    read: tuple
    write: tuple
    #: Whether what the caller may not read is other than in the first world.
    altered: bool
    words: dict = attrs.Factory(dict)

    def change_all(self, host, step):
        """One publish, which sets some keys and removes the others."""
        updates, remove = {"always": step}, []
        for index, key in enumerate(KEYS):
            differs = self.altered and not covers(self.read, key)
            # A key's writer can tell that it is absent: removing it then takes no snapshot id.
            absent = (index + step) % 4 == 0
            if absent != (differs and not covers(self.write, key) and index % 2 == step % 2):
                remove.append(key)
            else:
                updates[key] = value_of(key, f"off-limits-{step}" if differs else f"v{step}")
        return host.notify_changed(updates, remove=remove)

    def fill_in(self, text):
        return re.sub("|".join(self.words), lambda word: self.words[word[0]], text)

    def blank_out(self, data):
        text = re.sub(
            r'retry: \d+|(?<="id":")[^"]+|(?<="time":")[^"]+|(?<=_leases/)\w+', "", data.decode()
        )
        for word, real in self.words.items():
            text = text.replace(real, word)
        return text

    def check_status(self, request, answer):
        allowed = all(covers(self.read, each) for each in request.reads)
        if request.writes is not None:
            allowed &= bool(self.write) and all(covers(self.write, k) for k in request.writes)
        others = {OTHERS_FEED, *(() if "" in self.write else ("OTHERS_LEASE", "ROOTS_LEASE"))}
        if request.may_refuse:
            assert answer.status in (200, 403, 404, 409)
        elif not allowed:
            # A precondition on a key that may be read can fail before the write is looked at.
            assert answer.status == 403 or (
                answer.status == 412 and covers(self.read, request.reads[0])
            )
        elif request.uses in others:
            assert answer.status in (404, 409, 412)
        else:
            assert answer.status in (200, 202, 304, 404, 409, 412)
            assert answer.status != 404 or request.uses != OWN_FEED
            assert b"name is open" not in answer.body

    async def run(self, requests, through_relay):
        """Make the requests, and return all that the caller has been told."""
        access = Access(
            {
                "the caller": {"token": "caller", "read": self.read, "write": self.write},
                "the other": {"token": "other", "read": [""], "write": ["others/"]},
                "the relay": {"token": "relay", "read": [""], "write": [""]},
            }
        )
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            host = await enter(open_host(history=True))
            self.words["EPOCH"] = self.change_all(host, 1).rpartition("-")[0]
            self.change_all(host, 2)
            options = {"port": 0, "token": "root", "access": access, "heartbeat": 1000}
            url = (await enter(open_server(host, **options))).url
            if through_relay:
                upstream = await enter(open_client(url, token="relay"))
                url = (await enter(open_server(upstream, **options))).url
                await upstream.get("always")
            await self._take_leases(url)
            await wait_all_tasks_blocked()
            prefixes = Scope.parse(self.read).prefixes[:1]
            own = await enter(open_feed(url, "caller", OWN_FEED, prefixes))
            others = await enter(open_feed(url, "other", OTHERS_FEED, ["others/"]))
            before = await self._unwritable(host)

            told = []
            for route, request in requests.items():
                answer = await self._ask(url, route.split()[0], request)
                self.check_status(request, answer)
                if route != "GET /metrics" or answer.status != 200:  # It measures this process.
                    head = json.dumps(
                        {**answer.headers, "date": None, "content-length": None}
                    ).encode()
                    told.append((route, answer.status, self.blank_out(head + answer.body)))
                await wait_all_tasks_blocked()

            assert await self._unwritable(host) == before
            self.change_all(host, 3)
            await wait_all_tasks_blocked()
            told.append(self.blank_out(await rest_of(own)))
            assert b'"round"' not in await rest_of(others)
            assert "off-limits" not in str(told)
            return told

    async def _take_leases(self, url):
        holders = {"OTHERS_LEASE": "other", "ROOTS_LEASE": "root", "OWN_LEASE": "caller"}
        for word, token in holders.items():
            bearer = f"Bearer {token}"
            answer = await ask(url, "POST", "/v1/leases", {"ttl": 500}, authorization=bearer)
            self.words[word] = answer.json.get("id", "no-lease-at-all")
            if token != "caller":
                target = f"/v1/keys/others/{token}?lease={self.words[word]}"
                assert (await ask(url, "PUT", target, 1, authorization=bearer)).status == 200

    async def _unwritable(self, host):
        state = (await host.get(prefixes=[""])).changed
        return {
            key: update
            for key, update in state.items()
            if not covers(self.write, key) and not key.endswith("/the caller")
        }

    async def _ask(self, url, method, request):
        body = request.body
        body = body if body == b"" else self.fill_in(json.dumps(body)).encode()
        headers = {name: self.fill_in(value) for name, value in request.headers.items()}
        headers |= {"authorization": "Bearer caller"}
        return await ask(url, method, self.fill_in(request.target), body, **headers)


@asynccontextmanager
async def open_feed(url, token, name, prefixes):
    body = json.dumps({"feed": name, "history": True, "prefixes": dict.fromkeys(prefixes)})
    head = f"POST /v1/listen HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {token}\r\n"
    head += f"accept: text/event-stream\r\ncontent-length: {len(body)}\r\n\r\n"
    async with open_raw(url, (head + body).encode()) as link:
        assert b"off-limits" not in await read_until(link, b"}\n\n") or token != "caller"
        yield link


async def rest_of(link):
    data = b""
    with trio.move_on_after(1):
        while part := await link.receive_some():
            data += part
    return data


@pytest.mark.parametrize("through_relay", [False, True], ids=["directly", "through a relay"])
@settings(max_examples=settings().max_examples // 2, phases=[Phase.generate, Phase.shrink])
@given(granted, granted, st.fixed_dictionaries(ROUTES))
def test_nothing_outside_a_grant_is_read_written_or_revealed(through_relay, read, write, requests):
    async def run(altered):
        # Keys that name leases must sort alike in both worlds.
        with (
            MemoryNetwork().installed(),
            trio.fail_after(400),
            patch("trio_longpoll._core.leases.table.secrets") as secrets,
        ):
            secrets.token_hex.side_effect = (f"lease{number:019}" for number in count())
            return await World(tuple(read), tuple(write), altered).run(requests, through_relay)

    first, second = (trio.run(run, each, clock=MockClock(autojump_threshold=0)) for each in (0, 1))
    assert first == second
