"""State and routing for asyncio.

The real library runs on a trio thread that the client's block owns, so names, arguments and errors
are those of :mod:`trio_longpoll`. Methods that wait also take ``timeout=``, in seconds, and raise
:exc:`TimeoutError` past it; for a block, that bounds entering it. Cancelling a task cancels its
call.
"""

# A router's queue cannot see asyncio.timeout, so calls take a timeout of their own.
# ruff: noqa: ASYNC109

# ``blocking`` is derived from this module, so a method must wait only in ``_call`` or ``_take``.

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, Self, TypeVar, Unpack, final, overload

import trio

from . import _follow
from ._bridge import handles
from ._bridge.blocks import AsyncioBlock
from ._bridge.handles import opener, unwrap
from ._bridge.mailboxes import BatchMailbox
from ._bridge.options import (
    CallOptions,
    ClientOptions,
    DiscoverOptions,
    HistoryOptions,
    PublishOptions,
    RegisterOptions,
    ReserveOptions,
    ValueOptions,
    ViewOptions,
)
from ._bridge.portal import Portal, deadline_after, on_trio_clock, run_briefly
from ._client import client
from ._core.arguments import check_number, check_prefixes
from ._core.history import History
from ._core.source import NO_UPDATES
from ._core.state.batch import Batch
from ._routing import opening
from ._routing.calls.call import Where
from ._routing.discovery import discovering, registration
from ._routing.replica import Replica
from ._routing.router import ChunkT, RequestT, ResponseT
from ._routing.settings import RouterOptions
from ._routing.transport import StreamingTransport, Transport

__all__ = [
    "Chunks",
    "Client",
    "Lease",
    "Listener",
    "PendingCall",
    "Registration",
    "Router",
    "Value",
    "discover",
    "open_client",
    "open_router",
    "open_value",
    "open_view",
    "register",
]

T = TypeVar("T")


@final
class Value(handles.ValueHandle[T]):
    """A :class:`trio_longpoll.Value`. Predicates run on the trio thread."""

    async def wait_value(
        self,
        value_or_predicate: T | Callable[[T], bool],
        *,
        held_for: float = 0.0,
        timeout: float | None = None,
    ) -> T:
        """Wait until the value equals the argument, or satisfies it if it is callable."""
        return await self._call(
            timeout, self._inner.wait_value, value_or_predicate, held_for=held_for
        )

    def eventual_values(
        self, value_or_predicate: T | Callable[[T], bool] = lambda _: True, *, held_for: float = 0.0
    ) -> AsyncIterator[T]:
        """Iterate over the current value and later ones, or those that meet a condition."""
        return _Iterator(partial(self._take, self._values(value_or_predicate, held_for)))


class _Iterator(AsyncIterator[T]):
    """Used in place of a generator, which would be finished by the first cancelled wait."""

    def __init__(self, take: Callable[[], Awaitable[T]]) -> None:
        self._take = take

    async def __anext__(self) -> T:
        return await self._take()


@final
class Lease(handles.LeaseHandle):
    """A :class:`trio_longpoll.Lease`."""

    async def wait_lost(self, *, timeout: float | None = None) -> None:
        """Wait until :attr:`lost` is true."""
        with suppress(trio.ClosedResourceError):  # A lease ends with its client.
            await self._call(timeout, self._inner.wait_lost)


@final
class Listener(handles.ListenerHandle):
    """A :class:`trio_longpoll.Listener`. Iterate over it, and close it with ``async with``."""

    async def receive(self, *, timeout: float | None = None) -> Batch:
        """Return all that is pending as one batch. A wait that is cut short loses nothing."""
        return await self._take(self._inner, timeout)

    async def aclose(self) -> None:
        """Like :meth:`close`."""
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        return await self.receive()


@final
class Client(handles.ClientHandle):
    """A :class:`trio_longpoll.Client`, made by :func:`open_client`."""

    @property
    def connected(self) -> Value[bool]:
        """Whether the feed is live."""
        return Value(self._portal, self._inner.connected)

    def listen(
        self, *keys: str, prefixes: Iterable[str] = (), since: str | None = None
    ) -> Listener:
        """Watch keys, and every key under some prefixes."""
        portal, prefixes = self._portal, check_prefixes(prefixes)
        listen = partial(self._inner.listen, *keys, prefixes=prefixes, since=since)
        return Listener(portal, BatchMailbox(portal, run_briefly(portal, listen), keys, prefixes))

    async def listen_for_change(
        self, snapshot_ids: Mapping[str, str | None], *, timeout: float | None = None
    ) -> Batch:
        """Return every key that is newer than its id, waiting until there is one."""
        return await self._call(timeout, self._inner.listen_for_change, snapshot_ids)

    async def get(
        self, *keys: str, prefixes: Iterable[str] = (), timeout: float | None = None
    ) -> Batch:
        """Return the current values of keys and prefixes, at one snapshot."""
        return await self._call(timeout, self._inner.get, *keys, prefixes=prefixes)

    async def publish(
        self,
        updates: Mapping[str, Any] = NO_UPDATES,
        *,
        lease: handles.LeaseHandle | None = None,
        timeout: float | None = None,
        **options: Unpack[PublishOptions],
    ) -> str:
        """Set and remove keys in one atomic step, as :meth:`trio_longpoll.Source.publish` does."""
        held = unwrap(lease)[1] if isinstance(lease, handles.LeaseHandle) else lease
        return await self._call(timeout, self._inner.publish, updates, lease=held, **options)

    async def history(
        self, *keys: str, timeout: float | None = None, **options: Unpack[HistoryOptions]
    ) -> History:
        """Return the latest publishes that changed some keys or prefixes, newest first."""
        return await self._call(timeout, self._inner.history, *keys, **options)

    async def rollback(self, id: str, *, message: str = "", timeout: float | None = None) -> str:
        """Undo one publish, as :meth:`trio_longpoll.Source.rollback` does."""
        return await self._call(timeout, self._inner.rollback, id, message=message)

    async def forget_history(
        self, key: str, *, message: str = "", timeout: float | None = None
    ) -> None:
        """Erase every value of a key from the history, for good."""
        await self._call(timeout, self._inner.forget_history, key, message=message)

    def lease(
        self, ttl: float, *, timeout: float | None = None
    ) -> AbstractAsyncContextManager[Lease]:
        """Hold a lease for the length of a block, renewing it meanwhile."""
        lease = self._inner.lease(ttl)
        return AsyncioBlock(self._portal, lambda: lease, Lease, timeout)


@final
class Chunks(handles.ChunksHandle[T]):
    """A :class:`trio_longpoll.Chunks`. Iterate over it."""

    async def receive(self, *, timeout: float | None = None) -> T:
        """Return the next chunk, or raise :exc:`trio.EndOfChannel` after the last."""
        return await self._take(self._mailbox, timeout)

    async def aclose(self) -> None:
        """Stop reading. The slot is held until the stream's block ends."""
        with suppress(trio.ClosedResourceError):
            await self._call(None, self._close)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None


@final
class PendingCall(handles.PendingHandle[T]):
    """A :class:`trio_longpoll.PendingCall`."""

    async def result(self, *, timeout: float | None = None) -> T:
        """Wait for the response. If this wait is cut short, the call goes on."""
        if not self.done:
            await self._call(timeout, self._done.wait)
        return self.result_nowait()


@final
class Router(handles.RouterHandle[RequestT, ResponseT, ChunkT]):
    """A :class:`trio_longpoll.Router`. A ``timeout`` also tells its queue how long a call has."""

    async def call(
        self, request: RequestT, *, timeout: float | None = None, **options: Unpack[CallOptions]
    ) -> ResponseT:
        """Send a request to one replica, waiting for a free slot, and return its response."""
        return await self._call(timeout, self._inner.call, request, **options)

    def submit(
        self,
        request: RequestT,
        *,
        deadline: float = math.inf,
        timeout: float | None = None,
        **options: Unpack[CallOptions],
    ) -> PendingCall[ResponseT]:
        """Like :meth:`call`, but in the background. ``deadline`` is a :func:`time.monotonic`."""
        check_number(deadline, "deadline", -math.inf)
        deadline = min(deadline, deadline_after(timeout))
        submitted = []

        def submit() -> PendingCall[ResponseT]:
            due = on_trio_clock(deadline)
            submitted.append(self._inner.submit(request, deadline=due, **options))
            return PendingCall(self._portal, submitted[0], due)

        try:
            return run_briefly(self._portal, submit)
        except BaseException:
            for call in submitted:  # After Ctrl-C, the caller never gets it to cancel.
                call.cancel()
            raise

    def stream(
        self, request: RequestT, *, timeout: float | None = None, **options: Unpack[CallOptions]
    ) -> AbstractAsyncContextManager[Chunks[ChunkT]]:
        """Like :meth:`call`, but give the reply in chunks, and hold the slot for a block."""
        return AsyncioBlock(
            self._portal, partial(self._inner.stream, request, **options), Chunks, timeout
        )

    def reserve(
        self, *, timeout: float | None = None, **options: Unpack[ReserveOptions]
    ) -> AbstractAsyncContextManager[Replica]:
        """Hold a slot for the length of a block, to call a replica by yourself."""
        reserve = partial(self._inner.reserve, **options)
        return AsyncioBlock(self._portal, reserve, lambda _, replica: replica, timeout)

    async def broadcast(
        self, request: RequestT, *, where: Where | None = None, timeout: float | None = None
    ) -> dict[str, ResponseT | Exception]:
        """Send a request to every listed replica at once; return each one's response or error."""
        return await self._call(timeout, self._inner.broadcast, request, where=where)


@final
class Registration(handles.RegistrationHandle):
    """A :class:`trio_longpoll.Registration`."""

    async def update(self, /, *, timeout: float | None = None, **fields: Any) -> None:
        """Change fields of the replica, such as ``models`` or ``max_ongoing_requests``."""
        await self._call(timeout, self._inner.update, **fields)


def open_client(
    *urls: str, **options: Unpack[ClientOptions]
) -> AbstractAsyncContextManager[Client]:
    """Run :func:`trio_longpoll.open_client` on a thread that ends with the block."""
    return AsyncioBlock(Portal(), partial(client.open_client, *urls, **options), Client, root=True)


@overload
def open_value(
    source: Client,
    key: str,
    *,
    type: type[T],
    default: None,
    timeout: float | None = ...,
    **options: Unpack[ValueOptions],
) -> AbstractAsyncContextManager[Value[T | None]]: ...
@overload
def open_value(
    source: Client,
    key: str,
    *,
    type: type[T],
    default: T = ...,
    timeout: float | None = ...,
    **options: Unpack[ValueOptions],
) -> AbstractAsyncContextManager[Value[T]]: ...
@overload
def open_value(
    source: Client,
    key: str,
    *,
    type: Any = ...,
    default: Any = ...,
    timeout: float | None = ...,
    **options: Unpack[ValueOptions],
) -> AbstractAsyncContextManager[Value[Any]]: ...
def open_value(
    source: handles.ClientHandle,
    key: str,
    *,
    type: Any = Any,
    default: Any = ...,
    timeout: float | None = None,
    **options: Unpack[ValueOptions],
) -> AbstractAsyncContextManager[Value[Any]]:
    """Follow one key, as :func:`trio_longpoll.open_value` does."""
    bound = opener(_follow.open_value, source, key, type=type, default=default, **options)
    return AsyncioBlock(*bound, Value, timeout)


def open_view(
    source: handles.ClientHandle,
    *keys: str,
    timeout: float | None = None,
    **options: Unpack[ViewOptions],
) -> AbstractAsyncContextManager[Value[Mapping[str, Any]]]:
    """Follow keys and prefixes, as :func:`trio_longpoll.open_view` does."""
    return AsyncioBlock(*opener(_follow.open_view, source, *keys, **options), Value, timeout)


@overload
def open_router(
    source: Client,
    service: str,
    transport: StreamingTransport[RequestT, ResponseT, ChunkT],
    **options: Unpack[RouterOptions],
) -> AbstractAsyncContextManager[Router[RequestT, ResponseT, ChunkT]]: ...
@overload
def open_router(
    source: Client,
    service: str,
    transport: Transport[RequestT, ResponseT],
    **options: Unpack[RouterOptions],
) -> AbstractAsyncContextManager[Router[RequestT, ResponseT, Any]]: ...
def open_router(
    source: handles.ClientHandle,
    service: str,
    transport: Transport[Any, Any],
    **options: Unpack[RouterOptions],
) -> AbstractAsyncContextManager[Router[Any, Any, Any]]:
    """Route to a service's replicas, as :func:`trio_longpoll.open_router` does.

    The transport, the policy and every callback run on the trio thread.
    """
    return AsyncioBlock(*opener(opening.open_router, source, service, transport, **options), Router)


def register(
    source: handles.ClientHandle,
    service: str,
    replica: Replica,
    *,
    timeout: float | None = None,
    **options: Unpack[RegisterOptions],
) -> AbstractAsyncContextManager[Registration]:
    """List a replica in a service, as :func:`trio_longpoll.register` does."""
    bound = opener(registration.register, source, service, replica, **options)
    return AsyncioBlock(*bound, Registration, timeout)


def discover(
    source: handles.ClientHandle,
    service: str,
    *targets: str,
    timeout: float | None = None,
    **options: Unpack[DiscoverOptions],
) -> AbstractAsyncContextManager[None]:
    """List the replicas that some targets name, as :func:`trio_longpoll.discover` does."""
    bound = opener(discovering.discover, source, service, *targets, **options)
    return AsyncioBlock(*bound, lambda *_: None, timeout)
