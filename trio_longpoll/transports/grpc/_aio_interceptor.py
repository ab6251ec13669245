"""The replica's end, for a server on asyncio."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, final

import grpc

from .._admission import Admission, Gate
from .._reports import REPORT, TOKEN, Report, State
from ._interceptor import HEALTH_SERVICE, KINDS, REFUSALS
from ._messages import PROBE_METHOD, Metadata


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

    def __init__(self, max_ongoing_requests: int = 100) -> None:
        super().__init__(max_ongoing_requests)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        """Called by grpcio as each call arrives, on the task that will run its handler."""
        method = handler_call_details.method
        token = dict(handler_call_details.invocation_metadata or ()).get(TOKEN)
        if method == PROBE_METHOD:
            return self._answer("draining" if self._gate.draining else "ok", token)
        handler = await continuation(handler_call_details)
        if handler is None or method.startswith(HEALTH_SERVICE):
            return handler
        context = CountedContext(self._gate, token)
        if (state := self._gate.admit(context)) != "ok":
            return self._answer(state, token)
        # A call that is cancelled or malformed may end without its handler ever running.
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(context.note_task_ended)
        kind, make_handler = KINDS[handler.request_streaming, handler.response_streaming]
        counted = _count(getattr(handler, kind), handler.response_streaming, context)
        return make_handler(counted, handler.request_deserializer, handler.response_serializer)

    def _answer(self, state: State, token: str | None) -> Any:
        """A handler that answers a probe, or refuses a call."""

        async def answer(requests: object, context: Any) -> bytes:
            report = ((REPORT, Report(state, self._gate.ongoing).write(token or "-")),)
            context.set_trailing_metadata(report)
            if state != "ok":
                # A router takes initial metadata to mean that its stream is accepted.
                await context.send_initial_metadata(report)
                await context.abort(REFUSALS[state], self._gate.explain(state))
            return b""

        # A handler that takes a stream of requests runs without waiting for the first.
        return grpc.stream_unary_rpc_method_handler(answer)


class CountedContext:
    """Stands in for grpcio's context in a handler's hands, and frees the call's slot.

    The slot must be free, and the report among the trailers, before the status is sent. On
    asyncio, ``abort`` sends it there and then, so it is not enough to wait for the handler to end.
    """

    def __init__(self, gate: Gate, token: str | None) -> None:
        self._gate = gate
        self._token = token
        self._context: Any = None
        self._trailers: Metadata = ()
        self._on_thread = self._finished = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def set_trailing_metadata(self, trailing_metadata: Iterable[Any]) -> None:
        self._trailers = tuple(trailing_metadata)
        self._context.set_trailing_metadata(self._trailers)

    def abort(self, code: Any, details: str = "", trailing_metadata: Iterable[Any] = ()) -> Any:
        if trailers := tuple(trailing_metadata or ()):
            self.set_trailing_metadata(trailers)
        self._finish()
        return self._context.abort(code, details)

    def abort_with_status(self, status: grpc.Status) -> Any:
        return self.abort(status.code, status.details, status.trailing_metadata)

    @contextmanager
    def handling(self, context: Any, on_thread: bool = False) -> Iterator[None]:
        self._context, self._on_thread = context, on_thread
        try:
            yield
        finally:
            self._finish()

    def note_task_ended(self, _: object) -> None:
        if not self._on_thread:  # A thread works on after its call is cancelled.
            self._gate.release(self)

    def _finish(self) -> None:
        if not self._finished:
            self._finished = True
            self._gate.release(self)
            if self._token is not None:
                report = (REPORT, self._gate.report_reply().write(self._token))
                others = [each for each in self._trailers if each[0] != REPORT]
                self._context.set_trailing_metadata((*others, report))


def _count(behavior: Callable[..., Any], streams: bool, counted: CountedContext) -> Any:
    """Wrap a handler in a function of its own kind, since grpcio goes by that to run it."""

    async def coroutine(request: Any, context: Any) -> Any:
        with counted.handling(context):
            return await behavior(request, counted)

    async def async_generator(request: Any, context: Any) -> AsyncIterator[Any]:
        with counted.handling(context):
            async with aclosing(behavior(request, counted)) as responses:
                async for response in responses:
                    yield response

    def function(request: Any, context: Any) -> Any:
        with counted.handling(context, on_thread=True):
            return behavior(request, counted)

    def generator(request: Any, context: Any) -> Iterator[Any]:
        with counted.handling(context, on_thread=True):
            yield from behavior(request, counted)

    if inspect.iscoroutinefunction(behavior):
        return coroutine
    if inspect.isasyncgenfunction(behavior):
        return async_generator
    return generator if streams else function
