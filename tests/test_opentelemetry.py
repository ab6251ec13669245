"""Tracing, with the real SDK."""

from contextlib import suppress

import attrs
import pytest
import trio
from opentelemetry import propagate, trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.routing.calls.test_hedging import FirstByName
from tests.routing.fleet import open_fleet, spread
from tests.transports.work import add_methods, grpc_request, respond
from trio_longpoll import (
    BackPressureError,
    Hedge,
    Replica,
    ReplicaBusyError,
    ReplicaUnavailableError,
    open_host,
    open_router,
    register,
)
from trio_longpoll.opentelemetry import RouterInstrumentor
from trio_longpoll.transports import grpc, http
from trio_longpoll.transports.local import LocalTransport

CALLERS = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class Traces(InMemorySpanExporter):
    def named(self, word):
        found = [span for span in self.get_finished_spans() if span.name.startswith(word)]
        return sorted(found, key=lambda span: span.start_time)

    def attempts(self):
        return [(of(span, "replica.id"), of(span, "outcome")) for span in self.named("attempt")]


def of(span, attribute):
    return span.attributes[f"trio_longpoll.{attribute}"]


def traceparent(span):
    context = span.context
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"


@pytest.fixture
def traces():
    provider, traces = TracerProvider(), Traces()
    provider.add_span_processor(SimpleSpanProcessor(traces))
    traces.tracer = provider.get_tracer("test")
    RouterInstrumentor().instrument(tracer_provider=provider)
    yield traces
    RouterInstrumentor().uninstrument()


async def test_a_call_has_a_span_with_one_within_it_for_each_attempt(autojump_clock, traces):
    async with open_fleet("abc", policy=FirstByName()) as (router, fleet):
        fleet["a"].call_error = lambda: ReplicaBusyError(1)
        fleet["b"].fail_with(lambda: ReplicaUnavailableError("no route", False))
        with traces.tracer.start_as_current_span("outer") as outer:
            await router.call(None)
            assert trace.get_current_span() is outer
    (call,) = traces.named("call s")
    assert call.parent.span_id == outer.context.span_id and call.status.is_ok
    assert traces.attempts() == [("a", "refused"), ("b", "lost"), ("c", "replied")]
    assert {span.parent.span_id for span in traces.named("attempt")} == {call.context.span_id}
    assert [span.status.is_ok for span in traces.named("attempt")] == [True, False, True]


async def test_the_wait_in_the_queue_shows_however_the_call_ends(autojump_clock, traces):
    async with open_fleet("a", capacity=1, max_queued_requests=2) as (router, fleet):
        fleet["a"].seconds = 3
        _, served, _ = (router.submit(None, deadline=at) for at in (10, 10, 1))
        with pytest.raises(BackPressureError):
            router.submit(None)
        await served.result()
    calls = traces.named("call")
    assert [of(span, "queue_wait") for span in calls] == [0, 3, 1, 0]
    assert [of(span, "queue_wait") for span in traces.named("attempt")] == [0, 3]
    assert calls[3].attributes["error.type"] == "BackPressureError"


async def test_failures_mark_the_call_and_keep_their_messages_out(autojump_clock, traces):
    async with open_fleet("a") as (router, fleet):
        fleet["a"].failing = True
        await router.call(None)
        fleet["a"].call_error = lambda: KeyError("a secret")
        with suppress(KeyError):
            await router.call(None)
    assert [span.status.is_ok for span in traces.named("call")] == [False, False]
    assert not any("secret" in span.to_json() for span in traces.get_finished_spans())


async def test_a_hedge_has_a_span_of_its_own(autojump_clock, traces):
    async with open_fleet("ab", hedge=Hedge(), policy=FirstByName()) as (router, fleet):
        await spread(router, 40)
        traces.clear()
        fleet["a"].seconds = 60
        await router.call(None, idempotent=True)
    assert traces.attempts() == [("a", "abandoned"), ("b", "replied")]


async def test_streams_and_reservations_are_traced_to_the_end_of_their_blocks(traces):
    async with open_fleet("a") as (router, _):
        async with router.stream(None) as chunks:
            await chunks.receive()
            assert not traces.get_finished_spans()
        async with router.reserve():
            within = trace.get_current_span()
    assert traces.attempts() == [("a", "replied")] * 2
    assert within.context == traces.named("attempt")[1].context


async def test_an_http_replica_continues_the_trace_that_the_request_came_with(traces):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await respond(send, b" ".join(v for k, v in scope["headers"] if k == b"traceparent"))

    async with (
        open_host() as host,
        http.open_replica(host, "s", app),
        open_router(host, "s", http.HTTPTransport()) as router,
    ):
        response = await router.call(http.Request("GET", "/", {"Traceparent": CALLERS}))
    assert response.body.decode() == traceparent(*traces.named("attempt"))
    assert response.body.decode()[:35] == CALLERS[:35]
    assert traces.named("call")[0].parent.span_id == 0xB7AD6B7169203331


async def test_a_grpc_replica_is_sent_the_attempts_context(traces):
    def echo(body, context):
        return dict(context.invocation_metadata())["traceparent"].encode()

    async with (
        open_host() as host,
        grpc.open_replica(host, "s", lambda server: add_methods(server, [echo])),
        open_router(host, "s", grpc.GRPCTransport()) as router,
    ):
        response = await router.call(grpc_request("echo"))
    assert response.decode() == traceparent(*traces.named("attempt"))


async def sent_for(request):
    """The request as its replica gets it."""

    async def reflect(request):
        return request

    async with (
        open_host() as host,
        register(host, "s", Replica("a", "a")),
        open_router(host, "s", LocalTransport({"a": reflect})) as router,
    ):
        return await router.call(request)


async def test_a_trace_state_in_several_grpc_fields_is_passed_on_whole(traces):
    metadata = [("traceparent", CALLERS), ("tracestate", "a=1"), ("tracestate", "b=2")]
    sent = await sent_for(attrs.evolve(grpc_request("echo"), metadata=metadata))
    assert [value for name, value in sent.metadata if name == "tracestate"] == ["a=1,b=2"]


async def test_a_propagator_that_leaves_the_traceparent_alone_leaves_its_state_too(traces):
    headers = {"traceparent": CALLERS, "tracestate": "a=1", "baggage": "b=2"}
    usual = propagate.get_global_textmap()
    propagate.set_global_textmap(W3CBaggagePropagator())
    try:
        assert dict((await sent_for(http.Request("GET", "/", headers))).headers) == headers
    finally:
        propagate.set_global_textmap(usual)


async def test_nothing_is_traced_once_it_is_turned_off(traces):
    RouterInstrumentor().uninstrument()
    async with open_fleet("a") as (router, _):
        with trio.fail_after(30):
            await router.call(None)
    assert not traces.get_finished_spans()
