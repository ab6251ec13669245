"""Replicas that are async functions in this process."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any, Generic, TypeAlias, TypeVar, final
from weakref import WeakValueDictionary

import attrs
import trio
from msgspec.structs import replace

from .._core.tasks.nursery import open_hidden_nursery
from .._routing.errors import ReplicaBusyError, ReplicaUnavailableError
from .._routing.replica import Replica
from .._routing.transport import Reply, StreamingConnection
from ._protocol import Gate

__all__ = ["LocalTransport"]

RequestT = TypeVar("RequestT")
ResponseT = TypeVar("ResponseT")

_Handler: TypeAlias = Callable[
    [RequestT], Awaitable[Reply[ResponseT]] | Awaitable[ResponseT] | AsyncIterator[ResponseT]
]


@final
class LocalTransport(Generic[RequestT, ResponseT]):
    """A transport to async functions, by address. It uses no sockets, so it suits a virtual clock.

    A function is given the request, on the caller's task, where it runs on if the router closes.
    It returns the response, or a :class:`~trio_longpoll.Reply` to set ``failed`` or
    ``queue_length``, and may raise a transport's errors. An async generator serves
    :meth:`~trio_longpoll.Router.stream`; to refuse, it raises before it first awaits or yields.

    The transport plays the replica's part for all the routers that share it: it reports each
    replica's queue length, and refuses calls past its capacity.

    Args:
        handlers: The function at each address. The mapping is not copied, and an address is
            unavailable while it is missing from it.
    """

    def __init__(self, handlers: Mapping[str, _Handler[RequestT, ResponseT]]) -> None:
        if not isinstance(handlers, Mapping):
            raise TypeError(f"handlers must map addresses to async functions, not be {handlers!r}")
        for address, handler in handlers.items():
            if not callable(handler):
                raise TypeError(f"the handler at {address!r} is not a function: {handler!r}")
        self._handlers = handlers
        self._gates: WeakValueDictionary[tuple[str, str], Gate] = WeakValueDictionary()

    @asynccontextmanager
    async def connect(
        self, replica: Replica
    ) -> AsyncIterator[StreamingConnection[RequestT, ResponseT, ResponseT]]:
        """See :meth:`trio_longpoll.Transport.connect`."""
        await trio.lowlevel.checkpoint()
        gate = self._gates.setdefault((replica.id, replica.address), Gate(1))
        gate.capacity = replica.max_ongoing_requests
        yield _Connection(self._handlers, gate, replica.address)


@attrs.frozen(eq=False)
class _Connection:
    _handlers: Mapping[str, Callable[[Any], Any]]
    _gate: Gate
    _address: str

    def update_replica(self, replica: Replica) -> None:
        self._gate.capacity = replica.max_ongoing_requests

    async def probe(self) -> int:
        await trio.lowlevel.checkpoint()
        self._handler()
        return self._gate.ongoing

    async def call(self, request: Any) -> Reply[Any]:
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            with self._admitted() as handler:
                work = handler(request)
                if not inspect.isawaitable(work):
                    raise self._wrong_kind("an async function, to serve a call", work)
                response = await work
        finally:
            # After the handler, so that requests start in the order in which they got their slots.
            await trio.lowlevel.cancel_shielded_checkpoint()
        return self._reply(response)

    @asynccontextmanager
    async def stream(self, request: Any) -> AsyncIterator[Reply[trio.abc.ReceiveChannel[Any]]]:
        await trio.lowlevel.checkpoint()
        with self._admitted() as handler:
            generator = handler(request)
            if not isinstance(generator, AsyncGenerator):
                raise self._wrong_kind("an async generator, to serve a stream", generator)
            chunks = _Chunks()
            async with open_hidden_nursery() as nursery:
                await nursery.start(chunks.produce, generator)
                if chunks.error is not None:
                    raise chunks.error
                yield self._reply(chunks)

    @contextmanager
    def _admitted(self) -> Iterator[Callable[[Any], Any]]:
        """Hold a slot and give the handler, or raise the refusal."""
        handler, slot = self._handler(), object()
        if self._gate.admit(slot) != "ok":
            raise ReplicaBusyError(self._gate.ongoing)
        try:
            yield handler
        finally:
            self._gate.release(slot)

    def _reply(self, response: Any) -> Reply[Any]:
        if isinstance(response, Reply) and response.queue_length is not None:
            return response
        _, queue_length, contended = self._gate.report_reply()
        if isinstance(response, Reply):
            return replace(response, queue_length=queue_length, contended=contended)
        return Reply(response, queue_length, False, contended)

    def _handler(self) -> Callable[[Any], Any]:
        try:
            return self._handlers[self._address]
        except KeyError:
            raise ReplicaUnavailableError(f"no handler at {self._address!r}", False) from None

    def _wrong_kind(self, wanted: str, got: object) -> TypeError:
        if inspect.iscoroutine(got):
            got.close()
        kind = type(got).__name__
        return TypeError(f"the handler at {self._address!r} must be {wanted}; it gave a {kind}")


class _Chunks(trio.abc.ReceiveChannel[Any]):
    """A generator's chunks. It runs on a task of its own, so that its cancel scopes stay there."""

    def __init__(self) -> None:
        self._send, self._receive = trio.open_memory_channel[Any](0)
        self.error: Exception | None = None

    async def produce(
        self, generator: AsyncGenerator[Any, None], task_status: trio.TaskStatus[None]
    ) -> None:
        task_status.started()
        with self._send:
            try:
                async with aclosing(generator):
                    async for chunk in generator:
                        await self._send.send(chunk)
            except Exception as error:
                self.error = error

    async def receive(self) -> Any:
        try:
            return await self._receive.receive()
        except trio.EndOfChannel:
            if self.error is None:
                raise
        raise self.error

    async def aclose(self) -> None:
        await self._receive.aclose()
