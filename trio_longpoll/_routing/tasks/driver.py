"""The life of a call: wait for a slot, make an attempt, and try again or leave.

All of it runs on the caller's task. A call that finds a free slot adds no task, cancel scope or
scheduler turn to those of its transport, unless it is timed, hedged or traced.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import trio
from trio.lowlevel import checkpoint_if_cancelled

from ..._core.tasks.guard import Guard
from ..calls import tracing
from ..calls.call import TRANSPORT_ERRORS, UNKNOWN, Call, latest_call, mark_as_inner
from ..calls.queue import Queue
from ..calls.retries import Retries, add_note_once
from ..replicas.attempt import Attempt, Send
from ..transport import Reply
from .hedging import Hedging

#: What a transport may raise when the router closes its connection under a call.
_CLOSING_ERRORS = (*TRANSPORT_ERRORS, trio.ClosedResourceError)


class Dispatcher:
    """Owns the retry loop that every way of calling shares.

    A call is passed to ``enter``, and then to ``send``. Whoever keeps its slot beyond that, or uses
    ``wait`` instead, must see to ``leave``.
    """

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.table = queue.table
        self.guard = Guard("router")
        self.clock = queue.table.clock
        self._retries = Retries(queue.table)
        self._hedging = Hedging(queue, self.guard)

    def close(self) -> None:
        """Refuse further calls, and wake those that wait for a slot."""
        self.guard.closed = True
        self.queue.close(self.guard.closed_error)

    @trio.lowlevel.enable_ki_protection
    def enter(self, call: Call) -> Call:
        self.guard.check()
        call.is_plain = (
            call.key is None and call.model is None and call.prefix is None and call.where is None
        )
        if not call.is_plain or type(call.priority) is not int:
            call.check()
        now = call.began_at = call.since = self.clock()
        if now >= self._retries.period_ends:
            self._retries.begin_period(now)
        settings, totals = self.table.settings, self.table.totals
        call.number = totals.calls = totals.calls + 1
        call.is_watched = settings.attempt_timeout is not None or (
            settings.hedge is not None and call.idempotent
        )
        if tracing.begin is not None:
            call.trace, call.is_watched = tracing.begin(self.table.service, call.request), True
        if not self.queue.try_enter(call, now):
            _find_deadline(call)
            self.queue.join(call, now)
        return call

    @trio.lowlevel.enable_ki_protection
    def leave(self, call: Call) -> None:
        now, call.is_open = self.clock(), False
        self.queue.leave(call, now)
        call.forget_ended()
        if (trace := call.trace) is not None:
            call.trace = None
            if call.error is not None:
                trace.failed(call.error)
            trace.end(0 if call.attempt else now - call.since)

    @trio.lowlevel.enable_ki_protection
    def finish(self, call: Call, reply: Reply[Any]) -> Any:
        """Take in a whole reply, leave, and return the response."""
        attempt, now = call.attempt, self.clock()
        assert attempt is not None
        attempt.heard(reply, attempt.member.slots.taken - 1, now)
        attempt.replied(now)
        self.queue.release(attempt, now)
        call.answered_by, call.is_open = attempt.member.replica, False
        if call.trace is not None:
            self.leave(call)
        return reply.value

    @trio.lowlevel.enable_ki_protection
    def fail(self, call: Call, error: Exception) -> None:
        """End a call's attempt with an error that goes on to the caller."""
        attempt = call.attempt
        assert attempt is not None
        self.table.totals.failures += 1
        replica, is_transport_error = attempt.member.replica, call.is_transport_error(error)
        if not is_transport_error:
            call.answered_by = replica
        elif isinstance(error, TRANSPORT_ERRORS):
            add_note_once(error, f"from replica {replica.id!r} of {self.table.service!r}")
        mark_as_inner(call.outer, error)
        if call.trace is not None:
            call.trace.failed(error)
        if not self.guard.closed:
            attempt.raised(error, is_transport_error, self.clock())

    async def send(self, call: Call, open_stream: Send | None = None) -> Any:
        """Make attempts until one is answered, and return its response. The call has then left.

        With ``open_stream``, return the reply instead, and leave ``call.attempt`` its slot.
        """
        try:
            call.open()
            while True:
                await checkpoint_if_cancelled()
                attempt = call.attempt
                # ``wait`` makes this test too. Making it here saves most calls a coroutine.
                if attempt is None or not attempt.member.usable:
                    attempt = await self.wait(call)
                try:
                    if call.is_watched:
                        reply = await self._send_watched(call, attempt, open_stream)
                    else:
                        reply = await attempt.send(call.request, open_stream)
                except Exception as error:
                    if not self._try_again(call, error):
                        raise
                else:
                    return reply if open_stream else self.finish(call, reply)
        except BaseException:
            self.leave(call)
            call.error = None  # Its traceback holds the request.
            raise
        finally:
            # The task's context keeps the call until its next one, so let go of what may be large.
            call.request = call.prefix = None
            if call.has_inner:  # A handler on this task has made calls, but this one ends last.
                latest_call.set(call)
                call.forget_ended()

    @trio.lowlevel.enable_ki_protection
    async def wait(self, call: Call) -> Attempt:
        """Wait until the call holds a slot on a member that is still fit to be called."""
        while True:
            if call.attempt is None and call.error is None:
                await self._wait_in_line(call)
            await checkpoint_if_cancelled()
            if call.error is not None:
                await trio.lowlevel.cancel_shielded_checkpoint()
                self.table.totals.failures += 1
                raise call.error
            self.guard.check()
            assert call.attempt is not None
            member = call.attempt.member
            if member.usable or (member is call.only and member.reachable):
                return call.attempt
            _find_deadline(call)
            self.queue.reenter(call, self.clock())

    @contextmanager
    def watching(self, call: Call, attempt: Attempt) -> Iterator[Any]:
        """Hold the block to ``attempt_timeout``, trace it, and give the request to send."""
        traced: AbstractContextManager[Any] = nullcontext(call.request)
        if call.trace is not None:
            waited = attempt.started_at - call.since if attempt is call.attempt else 0
            traced = call.trace.sending(attempt, waited, call.request)
        seconds = self.table.settings.attempt_timeout
        if seconds is None or call.is_upload:
            # Cancel scopes must nest, so one here would tie a ``reserve`` block to its task and
            # make reservations end in the reverse of their order.
            with traced as request:
                yield request
            return
        self.table.stalls.watch(deadline := self.clock() + seconds)
        with trio.move_on_at(deadline) as scope, traced as request:
            yield request
        if scope.cancelled_caught:
            if self.table.stalls.covered(deadline, self.clock()):
                attempt.end_without_verdict()
            raise call.time_out(
                f"replica {attempt.member.replica.id!r} of {self.table.service!r} did not answer "
                f"within {seconds:g} s (attempt_timeout)"
            )

    async def _wait_in_line(self, call: Call) -> None:
        woken = trio.Event()
        call.wake = woken.set
        if self.table.settings.fail_fast:
            with trio.move_on_at(self.queue.waiting.hopeless_at(call)):
                await woken.wait()
            self.queue.shed(call)
        else:
            await woken.wait()

    async def _send_watched(
        self, call: Call, first: Attempt, open_stream: Send | None
    ) -> Reply[Any]:
        send_one = partial(self._send_one, call, open_stream)
        rule = self.table.settings.hedge
        if rule is None or not call.idempotent or call.is_upload:
            return await send_one(first)
        return await self._hedging.race(call, rule, send_one)

    async def _send_one(self, call: Call, open_stream: Send | None, attempt: Attempt) -> Reply[Any]:
        with self.watching(call, attempt) as request:
            return await attempt.send(request, open_stream)

    @trio.lowlevel.enable_ki_protection
    def _try_again(self, call: Call, error: Exception) -> bool:
        """End an attempt with its error. If the call is to go on, put it back in the queue."""
        is_transport_error = call.is_transport_error(error)
        if self.guard.closed and (is_transport_error or isinstance(error, _CLOSING_ERRORS)):
            raise self.guard.closed_error() from error
        attempt, now = call.attempt, self.clock()
        assert attempt is not None
        if is_transport_error and self._retries.allow(call, attempt.member, error, now):
            attempt.raised(error, True, now)
            _find_deadline(call)
            self.queue.reenter(call, now)
            return True
        self.fail(call, error)
        return False


def _find_deadline(call: Call) -> None:
    if call.deadline is UNKNOWN:
        call.deadline = trio.current_effective_deadline()
