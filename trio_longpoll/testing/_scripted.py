"""Replicas whose behaviour a test sets, and the transport to them."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Literal, TypeAlias, final, get_args

import attrs
import trio
from msgspec.structs import replace

from .._core.arguments import check_number
from .._core.host import Host
from .._routing.callbacks import check_callback
from .._routing.errors import ReplicaBusyError, ReplicaUnavailableError
from .._routing.replica import Replica, check_service, prefix_of, to_record
from .._routing.transport import Reply, StreamingConnection

State: TypeAlias = Literal["ready", "busy", "draining", "unavailable"]


@final
@attrs.define(eq=False)
class ScriptedReplica:
    """A replica made by :meth:`ScriptedReplicas.add`. Change its attributes at any time.

    Attributes:
        replica: Its record.
        delay: The seconds that each call takes, or each chunk of a stream.
        respond: Makes the response from the request. What it raises reaches the router as from a
            transport, and a :class:`~trio_longpoll.Reply` can mark the response as ``failed``. For
            a stream, a list is the chunks, and anything else is the only one.
        head: What a stream gives as ``chunks.head``, such as an HTTP ``Response`` with no body.
            It is read after ``respond`` returns, so that may set it for each request.
        requests: Every request that it has accepted, in order.
        ongoing: The requests that it holds now. Raise it to feign those of other callers.
        most_ongoing: The most requests that it has held at once.
    """

    replica: Replica
    delay: float
    respond: Callable[[Any], Any]
    head: Any
    requests: list[Any] = attrs.Factory(list)
    ongoing: int = 0
    most_ongoing: int = 0
    _state: State = "ready"
    #: Set when it next becomes unavailable, which fails the requests that it holds then.
    _lost: trio.Event = attrs.Factory(trio.Event)

    def __repr__(self) -> str:
        return f"<ScriptedReplica {self.replica.id!r}, {self._state}, {self.ongoing} ongoing>"

    @property
    def state(self) -> State:
        """What it does with calls and probes.

        ``"ready"`` accepts calls up to its capacity. ``"busy"`` refuses them, as if other routers
        had filled it. ``"draining"`` refuses them as one that is shutting down. ``"unavailable"``
        cannot be reached, and loses the requests that it holds.
        """
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        if state not in get_args(State):
            raise ValueError(f"state must be one of {get_args(State)}, not {state!r}")
        self._state = state
        if state == "unavailable":
            self._lost.set()
            self._lost = trio.Event()


@final
class ScriptedReplicas:
    """A transport whose replicas a test adds, scripts and removes. It uses no sockets.

    Pass it to :func:`~trio_longpoll.open_router` as the transport, for any service of the host.
    """

    def __init__(self, host: Host) -> None:
        if not isinstance(host, Host):
            raise TypeError(f"scripted replicas are listed in a Host, not in {host!r}")
        self._host = host
        self._by_address: dict[str, _Connection] = {}
        self._listed: set[str] = set()

    def add(
        self,
        service: str,
        id: str,
        *,
        delay: float = 0,
        respond: Callable[[Any], Any] | None = None,
        head: Any = None,
        state: State = "ready",
        **fields: Any,
    ) -> ScriptedReplica:
        """List a replica in a service, in place of any with the same id.

        Args:
            delay, respond, head, state: See :class:`ScriptedReplica`. By default it responds with
                its id.
            fields: Further fields of its :class:`~trio_longpoll.Replica`, such as ``zone``.
        """
        if respond is not None:
            check_callback(respond, "respond")
        key = prefix_of(check_service(service)) + str(id)
        replica = Replica(id, f"scripted:{len(self._by_address)}", **fields)
        check_number(delay, "delay", 0)
        scripted = ScriptedReplica(replica, delay, respond or (lambda _: id), head)
        scripted.state = state
        self._host.notify_changed({key: to_record(replica)})
        self._by_address[replica.address] = _Connection(scripted)
        self._listed.add(key)
        return scripted

    def remove(self, service: str, id: str) -> None:
        """Take a replica off its service's list. It finishes the requests that it holds."""
        key = prefix_of(service) + id
        if key not in self._listed:
            raise ValueError(f"service {service!r} has no scripted replica {id!r}")
        self._listed.remove(key)
        self._host.notify_changed(remove=[key])

    @asynccontextmanager
    async def connect(self, replica: Replica) -> AsyncIterator[StreamingConnection[Any, Any, Any]]:
        """See :meth:`trio_longpoll.Transport.connect`."""
        await trio.lowlevel.checkpoint()
        if replica.address not in self._by_address:
            raise ValueError(f"no scripted replica has the address {replica.address!r}")
        yield self._by_address[replica.address]


@attrs.define(eq=False)
class _Connection:
    """Acts out a script, for all routers together."""

    scripted: ScriptedReplica
    #: Whether a request has found every slot taken since the last reply.
    contended: bool = False

    async def probe(self) -> int:
        await trio.lowlevel.checkpoint()
        self._check_reachable()
        return self._queue_length()

    async def call(self, request: Any) -> Reply[Any]:
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            with self._accepting(request) as lost:
                await _work(self.scripted, lost)
                reply = self._reply_to(request)
        finally:
            # The yield to the scheduler comes last, because trio would shuffle the calls that
            # yielded first, and tests expect requests in the order in which they got their slots.
            await trio.lowlevel.cancel_shielded_checkpoint()
        return self._with_length(reply)

    @asynccontextmanager
    async def stream(self, request: Any) -> AsyncIterator[Reply[trio.abc.ReceiveChannel[Any]]]:
        await trio.lowlevel.checkpoint()
        with self._accepting(request) as lost:
            reply = self._reply_to(request)
            values = deque(reply.value if isinstance(reply.value, list) else [reply.value])
            chunks = _Chunks(self.scripted, lost, values, self.scripted.head)
            yield self._with_length(replace(reply, value=chunks))

    def _queue_length(self) -> int:
        scripted = self.scripted
        full = scripted.replica.max_ongoing_requests
        return full if scripted.state == "busy" else scripted.ongoing

    def _check_reachable(self) -> None:
        scripted = self.scripted
        if scripted.state == "unavailable":
            raise ReplicaUnavailableError(f"replica {scripted.replica.id!r} is unavailable", False)
        if scripted.state == "draining":
            raise ReplicaBusyError(scripted.ongoing, draining=True)

    @contextmanager
    def _accepting(self, request: Any) -> Iterator[trio.Event]:
        """Count the request, or refuse it. Give the event that is set if the replica is lost."""
        scripted = self.scripted
        self._check_reachable()
        if scripted.state == "busy":
            raise ReplicaBusyError(self._queue_length())
        if scripted.ongoing >= scripted.replica.max_ongoing_requests:
            self.contended = True
            raise ReplicaBusyError(scripted.ongoing)
        scripted.requests.append(request)
        scripted.ongoing += 1
        scripted.most_ongoing = max(scripted.most_ongoing, scripted.ongoing)
        try:
            yield scripted._lost  # noqa: SLF001
        finally:
            scripted.ongoing -= 1

    def _reply_to(self, request: Any) -> Reply[Any]:
        response = self.scripted.respond(request)
        return response if isinstance(response, Reply) else Reply(response)

    def _with_length(self, reply: Reply[Any]) -> Reply[Any]:
        if reply.queue_length is not None:
            return reply
        contended, self.contended = self.contended, False
        return replace(reply, queue_length=self._queue_length(), contended=contended)


async def _work(scripted: ScriptedReplica, lost: trio.Event) -> None:
    with trio.move_on_after(scripted.delay):
        await lost.wait()
    await trio.lowlevel.checkpoint_if_cancelled()
    if lost.is_set():
        raise ReplicaUnavailableError(f"replica {scripted.replica.id!r} was lost during the call")


@attrs.frozen
class _Chunks(trio.abc.ReceiveChannel[Any]):
    scripted: ScriptedReplica
    lost: trio.Event
    remaining: deque[Any]
    head: Any

    async def receive(self) -> Any:
        if self.remaining:
            await _work(self.scripted, self.lost)
        if not self.remaining:  # Another task may have taken the last meanwhile.
            await trio.lowlevel.checkpoint()
            raise trio.EndOfChannel
        return self.remaining.popleft()

    async def aclose(self) -> None:
        self.remaining.clear()
        await trio.lowlevel.checkpoint()
