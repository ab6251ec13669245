"""The one task that keeps a client's feed alive, whatever happens to its servers.

A server that fails is simply replaced by the next. Two kinds of trouble are not failures:

- It is *silent*. It may be frozen, or only slow, and to leave a slow one throws its work away.
- It is *stale*: it answers, but is cut off from its own source. The others may be so too.

In both cases the feed stays where it is while cheap probes go out, and moves only to a server that
has shown itself to be better. So a client never flaps among servers that are equally bad. A silent
server is probed too, and first, so one that merely lost some requests keeps its clients.
"""

import logging
import math
from collections.abc import Callable
from functools import partial

import trio

from .._core.errors import AuthError, LimitError
from .._core.listening.hub import Hub
from .._core.tasks.alarm import Alarm
from .._core.tasks.backoff import Backoff
from .._core.tasks.nursery import open_hidden_nursery
from .._core.value import Value, cell_of
from .._http.failover import BusyError
from .._wire.batches import BatchMessage
from .interest import Interest, Round
from .replies import ForbiddenError
from .servers import RemoteServer, Servers
from .session import LOST, HeldBackError, Sessions, streams_pass
from .silence import Silence

logger = logging.getLogger("trio_longpoll.client")

#: In mode "auto", how long the first batch of a stream may stall before polling is tried.
#: A server answers within a second, even if only to say that it is behind.
HELD_BACK_SECONDS = 2.0


class Follower:
    """Chooses the feed's server, and whether to stream or poll, and reconnects after a loss.

    Args:
        on_return: Called when the source is within reach again, or has lost its history.
    """

    def __init__(
        self,
        hub: Hub,
        interest: Interest,
        servers: Servers,
        mode: str,
        max_batch_bytes: int,
        on_return: Callable[[], None],
    ) -> None:
        self.connected = Value(False)
        #: Why the feed is not connected.
        self.trouble = "no server has answered yet"
        self.silence = Silence(servers.timeout, servers.head_start)
        self._sessions = Sessions(interest, self.silence, max_batch_bytes, self._apply)
        self._hub = hub
        self._interest = interest
        self._servers = servers
        self._mode = mode
        self._on_return = on_return
        self._server = servers.failover.current
        #: The server that sent the last batch, while the feed is live.
        self._live: RemoteServer | None = None
        self._visit = trio.CancelScope()
        self._backoff = Backoff(0.5, 8.0)
        self._retry = Alarm()
        self._connected_at = self._heard_at = math.nan
        self._refusal_logged = False
        #: When each server that has turned the feed away may be asked again.
        self._busy_until = dict.fromkeys(servers.all, -math.inf)
        #: The servers whose streams a proxy holds back, with the delays between checks of that.
        self._held_back: dict[RemoteServer, Backoff] = {}
        #: When to look for a current server, while the feed's own is stale.
        self._stale_probe_at = math.inf
        # Even the first delay is long enough for a relay to reconnect after a blip, which should
        # not send all of its clients to the server that it is there to spare.
        self._stale_backoff = Backoff(4.0, 16.0)
        #: The servers that the feed has left since its last batch. All of them may answer probes
        #: quickly and yet be slow to sync, and the feed would then go round them for ever. So it
        #: leaves none of them twice.
        self._left: set[RemoteServer] = set()
        servers.on_unanswered = self._note_unanswered
        hub.freshness.mark_stale(self.trouble)

    @property
    def has_connected(self) -> bool:
        return not math.isnan(self._connected_at)

    def retry_now(self) -> None:
        """Cut a wait between attempts short."""
        self._retry.ring()

    def disconnect(self) -> None:
        self._live = None
        if self._interest.connected:
            self._interest.connected = False
            cell_of(self.connected).set(False)

    async def run(self) -> None:
        servers, interest = self._servers, self._interest
        # How many more servers may fail before the feed waits for a random delay.
        untried = len(servers.all)
        while True:
            if not interest.connected:
                self._server = self._choose_server()
            try:
                await self._visit_server(self._server)
            except (*LOST, AuthError, LimitError) as error:
                if not self._is_transient(error):
                    if self._fail_listeners(error):
                        continue
                    self._fail(error)
                    return
                # When a live feed is lost, so are those of all its server's clients. Wait a random
                # time before trying any other server, so that they do not all arrive at once.
                untried = 0 if interest.connected else untried - 1
                self._lose(error, down=untried <= 0)
                if untried <= 0:
                    untried = len(servers.all)
                    self._retry.clear()
                    await self._retry.sleep_until(trio.current_time() + self._backoff.next_delay())
                if (free_at := min(self._busy_until.values())) > trio.current_time():
                    await trio.sleep_until(free_at)

    def _is_transient(self, error: Exception) -> bool:
        """Whether to keep the last state and try again.

        That goes for a token that was good and is now good for nothing, since the server may have
        read an access file that was half written. A token that never was good is a mistake, which
        the program must hear of.
        """
        if isinstance(error, ForbiddenError):
            return self.has_connected and self._interest.has_lost_all(error.names)
        if isinstance(error, AuthError):
            return self.has_connected
        return not isinstance(error, LimitError)

    def _fail_listeners(self, error: Exception) -> bool:
        """Fail only the listeners that a refusal is about. Return whether the feed can go on."""
        if isinstance(error, ForbiddenError):
            return self._interest.note_forbidden(error.names, error.about)
        return isinstance(error, LimitError) and self._interest.note_limit(error)

    def _note_unanswered(self, server: RemoteServer, since: float) -> None:
        if server is self._server:
            self.silence.note_unanswered(since)

    def _choose_server(self) -> RemoteServer:
        """The server that requests go to, or the next that has not asked to be left alone."""
        servers, now = self._servers.all, trio.current_time()
        first = servers.index(self._servers.failover.current)
        in_turn = servers[first:] + servers[:first]
        return min(in_turn, key=lambda server: max(now, self._busy_until[server]))

    async def _visit_server(self, server: RemoteServer) -> None:
        """Follow a server until it fails, a better is found, or the feed must be opened anew."""
        self._interest.abandon()
        self.silence.expect_nothing()
        async with open_hidden_nursery() as nursery:
            self._visit = nursery.cancel_scope
            if len(self._servers.all) > 1:
                nursery.start_soon(self._move_when_better, server)
            if server in self._held_back:
                nursery.start_soon(self._stream_when_streams_pass, server)
            if self._mode == "poll" or server in self._held_back:
                while True:
                    await self._sessions.poll(server)
                    self._interest.abandon()
            elif self._mode == "stream":
                await self._sessions.stream(server)
            else:
                await self._stream_unless_held_back(server)

    async def _stream_unless_held_back(self, server: RemoteServer) -> None:
        try:
            await self._sessions.stream(server, min(HELD_BACK_SECONDS, self._servers.timeout / 2))
        except HeldBackError:
            self._interest.abandon()
            self._interest.request_round()  # This makes the poll one that returns at once.
            await self._sessions.poll(server)
            logger.info("streams from %s are held back, so long polls take over", server)
            self._held_back[server] = Backoff(30.0, 900.0)

    async def _stream_when_streams_pass(self, server: RemoteServer) -> None:
        while True:
            await trio.sleep(self._held_back[server].next_delay())
            if await streams_pass(server, HELD_BACK_SECONDS):
                del self._held_back[server]
                self._visit.cancel()
                return

    # Moving to a better server

    async def _move_when_better(self, server: RemoteServer) -> None:
        silence = self.silence
        found = None
        while found is None:
            await silence.alarm.sleep_until(min(silence.suspect_at, self._stale_probe_at))
            if silence.suspect_at <= trio.current_time():
                found = await self._replace_silent(server)
            elif self._stale_probe_at <= trio.current_time():
                found = await self._replace_stale(server)
        self._move_to(found)

    async def _replace_silent(self, server: RemoteServer) -> RemoteServer | None:
        servers, started = self._servers, trio.current_time()
        self.silence.note_probe()
        if server in self._left:
            return None
        found = None
        with trio.move_on_after(servers.timeout):
            found = await servers.race([server, *servers.others(server)], self._interest.floor())
        if found is None or found is server or not self.silence.has_lasted(started):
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
        self.silence.alarm.ring_at(self._stale_probe_at)

    def _move_to(self, server: RemoteServer) -> None:
        logger.info("leaving %s, which is silent or stale, for %s", self._server, server)
        self._server = self._servers.failover.current = server
        self._busy_until[server] = -math.inf
        self._interest.request_round()
        self._visit.cancel()

    # What the feed brings

    async def _apply(self, message: BatchMessage, answers: Round | None) -> None:
        server = self._server
        if message.stale and server is not self._live and server not in self._left:
            # The feed has come to a stale server. Spare listeners its state if another is current.
            self._left.add(server)
            if better := await self._find_current(server, 2 * self._servers.head_start):
                self._move_to(better)
                await trio.lowlevel.checkpoint()  # This raises, as the move has cancelled us.
        await self._interest.apply(message, answers, partial(self._note_batch, server, message))

    def _note_batch(self, server: RemoteServer, message: BatchMessage) -> None:
        hub, interest = self._hub, self._interest
        self._heard_at = trio.current_time()
        self._left.clear()
        was_stale = hub.freshness.reason is not None
        if not message.stale:
            hub.freshness.mark_current()
            self._stale_probe_at = math.inf
            self._stale_backoff.reset()
        else:
            if self._stale_probe_at == math.inf:
                self._probe_later()
            reason = f"{server} is cut off from its source"
            if not (hub.freshness.reason or "").startswith(reason):
                logger.warning("%s, so the state may be out of date", reason)
            reason += f": {message.stale_reason}" if message.stale_reason else ""
            hub.freshness.mark_stale(reason, message.stale_seconds)

        if server is not self._live or (was_stale and not message.stale):
            logger.info("connected to %s", server)
        self._live = server
        returned = not interest.connected
        if returned:
            if self.has_connected:
                hub.reconnects += 1
            self._connected_at = self._heard_at
            interest.connected, interest.down = True, False
            self._refusal_logged = False
            cell_of(self.connected).set(True)
        if returned or message.batch.reset or (was_stale and not message.stale):
            self._on_return()

    def _lose(self, error: Exception, down: bool) -> None:
        interest = self._interest
        trouble = str(error)
        news = interest.connected or (not interest.down and trouble != self.trouble)
        if isinstance(error, AuthError):  # Warn once, even if an earlier loss has been logged.
            news, self._refusal_logged = not self._refusal_logged, True
        logger.log(logging.WARNING if news else logging.DEBUG, "%s; trying again", trouble)
        self.trouble = trouble
        self._hub.freshness.mark_stale(trouble, self.silence.overdue() if interest.connected else 0)
        if isinstance(error, BusyError):
            self._busy_until[self._server] = trio.current_time() + error.delay()
        # A server that accepts callers and then drops them must not keep the delays short.
        if interest.connected and self._heard_at - self._connected_at >= self.silence.heartbeat:
            self._backoff.reset()
        self._servers.failover.pass_over(self._server)
        interest.abandon()
        interest.down |= down
        self.disconnect()
        self._hub.wake_waiting()

    def _fail(self, error: Exception) -> None:
        logger.error("the client has stopped listening: %s", error)
        self._hub.freshness.mark_stale(str(error))
        self.disconnect()
        self._hub.fail(error)
        cell_of(self.connected).end(lambda: self._hub.raising(error))
