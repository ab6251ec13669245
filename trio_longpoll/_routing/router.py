"""The router, as its callers see it."""

import math
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from types import GenericAlias, MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, final

import trio
from msgspec.structs import replace

from .._core.arguments import check_number
from .._core.tasks.nursery import open_hidden_nursery
from .callbacks import check_callback
from .calls.call import CallSpec, Where, describe
from .calls.door import Door
from .errors import BackPressureError
from .replica import Replica
from .replicas.member import Member
from .statistics import ReplicaStatistics, RouterStatistics
from .tasks.callback_runner import CallbackRunner
from .tasks.driver import Driver
from .tasks.nesting import latest_call, open_frame
from .tasks.pending import PendingCall
from .tasks.streams import Chunks, Feeding, Streams
from .transport import Reply

RequestT = TypeVar("RequestT")
ResponseT = TypeVar("ResponseT")
if TYPE_CHECKING:
    import typing_extensions

    ChunkT = typing_extensions.TypeVar("ChunkT", default=Any)
else:
    ChunkT = TypeVar("ChunkT")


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
        driver: Driver,
        streams: Streams,
        owner: CallbackRunner,
        nursery: trio.Nursery,
        membership: trio.Event,
    ) -> None:
        self._driver = driver
        self._door = driver.door
        self._table = driver.door.table
        self._streams = streams
        self._owner = owner
        self._nursery = nursery
        self._membership = membership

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

    def last_replica(self) -> Replica | None:
        """Return the replica that answered the current task's last :meth:`call`.

        It is ``None`` if that call raised for want of an answer, or was made on another router.
        """
        frame = latest_call.get()
        return frame.answered_by if frame and frame.router is self._driver else None

    async def call(
        self,
        request: RequestT,
        *,
        key: str | None = None,
        model: str | None = None,
        where: Where | None = None,
        idempotent: bool = False,
        priority: int = 0,
        prefix: str | None = None,
        tenant: str | None = None,
    ) -> ResponseT:
        """Send a request to one replica, waiting for a free slot, and return its response.

        Cancelling the call frees its place or its slot, and cancels the replica's work. The
        deadline of the cancel scopes around it tells the queue how long it can wait.

        Args:
            key: A preference for the replica that other calls with this key went to.
            model: A preference for the replicas that list this model.
            where: Use only the replicas for which this function is true.
            idempotent: The request may run twice, so it may be retried or hedged.
            priority: While calls wait, a higher one goes first and is turned away last.
            prefix: The request's text, such as a prompt: a preference for the replica that was
                sent the longest start of it.
            tenant: Whose call it is. While calls wait, tenants share the slots evenly.

        Raises:
            BackPressureError: Too many calls are waiting; or, with ``fail_fast``, this one could
                not finish in time.
            trio.TooSlowError: The attempt passed ``attempt_timeout``, and was not retried.
            NoReplicaError: There was no usable replica for ``no_replica_timeout``.
            ReplicaUnavailableError, ReplicaDiedError: The replica was lost, and the request may
                have run or the retry budget is spent.
            trio.ClosedResourceError: The router has closed, before the call or during it.
            Exception: The application's error, from the transport.
        """
        spec = describe(request, key, model, where, idempotent, priority, prefix, tenant)
        response: ResponseT = await self._driver.call(self._door.enter(spec))
        return response

    def submit(
        self,
        request: RequestT,
        *,
        deadline: float = math.inf,
        key: str | None = None,
        model: str | None = None,
        where: Where | None = None,
        idempotent: bool = False,
        priority: int = 0,
        prefix: str | None = None,
        tenant: str | None = None,
    ) -> PendingCall[ResponseT]:
        """Like :meth:`call`, but in the background. The call has its place when this returns.

        Args:
            deadline: When to give up, on the clock of :func:`trio.current_time`.

        Raises:
            BackPressureError: The call is turned away at once. Later errors come with the result.
        """
        self._door.guard.check()
        check_number(deadline, "deadline", -math.inf)
        spec = describe(request, key, model, where, idempotent, priority, prefix, tenant)
        call = self._door.enter(spec, deadline)
        if isinstance(call.error, BackPressureError):
            try:
                self._door.begin(call)
            finally:
                self._door.leave(call)
        return PendingCall(self._driver, call, deadline, self._owner, self._nursery)

    def stream(
        self,
        request: RequestT,
        *,
        key: str | None = None,
        model: str | None = None,
        where: Where | None = None,
        idempotent: bool = False,
        priority: int = 0,
        prefix: str | None = None,
        tenant: str | None = None,
    ) -> AbstractAsyncContextManager[Chunks[ChunkT]]:
        """Like :meth:`call`, but give the reply as a channel, in an ``async with`` block.

        The slot is held until the block ends, which cancels what is left of the request. Another
        replica is tried only until the block is entered.

        Raises:
            TypeError: The transport cannot stream.
        """
        spec = describe(request, key, model, where, idempotent, priority, prefix, tenant)
        return self._streams.open(spec)

    def reserve(
        self,
        *,
        key: str | None = None,
        model: str | None = None,
        where: Where | None = None,
        priority: int = 0,
        prefix: str | None = None,
        tenant: str | None = None,
    ) -> AbstractAsyncContextManager[Replica]:
        """Hold a slot for the length of an ``async with`` block, to call a replica by yourself.

        It waits and raises as :meth:`call` does. If the block raises one of a transport's three
        errors, the router acts on it as usual, but lets it through and repeats nothing. The block
        is the attempt, so ``attempt_timeout`` bounds it, and it must then nest like a cancel scope.
        """
        spec = describe(None, key, model, where, False, priority, prefix, tenant)
        return self._lend_slot(replace(spec, is_reservation=True))

    @asynccontextmanager
    async def _lend_slot(self, spec: CallSpec) -> AsyncIterator[Replica]:
        """The caller's block stands in for the transport."""
        driver, door = self._driver, self._door
        call, frame = door.enter(spec), open_frame(driver)
        try:
            await trio.lowlevel.cancel_shielded_checkpoint()
            attempt = await driver.wait(call)
            interruptions: list[Exception] = []
            try:
                with driver.watching(call, attempt, interruptions):
                    yield attempt.member.replica
            except Exception as error:
                driver.failed(call, frame, attempt, error, ours=error in interruptions)
                raise
            door.answered(call, attempt, Reply(None))
            frame.answered_by = attempt.member.replica
        finally:
            door.leave(call)
            frame.close()

    async def broadcast(
        self, request: RequestT, *, where: Where | None = None
    ) -> dict[str, ResponseT | Exception]:
        """Send a request to every listed replica at once; return each one's response or error.

        It waits for a slot on each, and retries only refusals. Replicas that are ejected, drained
        or of weight 0 are sent it too, so that none misses a message such as a cache flush. One
        that is unavailable or shutting down gets a :exc:`ReplicaUnavailableError` as its result.

        Raises:
            NoReplicaError: No membership came within ``no_replica_timeout``.
        """
        door, table = self._door, self._table
        if where is not None:
            check_callback(where, "where")
        door.guard.check()
        await trio.lowlevel.checkpoint()
        if table.snapshot_id is None:
            with trio.move_on_after(table.settings.no_replica_timeout):
                await self._membership.wait()
        door.guard.check()
        if table.snapshot_id is None:
            raise door.queue.placement.no_replica()
        members = [m for m in table.members.values() if where is None or where(m.replica)]
        results: dict[Member, ResponseT | Exception] = {}
        answered = trio.Event()

        async def call_one(member: Member) -> None:
            try:
                call = door.enter(CallSpec(request, only=member))
                results[member] = await self._driver.call(call)
            except Exception as error:
                results[member] = error
            if len(results) == len(members):
                answered.set()

        async with open_hidden_nursery() as nursery:
            for member in members:
                nursery.start_soon(call_one, member)
            if members:
                await answered.wait()
        return {member.replica.id: results[member] for member in members}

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
            queued=self._door.queue.length,
            in_flight=self._table.in_flight,
            replicas=MappingProxyType(replicas),
            calls=totals.calls,
            failures=totals.failures,
            rejections=totals.rejections,
            refusals=totals.refusals,
            retries=totals.retries,
            hedges=totals.hedges,
            probes=totals.probes,
            ejections=totals.ejections,
            queue_wait=totals.queue_wait.freeze(self._table.attempts - totals.hedges),
            latency=totals.latency.freeze(),
        )


def door_of(router: Router[Any, Any, Any]) -> Door:
    """The private half of a router, for the rest of the package."""
    return router._door  # noqa: SLF001


def stream_upload(
    router: Router[Any, Any, Any], request: object, feeding: Feeding, **options: Any
) -> AbstractAsyncContextManager[Chunks[Any]]:
    """Like ``router.stream``, for a request whose body is sent at its caller's pace."""
    spec = replace(describe(request, **options), is_upload=True)
    return router._streams.open(spec, feeding)  # noqa: SLF001


async def wait_for_membership(router: Router[Any, Any, Any]) -> None:
    await router._membership.wait()  # noqa: SLF001
