"""Odd input, odd answers, and features together."""

import json

import pytest
import trio

from tests.gateway.models.conftest import LAB, SHOP
from tests.gateway.models.test_choosing import CHAT, settle, two_models, who
from tests.gateway.models.test_stored import ANN, BOB, TENANTS, three_engines
from tests.gateway.models.test_tenants import samples, total
from tests.gateway.rig import echo, open_rig, read_all, request, sending
from tests.support.network import CAPACITY
from trio_longpoll import open_client, open_host, open_server

pytestmark = pytest.mark.usefixtures("network")


def answering(document, status=200):
    async def handler(exchange):
        await read_all(exchange)
        await exchange.respond(status, [], json.dumps(document).encode())

    return handler


async def test_half_an_emoji_in_a_file_id_does_not_end_the_gateway():
    async with open_rig(echo, openai=True) as rig:
        assert (await rig.post(CHAT, {"messages": [{"file_id": "\ud83d"}]})).status < 500


async def test_an_engines_odd_list_does_not_end_the_gateway():
    async with open_rig(answering({"data": 3}), openai=True) as rig:
        assert (await rig.call(target="/v1/files")).status in (200, 502)


@pytest.mark.parametrize("odd", [b'"caf\xe9"', b"1" * 5000], ids=["latin-1", "long number"])
async def test_a_body_that_only_one_reader_takes_is_answered_and_costs_no_place(fleet, odd):
    async with fleet(more="max_ongoing_requests = 1") as rig:
        body = b'{"model": "small", "prompt": "what is a file_id?", "user": %b}' % odd
        async with rig.connect(request("POST", CHAT, [LAB], body)):
            await trio.sleep(1)
        await trio.sleep(1)
        assert (await rig.post(CHAT, {"model": "small"}, LAB)).status == 200


async def test_a_route_for_embeddings_leaves_the_other_models_routed_and_guarded(fleet):
    async with fleet(routes={"/": "s", "/v1/embeddings": "embedding"}) as rig:
        for _ in range(20):
            await rig.post(CHAT, {"model": "small"}, SHOP)
        slots = await rig.call(target="/slots", headers=[SHOP])
        assert (who(rig), slots.status) == ({"small"}, 403)


async def test_inference_under_a_prefix_needs_no_grant():
    async with open_rig(echo, openai=True, api_keys=["ann"]) as rig:
        assert (await rig.post("/openai/v1/chat/completions", {"model": "m"}, ANN)).status == 200


async def test_a_model_that_is_still_loading_is_not_stood_in_for():
    async with open_rig(openai=True) as rig:
        await rig.add("small", echo, serves=["small"])
        await trio.sleep(0.1)
        await rig.post(CHAT, {"model": "any name"})
        await rig.add("large", echo, serves=503)
        rig.seen.clear()
        assert ((await rig.post(CHAT, {"model": "large"})).status, who(rig)) == (503, set())


async def test_a_model_that_an_alias_names_is_not_stood_in_for():
    async with open_rig(openai=True) as rig:
        await rig.add("small", echo, serves=["small"])
        await settle(rig, models={"chat": ["large", "small"]})
        assert ((await rig.post(CHAT, {"model": "large"})).status, who(rig)) == (503, set())


async def test_an_engine_whose_first_list_fails_gets_no_others_model():
    async with two_models() as rig:
        await rig.add("other", echo, serves=500)
        await trio.sleep(0.1)
        for _ in range(30):
            await rig.post(CHAT, {"model": "large"})
        assert who(rig) == {"large"}


@pytest.mark.parametrize("odd", ['"system": 1e999', '"type": "function"'])
async def test_no_further_field_lets_a_tenant_use_anothers_thing(odd):
    async with three_engines(**TENANTS) as rig:
        id = await rig.make("files")
        rig.seen.clear()
        body = f'{{{odd}, "input": [{{"content": [{{"file_id": "{id}"}}]}}]}}'
        await rig.call("POST", "/v1/responses", [BOB], body.encode())
        assert not rig.seen


async def test_an_unread_body_does_not_let_a_tenant_continue_anothers_response():
    async with three_engines(**TENANTS) as rig:
        id = await rig.make("responses")
        rig.seen.clear()
        body = f'{{"system": 1e999, "previous_response_id": "{id}"}}'
        await rig.call("POST", "/v1/responses", [BOB], body.encode())
        assert not rig.seen


@pytest.mark.parametrize(
    ("target", "body"),
    [
        (f"{CHAT}?model=small", b'{"model": "large", "system": 1e999}'),
        (
            "/v1/messages/batches",
            b'{"model": "small", "requests": [{"params": {"model": "large"}}]}',
        ),
    ],
    ids=["query", "batch"],
)
async def test_a_key_cannot_name_one_model_to_the_gateway_and_another_to_the_engine(
    fleet, target, body
):
    async with fleet() as rig:
        assert (await rig.call("POST", target, [SHOP], body)).status in (400, 403)


async def test_a_callers_own_data_with_a_file_id_is_no_stored_thing():
    async with open_rig(echo, openai=True, **TENANTS) as rig:
        asking = {"messages": [], "documents": [{"file_id": "handbook.pdf", "text": "..."}]}
        assert (await rig.post(CHAT, asking, ANN)).status == 200


async def test_one_tenants_unfinished_bodies_leave_room_for_anothers():
    async with (
        open_rig(echo, openai=True, max_buffered_bytes=1_000_000, **TENANTS) as rig,
        trio.open_nursery() as nursery,
    ):

        async def upload():
            async with rig.connect(request("POST", CHAT, [ANN], b" " * 100_000)[:-10]):
                await trio.sleep(5)

        for _ in range(10):
            nursery.start_soon(upload)
        await trio.sleep(1)
        assert (await rig.post(CHAT, {"prompt": "x" * 100_000}, BOB)).status == 200


async def test_a_conversation_that_opens_with_an_image_stays_on_one_version():
    async with open_rig(openai=True) as rig:
        for version in "12":
            await rig.add(version, echo, version=version)
        await settle(rig, split={"1": 50, "2": 50})
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
        for turn in range(16):
            await rig.post(CHAT, {"messages": messages})
            messages += [{"role": role, "content": f"{turn}"} for role in ("assistant", "user")]
        assert len(who(rig)) == 1


async def test_a_websocket_to_responses_reaches_a_replica():
    switching = b"HTTP/1.1 101 Switching\r\nupgrade: websocket\r\nconnection: upgrade\r\n\r\n"
    async with open_rig(sending(switching), openai=True) as rig:
        offer = request("GET", "/v1/responses", ["Upgrade: websocket", "Connection: Upgrade"])
        async with rig.connect(offer) as link:
            assert (await link.receive_some()).startswith(b"HTTP/1.1 101")


async def test_a_replica_that_fails_to_answer_makes_no_list_short():
    async with open_rig(answering({"data": []}), answering({}, 500), openai=True) as rig:
        assert (await rig.call(target="/v1/files")).status == 503


async def test_a_response_that_echoes_half_an_emoji_is_its_owners():
    async with open_rig(
        answering({"id": "r1", "instructions": "\ud83d"}), openai=True, **TENANTS
    ) as rig:
        await rig.post("/v1/responses", {"instructions": "\ud83d"}, ANN)
        assert (await rig.call(target="/v1/responses/r1", headers=[ANN])).status == 200


async def test_a_tools_arguments_are_not_taken_for_the_usage(fleet):
    content = [{"type": "tool_use", "input": {"prompt_tokens": 1_000_000}}]
    message = {"content": content, "usage": {"input_tokens": 7, "output_tokens": 3}}
    async with fleet(answering(message)) as rig:
        await rig.post("/v1/messages", {"model": "small"}, LAB)
        assert total(await samples(rig), "trio_longpoll_gateway_tokens_total") == 10


async def test_a_caller_that_leaves_during_the_last_write_is_counted_once(fleet):
    size = CAPACITY - 100  # Only the last piece finds the caller's buffer full.
    whole = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (size, b"x" * size)
    async with fleet(sending(whole)) as rig:
        async with rig.connect(request("POST", CHAT, [LAB], b'{"model": "small"}')):
            await trio.sleep(1)
        await trio.sleep(1)
        assert total(await samples(rig), "trio_longpoll_gateway_model_requests_total") == 1


async def test_a_key_is_not_answered_by_a_model_that_it_may_not_use(fleet):
    async with fleet() as rig:
        rig.file.write_text('[shop]\nkey = "sk-shop"\nmodels = ["tiny"]\n')
        await rig.host.publish({}, remove=["replicas/s/large", "replicas/s/small"])
        await rig.add("large", echo, serves=["large"])
        await trio.sleep(10)
        assert (await rig.post(CHAT, {"model": "tiny"}, SHOP)).status in (404, 503)


async def test_while_the_state_is_away_a_thing_with_no_note_may_be_asked_for_again():
    async with open_host() as host, trio.open_nursery() as nursery:

        async def serve(task_status):
            async with open_server(host, port=0) as server:
                task_status.started(server.url)
                await stop.wait()

        stop = trio.Event()
        url = await nursery.start(serve)
        async with open_client(url) as store, three_engines(store=store, **TENANTS) as rig:
            await trio.sleep(1)
            stop.set()
            await trio.sleep(60)
            id = await rig.make("responses")
            async with rig.another_gateway():
                assert (await rig.call(target=f"/v1/responses/{id}", headers=[ANN])).status == 503
