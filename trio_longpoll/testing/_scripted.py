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
from ..transports._admission import Gate

State: TypeAlias = Literal["ready", "busy", "draining", "unavailable"]


@final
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
        most_ongoing: The most requests that it has held at once.
    """

    __slots__ = (
        "_feigned",
        "_gate",
        "_lost",
        "_state",
        "delay",
        "head",
        "most_ongoing",
        "replica",
        "requests",
        "respond",
    )

    def __init__(self, replica: Replica, delay: float, respond: Callable[[Any], Any]) -> None:
        self.replica = replica
        self.delay = delay
        self.respond = respond
        self.head: Any = None
        self.requests: list[Any] = []
        self._gate = Gate(replica.max_ongoing_requests)
        self._feigned = 0
        self.most_ongoing = 0
        self._state: State = "ready"
        #: Set when it next becomes unavailable, which fails the requests that it holds then.
        self._lost = trio.Event()

    def __repr__(self) -> str:
        return f"<ScriptedReplica {self.replica.id!r}, {self._state}, {self.ongoing} ongoing>"

    @property
    def ongoing(self) -> int:
        """The requests that it holds now. Raise it to feign those of other callers."""
        return self._gate.ongoing + self._feigned

    @ongoing.setter
    def ongoing(self, count: int) -> None:
        self._feigned = count - self._gate.ongoing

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


def _insides(scripted: ScriptedReplica) -> tuple[Gate, trio.Event]:
    return scripted._gate, scripted._lost  # noqa: SLF001


@final
class ScriptedReplicas:
    """A transport whose replicas a test adds, scripts and removes. It uses no sockets.

    Pass it to :func:`~trio_longpoll.open_router` as the transport, for any service of the host.
    """

    def __init__(self, host: Host) -> None:
        if not isinstance(host, Host):
            raise TypeError(f"scripted replicas are listed in a Host, not in {host!r}")
        self._host = host
        self._by_address: dict[str, ScriptedReplica] = {}
        self._listed: dict[str, ScriptedReplica] = {}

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
        scripted = ScriptedReplica(
            replica, check_number(delay, "delay", 0), respond or (lambda _: id)
        )
        scripted.head, scripted.state = head, state
        self._host.notify_changed({key: to_record(replica)})
        self._by_address[replica.address] = self._listed[key] = scripted
        return scripted

    def remove(self, service: str, id: str) -> None:
        """Take a replica off its service's list. It finishes the requests that it holds."""
        key = prefix_of(service) + id
        if self._listed.pop(key, None) is None:
            raise ValueError(f"service {service!r} has no scripted replica {id!r}")
        self._host.notify_changed(remove=[key])

    @asynccontextmanager
    async def connect(self, replica: Replica) -> AsyncIterator[StreamingConnection[Any, Any, Any]]:
        """See :meth:`trio_longpoll.Transport.connect`."""
        await trio.lowlevel.checkpoint()
        if replica.address not in self._by_address:
            raise ValueError(f"no scripted replica has the address {replica.address!r}")
        yield _Connection(self._by_address[replica.address])


@attrs.frozen
class _Connection:
    """Acts out a script. The counts are the script's, so all routers share them."""

    scripted: ScriptedReplica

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
        gate, lost = _insides(scripted)
        gate.capacity = scripted.replica.max_ongoing_requests - (scripted.ongoing - gate.ongoing)
        with gate.holding():
            scripted.requests.append(request)
            scripted.most_ongoing = max(scripted.most_ongoing, scripted.ongoing)
            yield lost

    def _reply_to(self, request: Any) -> Reply[Any]:
        response = self.scripted.respond(request)
        return response if isinstance(response, Reply) else Reply(response)

    def _with_length(self, reply: Reply[Any]) -> Reply[Any]:
        if reply.queue_length is not None:
            return reply
        contended = _insides(self.scripted)[0].report_reply().contended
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
