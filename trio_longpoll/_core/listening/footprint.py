"""Which keys a long commit changes."""

from bisect import bisect_left
from collections.abc import Collection, Iterable
from itertools import chain

from ..tasks.slices import Steps, slices_of
from .topics import Name


class Footprint:
    """The keys of a long commit in progress, to tell who could see it half done.

    ``changed`` and ``removed`` must be quick to search, as mappings and sets are. A reset concerns
    ``everything``, whatever its keys.
    """

    def __init__(
        self, changed: Collection[str], removed: Collection[str], *, everything: bool = False
    ) -> None:
        self._changed = changed
        self._removed = removed
        self._everything = everything
        self._sorted_slices: list[list[str]] | None = None
        self._prefixes: dict[str, bool] = {}

    def index(self) -> Steps[None]:
        """Get ready to answer for prefixes. Until then, every prefix counts as overlapping."""
        ordered = []
        for part in slices_of(() if self._everything else chain(self._changed, self._removed)):
            ordered.append(sorted(part))
            if not len(ordered) % 8:  # Sorting a slice is quick, so pause less often.
                yield
        self._sorted_slices = ordered

    def has_any(self, keys: Iterable[str]) -> bool:
        return self._everything or any(key in self._changed or key in self._removed for key in keys)

    def overlaps(self, names: Iterable[Name]) -> bool:
        return self._everything or any(
            self._has_prefix(text) if is_prefix else text in self._changed or text in self._removed
            for text, is_prefix in names
        )

    def _has_prefix(self, prefix: str) -> bool:
        if self._sorted_slices is None:
            return True
        if prefix not in self._prefixes:
            self._prefixes[prefix] = any(
                (index := bisect_left(keys, prefix)) < len(keys) and keys[index].startswith(prefix)
                for keys in self._sorted_slices
            )
        return self._prefixes[prefix]
