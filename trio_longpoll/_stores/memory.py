"""Opening the source whose state lives in this process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from .._core.history import Journal, check_history
from .._core.host import Host, HostBackend
from .._wire.values import encode_value


@asynccontextmanager
async def open_host(*, history: bool | int = False) -> AsyncIterator[Host]:
    """Open an empty :class:`Host` for the length of an ``async with`` block.

    Leaving the block closes its listeners.

    Args:
        history: Keep a :meth:`~Source.history` of the last 1,000 publishes, or of this many.
            Values must then be ones that JSON can hold.
    """
    backend = HostBackend()  # Under asyncio, this raises a clearer error than a checkpoint would.
    if most := check_history(history):
        backend.journal = Journal(most)
        backend.serve(encode_value)
    await trio.lowlevel.checkpoint()
    async with backend.running() as nursery:
        nursery.start_soon(backend.expire_leases)
        yield Host(backend)
