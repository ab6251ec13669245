"""Affinity by the start of a request's text, for replicas that cache what they have read.

The text is cut into blocks, and each block is known by a hash of all the text up to its end. For
each such hash the policy remembers which replicas it was sent to. It keeps no text.

A text that goes on from the whole of an earlier one is the next turn of a conversation, and stays
with it. One that only shares a start with others, such as a system prompt, is a new conversation.
If those all went where that start is cached, the other replicas would never get any.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import final

from .affinity import LOAD_FACTOR, choose_free, is_overloaded, or_default
from .candidates import named_among
from .policy import Candidate, Policy, RoutingContext

#: Blocks are this many characters long, or the text before them divided by this if that is more. So
#: a megabyte has fewer than 300.
BLOCK = 32
KEPT_BLOCKS = 65_536
KEPT_HOLDERS = 16
#: A common start that is less than this share of the text, such as a greeting, saves too little.
LEAST_MATCH = 1 / 8
#: A start that this many new texts have gone on from is shared out among the replicas.
POPULAR = 6


@final
class PrefixAffinity:
    """Prefer the replica that was sent the longest start of the call's ``prefix``.

    A replica with well over its share of the load is passed over, so a hot prefix spreads to more
    of them, and so does a start that many conversations share. The memory is bounded, and forgets
    what has gone unused for longest.

    Args:
        then: Chooses among equally good replicas, and for calls with no prefix or a new one. By
            default :class:`PowerOfTwoChoices`.
    """

    def __init__(self, then: Policy | None = None) -> None:
        self._then = or_default(then)
        self._holders: OrderedDict[int, tuple[str, ...]] = OrderedDict()
        #: For a block, how many characters after it earlier texts have ended.
        self._tails: dict[int, dict[int, None]] = {}
        #: And how many new texts have had no more than it in common with earlier ones.
        self._forks: dict[int, int] = {}
        #: The recent calls that each replica was given for its weight, and the sum of those.
        self._given: dict[str, float] = {}
        self._all_given = 0.0

    def choose(self, candidates: Sequence[Candidate], context: RoutingContext) -> Candidate | None:
        if not (text := context.prefix):
            return self._then.choose(candidates, context)
        blocks = _blocks(text, context.model)
        chosen = self._choose_holder(candidates, context, text, blocks)
        chosen = chosen or self._then.choose(candidates, context)
        if chosen is not None and chosen.available:
            self._remember(text, blocks, chosen, len(candidates))
        return chosen

    def _choose_holder(
        self,
        candidates: Sequence[Candidate],
        context: RoutingContext,
        text: str,
        blocks: dict[int, int],
    ) -> Candidate | None:
        tried: tuple[str, ...] = ()
        had_enough = False
        for holders, is_popular in self._matches(text, blocks):
            if holders != tried:
                group, tried = named_among(candidates, holders), holders
                fit = [each for each in group if not is_overloaded(each, candidates, LOAD_FACTOR)]
                if is_popular:
                    fit = [each for each in fit if not self._has_had_enough(each, candidates)]
                    had_enough = True
                if chosen := choose_free(self._then, fit, context):
                    return chosen
        for _ in range(KEPT_HOLDERS * had_enough):
            chosen = self._then.choose(candidates, context)
            if chosen is None or not self._has_had_enough(chosen, candidates):
                return chosen
        return None

    def _matches(self, text: str, blocks: dict[int, int]) -> Iterator[tuple[tuple[str, ...], bool]]:
        """Who has each start of a text, longest first, and whether that start is popular."""
        is_longest, is_popular = True, False
        for block, end in reversed(blocks.items()):
            if is_longest:
                for length in sorted(self._tails.get(block, ()), reverse=True):
                    whole = hash((block, text[end : end + length]))
                    if whole in self._holders and end + length >= LEAST_MATCH * len(text):
                        yield self._holders[whole], False
            if end < LEAST_MATCH * len(text):
                return
            if block in self._holders:
                forks = self._forks[block] = self._forks.get(block, 0) + is_longest
                is_longest, is_popular = False, is_popular or forks >= POPULAR
                yield self._holders[block], is_popular

    def _has_had_enough(self, each: Candidate, candidates: Sequence[Candidate]) -> bool:
        usual = self._all_given / len(candidates)
        return self._given.get(each.replica.id, 0) > LOAD_FACTOR * usual

    def _remember(
        self, text: str, blocks: dict[int, int], chosen: Candidate, replicas: int
    ) -> None:
        memory, id = self._holders, chosen.replica.id
        last, end = next(reversed(blocks.items()))
        tails = self._tails.setdefault(last, {})
        tails[len(text) - end] = None
        if len(tails) > 8 * KEPT_HOLDERS:
            del tails[next(iter(tails))]
        # In this order, the end of a text is forgotten before its start.
        for block in (hash((last, text[end:])), *reversed(blocks)):
            holders = memory.pop(block, ())
            memory[block] = holders if id in holders else (*holders[1 - KEPT_HOLDERS :], id)
        while len(memory) > KEPT_BLOCKS:
            self._tails.pop(forgotten := memory.popitem(last=False)[0], None)
            self._forks.pop(forgotten, None)

        self._given[id] = self._given.get(id, 0) + 1 / chosen.weight
        self._all_given += 1 / chosen.weight
        if self._all_given * chosen.weight > 8 * KEPT_HOLDERS * replicas:
            self._given = {k: v / 2 for k, v in self._given.items() if v * chosen.weight > 1}
            self._all_given = sum(self._given.values())


def _blocks(text: str, model: str | None) -> dict[int, int]:
    """The hash of the empty start and of each whole block, with its end.

    The model is hashed too, since one model's cache is of no use to another.
    """
    start, so_far = 0, hash(model)
    blocks = {so_far: 0}
    while (end := start + max(BLOCK, start // BLOCK)) <= len(text):
        so_far = hash((so_far, text[start:end]))
        blocks[so_far], start = end, end
    return blocks
