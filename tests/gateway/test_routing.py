"""Which replica gets a request, and what the caller hears when none answers."""

import logging

import pytest
import trio

from tests.support.serving import open_raw
from trio_longpoll import Hedge, RoundRobin, open_client, open_gateway, open_host, open_server
from trio_longpoll.transports.http import open_replica

from .rig import die, echo, hang, in_turn, open_rig, read_response, refuse, request

pytestmark = pytest.mark.usefixtures("network")

ONE_SLOT = {"max_ongoing_requests": 1}


def after(seconds):
    async def handler(exchange):
        await trio.sleep(seconds)
        await echo(exchange)

    return handler


async def test_the_longest_prefix_of_whole_segments_wins():
    async with open_rig(routes={"/v1": "llm", "/v1/files/": "files", "/": "web"}) as rig:
        for service in ("llm", "files", "web"):
            await rig.add(service, echo, service)
        for path in ("/v1", "/v1/chat", "/v1/files", "/v1/files/1", "/v10", "/"):
            await rig.call(target=path)
    assert [id for id, _ in rig.seen] == ["llm", "llm", "files", "files", "web", "web"]


async def test_each_service_has_its_own_policy():
    policy = {"s": RoundRobin(), "t": RoundRobin()}
    async with open_rig(echo, echo, routes={"/": "s", "/t": "t"}, policy=policy) as rig:
        for id in "cd":
            await rig.add(id, echo, "t")
        for path in ["/", "/t"] * 20:
            await rig.call(target=path)
    assert sorted(id for id, _ in rig.seen) == sorted("abcd" * 10)


async def test_a_path_with_no_route_or_one_that_climbs_reaches_no_replica():
    async with open_rig(echo, routes={"/v1": "s"}) as rig:
        assert (await rig.call(target="/v2")).error == (404, "no_route")
        assert (await rig.call(target="/v1/%2e%2e/admin")).error == (400, "bad_path")
    assert not rig.seen


async def test_a_refused_post_goes_elsewhere_and_a_plain_503_goes_to_the_caller():
    async def unavailable(exchange):
        await exchange.respond(503, [], b"the app's own")

    handler = in_turn(refuse, echo, unavailable)
    async with open_rig(handler, handler) as rig:
        assert (await rig.call("POST", body=b"once")).body == b"once"
        assert {id for id, _ in rig.seen} == {"a", "b"}
        assert (await rig.call("POST", body=b"")).body == b"the app's own"


async def head_and_die(exchange):
    exchange.start(200, [], length=5)
    await exchange.flush()


@pytest.mark.parametrize("loss", [die, head_and_die])
@pytest.mark.parametrize(
    ("method", "allowed", "status"),
    [("GET", [], 200), ("POST", [], 502), ("PUT", [], 502), ("POST", ["post"], 200)],
)
async def test_only_a_safe_request_outlives_its_replica(method, allowed, status, loss):
    handler = in_turn(loss, echo)
    async with open_rig(handler, handler, idempotent_methods=allowed) as rig:
        response = await rig.call(method, body=b"x")
    assert (response.status, len(rig.seen)) == (status, 2 if status == 200 else 1)
    assert status == 200 or "was lost" in response.json["detail"]


async def test_any_request_goes_round_a_replica_that_takes_no_connection(network):
    async with open_rig(echo, echo) as rig:
        network.refusing.add(40001)
        network.cut(40001)
        assert {(await rig.call("POST", body=b"x")).status for _ in range(20)} == {200}


async def test_with_no_replica_the_caller_gets_503_and_the_log_the_reason(caplog):
    async with open_rig() as rig:
        response = await rig.call()
    assert response.error == (503, "no_replica") and response.all("retry-after") == ["1"]
    assert "none is listed under 'replicas/s/'" in caplog.text


@pytest.mark.parametrize("limit", ["reply_timeout", "attempt_timeout"])
async def test_a_replica_that_hangs_gives_504_and_its_work_is_cancelled(limit):
    async with open_rig(hang, **{limit: 2}) as rig:
        with trio.fail_after(2.1):
            response = await rig.call("POST", body=b"x")
        assert response.error == (504, limit) and limit in response.json["detail"]
        await trio.sleep(1)
        assert rig.running == rig.statistics.in_flight == 0


@pytest.mark.parametrize("rescue", [{"attempt_timeout": 1}, {"hedge": Hedge(ratio=1)}])
async def test_a_safe_request_is_rescued_from_a_replica_that_hangs(rescue):
    handler = in_turn(*[after(0.01)] * 30, hang, echo)
    async with open_rig(handler, handler, **rescue) as rig:
        with trio.fail_after(2):
            assert {(await rig.call()).status for _ in range(31)} == {200}
        await trio.sleep(1)
        assert len(rig.seen) == 32 and rig.running == rig.statistics.in_flight == 0


async def test_a_full_queue_turns_callers_away_at_once_and_a_long_wait_is_no_504():
    async def stream(exchange):
        exchange.start(200, [])
        await exchange.flush()
        await hang(exchange)

    options = {"max_queued_requests": 1, "reply_timeout": 5, "fail_fast": False}
    async with (
        open_rig(stream, fields=ONE_SLOT, **options) as rig,
        rig.connect(request()),
        rig.connect(request()) as waiting,
    ):
        await trio.sleep(1)
        with trio.fail_after(0.01):
            response = await rig.call()
        assert response.error == (503, "overloaded") and response.all("retry-after") == ["1"]
        assert (await read_response(waiting)).error == (503, "overloaded")


async def test_under_overload_the_replica_keeps_answering_and_the_rest_hear_early():
    outcomes = []

    async def call():
        began = trio.current_time()
        outcomes.append(((await rig.call()).status, trio.current_time() - began))

    async with (
        open_rig(after(0.1), fields=ONE_SLOT, reply_timeout=1) as rig,
        trio.open_nursery() as nursery,
    ):
        for _ in range(400):  # Four times what it can do, for ten seconds.
            nursery.start_soon(call)
            await trio.sleep(0.025)
    shed = sorted(seconds for status, seconds in outcomes if status == 503)
    assert sum(status == 200 for status, _ in outcomes) >= 95
    assert len(shed) > 280 and shed[len(shed) // 2] < 0.01


async def test_a_caller_that_leaves_frees_its_slot_or_its_place_and_cancels_the_work():
    async with open_rig(hang, fields=ONE_SLOT) as rig:
        async with rig.connect(request()):
            await trio.sleep(1)
            async with rig.connect(request()):
                await trio.sleep(1)
                assert (rig.statistics.in_flight, rig.statistics.queued) == (1, 1)
            await trio.sleep(1)
            assert rig.statistics.queued == 0
        await trio.sleep(2)
        assert rig.running == rig.statistics.in_flight == 0 and len(rig.seen) == 1


async def test_the_key_and_the_model_come_from_the_headers_that_the_operator_names():
    async def served_by(*headers):
        rig.seen.clear()
        for _ in range(20):
            await rig.call(headers=headers)
        return {id for id, _ in rig.seen}

    async with open_rig(echo, echo, key_header="X-Session", model_header="X-Model") as rig:
        await rig.add("m", echo, models=["big"])
        assert await served_by("x-model: big") == {"m"}
        owners = [await served_by(f"x-session: {number}") for number in range(6)]
        assert {len(each) for each in owners} == {1} and len(set.union(*owners)) > 1


@pytest.mark.parametrize(("header", "first"), [("X-Rank", b"/high"), (None, b"/low")])
async def test_a_priority_counts_only_in_a_header_that_the_operator_names(header, first):
    async with (
        open_rig(after(1), fields=ONE_SLOT, priority_header=header) as rig,
        rig.connect(request()),
        rig.connect(request("GET", "/low", ["X-Rank: -1"])),
        rig.connect(request("GET", "/high", ["X-Rank: 2"])),
    ):
        await trio.sleep(5)
        assert rig.seen[1][1].first == ("GET", first)
        assert (await rig.call(headers=["X-Rank: top"])).status == (400 if header else 200)


async def test_gateways_that_share_one_of_our_replicas_keep_to_its_capacity():
    running = most = 0

    async def app(scope, receive, send):
        nonlocal running, most
        if scope["type"] == "http":
            most = max(most, running := running + 1)
            await trio.sleep(0.1)
            running -= 1
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"done"})

    async def call(url):
        async with open_raw(url, request("POST", body=b"x")) as link:
            assert (await read_response(link)).body == b"done"

    async with (
        open_host() as host,
        open_replica(host, "s", app, max_ongoing_requests=2),
        open_gateway(host, {"/": "s"}, port=0) as one,
        open_gateway(host, {"/": "s"}, port=0) as two,
    ):
        async with trio.open_nursery() as nursery:
            for url in [one.url, two.url] * 10:
                nursery.start_soon(call, url)
        assert most == 2 and one.statistics()["s"].refusals + two.statistics()["s"].refusals


@pytest.mark.parametrize(("token", "reports"), [("writer", 1), ("reader", 0)])
async def test_a_gateway_reports_if_its_token_may_write_and_routes_either_way(token, reports):
    async with (
        open_rig(echo, report=False) as rig,
        open_server(rig.host, port=0, token="writer", read_token="reader") as server,
        open_client(server.url, token=token) as client,
        open_gateway(client, {"/": "s"}, port=0) as rig.gateway,
    ):
        await trio.sleep(100)
        assert (await rig.call()).status == 200
        assert len((await rig.host.get(prefixes=["_routers/s/"])).changed) == reports


async def test_the_access_log_names_the_replica_and_the_cause_but_not_the_query(caplog):
    caplog.set_level(logging.INFO, "trio_longpoll.gateway.access")
    async with open_rig(in_turn(after(0.25), die, hang), access_log=True) as rig:
        await rig.call("POST", "/x?secret=1", body=b"four")
        await rig.call("POST", body=b"")
        async with rig.connect(request()):
            await trio.sleep(5)
        await trio.sleep(5)
    answered, lost, left = [r.getMessage() for r in caplog.records if r.name.endswith(".access")]
    assert answered == '127.0.0.1 "POST /x" 200 4 0.250s replica=a'
    assert '"POST /" 502' in lost and lost.endswith("replica=a error=replica_lost")
    assert '"GET /" 499 0' in left
