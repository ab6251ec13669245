"""Ranking replicas for a key, alike in every router, without looking at them all.

A key picks one of many *rings*, and a point on it. Every replica has a point of its own on each
ring, and the one that follows the key's most closely, for its weight, ranks first. So a replica
that comes or goes moves only its own keys. On one ring the replicas' arcs are very uneven; over all
the rings they even out.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import blake2b
from heapq import heappop, heappush

from .policy import Candidate

RINGS = 256

_SIZE = 2**64


def digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest())


_digest_of_name = lru_cache(maxsize=16384)(digest)


def score(key: int, name: str, weight: float) -> float:
    """A name's claim to a key. The highest wins each key with a chance in line with its weight."""
    return weight / _remoteness(_point(key, name))


def in_rank(candidates: Iterable[Candidate], key: int) -> list[Candidate]:
    """What ``Rings.free_in_rank`` gives, for candidates that have no index."""

    def remoteness(each: Candidate) -> float:
        return _remoteness(_point(key % RINGS, each.replica.id) - key) / each.weight

    return sorted(candidates, key=remoteness)


class Rings:
    """The index of some candidates. Each ring is built when a key first picks it."""

    def __init__(self, candidates: Iterable[Candidate]) -> None:
        self._candidates = candidates
        self._rings: dict[int, tuple[list[int], list[Candidate]]] = {}

    def add(self, candidate: Candidate) -> None:
        for number, (points, owners) in self._rings.items():
            point = _point(number, candidate.replica.id)
            place = bisect_left(points, point)
            points.insert(place, point)
            owners.insert(place, candidate)

    def remove(self, candidate: Candidate) -> None:
        for number, (points, owners) in self._rings.items():
            place = bisect_left(points, _point(number, candidate.replica.id))
            del points[place], owners[place]

    def free_in_rank(self, key: int, heaviest: float) -> Iterator[Candidate]:
        number = key % RINGS
        if number not in self._rings:
            by_point = {_point(number, each.replica.id): each for each in self._candidates}
            points = sorted(by_point)
            self._rings[number] = points, [by_point[point] for point in points]
        points, owners = self._rings[number]
        # A light replica is held back until no heavier one further on can outrank it.
        held: list[tuple[float, int]] = []
        start = bisect_left(points, key)
        for place in range(start - len(points), start):
            if not (each := owners[place]).available:
                continue
            if not held and each.weight == heaviest:
                yield each
                continue
            remoteness = _remoteness(points[place] - key)
            heappush(held, (remoteness / each.weight, place))
            while held and held[0][0] <= remoteness / heaviest:
                yield owners[heappop(held)[1]]
        while held:
            yield owners[heappop(held)[1]]


def _point(seed: int, name: str) -> int:
    mixed = (seed ^ _digest_of_name(name)) * 0x9E3779B97F4A7C15 % _SIZE
    return (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 % _SIZE


def _remoteness(distance: int) -> float:
    """Make a distance round a ring exponentially distributed, so that weights give fair shares."""
    return -math.log1p(-((distance % _SIZE >> 12) + 0.5) / 2**52)
