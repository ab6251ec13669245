"""Saying so when etcd has left the source without news for too long."""

import math

import trio

from ..._core.listening.hub import Hub
from ..._core.tasks.alarm import Alarm

#: This leaves time to move the watch to another member, or for an election, without an alarm.
GRACE_SECONDS = 2.0


class Watchdog:
    """Marks the hub stale once the copy has been in doubt for too long.

    A silent member holds a call for the whole timeout, so the feed cannot wait for the failure
    before it tells anyone. So it calls ``doubt`` before it asks etcd, and ``clear`` on the answer.
    The hub is marked stale if more than ``GRACE_SECONDS`` pass between the two.
    """

    def __init__(self, hub: Hub) -> None:
        self._freshness = hub.freshness
        self._alarm = Alarm()
        self._since = math.inf
        self._reason = ""

    def doubt(self, reason: str) -> None:
        """The copy is stale for this reason, unless ``clear`` is called soon."""
        self._since = min(self._since, trio.current_time())
        self._reason = reason
        self._alarm.ring_at(self._since + GRACE_SECONDS)

    def await_answer(self, reason: str) -> None:
        """Like ``doubt``, but an earlier reason stays, since a failure says more than a wait."""
        if self._since == math.inf:
            self.doubt(reason)

    def clear(self) -> None:
        self._since = math.inf
        self._freshness.mark_current()

    async def run(self) -> None:
        while True:
            await self._alarm.sleep_until(math.inf)
            if (now := trio.current_time()) >= self._since + GRACE_SECONDS:
                self._freshness.mark_stale(self._reason, now - self._since)
            else:
                self._alarm.ring_at(self._since + GRACE_SECONDS)
