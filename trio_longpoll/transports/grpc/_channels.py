"""Which grpcio channel a replica's calls use, and when it is replaced.

A channel keeps one connection for as long as the socket stays open. That is too long in three
cases, so a task watches the channel and replaces it. Calls under way finish on the old one.

*Silent.* A firewall or a dead machine may drop packets without closing the connection. Cancelling
a call does not close it either, as it would on HTTP/1.1, so every later call would go the same way.
When calls have had no answer for a moment, a probe tells a slow handler from a dead connection.
HTTP/2 pings cannot do that job: most servers hang up on more than one in five minutes.

*Old.* A host name is looked up only to connect, so calls would never follow it to a new address.
The successor takes over only once it has answered, so a failure of DNS costs no call.

*Idle.* An unused connection costs both ends a socket. The successor makes none until it is used.
"""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import grpc
import trio

from ..._core.tasks.alarm import Alarm
from ._bridge import Completions, ThreadCall
from ._internals import was_never_sent
from ._messages import PROBE_METHOD, Metadata

#: How long calls may go unanswered before the channel is probed, and how long the probe may take.
QUIET_SECONDS = 1.0
PROBE_SECONDS = 2.0

#: A channel's life. It varies by a tenth, so that routers do not all reconnect together.
LIFE_SECONDS = 120.0

#: The wait before another successor is tried, if one could not connect.
RETRY_SECONDS = 10.0

IDLE_SECONDS = 60.0

#: gRPC ends a call with these by itself, so they do not show that the other end is there. A server
#: whose own timer fires first resets the stream, which reads as CANCELLED.
ENDS_BY_DEADLINE = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


class Channel:
    """A grpcio channel, with what is known of its connection."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._channel: Any = channel
        self._completions = Completions()
        self._closing: ThreadCall[None] | None = None
        #: How many calls and streams are using it.
        self.users = 0
        #: Whether the latest outcome came from the replica, and how many outcomes there have been.
        self.connected = False
        self.outcomes = 0
        #: When it will count as silent, old or idle, or infinity if that is not in prospect.
        self.quiet_at = self.old_at = self.idle_at = math.inf

    async def unary(
        self,
        method: str,
        message: bytes = b"",
        metadata: Metadata = (),
        seconds: float | None = None,
        wait_for_ready: bool = False,
    ) -> Any:
        """Make a call with one reply, and return grpcio's finished call."""
        call = self._channel.unary_unary(method).future(
            message, seconds, metadata, wait_for_ready=wait_for_ready
        )
        await self._completions.wait(call)
        self.note_status(call.code())
        return call

    @contextmanager
    def streaming(
        self, method: str, message: bytes, metadata: Metadata, seconds: float | None
    ) -> Iterator[Any]:
        """Give grpcio's call for any number of replies, and cancel it at the end of the block."""
        call = self._channel.unary_stream(method)(message, seconds, metadata)
        self._completions.add()
        try:
            yield call
        finally:
            call.cancel()
            self._completions.remove()

    def note_status(self, code: grpc.StatusCode) -> None:
        """Record how a call ended. A stream's head and each of its messages count as ``OK``."""
        if code not in ENDS_BY_DEADLINE:
            # After UNAVAILABLE, gRPC knows of the trouble and reconnects by itself.
            self.connected = code is not grpc.StatusCode.UNAVAILABLE
            self.outcomes += 1
            self.quiet_at = math.inf

    def never_sent(self, call: Any) -> bool:
        return was_never_sent(self._channel, call)

    def close(self) -> trio.Event:
        """Begin to close, which cancels the calls. The event is set when that is done."""
        if self._closing is None:
            self._completions.close()
            # Closing blocks until grpcio's thread has seen every call end.
            self._closing = ThreadCall(self._channel.close)
        return self._closing.done

    @property
    def closed(self) -> bool:
        return self._closing is not None and self._closing.done.is_set()


class Channels:
    """The channels to one replica: the current one, and older ones that still have calls."""

    def __init__(self, open_channel: Callable[[], grpc.Channel], connect_timeout: float) -> None:
        self._open_channel = open_channel
        self._connect_timeout = connect_timeout
        self._alarm = Alarm()
        self._all: list[Channel] = []
        self._current = self._open()

    @contextmanager
    def use(self) -> Iterator[Channel]:
        """Give the current channel for one call, and keep it open for the length of the block."""
        channel = self._current
        if channel.quiet_at == math.inf:
            channel.quiet_at = trio.current_time() + QUIET_SECONDS
            self._alarm.ring_at(channel.quiet_at)
        if channel.old_at == math.inf:
            channel.old_at = _end_of_life()
        channel.users += 1
        channel.idle_at = math.inf
        try:
            yield channel
        finally:
            channel.users -= 1
            if channel is not self._current:
                _close_if_unused(channel)
            elif not channel.users:
                channel.idle_at = trio.current_time() + IDLE_SECONDS
                self._alarm.ring_at(channel.idle_at)

    async def watch(self) -> NoReturn:
        while True:
            channel, now = self._current, trio.current_time()
            if channel.idle_at <= now:
                self._replace(self._open())
            elif channel.quiet_at <= now:
                if not await self._probe(channel):
                    self._replace(self._open())
            elif channel.old_at <= now:
                await self._renew()
            else:
                due = min(channel.idle_at, channel.quiet_at, channel.old_at)
                await self._alarm.sleep_until(due)

    async def aclose(self) -> None:
        for closed in [channel.close() for channel in self._all]:
            await closed.wait()

    async def _probe(self, channel: Channel) -> bool:
        """Whether the probe or any other call ends in time, with a reply or with an error."""
        before = channel.outcomes
        seconds = PROBE_SECONDS + (0 if channel.connected else self._connect_timeout)
        with trio.move_on_after(seconds):
            await channel.unary(PROBE_METHOD)
        return channel.outcomes > before

    async def _renew(self) -> None:
        """Replace an old channel, if a new one can connect. Otherwise try again later."""
        successor = self._open()
        if await self._probe(successor) and successor.connected:
            successor.old_at = _end_of_life()
            successor.idle_at = trio.current_time() + IDLE_SECONDS
            self._replace(successor)
        else:
            successor.close()
            self._current.old_at = trio.current_time() + RETRY_SECONDS

    def _open(self) -> Channel:
        channel = Channel(self._open_channel())
        self._all = [*(each for each in self._all if not each.closed), channel]
        return channel

    def _replace(self, successor: Channel) -> None:
        _close_if_unused(self._current)
        self._current = successor


def _close_if_unused(channel: Channel) -> None:
    if not channel.users:
        channel.close()


def _end_of_life() -> float:
    return trio.current_time() + LIFE_SECONDS * random.uniform(0.9, 1.1)
