"""Ordinary HTTP callers and servers through a gateway with nothing set, when there is too much."""

import json
import random
from collections import Counter

import pytest
import trio

from trio_longpoll import Hedge

from .rig import die, echo, hang, in_turn, open_rig, read_all

pytestmark = pytest.mark.usefixtures("network")

CHAT = "/v1/chat/completions"


def ask(model, padding=0):
    return json.dumps({"model": model, "prompt": f"{random.random()}" + " " * padding}).encode()


def after(seconds, status=200):
    async def handler(exchange):
        await read_all(exchange)
        await trio.sleep(seconds)
        await exchange.respond(status, [])

    return handler


def with_workers(count, seconds):
    """Like gunicorn, it queues requests, and finishes those whose caller has left."""
    workers = trio.Semaphore(count)

    async def handler(exchange):
        async with workers:
            await trio.sleep(seconds)
        await exchange.respond(200, [])

    return handler


@pytest.mark.parametrize("capacity", [5, 100])
async def test_callers_that_close_their_connections_get_most_of_the_capacity(capacity):
    answered = []

    async def call():
        with trio.move_on_after(1):
            if (await rig.call("POST", body=b"x")).status == 200:
                answered.append(trio.current_time())

    handlers = with_workers(5, 0.1), with_workers(5, 0.1)
    async with (
        open_rig(*handlers, fields={"max_ongoing_requests": capacity}) as rig,
        trio.open_nursery() as nursery,
    ):
        for _ in range(1800):
            nursery.start_soon(call)
            await trio.sleep(1 / 200)
    assert sum(6 < at <= 9 for at in answered) > 0.9 * 300


@pytest.mark.parametrize("status", [404, 429, 500, 503])
async def test_a_replica_that_answers_only_errors_gets_no_more_than_its_share(status):
    async def keep_calling():
        for _ in range(30):
            await rig.call("POST", body=b"x")

    async with open_rig(after(0, status), *[after(0.1)] * 3) as rig, trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(keep_calling)
    assert Counter(id for id, _ in rig.seen)["a"] <= 60


@pytest.mark.parametrize(
    ("options", "flood", "quiet"),
    [
        ({"api_keys": ["f", "q"]}, "Authorization: Bearer f", "Authorization: Bearer q"),
        ({"tenant_header": "X-Team"}, "X-Team: f", "X-Team: q"),
    ],
)
async def test_a_quiet_tenant_is_answered_promptly_beside_a_flood(options, flood, quiet):
    fields = {"max_ongoing_requests": 5}
    async with (
        open_rig(after(0.1), fields=fields, max_queued_requests=50, **options) as rig,
        trio.open_nursery() as nursery,
    ):
        for _ in range(8):
            for _ in range(40):
                nursery.start_soon(rig.call, "POST", "/", [flood], b"x")
            await trio.sleep(0.05)
            with trio.fail_after(0.21):
                assert (await rig.call("POST", "/", [quiet], b"x")).status == 200


@pytest.mark.parametrize(
    ("limit", "padding"),
    [({"max_queued_requests": 20}, 0), ({"max_buffered_bytes": 2**21}, 70_000)],
)
async def test_a_flood_for_one_model_leaves_another_its_room(limit, padding):
    statuses = Counter()

    async def call(model):
        statuses[model, (await rig.call("POST", CHAT, body=ask(model, padding))).status] += 1

    async with open_rig(openai=True, **limit) as rig:
        await rig.add("a", hang, models=["busy"], max_ongoing_requests=1)
        await rig.add("b", after(1), models=["idle"], max_ongoing_requests=1)
        async with trio.open_nursery() as nursery:
            for model in ["busy"] * 40 + ["idle"] * 5:
                nursery.start_soon(call, model)
                await trio.sleep(0.01)
            await trio.sleep(10)
            nursery.cancel_scope.cancel()
    assert statuses["idle", 200] == 5 and statuses["busy", 503] > 10


@pytest.mark.parametrize(
    ("options", "headers"), [({"reply_timeout": 5}, []), ({}, ["X-Stainless-Read-Timeout: 5"])]
)
async def test_a_request_for_a_model_that_could_not_be_answered_in_time_is_refused_at_once(
    options, headers
):
    fields = {"models": ["m"], "max_ongoing_requests": 1}
    waits = []

    async def call():
        began = trio.current_time()
        if (await rig.call("POST", CHAT, headers, ask("m"))).status == 503 and began > 40:
            waits.append(trio.current_time() - began)

    async with (
        open_rig(after(1), fields=fields, openai=True, **options) as rig,
        trio.open_nursery() as nursery,
    ):
        for _ in range(300):
            nursery.start_soon(call)
            await trio.sleep(0.25)
    assert sum(wait < 0.01 for wait in waits) > 0.8 * len(waits) > 50


async def test_a_hedged_request_outlives_errors_and_losses_and_keeps_no_slot():
    async def lose(exchange):
        await trio.sleep(0.5)
        await die(exchange)

    # The first 500 and the loss race each other, and so do the two attempts of the retry.
    troubles = after(0.2, 500), lose, after(0.2, 500), after(0.5)
    handler = in_turn(*[after(0.01)] * 30, *troubles)
    async with open_rig(handler, handler, handler, hedge=Hedge(ratio=1)) as rig:
        assert {(await rig.call()).status for _ in range(31)} == {200}
        assert (len(rig.seen), rig.statistics.in_flight) == (34, 0)


async def test_the_gateway_says_whether_it_is_ready_for_a_model():
    async with open_rig(echo, fields={"models": ["up"]}) as rig:
        await rig.list("b", "http://127.0.0.1:77", models=["down"])
        for query, status in ("", 200), ("?model=up", 200), ("?model=down", 503):
            assert (await rig.call("GET", f"/_gateway/ready{query}")).status == status


async def test_a_caller_is_told_the_true_reason_why_there_is_no_replica():
    class Nobody:
        def choose(self, candidates, context):
            return None

    async with open_rig(openai=True, policy=Nobody()) as rig:

        async def reason():
            return (await rig.call("POST", CHAT, body=ask("m"))).json["error"]["message"]

        await rig.host.publish({"replicas/s/a": "http://127.0.0.1:77"})
        assert "every record is malformed" in await reason()
        await rig.add("a", echo, models=["other"])
        await rig.list("b", "http://127.0.0.1:77", models=["m"])
        assert (await reason()).endswith("of 1 listed, 1 unavailable")
        await rig.add("b", echo, models=["m"])
        assert "the policy chose none" in await reason()
