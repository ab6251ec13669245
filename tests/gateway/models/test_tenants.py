"""Named keys: what each may call, how much, and what is seen of it."""

import json
import logging

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.models.conftest import KEYS, LAB, SHOP
from tests.gateway.rig import hang, read_all, read_response, request
from trio_longpoll._gateway.keys import read_keys
from trio_longpoll._gateway.models import usage

pytestmark = pytest.mark.usefixtures("network")

CHAT = "/v1/chat/completions"


async def samples(rig):
    text = (await rig.call(target="/_gateway/metrics", headers=[LAB])).body.decode()
    families = text_string_to_metric_families(text)
    return [each for family in families for each in family.samples]


def total(found, name, **labels):
    return sum(e.value for e in found if e.name == name and labels.items() <= e.labels.items())


async def test_a_key_uses_only_its_models_and_sees_only_those(fleet):
    async with fleet() as rig:
        assert (await rig.post(CHAT, {"model": "small"}, SHOP)).status == 200
        assert (await rig.post(CHAT, {"model": "large"}, SHOP)).error == (403, "model_not_allowed")
        assert (await rig.post(CHAT, {}, SHOP)).error == (400, "model_required")
        assert (await rig.post("/v1/batches", {}, SHOP)).error == (403, "forbidden_path")
        assert (await rig.post(CHAT, {"model": "large"}, LAB)).status == 200
        for key, names in (SHOP, ["small"]), (LAB, ["large", "small"]):
            listed = (await rig.call(target="/v1/models", headers=[key])).json["data"]
            assert [each["id"] for each in listed] == names
        assert (await rig.call(target="/v1/models/large", headers=[SHOP])).status == 404
        assert (await rig.call(target="/_gateway/metrics", headers=[SHOP])).status == 403
        assert (await rig.call(target="/_gateway/ready", headers=[SHOP])).json == {"status": "ok"}
    assert "sk-" not in repr(rig.seen)


@pytest.mark.parametrize(
    "call",
    [
        *(
            "POST /lora-adapters",
            "GET /slots",
            "POST /slots/0",
            "GET /%73lots",
            "GET /slots;/v1/models",
        ),
        *("POST /v1/load_lora_adapter", "DELETE /v1/models/small", "POST /models/load"),
        *("GET /metrics", "GET /models/sse", "POST /sleep", "POST /slots/completions"),
    ],
)
async def test_an_engines_own_routes_are_refused_unless_the_key_may(fleet, call):
    async with fleet(api_keys=["plain"]) as rig:
        for key in SHOP, "Authorization: Bearer plain":
            assert (await rig.call(*call.split(), [key], b"")).error == (403, "forbidden_path")
        assert not rig.seen
        is_granted = "lots" in call
        assert (await rig.call(*call.split(), [LAB], b"")).status == (200 if is_granted else 403)


async def test_anthropics_client_gets_errors_in_its_own_form(fleet):
    async with fleet() as rig:
        for key, kind in ("X-Api-Key: no", "authentication_error"), (LAB, "not_found_error"):
            response = await rig.post("/v1/messages", {"model": "huge"}, key)
            assert (response.json["type"], response.json["error"]["type"]) == ("error", kind)
            assert response.all("request-id") == [response.json["request_id"]]


async def test_past_its_rate_a_key_is_told_when_to_return_and_no_other_notices(fleet):
    async with fleet(more="requests_per_minute = 3") as rig:
        answers = [await rig.post(CHAT, {"model": "small"}, LAB) for _ in range(4)]
        assert [each.status for each in answers] == [200, 200, 200, 429]
        assert answers[-1].all("retry-after") == ["20"]
        assert (await rig.post(CHAT, {"model": "small"}, SHOP)).status == 200
        await trio.sleep(20)
        assert [(await rig.post(CHAT, {"model": "small"}, LAB)).status for _ in "ab"] == [200, 429]


async def test_a_place_among_a_keys_ongoing_requests_comes_back_however_one_ends(fleet):
    waiting = request("POST", CHAT, [LAB], b'{"model": "small"}')
    async with fleet(hang, "max_ongoing_requests = 1", reply_timeout=5, request_timeout=5) as rig:
        for data in waiting, waiting[:-3]:
            async with rig.connect(data):
                await trio.sleep(1)
                assert (await rig.send(waiting)).error == (429, "rate_limit_exceeded")
            await trio.sleep(1)
        assert (await rig.post(CHAT, {"model": "huge"}, LAB)).status == 404
        assert [(await rig.send(each)).status for each in (waiting[:-3], waiting)] == [408, 504]


async def test_keys_change_with_no_restart_and_a_broken_file_changes_nothing(fleet, caplog):
    async def status_after(text):
        rig.file.write_text(text)
        await trio.sleep(1)
        await link.send_all(request("POST", CHAT, [SHOP], b'{"model": "large"}'))
        return (await read_response(link)).status

    async with fleet() as rig, rig.connect() as link:
        assert await status_after(KEYS) == 403
        assert await status_after(KEYS.replace("small", "large")) == 200
        assert await status_after('[shop]\nkey = "sk-shop') == 200
        assert await status_after(KEYS.replace("sk-shop", "sk-new")) == 401
    assert "the last good keys stay" in caplog.text and "sk-" not in caplog.text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"key": "sk-1", "model": ["a"]}, "looks like 'models'"),
        ({"key": "sk-1", "models": "a"}, "must be a list"),
        ({"key": "sk-1", "paths": ["sk-1"]}, "plain prefixes"),
        ({"key": "sk-1", "requests_per_minute": "sk-1"}, "must be numbers"),
        ({"key": "sk-1", "max_ongoing_requests": 0}, "max_ongoing_requests of 'shop'"),
        ({"key_sha256": "sk-1"}, "64 hex digits"),
        ({}, "needs either key or key_sha256"),
    ],
)
def test_a_mistake_in_the_keys_file_is_named_and_no_key_is_shown(fields, cause):
    with pytest.raises((TypeError, ValueError), match=cause) as caught:
        read_keys({"shop": fields})
    assert "sk-1" not in str(caught.value)


def streaming(text, size):
    async def handler(exchange):
        await read_all(exchange)
        exchange.start(
            200, [(b"content-type", b"text/event-stream"), (b"x-request-id", b"its own")]
        )
        await exchange.flush()
        await trio.sleep(2)
        for start in range(0, len(text), size):
            exchange.write(text[start : start + size])
            await exchange.flush()
            await trio.lowlevel.checkpoint()
        await exchange.finish()

    return handler


SAID = rb'data: {"content": "\"completion_tokens\": 999,", "usage": null}' + b"\n\n"
REPORTS = {
    "OpenAI": b'data: {"usage": {"prompt_tokens": 120, "completion_tokens": 34,'
    b'"prompt_tokens_details": {"cached_tokens": 100}}}\n\ndata: [DONE]\n\n',
    "Anthropic": b'data: {"usage":{"input_tokens":20,"cache_read_input_tokens":100,'
    b'"output_tokens":1}}\n\n' + SAID * 9 + b'data: {"usage":{"output_tokens":34}}\n\n',
    "llama.cpp": b'data: {"timings":{"cache_n":100,"prompt_n":20,"predicted_n":34}}\n\n',
}


@pytest.mark.parametrize("size", [3, 1000])
@pytest.mark.parametrize("api", REPORTS)
async def test_what_a_tenant_uses_reaches_the_metrics_and_the_log(fleet, caplog, api, size):
    caplog.set_level(logging.INFO)
    async with fleet(streaming(SAID + REPORTS[api] + SAID, size), access_log="json") as rig:
        asked = {"model": "small", "messages": [{"role": "user", "content": "a secret"}]}
        response = await rig.post(f"{CHAT}?a=secret", asked, SHOP)
        await rig.post(CHAT, {"model": "a secret"}, LAB)
        found = await samples(rig)
    [id] = response.all("x-request-id")
    assert rig.last.all("x-request-id") == [id]
    line, refused = (json.loads(e.message) for e in caplog.records if e.name.endswith("access"))
    expected = {"request_id": id, "tenant": "shop", "model": "small", "replica": "small"}
    expected |= {"status": 200, "input_tokens": 120, "output_tokens": 34, "first_token_seconds": 2}
    assert line.items() >= expected.items() and refused["error"] == "model_not_found"
    assert "secret" not in caplog.text + repr(found) and "sk-" not in caplog.text + repr(found)
    own = {"gen_ai_request_model": "small", "tenant": "shop"}
    for name, labels, value in [
        ("trio_longpoll_gateway_tokens_total", {"gen_ai_token_type": "input"}, 120),
        ("trio_longpoll_gateway_tokens_total", {"gen_ai_token_type": "output"}, 34),
        ("trio_longpoll_gateway_model_requests_total", {"error_type": ""}, 1),
        ("trio_longpoll_gateway_queue_seconds_count", {}, 1),
        ("gen_ai_server_time_to_first_token_seconds_sum", {}, 2),
        ("gen_ai_server_request_duration_seconds_count", {}, 1),
    ]:
        assert total(found, name, **own, **labels) == pytest.approx(value)
    errors = {"tenant": "lab", "gen_ai_request_model": "_OTHER", "error_type": "model_not_found"}
    assert total(found, "trio_longpoll_gateway_model_requests_total", **errors) == 1


async def test_time_in_the_queue_is_counted_and_a_callers_own_id_is_kept(fleet):
    async def call(id):
        response = await rig.post(CHAT, {"model": "one"}, LAB, f"X-Request-Id: {id}")
        assert (response.all("x-request-id") == [id]) == (" " not in id)

    async with fleet() as rig:
        await rig.add("one", streaming(SAID, 99), models=["one"], max_ongoing_requests=1)
        async with trio.open_nursery() as nursery:
            for id in "mine", "not an id":
                nursery.start_soon(call, id)
        assert total(
            await samples(rig), "trio_longpoll_gateway_queue_seconds_sum"
        ) == pytest.approx(2)


async def test_there_are_only_so_many_series(fleet, monkeypatch):
    monkeypatch.setattr(usage, "MOST_SERIES", 3)
    async with fleet(tenant_header="user") as rig:
        for number in range(10):
            await rig.post(CHAT, {"model": "small"}, LAB, f"User: {number}")
        found = await samples(rig)
    assert {e.labels["tenant"] for e in found if "tenant" in e.labels} == {"0", "1", "2", "_OTHER"}
    assert total(found, "trio_longpoll_gateway_model_requests_total") == 10
