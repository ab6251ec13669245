"""The nursery behind every ``open_*``, which its caller never sees."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

logger = logging.getLogger("trio_longpoll")


@asynccontextmanager
async def open_hidden_nursery() -> AsyncIterator[trio.Nursery]:
    """Open a nursery whose tasks are cancelled when the block ends.

    An exception comes out as itself, not in a group. If several happen at once, the body's is
    raised, or else the first, and the others are logged.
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
        if from_body in errors:
            errors.insert(0, errors.pop(errors.index(from_body)))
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
        del chosen, context, errors, from_body  # The traceback holds this frame: avoid a cycle.


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_cancellation, error.exceptions))
    return isinstance(error, trio.Cancelled)
