"""Calls whose reply is a stream."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from typing import Any

import attrs
import trio

from ..calls.call import Call, CallSpec
from ..calls.door import Door
from ..replicas.attempt import Attempt
from ..transport import Reply
from .chunks import Chunks, Reader
from .driver import Driver
from .nesting import open_frame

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
