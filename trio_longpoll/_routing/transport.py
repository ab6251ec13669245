"""What the router needs from a way of reaching replicas."""

from contextlib import AbstractAsyncContextManager
from typing import Generic, Protocol, TypeVar, final

import trio
from msgspec import Struct

from .replica import Replica

Request_contra = TypeVar("Request_contra", contravariant=True)
Response_co = TypeVar("Response_co", covariant=True)
Chunk_co = TypeVar("Chunk_co", covariant=True)


@final
class Reply(Struct, Generic[Response_co], frozen=True):
    """A replica's answer, as a transport hands it to the router.

    Attributes:
        value: What the caller gets.
        queue_length: The requests that the replica still holds, from all routers and not counting
            this one, or ``None`` if it did not say. In the reply that opens a stream, the stream
            counts.
        failed: The answer shows a fault of the replica, as HTTP 5xx does. The caller still gets
            it, and it counts towards the replica's ejection.
        contended: The replica has turned a request away, for want of a slot, since its last reply.
            The router then leaves a slot to other routers now and again.
        overloaded: The answer says "too many requests", as HTTP 429 and 503 do. The replica may be
            given fewer calls, and an idempotent call may go to another.
        rejected: The answer blames the request, as other HTTP 4xx do. It ejects no replica, and
            does not count as a quick reply.
        status: The protocol's code for the answer, such as 500. Traces and the reason for an
            ejection name it.
    """

    value: Response_co
    queue_length: int | None = None
    failed: bool = False
    contended: bool = False
    overloaded: bool = False
    rejected: bool = False
    status: int | str | None = None


class Connection(Protocol[Request_contra, Response_co]):
    """The way to one replica. Many tasks use it at once, and any of them may be cancelled.

    Each method may raise :exc:`ReplicaBusyError`, :exc:`ReplicaUnavailableError` or
    :exc:`ReplicaDiedError`, which the router acts on. Anything else from a call is the
    application's error, and goes to the caller. A connection outlives such errors: it is up to it
    to reconnect on the next call or probe.

    To serve :meth:`Router.stream`, it also needs the method of :class:`StreamingConnection`.
    If it has a synchronous ``update_replica(replica)``, that is given each later record. If it has
    ``is_fault(error)``, an application's error for which that is true counts as a failed reply,
    and likewise with ``is_overload(error)`` as an overloaded one. ``status_of(error)`` may give
    the protocol's code for such an error, like :attr:`Reply.status`.
    """

    async def call(self, request: Request_contra, /) -> Reply[Response_co]:
        """Send a request, and return the reply. This must be a checkpoint.

        It runs on the caller's task, or a hedge on a child of it, within the caller's cancel
        scopes. When it is cancelled, it should cancel the replica's work too.
        """
        ...

    async def probe(self) -> int | None:
        """Return the replica's queue length, or ``None`` if it is alive but cannot tell.

        A replica that is shutting down raises ``ReplicaBusyError(..., draining=True)``. Any other
        error, or no answer within the router's ``probe_timeout``, makes the replica unavailable.
        """
        ...


class StreamingConnection(
    Connection[Request_contra, Response_co], Protocol[Request_contra, Response_co, Chunk_co]
):
    """A :class:`Connection` that can also stream replies."""

    def stream(
        self, request: Request_contra, /
    ) -> AbstractAsyncContextManager[Reply[trio.abc.ReceiveChannel[Chunk_co]]]:
        """Return an async context manager that sends a request and gives a :class:`Reply`.

        The reply's ``value`` is a :class:`trio.abc.ReceiveChannel` of chunks. It may have an
        attribute ``head``, such as a status and headers, which the router passes on to the caller.

        Entering the block waits until the replica has accepted the request: a refusal must be
        raised there, since the router tries another replica only until then. The channel reads no
        further ahead than it must, and its ``receive`` raises :exc:`ReplicaUnavailableError` if
        the connection is lost. Leaving the block cancels what is left of the request, and lets
        the body's exception through as itself.
        """
        ...


class Transport(Protocol[Request_contra, Response_co]):
    """A way of reaching replicas, generic in the request and the response."""

    def connect(
        self, replica: Replica, /
    ) -> AbstractAsyncContextManager[Connection[Request_contra, Response_co]]:
        """Return an async context manager that holds a connection to a replica.

        The router enters it on a task of its own when the replica is listed, and leaves it once
        the replica has been removed and its calls have ended, or by cancellation when the router
        closes. Other tasks may then still be inside ``call``: leaving should end those with
        :exc:`trio.ClosedResourceError`, or else let them finish.

        It need do no I/O. If it raises, for an unusable address too, the router logs that and
        tries again later. A change to a field other than ``address`` keeps the connection.
        """
        ...


class StreamingTransport(Protocol[Request_contra, Response_co, Chunk_co]):
    """A :class:`Transport` whose connections stream, generic in the chunk as well."""

    def connect(
        self, replica: Replica, /
    ) -> AbstractAsyncContextManager[StreamingConnection[Request_contra, Response_co, Chunk_co]]:
        """See :meth:`Transport.connect`."""
        ...
