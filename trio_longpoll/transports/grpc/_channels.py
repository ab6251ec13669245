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
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, NoReturn, TypeVar

import grpc
import trio

from ..._core.tasks.alarm import Alarm
from ._messages import PROBE_METHOD, Metadata

T = TypeVar("T")

#: How long a channel's thread is kept for the next call.
KEEP_THREAD_SECONDS = 5.0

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

#: How grpcio's details begin when a call never had a connection.
_NEVER_CONNECTED = (
    "failed to connect to all addresses",
    "dns resolution failed",
    "errors resolving",
)

_TRANSIENT_FAILURE = grpc.ChannelConnectivity.TRANSIENT_FAILURE.value[0]


def _set_from_thread(token: trio.lowlevel.TrioToken, event: trio.Event) -> None:
    """All that a thread does to trio, so an outcome whose caller has gone changes nothing."""
    with suppress(trio.RunFinishedError):
        token.run_sync_soon(event.set)


class ThreadCall(Generic[T]):
    """One blocking call on a thread from trio's cache. A cancelled wait loses nothing.

    It takes nothing from ``trio.to_thread``'s limiter, which 40 quiet streams would use up.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        self.done = trio.Event()
        token = trio.lowlevel.current_trio_token()

        def deliver(outcome: Any) -> None:
            #: To be called once ``done`` is set, and only once.
            self.result: Callable[[], T] = outcome.unwrap
            _set_from_thread(token, self.done)

        trio.lowlevel.start_thread_soon(function, deliver, name="trio_longpoll gRPC")


class Channel:
    """A grpcio channel that trio can wait on, with what is known of its connection.

    grpcio runs a channel's callbacks on one thread, which it starts when the channel gets a call
    and ends when it has none: calls made one after another would each start a thread. So the
    callback of the last open call holds the thread until there is another.
    """

    def __init__(self, channel: grpc.Channel) -> None:
        self._channel: Any = channel
        self._token = trio.lowlevel.current_trio_token()
        self._open_calls: set[object] = set()
        self._changed = threading.Condition(threading.Lock())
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
        done = trio.Event()
        self._add_call(done)
        call.add_done_callback(lambda _: self._on_done(done))
        try:
            await done.wait()
        except BaseException:
            call.cancel()
            raise
        self.note_status(call.code())
        return call

    @contextmanager
    def streaming(
        self, method: str, message: bytes, metadata: Metadata, seconds: float | None
    ) -> Iterator[Any]:
        """Give grpcio's call for any number of replies, and cancel it at the end of the block."""
        call = self._channel.unary_stream(method)(message, seconds, metadata)
        self._add_call(call)
        try:
            yield call
        finally:
            call.cancel()
            self._open_calls.remove(call)

    def _add_call(self, call: object) -> None:
        with self._changed:
            self._open_calls.add(call)
            self._changed.notify()

    def _on_done(self, done: trio.Event) -> None:
        self._open_calls.remove(done)
        _set_from_thread(self._token, done)
        # A call that was done already runs its callback at once, on trio's thread.
        if not trio.lowlevel.in_trio_run():
            with self._changed:
                self._changed.wait_for(self._is_thread_needed, KEEP_THREAD_SECONDS)

    def _is_thread_needed(self) -> bool:
        return bool(self._open_calls) or self._closing is not None

    def note_status(self, code: grpc.StatusCode) -> None:
        """Record how a call ended. A stream's head and each of its messages count as ``OK``."""
        if code not in ENDS_BY_DEADLINE:
            # After UNAVAILABLE, gRPC knows of the trouble and reconnects by itself.
            self.connected = code is not grpc.StatusCode.UNAVAILABLE
            self.outcomes += 1
            self.quiet_at = math.inf

    def never_sent(self, call: Any) -> bool:
        """Whether a finished call is certain to have failed for want of a connection.

        If the wording or the private method changes, every request counts as having maybe run.
        """
        if call.code() is not grpc.StatusCode.UNAVAILABLE:
            return False
        if not (call.details() or "").lower().startswith(_NEVER_CONNECTED):
            return False
        # A handler may pass on those words from a call of its own, so the channel must confirm that
        # it has no connection. The public way to ask for its state polls on a further thread.
        check = getattr(getattr(self._channel, "_channel", None), "check_connectivity_state", None)
        try:
            return check is not None and check(False) == _TRANSIENT_FAILURE
        except ValueError:  # The channel is closed.
            return False

    def close(self) -> trio.Event:
        """Begin to close, which cancels the calls. The event is set when that is done."""
        if self._closing is None:
            # Closing blocks until grpcio's thread has seen every call end.
            self._closing = ThreadCall(self._channel.close)
            with self._changed:
                self._changed.notify()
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
            if not channel.users and channel is not self._current:
                channel.close()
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
        with trio.CancelScope(shield=True):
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
        if not self._current.users:
            self._current.close()
        self._current = successor


def _end_of_life() -> float:
    return trio.current_time() + LIFE_SECONDS * random.uniform(0.9, 1.1)
