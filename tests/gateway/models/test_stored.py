"""What is stored on a replica is found from any gateway, and by its owner alone."""

import json
from contextlib import asynccontextmanager
from itertools import count
from urllib.parse import parse_qsl

import pytest
import trio

from tests.gateway.rig import open_rig, read_all
from trio_longpoll import open_gateway, open_host
from trio_longpoll._gateway.models import owners, service

pytestmark = pytest.mark.usefixtures("network")

ANN, BOB = "Authorization: Bearer ann", "Authorization: Bearer bob"
TENANTS = {"api_keys": ["ann", "bob"]}


def engine(numbers):
    """Keeps what is posted to it, and refuses a request that refers to what it does not have."""
    things = {}

    async def handler(exchange):
        body = await read_all(exchange)
        collection, _, rest = exchange.path.decode().removeprefix("/v1/").partition("/")
        id, status = rest.partition("/")[0], 200
        asked = json.loads(body) if body.startswith(b"{") else {}
        if any(name not in things for name in [id] * bool(id) + asked.get("needs", [])):
            status, answer = 404, {}
        elif id:
            answer = things.pop(id) if exchange.method == "DELETE" else things[id]
        elif exchange.method == "GET":
            query = dict(parse_qsl(exchange.query.decode()))
            left = [
                e
                for id, e in things.items()
                if e["in"] == collection and id > query.get("after", "")
            ]
            limit = int(query["limit"])
            answer = {"data": left[:limit], "has_more": len(left) > limit}
        else:
            id = asked.get("request_id") or f"thing_{next(numbers):03}"
            answer = things[id] = {"id": id, "in": collection, "created_at": id}
            if collection == "batches":
                things[f"{id}_out"] = {"id": f"{id}_out", "in": "files"}
                things[id] = answer | {"output_file_id": f"{id}_out"}
        if asked.get("stream"):
            exchange.start(200, [(b"content-type", b"text/event-stream")])
            event = f"event: response.created\ndata: {json.dumps({'response': answer})}\n\n"
            for part in event[:30], event[30:], "data: {}\n\n":
                exchange.write(part.encode())
                await exchange.flush()
                await trio.sleep(0.1)
            await exchange.finish()
        else:
            await exchange.respond(status, [], json.dumps(answer).encode())

    return handler


@asynccontextmanager
async def three_engines(**options):
    numbers = count()
    async with open_rig(*(engine(numbers) for _ in range(3)), openai=True, **options) as rig:

        @asynccontextmanager
        async def another_gateway():
            first = rig.gateway
            async with open_gateway(
                rig.host, {"/": "s"}, port=0, openai=True, **options
            ) as rig.gateway:
                yield
            rig.gateway = first

        async def make(collection, key=ANN, **fields):
            response = await rig.post(
                f"/v1/{collection}", {"input": str(len(rig.seen)), **fields}, key
            )
            assert response.status == 200
            return "thing_" + response.body.decode().partition("thing_")[2][:3]

        rig.another_gateway, rig.make = another_gateway, make
        yield rig


def uses_of(collection, id):
    """Each way of referring to a thing, as arguments of ``rig.call`` without its headers."""
    image = [{"role": "user", "content": [{"type": "input_image", "file_id": id}]}]
    referring = {
        "responses": [("responses", {"previous_response_id": id})],
        "conversations": [("responses", {"conversation": each}) for each in (id, {"id": id})],
        "files": [("responses", {"input": image}), ("batches", {"input_file_id": id})],
        "batches": [],
    }[collection]
    for path, fields in referring:
        body = json.dumps({**fields, "needs": [id]})
        for spelling in body, body.replace("file_id", "file\\u005fid"):
            yield "POST", f"/v1/{path}", spelling.encode()
    for path in id, f"{id}/content":
        yield "GET", f"/v1/{collection}/{path}", None


async def statuses(rig, key, collection, id):
    calls = list(uses_of(collection, id))
    return {(await rig.call(method, path, [key], body)).status for method, path, body in calls}


@pytest.mark.parametrize("options", [{}, TENANTS], ids=["no tenants", "tenants"])
@pytest.mark.parametrize("collection", ["responses", "conversations", "files", "batches"])
async def test_a_thing_is_found_by_its_gateway_and_by_one_that_starts_later(collection, options):
    async with three_engines(**options) as rig:
        ids = [
            await rig.make(collection, stream=collection == "responses" and n % 2) for n in range(6)
        ]
        for id in ids:
            assert await statuses(rig, ANN, collection, id) == {200}
        async with rig.another_gateway():
            for id in ids:
                assert await statuses(rig, ANN, collection, id) == {200}
            assert await statuses(rig, ANN, collection, "thing_999") == {404}


@pytest.mark.parametrize("collection", ["responses", "conversations", "files", "batches"])
async def test_another_tenants_thing_looks_like_none_and_no_replica_is_asked(collection):
    async with three_engines(**TENANTS) as rig:
        id = await rig.make(collection)
        rig.seen.clear()
        assert await statuses(rig, BOB, collection, id) == {404}
        async with rig.another_gateway():
            assert await statuses(rig, BOB, collection, id) == {404}
            for path in id, id.replace("_", "%5F"):
                assert (await rig.call("DELETE", f"/v1/{collection}/{path}", [BOB])).status == 404
            assert (await rig.post("/v1/responses", {"request_id": id}, BOB)).status == 400
        assert not rig.seen


async def test_a_batchs_results_are_its_owners_and_a_deleted_thing_leaves_no_note():
    async with three_engines(**TENANTS) as rig:
        id = await rig.make("batches")
        results = (await rig.call(target=f"/v1/batches/{id}", headers=[ANN])).json["output_file_id"]
        for key, status in (ANN, 200), (BOB, 404):
            assert (
                await rig.call(target=f"/v1/files/{results}/content", headers=[key])
            ).status == status
        await rig.call("DELETE", f"/v1/files/{results}", [ANN])
        await rig.make("responses", store=False)
        await trio.sleep(1)
        assert list((await rig.host.get(prefixes=["_stored/"])).changed) == [f"_stored/s/{id}"]


async def test_a_list_has_the_tenants_own_things_from_every_replica_in_pages(monkeypatch):
    monkeypatch.setattr(service, "PAGE", 4)
    async with three_engines(key_header="spread", **TENANTS) as rig:
        made = []
        for number in range(24):
            key = BOB if number % 3 == 0 else ANN
            response = await rig.call("POST", "/v1/files", [key, f"Spread: {number}"], b"--")
            made += [response.json["id"]] * (key == ANN)
        assert len({id for id, _ in rig.seen}) == 3
        listed, page = [], {"has_more": True}
        while page["has_more"]:
            after = f"&after={listed[-1]}" if listed else ""
            page = (await rig.call(target=f"/v1/files?limit=5{after}", headers=[ANN])).json
            listed += [each["id"] for each in page["data"]]
    assert listed == made[::-1]


async def test_a_thing_whose_replica_is_away_is_a_503_and_is_found_under_that_replicas_new_name():
    async with three_engines(**TENANTS) as rig:
        id = await rig.make("responses")
        holder = rig.seen[-1][0]
        await rig.host.publish({"_services/s": {"drained": [holder]}})
        await trio.sleep(1)
        assert await statuses(rig, ANN, "responses", id) == {503}
        key = f"replicas/s/{holder}"
        record = (await rig.host.get(key)).changed[key].value
        await rig.host.publish({"replicas/s/renamed": record}, remove=[key])
        await trio.sleep(1)
        assert await statuses(rig, ANN, "responses", id) == {200}


async def test_a_request_whose_thing_is_on_a_replica_of_another_model_is_told_so():
    numbers = count()
    async with open_rig(openai=True) as rig:
        for id in "large", "small":
            await rig.add(id, engine(numbers), models=[id])
        await rig.host.publish({"_services/s": {"models": {"chat": ["large", "small"]}}})
        id = (await rig.post("/v1/responses", {"model": "small"})).json["id"]
        going_on = {"previous_response_id": id, "needs": [id]}
        refused = await rig.post("/v1/responses", {"model": "large", **going_on})
        assert refused.error == (400, "model_not_with_stored")
        assert (await rig.post("/v1/responses", {"model": "chat", **going_on})).status == 200


async def test_a_flood_of_responses_pushes_out_neither_files_nor_anothers_nor_history(monkeypatch):
    monkeypatch.setattr(owners, "KEPT", 6)
    async with open_host(history=True) as store, three_engines(store=store, **TENANTS) as rig:
        file, others = await rig.make("files"), await rig.make("responses", BOB)
        flood = [await rig.make("responses") for _ in range(10)]
        await trio.sleep(1)
        kept = (await store.get(prefixes=["_stored/s/"])).changed
        assert {key.rpartition("/")[2] for key in kept} == {file, others, *flood[-4:]}
        assert not (await store.history()).entries


async def test_a_note_of_the_first_format_is_read():
    async with three_engines(tenant_header="user") as rig:
        id = await rig.make("files", "User: ann")
        note = {"owner": "bob", "collection": "files", "replica": "gone", "time": 1.5, "format": 1}
        await trio.sleep(1)
        await rig.host.publish({f"_stored/s/{id}": note})
        assert (await rig.call(target=f"/v1/files/{id}", headers=["User: bob"])).status == 200
