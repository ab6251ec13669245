"""A slot that is lent to the caller, whose block stands in for the transport."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from ..calls.call import CallSpec
from ..replica import Replica
from ..transport import Reply
from .driver import Driver
from .nesting import open_frame


@asynccontextmanager
async def reserve(driver: Driver, spec: CallSpec) -> AsyncIterator[Replica]:
    call, frame = driver.door.enter(spec), open_frame(driver)
    try:
        await trio.lowlevel.cancel_shielded_checkpoint()
        attempt = await driver.wait(call)
        interruptions: list[Exception] = []
        try:
            with driver.watching(call, attempt, interruptions):
                yield attempt.member.replica
        except Exception as error:
            driver.failed(call, frame, attempt, error, ours=error in interruptions)
            raise
        driver.door.answered(call, attempt, Reply(None))
        frame.answered_by = attempt.member.replica
    finally:
        driver.door.leave(call)
        frame.close()
