"""Finding a call its pool and its replica, or the reason why there is none.

A call *starves* while waiting cannot be expected to help it: no replica that it may use is usable,
or the policy turns them all down although they are idle. Starving has a time limit; waiting for a
busy replica has none.
"""

import random
from collections import Counter
from collections.abc import Callable, Sequence

import attrs

from ..errors import NoReplicaError, ReplicaUnavailableError
from ..policies.balancing import least_loaded
from ..policies.candidates import free_among
from ..policies.hashing import digest, score
from ..policies.policy import Candidate, Policy
from ..replicas.history import History
from ..replicas.member import Member
from ..replicas.pool import Pool
from ..replicas.table import Table
from .call import Call

#: Multiples of this spread more evenly than random draws, so even a few calls keep a split.
_GOLDEN_RATIO = 0.6180339887498949

#: How well a pool suits a call, the best first.
GOOD, AVOIDED, UNHEALTHY, EMPTY = range(4)


@attrs.define(eq=False)
class Placement:
    """The policy, and all that narrows its choice."""

    table: Table
    policy: Policy
    #: Whether ``policy`` comes down to :class:`PowerOfTwoChoices` for a call with no preferences.
    is_default: bool
    #: Told of an exception from the policy.
    on_failure: Callable[[Exception], object]
    #: Where this router starts in a split. It is random, so that routers which start together do
    #: not all send their first calls to the same version.
    _split_offset: float = attrs.Factory(random.random)

    def pool_of(self, call: Call) -> Pool:
        """The pool that a call waits for.

        Under a split, its version follows from the call alone, and not from who has a free slot. So
        a fast version cannot take over the calls of a slow one. A version with nothing to offer
        gives its share to the others.
        """
        table, spec = self.table, call.spec
        model = spec.model if spec.needs_model else None
        if table.split is None or spec.only is not None:
            return table.pool(model, None)
        pools = {name: table.pool(model, name) for name, share in table.split.items() if share}
        ranks = {name: self._eligible(call, pool)[0] for name, pool in pools.items()}
        best = min(ranks.values())
        shares = {name: table.split[name] for name in pools if ranks[name] == best}
        if spec.key is not None:
            # Hashed apart from the choice of a replica, which could share a name with a version.
            key = digest(f"version of {spec.key}")
            return pools[max(shares, key=lambda name: score(key, name, shares[name]))]
        point = (self._split_offset + call.number * _GOLDEN_RATIO) % 1 * sum(shares.values())
        for name in shares:
            if (point := point - shares[name]) < 0:
                break
        return pools[name]

    def choose(self, call: Call, pool: Pool) -> Member | None:
        """A member with a free slot. With None the call has to wait, or has been given an error."""
        candidates: Sequence[Candidate] = pool.candidates
        member: Member | None
        if call.is_plain:
            if not pool.candidates.free:
                return None
            if self.is_default:
                member = least_loaded(pool.candidates.free, pool.candidates.heaviest)
            else:
                member = self._ask(self.policy, call, candidates)
        elif (only := call.spec.only) is not None:
            return only if only.reachable and only.available else None
        elif not (pool.healthy.free or pool.unhealthy.free):
            return None
        elif call.spec.where is None and not (call.tried or call.avoid):
            member = self._ask(self.policy, call, candidates) if pool.candidates.free else None
        else:
            candidates = self._eligible(call, pool)[1]
            if call.tried and free_among(others := [c for c in candidates if c not in call.tried]):
                candidates = others
            member = self._ask(self.policy, call, candidates) if free_among(candidates) else None
        # A key, a prefix or a locality would keep its calls on a failing replica. No other would
        # then get the chance to do better with them, which is what shows whose fault it is.
        run = member and member.health.run
        if run and run.wants_second_opinion and call.spec.tenant in run.tenants:
            run.wants_second_opinion = False
            if free_among(others := [each for each in candidates if each is not member]):
                return self._ask(self.policy, call, others) or member
        return member

    def choose_other(self, call: Call, member: Member) -> tuple[Member, Pool] | None:
        """A healthy member that has a free slot, for a call that is on this one now."""
        avoid, call.avoid = call.avoid, (*call.avoid, member)
        rank, candidates = self._eligible(call, pool := self.pool_of(call))
        is_worth_asking = rank == GOOD and free_among(candidates)
        other = self._ask(self.policy, call, candidates) if is_worth_asking else None
        call.avoid, call.error = avoid, None  # Its present attempt can still answer.
        return None if other is None else (other, pool)

    def has_other(self, call: Call, member: Member) -> bool:
        """Like ``choose_other``, but a busy one counts."""
        avoid, call.avoid = call.avoid, (*call.avoid, member)
        rank, _ = self._eligible(call, self.pool_of(call))
        call.avoid, call.error = avoid, None
        return rank == GOOD

    def history_for(self, call: Call, member: Member, pool: Pool) -> History:
        """Where an attempt is compared with others. A preference or a filter can narrow that."""
        table, spec = self.table, call.spec
        if not spec.needs_model and spec.model in table.models:
            return table.pool(spec.model, pool.version).history
        if spec.where is not None and len(member.models) == 1:
            return table.pool(member.models[0], pool.version).history
        return pool.history

    def rules_out(self, call: Call, member: Member) -> bool:
        """Whether a call's filter turns down this member."""
        try:
            return call.spec.where is not None and not call.spec.where(member.replica)
        except Exception:
            return False  # ``choose`` meets the error again, and ends the call with it.

    def starves(self, call: Call, pool: Pool) -> bool:
        """Whether a waiting call starves. One for a member that is gone gets its error here."""
        if (only := call.spec.only) is None:
            return all(c.available and not c.in_flight for c in self._eligible(call, pool)[1])
        if only.health.outage is not None or not only.listed:
            why = only.health.outage or "it was removed"
            call.error = ReplicaUnavailableError(f"replica {only.replica.id!r}: {why}", False)
        return only.connection is None

    def no_replica(self, call: Call | None = None) -> NoReplicaError:
        table = self.table
        cause, detail = self._explain(call)
        error = NoReplicaError(
            f"no usable replica of {table.service!r} for {table.settings.no_replica_timeout:g} s: "
            f"{cause}{detail}"
        )
        error.cause = cause
        return error

    def _ask(self, policy: Policy, call: Call, candidates: Sequence[Candidate]) -> Member | None:
        try:
            chosen = policy.choose(candidates, call.spec)
            if chosen is None:
                return None
            if type(chosen) is not Member or chosen not in candidates:
                raise TypeError(f"{self.policy!r} chose {chosen!r}, which is no candidate")
            return chosen if chosen.slots.taken < chosen.slots.limit else None
        except Exception as error:
            call.error = error
            self.on_failure(error)
            return None

    def _eligible(self, call: Call, pool: Pool) -> tuple[int, Sequence[Candidate]]:
        """The best members of a pool that a call may use, and how good those are."""
        where = call.spec.where
        for rank, members in (GOOD, pool.healthy), (UNHEALTHY, pool.unhealthy):
            try:
                found = members if where is None else [c for c in members if where(c.replica)]
            except Exception as error:
                call.error = error
                break
            if call.avoid and (others := [each for each in found if each not in call.avoid]):
                return rank, others
            if found:
                return max(rank, AVOIDED) if call.avoid else rank, found
        return EMPTY, ()

    def _explain(self, call: Call | None) -> tuple[str, str]:
        """The cause, in words that name no replica and so are fit for any caller; and the rest."""
        table = self.table
        if call is None or table.snapshot_id is None:
            return "the source has not yet said which there are", "; check that it can be reached"
        if not table.members:
            for id, problem in table.malformed.items():
                return "every record is malformed", f" ({id!r}: {problem})"
            return "none is listed", f" under 'replicas/{table.service}/'; check the service's name"
        pool, split = self.pool_of(call), table.split
        if call.spec.only is None and self._eligible(call, pool)[1]:
            return "the policy chose none of them", f" ({self.policy!r})"
        members = [m for m in table.members.values() if Pool(pool.model).admits(m)]
        if not members:
            return "none has the model", f" {call.spec.model!r}"
        if split and not any(split.get(m.replica.version or "") for m in members):
            return "the split gives a share only to versions that no replica has", ""
        states = Counter("ruled out by `where`" if m.pools else m.state for m in members)
        summary = ", ".join(f"{count} {state}" for state, count in states.items())
        outages = (f" ({m.replica.id!r}: {m.health.outage})" for m in members if m.health.outage)
        return f"of {len(members)} listed, {summary}", next(outages, "")
