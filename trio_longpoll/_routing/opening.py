"""The life of a router: its settings, its parts, and the order in which they close."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from functools import partial
from typing import Any, NoReturn, TypeVar, Unpack, overload

import trio

from .._core.source import Source, backend_of, check_source
from .._core.tasks.alarm import Alarm
from .._core.tasks.nursery import is_cancellation, open_hidden_nursery, raise_together
from .callbacks import check_callback
from .calls.door import Door
from .calls.placement import Placement
from .calls.queue import Queue
from .discovery.connections import Connections
from .discovery.membership import Membership
from .events import RouterEvent
from .operating.reporter import Reporter
from .policies.affinity import ConsistentHash, ModelAffinity
from .policies.policy import Policy, check_policy
from .policies.prefix import PrefixAffinity
from .replica import check_service
from .replicas.table import Table
from .router import Router
from .settings import RouterOptions, Settings
from .tasks.callback_runner import CallbackRunner
from .tasks.driver import Driver
from .tasks.streams import Streams
from .transport import StreamingTransport, Transport

RequestT = TypeVar("RequestT")
ResponseT = TypeVar("ResponseT")
ChunkT = TypeVar("ChunkT")

#: How long opening a router waits for the connections to the replicas that are known already.
#: Most transports make theirs with no I/O, and the first calls then have all to choose from.
OPENING_SECONDS = 0.05


@overload
def open_router(
    source: Source,
    service: str,
    transport: StreamingTransport[RequestT, ResponseT, ChunkT],
    **options: Unpack[RouterOptions],
) -> AbstractAsyncContextManager[Router[RequestT, ResponseT, ChunkT]]: ...
@overload
def open_router(
    source: Source,
    service: str,
    transport: Transport[RequestT, ResponseT],
    **options: Unpack[RouterOptions],
) -> AbstractAsyncContextManager[Router[RequestT, ResponseT, Any]]: ...
@asynccontextmanager
async def open_router(
    source: Source,
    service: str,
    transport: Transport[Any, Any],
    *,
    policy: Policy | None = None,
    on_event: Callable[[RouterEvent], object] | None = None,
    report: bool | None = None,
    **tuning: Any,
) -> AsyncIterator[Router[Any, Any, Any]]:
    """Route to the replicas of a service, for the length of an ``async with`` block.

    Opening does not wait for the source. Leaving the block cancels submitted calls, closes the
    streams and connections, and runs the callbacks that are still due. An exception from the policy
    or from a callback cancels the block and comes out of it, as does an :exc:`AuthError` from the
    source. The key ``_services/{service}`` can override the settings given here.

    Args:
        policy: Chooses each call's replica. The default is :class:`PowerOfTwoChoices`, behind
            :class:`ModelAffinity`, :class:`ConsistentHash` and :class:`PrefixAffinity` for calls
            with a model, a key or a prefix.
        max_queued_requests: How many calls may wait for a slot.
        no_replica_timeout: How many seconds a call waits while no replica is usable.
        reset_grace: For how many seconds to keep a replica that still answers, after a reset of
            the source has lost it or its lease has expired.
        on_event: Called on :attr:`Router.owner` with each :class:`RouterEvent`.
        ejection: When to stop calling a replica that keeps failing; ``None`` for never.
        retry_budget: How often calls may be repeated.
        slow_start: Over how many seconds a new replica's weight rises from a tenth to the whole.
        probe_timeout: How many seconds a probe may take. The transport's ``connect`` has as long
            at first, and twice as long after each time that it runs out.
        attempt_timeout: How many seconds one replica has for a reply, or a stream's head. Passing
            it is the replica's failure, and an idempotent call goes on elsewhere.
        hedge: Send slow, idempotent calls to a second replica too.
        fail_fast: Raise :exc:`BackPressureError` as soon as a waiting call is unlikely to finish
            by its deadline, rather than leave it to its cancel scope.
        report: Publish what the router sees under ``_routers/{service}/``, for ``status``, the live
            page, autoscalers, and replicas that wait for their calls to end before they stop. By
            default it does if the state lives in another process, as a client's does.
    """
    check_source(source)
    check_service(service)
    if isinstance(transport, type) or not callable(getattr(transport, "connect", None)):
        raise TypeError(f"transport must be an object such as HTTPTransport(), not {transport!r}")
    if on_event is not None:
        check_callback(on_event, "on_event")
    if report is None:
        report = not backend_of(source).expires_leases
    elif not isinstance(report, bool):
        raise TypeError(f"report must be True or False, not {report!r}")
    settings = Settings(**tuning)
    default = ModelAffinity(then=ConsistentHash(then=PrefixAffinity()))
    chooser = default if policy is None else check_policy(policy, "policy")

    failure, alarm = Failures(), Alarm()
    owner = CallbackRunner(failure.fail)
    table = Table(service, settings, trio.lowlevel.current_clock().current_time, alarm.ring_at)
    door = Door(Queue(Placement(table, chooser, policy is None, failure.fail)))
    driver = Driver(door)

    with failure, closing(Membership(source, table)) as membership:
        async with open_hidden_nursery() as outer:
            owner.start(outer)
            try:
                # Submitted calls end before the connections that they use, and both before the
                # owner, which runs their callbacks.
                async with open_hidden_nursery() as tasks, open_hidden_nursery() as calls:
                    tell = None if on_event is None else partial(owner.post, on_event)
                    table.observer = connections = Connections(table, transport, tasks, tell)
                    streams = Streams(driver, calls)
                    try:
                        tasks.start_soon(_keep_time, door, alarm)
                        membership.start(tasks)
                        if report:
                            tasks.start_soon(Reporter(source, door.queue).run)
                        with trio.move_on_after(OPENING_SECONDS):
                            await connections.wait_tried()
                        with failure.scope:
                            yield Router(driver, streams, owner, calls, membership.arrived)
                    finally:
                        door.close()
                        membership.arrived.set()
                        await streams.aclose()
            finally:
                owner.close()


# So that help() and the gateway see each setting with its default, in place of ``**tuning``.
*_named, _ = inspect.signature(open_router).parameters.values()
vars(open_router)["__signature__"] = inspect.Signature(
    [*_named, *inspect.signature(Settings).parameters.values()]
)


async def _keep_time(door: Door, alarm: Alarm) -> NoReturn:
    while True:
        await alarm.sleep_until()
        due = door.advance(trio.current_time())
        alarm.clear()
        alarm.ring_at(due)


class Failures:
    """Keeps the exceptions of policies and callbacks, and ends the router's block with them.

    Those run on other tasks than the block. So ``fail`` cancels the block, and the first exception
    is raised as the router closes, by itself and not in a group.
    """

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self._errors: list[BaseException] = []

    def fail(self, error: BaseException) -> None:
        if error not in self._errors:
            self._errors.append(error)
            self.scope.cancel()

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._errors:
            own = [] if error is None or is_cancellation(error) else [error]
            raise_together(own + self._errors)
