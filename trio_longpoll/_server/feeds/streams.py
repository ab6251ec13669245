"""Event streams, from their second batch on.

A task and a nursery for each stream would cost over ten kilobytes, and waking it costs more than
writing an event. So on the built-in server a stream has no task: the reactor calls it when its
socket is ready. Under an ASGI server it must keep its request's task, in ``run_attached``.

A stream holds one event at most. While that is unsent, further changes only add to what its
subscription has pending, so a slow caller costs little and delays no one.
"""

import logging
import math
from collections.abc import Mapping

import trio

from ..._core.errors import LongPollError
from ..._core.state.batch import Batch
from ..._core.tasks.nursery import open_hidden_nursery
from ..._core.tasks.timers import Deadline
from ..._http.exchange import Exchange
from ..._wire import events
from ..._wire.messages import SILENT_HEARTBEATS
from ..call import AnyExchange
from .feed import Feed
from .frames import Frame, frame_nowait, make_frame

logger = logging.getLogger("trio_longpoll.server")

#: Heartbeats are due at multiples of this share of their interval. That bounds how often the server
#: wakes, however many streams there are.
HEARTBEAT_SLACK = 1 / 16

#: By the id of a large batch: a server's streams that wait for its frame, with their own fields.
AwaitingFrame = dict[int, list[tuple["Stream", Mapping[str, object]]]]


class Stream:
    """Takes over a response that has been sent its first batch, and closes its feed in the end.

    The server counts it among its connections, so it gets their grace when the server stops.
    """

    __slots__ = (
        *("_awaiting_frame", "_batch", "_feed", "_heartbeat", "_interval", "_is_encoding"),
        *("_server", "_silent_at", "wire"),
    )

    def __init__(
        self, exchange: Exchange, feed: Feed, heartbeat: float, awaiting_frame: AwaitingFrame
    ) -> None:
        self._feed, self._interval, self._awaiting_frame = feed, heartbeat, awaiting_frame
        self._server = exchange.connection.server
        self._server.machines.add(self)
        self.wire, _ = exchange.connection.take_over(self)
        #: The batch that is being sent. While it lives, others that are due it share its bytes.
        self._batch: Batch | None = None
        self._is_encoding = False
        #: When a caller that has begun to send pings counts as gone, unless it sends another.
        self._silent_at = math.inf
        self._heartbeat = Deadline(self.wire.reactor.timers, self._beat)
        self._set_heartbeat()
        feed.subscription.on_due = self._note_due
        self._note_due()

    def _note_due(self, _: object = None) -> None:
        self.wire.reactor.soon(self.wrote)

    def wrote(self) -> None:
        """Send what is due, unless the last event is still on its way."""
        wire, feed = self.wire, self._feed
        if wire.is_backed_up or self._is_encoding:
            return
        self._batch = None
        try:
            if not wire.can_write or feed.subscription.error is not None:
                wire.write(events.SHUTDOWN)
                self.close()
            elif (delivery := feed.take()) is not None:
                batch, fields = delivery
                self._batch = batch
                if (frame := frame_nowait(batch)) is not None:
                    self.send(frame, fields)
                else:
                    self._is_encoding = True
                    waiting = self._awaiting_frame.setdefault(id(batch), [])
                    if not waiting:
                        self._server.start_soon(_send_large, batch, self._awaiting_frame)
                    waiting.append((self, fields))
        except Exception:
            logger.exception("a stream has failed, and is closed")
            self.close()

    def send(self, frame: Frame, fields: Mapping[str, object]) -> None:
        for part in frame.as_event(fields) if fields else frame.event:
            self.wire.write(part)
        if not self.wire.is_backed_up:
            self._batch = None
        if self._is_encoding:
            self._is_encoding = False
            self._note_due()

    def received(self, data: bytes) -> None:
        """Whatever a caller sends on a stream is a ping."""
        self._silent_at = self.wire.reactor.now + SILENT_HEARTBEATS * self._interval

    def close(self, reason: str = "") -> None:
        self.wire.close(cleanly=True)
        if self in self._server.machines:
            self._heartbeat.close()
            self._feed.close()
            self._server.forget(self)

    ended = broke = close

    def _beat(self) -> None:
        if self.wire.reactor.now >= self._silent_at:
            self.close()
            return
        if not (self.wire.is_backed_up or self._is_encoding):
            self.wire.write(self._feed.heartbeat())
        self._set_heartbeat()

    def _set_heartbeat(self) -> None:
        step = HEARTBEAT_SLACK * self._interval
        due = self.wire.reactor.clock() + self._interval + step / 2
        self._heartbeat.set(min(due - due % step, self._silent_at))


async def _send_large(batch: Batch, awaiting_frame: AwaitingFrame) -> None:
    """Encode a batch in slices, once, and send it to all the streams that wait for it."""
    waiting = awaiting_frame[id(batch)]
    try:
        frame = await make_frame(batch)
        for stream, fields in waiting:
            stream.wire.reactor.soon(stream.send, frame, fields)
    except Exception:
        logger.exception("failed to encode a batch, so its %d streams end", len(waiting))
        for stream, _ in waiting:
            stream.close()
    finally:
        del awaiting_frame[id(batch)]


async def run_attached(exchange: AnyExchange, feed: Feed, heartbeat: float) -> None:
    """Send batches and heartbeats, until the subscription ends or the caller goes."""
    async with open_hidden_nursery() as nursery:
        nursery.start_soon(_end_when_gone, exchange, feed, name="notice a stream's departure")
        try:
            while True:
                next_heartbeat = trio.current_time() + heartbeat
                while trio.current_time() < next_heartbeat:
                    await _send_next_batch(exchange, feed, next_heartbeat)
                exchange.write(feed.heartbeat())
                await exchange.flush()
        except (LongPollError, trio.ClosedResourceError):
            exchange.write(events.SHUTDOWN)
        await exchange.finish()


async def _send_next_batch(exchange: AnyExchange, feed: Feed, deadline: float) -> None:
    if (delivery := await feed.receive(deadline)) is not None:
        # The batch is held until it is sent, so that others which are due the same find its frame.
        batch, fields = delivery
        frame = frame_nowait(batch) or await make_frame(batch)
        exchange.write(*(frame.as_event(fields) if fields else frame.event))
        await exchange.flush()


async def _end_when_gone(exchange: AnyExchange, feed: Feed) -> None:
    await exchange.wait_gone()
    feed.subscription.close(trio.BrokenResourceError("the caller has gone"))
