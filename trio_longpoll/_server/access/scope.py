"""The keys that a list in a grant covers.

Keys are paths, and an entry ends where a segment does: ``_services/llm`` covers that key and the
keys under ``_services/llm/``, but not ``_services/llm-prod``. An entry that ends in ``/`` or ``*``
is a plain prefix, and so is the empty one.
"""

from collections.abc import Iterable, Iterator
from typing import Self

import attrs

from ..._core.listening.topics import Name, names_of


@attrs.frozen
class Scope:
    """Some whole keys and some prefixes, in order. None of them covers another."""

    keys: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()

    @classmethod
    def parse(cls, entries: Iterable[str]) -> Self:
        keys, prefixes = set(), set()
        for entry in entries:
            if not entry or entry.endswith(("/", "*")):
                prefixes.add(entry.removesuffix("*"))
            else:
                keys.add(entry)
                prefixes.add(entry + "/")
        widest: list[str] = []
        for prefix in sorted(prefixes):
            if not widest or not prefix.startswith(widest[-1]):
                widest.append(prefix)
        covered = tuple(widest)
        return cls(tuple(key for key in sorted(keys) if not key.startswith(covered)), covered)

    def __bool__(self) -> bool:
        return bool(self.keys or self.prefixes)

    def names(self) -> list[Name]:
        return names_of(self.keys, self.prefixes)

    def entries(self) -> Iterator[str]:
        """How a grant would list it."""
        for prefix in self.prefixes:
            if prefix.removesuffix("/") in self.keys:
                yield prefix.removesuffix("/")
            else:
                yield prefix if not prefix or prefix.endswith("/") else prefix + "*"

    def has_key(self, key: str) -> bool:
        return key.startswith(self.prefixes) or key in self.keys

    def has_prefix(self, prefix: str) -> bool:
        """Whether it has every key that starts so."""
        return prefix.startswith(self.prefixes)

    def includes(self, other: "Scope") -> bool:
        return all(map(self.has_key, other.keys)) and all(map(self.has_prefix, other.prefixes))

    def under(self, prefixes: tuple[str, ...]) -> "Scope":
        """The part of it that is under some prefixes, none of which covers another."""
        inside = (each for each in self.prefixes if each.startswith(prefixes))
        return Scope(
            tuple(key for key in self.keys if key.startswith(prefixes)),
            tuple(sorted({*inside, *filter(self.has_prefix, prefixes)})),
        )


ALL = Scope(prefixes=("",))
NOTHING = Scope()
