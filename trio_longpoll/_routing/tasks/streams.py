"""Calls whose reply is a stream."""

import math
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import attrs
import trio

from ..._core.tasks.nursery import open_hidden_nursery
from ..calls.call import Call
from ..transport import Reply
from .chunks import Chunks, Reader
from .driver import Dispatcher


class Streams:
    """Owns the streams that are open, so that the router can end them as it closes."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._open: set[Reader] = set()

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            while self._open:
                await trio.aclose_forcefully(self._open.pop())

    @asynccontextmanager
    async def open(self, call: Call) -> AsyncIterator[Chunks[Any]]:
        dispatcher = self._dispatcher
        call.deadline = trio.current_effective_deadline()
        dispatcher.enter(call)
        try:
            async with AsyncExitStack() as stack:
                if call.is_watched:
                    nursery = await stack.enter_async_context(open_hidden_nursery())
                    send = partial(self._enter_on_a_task, nursery, stack)
                else:
                    send = partial(self._enter, stack)
                reply = await dispatcher.send(call, send)
                dispatcher.guard.check()
                reader = Reader(dispatcher, call, reply)
                self._open.add(reader)
                try:
                    yield Chunks(reader)
                finally:
                    self._open.discard(reader)
                    reader.finish()
        finally:
            dispatcher.leave(call)

    def _request(self, connection: Any, request: Any) -> AbstractAsyncContextManager[Reply[Any]]:
        if not hasattr(connection, "stream"):
            raise TypeError(f"the transport of {self._dispatcher.table.service!r} cannot stream")
        opening: AbstractAsyncContextManager[Reply[Any]] = connection.stream(request)
        return opening

    async def _enter(self, stack: AsyncExitStack, connection: Any, request: Any) -> Reply[Any]:
        return await stack.enter_async_context(self._request(connection, request))

    async def _enter_on_a_task(
        self, nursery: trio.Nursery, stack: AsyncExitStack, connection: Any, request: Any
    ) -> Reply[Any]:
        """Enter a transport's block, for an attempt that is timed, hedged or traced.

        Its cancel scope ends before the stream does, and scopes must nest. So the block, which
        may have scopes of its own, is held by another task.
        """
        holder = StreamHolder()
        nursery.start_soon(holder.hold, self._request(connection, request))
        try:
            await holder.settled.wait()
            await trio.lowlevel.checkpoint_if_cancelled()
            if isinstance(holder.outcome, Exception):
                raise holder.outcome
        except BaseException:
            await holder.stop(trio.current_time())
            raise
        stack.push_async_callback(holder.stop, math.inf)
        assert holder.outcome is not None
        return holder.outcome


@attrs.define(eq=False)
class StreamHolder:
    """Owns a transport's block for one stream, on a task of its own."""

    outcome: Reply[Any] | Exception | None = None
    settled: trio.Event = attrs.Factory(trio.Event)
    _scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    _unwanted: trio.Event = attrs.Factory(trio.Event)
    _left: trio.Event = attrs.Factory(trio.Event)

    async def hold(self, opening: AbstractAsyncContextManager[Reply[Any]]) -> None:
        try:
            with self._scope:
                async with opening as self.outcome:
                    self.settled.set()
                    await self._unwanted.wait()
        except Exception as error:
            if self.settled.is_set():
                raise
            self.outcome = error
            self.settled.set()
        finally:
            self._left.set()

    async def stop(self, cancel_at: float) -> None:
        """Wait until the block is left: only then is the replica's slot free."""
        self._unwanted.set()
        self._scope.deadline = cancel_at
        with trio.CancelScope(shield=True):
            await self._left.wait()
