"""A slot that is lent to the caller, whose block stands in for the transport."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from ..calls.call import Call
from ..replica import Replica
from ..transport import Reply
from .driver import Dispatcher


@asynccontextmanager
async def reserve(dispatcher: Dispatcher, make_call: Callable[[], Call]) -> AsyncIterator[Replica]:
    """Hold a slot for the block.

    ``@router.reserve()`` also works as a decorator, which runs this again for each call of the
    function, with the same arguments. So it is given a way to make a call, and not a call.
    """
    call = dispatcher.enter(make_call())
    try:
        call.open()
        await trio.lowlevel.cancel_shielded_checkpoint()
        attempt = await dispatcher.wait(call)
        attempt.lend()
        try:
            with dispatcher.watching(call, attempt):
                yield attempt.member.replica
        except Exception as error:
            dispatcher.fail(call, error)
            raise
        dispatcher.finish(call, Reply(None))
    finally:
        dispatcher.leave(call)
