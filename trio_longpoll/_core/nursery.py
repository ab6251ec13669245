"""The nursery behind every ``open_*``, which its caller never sees."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

logger = logging.getLogger("trio_longpoll")


@asynccontextmanager
async def open_hidden_nursery() -> AsyncIterator[trio.Nursery]:
    """Open a nursery whose tasks are cancelled when the block ends.

    An exception comes out as itself, not in a group. If several happen at once, one is raised
    and the others are logged. An order to exit, such as Ctrl-C, comes first, then the body's.
    """
    from_body: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            try:
                yield nursery
            except BaseException as error:
                from_body = error
                raise
            finally:
                nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # Dropping a Cancelled for a real error is safe: the next checkpoint raises it again.
        errors = [error for error in group.exceptions if not _is_cancellation(error)]
        # In taking its own Cancelled out, trio copies any group that the body has raised.
        rest = [error for error in errors if _leaves(error) != _leaves(from_body)]
        if from_body is not None and len(rest) < len(errors):
            errors = [from_body, *rest]
        errors.sort(key=lambda error: isinstance(error, Exception))
        chosen, *others = errors or group.exceptions[:1]
    else:
        return

    for other in others:
        logger.error("a second failure, while %r ends the block", chosen, exc_info=other)
    context = chosen.__context__
    try:
        raise chosen
    finally:
        chosen.__context__ = context
        # The traceback holds this frame: avoid a cycle.
        del chosen, context, errors, rest, from_body


def _is_cancellation(error: BaseException) -> bool:
    return all(isinstance(leaf, trio.Cancelled) for leaf in _leaves(error))


def _leaves(error: BaseException | None) -> list[BaseException | None]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in _leaves(each)]
    return [error]
