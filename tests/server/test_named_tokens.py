"""Named tokens over time: changes of a grant, leases that outlive a server, and the log."""

import logging
from hashlib import sha256

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.support.batches import until, values
from tests.support.serving import ask, open_raw, read_until
from trio_longpoll import (
    Access,
    AuthError,
    ConflictError,
    SourceUnavailableError,
    open_client,
    open_server,
    open_sqlite,
)
from trio_longpoll._core.source import backend_of
from trio_longpoll._core.tasks.slices import SLICE
from trio_longpoll._server.access.callers import Caller, Forbidden
from trio_longpoll._server.access.tokens import table_of

SHOP = {"token": "secret-shop", "read": ["flags/", "shop/"], "write": ["shop/"]}
BANK = {"token_sha256": sha256(b"secret-bank").hexdigest(), "read": ["flags/"], "write": ["shop/"]}
RELAY = {"token": "secret-relay", "read": [""], "write": [""]}
AS_SHOP = {"authorization": "Bearer secret-shop"}
AS_BANK = {"authorization": "Bearer secret-bank"}


@pytest.fixture
def access():
    return Access({"shop": SHOP, "bank": BANK, "relay": RELAY})


def head(line, token, *more):
    lines = [f"{line} HTTP/1.1", "host: localhost", f"authorization: Bearer {token}", *more]
    return "\r\n".join([*lines, "", ""]).encode()


def open_stream(url, token):
    return open_raw(url, head("GET /v1/listen?prefix=flags/", token, "accept: text/event-stream"))


async def test_named_tokens_work_beside_the_two_that_cover_every_key(host, serve, access):
    async with serve(host, access=access, token="w", read_token="r") as url:
        tokens = ["w", "r", "secret-shop", "secret-bank", "other", ""]
        found = {}
        for method in ("PUT", "GET"):
            for key in ("shop/a", "b"):
                found[method, key] = [
                    (
                        await ask(url, method, f"/v1/keys/{key}", 1, authorization=f"Bearer {t}")
                    ).status
                    for t in tokens
                ]
    assert found == {
        ("PUT", "shop/a"): [200, 403, 200, 200, 401, 401],
        ("PUT", "b"): [200, 403, 403, 403, 401, 401],
        ("GET", "shop/a"): [200, 200, 200, 403, 401, 401],
        ("GET", "b"): [200, 200, 403, 403, 401, 401],
    }


async def test_a_server_with_no_named_token_left_is_closed_and_not_open(network, host):
    async with open_server(host, bind="0.0.0.0", access=Access({}), allow_plaintext=True) as server:
        assert (await ask(server.url, "GET", "/v1/keys/a")).status == 401


async def test_a_refusal_names_all_that_is_outside_the_grant(network, host, access):
    async with open_server(host, access=access) as server:
        target = "/v1/listen?key=a&key=shop/a&prefix=flags&prefix=flags/x"
        answer = await ask(server.url, "GET", target, **AS_SHOP)
    assert (answer.status, answer.json["code"]) == (403, "forbidden")
    assert (answer.json["keys"], answer.json["prefixes"]) == (["a"], ["flags"])
    assert "'shop' may not read the key 'a'" in answer.detail and "'flags/'" in answer.detail


@pytest.mark.parametrize(
    ("grant", "allowed"),
    [
        ("_services/llm", ["", "/a"]),
        ("_services/llm/", ["/a"]),
        ("_services/llm/*", ["/a"]),
        ("_services/llm*", ["", "/a", "-prod"]),
        ("*", ["", "/a", "-prod"]),
    ],
)
async def test_a_grant_ends_at_a_whole_segment_unless_it_ends_in_a_star(
    network, host, grant, allowed
):
    access = Access({"shop": SHOP | {"read": [grant], "write": [grant]}})
    async with open_server(host, access=access) as server:
        for end in ("", "/a", "-prod"):
            for method in ("PUT", "GET", "DELETE"):
                answer = await ask(server.url, method, f"/v1/keys/_services/llm{end}", 1, **AS_SHOP)
                assert answer.status == (200 if end in allowed else 403)
        answer = await ask(server.url, "GET", "/v1/listen?prefix=_services/llm&wait=0", **AS_SHOP)
        assert answer.status == (200 if "-prod" in allowed else 403)


async def test_a_refusal_for_going_on_within_a_segment_names_the_star(network, host):
    async with open_server(host, access=Access({"shop": SHOP | {"write": ["job-"]}})) as server:
        answer = await ask(server.url, "PUT", "/v1/keys/job-1", 1, **AS_SHOP)
    assert answer.status == 403 and "'job-*'" in answer.detail


@pytest.mark.parametrize("left", [{}, {"shop": SHOP | {"read": ["flags/a"]}}], ids=["gone", "less"])
async def test_withdrawing_a_token_ends_its_streams_and_polls_alone(host, serve, access, left):
    async with (
        serve(host, access=access) as url,
        open_stream(url, "secret-shop") as stream,
        open_stream(url, "secret-bank") as others,
        open_raw(url, head("GET /v1/listen?key=flags/b", "secret-shop")) as poll,
    ):
        await read_until(stream, b"}\n\n")
        await read_until(others, b"}\n\n")
        await until(lambda: host.statistics().listeners == 3)
        access.replace({"bank": BANK | {"read": ["flags/", "more/"], "write": []}, **left})
        host.notify_changed({"flags/b": "after"})
        with trio.fail_after(20):
            assert b"after" in await read_until(others, b"}\n\n")
            last = await read_until(stream, b"}\n\n")
            assert b"event: shutdown" in last and b"after" not in last
            assert (await read_until(poll, b"}\n")).startswith(b"HTTP/1.1 503")
        assert host.statistics().listeners == 1


@pytest.mark.parametrize(
    ("line", "body"),
    [
        ("PUT /v1/keys/shop/a", b"1"),
        ("POST /v1/publish", b'{"set": {"shop/a": 1}}'),
        ("POST /v1/listen", b'{"keys": {"shop/a": null}}'),
        ("POST /v1/unleased", b'{"keys": ["shop/a"]}'),
        ("POST /v1/leases", b'{"ttl": 5}'),
    ],
)
async def test_a_request_that_is_still_arriving_loses_a_withdrawn_token(
    network, host, access, line, body
):
    async with (
        open_server(host, access=access) as server,
        open_raw(server.url, head(line, "secret-shop", f"content-length: {len(body)}")) as link,
    ):
        await wait_all_tasks_blocked()
        access.replace({})
        await link.send_all(body)
        assert (await read_until(link, b"}\n")).startswith(b"HTTP/1.1 401")
        assert (
            host.statistics().keys == host.statistics().listeners == host.statistics().leases == 0
        )


async def test_a_grant_that_narrows_in_the_middle_of_a_long_check_counts(host, access):
    caller = Caller(table_of(access), sha256(b"secret-shop").digest(), "shop")

    async def narrow():
        access.replace({"shop": SHOP | {"read": ["flags/"]}})

    async with trio.open_nursery() as nursery:
        nursery.start_soon(narrow)
        with pytest.raises(Forbidden, match="shop/0"):
            await caller.check_read([f"shop/{n}" for n in range(5 * SLICE)])


async def test_a_named_token_cannot_also_be_one_that_covers_every_key(network, host, access):
    with pytest.raises(ValueError, match="'shop' is also the server's read_token") as caught:
        await open_server(host, access=access, read_token="secret-shop").__aenter__()
    assert "secret" not in str(caught.value) + repr(access)
    with pytest.raises(TypeError, match="open_access for a file"):
        await open_server(host, access="access.toml").__aenter__()
    async with open_server(host, access=access, token="root") as server:
        with pytest.raises(ValueError, match="'new' is also the server's token"):
            access.replace({"new": {"token": "root"}})
        with pytest.raises(RuntimeError, match="thread"):
            await trio.to_thread.run_sync(access.replace, {})
        assert (await ask(server.url, "PUT", "/v1/keys/shop/a", 1, **AS_SHOP)).status == 200
    access.replace({"new": {"token": "root"}})  # A server that has stopped has no say.


async def test_a_lease_is_its_tokens_alone_after_a_restart_and_on_a_relay(access, tmp_path):
    async with (
        open_sqlite(tmp_path / "db") as store,
        open_server(store, port=0, access=access) as server,
    ):
        lease = (await ask(server.url, "POST", "/v1/leases", {"ttl": 600}, **AS_SHOP)).json["id"]
        await ask(server.url, "PUT", f"/v1/keys/shop/a?lease={lease}", 1, **AS_SHOP)
    async with (
        open_sqlite(tmp_path / "db") as store,
        open_server(store, port=0, access=access) as server,
        open_client(server.url, token="secret-relay") as upstream,
        open_server(upstream, port=0, access=access) as relay,
    ):
        for url in (server.url, relay.url):
            for method in ("PUT", "DELETE"):
                assert (await ask(url, method, f"/v1/leases/{lease}", **AS_BANK)).status == 404
            joined = await ask(url, "PUT", f"/v1/keys/shop/b?lease={lease}", 1, **AS_BANK)
            assert joined.json["code"] == "lease_lost"
            assert (await ask(url, "PUT", f"/v1/leases/{lease}", **AS_SHOP)).json["id"] == lease
        assert values(await store.get(prefixes=[""])) == {
            "shop/a": 1,
            f"_leases/{lease}/shop": True,
        }
        access.replace({"shop": SHOP | {"write": [""]}, "relay": RELAY})
        assert (await ask(relay.url, "DELETE", f"/v1/leases/{lease}", **AS_SHOP)).status == 200
        assert store.statistics().keys == 0


async def test_a_token_cannot_use_a_lease_whose_id_it_knows(network, host, access):
    async with open_server(host, access=access) as server, host.lease(600) as hosts:
        await host.publish({"flags/a": 1}, lease=hosts)
        await ask(server.url, "POST", "/v1/leases", {"ttl": 600}, **AS_BANK)
        [banks] = backend_of(host)._leases._leases.keys() - {hosts.id}
        for id in (hosts.id, banks):
            await check_not_shops(server.url, id)
        assert host.statistics().leases == 2


async def check_not_shops(url, lease):
    for method in ("PUT", "DELETE"):
        assert (await ask(url, method, f"/v1/leases/{lease}", **AS_SHOP)).status == 404
    assert (await ask(url, "PUT", f"/v1/keys/shop/a?lease={lease}", 1, **AS_SHOP)).status == 409


@pytest.mark.parametrize("read", ["flags/", ""])
async def test_a_token_cannot_name_itself_the_holder_of_anothers_lease(network, host, read):
    access = Access({"shop": SHOP | {"read": [read]}})
    async with open_server(host, access=access) as server, host.lease(600) as theirs:
        own = (await ask(server.url, "POST", "/v1/leases", {"ttl": 600}, **AS_SHOP)).json["id"]
        for lease in (None, own, theirs.id):
            body = {"set": {f"_leases/{theirs.id}/shop": True}, "lease": lease}
            assert (await ask(server.url, "POST", "/v1/publish", body, **AS_SHOP)).status == 403
        await check_not_shops(server.url, theirs.id)


async def test_a_relay_that_is_behind_asks_its_source_who_holds_a_lease(network, host, access):
    async with (
        open_server(host, access=access) as server,
        open_client(server.url, token="secret-relay") as upstream,
        open_server(upstream, port=0, access=access) as relay,
        host.lease(600) as theirs,
    ):
        await upstream.get("a")
        network.connections(server.port)[0].stall()
        own = (await ask(server.url, "POST", "/v1/leases", {"ttl": 600}, **AS_SHOP)).json["id"]
        assert (await ask(relay.url, "PUT", f"/v1/leases/{own}", **AS_SHOP)).status == 200
        await check_not_shops(relay.url, theirs.id)
        assert upstream.statistics().keys == 0


async def test_a_lease_taken_through_a_relay_with_a_narrow_token_is_its_callers_everywhere(
    network, host
):
    access = Access({"shop": SHOP, "bank": BANK, "relay": RELAY | {"write": ["shop/"]}})
    async with (
        open_server(host, access=access) as server,
        open_client(server.url, token="secret-relay") as upstream,
        open_server(upstream, port=0, access=access) as relay,
    ):
        lease = (await ask(relay.url, "POST", "/v1/leases", {"ttl": 600}, **AS_BANK)).json["id"]
        for url in (server.url, relay.url):
            await check_not_shops(url, lease)
            assert (await ask(url, "PUT", f"/v1/leases/{lease}", **AS_BANK)).status == 200


@pytest.mark.parametrize("lease", ["x", "é", "=", "A" * 16, "A" * 17, "A" * 2000])
async def test_a_made_up_lease_id_is_of_no_lease(network, host, access, lease):
    async with open_server(host, access=access) as server:
        answer = await ask(server.url, "POST", "/v1/publish", {"lease": lease}, **AS_SHOP)
    assert (answer.status, answer.json["code"]) == (409, "lease_lost")


async def test_a_relay_writes_no_more_than_its_own_token_may(network, host):
    narrow = RELAY | {"write": ["shop/a", "unmentioned/"]}
    async with (
        open_server(host, access=Access({"relay": narrow})) as server,
        open_client(server.url, token="secret-relay") as upstream,
        open_server(upstream, port=0, access=Access({"shop": SHOP})) as relay,
        open_client(relay.url, token="secret-shop") as client,
    ):
        async with client.lease(3) as lease:
            await client.publish({"shop/a": 1}, lease=lease)
            with pytest.raises(AuthError, match="own token does not cover 'shop/b'") as caught:
                await client.publish({"shop/b": 1})
            assert "unmentioned" not in str(caught.value)
            await trio.sleep(10)
            assert values(await client.get(prefixes=["shop/"])) == {"shop/a": 1}
        assert host.statistics().keys == 0


async def test_a_relay_whose_token_may_not_read_every_key_says_so(network, host, access):
    async def relay(url):
        async with (
            open_client(url, token="secret-shop") as client,
            open_server(client, port=0, token="own"),
        ):
            await trio.sleep(60)

    async with open_server(host, access=access) as server:
        with pytest.raises(AuthError, match="every key under ''"):
            await relay(server.url)


def writes_in(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "trio_longpoll.writes"]


async def test_the_log_of_writes_has_names_and_keys_and_no_secrets(network, host, access, caplog):
    caplog.set_level(logging.DEBUG)
    async with (
        open_server(host, access=access, token="secret-root", log_writes=True) as server,
        open_client(server.url, token="secret-shop") as shop,
        open_client(server.url, token="secret-root") as root,
    ):
        first = await shop.publish({"shop/a\n": "secret-value"}, remove=["shop/b"])
        with pytest.raises(AuthError):
            await shop.publish({"shop/a": 1, "b": "secret-value"})
        with pytest.raises(ConflictError):
            await shop.publish({"shop/a": 1}, expect={"shop/a\n": None})
        async with root.lease(5) as lease:
            second = await root.publish({"c": "secret-value"}, lease=lease)
        third = (await host.get()).snapshot_id
    assert writes_in(caplog) == [
        f"shop set ['shop/a\\n'] and removed ['shop/b'], at {first}",
        "shop was refused a write to ['b']",
        f"token set ['c'] under lease {lease.id!r}, at {second}",
        f"token ended lease {lease.id!r} and so removed its keys, at {third}",
    ]
    assert "secret" not in caplog.text


@pytest.mark.parametrize("log_writes", [False, True])
async def test_a_write_of_unknown_outcome_is_logged_too_if_any_is(
    network, host, caplog, log_writes
):
    async def lose_the_answer(publish):
        raise SourceUnavailableError("the answer was lost", maybe_applied=True)

    caplog.set_level(logging.DEBUG)
    async with open_server(host, log_writes=log_writes) as server:
        backend_of(host).publish = lose_the_answer
        await ask(server.url, "DELETE", "/v1/keys/a")
    assert (
        writes_in(caplog)
        == ["anonymous may have removed ['a']; the outcome is unknown"] * log_writes
    )
