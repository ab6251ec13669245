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
    from opentelemetry import context, propagate, trace
except ModuleNotFoundError as error:
    error.add_note("install it with: pip install 'trio-longpoll[opentelemetry]'")
    raise

from ._routing.calls import tracing
from ._routing.replicas.attempt import Attempt
from .transports import http

__all__ = ["RouterInstrumentor"]

_SERVICE = "trio_longpoll.service"
_QUEUE_WAIT = "trio_longpoll.queue_wait"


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
        tracing.begin = partial(_CallTrace, tracer)

    def uninstrument(self, **_: Any) -> None:
        """Trace no further calls."""
        tracing.begin = None


class _CallTrace:
    """Owns the spans of one call."""

    def __init__(self, tracer: trace.Tracer, service: str, request: Any) -> None:
        self._tracer = tracer
        self._service = service
        # A gateway's requests have nothing to do with the span in which the gateway was opened.
        parent = context.Context() if isinstance(request, http.Headers) else context.get_current()
        # A request that is passed on continues the trace that it came with.
        if not trace.get_current_span(parent).get_span_context().is_valid:
            parent = propagate.extract(_fields_of(request), parent)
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
        span = self._tracer.start_span(
            f"attempt {self._service}", self._context, trace.SpanKind.CLIENT, attributes
        )
        self._attempts.append((attempt, span))
        self._waited += attempt.waited
        token = context.attach(trace.set_span_in_context(span, self._context))
        try:
            propagate.inject(fields := dict[str, str]())
            yield _with_fields(request, fields)
        finally:
            context.detach(token)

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
            if attempt.outcome in ("failed", "lost"):
                span.set_status(trace.StatusCode.ERROR)
            span.end(now_ns - int(1e9 * (now - (attempt.released_at or now))))
        outcomes = {attempt.outcome for attempt, _ in self._attempts}
        if "failed" in outcomes and "replied" not in outcomes:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.set_attribute(_QUEUE_WAIT, self._waited + waited)
        self._span.end(now_ns)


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
