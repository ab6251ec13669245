import logging

import pytest

from tests.support.serving import ask, open_served
from trio_longpoll import Access, AuthError, HistoryError, open_client, open_host, open_server

TOKENS = {
    "ops": {"token": "ops-secret", "read": [""], "write": [""]},
    "relay": {"token": "relay-secret", "read": [""], "write": [""]},
    "shop": {"token": "shop-secret", "read": ["shop/", "shared"], "write": ["shop/"]},
}


@pytest.fixture
async def host():
    async with open_host(history=True) as host:
        yield host


async def test_any_http_client_can_say_why_read_the_history_and_roll_back(url):
    await ask(url, "POST", "/v1/publish", {"set": {"a": 1}, "message": "first"})
    id = (await ask(url, "PUT", "/v1/keys/a?message=why%20not", 2)).json["snapshot_id"]
    page = (await ask(url, "GET", "/v1/history?key=a&limit=1")).json
    assert page["entries"][0].pop("time").endswith("Z")
    entry = {"id": id, "author": None, "message": "why not", "old": {"a": 1}, "new": {"a": 2}}
    entry |= {"summary": "set a", "undo": f"trio-longpoll rollback {id}"}
    assert page == {
        "entries": [entry | {"erased": {}, "partial": False}],
        "more": True,
        "cut": None,
    }
    assert (await ask(url, "POST", "/v1/rollback", {"id": id})).status == 200
    assert (await ask(url, "GET", "/v1/keys/a")).json == 1
    for method, target, body, status, code in [
        ("POST", "/v1/rollback", {"id": id}, 409, "conflict"),
        ("POST", "/v1/rollback", {"id": "nonsense"}, 404, "history"),
        ("POST", "/v1/publish", {"set": {"a": 3}, "message": "x" * 1001}, 400, None),
        ("GET", "/v1/history?limit=0", b"", 400, None),
        ("GET", "/v1/history?keys=a", b"", 400, None),
        ("DELETE", "/v1/history", b"", 400, None),
        ("DELETE", "/v1/history?key=a&prefix=b", b"", 400, None),
    ]:
        answer = await ask(url, method, target, body)
        assert (answer.status, answer.json.get("code")) == (status, code)


async def test_an_entry_names_its_token_and_the_relay_that_it_came_through(host):
    options = {"access": Access(TOKENS)}
    async with (
        open_served(host, options, token="relay-secret") as upstream,
        open_served(upstream, options, token="shop-secret") as client,
    ):
        await upstream.publish({"shop/a": 1})
        async with client.lease(60):  # Its holder is noted in a key, which is no entry.
            await client.rollback(await client.publish({"shop/a": 2}))
    authors = [each.author for each in (await host.history()).entries]
    assert authors == ["shop via relay", "shop via relay", "relay"]


async def test_history_rollback_and_forgetting_follow_the_grant(host):
    hidden = await host.publish({"other": 1})
    mixed = await host.publish({"shop/a": 1, "other": 2})
    read_only = await host.publish({"shared": 1})
    async with open_served(host, {"access": Access(TOKENS)}, token="shop-secret") as client:
        entries = (await client.history()).entries
        assert [(each.keys, each.partial) for each in entries] == [
            (["shared"], False),
            (["shop/a"], True),
        ]
        with pytest.raises(HistoryError):
            await client.rollback(hidden)
        for call, argument in [
            (client.history, "other"),
            (client.rollback, mixed),
            (client.rollback, read_only),
            (client.forget_history, "shared"),
        ]:
            with pytest.raises(AuthError):
                await call(argument)
        await client.forget_history("shop/a")
    assert (await host.history("shop/a")).entries[0].erased == {"shop/a": "forgotten by shop"}
    assert host.statistics().publishes == 3


async def test_a_change_of_settings_is_told_as_its_commands_with_those_that_undo_it(host, url):
    async def told(settings):
        id = await host.publish({"_services/llm": settings})
        entries = (await ask(url, "GET", "/v1/history?prefix=_services/")).json["entries"]
        return id, [(each["summary"], each["undo"]) for each in entries]

    await told(settings := {"attempt_timeout": 5})
    await told(settings := settings | {"drained": ["a b"]})
    await told(settings := settings | {"split": {"v1": 9, "v2": 1}})
    id, entries = await told(settings | {"attempt_timeout": 30})
    assert entries == [
        ("configure llm attempt_timeout=30", f"trio-longpoll rollback {id}"),
        ("split llm v1=9 v2=1", "trio-longpoll split llm --clear"),
        ("drain llm 'a b'", "trio-longpoll drain llm 'a b' --undo"),
        ("configure llm attempt_timeout=5", None),
    ]
    for odd in ({"drained": ["--url=elsewhere"]}, {"split": 7}, [1]):
        await told({})
        assert (await told(odd))[1][0][0] == "set _services/llm"


async def test_routers_reports_stay_out_of_the_log_of_writes(host, caplog):
    caplog.set_level(logging.INFO, "trio_longpoll.writes")
    async with (
        open_server(host, port=0, log_writes=True) as server,
        open_client(server.url) as client,
        client.lease(60) as lease,
    ):
        await client.publish({"_routers/llm/1": 1}, lease=lease)
        assert not caplog.messages
        await client.publish({"_routers/llm/1": 1, "replicas/llm/1": 1}, lease=lease)
        await client.publish({"_routers/llm/2": 1})
        await client.forget_history("a")
        assert len(caplog.messages) == 3
