"""The replica's end: admitting calls, refusing them, and reporting the queue length.

Check on an upgrade of grpcio that three experimental parts remain: ``experimental_thread_pool``,
``experimental_non_blocking`` and a server context's ``trailing_metadata()``.
"""

import asyncio
import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, Self, final

import grpc

from .._protocol import REPORT, TOKEN, Admission, Gate, Report, State
from ._messages import PROBE_METHOD, Metadata

HEALTH_SERVICE = "/grpc.health.v1.Health/"

REFUSALS = {"busy": grpc.StatusCode.RESOURCE_EXHAUSTED, "draining": grpc.StatusCode.UNAVAILABLE}

#: A handler's attribute and its maker, by whether its request and its response are streams.
KINDS: dict[tuple[bool, bool], tuple[str, Callable[..., Any]]] = {
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}


class Call:
    """One call that has arrived: its slot, and the report that goes with its answer."""

    def __init__(self, gate: Gate, details: Any) -> None:
        self._gate = gate
        self._token = dict(details.invocation_metadata or ()).get(TOKEN)
        self._finished = False

    def release(self) -> None:
        self._gate.release(self)

    def finish(self, context: Any, trailers: Metadata | None) -> None:
        """Free the slot, and add the report to the handler's trailers.

        This must come before grpcio sends the status. Otherwise the caller could get its reply,
        call again at once, and be refused.
        """
        if not self._finished:
            self._finished = True
            self.release()
            if self._token is not None:
                report = (REPORT, self._gate.report_reply().write(self._token))
                others = [each for each in trailers or () if each[0] != REPORT]
                context.set_trailing_metadata((*others, report))

    def report(self, state: State) -> Metadata:
        """The metadata of a refusal, or of the answer to a probe.

        A router takes initial metadata to mean that its stream is accepted, and a proxy may add
        some. So a refusal sends this as initial metadata, as well as in the trailers.
        """
        return ((REPORT, Report(state, self._gate.ongoing).write(self._token or "-")),)


@final
class ReplicaInterceptor(Admission, grpc.ServerInterceptor):
    """Makes a :func:`grpc.server` a replica.

    It refuses calls past its capacity, reports its queue length in each call's trailing metadata,
    and answers probes. A call counts from its arrival, while it waits for a worker too, until its
    handler returns. Refusals and probes have a thread of their own, so they are answered when
    every worker is taken. The standard health service is left alone.

    Make it the first interceptor of one server, and leave ``maximum_concurrent_rpcs`` unset.

    Args:
        max_ongoing_requests: The capacity. Register the replica with the same.
    """

    def __init__(self, max_ongoing_requests: int = 100) -> None:
        super().__init__(max_ongoing_requests)
        # Its thread starts on first use, and ends when the interceptor is collected.
        self._answering = ThreadPoolExecutor(1, "trio_longpoll gRPC refusals")

    def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: Any
    ) -> Any:
        """Called by grpcio, on its one serving thread, as each call arrives."""
        method, call = handler_call_details.method, Call(self._gate, handler_call_details)
        if method == PROBE_METHOD:
            return self._answer(call, self._gate.state)
        handler = continuation(handler_call_details)
        if handler is None or method.startswith(HEALTH_SERVICE):
            return handler
        if (state := self._gate.admit(call)) != "ok":
            return self._answer(call, state)
        return _wrap(handler, _count, call)

    def _answer(self, call: Call, state: State) -> Any:
        """A handler that answers a probe, or refuses a call."""

        def answer(requests: object, context: Any) -> bytes:
            context.set_trailing_metadata(report := call.report(state))
            if state != "ok":
                context.send_initial_metadata(report)
                context.abort(REFUSALS[state], self._gate.explain(state))
            return b""

        answer.experimental_thread_pool = self._answering  # type: ignore[attr-defined]
        # A unary handler would hold the one thread until the request's message had arrived. One
        # that takes a stream of requests runs at once.
        return grpc.stream_unary_rpc_method_handler(answer)


def answering_pool_of(interceptor: ReplicaInterceptor) -> ThreadPoolExecutor:
    return interceptor._answering  # noqa: SLF001


@final
class AioReplicaInterceptor(Admission, grpc.aio.ServerInterceptor):
    """Makes a :func:`grpc.aio.server` a replica, as :class:`ReplicaInterceptor` does a plain one.

    It refuses calls past its capacity, reports its queue length in each call's trailing metadata,
    and answers probes. A call counts from its arrival until its handler returns or aborts. The
    standard health service is left alone.

    Make it the first interceptor of one server, and leave ``maximum_concurrent_rpcs`` unset.

    Args:
        max_ongoing_requests: The capacity. Register the replica with the same.
    """

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        """Called by grpcio as each call arrives, on the task that will run its handler."""
        method, call = handler_call_details.method, Call(self._gate, handler_call_details)
        if method == PROBE_METHOD:
            return self._answer(call, self._gate.state)
        handler = await continuation(handler_call_details)
        if handler is None or method.startswith(HEALTH_SERVICE):
            return handler
        if (state := self._gate.admit(call)) != "ok":
            return self._answer(call, state)
        return _wrap(handler, _count_on_asyncio, call)

    def _answer(self, call: Call, state: State) -> Any:
        async def answer(requests: object, context: Any) -> bytes:
            context.set_trailing_metadata(report := call.report(state))
            if state != "ok":
                await context.send_initial_metadata(report)
                await context.abort(REFUSALS[state], self._gate.explain(state))
            return b""

        return grpc.stream_unary_rpc_method_handler(answer)


def _wrap(handler: Any, count: Callable[[Any, bool, Call], Any], call: Call) -> Any:
    """A copy of a handler that finishes the call, however it ends."""
    kind, make_handler = KINDS[handler.request_streaming, handler.response_streaming]
    counted = count(getattr(handler, kind), handler.response_streaming, call)
    return make_handler(counted, handler.request_deserializer, handler.response_serializer)


def _count(behavior: Callable[..., Any], streams: bool, call: Call) -> Any:
    def reply(request: Any, context: Any) -> Any:
        try:
            return behavior(request, context)
        finally:
            call.finish(context, context.trailing_metadata())

    def stream(request: Any, context: Any) -> Iterator[Any]:
        try:
            yield from behavior(request, context)
        finally:
            call.finish(context, context.trailing_metadata())

    def push(request: Any, context: Any, send: Callable[[Any], None]) -> None:
        def send_counted(response: Any) -> None:
            if response is None:
                call.finish(context, context.trailing_metadata())
            send(response)

        # This kind of handler may return long before its call ends.
        if context.add_callback(call.release):
            dropped.detach()
        behavior(request, context, send_counted)

    counted: Callable[..., Any] = reply
    if streams:
        counted = push if getattr(behavior, "experimental_non_blocking", False) else stream
    functools.update_wrapper(counted, behavior)  # grpcio reads attributes of handlers.
    # grpcio says nothing when it drops a call that is cancelled or malformed before its handler
    # starts. It only lets go of the handler, so that must free the slot too.
    dropped = weakref.finalize(counted, call.release)
    return counted


class CountedContext:
    """Stands in for the context of ``grpc.aio``, whose ``abort`` sends the status there and then.

    So the call must be finished in ``abort``: the end of the handler would be too late.
    """

    def __init__(self, context: Any, call: Call) -> None:
        self._context = context
        self._call = call
        self._trailers: Metadata = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._call.finish(self._context, self._trailers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def set_trailing_metadata(self, trailing_metadata: Iterable[Any]) -> None:
        self._trailers = tuple(trailing_metadata)
        self._context.set_trailing_metadata(self._trailers)

    def abort(self, code: Any, details: str = "", trailing_metadata: Iterable[Any] = ()) -> Any:
        if trailers := tuple(trailing_metadata or ()):
            self.set_trailing_metadata(trailers)
        self._call.finish(self._context, self._trailers)
        return self._context.abort(code, details)

    def abort_with_status(self, status: grpc.Status) -> Any:
        return self.abort(status.code, status.details, status.trailing_metadata)


def _count_on_asyncio(behavior: Callable[..., Any], streams: bool, call: Call) -> Any:
    """Wrap a handler in a function of its own kind, since grpcio goes by that to run it."""
    on_thread = False

    async def coroutine(request: Any, context: Any) -> Any:
        with CountedContext(context, call) as counted:
            return await behavior(request, counted)

    async def async_generator(request: Any, context: Any) -> AsyncIterator[Any]:
        with CountedContext(context, call) as counted:
            async with aclosing(behavior(request, counted)) as responses:
                async for response in responses:
                    yield response

    def function(request: Any, context: Any) -> Any:
        nonlocal on_thread
        on_thread = True
        with CountedContext(context, call) as counted:
            return behavior(request, counted)

    def generator(request: Any, context: Any) -> Iterator[Any]:
        nonlocal on_thread
        on_thread = True
        with CountedContext(context, call) as counted:
            yield from behavior(request, counted)

    # A call that is cancelled or malformed may end without its handler ever running. But a thread
    # works on after its call is cancelled, and so keeps the slot.
    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(lambda _: None if on_thread else call.release())
    if inspect.iscoroutinefunction(behavior):
        return coroutine
    if inspect.isasyncgenfunction(behavior):
        return async_generator
    return generator if streams else function
