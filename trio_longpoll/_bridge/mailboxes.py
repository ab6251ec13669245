"""Receiving across threads, with nothing lost.

A caller can be interrupted after the trio side has received something for it, and before it has
got it. So a job never returns what it receives. It puts that in a mailbox, from which the caller
takes it in one atomic step, and whatever is left there is for the next receive.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from types import MappingProxyType
from typing import Generic, TypeVar

import attrs
import trio

from .._core.arguments import check_keys, check_prefixes
from .._core.listening.listener import Listener
from .._core.state.batch import Batch
from .portal import Portal, run_briefly

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Holds what has been received on the trio thread until a caller takes it."""

    def __init__(self, portal: Portal, receive: Callable[[], Awaitable[T]]) -> None:
        self._portal = portal
        self._receive = receive
        self.held: deque[T] = deque()
        self._waits: set[trio.CancelScope] = set()

    async def fill(self) -> None:
        self._portal.check_process()  # Its handle may have been opened again after a fork.
        self._refresh()
        if not self.held:
            with trio.CancelScope() as wait:
                self._waits.add(wait)
                try:
                    self._hold(await self._receive())
                finally:
                    self._waits.remove(wait)

    def _refresh(self) -> None:
        """Bring what is held up to date, without waiting."""

    def _hold(self, item: T) -> None:
        self.held.append(item)
        # The caller that asked for it may have been interrupted, so every other one is woken too.
        for wait in self._waits:
            wait.cancel()


class BatchMailbox(Mailbox[Batch]):
    """A listener's mailbox, which holds at most one batch.

    That batch must behave as if it were still pending in the listener. So later changes are merged
    into it, and keys that are no longer watched are taken out of it.
    """

    def __init__(
        self, portal: Portal, listener: Listener, keys: Iterable[str], prefixes: Iterable[str]
    ) -> None:
        super().__init__(portal, listener.receive)
        self.listener = listener
        self._keys, self._prefixes = set(keys), set(prefixes)

    def take_nowait(self) -> Batch:
        run_briefly(self._portal, self._refresh)
        try:
            return self.held.popleft()
        except IndexError:
            raise trio.WouldBlock from None

    # For the trio thread

    def add(self, keys: Iterable[str], prefixes: Iterable[str]) -> None:
        keys, prefixes = check_keys(keys), check_prefixes(prefixes)
        self.listener.add(*keys, prefixes=prefixes)
        self._keys.update(keys)
        self._prefixes.update(prefixes)

    def discard(self, keys: Iterable[str], prefixes: Iterable[str]) -> None:
        keys, prefixes = check_keys(keys), check_prefixes(prefixes)
        self.listener.discard(*keys, prefixes=prefixes)
        self._keys.difference_update(keys)
        self._prefixes.difference_update(prefixes)
        with suppress(IndexError):
            whole = self.held.pop()
            rest = self._still_watched(whole)
            # A batch that was empty from the start is a listener's first, and is still due.
            was_empty = not (whole.changed or whole.removed)
            if rest.changed or rest.removed or rest.reset or was_empty:
                self._hold(rest)

    def _refresh(self) -> None:
        with suppress(trio.WouldBlock):
            self._hold(self.listener.receive_nowait())

    def _hold(self, item: Batch) -> None:
        with suppress(IndexError):
            item = merge(self.held.pop(), item)
        super()._hold(item)

    def _still_watched(self, batch: Batch) -> Batch:
        prefixes = tuple(self._prefixes)

        def is_watched(key: str) -> bool:
            return key in self._keys or key.startswith(prefixes)

        changed = {key: update for key, update in batch.changed.items() if is_watched(key)}
        removed = frozenset(filter(is_watched, batch.removed))
        return attrs.evolve(
            batch,
            changed=MappingProxyType(changed),
            removed=removed,
            complete=tuple(each for each in batch.complete if each.startswith(prefixes)),
            expired=batch.expired & removed,
        )


def merge(old: Batch, new: Batch) -> Batch:
    """The one batch that has the effect of two in a row."""
    gone = {key for key in old.changed if key.startswith(new.complete)} | new.removed
    changed = {key: update for key, update in old.changed.items() if key not in gone}
    changed.update(new.changed)
    removed = (old.removed | gone).difference(changed)
    return Batch(
        MappingProxyType(changed),
        removed,
        new.snapshot_id,
        old.reset or new.reset,
        tuple(dict.fromkeys(old.complete + new.complete)),
        ((old.expired - new.removed) | new.expired) & removed,
    )
