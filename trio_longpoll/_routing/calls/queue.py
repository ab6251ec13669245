"""The queue, which gives slots to calls, or turns them away.

Calls wait in *lanes*, one for each pool, tenant and priority. A freed slot goes to the highest
priority, and within that to the lane that holds the fewest slots, so waiting tenants share the slot
time evenly. A full queue turns away a call of the pool, and then the tenant, that has most in it.

Between steps, every waiting call has been offered the free slots and has turned them down. So a
new call may take a free slot without looking at the queue, and one that waits for a busy replica
holds up no other. The exception is while the table has news; then that is served first.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

import trio

from ..errors import BackPressureError
from ..replicas import ejection
from ..replicas.attempt import Attempt
from ..replicas.member import Member
from ..replicas.pool import Pool
from ..replicas.speed import REPLIES
from ..settings import Settings
from .call import Call
from .lane import Lane
from .placement import Placement

#: Waiting calls are offered again this often, for policies and filters that change their minds.
REVIEW_SECONDS = 0.5
#: Such a review runs filters about this many times at most, and leaves other calls to the next.
REVIEW_FILTERS = 10_000

_NO_TIME = "this call would not finish by its deadline (fail_fast)"


class Queue:
    """The lanes, and the ways into and out of them."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.table = table = placement.table
        self.length = 0
        #: Nearly all calls are in this one, so it always exists.
        self._main_lane = Lane(table.everyone, None, 0)
        self._lanes = {_key_of(self._main_lane): self._main_lane}
        self._waiting: dict[Lane, None] = {}
        self._review_at = math.inf
        self._reviews = 0
        #: Calls let in beyond the limit, oldest first, because more slots were expected: no
        #: membership had come, or replicas were being connected. They are shed if none come.
        self._beyond_limit: dict[Call, None] = {}

    def enter(self, call: Call, now: float) -> None:
        """Give a new call a slot, a place in its lane, or an error."""
        table, spec = self.table, call.spec
        if table.changed or table.widened:
            self.serve_news(now)
        if table.split or spec.tenant is not None or spec.priority or spec.needs_model:
            call.lane = self._lane_for(call)
        else:
            call.lane = self._main_lane
        if not self._place(call, now):
            self._join(call, now)

    def reenter(self, call: Call, now: float) -> None:
        """Free a call's slot, and put the call back in its place to wait for another."""
        attempt = call.attempt
        assert attempt is not None
        self.release(attempt, now)
        call.attempt, call.since = None, now
        call.is_plain &= not (call.tried or call.avoid)
        _find_deadline(call)
        self._rehome(call)
        if self.length or not self._place(call, now):
            self._enqueue(call, now)
            self._serve([call.lane], now)
        self.serve(attempt.member, now)

    def leave(self, call: Call, now: float, gave_up: bool) -> None:
        """End a call: free its slot and pass it on, or give up its place."""
        lane, attempt = call.lane, call.attempt
        call.has_left, call.wake = True, None
        call.error = None  # Its traceback refers to the call, which would be a cycle.
        if attempt is None:
            gave_up &= self._dequeue(call)
            lane.pool.short_at = now
        else:
            self.release(attempt, now)
        if gave_up and now < call.deadline and (attempt is None or attempt.waited):
            lane.leavers.add(now - call.began_at, now)
            lane.pool.leavers.add(now - call.began_at, now)
        if not lane.running and lane is not self._main_lane:
            self._retire(lane)
        if self.length and attempt is not None:
            seconds = now - attempt.started_at
            lane.used_seconds += seconds
            attempt.pool.held_seconds += (seconds - attempt.pool.held_seconds) / REPLIES
            self.serve(attempt.member, now)
        if call.trace is not None:
            call.trace.end(0 if attempt else now - call.since)

    def take(self, call: Call, member: Member, pool: Pool, now: float) -> Attempt:
        """Take a slot, in the same step as its replica was chosen."""
        table, lane, history = self.table, call.lane, pool.history
        if not call.is_plain:
            history = self.placement.history_for(call, member, pool)
        ahead = member.slots.taken
        if ahead == member.streams:
            member.asked_at = now
        elif now - member.heard_at > history.baseline.long < now - member.asked_at:
            silence = now - max(member.heard_at, member.asked_at)
            member.speed.takes_at_least(history.baseline, silence)
        table.take(member)
        lane.running += 1
        pool.in_flight += 1
        pool.started += 1
        if 2 * lane.running <= pool.in_flight:
            member.shared_at = now
        if now > member.reported.stale_at:
            table.refresh(member, now)
        ahead += member.limit.abandoned
        return Attempt(member, pool, lane, history, lane.tenant, now, ahead, table.attempts)

    def release(self, attempt: Attempt, now: float) -> None:
        """Free an attempt's slot. Follow this with ``serve``."""
        attempt.released_at = now
        attempt.lane.running -= 1
        attempt.pool.in_flight -= 1
        if attempt.is_streaming:
            attempt.member.streams -= 1
        self.table.release(attempt.member)

    def serve(self, member: Member, now: float) -> None:
        """Give a member's free slots to waiting calls."""
        if self.table.changed:
            self._review(now)
        elif self.length:
            self._serve([each for each in self._waiting if each.pool in member.pools], now, member)

    def waiting(self) -> list[Call]:
        return [call for lane in self._waiting for call in lane.timely + lane.late]

    def has_calls_for(self, member: Member) -> bool:
        return any(lane.pool in member.pools for lane in self._waiting)

    def serve_news(self, now: float) -> float:
        """Act on the table's news and on what is due, and return when to look again."""
        table = self.table
        if table.changed or self._review_at <= now:
            self._review(now)
        while table.widened:
            self.serve(table.widened.pop(), now)
        return self._review_at

    def close(self, error: Callable[[], BaseException]) -> None:
        for call in self.waiting():
            call.error = error()
            self._end_wait(call)

    # Lanes

    def _lane_for(self, call: Call) -> Lane:
        key = self.placement.pool_of(call), call.spec.tenant, call.spec.priority
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = Lane(*key)
        return lane

    def _retire(self, lane: Lane) -> None:
        is_unused = not (lane.running or lane.timely or lane.late or lane is self._main_lane)
        # A call that was turned away may leave so late that another lane has taken the key.
        if is_unused and self._lanes.get(_key_of(lane)) is lane:
            del self._lanes[_key_of(lane)]

    def _rehome(self, call: Call) -> None:
        """Find the lane of a call that is in none, now that its pool may be another."""
        before, call.lane = call.lane, self._lane_for(call)
        if call.lane is not before:
            self._retire(before)

    def _enqueue(self, call: Call, now: float) -> None:
        call.starved_at = math.inf
        self._look_after(call, now)
        if call.error is None:
            self._add(call)
            self.table.wake_at(self._review_at)

    def _add(self, call: Call) -> None:
        lane = call.lane
        if lane not in self._waiting:  # Slot time from before it had to wait does not count.
            lane.used_seconds = min((each.used_seconds for each in self._waiting), default=0)
            self._waiting[lane] = None
        lane.add(call)
        self.length += 1

    def _dequeue(self, call: Call) -> bool:
        """Take a call out of its lane, and return whether it was waiting."""
        if was_waiting := bool(call.lane.discard(call)):
            self.length -= 1
            self._beyond_limit.pop(call, None)
            if not len(call.lane):
                del self._waiting[call.lane]
        return was_waiting

    def _end_wait(self, call: Call) -> None:
        self._dequeue(call)
        if call.wake is not None:
            call.wake()

    # Admission

    def _join(self, call: Call, now: float) -> None:
        """Give a new call a place in its lane, or turn it away."""
        settings, lane = self.table.settings, call.lane
        _find_deadline(call)
        if settings.fail_fast and now + self._expected_wait(call, now) > lane.hopeless_at(call):
            self._turn_away(call, _NO_TIME)
        elif self.length < self._room():
            if self.length >= settings.max_queued_requests:
                self._beyond_limit[call] = None
            self._enqueue(call, now)
        elif (crowded := self._most_crowded(lane, now)) is None:
            self._turn_away(call, self._no_room())
        else:
            whose = "a higher priority" if crowded.priority < lane.priority else "a better claim"
            why = f"{self._no_room()}, and one with {whose} has come"
            self._enqueue(call, now)
            self._shed(crowded.last_in_turn(now), why)

    def _room(self) -> int:
        table = self.table
        limit = table.settings.max_queued_requests
        if table.snapshot_id is None:
            return max(limit, Settings().max_queued_requests)
        return limit + table.slots_to_come

    def _no_room(self) -> str:
        return f"{self.length} calls wait already (max_queued_requests)"

    def _most_crowded(self, own: Lane, now: float) -> Lane | None:
        """The lane that should give up a place in a full queue to a call in this one, if any."""
        pools = Counter[Pool]()
        for lane in self._waiting:
            pools[lane.pool] += len(lane)
        pool = max(pools, key=pools.__getitem__, default=own.pool)
        pool = pool if pools[pool] > pools[own.pool] + 1 else own.pool
        rivals = [each for each in self._waiting if each.pool is pool]
        worst = min(rivals, key=lambda each: (each.priority, -len(each)), default=None)
        if worst is None or pool is not own.pool:
            return worst
        if (worst.priority, -len(worst)) < (own.priority, -len(own) - 1):
            return worst
        return own if own.leavers.are_many(now) and len(own) else None

    def _expected_wait(self, call: Call, now: float) -> float:
        own, pool = call.lane, call.lane.pool
        if call.deadline == math.inf or call.spec.where or not pool.in_flight:
            return 0.0
        turns = 1 if own.leavers.are_many(now) else len(own.timely) + 1
        ahead = turns - 1
        for lane in self._waiting:
            if lane.pool is pool and lane is not own and lane.priority >= own.priority:
                rivals = len(lane.timely)
                ahead += rivals if lane.priority > own.priority else min(rivals, turns)
        return float(ahead * pool.held_seconds / pool.in_flight)

    def _shed(self, call: Call, why: str, now: float = 0) -> None:
        """Turn a call away, if it still waits."""
        if self._dequeue(call):
            self._turn_away(call, why)

    def _turn_away(self, call: Call, why: str) -> None:
        self.table.totals.rejections += 1
        call.error = BackPressureError(
            f"no replica of {self.table.service!r} has a free slot, and {why}; "
            "shed this call or try it later"
        )
        self._end_wait(call)

    # Giving out slots

    def _place(self, call: Call, now: float) -> bool:
        """Give a call an attempt, or an error. False if it has to wait."""
        lane = call.lane
        if call.error is not None or (member := self.placement.choose(call, lane.pool)) is None:
            return call.error is not None
        if member.slots.proven < math.inf and _is_spared_a_try(lane, member):
            return False
        call.attempt = attempt = self.take(call, member, lane.pool, now)
        if now > call.since:
            attempt.waited = now - call.since
            self.table.totals.queue_wait.add(attempt.waited)
        return True

    def _serve(self, lanes: Iterable[Lane], now: float, member: Member | None = None) -> None:
        """Offer slots to the calls of these lanes, in turn: until a member is full, or to all."""
        lanes = list(lanes)
        for calls_of in (partial(Lane.in_turn, now=now), lambda lane: iter(lane.late.copy())):
            if member is not None and not member.available:
                return
            turns = [(lane.claim(now), calls_of(lane), lane) for lane in lanes if len(lane)]
            heapq.heapify(turns)
            while turns and (member is None or member.available):
                _, calls, lane = heapq.heappop(turns)
                if member is None and not (lane.pool.healthy.free or lane.pool.unhealthy.free):
                    calls = (call for call in calls if call.spec.only is not None)
                for call in calls:
                    # The first test saves running a call's filter on every replica.
                    if member is not None and self.placement.rules_out(call, member):
                        continue
                    if self._place(call, now):
                        self._end_wait(call)
                        if len(lane):
                            heapq.heappush(turns, (lane.claim(now), calls, lane))
                        break

    def _review(self, now: float) -> None:
        """Offer every waiting call again, and end those that have starved."""
        table = self.table
        ejection.readmit_surplus(table, now)
        changed, table.changed = table.changed, False
        self._review_at = math.inf
        for lane in self._waiting:
            lane.reconsider(now)
        calls = [call for lane in self._waiting for call in lane.timely]
        if changed:
            for call in calls:
                if self.placement.pool_of(call) is not call.lane.pool:
                    self._dequeue(call)
                    self._rehome(call)
                    self._add(call)
            self._serve(self._waiting, now)
        # With nothing changed, only a filter or a policy can have changed its mind.
        self._reviews += 1
        filters = len(table.members) * sum(call.spec.where is not None for call in calls)
        every = 1 if changed else 1 + filters // REVIEW_FILTERS
        for call in calls:
            if call.attempt is None and call.error is None:
                is_due = call.spec.where is None or not (call.number + self._reviews) % every
                if changed or not is_due or not self._place(call, now):
                    self._look_after(call, now, look_again=is_due)
            if call.attempt is not None or call.error is not None:
                self._end_wait(call)
        while self._beyond_limit and self.length > self._room():
            self._shed(self._beyond_limit.popitem()[0], self._no_room())
        if table.snapshot_id is not None and not table.slots_to_come:
            self._beyond_limit.clear()
        table.wake_at(self._review_at)

    def _look_after(self, call: Call, now: float, *, look_again: bool = True) -> None:
        """End a waiting call if it has starved, and see that it is looked at again in time."""
        settings, lane = self.table.settings, call.lane
        if look_again:
            starves = self.placement.starves(call, lane.pool)
            call.starved_at = min(call.starved_at, now) if starves else math.inf
        give_up_at = call.starved_at + settings.no_replica_timeout
        if give_up_at <= now and call.error is None:
            call.error = self.placement.no_replica(call)
        elif settings.fail_fast and (hopeless_at := lane.hopeless_at(call)) <= now + REVIEW_SECONDS:
            self.table.timers.at(hopeless_at, partial(self._shed, call, _NO_TIME))
        self._review_at = min(self._review_at, max(give_up_at, now), now + REVIEW_SECONDS)


def _find_deadline(call: Call) -> None:
    deadline = call.stated_deadline
    call.deadline = trio.current_effective_deadline() if deadline is None else deadline


def _is_spared_a_try(lane: Lane, member: Member) -> bool:
    """Whether to leave this slot to a tenant that holds more.

    A replica that sheds load is offered one call more now and then, to see if it has room. That
    call may well be refused, so it should be the flooding tenant's and not a quiet one's.
    """
    pool = lane.pool
    if pool.busiest is None or lane.running > pool.busiest.running:
        pool.busiest = lane
    return member.slots.taken + 1 > member.slots.proven and pool.busiest.running > lane.running + 1


def _key_of(lane: Lane) -> tuple[Pool, str | None, int]:
    return lane.pool, lane.tenant, lane.priority
