"""State and routing for plain threads. Any number of them may share each object.

The real library runs on a trio thread that the client's block owns, so names, arguments and errors
are those of :mod:`trio_longpoll`. Methods that wait also take ``timeout=``, in seconds, and raise
:exc:`TimeoutError` past it; for a block, that bounds entering it. Ctrl-C cancels the call that it
interrupts.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from types import NoneType
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, final, overload

import trio

from . import aio
from ._bridge import handles
from ._bridge.deriving import enters, makes, opens, waits
from ._bridge.forks import Reopener
from ._bridge.handles import Blocking, ChunkT, RequestT, ResponseT
from ._bridge.options import ValueOptions
from ._core.state.batch import Batch
from ._routing.replica import Replica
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
class Value(handles.ValueHandle[T], Blocking):
    """A :class:`trio_longpoll.Value`. Predicates run on the trio thread."""

    wait_value = waits(aio.Value[T].wait_value)

    def eventual_values(
        self, value_or_predicate: T | Callable[[T], bool] = lambda _: True, *, held_for: float = 0.0
    ) -> Iterator[T]:
        """Iterate over the current value and later ones, or those that meet a condition."""
        # A generator would be finished by the first wait that is interrupted.
        values = self._values(value_or_predicate, held_for)
        return map(waits(Value._take), repeat(self), repeat(values))


@final
class Lease(handles.LeaseHandle, Blocking):
    """A :class:`trio_longpoll.Lease`."""

    wait_lost = waits(aio.Lease.wait_lost)


@final
class Listener(handles.ListenerHandle, Blocking):
    """A :class:`trio_longpoll.Listener`. Iterate over it, and close it with ``with``."""

    receive = waits(aio.Listener.receive)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return self.receive()


@final
class Client(handles.ClientHandle, Blocking):
    """A :class:`trio_longpoll.Client`, made by :func:`open_client`."""

    @property
    def connected(self) -> Value[bool]:
        """Whether the feed is live."""
        value = Value(self._portal, self._inner.connected)
        handles.let_reopen(value, Reopener(lambda: nullcontext(self.connected)))
        return value

    listen = makes(aio.Client.listen, Listener)
    listen_for_change = waits(aio.Client.listen_for_change)
    get = waits(aio.Client.get)
    publish = waits(aio.Client.publish)
    history = waits(aio.Client.history)
    rollback = waits(aio.Client.rollback)
    forget_history = waits(aio.Client.forget_history)
    lease = enters(aio.Client.lease, Lease)


@final
class Chunks(handles.ChunksHandle[T], Blocking):
    """A :class:`trio_longpoll.Chunks`. Iterate over it."""

    receive = waits(aio.Chunks[T].receive)
    close = waits(aio.Chunks[T].aclose)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self.receive()
        except trio.EndOfChannel:
            raise StopIteration from None


@final
class PendingCall(handles.PendingHandle[T], Blocking):
    """A :class:`trio_longpoll.PendingCall`."""

    result = waits(aio.PendingCall[T].result)


@final
class Router(handles.RouterHandle[RequestT, ResponseT, ChunkT], Blocking):
    """A :class:`trio_longpoll.Router`. A ``timeout`` also tells its queue how long a call has."""

    call = waits(aio.Router[RequestT, ResponseT, ChunkT].call)
    submit = makes(aio.Router[RequestT, ResponseT, ChunkT].submit, PendingCall[ResponseT])
    stream = enters(aio.Router[RequestT, ResponseT, ChunkT].stream, Chunks[ChunkT])
    reserve = enters(aio.Router[RequestT, ResponseT, ChunkT].reserve, Replica)
    broadcast = waits(aio.Router[RequestT, ResponseT, ChunkT].broadcast)


@final
class Registration(handles.RegistrationHandle, Blocking):
    """A :class:`trio_longpoll.Registration`."""

    update = waits(aio.Registration.update)


# A child has its parent's value to go on with, and must not fall back from that to a default.
_WITH_A_VALUE = {"wait": True, "timeout": None}

open_client = opens(aio.open_client, Client, after_fork={})
open_view = opens(aio.open_view, Value[Mapping[str, Any]], after_fork=_WITH_A_VALUE)
register = opens(aio.register, Registration)
discover = opens(aio.discover, NoneType)

if TYPE_CHECKING:  # A type checker cannot carry overloads through a function such as ``opens``.

    @overload
    def open_value(
        source: Client,
        key: str,
        *,
        type: type[T],
        default: None,
        timeout: float | None = ...,
        **options: Unpack[ValueOptions],
    ) -> AbstractContextManager[Value[T | None]]: ...
    @overload
    def open_value(
        source: Client,
        key: str,
        *,
        type: type[T],
        default: T = ...,
        timeout: float | None = ...,
        **options: Unpack[ValueOptions],
    ) -> AbstractContextManager[Value[T]]: ...
    @overload
    def open_value(
        source: Client,
        key: str,
        *,
        type: Any = ...,
        default: Any = ...,
        timeout: float | None = ...,
        **options: Unpack[ValueOptions],
    ) -> AbstractContextManager[Value[Any]]: ...
    def open_value(*args: Any, **options: Any) -> Any: ...

    @overload
    def open_router(
        source: Client,
        service: str,
        transport: StreamingTransport[RequestT, ResponseT, ChunkT],
        **options: Unpack[RouterOptions],
    ) -> AbstractContextManager[Router[RequestT, ResponseT, ChunkT]]: ...
    @overload
    def open_router(
        source: Client,
        service: str,
        transport: Transport[RequestT, ResponseT],
        **options: Unpack[RouterOptions],
    ) -> AbstractContextManager[Router[RequestT, ResponseT, Any]]: ...
    def open_router(*args: Any, **options: Any) -> Any: ...
else:
    open_value = opens(aio.open_value, Value[T], after_fork=_WITH_A_VALUE)
    open_router = opens(aio.open_router, Router[RequestT, ResponseT, ChunkT], after_fork={})
