"""Looking for a better server than the feed's, without leaving that one meanwhile.

A server that fails is simply replaced by the next. Two kinds of trouble are not failures:

- It is *silent*. It may be frozen, or only slow, and to leave a slow one throws its work away.
- It is *stale*: it answers, but is cut off from its own source. The others may be so too.

In both cases the feed stays where it is while cheap probes go out, and moves only to a server that
has shown itself to be better. So a client never flaps among servers that are equally bad. A silent
server is probed too, and first, so one that merely lost some requests keeps its clients.
"""

import math

import trio

from .._core.tasks.backoff import Backoff
from .interest import Interest
from .servers import RemoteServer, Servers
from .silence import Silence


class Prober:
    """Finds a server to move to when the feed's own is silent or stale."""

    def __init__(self, servers: Servers, interest: Interest, silence: Silence) -> None:
        self._servers = servers
        self._interest = interest
        self._silence = silence
        self._stale_probe_at = math.inf
        # Even the first delay is long enough for a relay to reconnect after a blip, which should
        # not send all of its clients to the server that it is there to spare.
        self._stale_backoff = Backoff(4.0, 16.0)
        #: The servers that the feed has left since its last batch. All of them may answer probes
        #: quickly and yet be slow to sync, and the feed would then go round them for ever. So it
        #: leaves none of them twice.
        self._left: set[RemoteServer] = set()

    def note_batch(self, stale: bool) -> None:
        self._left.clear()
        if stale and self._stale_probe_at == math.inf:
            self._probe_later()
        elif not stale and self._stale_probe_at != math.inf:
            self._stale_probe_at = math.inf
            self._stale_backoff.reset()

    async def find_better(self, server: RemoteServer) -> RemoteServer:
        """Wait until another server is known to be better than this one, and return it."""
        silence = self._silence
        found = None
        while found is None:
            await silence.alarm.sleep_until(min(silence.suspect_at, self._stale_probe_at))
            if silence.suspect_at <= trio.current_time():
                found = await self._replace_silent(server)
            elif self._stale_probe_at <= trio.current_time():
                found = await self._replace_stale(server)
        return found

    async def find_before_settling(self, stale: RemoteServer) -> RemoteServer | None:
        """The feed has just come to a stale server. Return a current one, if that is quick."""
        if stale in self._left:
            return None
        self._left.add(stale)
        return await self._find_current(stale, 2 * self._servers.head_start)

    async def _replace_silent(self, server: RemoteServer) -> RemoteServer | None:
        servers, started = self._servers, trio.current_time()
        self._silence.note_probe()
        if server in self._left:
            return None
        found = None
        with trio.move_on_after(servers.timeout):
            found = await servers.race([server, *servers.others(server)], self._interest.floor())
        if found is None or found is server or not self._silence.has_lasted(started):
            return None
        self._left.add(server)
        server.note_failure()
        return found

    async def _replace_stale(self, server: RemoteServer) -> RemoteServer | None:
        found = await self._find_current(server, self._servers.timeout)
        if self._stale_probe_at == math.inf:  # It has become current meanwhile.
            return None
        self._probe_later()
        return found

    async def _find_current(self, stale: RemoteServer, seconds: float) -> RemoteServer | None:
        """Return another server that is current, if one says so within some time."""
        with trio.move_on_after(seconds):
            others = self._servers.others(stale)
            return await self._servers.race(others, self._interest.floor(), current=True)
        return None

    def _probe_later(self) -> None:
        self._stale_probe_at = trio.current_time() + self._stale_backoff.next_delay()
        self._silence.alarm.ring_at(self._stale_probe_at)
