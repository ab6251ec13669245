"""What may befall an attempt while it waits for its answer.

It may pass ``attempt_timeout``; it may take so long that a second attempt, a *hedge*, is worth
making; or its replica may be given up, so that it is better sent elsewhere. Whoever sends the
attempt has left a function for each case, which only takes note: it must not call the router.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import trio

from ..._core.tasks.timers import STALL_SECONDS, Timer
from ..replicas.attempt import Attempt
from .call import Call
from .queue import Queue
from .retries import Retries

#: A quantile of fewer reply times than this would be a guess.
FEWEST_SAMPLES = 20
#: The most hedges that quiet times can save up for a bad one.
BURST = 100
#: A hedge comes a little after the quantile, so that calls which all take the same time get none.
MARGIN, MARGIN_SECONDS = 1.05, 0.001


class Interrupted(Exception):
    """The router has stopped an attempt for a reason that says nothing more of its replica."""


class Watched(NamedTuple):
    call: Call
    interrupt: Callable[[Exception], object]
    timers: list[Timer]


class Watch:
    """The attempts that are being watched, and the budget of hedges. Every call earns a share."""

    def __init__(self, queue: Queue, retries: Retries) -> None:
        self._queue = queue
        self._table = queue.table
        self._retries = retries
        self.attempts: dict[Attempt, Watched] = {}
        self._saved = 0.0
        self._calls_counted = 0

    def hedge_delay(self, call: Call, attempt: Attempt) -> float | None:
        """After how many seconds this attempt should be hedged, if at all."""
        rule, spec, times = self._table.settings.hedge, call.spec, attempt.history.reply_times
        if rule is None or not spec.idempotent or spec.is_upload or attempt is call.hedge:
            return None
        delay = MARGIN * times.quantile(rule.quantile) + MARGIN_SECONDS
        return delay if times.samples >= FEWEST_SAMPLES else None

    def add(
        self,
        call: Call,
        attempt: Attempt,
        interrupt: Callable[[Exception], object],
        send_hedge: Callable[[Attempt], object] | None,
    ) -> None:
        table, now = self._table, self._table.clock()
        timers = []
        if (seconds := table.settings.attempt_timeout) is not None and not call.spec.is_upload:
            time_out = partial(self._time_out, attempt, seconds, now + seconds)
            timers.append(table.timers.at(now + seconds, time_out))
        if send_hedge is not None and (delay := self.hedge_delay(call, attempt)) is not None:
            hedge = partial(self._hedge, attempt, send_hedge, delay)
            timers.append(table.timers.at(now + delay, hedge))
        self.attempts[attempt] = Watched(call, interrupt, timers)

    def remove(self, attempt: Attempt) -> Watched | None:
        if (watched := self.attempts.pop(attempt, None)) is not None:
            for timer in watched.timers:
                self._table.timers.cancel(timer)
        return watched

    def interrupt(self, attempt: Attempt, error: Exception) -> None:
        if (watched := self.remove(attempt)) is not None:
            watched.interrupt(error)

    def close(self) -> None:
        """Stop the attempts that have a time limit, since no timer will run any more."""
        if self._table.settings.attempt_timeout is not None:
            for attempt, (call, _, timers) in list(self.attempts.items()):
                if timers and not call.spec.is_reservation:
                    self.interrupt(attempt, Interrupted())

    def leave_deserted(self, now: float) -> float:
        """Stop the attempts on members that have been given up, if they can do better elsewhere.

        Returns when to look again.
        """
        again_at = math.inf
        members = self._table.deserted = {each for each in self._table.deserted if each.in_flight}
        for attempt, (call, _, _) in list(self.attempts.items()):
            if attempt.member not in members:
                continue
            # One that has answered other calls meanwhile will most likely answer this one too.
            heard_at, long = attempt.member.heard_at, attempt.history.baseline.long
            if heard_at > attempt.started_at and heard_at + long > now:
                again_at = min(again_at, heard_at + long)
            elif (
                call.spec.idempotent
                and not (call.spec.is_upload or call.hedge)
                and self._retries.has_turns_left(call)
                and self._queue.placement.has_other(call, attempt.member)
                and self._retries.spend(now)
            ):
                call.retries += 1
                self.interrupt(attempt, Interrupted())
        return again_at

    def _time_out(self, attempt: Attempt, seconds: float, due: float, now: float) -> None:
        if now > due + STALL_SECONDS:
            attempt.outcome = "abandoned"  # So that it is not held against the replica.
        message = (
            f"replica {attempt.member.replica.id!r} of {self._table.service!r} did not answer "
            f"within {seconds:g} s (attempt_timeout)"
        )
        self.interrupt(attempt, trio.TooSlowError(message))

    def _hedge(
        self, attempt: Attempt, send: Callable[[Attempt], object], delay: float, now: float
    ) -> None:
        table, watched = self._table, self.attempts[attempt]
        call, totals = watched.call, table.totals
        if (rule := table.settings.hedge) is None:
            return
        self._saved = min(BURST, self._saved + rule.ratio * (totals.calls - self._calls_counted))
        self._calls_counted = totals.calls
        may_hedge = self._saved >= 1 and not self._queue.length
        if may_hedge and (found := self._queue.placement.choose_other(call, attempt.member)):
            self._saved -= 1
            totals.hedges += 1
            call.hedge = self._queue.take(call, *found, now)
            send(call.hedge)
        else:  # Look again, since a call that is stuck needs it most.
            again = partial(self._hedge, attempt, send, 1.5 * delay)
            watched.timers.append(table.timers.at(now + 1.5 * delay, again))
