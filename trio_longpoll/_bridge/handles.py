"""What the objects of ``aio`` and ``blocking`` have in common: every member that does not wait."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import trio

from .._client.client import Client
from .._core.errors import LongPollError
from .._core.leases.lease import Lease
from .._core.source import SourceStatistics
from .._core.state.batch import Batch
from .._core.value import Value
from .._routing.callbacks import check_callback
from .._routing.discovery.registration import Registration
from .._routing.replica import Replica
from .._routing.router import ChunkT, RequestT, ResponseT, Router
from .._routing.statistics import RouterStatistics
from .._routing.tasks.pending import PendingCall
from .._routing.tasks.streams import Chunks
from .forks import Reopener
from .mailboxes import BatchMailbox, Mailbox
from .portal import CallTimeoutError, Job, Portal, deadline_after, run_briefly

T = TypeVar("T")
InnerT = TypeVar("InnerT")


class Handle(Generic[InnerT]):
    """Stands for an object that lives on a portal's thread."""

    #: Set for one that a forked child can open again.
    _reopener: Reopener | None = None

    def __init__(self, portal: Portal, inner: InnerT) -> None:
        self._bound = portal, inner

    def __repr__(self) -> str:
        return f"<{type(self).__module__}.{type(self).__name__} for {self._bound[1]!r}>"

    @property
    def _portal(self) -> Portal:
        if self._bound[0].forked:
            # Opening it again needs the trio thread, so a callback there must not wait for long.
            self._reopen(is_hurried=trio.lowlevel.in_trio_run())
        return self._bound[0]

    @property
    def _inner(self) -> InnerT:
        """The object. After a fork nothing updates the parent's, so that one is refused."""
        if self._bound[0].forked:
            self._portal.check_process()
        return self._bound[1]

    def _reopen(self, *, is_hurried: bool) -> None:
        if self._reopener is not None and not self._reopener.is_closed:
            self._bound = unwrap(self._reopener.given(is_hurried=is_hurried))

    def _call(
        self, timeout: float | None, method: Callable[..., Awaitable[T]], /, *args: Any, **kw: Any
    ) -> Awaitable[T]:
        return self._wait(Job(self._portal, partial(method, *args, **kw), deadline_after(timeout)))

    async def _take(self, mailbox: Mailbox[T], timeout: float | None = None) -> T:  # noqa: ASYNC109
        deadline = deadline_after(timeout)
        while True:
            await self._wait(Job(self._portal, mailbox.fill, deadline))
            with suppress(IndexError):  # Another caller has taken it.
                return mailbox.held.popleft()

    async def _wait(self, job: Job[T]) -> T:
        return job.wait() if isinstance(self, Blocking) else await job.wait_async()


class Blocking:
    """Marks a handle that waits by blocking its thread, so that its async methods never suspend."""


def unwrap(handle: Handle[InnerT]) -> tuple[Portal, InnerT]:
    return handle._portal, handle._inner  # noqa: SLF001


def let_reopen(handle: Handle[Any], reopener: Reopener | None) -> None:
    handle._reopener = reopener  # noqa: SLF001


def opener(
    function: Callable[..., AbstractAsyncContextManager[Any]],
    source: object,
    /,
    *args: Any,
    **kw: Any,
) -> tuple[Portal, Callable[[], AbstractAsyncContextManager[Any]]]:
    """Bind a trio function such as ``open_value`` to the trio client that ``source`` wraps."""
    if not isinstance(source, ClientHandle):
        raise TypeError(
            "source must come from the open_client of trio_longpoll.aio or trio_longpoll.blocking, "
            f"not be {source!r}"
        )
    portal, client = unwrap(source)
    return portal, partial(function, client, *args, **kw)


class ValueHandle(Handle[Value[T]]):
    @property
    def value(self) -> T:
        """The current value: a plain read, from any thread."""
        if self._bound[0].forked:
            self._try_to_reopen()
        return self._bound[1].value

    @property
    def stale(self) -> bool:
        """As :attr:`trio_longpoll.Value.stale`: a plain read, from any thread."""
        if self._bound[0].forked:
            self._try_to_reopen()
        return self._bound[0].forked or self._bound[1].stale

    def _try_to_reopen(self) -> None:
        """A read must not fail while the server is down, so the parent's value stays till then."""
        with suppress(TimeoutError, LongPollError, ValueError):
            self._reopen(is_hurried=True)

    def _values(self, wanted: T | Callable[[T], bool], held_for: float) -> Mailbox[T]:
        values = self._inner.eventual_values(wanted, held_for=held_for)
        return Mailbox(self._portal, values.__anext__)


class LeaseHandle(Handle[Lease]):
    @property
    def id(self) -> str:
        """The lease's name on the wire."""
        return self._inner.id

    @property
    def ttl(self) -> float:
        """Seconds that the lease lasts without renewal, as granted."""
        return self._inner.ttl

    @property
    def lost(self) -> bool:
        """Whether the lease has ended, or could not be renewed within its ``ttl``."""
        return self._inner.lost


class ListenerHandle(Handle[BatchMailbox]):
    def receive_nowait(self) -> Batch:
        """Like ``receive``, but raise :exc:`trio.WouldBlock` if nothing is pending."""
        return self._inner.take_nowait()

    def add(self, *keys: str, prefixes: Iterable[str] = ()) -> None:
        """Watch more keys and prefixes. The next batch brings their current values."""
        run_briefly(self._portal, partial(self._inner.add, keys, prefixes))

    def discard(self, *keys: str, prefixes: Iterable[str] = ()) -> None:
        """Stop watching keys and prefixes, and drop their pending changes."""
        run_briefly(self._portal, partial(self._inner.discard, keys, prefixes))

    def close(self) -> None:
        """Close the listener. Whoever waits on it gets :exc:`trio.ClosedResourceError`."""
        if not self._portal.thread_is_gone:
            with suppress(trio.ClosedResourceError):  # It has closed with its client.
                run_briefly(self._portal, self._inner.listener.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class ClientHandle(Handle[Client]):
    def statistics(self) -> SourceStatistics:
        """Return counts for monitoring and debugging."""
        return self._inner.statistics()


class RegistrationHandle(Handle[Registration]):
    @property
    def replica(self) -> Replica:
        """The replica, with every update so far."""
        return self._inner.replica


class ChunksHandle(Handle[Chunks[T]]):
    def __init__(self, portal: Portal, inner: Chunks[T]) -> None:
        super().__init__(portal, inner)
        self._mailbox = Mailbox(portal, inner.receive)

    @property
    def head(self) -> Any:
        """What came before the chunks, such as a status and headers; ``None`` if nothing did."""
        return self._inner.head

    @property
    def replica(self) -> Replica:
        """The replica that is answering."""
        return self._inner.replica

    async def _close(self) -> None:
        self._mailbox.held.clear()
        await self._inner.aclose()


class PendingHandle(Handle[PendingCall[T]]):
    """Keeps a copy of a submitted call's outcome, so that any thread can read it at any time."""

    _response: T

    def __init__(self, portal: Portal, inner: PendingCall[T], deadline: float) -> None:
        super().__init__(portal, inner)
        self._deadline = deadline
        self._error: Exception | None = None
        self._done = trio.Event()
        inner.add_done_callback(self._keep_outcome)

    @property
    def done(self) -> bool:
        """Whether the call has ended, in any way."""
        self._portal.check_process()
        return self._done.is_set()

    @property
    def replica(self) -> Replica | None:
        """The replica that answered, with a response or the application's error; else ``None``."""
        return self._inner.replica

    def result_nowait(self) -> T:
        """Like ``result``, for callbacks. Raise :exc:`trio.WouldBlock` unless :attr:`done`."""
        if not self.done:
            raise trio.WouldBlock
        if self._error is not None:
            raise self._error.with_traceback(self._traceback)
        return self._response

    def cancel(self) -> None:
        """Cancel the call, unless it has ended."""
        self._inner.cancel()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Have ``callback(call)`` run once on the trio thread, after the call has ended.

        It must not block. If it raises, the router's block fails.
        """
        check_callback(callback, "a done callback")
        self._inner.add_done_callback(lambda _: callback(self))

    def _keep_outcome(self, call: PendingCall[T]) -> None:
        try:
            self._response = call.result_nowait()
        except Exception as error:
            timed_out = type(error) is trio.TooSlowError and trio.current_time() >= self._deadline
            self._error = CallTimeoutError(*error.args) if timed_out else error
            self._traceback = error.__traceback__
        self._done.set()


class RouterHandle(Handle[Router[RequestT, ResponseT, ChunkT]]):
    if not TYPE_CHECKING:  # Before Python 3.13, Generic would demand all three parameters.
        __class_getitem__ = classmethod(GenericAlias)

    @property
    def service(self) -> str:
        """The service's name."""
        return self._inner.service

    def last_replica(self) -> Replica | None:
        """As :meth:`trio_longpoll.Router.last_replica`, for the current task or thread."""
        return self._inner.last_replica()

    def statistics(self) -> RouterStatistics:
        """Return counts for monitoring and debugging."""
        return self._inner.statistics()
