"""The values that followers have accepted, so that a cache can give them back after a restart."""

from collections.abc import Callable, Container, Iterator
from typing import Any


class LastGood:
    """For each key, the last value that each kind of reader could use.

    The state has only a key's newest value, which may not fit a reader's type, or which a reset may
    have taken. A running program keeps the one before in memory. This is that memory, in a form
    that can be saved. Readers are told apart by name, since what one accepts may not fit another.
    """

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        #: By key and then by reader, the most recent last.
        self._values: dict[str, dict[str, Any]] = {}

    def __iter__(self) -> Iterator[tuple[str, str, Any]]:
        """Each key, reader and value, in an order in which ``remember`` can restore them."""
        for key, readers in self._values.items():
            for reader, value in readers.items():
                yield key, reader, value

    def remember(self, key: str, reader: str, value: Any) -> None:
        readers = self._values.setdefault(key, {})
        readers.pop(reader, None)
        readers[reader] = value
        self._on_change()

    def recall(self, key: str) -> list[Any]:
        """A key's values, the most recent first. They are any reader's, as types get renamed."""
        return list(reversed(self._values.get(key, {}).values()))

    def discard(self, key: str, reader: str) -> None:
        self._values.get(key, {}).pop(reader, None)

    def forget(self, keys: Container[str]) -> None:
        for key in [each for each in self._values if each in keys]:
            del self._values[key]
