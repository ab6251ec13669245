"""Taking a call through the door on a trio task: wait for a slot, send, and maybe try again.

It runs on the caller's task, so cancelling the caller cancels the attempt. A call that finds a free
slot adds no task, cancel scope or scheduler turn to those of its transport, unless it is watched.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import trio
from trio.lowlevel import checkpoint_if_cancelled

from ..._core.tasks.nursery import open_hidden_nursery
from ..calls.call import Call
from ..calls.door import Door
from ..replicas.attempt import Attempt
from ..transport import Reply
from .nesting import Frame, latest_call, mark_as_inner, open_frame

#: What a transport raises when its connection is closed under a call.
_CLOSING_ERRORS = (trio.ClosedResourceError, trio.BrokenResourceError)


class Opener(Protocol):
    """Sends the attempts of a call whose reply is a stream."""

    async def open(self, attempt: Attempt, request: Any) -> Reply[Any]:
        """Send the request, and wait for the head of its reply."""

    async def discard(self, attempt: Attempt) -> None:
        """Close a stream that was opened, and is not wanted after all."""


class Driver:
    """The async face of a door."""

    def __init__(self, door: Door) -> None:
        self.door = door

    async def call(self, call: Call) -> Any:
        """Make attempts until one is answered, and return its response. The call has then left."""
        door, frame = self.door, open_frame(self)
        try:
            while not (call.trace or door.needs_watching(call)):
                # This is ``send`` for a call that needs no cancel scope, and is much quicker.
                await checkpoint_if_cancelled()
                if call.error is not None or (attempt := door.begin(call)) is None:
                    attempt = await self.wait(call)
                    if door.needs_watching(call):  # The settings have changed meanwhile.
                        break
                try:
                    reply = await attempt.member.connection.call(call.spec.request)
                except Exception as error:
                    if self.failed(call, frame, attempt, error):
                        raise
                else:
                    door.answered(call, attempt, reply)
                    frame.answered_by = attempt.member.replica
                    return reply.value
            return (await self.send(call, frame)).value
        finally:
            if not call.has_left:
                door.leave(call)
            frame.close()
            if frame.has_inner:  # A handler on this task has made calls, but this one ends last.
                latest_call.set(frame)

    async def send(self, call: Call, frame: Frame, opener: Opener | None = None) -> Reply[Any]:
        """Make attempts until one is answered. With an opener, the call keeps that one's slot."""
        door = self.door
        while True:
            await checkpoint_if_cancelled()
            attempt = (call.error is None and door.begin(call)) or await self.wait(call)
            attempt_once = self._race if door.may_hedge(call, attempt) else self._attempt
            if (reply := await attempt_once(call, frame, attempt, opener)) is not None:
                return reply

    async def wait(self, call: Call) -> Attempt:
        """Wait until the call holds a slot on a member that is still fit to be called."""
        while True:
            if call.attempt is None and call.error is None:
                woken = trio.Event()
                self.door.notify(call, woken.set)
                await woken.wait()
            if call.error is not None:
                await trio.lowlevel.cancel_shielded_checkpoint()
            await checkpoint_if_cancelled()
            if (attempt := self.door.begin(call)) is not None:
                return attempt

    def failed(
        self, call: Call, frame: Frame, attempt: Attempt, error: Exception, *, ours: bool = False
    ) -> bool:
        """Report an attempt's error, and return whether it goes on to the caller.

        Args:
            ours: It is the error with which the router interrupted the attempt.
        """
        door = self.door
        from_transport = ours or frame.is_transport_error(error)
        if not door.failed(call, attempt, error, from_transport):
            return False
        is_cut = door.guard.closed and (from_transport or isinstance(error, _CLOSING_ERRORS))
        if is_cut and not call.spec.is_reservation:
            raise door.guard.closed_error() from error
        if not from_transport:
            frame.answered_by = attempt.member.replica
        mark_as_inner(frame.outer, error)
        return True

    @contextmanager
    def watching(
        self,
        call: Call,
        attempt: Attempt,
        interruptions: list[Exception],
        send_hedge: Callable[[Attempt], object] | None = None,
    ) -> Iterator[Any]:
        """Trace a block, and give it the request to send.

        If the router interrupts the block, its error is added to ``interruptions`` and raised.
        """
        traced: AbstractContextManager[Any] = nullcontext(call.spec.request)
        if call.trace is not None:
            traced = call.trace.sending(attempt, call.spec.request)
        if not self.door.needs_watching(call):
            # Cancel scopes must nest, so one here would tie a ``reserve`` block to its task and
            # make reservations end in the reverse of their order.
            with traced as request:
                yield request
            return

        def interrupt(error: Exception) -> None:
            interruptions.append(error)
            scope.cancel()

        with trio.CancelScope() as scope, traced as request:
            self.door.watch(call, attempt, interrupt, send_hedge)
            yield request
        if scope.cancelled_caught:
            raise interruptions[0]

    async def _attempt(
        self,
        call: Call,
        frame: Frame,
        attempt: Attempt,
        opener: Opener | None,
        send_hedge: Callable[[Attempt], object] | None = None,
    ) -> Reply[Any] | None:
        """Send one attempt, and return the call's reply, or None if the call goes on."""
        interruptions: list[Exception] = []
        sending: Awaitable[Reply[Any]]
        try:
            with self.watching(call, attempt, interruptions, send_hedge) as request:
                connection = attempt.member.connection
                sending = opener.open(attempt, request) if opener else connection.call(request)
                reply = await sending
        except Exception as error:
            if self.failed(call, frame, attempt, error, ours=error in interruptions):
                raise
            return None
        if self.door.answered(call, attempt, reply, is_whole=opener is None):
            frame.answered_by = attempt.member.replica
            return reply
        if opener is not None:
            await opener.discard(attempt)
        return None

    async def _race(
        self, call: Call, frame: Frame, first: Attempt, opener: Opener | None
    ) -> Reply[Any] | None:
        """Like ``_attempt``, with a task beside the caller's that sends a hedge if there is one."""
        results: list[Reply[Any] | Exception] = []
        hedges, hedges_due = trio.open_memory_channel[Attempt](1)

        async def run(attempt: Attempt, send_hedge: Callable[[Attempt], object] | None) -> None:
            try:
                if reply := await self._attempt(call, frame, attempt, opener, send_hedge):
                    results.append(reply)
            except Exception as error:
                results.append(error)
            if results or call.attempt is None or call.attempt not in racing:
                nursery.cancel_scope.cancel()

        def send_hedge(attempt: Attempt) -> None:
            racing.append(attempt)
            hedges.send_nowait(attempt)

        async def run_hedge() -> None:
            second = await hedges_due.receive()
            if second.released_at is None and not self.door.guard.closed:
                await run(second, None)

        racing = [first]
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(run_hedge)
            await run(first, send_hedge)
            await trio.sleep_forever()
        if isinstance(result := results.pop() if results else None, Exception):
            raise result
        return result
