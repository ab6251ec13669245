"""A lease, as its holder sees it."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import final

import trio

from ..errors import LeaseLostError, SourceUnavailableError
from ..tasks.alarm import Alarm
from ..tasks.backoff import Backoff


class LeaseKeeper:
    """Renews a lease for its holder, and knows when it has been lost."""

    def __init__(self, lease_id: str, ttl: float) -> None:
        self.id = lease_id
        self.ttl = ttl
        self.lost = trio.Event()
        #: Whether the holder gave the lease up because no renewal was answered within the ttl.
        self.timed_out = False
        self._alarm = Alarm()

    def renew_now(self) -> None:
        self._alarm.ring()

    def lose(self) -> None:
        self.lost.set()
        self._alarm.ring()

    async def keep_alive(
        self, renew: Callable[[str], Awaitable[float]], asked_at: float, *, times_out: bool
    ) -> None:
        """Renew the lease until it is lost. ``asked_at`` is when its grant was asked for.

        Time counts from when a renewal was asked for, so that the holder gives up before the
        source does. It need not ever time out if the source is sure to tell it of an expiry.
        """
        ttl = self.ttl
        give_up_after = ttl if times_out else math.inf
        backoff = Backoff(ttl / 30, ttl / 6)
        due = asked_at + ttl / 3
        with trio.CancelScope(deadline=asked_at + give_up_after) as alive, suppress(LeaseLostError):
            while True:
                await self._alarm.sleep_until(due)
                if self.lost.is_set():
                    break
                asked_at = due = trio.current_time()
                # One silent connection must not use up the whole ttl.
                with trio.move_on_after(ttl / 3):
                    try:
                        await renew(self.id)
                    except SourceUnavailableError:
                        due = trio.current_time() + backoff.next_delay()
                    else:
                        backoff.reset()
                        alive.deadline = asked_at + give_up_after
                        due = asked_at + ttl / 3
        self.timed_out = alive.cancelled_caught
        self.lost.set()


@final
class Lease:
    """A claim that keeps keys alive while its holder lives, made by :meth:`Source.lease`."""

    def __init__(self, keeper: LeaseKeeper) -> None:
        self._keeper = keeper

    def __repr__(self) -> str:
        return f"<trio_longpoll.Lease {self.id}, ttl={self.ttl}{', lost' if self.lost else ''}>"

    @property
    def id(self) -> str:
        """The lease's name on the wire."""
        return self._keeper.id

    @property
    def ttl(self) -> float:
        """Seconds that the lease lasts without renewal, as granted; a store may raise it."""
        return self._keeper.ttl

    @property
    def lost(self) -> bool:
        """Whether the lease has ended, or could not be renewed within its ``ttl``."""
        return self._keeper.lost.is_set()

    async def wait_lost(self) -> None:
        """Wait until :attr:`lost` is true. Losing a lease cancels nothing by itself."""
        await self._keeper.lost.wait()
