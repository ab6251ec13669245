"""The private face of a source: what servers use, and what each kind of source implements."""

import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from typing import Any

import trio

from .errors import ConflictError, LeaseLostError, LongPollError
from .history import History, Journal, Query, forgotten, no_history
from .leases.lease import Lease, LeaseKeeper
from .listening.hub import Hub
from .listening.listener import Listener
from .listening.subscription import Subscription
from .listening.topics import Name
from .publish import Publish
from .state.batch import NO_KEYS, Batch, Update
from .tasks.guard import Guard
from .tasks.nursery import open_hidden_nursery
from .tasks.slices import slices_of

logger = logging.getLogger("trio_longpoll.lease")

#: Returns the JSON of a key's value, or raises if JSON cannot hold it.
Encode = Callable[[str, Any], bytes]


class Backend(ABC):
    """What stands behind a ``Source``: a hub, and a way to write.

    Reading is the same for every source, and goes through the hub. A subclass says how to write.
    """

    #: True if leases expire in this process, which then calls ``lease_ended`` for each. Their
    #: holders then need no timeout, and so lose no lease when the whole process is paused.
    expires_leases = False
    #: How long leaving a lease's block waits for the source. Then the lease is left to expire.
    revoke_seconds = 2.0
    #: True if this source may show a token, a password or a certificate to reach its state. Whoever
    #: can call a server of it then has the use of those. Any ``SSLContext`` counts, since Python
    #: cannot tell whether one holds a client certificate.
    has_credentials = False

    def __init__(self, name: str) -> None:
        self.hub = Hub(Guard(name))
        self.held_leases: dict[str, LeaseKeeper] = {}
        #: The history, if it is kept in this process.
        self.journal: Journal | None = None

    # What a subclass implements

    @abstractmethod
    async def publish(self, publish: Publish) -> str:
        """Apply a publish, with the results and errors of ``Source.publish``."""

    @abstractmethod
    async def grant(self, ttl: float) -> tuple[str, float]:
        """Make a lease; return its id and its ttl as granted."""

    @abstractmethod
    async def renew(self, lease_id: str) -> float:
        """Restart a lease's time and return its ttl, or raise LeaseLostError."""

    @abstractmethod
    async def revoke(self, lease_id: str) -> str:
        """End a lease, and return a snapshot id without its keys. Raises LeaseLostError."""

    # What it may override

    async def get(self, names: list[Name]) -> Batch:
        with self.listen((name, None) for name in names) as listener:
            return await listener.receive()

    async def get_unleased(self, names: list[Name]) -> Batch:
        """Like ``get``, without the keys that belong to a lease at that snapshot."""
        batch = await self.get(names)
        kept = {key: update for key, update in batch.changed.items() if not self.is_leased(key)}
        return Batch(kept, NO_KEYS, batch.snapshot_id)

    def is_leased(self, key: str) -> bool:
        """Whether a key of the hub belongs to a lease. Only ``get_unleased`` needs this."""
        raise NotImplementedError

    async def history(self, query: Query) -> History:
        await trio.lowlevel.checkpoint()
        if self.journal is None:
            raise no_history()
        return await self.journal.read(query)

    async def forget(self, key: str, author: str | None, message: str) -> None:
        """Erase a key's values from the history."""
        await trio.lowlevel.checkpoint()
        if self.journal is None:
            raise no_history()
        self.journal.forget(key, forgotten(author, message))

    def serve(self, encode: Encode) -> None:  # noqa: B027
        """Get ready to be served: from now on hold every key, and each value's JSON."""

    def count_leases(self) -> int:
        return len(self.held_leases)

    # What every source shares

    @asynccontextmanager
    async def running(self) -> AsyncIterator[trio.Nursery]:
        """Give a nursery for the source's tasks, and close the source when the block ends."""
        async with open_hidden_nursery() as nursery:
            self.hub.nursery = nursery
            try:
                yield nursery
            finally:
                self.hub.close()
                for keeper in self.held_leases.values():
                    keeper.lose()
        if self.hub.failure is not None and not self.hub.failure_raised:
            raise self.hub.failure

    @trio.lowlevel.enable_ki_protection
    def subscribe(
        self,
        cursors: Mapping[Name, str | None],
        on_due: Callable[[Subscription], object],
        *,
        holds_keys: bool = False,
        after: str | None = None,
        refresh: bool = False,
        remote: bool = False,
    ) -> Subscription:
        self.hub.guard.check()
        subscription = Subscription(self.hub, on_due, remote)
        subscription.add(cursors, holds_keys=holds_keys, after=after, refresh=refresh)
        return subscription

    @trio.lowlevel.enable_ki_protection
    def listen(self, cursors: Iterable[tuple[Name, str | None]], **options: Any) -> Listener:
        """Like ``subscribe``, with the same options, for a task that waits for batches."""
        parts = slices_of(cursors)
        first = next(parts, [])
        if self.hub.demand.is_selective:
            first += chain.from_iterable(parts)
        return Listener(self.hub, partial(self.subscribe, dict(first), **options), parts)

    def lease_ended(self, lease_id: str) -> None:
        """Tell a holder in this process at once, rather than at its next renewal."""
        if (keeper := self.held_leases.get(lease_id)) is not None:
            keeper.lose()

    def renew_leases_now(self) -> None:
        for keeper in self.held_leases.values():
            keeper.renew_now()

    @asynccontextmanager
    async def hold_lease(self, ttl: float) -> AsyncIterator[Lease]:
        self.hub.guard.check()
        asked_at = trio.current_time()
        keeper = LeaseKeeper(*await self.grant(ttl))
        self.held_leases[keeper.id] = keeper
        try:
            async with open_hidden_nursery() as nursery:
                nursery.start_soon(self._keep_alive, keeper, asked_at)
                yield Lease(keeper)
        finally:
            del self.held_leases[keeper.id]
            keeper.lose()
            # A holder that timed out never chose to give its keys up, and may be about to write
            # them under a new lease. Revoking would tell everyone that it has removed them.
            if not keeper.timed_out and not self.hub.guard.closed:
                await self._give_up(keeper)

    async def _keep_alive(self, keeper: LeaseKeeper, asked_at: float) -> None:
        await keeper.keep_alive(self.renew, asked_at, times_out=not self.expires_leases)
        if keeper.timed_out:
            logger.warning("lease %s was not renewed in time, so its keys may expire", keeper.id)
        elif not self.hub.guard.closed:
            logger.warning("lease %s is lost, and its keys with it", keeper.id)

    async def _give_up(self, keeper: LeaseKeeper) -> None:
        with trio.move_on_after(min(self.revoke_seconds, keeper.ttl), shield=True):
            try:
                await self.revoke(keeper.id)
            except LeaseLostError:
                pass
            except LongPollError as error:
                logger.warning("lease %s is left to expire: %s", keeper.id, error)


def check_expectations(
    expect: Mapping[str, str | None], get: Callable[[str], Update | None]
) -> None:
    """Raise ConflictError unless each key has its expected snapshot id."""
    wrong = [
        key
        for key, expected in expect.items()
        if expected != (None if (update := get(key)) is None else update.snapshot_id)
    ]
    if wrong:
        raise ConflictError(wrong)
