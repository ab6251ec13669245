"""A streamed reply, as the caller reads it."""

from typing import Any, TypeVar, final

import trio

from ..calls.call import Call
from ..replica import Replica
from .driver import Driver
from .nesting import Frame

Chunk_co = TypeVar("Chunk_co", covariant=True)


class Reader(trio.abc.AsyncResource):
    """Reads a transport's channel of chunks, and tells the router how the stream goes."""

    def __init__(
        self, driver: Driver, call: Call, frame: Frame, channel: trio.abc.ReceiveChannel[Any]
    ) -> None:
        assert call.attempt is not None
        self._driver, self._door = driver, driver.door
        self._call, self._frame = call, frame
        self.attempt = call.attempt
        self.channel = channel
        self._deadline = trio.current_effective_deadline()
        #: How long the caller has waited for the first chunk. Time in which it did not read is no
        #: fault of the replica, and is left out.
        self.waited = self._door.clock() - self.attempt.started_at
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
                self._driver.failed(self._call, self._frame, self.attempt, error)
            raise

    async def aclose(self) -> None:
        self._closed = True
        await self.channel.aclose()

    @trio.lowlevel.enable_ki_protection
    def finish(self) -> None:
        """Say how the stream went, as the caller leaves its block."""
        self._closed = True
        if self._was_asked and not self._answered:
            return
        attempt, door = self.attempt, self._door
        door.first_chunk(attempt, self.waited)
        deadline, now = trio.current_effective_deadline(), door.clock()
        # The queue needs to know how much of a deadline a stream takes. If the caller lifted its
        # deadline once the stream had begun, that is only the time to the first chunk.
        if deadline > self._deadline:
            door.stream_ended(attempt, self.waited)
        elif deadline < now and not self._ended:
            door.stream_ended(attempt, attempt.started_at - now)
        else:
            door.stream_ended(attempt, now - attempt.started_at)

    async def _receive_first(self) -> Any:
        self._was_asked, asked_at = True, self._door.clock()
        try:
            chunk = await self.channel.receive()
            self._answered = True
            return chunk
        except trio.EndOfChannel:
            self._answered = True
            raise
        finally:
            self.waited += self._door.clock() - asked_at
            if self._answered:
                self._door.first_chunk(self.attempt, self.waited)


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
