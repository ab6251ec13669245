"""What the gateway reads of a body, and what it holds meanwhile."""

import json

import pytest
import trio

from tests.gateway.rig import chunked, echo, hang, open_rig, read_all, read_response, request
from trio_longpoll._gateway.models.reading import MAX_PREFIX_CHARACTERS, read_json, read_prompt

pytestmark = pytest.mark.usefixtures("network")

CHAT = "/v1/chat/completions"


def chat(model="m", system="", user="hi"):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return json.dumps({"messages": messages, "model": model}).encode()


async def test_a_request_waits_for_a_replica_with_its_model_and_never_spills_over():
    async def slow(exchange):
        await trio.sleep(1)
        await echo(exchange)

    async def call():
        assert (await rig.call("POST", CHAT, body=chat("big"))).body == chat("big")

    async with open_rig(openai=True) as rig:
        await rig.add("big", slow, models=["big"], max_ongoing_requests=1)
        await rig.add("small", echo, models=["small"])
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(call)
    assert [id for id, _ in rig.seen] == ["big"] * 5


async def test_an_unknown_model_is_a_404_unless_a_replica_lists_none_or_the_service_is_down():
    async with open_rig(openai=True) as rig:
        assert (await rig.call("POST", CHAT, body=chat("x"))).json["error"]["code"] == "no_replica"
        await rig.add("a", echo, models=["m"])
        response = await rig.call("POST", CHAT, body=chat("x"))
        assert (response.status, response.json["error"]["code"]) == (404, "model_not_found")
        await rig.add("any", echo)
        assert (await rig.call("POST", CHAT, body=chat("x"))).status == 200
    assert [id for id, _ in rig.seen] == ["any"]


async def test_the_models_come_from_the_records_or_else_from_a_replica():
    async with open_rig(echo, openai=True) as rig:
        await rig.call(target="/v1/models")
        await rig.add("b", echo, models=["org/b", "a"])
        await rig.add("c", echo, models=["a"])
        listed = (await rig.call(target="/v1/models")).json
        assert [each["id"] for each in listed["data"]] == ["a", "org/b"]
        for path in ("org/b", "org%2Fb"):
            assert (await rig.call(target=f"/v1/models/{path}")).json == listed["data"][1]
        assert (await rig.call(target="/v1/models/z")).status == 404
    assert len(rig.seen) == 1


async def test_conversations_with_one_system_prompt_share_a_replica():
    owners = []
    async with open_rig(echo, echo, echo, openai=True) as rig:
        for system in range(12):
            rig.seen.clear()
            for user in range(6):
                await rig.call("POST", CHAT, body=chat(system=f"{system} " * 300, user=f"{user}"))
            owners.append({id for id, _ in rig.seen})
    assert {len(each) for each in owners} == {1} and len(set.union(*owners)) > 1


async def test_what_the_gateway_cannot_read_is_left_to_the_replica():
    async with open_rig(echo, fields={"models": ["m"]}, openai=True) as rig:
        for body in (b"", b"{broken", b"[]", b'{"model": 5}'):
            assert (await rig.call("POST", CHAT, body=body)).body == body
        head = request("POST", CHAT, ["Transfer-Encoding: chunked"])
        assert (await rig.send(head + chunked(chat("x")[:9], chat("x")[9:], b""))).status == 404


async def test_large_bodies_share_a_budget_that_small_ones_and_streams_do_not_wait_for():
    async def stream(exchange):
        await read_all(exchange)
        await trio.sleep(10)
        exchange.start(200, [])
        await exchange.flush()
        await hang(exchange)

    async def status_of(body):
        async with rig.connect(request("POST", CHAT, body=body)) as link:
            return int((await link.receive_some())[9:12])

    large = chat(user="x" * 100_000)
    async with open_rig(stream, openai=True, max_buffered_bytes=150_000) as rig:
        async with rig.connect(request("POST", CHAT, body=large)):
            await trio.sleep(1)
            assert await status_of(large) == 503
            assert await status_of(chat()) == 200
            assert await status_of(large) == 200  # The first one has its response's head by now.
        assert await status_of(chat(user="x" * 200_000)) == 413
        async with rig.connect(request("POST", CHAT, ["Content-Length: 99999999"])) as link:
            assert (await read_response(link)).json["error"]["code"] == "too_large"


async def test_clients_that_are_refused_together_are_told_to_return_apart():
    async with open_rig(openai=True) as rig:
        refusals = [await rig.call("POST", "/v1/completions", body=b"{}") for _ in range(10)]
    assert {(each.status, *each.all("retry-after")) for each in refusals} == {(503, "1")}
    delays = {int(*each.all("retry-after-ms")) for each in refusals}
    assert len(delays) > 1 and 1000 <= min(delays) <= max(delays) <= 1500


def test_only_the_start_of_a_huge_prompt_is_kept_for_routing():
    body = json.dumps({"prompt": ["a" * MAX_PREFIX_CHARACTERS] * 3}).encode()
    assert read_prompt(read_json(body)) == "a" * MAX_PREFIX_CHARACTERS
