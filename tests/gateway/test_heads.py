"""The gateway as an intermediary, by RFC 9110 and RFC 9112."""

import pytest
import trio

from tests.support.serving import read_until
from tests.support.wires import switch
from tests.test_opentelemetry import traces  # noqa: F401

from .rig import chunked, die, echo, in_turn, open_rig, read_response, refuse, request, sending

pytestmark = pytest.mark.usefixtures("network")


async def test_the_target_and_repeated_headers_pass_as_they_came():
    async def handler(exchange):
        await exchange.respond(201, [(b"set-cookie", b"a=1"), (b"set-cookie", b"b=2")], b"made")

    async with open_rig(handler, fields={"path": "/base"}) as rig:
        sent = ["X-A: 1", "traceparent: 00-ab-cd-01", "X-A: 2", "Authorization: Basic eA=="]
        response = await rig.call("DELETE", "/a%2Fb/c%20d?x=../1&y=%26", sent)
    assert rig.last.first == ("DELETE", b"/base/a%2Fb/c%20d?x=../1&y=%26")
    assert (rig.last.all("x-a"), rig.last.all("traceparent")) == (["1", "2"], ["00-ab-cd-01"])
    assert rig.last.all("authorization") == ["Basic eA=="]
    assert (response.status, response.body) == (201, b"made")
    assert response.all("set-cookie") == ["a=1", "b=2"] and len(response.all("date")) == 1


async def test_hop_by_hop_headers_stop_at_the_gateway_in_both_directions():
    async def handler(exchange):
        private = [(b"connection", b"x-back"), (b"x-back", b"1"), (b"keep-alive", b"timeout=5")]
        await exchange.respond(200, [*private, (b"replica-report", b"t ok 0"), (b"x-kept", b"1")])

    sent = ["Connection: X-Hop, Host, X-Forwarded-For", "X-Hop: 1", "TE: trailers", "Keep-Alive: 1"]
    async with open_rig(handler) as rig:
        response = await rig.call(headers=[*sent, "Proxy-Authorization: Basic eA=="])
    assert {name.decode() for name, _ in rig.last.headers} == {
        *("host", "via", "replica-token"),
        *("x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"),
    }
    assert {name for name, _ in response.headers} == {b"date", b"content-length", b"x-kept"}


CLAIMS = ["X-Forwarded-For: 10.1.1.1", "X-Forwarded-Proto: https", "X-Forwarded-Host: shop.test"]


async def test_a_caller_cannot_say_where_it_is_from():
    more = ["Forwarded: for=10.1.1.1", "X-Real-IP: 10.1.1.1", "X_Forwarded_For: 10.1.1.1"]
    async with open_rig(echo) as rig:
        await rig.call(headers=[*CLAIMS, *more, "Via: 1.0 edge"])
    assert not any(b"10.1.1.1" in value for _, value in rig.last.headers)
    assert rig.last.all("x-forwarded-proto") == ["http"]
    assert rig.last.all("x-forwarded-host") == rig.last.all("host") == ["front.localhost"]
    assert rig.last.all("via") == ["1.0 edge, 1.1 trio-longpoll"]


async def test_a_trusted_proxy_in_front_can():
    async with open_rig(echo, trust_forwarded=True, rewrite_host=True) as rig:
        await rig.call(headers=CLAIMS)
    assert rig.last.all("x-forwarded-for") == ["10.1.1.1, 127.0.0.1"]
    assert rig.last.all("x-forwarded-proto") == ["https"]
    assert rig.last.all("x-forwarded-host") == ["shop.test"]
    assert rig.last.all("host") == ["127.0.0.1:40001"]


async def test_a_caller_cannot_pass_for_a_router():
    async with open_rig(echo) as rig:
        await rig.call(headers=["Replica-Token: mine", "Replica_Token: mine"])
        assert not any(value == b"mine" for _, value in rig.last.headers)
        assert len(rig.last.all("replica-token")) == 1
        for path in ("/_replica/probe", "/%5Freplica//probe"):
            assert (await rig.call("OPTIONS", path)).error == (404, "no_route")


async def test_a_request_cannot_choose_its_upstream(network):
    async with open_rig(echo) as rig:
        assert (await rig.call(target="http://127.0.0.1:9/x")).status == 200
        assert rig.last.first == ("GET", b"/x")
        async with rig.connect(request("CONNECT", "127.0.0.1:9")) as link:
            assert (await read_response(link)).status == 400
        assert (await rig.send(b"GET / HTTP/1.1\r\nHost: a/b@c\r\n\r\n")).status == 400
    assert len(rig.seen) == 1 and 9 not in {port for _, port in network.attempts}


@pytest.mark.parametrize(
    "framing",
    [
        ["Content-Length: 5", "Transfer-Encoding: chunked"],
        ["Transfer-Encoding: chunked", "Content-Length: 5"],
        ["Content-Length: 5", "Content-Length: 0"],
        ["Content-Length: +5"],
        ["Content-Length : 5"],
        ["Transfer-Encoding: gzip, chunked"],
        ["Transfer-Encoding: chunked", "Transfer-Encoding: identity"],
        ["X: 1", " Content-Length: 5"],
    ],
)
async def test_ambiguous_framing_is_refused_and_nothing_after_it_is_read(framing):
    data = request("POST", "/", framing) + b"0\r\n\r\n" + request()
    async with open_rig(echo) as rig, rig.connect(data) as link:
        answer = await read_until(link)
    assert answer[9:12] in (b"400", b"501") and answer.count(b"HTTP/1.1 ") == 1
    assert not rig.seen


async def test_a_bad_chunk_is_the_callers_fault_and_the_replica_never_has_a_whole_body():
    async with open_rig(echo) as rig:
        head = request("POST", "/", ["Transfer-Encoding: chunked"])
        assert (await rig.send(head + chunked(b"one") + b"zz\r\n")).error == (400, "bad_request")
        assert rig.statistics.replicas["a"].state == "usable" and not rig.statistics.in_flight


async def test_responses_with_no_body_keep_the_connection_in_step():
    async def handler(exchange):
        await exchange.respond(int(exchange.path[1:]), [(b"etag", b'"1"')], b"12345")

    async with open_rig(handler) as rig, rig.connect() as link:
        for method, status, body in [("HEAD", 200, b""), ("GET", 304, b""), ("GET", 204, b"")] * 2:
            await link.send_all(request(method, f"/{status}"))
            response = await read_response(link, method)
            assert (response.status, response.body) == (status, body)
            assert response.all("content-length") == (["5"] if method == "HEAD" else [])
        await link.send_all(request("GET", "/200"))
        assert (await read_response(link)).body == b"12345"


async def test_an_old_caller_gets_a_stream_that_ends_with_the_connection():
    async def handler(exchange):
        await exchange.inform(103)
        exchange.start(200, [])
        exchange.write(b"text")
        await exchange.finish()

    async with open_rig(handler) as rig, rig.connect(b"GET / HTTP/1.0\r\n\r\n") as link:
        answer = await read_until(link)
    assert answer.startswith(b"HTTP/1.1 200") and answer.endswith(b"\r\n\r\ntext")
    assert rig.last.all("via") == ["1.0 trio-longpoll"] and len(rig.last.all("host")) == 1


async def test_interim_responses_are_passed_on():
    async def handler(exchange):
        await exchange.inform(103, [(b"link", b"</a.css>")])
        await echo(exchange)

    async with open_rig(handler) as rig:
        [hint] = (await rig.call()).interim
    assert (hint.status, hint.all("link")) == (103, ["</a.css>"])


async def test_max_forwards_counts_down_and_ends_here_at_zero():
    async with open_rig(echo) as rig:
        await rig.call("OPTIONS", "/", ["Max-Forwards: 3"])
        assert rig.last.all("max-forwards") == ["2"]
        assert (await rig.call("OPTIONS", "/", ["Max-Forwards: 0"])).status == 200
        assert (await rig.call("TRACE", "/", ["Max-Forwards: 0"])).status == 405
        assert (await rig.call("OPTIONS", "*")).status == 200
    assert len(rig.seen) == 1


async def test_a_request_that_goes_round_in_a_loop_is_stopped():
    async with open_rig() as rig:
        await rig.list("itself", rig.gateway.url)
        began = trio.current_time()
        assert (await rig.call()).error == (508, "loop")
        assert trio.current_time() - began < 1 and rig.statistics.in_flight == 0


async def test_a_replicas_date_is_kept():
    then = "Tue, 15 Nov 1994 08:12:31 GMT"
    data = f"HTTP/1.1 200 OK\r\nDate: {then}\r\nContent-Length: 0\r\n\r\n".encode()
    async with open_rig(sending(data)) as rig:
        assert (await rig.call()).all("date") == [then]


async def test_a_response_with_no_date_gains_one():
    async with open_rig(sending(b"HTTP/1.1 204 \r\nX-Date: 1\r\n\r\n")) as rig:
        assert len((await rig.call()).all("date")) == 1


async def test_a_demand_to_upgrade_still_names_its_protocol():
    async def handler(exchange):
        await exchange.respond(426, [(b"connection", b"upgrade"), (b"upgrade", b"websocket")])

    async with open_rig(handler) as rig:
        response = await rig.call()
    assert (response.all("upgrade"), response.all("connection")) == (["websocket"], ["upgrade"])


@pytest.mark.parametrize(("codings", "status"), [("gzip", 400), ("gzip, chunked", 501)])
async def test_a_body_with_no_known_end_is_told_from_an_unknown_coding(codings, status):
    async with open_rig(echo) as rig:
        assert (await rig.call("POST", "/", [f"Transfer-Encoding: {codings}"])).status == status


def offer(protocol):
    return request("GET", "/", ["Connection: Upgrade", f"Upgrade: {protocol}"])


async def test_a_websocket_has_no_time_limit_and_holds_a_slot_until_it_closes():
    async def handler(exchange):
        with switch(exchange, b"websocket") as link:
            while data := await link.receive_some():
                await link.send_all(data.upper())

    async with open_rig(handler) as rig:
        async with rig.connect(offer("WebSocket") + b"early") as link:
            assert (await read_until(link, b"EARLY")).startswith(b"HTTP/1.1 101")
            await trio.sleep(2000)
            await link.send_all(b"late")
            assert await read_until(link, b"LATE") == b"LATE" and rig.statistics.in_flight == 1
        await trio.sleep(1)
        assert rig.statistics.in_flight == rig.running == 0


async def test_a_websockets_last_words_reach_a_caller_that_was_still_sending():
    farewell = b"x" * 400_000

    async def handler(exchange):
        with switch(exchange, b"websocket") as link:
            await link.send_all(farewell)

    async with open_rig(handler) as rig, rig.connect(offer("websocket")) as link:
        await trio.sleep(5)
        await link.send_all(b"too late")
        await trio.sleep(1)
        assert len((await read_until(link)).partition(b"\r\n\r\n")[2]) == len(farewell)


async def test_no_other_upgrade_is_offered_to_a_replica_or_taken_from_it():
    async def handler(exchange):
        if exchange.head.upgrade:
            switch(exchange, b"h2c").wire.close()
        else:
            await exchange.respond(200, [], b"plain")

    async with open_rig(handler) as rig:
        assert (await rig.send(offer("h2c"))).body == b"plain"
        assert (await rig.send(offer("websocket"))).status == 502


async def test_each_attempt_continues_the_callers_trace(traces):  # noqa: F811
    trace_id, parent = "ab" * 16, "cd" * 8
    handler = in_turn(refuse, echo)
    async with open_rig(handler, handler) as rig:
        await rig.call(headers=[f"traceparent: 00-{trace_id}-{parent}-01", "Replica-Token: mine"])
    [served], [call] = traces.named("GET"), traces.named("call s")
    assert f"{served.parent.span_id:016x}" == parent and call.parent == served.context
    spans = [f"00-{trace_id}-{each.context.span_id:016x}-01" for each in traces.named("attempt")]
    assert [seen.all("traceparent") for _, seen in rig.seen] == [[spans[0]], [spans[1]]]
    assert "mine" not in rig.last.all("replica-token")


async def test_a_gateway_opened_within_a_span_keeps_its_callers_traces_apart(traces):  # noqa: F811
    sent = [f"traceparent: 00-{'ab' * 16}-{'cd' * 8}-01", "tracestate: a=1", "tracestate: b=2"]
    with traces.tracer.start_as_current_span("main"):
        async with open_rig(echo) as rig:
            await rig.call(headers=sent)
            assert rig.last.all("traceparent")[0].startswith(f"00-{'ab' * 16}-")
            assert rig.last.all("tracestate") == ["a=1,b=2"]
            await rig.call(headers=["traceparent: garbled", "tracestate: a=1"])
            assert not rig.last.all("tracestate")
    assert traces.named("GET")[1].parent is None


async def test_spans_follow_the_conventions_for_http_and_baggage_is_kept_whole(traces):  # noqa: F811
    baggage = "user=ann;ttl=60, plan=gold"
    async with open_rig(in_turn(echo, die), openai=True, fields={"models": ["m"]}) as rig:
        answers = [
            await rig.post("/v1/completions?key=secret", {"model": "m"}, f"Baggage: {baggage}")
            for _ in range(2)
        ]
        await rig.call("PURGE", "/%2e%2e/")
    assert rig.last.all("baggage") == [baggage]
    (good, lost), [refused] = traces.named("POST"), traces.named("HTTP")
    assert good.kind.name == "SERVER" and good.status.is_ok and refused.status.is_ok
    assert (
        dict(good.attributes).items()
        >= {
            "http.request.method": "POST",
            "url.path": "/v1/completions",
            "url.scheme": "http",
            "http.response.status_code": 200,
            "gen_ai.request.model": "m",
            "trio_longpoll.request_id": answers[0].all("x-request-id")[0],
        }.items()
    )
    assert not lost.status.is_ok and lost.attributes["error.type"] == "replica_lost"
    assert refused.attributes["http.request.method_original"] == "PURGE"
    sent = traces.named("attempt")[0].attributes
    assert (
        sent["url.full"] == f"http://{sent['server.address']}:{sent['server.port']}/v1/completions"
    )
    assert (sent["http.request.method"], sent["http.response.status_code"]) == ("POST", 200)


async def test_an_empty_query_keeps_its_question_mark():
    async def handler(exchange):
        await exchange.respond(200, [], exchange.target)

    async with open_rig(handler) as rig:
        assert (await rig.call(target="/a?")).body == b"/a?"


async def test_a_path_cannot_climb_by_way_of_unicode_escapes():
    async with open_rig(echo, fields={"path": "/base"}) as rig:
        for path in ("/%u002e%U002E/x", "/..%u002fx", "/%25u002e./x"):
            assert (await rig.call(target=path)).error == (400, "bad_path")


async def test_a_caller_cannot_respell_what_a_trusted_proxy_says():
    async with open_rig(echo, trust_forwarded=True) as rig:
        await rig.call(headers=["X_Real_IP: 10.1.1.1", "X_Forwarded_Host: 10.1.1.1", "X_A: 1"])
    assert not any(b"10.1.1.1" in value for _, value in rig.last.headers)
    assert rig.last.all("x_a") == ["1"]


async def test_a_replicas_name_cannot_add_a_line_to_the_access_log(caplog):
    caplog.set_level("INFO", "trio_longpoll.gateway.access")
    async with open_rig(access_log=True) as rig:
        await rig.add("a\n\x1b[2J", echo)
        assert (await rig.call()).status == 200
    [line] = [each.getMessage() for each in caplog.records if each.name.endswith("access")]
    assert line.isprintable()
