"""A read-only value that can be waited on."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, TypeVar, final

import attrs
import trio
from trio_util import AsyncValue

T = TypeVar("T")


@attrs.frozen(eq=False)
class Setting(Generic[T]):
    """One assignment. It equals only itself, since AsyncValue drops an assignment that is equal."""

    value: T
    #: Makes the error for waiters, once no further assignment will come.
    ended: Callable[[], Exception] | None = None


@final
class Value(Generic[T]):
    """A value that the library keeps up to date: read it, or wait for it.

    Every assignment counts as a change, equal or not. Once the block that feeds it has ended,
    :attr:`value` keeps its last value, and a wait that this does not satisfy raises
    :exc:`trio.ClosedResourceError`.
    """

    def __init__(self, value: T) -> None:
        self._last = Setting(value)
        self._setting = AsyncValue(self._last)

    def __repr__(self) -> str:
        return f"<trio_longpoll.Value {self.value!r}>"

    @property
    def value(self) -> T:
        """The current value."""
        return self._last.value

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
        return (await self._wait(matches, None, held_for)).value

    def eventual_values(
        self, value_or_predicate: T | Callable[[T], bool] = lambda _: True, *, held_for: float = 0.0
    ) -> AsyncIterator[T]:
        """Iterate over the current value and later ones, or those that meet a condition.

        Values that come while the loop's body runs may be skipped, but never the newest.
        """
        return _Values(self, _as_predicate(value_or_predicate), held_for)

    def _set(self, value: T) -> None:
        self._last = Setting(value)
        self._setting.value = self._last

    def _end(self, error: Callable[[], Exception]) -> None:
        if self._setting.value.ended is None:
            self._setting.value = Setting(self.value, error)

    async def _wait(
        self, matches: Callable[[T], bool], seen: Setting[T] | None, held_for: float
    ) -> Setting[T]:
        while True:
            setting = await self._first(lambda each: each is not seen and matches(each.value))
            if held_for <= 0:
                return setting
            with trio.move_on_after(held_for) as holding:
                await self._first(lambda each: not matches(each.value))
            if holding.cancelled_caught:
                return self._last

    async def _first(self, accept: Callable[[Setting[T]], bool]) -> Setting[T]:
        """The first assignment, from the current one on, that is accepted."""
        outcomes: list[Setting[T] | Exception] = []

        # AsyncValue calls this on the task that assigns; its errors belong to the one that waits.
        def settled(setting: Setting[T]) -> bool:
            if not outcomes:
                try:
                    assigned = setting if setting.ended is None else self._last
                    if accept(assigned):
                        outcomes.append(assigned)
                    elif setting.ended is not None:
                        outcomes.append(setting.ended())
                except Exception as error:
                    outcomes.append(error)
            return bool(outcomes)

        await self._setting.wait_value(settled)
        if isinstance(outcome := outcomes[0], Exception):
            raise outcome
        return outcome


class _Values(AsyncIterator[T]):
    """Not a generator, so that leaving the loop early needs no ``aclosing``."""

    def __init__(self, value: Value[T], matches: Callable[[T], bool], held_for: float) -> None:
        self._value = value
        self._matches = matches
        self._held_for = held_for
        self._seen: Setting[T] | None = None

    async def __anext__(self) -> T:
        self._seen = await self._value._wait(self._matches, self._seen, self._held_for)
        return self._seen.value

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


def _as_predicate(wanted: Any) -> Callable[[Any], bool]:
    return wanted if callable(wanted) else lambda value: bool(value == wanted)
