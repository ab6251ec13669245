"""A request is answered by the model that it names, wherever it names it."""

import json
from collections import Counter
from contextlib import asynccontextmanager

import pytest
import trio

from tests.gateway.rig import die, echo, hang, open_rig
from trio_longpoll import open_gateway

pytestmark = pytest.mark.usefixtures("network")

CHAT = "/v1/chat/completions"
FORM = ["Content-Type: multipart/form-data; boundary=cut"]


def form(model):
    file = b'name="file"; filename="model"\r\n\r\nname="model"\r\n\r\nsmall\r\n--cu'
    parts = [file, b'name="model"\r\n\r\n' + model.encode()]
    start = b"--cut\r\nContent-Disposition: form-data; "
    return b"".join(start + each + b"\r\n" for each in parts) + b"--cut--\r\n"


def said(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@asynccontextmanager
async def two_models(**options):
    async with open_rig(openai=True, **options) as rig:
        for id in "large", "small":
            await rig.add(id, echo, serves=[id])
        await trio.sleep(0.1)
        yield rig


def who(rig):
    ids = {id for id, _ in rig.seen}
    rig.seen.clear()
    return ids


async def settle(rig, **settings):
    await rig.host.publish({"_services/s": settings})
    await trio.sleep(0.1)


@pytest.mark.parametrize(
    ("target", "headers", "body"),
    [
        *(
            (path, [], b'{"model": "large"}')
            for path in ("/chat/completions", "/tokenize", "/rerank", "/v2/embed", "/anything")
        ),
        (CHAT, [], b'{"model": "large", "prompt": "half an emoji: \\ud83d"}'),
        (CHAT, [], b'{"model": "small", "temperature": NaN, "mod\\u0065l": "large"}'),
        (CHAT, [], '{"model": "large"}'.encode("utf-8-sig")),
        (CHAT, [], '{"model": "large"}'.encode("utf-16")),
        (CHAT, ["Content-Type: text/plain"], b'{"model": "large"}'),
        ("/v1/messages/batches", [], b'{"requests": [{"params": {"model": "large"}}]}'),
        ("/v1/audio/transcriptions", FORM, form("large")),
        ("/props?a=b&model=large", [], None),
    ],
)
async def test_a_model_is_found_wherever_it_is_named_and_so_is_an_alias(target, headers, body):
    method = "GET" if body is None else "POST"
    async with two_models() as rig:
        for _ in range(8):
            assert (await rig.call(method, target, headers, body)).body == (body or b"")
        assert who(rig) == {"large"}
        await settle(rig, models={"large": ["small"]})
        answer = (await rig.call(method, target, headers, body)).body
        if body is None:
            assert rig.last.first == ("GET", b"/props?a=b&model=small")
        elif headers == FORM:
            assert answer == form("small")
        else:
            expected = json.dumps(json.loads(body)).replace("large", "small")
            assert json.dumps(json.loads(answer)) == expected
        assert who(rig) == {"small"}


@pytest.mark.parametrize(
    ("headers", "body", "code"),
    [
        ([], b"{}", "model_required"),
        ([], b'{"model": "large"', "model_required"),
        (["Content-Encoding: gzip"], b"\x1f\x8b", "model_required"),
        (FORM, b"--other\r\n", "bad_request"),
        (["Content-Type: multipart/form-data"], form("large"), "bad_request"),
        ([], b'{"model": "huge"}', "model_not_found"),
    ],
)
async def test_where_replicas_differ_no_model_is_guessed(headers, body, code):
    async with two_models() as rig:
        assert (await rig.call("POST", CHAT, headers, body)).error[1] == code
    assert not rig.seen


async def test_a_name_that_none_lists_is_passed_on_only_while_all_serve_the_same():
    async with open_rig(openai=True) as rig:
        for id in "ab":
            await rig.add(id, echo, serves=["file.gguf"])
        await trio.sleep(0.1)
        assert (await rig.post(CHAT, {"model": "gpt"})).json == {"model": "gpt"}
        await rig.add("c", echo, serves=503)  # One that is starting changes nothing for this name.
        assert (await rig.post(CHAT, {"model": "gpt"})).status == 200
        rig.serves["c"] = ["other"]
        await trio.sleep(2)
        assert (await rig.post(CHAT, {"model": "gpt"})).error == (404, "model_not_found")
    assert "c" not in who(rig)


async def test_a_request_waits_for_an_engine_that_is_still_loading():
    async def load():
        await trio.sleep(2)
        rig.serves["late"] = ["late"]

    async with two_models() as rig:
        await rig.add("late", echo, serves=503)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(load)
            assert (await rig.post(CHAT, {"model": "late"})).status == 200
    assert who(rig) == {"late"}


async def test_adapters_are_found_and_lost_and_a_passing_error_changes_nothing():
    async with two_models() as rig:
        for serves, status in (["small", "lora"], 200), (500, 200), (["small"], 503):
            rig.serves["small"] = serves
            await trio.sleep(5.1)
            assert (await rig.post(CHAT, {"model": "lora"})).status == status
        assert who(rig) == {"small"}


async def test_another_engine_at_the_same_address_is_asked_before_it_is_used():
    async with open_rig(openai=True) as rig:
        await rig.add("a", die, serves=["old"])
        await trio.sleep(0.1)
        rig.serves["a"] = ["new"]
        assert (await rig.post(CHAT, {"model": "old"})).status == 502
        assert (await rig.post(CHAT, {"model": "old"})).status == 503
    assert len(rig.seen) == 1


@pytest.mark.parametrize("how", ["serves", "models"])
async def test_a_model_whose_only_replica_has_gone_is_a_503_and_much_later_a_404(how):
    async with open_rig(openai=True) as rig:
        for id in "large", "small":
            await rig.add(id, echo, **{how: [id]})
        await trio.sleep(0.1)
        await rig.host.publish(remove=["replicas/s/large"])
        response = await rig.post(CHAT, {"model": "large"})
        assert (response.status, response.all("retry-after")) == (503, ["1"])
        await trio.sleep(601)
        assert (await rig.post(CHAT, {"model": "large"})).status == 404
    assert not rig.seen


async def test_an_alias_falls_back_at_once_and_returns_when_it_can():
    async def answered_by():
        began = trio.current_time()
        model = (await rig.post(CHAT, {"model": "chat"})).json["model"]
        assert who(rig) == {model} and trio.current_time() - began < 1
        return model

    async with two_models() as rig:
        aliases = {"chat": ["large", "small"]}
        await settle(rig, models=aliases)
        assert await answered_by() == "large"
        await settle(rig, models=aliases, drained=["large"])
        assert await answered_by() == "small"
        await settle(rig, models={"chat": "nonsense", "b": 1})  # A bad setting changes nothing.
        assert await answered_by() == "large"
        # A replica that has died unseen is found out by the request, which has not run.
        await rig.list("large", "http://127.0.0.1:1", models=["large"])
        assert await answered_by() == "small"


@pytest.mark.parametrize("stated", [(), ("large",)])
async def test_the_list_of_models_is_everyones_and_keeps_what_engines_say(stated):
    async with open_rig(openai=True) as rig:
        await rig.add("a", echo, serves=["large"], models=stated)
        await rig.add("b", echo, serves=["small"])
        await settle(rig, models={"chat": ["large"]})
        listed = (await rig.call(target="/v1/models")).json["data"]
        assert [(each["id"], each["max_model_len"]) for each in listed] == [
            (name, 4096) for name in ("chat", "large", "small")
        ]
        page = (await rig.call(target="/v1/models", headers=["Anthropic-Version: 1"])).json
        assert (page["has_more"], page["last_id"], page["data"][0]["type"]) == (
            False,
            "small",
            "model",
        )
        await settle(rig, models={"chat": ["large"]}, drained=["a"])
        ready = {"chat": False, "large": False, "small": True}
        assert (await rig.call(target="/_gateway/ready")).json["models"] == ready
        for name, is_ready in ready.items():
            response = await rig.call(target=f"/_gateway/ready?model={name}")
            assert response.status == (200 if is_ready else 503)


@pytest.mark.parametrize("system", ["Be brief.", "Be thorough. " * 200])
async def test_a_conversation_stays_on_one_version(system):
    async with open_rig(openai=True) as rig:
        for id in "abcd":
            await rig.add(id, echo, version="v1" if id < "c" else "v2", models=["m"])
        await settle(rig, split={"v1": 50, "v2": 50})
        homes = Counter()
        for number in range(16):
            turns = [f"conversation {number}"] + ["and so on " * 30] * 14
            for length in range(1, 16, 2):
                await rig.post(
                    CHAT, {"model": "m", "system": system, "messages": said(*turns[:length])}
                )
            [home] = who(rig)
            homes[home] += 1
    assert {id < "c" for id in homes} == {False, True}


async def test_gateways_that_share_nothing_send_a_conversation_to_the_same_replica():
    async with (
        open_rig(echo, echo, echo, echo, openai=True) as rig,
        open_gateway(rig.host, {"/": "s"}, port=0, openai=True) as second,
    ):
        first, homes = rig.gateway, set()
        for number in range(20):
            # Anthropic's clients move their mark for the cache to the last message.
            marked = [{"type": "text", "text": f"Hi {number}", "cache_control": {}}]
            for rig.gateway, turns in (
                (first, [marked]),
                (second, [f"Hi {number}", "Yes?", "x" * 2000]),
            ):
                await rig.post("/v1/messages", {"model": "m", "messages": said(*turns)})
            [home] = who(rig)
            homes.add(home)
    assert len(homes) == 4


@pytest.mark.parametrize("field", ["system", "tools"])
async def test_anthropics_requests_that_share_a_long_start_share_a_replica(field):
    homes = set()
    async with open_rig(echo, echo, echo, openai=True) as rig:
        for start in range(10):
            for number in range(4):
                shared = {field: [{"text": f"{start} " * 1000}]}
                await rig.post("/v1/messages", {**shared, "messages": said(f"question {number}")})
            [home] = who(rig)
            homes.add(home)
    assert len(homes) > 1


@pytest.mark.parametrize(("idempotent", "told"), [([], ["false"]), (["POST"], [])])
@pytest.mark.parametrize(("handler", "status"), [(hang, 504), (die, 502)])
async def test_a_client_is_told_not_to_repeat_what_may_have_run(handler, status, idempotent, told):
    async with open_rig(
        handler, openai=True, reply_timeout=9, idempotent_methods=idempotent
    ) as rig:
        response = await rig.post(CHAT, {})
    assert (response.status, response.all("x-should-retry")) == (status, told)


async def test_a_web_site_beside_the_models_is_left_alone():
    async with open_rig(echo, routes={"/v1": "s", "/": "web"}, openai=True, api_keys=["k"]) as rig:
        await rig.add("site", echo, "web")
        response = await rig.post("/form", {"model": "T"}, "Authorization: Bearer k")
    assert response.status == 200 and not response.all("x-request-id")
