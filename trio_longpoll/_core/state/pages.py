"""The state in pages, which first syncs share.

A first sync holds every key under a prefix. If each caller's were built anew, a fleet that starts
together would cost the size of the state times the size of the fleet. So a first sync is a list of
*pages*, each a fixed copy of a few hundred neighbouring keys. A page, with its JSON, is used again
until one of its own keys changes. Every first sync is thus exact and current, and costs only the
pages that changed since the one before.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from weakref import WeakValueDictionary

from ..tasks.slices import slices_of
from .batch import Update
from .sorted_keys import SortedKeys


class Page:
    """Some keys, at least one, with their updates as they were when it was made."""

    __slots__ = ("__weakref__", "encoded", "keys", "updates")

    def __init__(self, keys: list[str], updates: Mapping[str, Update]) -> None:
        self.keys = keys
        self.updates = list(map(updates.__getitem__, keys))
        #: The page as JSON, left here by the first who sends it.
        self.encoded: list[bytes] | None = None


class PagedUpdates(Mapping[str, Update]):
    """A batch's ``changed`` that is made of pages, with no key in two of them."""

    __slots__ = ("_by_key", "_length", "pages")

    def __init__(self, pages: list[Page]) -> None:
        self.pages = pages
        self._length = sum(len(page.keys) for page in pages)
        self._by_key: dict[str, Update] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(page.keys for page in self.pages)

    def __getitem__(self, key: str) -> Update:
        if self._by_key is None:
            updates = chain.from_iterable(page.updates for page in self.pages)
            self._by_key = dict(zip(self, updates, strict=True))
        return self._by_key[key]


class PageCache:
    """The pages that are still current, by the floor of their run in the sorted keys."""

    def __init__(
        self, keys: SortedKeys, updates: Mapping[str, Update], removed: Collection[str]
    ) -> None:
        self._keys = keys
        self._updates = updates
        self._removed = removed
        self._whole: dict[str, Page] = {}
        # Callers can name any number of prefixes that end within a run. So the page of such a
        # prefix lasts only while someone is sending it.
        self._partial: dict[str, WeakValueDictionary[str, Page]] = {}

    def of(self, changed: Mapping[str, Update], prefixes: Iterable[str]) -> PagedUpdates:
        """Some updates, and every key under some prefixes, each key once."""
        outermost: list[str] = []
        for prefix in sorted(prefixes):  # Each comes just before the ones that it covers.
            if not outermost or not prefix.startswith(outermost[-1]):
                outermost.append(prefix)

        def is_covered(key: str) -> bool:
            index = bisect_right(outermost, key)
            return index > 0 and key.startswith(outermost[index - 1])

        others = {key: update for key, update in changed.items() if not is_covered(key)}
        return PagedUpdates(list(chain(pages_of(others), *map(self._under, outermost))))

    def _under(self, prefix: str) -> Iterator[Page]:
        for floor, keys, is_whole_run in self._keys.spans_under(prefix):
            if is_whole_run and floor in self._whole:
                yield self._whole[floor]
            elif live := [k for k in keys if k not in self._removed] if self._removed else keys:
                page = self._partial[floor].get(prefix) if floor in self._partial else None
                # Keys under another prefix may have split the run since that page was made.
                if page is None or page.keys != live:
                    page = Page(live.copy(), self._updates)
                if is_whole_run:
                    self._whole[floor] = page
                else:
                    self._partial.setdefault(floor, WeakValueDictionary())[prefix] = page
                yield page

    def invalidate(self, keys: Iterable[str]) -> None:
        """Drop the pages of keys that are about to change."""
        for key in keys:
            floor = self._keys.floor_of(key)
            self._whole.pop(floor, None)
            if (partial := self._partial.get(floor)) is not None:
                for prefix in [prefix for prefix in partial if key.startswith(prefix)]:
                    partial.pop(prefix, None)
                if not partial:
                    del self._partial[floor]


def pages_of(changed: Mapping[str, Update]) -> Iterable[Page]:
    """The shared pages of a batch's ``changed``, or new ones if it has none."""
    if type(changed) is PagedUpdates:
        return changed.pages
    return (Page(keys, changed) for keys in slices_of(changed))
