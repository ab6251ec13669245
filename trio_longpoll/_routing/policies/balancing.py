"""Policies that spread calls over whichever candidates they are given."""

from collections.abc import Sequence
from math import floor, inf
from random import choices, random
from typing import Any, final

from .candidates import CandidateSet, free_among, heaviest_among
from .policy import Candidate, RoutingContext

#: Up to this many free replicas are all compared. Of so few, a sample of two too often holds only
#: bad choices, and looking at all costs little more.
FEW = 5
#: Quick draws, before a weighted pick takes the slow way.
DRAWS = 16
#: The most subsets of the replicas for which a round robin keeps its place.
KEPT_SUBSETS = 1024


def _draw(free: Sequence[Candidate], heaviest: float) -> Candidate:
    """Draw by weight. Rejecting in proportion to the heaviest takes constant time."""
    tries = DRAWS
    while tries:
        drawn = free[floor(random() * len(free))]
        if drawn.weight == heaviest or random() * heaviest < drawn.weight:
            return drawn
        tries -= 1
    return choices(free, [each.weight for each in free])[0]


@final
class PowerOfTwoChoices:
    """Draw free replicas by weight, and take the one where a call should wait least.

    That is the one with the least load for its weight, but a replica that has proved several times
    slower than the others counts as that many times more loaded. It stops at an idle one, or else
    at the third. Of five or fewer, it compares all.
    """

    def choose(self, candidates: Sequence[Candidate], context: RoutingContext) -> Candidate | None:
        if type(candidates) is CandidateSet:
            best: Candidate | None = least_loaded(candidates.free, candidates.heaviest)
            return best
        # Only a router's own candidates know their speed, and a policy may be shown others.
        free = [
            each if hasattr(each, "backlog") else _Plain(each) for each in free_among(candidates)
        ]
        chosen = least_loaded(free, heaviest_among(candidates))
        return chosen.candidate if type(chosen) is _Plain else chosen


class _Plain:
    def __init__(self, candidate: Candidate) -> None:
        self.candidate, self.weight = candidate, candidate.weight

    def backlog(self) -> float:
        return self.candidate.load


def least_loaded(free: Sequence[Any], heaviest: float) -> Any:
    """What :class:`PowerOfTwoChoices` does with the free candidates."""
    best, least, count = None, inf, len(free)
    if count <= FEW:
        tied = 0.0
        for each in free:
            if (wait := each.backlog() / each.weight) < least:
                best, least, tied = each, wait, each.weight
            elif wait == least and random() * (tied := tied + each.weight) < each.weight:
                best = each
        return best
    # Three draws, not two. If a tenth of the replicas are slow, two draws are both slow for one
    # call in a hundred, which is enough to spoil the 99th percentile.
    for _ in 1, 2, 3:
        each = free[floor(random() * count)]
        if each.weight < heaviest and random() * heaviest >= each.weight:
            each = _draw(free, heaviest)
        if not (wait := each.backlog() / each.weight):
            return each
        if wait < least:
            best, least = each, wait
    return best


@final
class PeakEWMA:
    """Draw two free replicas by weight, and take the lower product of peak latency and load.

    It leaves a replica after one slow reply, and tries it again as the memory of that fades.
    """

    def choose(self, candidates: Sequence[Candidate], context: RoutingContext) -> Candidate | None:
        shortlist = free = free_among(candidates)
        if len(free) > FEW:
            heaviest = heaviest_among(candidates)
            shortlist = _draw(free, heaviest), _draw(free, heaviest)
        peaks = [each.peak_latency for each in shortlist]
        # An unknown replica must be tried, but not flooded: it counts as the best of the others.
        unknown = min(filter(None, peaks), default=1.0)

        def cost(pair: tuple[Candidate, float | None]) -> tuple[float, float]:
            each, peak = pair
            seconds = unknown if peak is None else peak + 1e-9
            return seconds * (each.load + 1) / each.weight, random()

        return min(zip(shortlist, peaks, strict=True), key=cost)[0] if free else None


@final
class RandomChoice:
    """Draw one free replica, by weight."""

    def choose(self, candidates: Sequence[Candidate], context: RoutingContext) -> Candidate | None:
        free = free_among(candidates)
        return _draw(free, heaviest_among(candidates)) if free else None


@final
class RoundRobin:
    """Take the replicas in turn, passing over full ones. Lighter ones sit out some rounds.

    It keeps its place apart for each set of candidates, such as the holders of each model.
    """

    def __init__(self) -> None:
        self._turns: dict[object, int] = {}
        self._subsets = 0

    def choose(self, candidates: Sequence[Candidate], context: RoutingContext) -> Candidate | None:
        key: object
        if type(candidates) is CandidateSet:
            turns, key = candidates.turns, self
        else:
            turns, key = self._turns, hash(tuple(each.replica.id for each in candidates))
        if key not in turns:  # Subsets that are each seen once must not all begin at their first.
            turns[key], self._subsets = self._subsets - 1, self._subsets + 1
        # Taken out and put back, so that the first is the one that has gone unused for longest.
        chosen, turns[key] = _next_in_turn(candidates, turns.pop(key))
        if len(turns) > KEPT_SUBSETS:
            del turns[next(iter(turns))]
        return chosen


def _next_in_turn(candidates: Sequence[Candidate], turn: int) -> tuple[Candidate | None, int]:
    heaviest = heaviest_among(candidates)
    for _ in range(len(candidates)):
        turn += 1
        lap, place = divmod(turn, len(candidates))
        each = candidates[place]
        share = each.weight / heaviest
        if each.available and int((lap + 1) * share) > int(lap * share):
            return each, turn
    # A whole lap sat out, so the heaviest are full. The others share their calls.
    free = free_among(candidates)
    return _draw(free, heaviest) if free else None, turn
