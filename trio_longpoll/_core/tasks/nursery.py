"""The nursery behind every ``open_*``, which its caller never sees."""

import logging
from types import TracebackType
from typing import NoReturn

import trio

from .guard import refuse_asyncio

logger = logging.getLogger("trio_longpoll")


class open_hidden_nursery:
    """Open a nursery whose tasks are cancelled when the block ends.

    An exception comes out as itself, not in a group. If several happen at once, one is raised
    and carries the others, as ``raise_together`` says. The body's comes before those of tasks.
    """

    # A server has one of these for each waiting caller. Written with asynccontextmanager, each
    # would take a kilobyte more.
    __slots__ = ("_manager", "_nursery")

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> trio.Nursery:
        refuse_asyncio()
        self._manager = trio.open_nursery()
        self._nursery = await self._manager.__aenter__()
        return self._nursery

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        from_body: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._nursery.cancel_scope.cancel()
        try:
            return bool(await self._manager.__aexit__(kind, from_body, traceback))
        except BaseExceptionGroup as group:
            errors = _failures(group, from_body)
        try:
            raise_together(errors)
        finally:
            del errors, from_body  # The traceback holds this frame: avoid a cycle.


def raise_together(errors: list[BaseException]) -> NoReturn:
    """Raise the first KeyboardInterrupt, SystemExit or the like, or else the first error.

    Raising a group would defeat the caller's ``except AuthError``. So the others become its
    ``__context__``, in a group. They are logged too, since whoever catches it may not look there.
    """
    errors.sort(key=lambda error: isinstance(error, Exception))
    first = errors.pop(0)
    context = first.__context__
    if others := [error for error in errors if error is not first]:
        group = BaseExceptionGroup("other failures at the same time", others)
        logger.error("more has failed, while %r ends the block", first, exc_info=group)
        group.__context__, context = context, group
    try:
        raise first
    finally:
        first.__context__ = context  # Raising has set it to what was being handled.
        del first, context


def _failures(
    group: BaseExceptionGroup[BaseException], from_body: BaseException | None
) -> list[BaseException]:
    # Dropping a Cancelled for a real error is safe: the next checkpoint raises it again.
    errors = [error for error in group.exceptions if not is_cancellation(error)]
    # In taking its own Cancelled out, trio copies any group that the body has raised.
    rest = [error for error in errors if _leaves(error) != _leaves(from_body)]
    if from_body is not None and len(rest) < len(errors):
        errors = [from_body, *rest]
    return errors or [group.exceptions[0]]


def is_cancellation(error: BaseException) -> bool:
    return all(isinstance(leaf, trio.Cancelled) for leaf in _leaves(error))


def _leaves(error: BaseException | None) -> list[BaseException | None]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in _leaves(each)]
    return [error]
