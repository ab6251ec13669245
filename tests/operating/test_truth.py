"""What the status says of a real router, as things go wrong and then come right."""

import time
from contextlib import asynccontextmanager, suppress
from itertools import count

import pytest
import trio

from tests.cli.running import state_of
from tests.routing.fleet import only, open_fleet
from tests.support.serving import ask
from trio_longpoll import BackPressureError, Reply, open_host, open_router, open_server
from trio_longpoll._core.tasks.nursery import open_hidden_nursery
from trio_longpoll._core.tasks.slices import run_at_once
from trio_longpoll._routing.operating.reports import Ages
from trio_longpoll._routing.operating.status import status_steps
from trio_longpoll.testing import ScriptedReplicas
from trio_longpoll.transports.http import HTTPTransport, Request, serve_replica

pytestmark = pytest.mark.usefixtures("autojump_clock")


async def status_of(host, ages=None):
    [service] = run_at_once(status_steps(await state_of(host), ages=ages))
    return service


def states(service):
    return {each.id: each.state for each in service.replicas}


@asynccontextmanager
async def calling(router, rate, request=lambda number: None, patience=float("inf"), **options):
    """Callers that come at a steady rate, however the others fare."""

    async def call(number):
        with suppress(BackPressureError), trio.CancelScope() as scope:
            # Another task cancels it, so the router sees no deadline, as with an HTTP caller.
            nursery.start_soon(leave, scope)
            await router.call(request(number), **options)

    async def leave(scope):
        await trio.sleep(patience)
        scope.cancel()

    async def arrive():
        for number in count():
            nursery.start_soon(call, number)
            await trio.sleep(1 / rate)

    async with open_hidden_nursery() as nursery:
        nursery.start_soon(arrive)
        yield


@asynccontextmanager
async def open_service(ids, seconds=0.02, **options):
    async with open_fleet(ids, report=True, **options) as (router, fleet):
        for script in fleet.values():
            script.seconds = seconds
        yield router, fleet


async def test_replicas_that_hang_are_named_within_seconds_though_no_caller_leaves():
    gate = trio.Event()
    async with (
        open_service("ab", capacity=5) as (router, fleet),
        calling(router, 10, lambda number: gate if number >= 50 else None),
    ):
        await trio.sleep(4.9)
        assert (await status_of(fleet.host)).severity == "ok"
        await trio.sleep(4)
        assert states(await status_of(fleet.host)) == {"a": "stuck", "b": "stuck"}
        await trio.sleep(56)
        service = await status_of(fleet.host)
        [calls] = service.models
        assert calls.waiting > 580 and calls.waited >= 58
        assert service.problems == [calls.problem] and f"{calls.waited} s" in calls.problem
        gate.set()
        await trio.sleep(15)
        assert (await status_of(fleet.host)).problems == []


async def test_calls_that_hang_are_noticed_while_their_replica_answers_others():
    async with (
        open_service("a") as (router, fleet),
        calling(router, 10, lambda number: trio.Event() if number % 2 else None),
    ):
        await trio.sleep(8)
        assert states(await status_of(fleet.host)) == {"a": "stuck"}


async def test_neither_long_calls_nor_long_streams_are_a_problem_where_they_are_usual():
    async def listen():
        async with router.stream(None) as chunks:
            await chunks.receive()
            await trio.sleep_forever()

    async with open_service("ab", seconds=20) as (router, fleet), open_hidden_nursery() as nursery:
        await router.call(None)
        nursery.start_soon(listen)
        async with calling(router, 0.1):
            for _ in range(120):
                await trio.sleep(1)
                assert (await status_of(fleet.host)).severity == "ok"


async def test_shed_calls_are_a_problem_of_their_model_alone():
    async with open_service("", max_queued_requests=2) as (router, fleet):
        fleet.add("a", models=["chat"], max_ongoing_requests=1)
        fleet.add("b", models=["embed"])
        fleet["a"].seconds = 0.1
        await trio.sleep(0.1)
        async with (
            calling(router, 100, model="chat", where=only("a")),
            calling(router, 10, model="embed"),
        ):
            await trio.sleep(3)
            service = await status_of(fleet.host)
    chat, embed = service.models
    assert chat.shed / chat.recent == pytest.approx(0.9, abs=0.02)
    assert (embed.model, embed.shed, embed.problem) == ("embed", 0, "")
    assert service.severity == "sick"
    assert service.problems == [f"model chat: of the last {chat.recent} calls, {chat.shed} shed"]


@pytest.mark.parametrize(("every", "is_sick"), [(1, True), (2, True), (5, False)])
async def test_callers_that_give_up_are_a_problem_unless_they_are_few(every, is_sick):
    async with (
        open_service("ab", ejection=None) as (router, fleet),
        calling(router, 40, lambda number: None if number % every else trio.Event(), 0.05),
    ):
        await trio.sleep(4)
        service = await status_of(fleet.host)
    assert service.models[0].gave_up / service.models[0].recent == pytest.approx(1 / every, 0.1)
    assert any("given up" in each for each in service.problems) == is_sick


async def test_an_answer_of_too_many_requests_counts_as_shed_and_a_rejection_as_answered():
    replies = [Reply(0), Reply(0, rejected=True), Reply(0, failed=True), Reply(0, overloaded=True)]
    async with open_host() as host:
        replicas = ScriptedReplicas(host)
        replicas.add("s", "a").respond = replies.__getitem__
        async with open_router(host, "s", replicas, report=True) as router:
            for number in range(4):
                await router.call(number, model=f"made up {number}")
            await trio.sleep(2)
            [calls] = (await status_of(host)).models
    assert (calls.model, calls.recent, calls.failed, calls.shed, calls.gave_up) == ("", 4, 1, 1, 0)


async def test_a_malformed_record_that_routers_still_use_stops_no_calls():
    async with open_service("a") as (router, fleet), calling(router, 10):
        fleet.host.notify_changed({"replicas/s/a": {"address": 5}})
        await trio.sleep(3)
        service = await status_of(fleet.host)
    assert service.problems == [] and states(service) == {"a": "malformed"}
    assert service.replicas[0].reason.endswith("routers still use it as it was")


async def test_a_replica_that_fails_every_call_is_never_ok_under_light_load():
    async with open_service("abc") as (router, fleet), calling(router, 2):
        fleet["a"].failing = True
        while not fleet["a"].requests:  # noqa: ASYNC110
            await trio.sleep(1)
        await trio.sleep(2)
        seen = set()
        for _ in range(300):
            await trio.sleep(1)
            seen.add(states(await status_of(fleet.host))["a"])
    assert "ejected" in seen and "ok" not in seen


async def test_a_verdict_shows_its_age_once_the_calls_stop_and_then_lapses():
    async with open_service("abc") as (router, fleet):
        fleet["a"].seconds = 0.5
        async with calling(router, 20):
            await trio.sleep(10)
        for _ in range(5):
            await router.call(None, where=only("a"))
        await trio.sleep(20)
        slow = (await status_of(fleet.host)).replicas[0]
        assert slow.state == "slow" and 17 < slow.age < 22
        assert slow.reason.endswith(f", {slow.age} s ago")
        await trio.sleep(45)
        service = await status_of(fleet.host)
    assert (service.severity, service.age, service.models) == ("notice", None, [])
    assert service.replicas[0].state == "suspect" and "a minute ago" in service.replicas[0].reason


async def test_one_caller_that_presses_stop_makes_no_replica_slow():
    async with open_service("ab") as (router, fleet):
        for _ in range(20):
            await router.call(None)
        with trio.move_on_after(0.07):
            await router.call(trio.Event())
        await trio.sleep(2)
        assert (await status_of(fleet.host)).severity == "ok"


async def test_an_ejection_names_the_status_and_the_next_try(network):
    def answering(status):
        async def app(scope, receive, send):
            if scope["type"] == "http":
                await send({"type": "http.response.start", "status": status})
                await send({"type": "http.response.body"})

        return app

    async with open_host() as host, open_hidden_nursery() as nursery:
        for id, status in {"a": 200, "b": 200, "c": 502}.items():
            nursery.start_soon(lambda i=id, s=status: serve_replica(host, "s", answering(s), id=i))
        await trio.sleep(1)
        async with open_router(host, "s", HTTPTransport(), report=True) as router:
            while not router.statistics().ejections:
                await router.call(Request("GET", "/"))
            await trio.sleep(3.2)
            reason = (await status_of(host)).replicas[0].reason
    assert reason[:-3] == "5 calls failed in a row, the last with status 502; next try in "
    assert reason[-3:] in ("7 s", "8 s")


async def test_an_address_with_no_scheme_is_explained_in_plain_words():
    async with open_host() as host:
        host.notify_changed({"replicas/s/a": {"address": "127.0.0.1:8001"}})
        async with open_router(host, "s", HTTPTransport(), report=True):
            await trio.sleep(2)
            reason = (await status_of(host)).replicas[0].reason
    assert reason.endswith("as in 'http://127.0.0.1:8001'") and "Error" not in reason


def report(age, **fields):
    return {"format": 1, "time": time.time() - age, "calls": 10, **fields}


async def test_a_report_that_is_late_leaves_the_sums_and_is_a_problem(network, host):
    async def look():
        return (await ask(server.url, "GET", "/v1/status")).json["services"][0]

    async with open_server(host) as server:
        host.notify_changed({"replicas/s/a": {"address": "a"}, "_routers/s/killed": report(0)})
        assert (await look())["problems"] == []
        await trio.sleep(4)
        service = await look()  # No key has changed.
        assert (service["calls"], service["severity"]) == (None, "sick")
        host.notify_changed({"_routers/s/restarted": report(1)})
        await trio.sleep(1)
        service = await look()
    assert (service["routers"], service["calls"], round(service["age"])) == (1, 10, 1)
    [problem] = service["problems"]
    assert "router killed" in problem and "5 s old" in problem


@pytest.mark.parametrize("end", ["returns", "is replaced", "is forgotten"])
async def test_a_router_that_stays_silent_past_its_lease_is_still_a_problem(host, end):
    async def problems_after(seconds):
        await trio.sleep(seconds)
        return (await status_of(host, ages)).problems

    ages = Ages(trio.current_time)
    reports = {f"_routers/s/{id}": report(0) for id in ("paused", "stopped")}
    host.notify_changed({"replicas/s/a": {"address": "a"}, **reports})
    assert not await problems_after(0)
    await host.publish(remove=["_routers/s/stopped"])
    assert len(await problems_after(9)) == 1
    await host.publish(remove=["_routers/s/paused"])
    [problem] = await problems_after(20)
    assert "router paused has been silent for 29 s" in problem
    if end != "is forgotten":
        host.notify_changed({f"_routers/s/{'paused' if end == 'returns' else 'new'}": report(0.1)})
    assert not await problems_after(32 if end == "is forgotten" else 1)


@pytest.mark.parametrize(("uptime", "problems"), [(600, 1), (1, 0)])
async def test_a_late_reader_takes_no_older_router_for_a_silent_ones_successor(
    host, uptime, problems
):
    ages, other = Ages(trio.current_time), report(0)
    other["started"] = other["time"] - uptime
    reports = {"_routers/s/paused": report(5), "_routers/s/other": other}
    host.notify_changed({"replicas/s/a": {"address": "a"}, **reports})
    assert len((await status_of(host, ages)).problems) == 1
    await trio.sleep(1)
    await host.publish(remove=["_routers/s/paused"])
    assert len((await status_of(host, ages)).problems) == problems


async def test_a_report_from_before_the_servers_restart_is_late_at_first_sight(host):
    host.notify_changed({"_routers/s/gone": report(100), "_routers/s/idle": {"format": 1}})
    service = await status_of(host)
    assert service.routers == 1 and "100 s old" in service.problems[0]


@pytest.mark.parametrize("behind", [-3600, 3600])
async def test_a_routers_wrong_clock_neither_hides_nor_feigns_its_death(host, behind):
    ages = Ages(trio.current_time)
    for _ in range(2):
        await trio.sleep(1)
        host.notify_changed({"_routers/s/r": report(behind)})
        service = await status_of(host, ages)
    assert service.routers == 1
    await trio.sleep(4)
    assert (await status_of(host, ages)).routers == 0


async def test_an_outage_is_over_after_a_few_good_calls_though_calls_are_rare():
    async with open_service("a") as (router, fleet), calling(router, 0.5):
        fleet["a"].failing = True
        await trio.sleep(60)
        assert (await status_of(fleet.host)).problems
        fleet["a"].failing = False
        await trio.sleep(15)
        assert (await status_of(fleet.host)).severity == "ok"


async def test_a_replica_that_fails_now_and_then_stays_failing_though_calls_are_rare():
    async with open_host() as host:
        replicas = ScriptedReplicas(host)
        replicas.add("s", "a").respond = lambda number: Reply(0, failed=number % 4 == 0)
        async with (
            open_router(host, "s", replicas, report=True) as router,
            calling(router, 0.5, lambda number: number),
        ):
            await trio.sleep(20)
            for _ in range(100):
                await trio.sleep(1)
                assert states(await status_of(host)) == {"a": "failing"}
