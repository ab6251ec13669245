"""Calls whose reply is a stream: the channel that the caller reads, and the blocks behind it."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from typing import Any, TypeVar, final

import attrs
import trio

from ..calls.call import Call, CallSpec
from ..calls.door import Door
from ..replica import Replica
from ..replicas.attempt import Attempt
from ..transport import Reply
from .driver import Driver
from .nesting import Frame, open_frame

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


#: For an upload: a block around the call, in which a task sends the body.
Feeding = Callable[[trio.Nursery, Door, Call], AbstractContextManager[None]]


class Streams:
    """The streams that are open, so that the router can end them as it closes."""

    def __init__(self, driver: Driver, nursery: trio.Nursery) -> None:
        self._driver = driver
        self._nursery = nursery
        self._open: set[Reader] = set()

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            while self._open:
                await trio.aclose_forcefully(self._open.pop())

    @asynccontextmanager
    async def open(
        self, spec: CallSpec, feeding: Feeding | None = None
    ) -> AsyncIterator[Chunks[Any]]:
        driver, door = self._driver, self._driver.door
        call, frame, reader = door.enter(spec), open_frame(driver), None
        try:
            async with AsyncExitStack() as stack:
                if feeding is not None:
                    stack.enter_context(feeding(self._nursery, door, call))
                reply = await driver.send(call, frame, Blocks(driver, call, self._nursery, stack))
                door.guard.check()
                self._open.add(reader := Reader(driver, call, frame, reply.value))
                try:
                    yield Chunks(reader)
                finally:
                    self._open.discard(reader)
                    reader.finish()
        finally:
            door.leave(call, reader.waited if reader else None)
            frame.close()


@attrs.define(eq=False)
class Blocks:
    """Enters the transport's block for each attempt of one stream, until ``stack`` is closed."""

    driver: Driver
    call: Call
    nursery: trio.Nursery
    stack: AsyncExitStack
    _holders: dict[Attempt, "Holder"] = attrs.Factory(dict)

    async def open(self, attempt: Attempt, request: Any) -> Reply[Any]:
        door, connection = self.driver.door, attempt.member.connection
        if not hasattr(connection, "stream"):
            raise TypeError(f"the transport of {door.table.service!r} cannot stream")
        if not (self.call.trace or door.needs_watching(self.call)):
            reply: Reply[Any] = await self.stack.enter_async_context(connection.stream(request))
            return reply
        # The attempt has a cancel scope that ends before the stream does, and scopes must nest. So
        # the block, which may have scopes of its own, is held by another task.
        holder = self._holders[attempt] = Holder(trio.CancelScope())
        holder.scope.deadline = trio.current_effective_deadline()  # A transport may pass it on.
        self.nursery.start_soon(holder.hold, connection.stream(request))
        try:
            await holder.settled.wait()
            await trio.lowlevel.checkpoint_if_cancelled()
            if holder.reply is None:
                door.guard.check()
                raise holder.take_error() or trio.TooSlowError("the stream's deadline has passed")
        except BaseException:
            await self.discard(attempt)
            raise
        self.stack.push_async_callback(holder.stop)
        return holder.reply

    async def discard(self, attempt: Attempt) -> None:
        holder = self._holders.pop(attempt)
        holder.scope.cancel()
        await holder.wait_left()


@attrs.define(eq=False)
class Holder:
    """A task that is inside a transport's block for one stream."""

    scope: trio.CancelScope
    reply: Reply[Any] | None = None
    settled: trio.Event = attrs.Factory(trio.Event)
    _error: Exception | None = None
    _unwanted: trio.Event = attrs.Factory(trio.Event)
    _left: trio.Event = attrs.Factory(trio.Event)

    async def hold(self, opening: AbstractAsyncContextManager[Reply[Any]]) -> None:
        try:
            with self.scope:
                async with opening as self.reply:
                    self.scope.deadline = math.inf
                    self.settled.set()
                    await self._unwanted.wait()
        except Exception as error:
            self._error = error
            if self.reply is not None:  # Wake whoever reads it, so that they come to ``stop``.
                await trio.aclose_forcefully(self.reply.value)
        finally:
            self.settled.set()
            self._left.set()

    def take_error(self) -> Exception | None:
        error, self._error = self._error, None
        return error

    async def wait_left(self) -> None:
        """Only then is the replica's slot free."""
        with trio.CancelScope(shield=True):
            await self._left.wait()

    async def stop(self) -> None:
        self._unwanted.set()
        await self.wait_left()
        if (error := self.take_error()) is not None:
            raise error
