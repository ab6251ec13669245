"""The replica table: who is listed, who is usable, and how many slots each has taken.

It is synchronous, and is told the time. Whatever needs a task, it asks of its ``Observer``.

A member is *listed* from its record's arrival to its removal. It is *usable*, and so in the roster,
while it is also connected, has no outage, and is neither set aside by an operator nor ejected;
``settle`` keeps that so. A removed member *retires* until its last slot is freed. If it is listed
again before then it is revived, so that its calls in flight still count against its capacity.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import attrs

from ..events import ReplicaAdded, ReplicaRemoved, RouterEvent
from ..policies.roster import Roster
from ..replica import Replica
from ..settings import Settings
from ..statistics import Totals
from .durations import Durations
from .member import Member
from .slots import Slots
from .speed import Baseline, Speed
from .timers import Stalls, Timers

logger = logging.getLogger("trio_longpoll.router")

#: Probes that only refresh a queue length are limited, so that their cost does not grow with the
#: number of replicas: to this many a second, and this many at once.
REFRESH_RATE = 50
REFRESH_BURST = 50


class Observer:
    """What the table asks of the world. Each method returns at once, and changes no table."""

    def connect(self, member: Member) -> None: ...
    def reconfigure(self, member: Member) -> None: ...
    def disconnect(self, member: Member) -> None: ...
    def emit(self, event: RouterEvent) -> None: ...

    def probe(self, member: Member, not_before: float = -math.inf) -> None:
        """Probe a member, unless a probe is under way."""


@attrs.define(eq=False)
class Table:
    """Owns the members of one service, and the roster of those that are usable."""

    service: str
    settings: Settings = attrs.Factory(Settings)
    #: A table with no router, as in a ``ReplicaSet``, has no time: it is always zero.
    clock: Callable[[], float] = lambda: 0.0
    #: Asks for the timers to be run, and for the waiting calls to be reviewed if ``changed``.
    wake_at: Callable[[float], object] = lambda when: None
    observer: Observer = attrs.Factory(Observer)

    split: Mapping[str, float] | None = None
    drained: frozenset[str] = frozenset()
    #: What is wrong with the service's settings, for the report.
    settings_error: str = ""

    #: Whether any membership has come, even an empty one.
    known: bool = False
    members: dict[str, Member] = attrs.Factory(dict)
    roster: Roster = attrs.Factory(Roster)
    retiring: dict[tuple[str, str], Member] = attrs.Factory(dict)
    #: Oldest first.
    ejected: dict[Member, None] = attrs.Factory(dict)
    in_flight: int = 0
    #: How many slots have ever been taken.
    attempts: int = 0
    #: The slots of the members whose first connection is still being made.
    slots_to_come: int = 0
    #: Set when something other than a freed slot may let a waiting call go on, or fail.
    changed: bool = False
    totals: Totals = attrs.Factory(Totals)
    timers: Timers = attrs.Factory(lambda self: Timers(self.wake_at), takes_self=True)
    stalls: Stalls = attrs.Factory(lambda self: Stalls(self.timers), takes_self=True)
    baseline: Baseline = attrs.Factory(Baseline)
    #: How long attempts take: in all, and until their reply or their stream's head.
    durations: Durations = attrs.Factory(Durations)
    reply_times: Durations = attrs.Factory(Durations)

    _connecting: dict[Member, int] = attrs.Factory(dict)
    _refreshed_until: float = -math.inf

    def configure(
        self, settings: Settings, split: Mapping[str, float] | None, drained: frozenset[str]
    ) -> None:
        differing = drained ^ self.drained if split == self.split else self.members.keys()
        self.settings, self.split, self.drained = settings, split, drained
        for id in differing & self.members.keys():
            self.settle(self.members[id])
        self.note_change()

    # Membership

    def apply(
        self, listed: Iterable[Replica], gone: Iterable[str], now: float
    ) -> tuple[list[str], list[str]]:
        """List and remove replicas; return the ids added and removed. A new address is both."""
        warm = not (self.settings.slow_start and self.roster)
        added, removed = [], [id for id in gone if id in self.members]
        for id in removed:
            self._remove(self.members[id], "it is no longer listed")
        for replica in listed:
            member = self.members.get(replica.id)
            if member is not None and member.replica.address != replica.address:
                self._remove(member, "it is listed at another address")
                removed.append(replica.id)
                member = None
            if member is None:
                self._add(replica, warm, now)
                added.append(replica.id)
            else:
                self._update(member, replica)
        self.known = True
        self.note_change()
        if added or removed:
            logger.info("replicas of %r: +%d, -%d", self.service, len(added), len(removed))
        return added, removed

    def drop(self, member: Member, why: str) -> None:
        """Remove a member on the router's own evidence, until it is published anew."""
        if member.listed:
            logger.warning("dropping replica %r of %r: %s", member.replica.id, self.service, why)
            self._remove(member, why)

    def drop_dead(self, member: Member, why: str) -> None:
        """Like ``drop``, but if it is published anew it gets a new connection."""
        self.drop(member, why)
        self._end_retirement(member)

    def _end_retirement(self, member: Member) -> None:
        if self.retiring.get(_identity(member.replica)) is member:
            del self.retiring[_identity(member.replica)]

    def _add(self, replica: Replica, warm: bool, now: float) -> None:
        if (member := self.retiring.pop(_identity(replica), None)) is not None:
            member.listed = True
            self.members[replica.id] = member
            self._update(member, replica)
        else:
            slots = Slots(replica.max_ongoing_requests)
            member = Member(self, replica, slots, Speed(self.baseline), replica.weight)
            self._connecting[member] = replica.max_ongoing_requests
            self.slots_to_come += replica.max_ongoing_requests
            self.members[replica.id] = member
            self.settle(member)
            if not warm:
                member.slow_start_step = 0
                self._warm(member, now)
            self.observer.connect(member)
        self.observer.emit(ReplicaAdded(replica))

    def _update(self, member: Member, replica: Replica) -> None:
        self._leave_roster(member)
        member.slots.resize(replica.max_ongoing_requests)
        member.replica = replica
        member.weight = replica.weight * member.slow_start_step / 10
        member.kept_until = None
        self.observer.reconfigure(member)
        self.settle(member)
        if member.health.outage is not None:
            self.observer.probe(member)

    def _remove(self, member: Member, why: str) -> None:
        del self.members[member.replica.id]
        self.ejected.pop(member, None)
        self.slots_to_come -= self._connecting.pop(member, 0)
        member.listed = False
        self.settle(member)
        self.observer.emit(ReplicaRemoved(member.replica, reason=why))
        if member.in_flight:
            self.retiring[_identity(member.replica)] = member
        else:
            self.observer.disconnect(member)

    def _warm(self, member: Member, now: float) -> None:
        self._leave_roster(member)
        member.slow_start_step += 1
        member.weight = member.replica.weight * member.slow_start_step / 10
        self.settle(member)
        if member.slow_start_step < 10:
            self.timers.at(now + self.settings.slow_start / 9, partial(self._warm, member))

    def connected(self, member: Member, connection: object | None) -> None:
        """Give a member its connection, or take it away."""
        member.connection = connection
        self.slots_to_come -= self._connecting.pop(member, 0)
        self.settle(member)

    def settle(self, member: Member) -> None:
        """Bring the roster into line with a member's state."""
        member.set_aside = self._why_set_aside(member.replica)
        if member.reachable and not member.set_aside and member not in self.ejected:
            member.usable = True
            self.roster.put(member)
        else:
            self._leave_roster(member)
        self.note_change()

    def _why_set_aside(self, replica: Replica) -> str:
        if replica.id in self.drained:
            return "it is drained"
        if self.split is not None and not self.split.get(replica.version or ""):
            return "the split gives its version no share"
        return "" if replica.weight else "its weight is 0"

    def _leave_roster(self, member: Member) -> None:
        if member.usable:
            member.usable = False
            self.roster.remove(member)

    def note_change(self) -> None:
        if not self.changed:
            self.changed = True
            self.wake_at(-math.inf)

    # Slots

    def take(self, member: Member, now: float) -> None:
        self.in_flight += 1
        self.attempts += 1
        member.calls += 1
        if member.slots.take() and member.usable:
            self.roster.put(member)
        if now > member.reported.stale_at:
            self.refresh(member, now)

    def release(self, member: Member) -> None:
        self.in_flight -= 1
        was_full = member.slots.release()
        if member.usable:
            if was_full:
                self.roster.put(member)
        elif member.listed:
            self.note_change()  # A broadcast may wait for it, although it is ejected.
        elif not member.in_flight:
            self._end_retirement(member)
            self.observer.disconnect(member)

    def limit_changed(self, member: Member, widen_in: float | None, now: float) -> None:
        """Follow a change of a member's limit, and set the timer that its slots ask for."""
        if widen_in is not None:
            self.timers.at(now + widen_in, partial(self._widen, member))
        if member.usable:  # Not ``settle``, which would have every waiting call looked at.
            self.roster.put(member)
        else:
            self.note_change()

    def _widen(self, member: Member, now: float) -> None:
        self.limit_changed(member, member.slots.widen(), now)

    # Load

    def mean_in_flight(self) -> float:
        """The mean of the calls in flight, as a member that has none sees it: over the others."""
        return self.in_flight / max(1, len(self.roster) - 1)

    def refresh(self, member: Member, now: float) -> None:
        """Have a stale queue length probed, if the allowance for that has room."""
        if self._refreshed_until < now and member.reported.stale_at < now:
            earliest = now - REFRESH_BURST / REFRESH_RATE
            self._refreshed_until = max(self._refreshed_until, earliest) + 1 / REFRESH_RATE
            member.reported.asked(now)
            self.observer.probe(member)


def _identity(replica: Replica) -> tuple[str, str]:
    return replica.id, replica.address
