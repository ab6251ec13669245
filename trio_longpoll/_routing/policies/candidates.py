"""The usable replicas, kept so that neither a call nor a change has to scan them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeAlias, overload

from .hashing import Rings, in_rank
from .policy import Candidate

Field: TypeAlias = Literal["node", "zone", "models"]


class Bag:
    """A set with random access: a list whose gaps are filled from its end."""

    __slots__ = ("items", "places")

    def __init__(self) -> None:
        self.items: list[Candidate] = []
        self.places: dict[Candidate, int] = {}

    def add(self, item: Candidate) -> None:
        if item not in self.places:
            self.places[item] = len(self.items)
            self.items.append(item)

    def discard(self, item: Candidate) -> None:
        if (place := self.places.pop(item, None)) is not None:
            last = self.items.pop()
            if last is not item:
                self.items[place] = last
                self.places[last] = place


class CandidateSet(Sequence[Candidate]):
    """The live sequence that policies are given. Records and weights must not change in it."""

    __slots__ = (
        "_all",
        "_free",
        "_groups",
        "_weights",
        "by_id",
        "free",
        "heaviest",
        "rings",
        "turns",
    )

    def __init__(self) -> None:
        self._all = Bag()
        self._free = Bag()
        self._groups: dict[Field, dict[str, CandidateSet]] = {}
        self._weights: Counter[float] = Counter()
        self.free = self._free.items
        self.by_id: dict[str, Candidate] = {}
        self.rings = Rings(self._all.items)
        self.heaviest = 0.0
        #: Where each round robin that is shown these candidates has got to among them.
        self.turns: dict[object, int] = {}

    def __repr__(self) -> str:
        return repr(self._all.items)

    def __len__(self) -> int:
        return len(self._all.items)

    def __iter__(self) -> Iterator[Candidate]:
        return iter(self._all.items)

    def __contains__(self, candidate: object) -> bool:
        return candidate in self._all.places

    @overload
    def __getitem__(self, index: int) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Candidate]: ...
    def __getitem__(self, index: int | slice) -> Candidate | Sequence[Candidate]:
        return self._all.items[index]

    def put(self, candidate: Candidate) -> None:
        """Add a candidate, or note that its ``available`` has changed."""
        if candidate not in self._all.places:
            self._all.add(candidate)
            self.by_id[candidate.replica.id] = candidate
            self.rings.add(candidate)
            self._weights[candidate.weight] += 1
            self.heaviest = max(self.heaviest, candidate.weight)
        if candidate.available:
            self._free.add(candidate)
        else:
            self._free.discard(candidate)
        for field in self._groups:
            self._put_in_groups(candidate, field)

    def remove(self, candidate: Candidate) -> None:
        self._all.discard(candidate)
        self._free.discard(candidate)
        del self.by_id[candidate.replica.id]
        self.rings.remove(candidate)
        self._weights[candidate.weight] -= 1
        if not self._weights[candidate.weight]:
            del self._weights[candidate.weight]
            if candidate.weight == self.heaviest:
                self.heaviest = max(self._weights, default=0.0)
        for field, groups in self._groups.items():
            for value in _values(candidate, field):
                groups[value].remove(candidate)
                if not groups[value]:
                    del groups[value]

    def group(self, field: Field, value: str) -> Sequence[Candidate]:
        """Those with a value in a field. A field is indexed from the first time it is asked for."""
        if field not in self._groups:
            self._groups[field] = {}
            for candidate in self:
                self._put_in_groups(candidate, field)
        return self._groups[field].get(value, ())

    def _put_in_groups(self, candidate: Candidate, field: Field) -> None:
        groups = self._groups[field]
        for value in _values(candidate, field):
            if value not in groups:
                groups[value] = CandidateSet()
            groups[value].put(candidate)


def free_among(candidates: Sequence[Candidate]) -> Sequence[Candidate]:
    if type(candidates) is CandidateSet:
        return candidates.free
    return [candidate for candidate in candidates if candidate.available]


def free_in_rank(candidates: Sequence[Candidate], key: int) -> Iterable[Candidate]:
    """Those with a free slot, in their rank for a key."""
    if type(candidates) is CandidateSet and len(candidates.free) ** 2 > len(candidates.by_id):
        return candidates.rings.free_in_rank(key, candidates.heaviest)
    return in_rank(free_among(candidates), key)


def named_among(candidates: Sequence[Candidate], ids: Sequence[str]) -> list[Candidate]:
    if type(candidates) is CandidateSet:
        return [candidates.by_id[id] for id in ids if id in candidates.by_id]
    return [candidate for candidate in candidates if candidate.replica.id in ids]


def heaviest_among(candidates: Sequence[Candidate]) -> float:
    if type(candidates) is CandidateSet:
        return candidates.heaviest
    return max((candidate.weight for candidate in candidates), default=0.0)


def group_among(candidates: Sequence[Candidate], field: Field, value: str) -> Sequence[Candidate]:
    if type(candidates) is CandidateSet:
        return candidates.group(field, value)
    return [candidate for candidate in candidates if value in _values(candidate, field)]


def _values(candidate: Candidate, field: Field) -> Iterable[str]:
    if field == "models":
        return set(candidate.replica.models)
    value = getattr(candidate.replica, field)
    return () if value is None else (value,)
