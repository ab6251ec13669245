"""A read-only value that can be waited on."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, TypeVar, final

import attrs
import trio
from trio_util import AsyncValue

T = TypeVar("T")


@attrs.frozen(eq=False)
class Assignment(Generic[T]):
    """AsyncValue ignores a value that equals the last, so ours are boxed to equal nothing else."""

    value: T
    #: Makes the error for waiters, once no further assignment will come.
    ended: Callable[[], Exception] | None = None


class Cell(Generic[T]):
    """The writable side of a Value."""

    def __init__(self, value: T) -> None:
        self.last = Assignment(value)
        #: Set by whoever feeds the cell, if what it holds can fall behind.
        self.is_stale: Callable[[], bool] = lambda: False
        self._newest = AsyncValue(self.last)

    def set(self, value: T) -> None:
        self.last = Assignment(value)
        self._newest.value = self.last

    def end(self, error: Callable[[], Exception]) -> None:
        """No assignment will follow: a wait that the last does not satisfy raises ``error()``."""
        self.is_stale = lambda: True
        if self._newest.value.ended is None:
            self._newest.value = Assignment(self.last.value, error)

    async def wait(
        self, matches: Callable[[T], bool], seen: Assignment[T] | None, held_for: float
    ) -> Assignment[T]:
        while True:
            assignment = await self._first(lambda each: each is not seen and matches(each.value))
            if held_for <= 0:
                return assignment
            with trio.move_on_after(held_for) as holding:
                await self._first(lambda each: not matches(each.value))
            if holding.cancelled_caught:
                return self.last

    async def _first(self, accept: Callable[[Assignment[T]], bool]) -> Assignment[T]:
        """The first assignment, from the current one on, that is accepted."""
        outcomes: list[Assignment[T] | Exception] = []

        # AsyncValue calls this on the task that assigns; its errors belong to the one that waits.
        def settled(assignment: Assignment[T]) -> bool:
            if not outcomes:
                try:
                    assigned = assignment if assignment.ended is None else self.last
                    if accept(assigned):
                        outcomes.append(assigned)
                    elif assignment.ended is not None:
                        outcomes.append(assignment.ended())
                except Exception as error:
                    outcomes.append(error)
            return bool(outcomes)

        await self._newest.wait_value(settled)
        if isinstance(outcome := outcomes[0], Exception):
            raise outcome
        return outcome


@final
class Value(Generic[T]):
    """A value that the library keeps up to date: read it, or wait for it.

    Every assignment counts as a change, equal or not. Once the block that feeds it has ended,
    :attr:`value` keeps its last value, and a wait that this does not satisfy raises
    :exc:`trio.ClosedResourceError`.
    """

    def __init__(self, value: T) -> None:
        self._cell = Cell(value)

    def __repr__(self) -> str:
        return f"<trio_longpoll.Value {self.value!r}>"

    @property
    def value(self) -> T:
        """The current value."""
        return self._cell.last.value

    @property
    def stale(self) -> bool:
        """Whether :attr:`value` may differ from what is published now.

        That is so while the newest value is bad, while a removed key is kept, until the source has
        first answered, while it is cut off, and once the block has ended.
        """
        return self._cell.is_stale()

    async def wait_value(
        self, value_or_predicate: T | Callable[[T], bool], *, held_for: float = 0.0
    ) -> T:
        """Wait until the value equals the argument, or satisfies it if it is callable.

        Args:
            held_for: Wait on until the condition has held for this many seconds without a break.

        Returns:
            The value that met the condition, which may have been replaced since.
        """
        matches = _as_predicate(value_or_predicate)
        return (await self._cell.wait(matches, None, held_for)).value

    def eventual_values(
        self, value_or_predicate: T | Callable[[T], bool] = lambda _: True, *, held_for: float = 0.0
    ) -> AsyncIterator[T]:
        """Iterate over the current value and later ones, or those that meet a condition.

        Values that come while the loop's body runs may be skipped, but never the newest.
        """
        return _Values(self._cell, _as_predicate(value_or_predicate), held_for)


def cell_of(value: Value[T]) -> Cell[T]:
    """The private face of a value, for whoever keeps it up to date."""
    return value._cell  # noqa: SLF001


@attrs.define(eq=False)
class _Values(AsyncIterator[T]):
    """Not a generator, so that leaving the loop early needs no ``aclosing``."""

    _cell: Cell[T]
    _matches: Callable[[T], bool]
    _held_for: float
    _seen: Assignment[T] | None = None

    async def __anext__(self) -> T:
        self._seen = await self._cell.wait(self._matches, self._seen, self._held_for)
        return self._seen.value

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


def _as_predicate(wanted: Any) -> Callable[[Any], bool]:
    return wanted if callable(wanted) else lambda value: bool(value == wanted)
