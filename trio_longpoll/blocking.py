"""State and routing for plain threads. Any number of them may share each object.

The real library runs on a trio thread that the client's block owns, so names, arguments and errors
are those of :mod:`trio_longpoll`. Methods that wait also take ``timeout=``, in seconds, and raise
:exc:`TimeoutError` past it; for a block, that bounds entering it. Ctrl-C cancels the call that it
interrupts.
"""

import inspect
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from functools import partial
from itertools import repeat
from types import GenericAlias, NoneType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    final,
    get_origin,
    overload,
)

import trio

from . import aio
from ._bridge import handles
from ._bridge.blocks import BlockingBlock
from ._bridge.forks import Reopener
from ._bridge.handles import Blocking, Handle, let_reopen
from ._bridge.options import ValueOptions
from ._core.state.batch import Batch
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


P = ParamSpec("P")
T = TypeVar("T")

# The classes here and in ``aio`` only add methods to the same handles, so a method of ``aio`` also
# runs on an object of this module. Here its waits block the thread, and it never suspends.


def _waits(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The blocking form of an async method."""

    def run(*args: Any, **options: Any) -> Any:
        try:
            method(*args, **options).send(None)
        except StopIteration as end:
            return end.value
        raise RuntimeError(f"{method.__qualname__} must wait only through its handle")

    return _described(run, method, method.__annotations__["return"])


def _makes(
    method: Callable[Concatenate[Any, P], Handle[Any]], gives: Callable[..., T]
) -> Callable[Concatenate[Any, P], T]:
    """The form of a method that returns an object of ``blocking`` in place of one of ``aio``."""

    def make(*args: Any, **options: Any) -> Any:
        return _recast(method(*args, **options), gives)

    return _described(make, method, gives)


def _enters(
    method: Callable[Concatenate[Any, P], AbstractAsyncContextManager[Any]], gives: Callable[..., T]
) -> Callable[Concatenate[Any, P], AbstractContextManager[T]]:
    """Like ``_opens``, for a method."""
    return _opens(method, gives)


def _opens(
    function: Callable[P, AbstractAsyncContextManager[Any]],
    gives: Callable[..., T],
    after_fork: Mapping[str, object] | None = None,
) -> Callable[P, AbstractContextManager[T]]:
    """The form for ``with`` of a function that is for ``async with``.

    Args:
        after_fork: If given, a forked child enters the block again, with these arguments changed.
    """

    def make(*args: Any, **options: Any) -> Any:
        if isinstance(options.get("prefixes"), Iterator):  # They may be needed twice.
            options["prefixes"] = list(options["prefixes"])
        block: Any = function(*args, **options)

        def wrap(*given: object) -> object:
            if isinstance(handle := _recast(block.wrap(*given), gives), Handle):
                let_reopen(handle, reopener)
            return handle

        reopener = None
        if after_fork is not None:
            reopener = Reopener(partial(make, *args, **{**options, **after_fork}))
        made = BlockingBlock(block.portal, block.opening, wrap, block.timeout, root=block.root)
        made.reopener = reopener
        return made

    return _described(make, function, GenericAlias(AbstractContextManager, (gives,)))


def _recast(made: object, gives: Any) -> object:
    if isinstance(made, Handle):
        made.__class__ = get_origin(gives) or gives
    return made


def _described(
    function: Callable[..., Any], original: Callable[..., object], returns: object
) -> Callable[..., Any]:
    # functools.wraps would lead documentation tools to the original, and they would call it async.
    function.__name__, function.__qualname__ = original.__name__, original.__qualname__
    function.__module__, function.__doc__ = "trio_longpoll.blocking", original.__doc__
    vars(function)["__signature__"] = inspect.signature(original).replace(return_annotation=returns)
    function.__annotations__ = original.__annotations__ | {"return": returns}
    return function


@final
class Value(handles.ValueHandle[T], Blocking):
    """A :class:`trio_longpoll.Value`. Predicates run on the trio thread."""

    wait_value = _waits(aio.Value[T].wait_value)

    def eventual_values(
        self, value_or_predicate: T | Callable[[T], bool] = lambda _: True, *, held_for: float = 0.0
    ) -> Iterator[T]:
        """Iterate over the current value and later ones, or those that meet a condition."""
        # A generator would be finished by the first wait that is interrupted.
        values = self._values(value_or_predicate, held_for)
        return map(_waits(Value._take), repeat(self), repeat(values))


@final
class Lease(handles.LeaseHandle, Blocking):
    """A :class:`trio_longpoll.Lease`."""

    wait_lost = _waits(aio.Lease.wait_lost)


@final
class Listener(handles.ListenerHandle, Blocking):
    """A :class:`trio_longpoll.Listener`. Iterate over it, and close it with ``with``."""

    receive = _waits(aio.Listener.receive)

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
        let_reopen(value, Reopener(lambda: nullcontext(self.connected)))
        return value

    listen = _makes(aio.Client.listen, Listener)
    listen_for_change = _waits(aio.Client.listen_for_change)
    get = _waits(aio.Client.get)
    publish = _waits(aio.Client.publish)
    history = _waits(aio.Client.history)
    rollback = _waits(aio.Client.rollback)
    forget_history = _waits(aio.Client.forget_history)
    lease = _enters(aio.Client.lease, Lease)


@final
class Chunks(handles.ChunksHandle[T], Blocking):
    """A :class:`trio_longpoll.Chunks`. Iterate over it."""

    receive = _waits(aio.Chunks[T].receive)
    close = _waits(aio.Chunks[T].aclose)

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

    result = _waits(aio.PendingCall[T].result)


@final
class Router(handles.RouterHandle[RequestT, ResponseT, ChunkT], Blocking):
    """A :class:`trio_longpoll.Router`. A ``timeout`` also tells its queue how long a call has."""

    call = _waits(aio.Router[RequestT, ResponseT, ChunkT].call)
    submit = _makes(aio.Router[RequestT, ResponseT, ChunkT].submit, PendingCall[ResponseT])
    stream = _enters(aio.Router[RequestT, ResponseT, ChunkT].stream, Chunks[ChunkT])
    reserve = _enters(aio.Router[RequestT, ResponseT, ChunkT].reserve, Replica)
    broadcast = _waits(aio.Router[RequestT, ResponseT, ChunkT].broadcast)


@final
class Registration(handles.RegistrationHandle, Blocking):
    """A :class:`trio_longpoll.Registration`."""

    update = _waits(aio.Registration.update)


# A child has its parent's value to go on with, and must not fall back from that to a default.
_WITH_A_VALUE = {"wait": True, "timeout": None}

open_client = _opens(aio.open_client, Client, after_fork={})
open_view = _opens(aio.open_view, Value[Mapping[str, Any]], after_fork=_WITH_A_VALUE)
register = _opens(aio.register, Registration)
discover = _opens(aio.discover, NoneType)

if TYPE_CHECKING:  # A type checker cannot carry overloads through a function such as ``_opens``.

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
    open_value = _opens(aio.open_value, Value[T], after_fork=_WITH_A_VALUE)
    open_router = _opens(aio.open_router, Router[RequestT, ResponseT, ChunkT], after_fork={})
