"""OpenTelemetry spans for routed calls. It needs the extra ``opentelemetry``."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, final

import attrs
import trio

try:
    from opentelemetry import baggage, context, propagate, trace
except ModuleNotFoundError as error:
    error.add_note("install it with: pip install 'trio-longpoll[opentelemetry]'")
    raise

from ._http.machines.server import Request
from ._http.messages.endpoint import Endpoint
from ._routing.calls import tracing
from ._routing.replicas.attempt import Attempt
from .transports import http
from .transports.http._messages import parsed_headers

__all__ = ["RouterInstrumentor"]

_SERVICE = "trio_longpoll.service"
_QUEUE_WAIT = "trio_longpoll.queue_wait"
_METHODS = {"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"}
#: The attribute for each fact of a gateway's access log.
_FACTS = {
    "request_id": "trio_longpoll.request_id",
    "tenant": "trio_longpoll.tenant",
    "model": "gen_ai.request.model",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
}


@final
class RouterInstrumentor:
    """Turns tracing on and off for every router and gateway in the process.

    ``opentelemetry-instrument`` finds it by itself.
    """

    def instrument(self, *, tracer_provider: trace.TracerProvider | None = None, **_: Any) -> None:
        """Give each call from now on a span, and each of its attempts a span within that.

        Args:
            tracer_provider: By default, the global one.
        """
        tracer = trace.get_tracer("trio_longpoll", tracer_provider=tracer_provider)
        tracing.begin, tracing.serve = partial(_CallTrace, tracer), partial(_ServerTrace, tracer)

    def uninstrument(self, **_: Any) -> None:
        """Trace no further calls."""
        tracing.begin = tracing.serve = None


class _ServerTrace:
    """The span of one request to a gateway, by OpenTelemetry's conventions for HTTP."""

    def __init__(self, tracer: trace.Tracer, request: Request) -> None:
        head, connection = request.head, request.connection
        self.method, self.path = head.method, head.path.decode("ascii", "backslashreplace")
        # A gateway's requests have nothing to do with the span in which the gateway was opened.
        parent = propagate.extract(parsed_headers(head.headers), context.Context())
        attributes: dict[str, str | int] = {
            **_method_attributes(head.method),
            "url.path": self.path,
            "url.scheme": "https" if connection.wire.tls else "http",
            "network.protocol.version": head.version,
            "client.address": connection.peer[0],
        }
        if agent := head.named.get(b"user-agent"):
            attributes["user_agent.original"] = agent.decode("latin-1")
        name = head.method if head.method in _METHODS else "HTTP"
        self._span = tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes)
        self.context = trace.set_span_in_context(self._span, parent)

    def end(self, status: int, facts: Mapping[str, Any]) -> None:
        for fact, attribute in _FACTS.items():
            if facts.get(fact) is not None:
                self._span.set_attribute(attribute, facts[fact])
        if status:
            self._span.set_attribute("http.response.status_code", status)
        has_broken_off = status < 400 and facts.get("error") not in (None, "caller_left")
        if status >= 500 or has_broken_off:
            self._span.set_attribute("error.type", facts.get("error") or str(status))
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class _CallTrace:
    """The spans of one call."""

    def __init__(self, tracer: trace.Tracer, service: str, request: Any) -> None:
        self._tracer = tracer
        self._service = service
        self._http: tuple[str, str] | None = None
        if isinstance(request, _ServerTrace):
            parent, self._http = request.context, (request.method, request.path)
        else:
            parent = context.get_current()
            # A request that is passed on continues the trace that it came with.
            if not trace.get_current_span(parent).get_span_context().is_valid:
                parent = propagate.extract(_fields_of(request), parent)
            if isinstance(request, http.Request):
                self._http = request.method, request.target.partition("?")[0]
        self._span = tracer.start_span(f"call {service}", parent, attributes={_SERVICE: service})
        self._context = trace.set_span_in_context(self._span, parent)
        self._attempts: list[tuple[Attempt, trace.Span]] = []
        self._waited = 0.0

    @contextmanager
    def sending(self, attempt: Attempt, request: Any) -> Iterator[Any]:
        replica = attempt.member.replica
        attributes: dict[str, str | float] = {
            _SERVICE: self._service,
            _QUEUE_WAIT: attempt.waited,
            "trio_longpoll.replica.id": replica.id,
        }
        if replica.version is not None:
            attributes["trio_longpoll.replica.version"] = replica.version
        if self._http is not None and replica.address.startswith("http"):
            (method, path), to = self._http, Endpoint.parse(replica.address)
            attributes |= _method_attributes(method)
            # The query is left out, since it may hold a secret.
            attributes |= {"server.address": to.host, "server.port": to.port}
            attributes["url.full"] = f"{to}{path}"
        span = self._tracer.start_span(
            f"attempt {self._service}", self._context, trace.SpanKind.CLIENT, attributes
        )
        self._attempts.append((attempt, span))
        self._waited += attempt.waited
        token = context.attach(trace.set_span_in_context(span, self._context))
        try:
            propagate.inject(fields := dict[str, str]())
            # Writing baggage anew would lose its properties, so what has not changed is kept.
            given = propagate.extract(_fields_of(request), context.Context())
            if baggage.get_all(given) == baggage.get_all():
                fields.pop("baggage", None)
            yield _with_fields(request, fields)
        finally:
            context.detach(token)

    def answered(self, attempt: Attempt, status: int | str | None) -> None:
        if self._http is not None and isinstance(status, int):
            span = dict(self._attempts)[attempt]
            span.set_attribute("http.response.status_code", status)
            if status >= 400:
                span.set_attribute("error.type", str(status))
                span.set_status(trace.StatusCode.ERROR)

    def failed(self, error: BaseException) -> None:
        # Not the message: an application's error may hold what the request held.
        self._span.set_attribute("error.type", type(error).__qualname__)
        self._span.set_status(trace.StatusCode.ERROR)
        for attempt, span in self._attempts:
            if attempt.outcome == "pending":  # A time limit has ended it with the call.
                span.set_status(trace.StatusCode.ERROR)

    def end(self, waited: float) -> None:
        now, now_ns = trio.current_time(), time.time_ns()
        for attempt, span in self._attempts:
            span.set_attribute("trio_longpoll.outcome", attempt.outcome)
            if attempt.outcome == "lost":
                span.set_attribute("error.type", "lost")
            if attempt.outcome in ("failed", "lost"):
                span.set_status(trace.StatusCode.ERROR)
            span.end(now_ns - int(1e9 * (now - (attempt.released_at or now))))
        outcomes = {attempt.outcome for attempt, _ in self._attempts}
        if "failed" in outcomes and "replied" not in outcomes:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.set_attribute(_QUEUE_WAIT, self._waited + waited)
        self._span.end(now_ns)


def _method_attributes(method: str) -> dict[str, str]:
    if method in _METHODS:
        return {"http.request.method": method}
    return {"http.request.method": "_OTHER", "http.request.method_original": method}


def _is_grpc(request: object) -> bool:
    """Tell a gRPC request without importing grpcio, which may not be installed."""
    module = sys.modules.get(f"{__package__}.transports.grpc")
    return module is not None and isinstance(request, module.Request)


def _fields_of(request: Any) -> Mapping[str, Any]:
    if isinstance(request, http.Request):
        return request.headers
    if isinstance(request, http.Headers):  # All that a gateway shows its router of a request.
        return request
    fields: dict[str, list[Any]] = {}
    for name, value in request.metadata if _is_grpc(request) else ():
        fields.setdefault(name, []).append(value)  # A tracestate may be split over several.
    return fields


def _with_fields(request: Any, fields: dict[str, str]) -> Any:
    """The request with this attempt's trace context, in place of any that it came with."""
    if not fields:
        return request
    # A tracestate belongs to its traceparent: they are replaced together, or not at all.
    stale = {*fields, "tracestate"} if "traceparent" in fields else {*fields}
    if isinstance(request, http.Request):
        return attrs.evolve(request, headers=_with_fields(request.headers, fields))
    if isinstance(request, http.Headers):
        kept = [each for each in request.raw if each[0].decode() not in stale]
        return http.Headers([*kept, *fields.items()])
    if _is_grpc(request):
        kept = [each for each in request.metadata if each[0] not in stale]
        return attrs.evolve(request, metadata=[*kept, *fields.items()])
    return request
