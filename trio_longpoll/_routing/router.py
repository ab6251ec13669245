"""The router: each way of calling takes a ticket, waits for a slot, and gives it back."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import GenericAlias, MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, final

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._core.guard import Guard
from . import health
from .chunks import Chunks
from .errors import (
    BackPressureError,
    ReplicaBusyError,
    ReplicaDiedError,
    ReplicaUnavailableError,
)
from .member import Member
from .owner import Owner, check_callback
from .pending import PendingCall
from .protection import RetryAccount, check_number
from .queue import UNKNOWN, Queue, Ticket
from .replica import Replica
from .statistics import ReplicaStatistics, RouterStatistics
from .transport import Reply

RequestT = TypeVar("RequestT")
ResponseT = TypeVar("ResponseT")
if TYPE_CHECKING:
    import typing_extensions

    ChunkT = typing_extensions.TypeVar("ChunkT", default=Any)
else:
    ChunkT = TypeVar("ChunkT")

Where: TypeAlias = Callable[[Replica], object]

_SIGNALS = (ReplicaBusyError, ReplicaUnavailableError, ReplicaDiedError)


@final
class Router(Generic[RequestT, ResponseT, ChunkT]):
    """Sends each request to one of a service's replicas. Made by :func:`open_router`.

    It is generic in the request, the response and, optionally, the chunk of a stream. After its
    block has ended, calls raise :exc:`trio.ClosedResourceError`. From another thread they raise
    :exc:`RuntimeError`.
    """

    if not TYPE_CHECKING:  # Before Python 3.13, Generic would insist on all three parameters.
        __class_getitem__ = classmethod(GenericAlias)

    def __init__(
        self,
        queue: Queue,
        owner: Owner,
        nursery: trio.Nursery,
        retries: RetryAccount,
        first_membership: trio.Event,
    ) -> None:
        self._queue = queue
        self._table = queue.table
        self._owner = owner
        self._nursery = nursery
        self._retries = retries
        self._first_membership = first_membership
        self._guard = Guard("router")
        self._now = trio.lowlevel.current_clock().current_time  # Saves finding the run each time.

    def __repr__(self) -> str:
        return f"<trio_longpoll.Router of {self.service!r}, {len(self._table.members)} replicas>"

    @property
    def service(self) -> str:
        """The service's name."""
        return self._table.service

    @property
    def owner(self) -> trio.lowlevel.Task:
        """The task that runs ``on_event`` and every done callback."""
        return self._owner.task

    async def call(
        self,
        request: RequestT,
        *,
        key: str | None = None,
        model: str | None = None,
        where: Where | None = None,
        idempotent: bool = False,
    ) -> ResponseT:
        """Send a request to one replica, waiting for a free slot, and return its response.

        Cancelling the call frees its place or its slot, and cancels the replica's work.

        Args:
            key: A preference for the replica that other calls with this key went to.
            model: A preference for the replicas that list this model.
            where: Use only the replicas for which this function is true.
            idempotent: The request may run twice, so it is retried if its replica is lost.

        Raises:
            BackPressureError: Too many calls are waiting.
            NoReplicaError: There was no usable replica for ``no_replica_timeout``.
            ReplicaUnavailableError, ReplicaDiedError: The replica was lost, and the request may
                have run or the retry budget is spent.
            Exception: The application's error, from the transport.
        """
        return await self._call(self._enter(request, key, model, where), idempotent)

    def submit(
        self,
        request: RequestT,
        *,
        deadline: float = math.inf,
        key: str | None = None,
        model: str | None = None,
        where: Where | None = None,
        idempotent: bool = False,
    ) -> PendingCall[ResponseT]:
        """Like :meth:`call`, but in the background. The call has its place when this returns.

        Args:
            deadline: When to give up, on the clock of :func:`trio.current_time`.

        Raises:
            BackPressureError: Too many calls are waiting. Other errors come with the result.
        """
        self._guard.check()
        check_number(deadline, "deadline", -math.inf)
        ticket = self._enter(request, key, model, where)
        if isinstance(ticket.error, BackPressureError):
            self._table.totals.failures += 1
            raise ticket.error
        pending: PendingCall[ResponseT] = PendingCall(
            self._owner, self._guard, self.service, deadline
        )
        self._nursery.start_soon(pending._run, partial(self._call, ticket, idempotent))
        return pending

    @asynccontextmanager
    async def stream(
        self,
        request: RequestT,
        *,
        key: str | None = None,
        model: str | None = None,
        where: Where | None = None,
        idempotent: bool = False,
    ) -> AsyncIterator[Chunks[ChunkT]]:
        """Like :meth:`call`, but give the reply as a channel, in an ``async with`` block.

        The slot is held until the block ends, which cancels what is left of the request. Another
        replica is tried only until the block is entered.

        Raises:
            TypeError: The transport cannot stream.
        """
        ticket = self._enter(request, key, model, where)
        try:
            async with AsyncExitStack() as stack:
                while True:
                    member = await self._wait(ticket)
                    if not hasattr(member.connection, "stream"):
                        raise TypeError(f"the transport of {self.service!r} cannot stream")
                    try:
                        reply = await stack.enter_async_context(member.connection.stream(request))
                        break
                    except Exception as error:
                        if not self._try_again(ticket, error, idempotent):
                            raise
                self._table.now = self._now()
                health.replied(member, _checked(reply), ticket.since, member.in_flight)
                chunks: Chunks[ChunkT] = Chunks(reply.value, partial(self._note_last_error, member))
                try:
                    yield chunks
                finally:
                    chunks._closed = True
        finally:
            self._leave(ticket)

    @asynccontextmanager
    async def reserve(
        self, *, key: str | None = None, model: str | None = None, where: Where | None = None
    ) -> AsyncIterator[Replica]:
        """Hold a slot for the length of an ``async with`` block, to call a replica by yourself.

        It waits and raises as :meth:`call` does. If the block raises one of a transport's three
        errors, the router acts on it as usual, but lets it through and repeats nothing.
        """
        ticket = self._enter(None, key, model, where)
        try:
            await trio.lowlevel.cancel_shielded_checkpoint()
            member = await self._wait(ticket)
            try:
                yield member.replica
            except Exception as error:
                self._note_last_error(member, error)
                raise
            self._table.now = self._now()
            health.replied(member, Reply(None), ticket.since, 0)
        finally:
            self._leave(ticket)

    async def broadcast(
        self, request: RequestT, *, where: Where | None = None
    ) -> dict[str, ResponseT | Exception]:
        """Send a request to every listed replica at once; return each one's response or error.

        It waits for a slot on each, ejected ones included, and retries only refusals. A replica
        that is unavailable or draining gets a :exc:`ReplicaUnavailableError` as its result.

        Raises:
            NoReplicaError: No membership came within ``no_replica_timeout``.
        """
        self._guard.check()
        _check_preferences(None, None, where)
        await trio.lowlevel.checkpoint()
        if not self._table.known:
            with trio.move_on_after(self._queue.no_replica_timeout):
                await self._first_membership.wait()
        self._guard.check()
        if not self._table.known:
            raise self._queue.no_replica(UNKNOWN)
        members = [m for m in self._table.members.values() if where is None or where(m.replica)]
        results: dict[str, ResponseT | Exception] = {}

        async def call_one(member: Member) -> None:
            try:
                ticket = self._enter(request, None, None, None, member)
                results[member.replica.id] = await self._call(ticket, False)
            except Exception as error:
                results[member.replica.id] = error

        async with trio.open_nursery() as nursery:
            for member in members:
                nursery.start_soon(call_one, member)
        return {member.replica.id: results[member.replica.id] for member in members}

    def statistics(self) -> RouterStatistics:
        """Return counts for monitoring and debugging. This works from any thread."""
        totals = self._table.totals
        replicas = {
            id: ReplicaStatistics(
                member.replica, member.state, member.in_flight, member.queue_length
            )
            for id, member in self._table.members.copy().items()
        }
        return RouterStatistics(
            queued=len(self._queue.waiting),
            in_flight=self._table.in_flight,
            replicas=MappingProxyType(replicas),
            calls=totals.calls,
            failures=totals.failures,
            rejections=totals.rejections,
            refusals=totals.refusals,
            retries=totals.retries,
            probes=totals.probes,
            ejections=totals.ejections,
            queue_wait=totals.queue_wait.freeze(),
            latency=totals.latency.freeze(),
        )

    # The life of a ticket

    @trio.lowlevel.enable_ki_protection
    def _enter(
        self,
        request: object,
        key: str | None,
        model: str | None,
        where: Where | None,
        only: Member | None = None,
    ) -> Ticket:
        self._guard.check()
        if key is not None or model is not None or where is not None:
            _check_preferences(key, model, where)
        totals = self._table.totals
        now = self._table.now = self._now()
        if now >= self._retries.period_ends:
            self._retries.roll(now, totals.calls, totals.retries)
        totals.calls += 1
        ticket = Ticket(totals.calls, request, key, model, where, now)
        ticket.only = only
        self._queue.enter(ticket)
        return ticket

    async def _call(self, ticket: Ticket, idempotent: bool) -> ResponseT:
        try:
            while True:
                await checkpoint_if_cancelled()
                member = ticket.member
                if member is None or not member.usable:  # Else saves a coroutine.
                    member = await self._wait(ticket)
                try:
                    reply: Reply[ResponseT] = await member.connection.call(ticket.request)
                except Exception as error:
                    if not self._try_again(ticket, error, idempotent):
                        raise
                else:
                    self._table.now = self._now()
                    health.replied(member, _checked(reply), ticket.since, member.in_flight - 1)
                    self._queue.leave(ticket)
                    return reply.value
        except BaseException:
            self._leave(ticket)
            raise

    @trio.lowlevel.enable_ki_protection
    async def _wait(self, ticket: Ticket) -> Member:
        """Wait until the ticket holds a slot on a member that is still fit to be called."""
        while True:
            if ticket.member is None and ticket.error is None:
                woken = trio.Event()
                ticket.wake = woken.set
                await woken.wait()
            await checkpoint_if_cancelled()
            if ticket.error is not None:
                await trio.lowlevel.cancel_shielded_checkpoint()
                self._table.totals.failures += 1
                raise ticket.error
            self._guard.check()
            member = ticket.member
            assert member is not None
            if member.usable or (member is ticket.only and member.reachable):
                return member
            self._table.now = self._now()
            self._queue.reenter(ticket)

    @trio.lowlevel.enable_ki_protection
    def _leave(self, ticket: Ticket) -> None:
        self._table.now = self._now()
        self._queue.leave(ticket)

    @trio.lowlevel.enable_ki_protection
    def _try_again(self, ticket: Ticket, error: Exception, idempotent: bool) -> bool:
        """Act on a transport's error. If the call is to go on, put it back in the queue."""
        member = ticket.member
        assert member is not None
        if self._is_signal(error) and self._may_repeat(ticket, member, error, idempotent):
            self._table.now = self._now()
            health.raised(member, error)
            self._queue.reenter(ticket)
            return True
        self._note_last_error(member, error)
        return False

    def _may_repeat(self, ticket: Ticket, member: Member, error: Exception, twice: bool) -> bool:
        if self._guard.closed:
            raise self._guard.closed_error() from error
        if isinstance(error, ReplicaBusyError):
            return True
        maybe_ran = not isinstance(error, ReplicaUnavailableError) or error.maybe_ran
        if ticket.only is not None or (maybe_ran and not twice):
            return False
        if maybe_ran or member in ticket.lost:
            ticket.retries += 1
        ticket.lost += (member,)
        totals = self._table.totals
        if ticket.retries > self._retries.budget.per_call:
            return False
        if not self._retries.allows(self._now(), totals.calls, totals.retries):
            error.add_note(f"not retried: the retry budget of {self.service!r} is spent")
            return False
        totals.retries += 1
        return True

    def _note_last_error(self, member: Member, error: Exception) -> None:
        """Act on an error that goes on to the caller."""
        self._table.now = self._now()
        self._table.totals.failures += 1
        signal = self._is_signal(error)
        if not self._guard.closed:
            health.raised(member, error if signal else None)
        if signal and "_router" not in vars(error):
            vars(error)["_router"] = id(self)
            error.add_note(f"from replica {member.replica.id!r} of {self.service!r}")

    def _is_signal(self, error: Exception) -> bool:
        # One that another router let out is about a replica behind ours, which is itself fine.
        return isinstance(error, _SIGNALS) and vars(error).get("_router", id(self)) == id(self)


def _checked(reply: Reply[ResponseT]) -> Reply[ResponseT]:
    if type(reply) is not Reply:
        raise TypeError(f"a transport must answer with a Reply(value), not {type(reply).__name__}")
    return reply


def _check_preferences(key: object, model: object, where: object) -> None:
    for argument, value in ("key", key), ("model", model):
        if not isinstance(value, str | None):
            raise TypeError(f"{argument} must be a string or None, not {value!r}")
    if where is not None:
        check_callback(where, "where")
