"""A streamed reply, as the caller reads it."""

from typing import Any, TypeVar, final

import trio

from ..calls.call import Call
from ..replica import Replica
from ..transport import Reply
from .driver import Dispatcher

Chunk_co = TypeVar("Chunk_co", covariant=True)


class Reader(trio.abc.AsyncResource):
    """Owns a transport's channel of chunks, and decides the outcome of the stream's attempt.

    A head is no success yet: a model server sends it at once, and may then hang or break off. The
    replica has *answered* with its first chunk, and the attempt ends with the stream.
    """

    def __init__(self, dispatcher: Dispatcher, call: Call, reply: Reply[Any]) -> None:
        assert call.attempt is not None
        self._dispatcher = dispatcher
        self._call = call
        self.attempt = attempt = call.attempt
        call.answered_by = attempt.member.replica
        now = dispatcher.clock()
        attempt.heard(reply, attempt.member.in_flight, now)
        self.channel: trio.abc.ReceiveChannel[Any] = reply.value
        #: How long the caller has waited for the first chunk. Time in which it did not read is no
        #: fault of the replica, and is left out.
        self._waited = now - attempt.started_at
        self._was_asked = self._answered = self._ended = self._failed = self._closed = False

    async def receive(self) -> Any:
        if self._closed:
            raise trio.ClosedResourceError("this stream is closed")
        try:
            return await (self.channel.receive() if self._answered else self._receive_first())
        except trio.EndOfChannel:
            self._ended = True
            raise
        except Exception as error:
            if self._closed:  # By another task, which is no fault of the replica.
                raise trio.ClosedResourceError("this stream is closed") from error
            if not self._failed:
                self._failed = True
                self._dispatcher.fail(self._call, error)
            raise

    async def aclose(self) -> None:
        self._closed = True
        await self.channel.aclose()

    @trio.lowlevel.enable_ki_protection
    def finish(self) -> None:
        """End the attempt, as the caller leaves the stream's block."""
        self._closed = True
        attempt, now = self.attempt, self._dispatcher.clock()
        if self._was_asked and not self._answered:
            attempt.abandoned(self._waited, now)
            return
        if not self._answered:
            attempt.first_chunk(self._waited, now)
        deadline = trio.current_effective_deadline()
        # The queue needs to know how much of a deadline a stream takes. If the caller lifted its
        # deadline once the stream had begun, that is only the time to the first chunk.
        if deadline > self._call.deadline:
            attempt.streamed(self._waited, now)
        else:
            was_cut_short = deadline < now and not self._ended
            attempt.streamed(now - attempt.started_at, now, cut_short=was_cut_short)

    async def _receive_first(self) -> Any:
        clock = self._dispatcher.clock
        self._was_asked, asked_at = True, clock()
        try:
            chunk = await self.channel.receive()
            self._answered = True
            return chunk
        except trio.EndOfChannel:
            self._answered = True
            raise
        finally:
            now = clock()
            self._waited += now - asked_at
            if self._answered:
                self.attempt.first_chunk(self._waited, now)


@final
class Chunks(trio.abc.ReceiveChannel[Chunk_co]):
    """The channel that :meth:`Router.stream` gives. The replica waits while it is not read."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    @property
    def head(self) -> Any:
        """What came before the chunks, such as a status and headers; ``None`` if nothing did."""
        return getattr(self._reader.channel, "head", None)

    @property
    def replica(self) -> Replica:
        """The replica that is answering."""
        return self._reader.attempt.member.replica

    async def receive(self) -> Chunk_co:
        """Return the next chunk.

        Raises:
            trio.EndOfChannel: The reply is complete.
            ReplicaUnavailableError: The replica was lost. A stream is not retried once it is open.
            trio.ClosedResourceError: The channel is closed, or its block or its router's has ended.
        """
        chunk: Chunk_co = await self._reader.receive()
        return chunk

    async def aclose(self) -> None:
        """Stop reading. The slot is held until the stream's block ends."""
        await self._reader.aclose()
