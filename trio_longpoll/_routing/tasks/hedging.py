"""Hedging: a second attempt for a call whose first takes unusually long.

The first attempt runs on the caller's task, and the second on a task beside it. The first good
answer, or the application's error, ends both. A transport error or a failed reply ends only its own
attempt while the other can still answer: a replica that fails fast would else win every race.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio

from ..._core.tasks.guard import Guard
from ..._core.tasks.nursery import open_hidden_nursery
from ..calls.call import Call
from ..calls.queue import Queue
from ..protection import Hedge
from ..replicas.attempt import Attempt
from ..transport import Reply

#: A quantile of fewer reply times than this would be a guess.
FEWEST_SAMPLES = 20
#: The most hedges that quiet times can save up for a bad one.
BURST = 100
#: A hedge comes a little after the quantile, so that calls which all take the same time get none.
MARGIN, MARGIN_SECONDS = 1.05, 0.001
#: How much longer each wait is than the last, while a hedge has no budget or no slot.
BACKOFF = 1.5


class Hedging:
    """Owns the budget of hedges. Every call earns a share of one."""

    def __init__(self, queue: Queue, guard: Guard) -> None:
        self._guard = guard
        self._queue = queue
        self._table = queue.table
        self._saved = 0.0
        self._calls_counted = 0

    async def race(
        self, call: Call, rule: Hedge, send: Callable[[Attempt], Awaitable[Reply[Any]]]
    ) -> Reply[Any]:
        """Send ``call.attempt``, and maybe another. The one that counts is left in its place."""
        first = call.attempt
        assert first is not None
        reply_times = self._table.reply_times
        if len(reply_times) < FEWEST_SAMPLES:
            return await send(first)
        race = Race(self._queue, self._guard, call, send, [first])
        try:
            async with open_hidden_nursery() as nursery:
                delay = MARGIN * reply_times.quantile(rule.quantile) + MARGIN_SECONDS
                nursery.start_soon(self._hedge, call, rule, race, delay, nursery.cancel_scope)
                await race.run(first, nursery.cancel_scope)
                await trio.sleep_forever()
        finally:
            call.attempt = race.finish()
        if isinstance(race.outcome, Exception):
            raise race.outcome
        assert race.outcome is not None
        return race.outcome

    async def _hedge(
        self, call: Call, rule: Hedge, race: "Race", delay: float, both: trio.CancelScope
    ) -> None:
        # If there is no budget or no slot, look again: a call that is stuck needs it most.
        while True:
            await trio.sleep(delay)
            if race.outcome is not None or self._guard.closed:
                return
            if (second := self._place(call, rule, race)) is not None:
                await race.run(second, both)
                return
            delay *= BACKOFF

    @trio.lowlevel.enable_ki_protection
    def _place(self, call: Call, rule: Hedge, race: "Race") -> Attempt | None:
        """Add a second attempt to the race, if there is the budget and a slot for it."""
        totals = self._table.totals
        self._saved = min(BURST, self._saved + rule.ratio * (totals.calls - self._calls_counted))
        self._calls_counted = totals.calls
        if self._saved < 1 or self._queue.waiting:
            return None
        busy = race.running[0].member
        second = self._queue.placement.place_beside(call, busy, self._table.clock())
        if second is not None:
            race.running.append(second)
            self._saved -= 1
            totals.hedges += 1
        return second


@attrs.define(eq=False)
class Race:
    """Owns the attempts of one hedged call, until one of them decides it."""

    queue: Queue
    guard: Guard
    call: Call
    send: Callable[[Attempt], Awaitable[Reply[Any]]]
    #: The winner, once there is one, comes first.
    running: list[Attempt]
    outcome: Reply[Any] | Exception | None = None

    async def run(self, attempt: Attempt, both: trio.CancelScope) -> None:
        outcome: Reply[Any] | Exception
        try:
            outcome = await self.send(attempt)
        except Exception as error:
            outcome = error
        if self.outcome is None:
            self._take_in(attempt, outcome, both)

    @trio.lowlevel.enable_ki_protection
    def _take_in(
        self, attempt: Attempt, outcome: Reply[Any] | Exception, both: trio.CancelScope
    ) -> None:
        self.running.remove(attempt)
        if self.running and not self.guard.closed and self._replica_failed(attempt, outcome):
            now = self.queue.table.clock()
            if isinstance(outcome, trio.TooSlowError):
                self.call.avoid += (attempt.member,)
            if isinstance(outcome, Exception):
                attempt.raised(outcome, self.call.is_transport_error(outcome), now)
            else:
                attempt.failed("a failed reply", now)
            self.queue.release(attempt, now)
        else:
            self.running.insert(0, attempt)
            self.outcome = outcome
            both.cancel()

    def _replica_failed(self, attempt: Attempt, outcome: Reply[Any] | Exception) -> bool:
        """Whether an attempt went wrong through its replica, so that another may do better."""
        if isinstance(outcome, Exception):
            return self.call.is_transport_error(outcome) or attempt.is_fault(outcome)
        return type(outcome) is Reply and outcome.failed

    @trio.lowlevel.enable_ki_protection
    def finish(self) -> Attempt:
        """Abandon all attempts but the one that stands for the call, and return that."""
        for loser in self.running[1:]:
            self.queue.release(loser, self.queue.table.clock())
        return self.running[0]
