"""Policies that prefer some replicas, and leave the rest of the choice to another policy."""

from collections.abc import Sequence
from typing import final

from ..._core.arguments import check_number, check_text
from .balancing import PowerOfTwoChoices
from .candidates import Field, free_among, free_in_rank, group_among
from .hashing import digest
from .policy import Candidate, Policy, RoutingContext, check_policy

#: A call leaves the replica that it prefers once that has this many times its share of the load,
#: and this many calls more. More slack keeps more calls with their cache, and lets a hot key queue
#: for longer.
LOAD_FACTOR = 1.25
LOAD_SLACK = 4
#: Of more replicas than this, a sample shows the usual load.
SAMPLE = 16


def is_overloaded(
    each: Candidate, candidates: Sequence[Candidate], factor: float, slack: float = LOAD_SLACK
) -> bool:
    if (excess := each.load - slack) < 0:
        return False
    load = weight = 0.0
    for other in candidates[:: 1 + len(candidates) // SAMPLE]:
        load += other.load
        weight += other.weight
    return excess >= factor * load / weight * each.weight


def or_default(then: Policy | None) -> Policy:
    return PowerOfTwoChoices() if then is None else check_policy(then, "then")


def choose_free(
    policy: Policy, group: Sequence[Candidate], context: RoutingContext
) -> Candidate | None:
    chosen = policy.choose(group, context) if free_among(group) else None
    return chosen if chosen is not None and chosen.available else None


@final
class Locality:
    """Prefer replicas on this node, then those in this zone, then any, as each group fills up.

    Args:
        then: Chooses within a group. By default :class:`PowerOfTwoChoices`.
    """

    def __init__(
        self, *, node: str | None = None, zone: str | None = None, then: Policy | None = None
    ) -> None:
        places: list[tuple[Field, str | None]] = [("node", node), ("zone", zone)]
        self._places = [(f, check_text(name, f)) for f, name in places if name is not None]
        self._then = or_default(then)

    def choose(self, candidates: Sequence[Candidate], context: RoutingContext) -> Candidate | None:
        for field, name in self._places:
            if chosen := choose_free(self._then, group_among(candidates, field, name), context):
                return chosen
        return self._then.choose(candidates, context)


@final
class ModelAffinity:
    """Prefer replicas that list the call's ``model``, and spill over when those are full.

    Args:
        then: Chooses among them, or among all. By default :class:`PowerOfTwoChoices`.
    """

    def __init__(self, *, then: Policy | None = None) -> None:
        self._then = or_default(then)

    def choose(self, candidates: Sequence[Candidate], context: RoutingContext) -> Candidate | None:
        if context.model is not None:
            holders = group_among(candidates, "models", context.model)
            if holders and (chosen := choose_free(self._then, holders, context)):
                return chosen
        return self._then.choose(candidates, context)


@final
class ConsistentHash:
    """Send calls with the same ``key`` to the same replica, unless it has more than its share.

    Every router ranks the replicas for a key alike, so a replica that comes or goes moves only its
    own keys.

    Args:
        load_factor: A call goes to the next in rank while a replica is full, or holds this many
            times its share of the load and four calls more. With ``math.inf``, only when full.
        then: Chooses for calls without a key. By default :class:`PowerOfTwoChoices`.
    """

    def __init__(self, *, load_factor: float = LOAD_FACTOR, then: Policy | None = None) -> None:
        self._load_factor = check_number(load_factor, "load_factor", 1)
        self._then = or_default(then)

    def choose(self, candidates: Sequence[Candidate], context: RoutingContext) -> Candidate | None:
        if context.key is None:
            return self._then.choose(candidates, context)
        return choose_by_key(candidates, context.key, self._load_factor, LOAD_SLACK)


def choose_by_key(
    candidates: Sequence[Candidate], key: str, factor: float, slack: float
) -> Candidate | None:
    """The first in the key's rank that is not overloaded, or else the first."""
    first = None
    for each in free_in_rank(candidates, digest(key)):
        if not is_overloaded(each, candidates, factor, slack):
            return each
        first = first or each
    return first
