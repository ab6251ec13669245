"""Keeping Python's garbage collector from stopping a server that holds many keys.

A full collection looks at every object, and nothing else runs meanwhile. Nearly all of a server's
objects are its state, which has no reference cycles and so is freed without the collector. So what
survives one full collection is frozen, and later ones look only at what is new.

A frozen object that does end in a cycle would never be freed. To bound that leak, one collection
looks at everything again if memory has doubled, but at most once an hour.
"""

import gc
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

THAW_SECONDS = 3600
OLDEST_GENERATION = 2


@asynccontextmanager
async def short_collections() -> AsyncIterator[None]:
    thawed_at, blocks = time.monotonic(), sys.getallocatedblocks()

    def on_collection(phase: str, info: dict[str, int]) -> None:
        nonlocal thawed_at, blocks
        if info["generation"] != OLDEST_GENERATION:
            return
        if phase == "stop":
            gc.freeze()
            blocks = blocks or sys.getallocatedblocks()
        elif time.monotonic() >= thawed_at + THAW_SECONDS and sys.getallocatedblocks() > 2 * blocks:
            gc.unfreeze()
            thawed_at, blocks = time.monotonic(), 0  # They are counted once the garbage is gone.

    gc.freeze()
    gc.callbacks.append(on_collection)
    try:
        yield
    finally:
        gc.callbacks.remove(on_collection)
        gc.unfreeze()
