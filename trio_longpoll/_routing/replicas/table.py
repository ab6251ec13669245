"""The replica table: who is listed, who is usable in which pools, and who has a free slot.

It is synchronous, and is told the time. Whatever needs a task, it asks of its ``Observer``.

A member is *listed* from its record's arrival to its removal. It is *usable*, and so in the pools
that admit it, while it is also connected, has no outage, and is neither set aside by an operator
nor ejected; ``settle`` keeps that so. A removed member *retires* until its last slot is freed. If
it is listed again before then it is revived, so that its calls still count against its capacity.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import attrs

from ..._core.tasks.timers import Timers
from ..events import ReplicaAdded, ReplicaRemoved, RouterEvent
from ..replica import Replica
from ..settings import Settings
from ..statistics import Totals
from .member import Member
from .pool import UNLISTED, Pool
from .slots import Slots

logger = logging.getLogger("trio_longpoll.router")

#: Probes that only refresh a queue length are limited to this many a second, so that their cost
#: does not grow with the number of replicas.
REFRESH_RATE = 50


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
    """The members of one service, and the index of their pools."""

    service: str
    settings: Settings = attrs.field(default=Settings(ejection=None))
    #: A table with no router, as in a ``ReplicaSet``, has no time: it is always zero.
    clock: Callable[[], float] = lambda: 0.0
    #: Asks for the timers to be run, and for the news below to be acted on.
    wake_at: Callable[[float], object] = lambda when: None
    observer: Observer = attrs.Factory(Observer)
    #: Told of each member whose state may have changed, before that reaches the pools.
    on_settle: Callable[[Member], object] = lambda member: None

    split: Mapping[str, float] | None = None
    drained: frozenset[str] = frozenset()
    #: Names for the first of some models that has a usable replica. Only a gateway uses them.
    aliases: Mapping[str, tuple[str, ...]] = attrs.Factory(dict)
    #: What is wrong with the service's settings, and with each record that cannot be read.
    settings_error: str = ""
    malformed: dict[str, str] = attrs.Factory(dict)
    #: The source's snapshot that the table is up to. It is None until some membership has come.
    snapshot_id: str | None = None

    members: dict[str, Member] = attrs.Factory(dict)
    retiring: dict[tuple[str, str], Member] = attrs.Factory(dict)
    #: Oldest first.
    ejected: dict[Member, None] = attrs.Factory(dict)
    #: How many members list each model. Those that list none are counted under ``UNLISTED``.
    models: Counter[str] = attrs.Factory(Counter)
    #: The whole service, and by model and version, every pool that a call has asked for.
    everyone: Pool = attrs.Factory(Pool)
    pools: dict[tuple[str | None, str | None], Pool] = attrs.Factory(
        lambda self: {(None, None): self.everyone}, takes_self=True
    )
    in_flight: int = 0
    attempts: int = 0
    #: The slots of the members whose first connection is still being made.
    slots_to_come: int = 0

    #: News for the queue: any waiting call may now go on or fail; these members have more slots;
    #: and these are not expected to answer the calls that they have.
    changed: bool = False
    widened: list[Member] = attrs.Factory(list)
    deserted: set[Member] = attrs.Factory(set)

    totals: Totals = attrs.Factory(Totals)
    timers: Timers = attrs.Factory(lambda self: Timers(self.wake_at), takes_self=True)
    _connecting: dict[Member, int] = attrs.Factory(dict)
    _refreshed_until: float = -math.inf

    def configure(
        self, settings: Settings, split: Mapping[str, float] | None, drained: frozenset[str]
    ) -> None:
        differing = drained ^ self.drained if split == self.split else self.members.keys()
        self.settings, self.split, self.drained = settings, split, drained
        for id in differing & self.members.keys():
            self.settle(self.members[id])
        self._forget_pools()
        self.note_change()

    # Pools

    def pool(self, model: str | None, version: str | None) -> Pool:
        """A pool is indexed from the first time that it is asked for."""
        if model is not None and model not in self.models:
            model = UNLISTED
        if (pool := self.pools.get((model, version))) is None:
            pool = self.pools[model, version] = Pool(model, version)
            for member in self.members.values():
                if member.pools:
                    _join(member, pool)
            if self.ejected:  # They may be too many for the new pool.
                self.note_change()
        return pool

    def _forget_pools(self) -> None:
        """Drop the pools of models that no member lists, and of versions with no share."""
        for model, version in list(self.pools):
            if (model and model not in self.models) or (
                version is not None and not (self.split and self.split.get(version))
            ):
                pool = self.pools.pop((model, version))
                for member in self.members.values():
                    if pool in member.pools:
                        member.pools.remove(pool)

    def settle(self, member: Member) -> None:
        """Bring the pools into line with a member's state."""
        self.on_settle(member)
        member.set_aside = self._why_set_aside(member.replica)
        if not member.reachable or member.set_aside or member in self.ejected:
            _leave_pools(member)
        elif not member.pools:
            for pool in self.pools.values():
                _join(member, pool)
            for pool in member.pools:
                if pool.limit is not None:
                    member.limit.follow(pool.limit, member.in_flight, member.streams, self.clock())
            self.apply_limit(member)
        self.note_change()

    def _why_set_aside(self, replica: Replica) -> str:
        if replica.id in self.drained:
            return "it is drained"
        if self.split is not None and not self.split.get(replica.version or ""):
            return "the split gives its version no share"
        return "" if replica.weight else "its weight is 0"

    def note_change(self) -> None:
        if not self.changed:
            self.changed = True
            self.wake_at(-math.inf)

    def desert(self, member: Member) -> None:
        """Have the calls that wait for this member's answer sent elsewhere, if they may be."""
        self.deserted.add(member)
        self.note_change()

    # Membership

    def apply(
        self, listed: Iterable[Replica], gone: Iterable[str], now: float
    ) -> tuple[list[str], list[str]]:
        """List and remove replicas; return the ids added and removed. A new address is both."""
        warm = not (self.settings.slow_start and self.everyone.healthy)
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
        self._forget_pools()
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

    def connected(self, member: Member, connection: object | None) -> None:
        """Give a member its connection, or take it away."""
        member.connection = connection
        self.slots_to_come -= self._connecting.pop(member, 0)
        self.settle(member)

    def learn_models(self, member: Member, models: tuple[str, ...]) -> None:
        """Say which models a member has. Follow this with ``settle``."""
        if member.listed:
            self._count_models(member, -1)
        _leave_pools(member)
        member.learned_models = models
        if member.listed:
            self._count_models(member, 1)

    def _count_models(self, member: Member, step: int) -> None:
        for model in member.models or [UNLISTED]:
            self.models[model] += step
            if not self.models[model]:
                del self.models[model]

    def _end_retirement(self, member: Member) -> None:
        if self.retiring.get(_identity(member.replica)) is member:
            del self.retiring[_identity(member.replica)]

    def _add(self, replica: Replica, warm: bool, now: float) -> None:
        if (member := self.retiring.pop(_identity(replica), None)) is not None:
            member.listed = True
            self.members[replica.id] = member
            self._count_models(member, 1)
            self._update(member, replica)
        else:
            slots = Slots(replica.max_ongoing_requests)
            member = Member(replica, slots, replica.weight, self.clock, self.refresh)
            self._connecting[member] = replica.max_ongoing_requests
            self.slots_to_come += replica.max_ongoing_requests
            self.members[replica.id] = member
            self._count_models(member, 1)
            self.settle(member)
            if not warm:
                member.slow_start_step = 0
                self._warm(member, now)
            self.observer.connect(member)
        self.observer.emit(ReplicaAdded(replica))

    def _update(self, member: Member, replica: Replica) -> None:
        _leave_pools(member)
        self.deserted.discard(member)
        if replica.unhealthy is not None:
            self.desert(member)
        self._count_models(member, -1)
        member.replica = replica
        self._count_models(member, 1)
        member.weight = replica.weight * member.slow_start_step / 10
        member.kept_until = None
        self.apply_limit(member)
        self.observer.reconfigure(member)
        self.settle(member)
        if member.health.outage is not None:
            self.observer.probe(member)

    def _remove(self, member: Member, why: str) -> None:
        del self.members[member.replica.id]
        self._count_models(member, -1)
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
        _leave_pools(member)
        member.slow_start_step += 1
        member.weight = member.replica.weight * member.slow_start_step / 10
        self.settle(member)
        if member.slow_start_step < 10:
            self.timers.at(now + self.settings.slow_start / 9, partial(self._warm, member))

    # Slots

    def take(self, member: Member) -> None:
        self.in_flight += 1
        self.attempts += 1
        member.calls += 1
        slots = member.slots
        slots.taken += 1
        if slots.taken >= slots.limit:
            _note_availability(member)

    def release(self, member: Member) -> None:
        self.in_flight -= 1
        slots = member.slots
        slots.taken -= 1
        if member.pools:
            if slots.taken + 1 == slots.limit:
                _note_availability(member)
        elif member.listed:
            self.note_change()  # A broadcast may wait for it, although it is ejected.
        elif not slots.taken:
            self._end_retirement(member)
            self.observer.disconnect(member)

    def apply_limit(self, member: Member) -> None:
        """Hold a member to the lower of its record's capacity and its learned limit."""
        limit, capacity = member.limit, member.replica.max_ongoing_requests
        if limit.calls < math.inf:
            capacity = int(min(capacity, limit.room(member.streams)))
            if not limit.is_timed:
                limit.is_timed = True
                self.timers.at(limit.lapses_at, partial(self._let_limit_lapse, member))
        if capacity != member.slots.capacity:
            member.slots.resize(capacity)
            self.limit_changed(member, None, 0)

    def _let_limit_lapse(self, member: Member, now: float) -> None:
        member.limit.is_timed = False
        if member.limit.lapses_at <= now:
            member.limit.lift()
        self.apply_limit(member)

    def limit_changed(self, member: Member, widen_in: float | None, now: float) -> None:
        """Follow a change of a member's slots, and set the timer that they ask for."""
        if widen_in is not None:
            self.timers.at(now + widen_in, partial(self._widen, member))
        _note_availability(member)
        if not member.pools:
            self.note_change()
        elif member.available:  # Not ``changed``, which would have every waiting call looked at.
            self.widened.append(member)
            self.wake_at(-math.inf)

    def _widen(self, member: Member, now: float) -> None:
        self.limit_changed(member, member.slots.widen(), now)

    def refresh(self, member: Member, now: float) -> None:
        """Have a stale queue length probed, if the allowance for that has room."""
        if member.reported.stale_at < now and self._refreshed_until < now:
            self._refreshed_until = max(self._refreshed_until, now - 1) + 1 / REFRESH_RATE
            member.reported.asked(now)
            self.observer.probe(member)


def _join(member: Member, pool: Pool) -> None:
    if pool.admits(member):
        member.pools.append(pool)
        pool.candidates_like(member.replica).put(member)
        pool.choose_candidates()


def _leave_pools(member: Member) -> None:
    for pool in member.pools:
        pool.candidates_like(member.replica).remove(member)
        pool.choose_candidates()
    member.pools = []


def _note_availability(member: Member) -> None:
    for pool in member.pools:
        pool.candidates_like(member.replica).put(member)


def _identity(replica: Replica) -> tuple[str, str]:
    return replica.id, replica.address
