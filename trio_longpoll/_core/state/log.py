"""The order in which keys have changed, so that a recent cursor needs no look at the others."""

from collections import OrderedDict
from collections.abc import Container, Iterable
from itertools import chain, islice

from .sorted_keys import Span

#: How many keys of a prefix are taken for each step along the log, which costs more.
KEYS_A_STEP = 8


class Log:
    """Records, for each key of a change set, when it last changed and when it entered.

    The keys of a *first load*, which fills an empty change set, have no entries of their own. They
    share one position and one tick until they change.
    """

    def __init__(self) -> None:
        # The position at which each key last arrived, oldest first. On a mirror that may be later
        # than the key's own position.
        self._arrived: OrderedDict[str, int] = OrderedDict()
        self._born: dict[str, int] = {}
        self.loaded_at = 0
        self._loaded_tick = 0

    def candidates(self, position: int, prefix: str, spans: Iterable[Span]) -> list[str]:
        """Keys under a prefix, among which are all that arrived after a position.

        Either the tail of the log or the keys under the prefix, which ``spans`` has, would do.
        Walking both together costs about as much as the cheaper of the two.
        """
        tail: list[str] = []
        under: list[str] = []
        # The log does not tell which keys of the first load came after a position within it.
        is_logged = self.loaded_at <= position
        newest_first = chain(reversed(self._arrived.items()), [("", self.loaded_at)])
        for span in spans:
            under += span.keys
            steps = 1 + len(span.keys) // KEYS_A_STEP if is_logged else 0
            for key, arrived in islice(newest_first, steps):
                if arrived <= position:
                    return tail
                if key.startswith(prefix):
                    tail.append(key)
        return under

    def born(self, key: str) -> int:
        """The tick at which a key entered the change set."""
        return self._born.get(key, self._loaded_tick)

    def begin_load(self, position: int, tick: int) -> None:
        self.loaded_at, self._loaded_tick = position, tick

    def append(
        self, keys: Iterable[str], position: int, tick: int, existing: Container[str]
    ) -> list[str]:
        """Move keys to the end. Return those that are new: neither logged nor ``existing``."""
        arrived = self._arrived
        new = []
        for key in keys:
            if key in arrived:
                arrived.move_to_end(key)
            elif key not in existing:
                new.append(key)
                self._born[key] = tick
            arrived[key] = position
        return new

    def forget(self, key: str) -> None:
        self._arrived.pop(key, None)
        self._born.pop(key, None)

    def shrink(self) -> None:
        """Give back the memory of forgotten keys, as a dict does not by itself."""
        self._arrived = OrderedDict(self._arrived)
        self._born = dict(self._born.items())
