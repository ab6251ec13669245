"""Opening the source whose state lives in this process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from .._core.host import Host, HostBackend


@asynccontextmanager
async def open_host() -> AsyncIterator[Host]:
    """Open an empty :class:`Host` for the length of an ``async with`` block.

    Leaving the block closes its listeners.
    """
    backend = HostBackend()  # Under asyncio, this raises a clearer error than a checkpoint would.
    await trio.lowlevel.checkpoint()
    async with backend.running() as nursery:
        nursery.start_soon(backend.expire_leases)
        yield Host(backend)
