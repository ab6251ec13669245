"""Finding a call a slot, or the reason why there is none.

A call *starves* while waiting cannot be expected to help it: no replica that it may use is usable,
or the policy turns them all down although they are idle. Starving has a time limit; waiting for a
busy replica has none.
"""

import random
from collections import Counter
from collections.abc import Callable, Sequence

import attrs

from ..errors import NoReplicaError, ReplicaUnavailableError
from ..policies.policy import Candidate, Policy
from ..policies.roster import free_among
from ..replicas.attempt import Attempt
from ..replicas.member import Member
from ..replicas.table import Table
from .call import Call
from .split import narrow_to_version


@attrs.define(eq=False)
class Placement:
    """Owns the policy. Choosing a replica and taking its slot are one step."""

    table: Table
    policy: Policy
    #: Told of an exception from the policy.
    on_failure: Callable[[Exception], object]
    #: What ``policy`` comes down to for a call with no preferences.
    plain_policy: Policy
    #: Where this router starts in a split. It is random, so that routers which start together do
    #: not all send their first calls to the same version.
    _split_offset: float = attrs.Factory(random.random)

    def place(self, call: Call, now: float) -> bool:
        """Give a call an attempt, or an error. False if it has to wait."""
        table = self.table
        member: Member | None = call.only
        if member is not None:
            if not member.reachable:
                return False
        elif not table.roster.free:
            return False
        else:
            is_picky = call.where is not None or call.avoid or table.split
            candidates = self._eligible(call) if is_picky else table.roster
            if call.lost:  # A probe may have restored those already, and they may lose it again.
                others = [each for each in candidates if each not in call.lost]
                candidates = others if free_among(others) else candidates
            if (member := self._choose(call, candidates)) is None:
                return call.error is not None
        if not member.available:
            return False
        table.take(member, now)
        if now == call.since:
            table.totals.queue_wait.add_zero()
        else:
            table.totals.queue_wait.add(now - call.since)
        call.attempt = Attempt(table, member, now, table.attempts)
        return True

    def place_beside(self, call: Call, busy: Member, now: float) -> Attempt | None:
        """Make a further attempt for a call, if a member other than ``busy`` has a slot for it."""
        others = [each for each in self._eligible(call, (busy,)) if each is not busy]
        member = self._choose(call, others)
        call.error = None  # The first attempt can still answer.
        if member is None or not member.available:
            return None
        self.table.take(member, now)
        return Attempt(self.table, member, now, self.table.attempts)

    def rules_out(self, call: Call, member: Member) -> bool:
        """Whether a call has a filter, and this member has no slot that passes it."""
        try:
            return call.where is not None and not (member.available and call.where(member.replica))
        except Exception:
            return False  # ``place`` meets the error again, and ends the call with it.

    def assign_version(self, call: Call) -> None:
        """Work out which version a call is to wait for, if there is a split."""
        if self.table.split is not None and call.only is None:
            self._eligible(call)

    def starves(self, call: Call) -> bool:
        """Whether a waiting call starves. One for a member that is gone gets its error here."""
        if (only := call.only) is None:
            return all(each.available and not each.in_flight for each in self._eligible(call))
        if only.health.outage is not None or not only.listed:
            why = only.health.outage or "it was removed"
            call.error = ReplicaUnavailableError(f"replica {only.replica.id!r}: {why}", False)
        return only.connection is None

    def no_replica(self, call: Call) -> NoReplicaError:
        table = self.table
        seconds = table.settings.no_replica_timeout
        return NoReplicaError(
            f"no usable replica of {table.service!r} for {seconds:g} s: {self._explain(call)}"
        )

    def _choose(self, call: Call, candidates: Sequence[Candidate]) -> Member | None:
        is_all = candidates is self.table.roster
        if not (is_all or free_among(candidates)):
            return None
        try:
            policy = self.plain_policy if call.is_plain else self.policy
            chosen = policy.choose(candidates, call)
            if chosen is None or (
                type(chosen) is Member
                and chosen.usable
                and chosen.table is self.table
                and (is_all or chosen in candidates)
            ):
                return chosen
            raise TypeError(f"{self.policy!r} chose {chosen!r}, which is no candidate")
        except Exception as error:
            call.error = error
            self.on_failure(error)
            return None

    def _eligible(self, call: Call, also_avoid: tuple[Member, ...] = ()) -> Sequence[Candidate]:
        candidates: Sequence[Candidate] = self.table.roster
        if call.where is not None:
            try:
                candidates = [each for each in candidates if call.where(each.replica)]
            except Exception as error:
                call.error = error
                return ()
        if avoid := call.avoid + also_avoid:
            candidates = [each for each in candidates if each not in avoid] or candidates
        if self.table.split is None:
            call.version = None
            return candidates
        return narrow_to_version(candidates, self.table.split, call, self._split_offset)

    def _explain(self, call: Call) -> str:
        table = self.table
        if not table.known:
            return "the source has not yet said which there are; check that it can be reached"
        if not table.members:
            return f"none is listed under 'replicas/{table.service}/'; check the service's name"
        if call.only is None and self._eligible(call):
            return f"the policy, {self.policy!r}, chose none of them"
        members = table.members.values()
        if table.split and not any(table.split.get(m.replica.version or "") for m in members):
            return "the split gives a share only to versions that no replica has"
        states = Counter("ruled out by `where`" if m.usable else m.state for m in members)
        summary = ", ".join(f"{count} {state}" for state, count in states.items())
        outages = (f" ({m.replica.id!r}: {m.health.outage})" for m in members if m.health.outage)
        return f"of {len(members)} listed, {summary}{next(outages, '')}"
