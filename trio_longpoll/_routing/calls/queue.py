"""The waiting queue, which gives slots to calls, or turns them away. It is synchronous.

Between steps, every waiting call has been offered the free slots and has turned them down. So a
new call may take a free slot without looking at the queue, and one that waits for a busy replica
holds up no other. The exception is while ``table.changed`` is set; then a review comes first.
"""

import math
from collections.abc import Callable
from functools import partial

import attrs

from ..errors import BackPressureError
from ..replicas import ejection
from ..replicas.attempt import Attempt
from ..replicas.member import Member
from ..replicas.table import Table
from .call import Call
from .lane import Line
from .placement import Placement

#: Waiting calls are offered again this often, for policies and filters that change their minds.
REVIEW_SECONDS = 0.5
#: How many calls may wait for the first membership, however small ``max_queued_requests`` is.
ROOM_AT_START = 1024
#: The weight of each new sample in the moving average of how long a slot is held.
SMOOTHING = 1 / 16


@attrs.define(eq=False)
class Queue:
    """Owns the admission of calls to the line, and their way out of it."""

    table: Table
    placement: Placement
    waiting: Line = attrs.Factory(lambda self: Line(self.table.durations), takes_self=True)
    _review_at: float = math.inf
    #: Calls let in beyond the limit, oldest first, because more slots were expected: no membership
    #: had come, or replicas were still being connected. If the slots fail to come, they are shed.
    _beyond_limit: dict[Call, None] = attrs.Factory(dict)
    #: The moving average of how long a slot is held, as seen while calls wait.
    _held_seconds: float = 0.0

    def try_enter(self, call: Call, now: float) -> bool:
        """Give a new call a slot or an error, if it need not wait."""
        table = self.table
        if table.changed and (self.waiting or table.ejected):
            self._review(now)
        return self.placement.place(call, now)

    def join(self, call: Call, now: float) -> None:
        """Give a new call a place in the line, or turn it away."""
        settings = self.table.settings
        if settings.fail_fast and now + self._expected_wait(call) > self.waiting.hopeless_at(call):
            self._turn_away(call, _NO_TIME)
            return
        if len(self.waiting) >= self._room():
            self.placement.assign_version(call)
            if (displaced := self.waiting.displaced_by(call)) is None:
                self._turn_away(call, self._no_room())
                return
            outranked = displaced.priority < call.priority
            newcomer = "a higher priority" if outranked else "a less crowded version"
            self.shed(displaced, f"{self._no_room()}, and one of {newcomer} has come")
        elif len(self.waiting) >= settings.max_queued_requests:
            self._beyond_limit[call] = None
        self._enqueue(call, now)

    def reenter(self, call: Call, now: float) -> None:
        """Free a call's slot, and put the call back in its place to wait for another."""
        assert call.attempt is not None
        call.attempt.release(now)
        call.attempt, call.since = None, now
        if self.waiting or not self.try_enter(call, now):
            self._enqueue(call, now)
            self._serve(now)

    def shed(self, call: Call, why: str = "") -> None:
        """Turn a call away, if it still waits."""
        if self.waiting.discard(call):
            self._turn_away(call, why or _NO_TIME)

    def leave(self, call: Call, now: float) -> None:
        """End a call: free its slot, or give up its place. Doing so twice is harmless."""
        self._beyond_limit.pop(call, None)
        if call.attempt is not None:
            self.release(call.attempt, now)
        else:
            self.waiting.discard(call)

    def release(self, attempt: Attempt, now: float) -> None:
        """Free an attempt's slot, and pass it on."""
        if attempt.release(now) and (self.waiting.timely or self.waiting.late):
            self._held_seconds += (now - attempt.started_at - self._held_seconds) * SMOOTHING
            self._serve(now, attempt.member)

    def advance(self, now: float) -> float:
        """Do what is due, and return when to do so next."""
        table = self.table
        table.timers.run(now)
        if self._review_at <= now:
            self._review(now)
        else:
            self._serve(now)
        return now if table.changed else min(self._review_at, table.timers.next_due())

    def close(self, error: Callable[[], BaseException]) -> None:
        waiting, self.waiting = self.waiting, Line(self.table.durations)
        for call in waiting:
            call.error = error()
            call.end_wait()

    # Admission

    def _room(self) -> int:
        limit = self.table.settings.max_queued_requests
        return limit + self.table.slots_to_come if self.table.known else max(limit, ROOM_AT_START)

    def _no_room(self) -> str:
        return f"{len(self.waiting)} calls wait already (max_queued_requests)"

    def _expected_wait(self, call: Call) -> float:
        if call.deadline == math.inf or not self.table.in_flight:
            return 0.0
        self.placement.assign_version(call)
        return self.waiting.ahead_of(call) * self._held_seconds / self.table.in_flight

    def _turn_away(self, call: Call, why: str) -> None:
        self.table.totals.rejections += 1
        call.error = BackPressureError(
            f"no replica of {self.table.service!r} has a free slot, and {why}; "
            "shed this call or try it later"
        )
        call.end_wait()

    def _enqueue(self, call: Call, now: float) -> None:
        call.starved_at = math.inf
        due = self._check_starving(call, now)
        if call.error is None:
            self.waiting.add(call)
            self._review_at = min(self._review_at, due)
            self.table.wake_at(due)

    # Giving out slots

    def _serve(self, now: float, freed: Member | None = None) -> None:
        """Give the free slots to waiting calls.

        If ``freed`` is given, the only change since they were last offered any is one more slot on
        that member, so calls that cannot use it need not be looked at.
        """
        table = self.table
        if table.changed:
            self._review(now)
        else:
            versions = (freed.replica.version, None) if freed and table.split else None
            self.waiting.offer(partial(self._offer, freed, now), table.roster.free, now, versions)

    def _offer(self, freed: Member | None, now: float, call: Call) -> bool:
        # The first test saves running a call's filter on every replica.
        if freed is not None and self.placement.rules_out(call, freed):
            return False
        if placed := self.placement.place(call, now):
            call.end_wait()
        return placed

    def _review(self, now: float) -> None:
        """Offer every waiting call again, and end those that have starved."""
        table = self.table
        ejection.readmit_surplus(table, now)
        table.changed = False
        self._review_at = math.inf
        self.waiting.reconsider(now)
        self.waiting.offer(partial(self._review_one, now), self.waiting, now)
        while self._beyond_limit and len(self.waiting) > self._room():
            self.shed(self._beyond_limit.popitem()[0], self._no_room())
        if table.known and not table.slots_to_come:
            self._beyond_limit.clear()
        table.wake_at(self._review_at)

    def _review_one(self, now: float, call: Call) -> bool:
        call.version = None
        if not self.placement.place(call, now):
            due = self._check_starving(call, now)
            if call.starved_at + self.table.settings.no_replica_timeout <= now and not call.error:
                call.error = self.placement.no_replica(call)
            if call.error is None:
                self._review_at = min(self._review_at, due)
                return False
        call.end_wait()
        return True

    def _check_starving(self, call: Call, now: float) -> float:
        """Note whether a waiting call starves. Return when to look again."""
        call.starved_at = min(call.starved_at, now) if self.placement.starves(call) else math.inf
        return min(call.starved_at + self.table.settings.no_replica_timeout, now + REVIEW_SECONDS)


_NO_TIME = "this call would not finish by its deadline (fail_fast)"
