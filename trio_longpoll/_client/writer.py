"""Taking a server's batches into the client's hub."""

from collections.abc import Callable

import trio

from .._core.errors import SourceUnavailableError
from .._core.listening.hub import Hub
from .._core.listening.mirror import mirror
from .._core.state.snapshots import is_ahead
from .._wire.batches import BatchMessage
from .interest import Interest, Round


class MirrorWriter:
    """Applies batches to the client's hub, one at a time.

    A long batch is applied in slices, while another task may get a batch of its own or begin a
    round, whose cursors must describe a whole state. So all of these take turns here.
    """

    def __init__(self, hub: Hub, interest: Interest) -> None:
        #: Called whenever the state or the set of mirrored names has changed.
        self.on_change: Callable[[], None] = lambda: None
        self._hub = hub
        self._interest = interest
        self._lock = trio.Lock()

    async def begin_round(self) -> Round:
        async with self._lock:
            await self._interest.forget_dropped()
            return self._interest.begin()

    async def apply(
        self, message: BatchMessage, answers: Round | None, on_commit: Callable[[], None]
    ) -> None:
        """Apply a batch wholly or, if cancelled, not at all.

        Args:
            answers: The round that the batch confirms, if that is still open.
            on_commit: Called before any listener can see the batch.
        """
        hub, interest, batch = self._hub, self._interest, message.batch
        try:
            self._lock.acquire_nowait()  # Waiting would cost every batch a turn of the scheduler.
        except trio.WouldBlock:
            await self._lock.acquire()
        try:
            if not batch.reset and is_ahead(hub.changes.snapshot_id, batch.snapshot_id):
                raise SourceUnavailableError("a server sent a state older than the one before")
            tick = hub.changes.tick
            await mirror(hub, batch, message.history)
            if hub.last_good is not None and batch.removed and not batch.reset:
                hub.last_good.forget(batch.removed)  # Someone meant these to go.
            interest.barrier.note_batch()
            reshaped = False
            if answers is not None and answers is interest.round:
                interest.confirm()
                reshaped = bool(answers.add) or interest.is_dropping
            on_commit()
            if hub.changes.tick != tick or batch.reset or reshaped:
                self.on_change()
            await interest.forget_dropped()
        finally:
            self._lock.release()
