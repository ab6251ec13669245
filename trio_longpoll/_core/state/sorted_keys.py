"""Keys in order, so that a prefix is found without a look at the others."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import chain
from typing import NamedTuple

from ..tasks.slices import Steps, slices_of

RUN_LENGTH = 512


class Span(NamedTuple):
    """The keys of one run that are under some prefix. Whoever keeps them must copy them."""

    floor: str
    keys: list[str]
    is_whole_run: bool


class SortedKeys:
    """A sorted set of strings, kept in short runs so that an insertion moves little memory."""

    def __init__(self) -> None:
        self._runs: list[list[str]] = [[]]
        # No key of run i is below _floors[i], and every key of the run before it is.
        self._floors = [""]

    def floor_of(self, key: str) -> str:
        """The floor of the run in which a key belongs. It serves as the name of that run."""
        return self._floors[bisect_right(self._floors, key) - 1]

    def add(self, keys: Iterable[str]) -> None:
        """Add keys that are not in the set."""
        ordered = sorted(keys)
        floors = self._floors
        start = 0
        while start < len(ordered):
            index = bisect_right(floors, ordered[start]) - 1
            is_last = index + 1 == len(floors)
            end = len(ordered) if is_last else bisect_left(ordered, floors[index + 1], start)
            self._add_to_run(index, ordered[start:end])
            start = end

    def remove(self, key: str) -> None:
        """Remove a key that is in the set."""
        index = bisect_right(self._floors, key) - 1
        run = self._runs[index]
        del run[bisect_left(run, key)]
        if index and not run:
            del self._runs[index], self._floors[index]

    def first_from(self, bound: str) -> str | None:
        """The least key that is not below a bound."""
        for index in range(bisect_right(self._floors, bound) - 1, len(self._runs)):
            run = self._runs[index]
            if (place := bisect_left(run, bound)) < len(run):
                return run[place]
        return None

    def under(self, prefix: str) -> Iterator[str]:
        return chain.from_iterable(span.keys.copy() for span in self.spans_under(prefix))

    def spans_under(self, prefix: str) -> Iterator[Span]:
        for index in range(bisect_right(self._floors, prefix) - 1, len(self._runs)):
            run = self._runs[index]
            start = bisect_left(run, prefix)
            end = len(run)
            if run and not run[-1].startswith(prefix):
                end = bisect_left(run, True, start, key=lambda key: not key.startswith(prefix))
            is_whole_run = end - start == len(run)
            yield Span(self._floors[index], run if is_whole_run else run[start:end], is_whole_run)
            if end < len(run):
                return

    def sample(self, prefix: str) -> list[str]:
        """The first key of each run that begins under a prefix."""
        keys = []
        for index in range(bisect_left(self._floors, prefix), len(self._runs)):
            if not self._floors[index].startswith(prefix):
                break
            keys += self._runs[index][:1]
        return keys

    def _add_to_run(self, index: int, ordered: list[str]) -> None:
        run = self._runs[index]
        if not run or run[-1] < ordered[0]:  # A whole state comes in order, and is appended.
            run += ordered
        else:
            for key in ordered:
                insort(run, key)
        if len(run) > 2 * RUN_LENGTH:
            rest = [run[at : at + RUN_LENGTH] for at in range(RUN_LENGTH, len(run), RUN_LENGTH)]
            self._runs[index + 1 : index + 1] = rest
            self._floors[index + 1 : index + 1] = [each[0] for each in rest]
            del run[RUN_LENGTH:]


def sort_steps(keys: Iterable[str]) -> Steps[list[str]]:
    """Like ``sorted``, in slices. One slice of keys or fewer takes no pause."""
    runs: list[list[str]] = []
    for part in slices_of(keys):
        if runs:
            yield
        runs.append(sorted(part))
    if len(runs) <= 1:
        return runs[0] if runs else []
    ordered: list[str] = []
    for part in slices_of(merge(*runs)):
        yield
        ordered += part
    return ordered
