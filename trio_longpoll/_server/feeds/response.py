"""The response to a listen request: the whole of a long poll, or the start of a stream."""

import random
from functools import lru_cache

import trio

from ..._core.state.batch import Batch
from ..._http.exchange import Exchange
from ..._http.messages.heads import Headers
from ..._wire.messages import EVENT_STREAM, JSON, STALE_HEADER
from ..call import RouteCall, showing_progress
from .feed import CATCH_UP_SECONDS, Delivery, Feed, behind, ignore
from .frames import Frame, frame_nowait, make_frame

#: The seconds between signs of life while a batch is being prepared.
PROGRESS_INTERVAL = 0.25

STREAM_HEADERS: Headers = (
    (b"content-type", EVENT_STREAM),
    (b"x-accel-buffering", b"no"),  # Without this, nginx buffers events.
)
STALE_HEADERS: Headers = ((STALE_HEADER, b"true"),)


class BatchResponse:
    """The response that carries one batch: a poll's answer, or the start of a stream.

    Its head is normally held back until the batch is ready, so that a failure can have a status.
    When the batch takes long, the head goes ahead of it, followed by filler that readers skip:
    spaces before JSON, and comments on a stream.
    """

    __slots__ = ("_call", "_feed", "_headers")

    def __init__(self, call: RouteCall, feed: Feed, headers: Headers) -> None:
        self._call = call
        self._feed = feed
        self._headers = headers

    async def catch_up(self) -> Delivery:
        """Take a batch that is due as soon as the source has all that the caller has seen."""
        feed = self._feed
        while (delivery := await feed.receive(trio.current_time() + CATCH_UP_SECONDS)) is None:
            if feed.hub.committing is None:
                raise behind(feed.hub)
            # A large publish is being committed, so the source is busy rather than behind.
            async with showing_progress(self._send_filler, PROGRESS_INTERVAL):
                await feed.hub.settled()
        return delivery

    async def send_json(self, delivery: Delivery) -> None:
        """Send a batch as the whole of the response."""
        exchange = self._call.exchange
        batch, fields = delivery
        parts = (await self._frame(batch)).as_json(fields)
        if exchange.started:
            exchange.write(*parts, b"\n")
            await exchange.finish()
        else:
            await exchange.respond(200, self._head(), *parts, b"\n")

    async def send_event(self, delivery: Delivery) -> None:
        """Send a batch as the first event of a stream."""
        exchange = self._call.exchange
        batch, fields = delivery
        parts = (await self._frame(batch)).as_event(fields)
        if not exchange.started:
            exchange.start(200, self._head(), until_close=True)
        exchange.write(retry_line(), *parts)
        await exchange.flush()

    async def _frame(self, batch: Batch) -> Frame:
        if (frame := frame_nowait(batch)) is not None:
            return frame
        async with showing_progress(self._send_filler, PROGRESS_INTERVAL):
            return await make_frame(batch)

    async def _send_filler(self) -> None:
        exchange, is_poll = self._call.exchange, self._feed.is_poll
        if not exchange.started:
            exchange.start(200, self._head(), until_close=not is_poll)
        exchange.write(b" " if is_poll else b":\n")
        await exchange.flush()

    def _head(self) -> Headers:
        kind = ((b"content-type", JSON),) if self._feed.is_poll else STREAM_HEADERS
        stale = () if self._feed.hub.freshness.reason is None else STALE_HEADERS
        return (*kind, *self._call.response_headers, *self._headers, *stale)


class Poll(BatchResponse):
    """A long poll, from its first batch to its answer.

    A waiting poll keeps its request's task. Waking that task, and cleaning up after the request,
    cost several times as much as sending the answer. So on the built-in server the reactor first
    answers all the polls that are due, and only then wakes their tasks.
    """

    __slots__ = ("_answer", "_error", "_is_sent", "_waiting")

    def __init__(self, call: RouteCall, feed: Feed, headers: Headers) -> None:
        super().__init__(call, feed, headers)
        self._answer: Delivery | None = None
        #: Set only while the poll's task waits and the reactor may answer. Cancelling wakes it.
        self._waiting: trio.CancelScope | None = None
        #: What has come of the reactor's attempt to answer.
        self._is_sent = False
        self._error: Exception | None = None

    async def run(self, wait: float) -> None:
        """Answer with the first batch that has news, or with an empty one after ``wait``."""
        call, feed = self._call, self._feed
        batch, fields = first = await self.catch_up()
        # The server may have become stale, or current, between two polls. A caller says in a header
        # what it last heard, and is answered at once if that is no longer true.
        misled = call.header(STALE_HEADER) == ("false" if "stale" in fields else "true")
        news = batch.changed or batch.removed or batch.reset or batch.complete or misled
        if news or not wait or call.exchange.started:
            feed.is_answered = True
            await self.send_json(first)
            return
        # Polls that began together must not keep ending together.
        deadline = trio.current_time() + wait * (1 - random.random() / 16)
        while self._answer is None:
            if (delivery := feed.take()) is not None:
                self._accept(delivery)
            elif trio.current_time() < deadline:
                await self._wait(deadline)
            else:
                feed.force_batch()
                self._accept(await self.catch_up())
        if not self._is_sent:
            await self.send_json(self._answer)

    def _accept(self, delivery: Delivery) -> None:
        """Keep a batch as the answer, unless a round waits for it: then the poll goes on."""
        feed = self._feed
        if feed.answer is None:
            feed.is_answered = True
            self._answer = delivery
        else:
            feed.answer.send_nowait(delivery)
            feed.answer = None

    async def _wait(self, deadline: float) -> None:
        """Wait until the poll is due or has been answered, or until the deadline."""
        exchange, subscription = self._call.exchange, self._feed.subscription
        self._waiting = scope = trio.CancelScope(deadline=deadline)
        if isinstance(exchange, Exchange):
            reactor = exchange.connection.wire.reactor
            subscription.on_due = lambda _: reactor.soon(self._answer_nowait, exchange)
        else:
            subscription.on_due = lambda _: scope.cancel()
        try:
            with scope:
                await exchange.wait_gone()
                if not self._is_sent:
                    raise trio.BrokenResourceError("the caller has gone")
        finally:
            self._waiting, subscription.on_due = None, ignore
        if self._error is not None:
            raise self._error

    def _answer_nowait(self, exchange: Exchange) -> None:
        """Take the answer, send it if it is short, and leave the rest to the poll's task."""
        if self._waiting is None:
            return
        try:
            if (delivery := self._feed.take()) is not None:
                self._accept(delivery)
            if self._answer is None:
                return
            batch, fields = self._answer
            if not exchange.started and (frame := frame_nowait(batch)) and frame.is_small:
                exchange.answer(200, self._head(), b"".join((*frame.as_json(fields), b"\n")))
                self._is_sent = True
        except Exception as error:
            self._error = error
        exchange.connection.wire.reactor.soon(self._waiting.cancel)
        self._waiting = None


def retry_line() -> bytes:
    """Tells an EventSource when to reconnect. It is random, so that not all return at once."""
    return b"retry: %d\n" % (500 + 2500 * random.random())


def asks_for_stream(call: RouteCall) -> bool:
    """Whether the Accept header names event streams. A weight of zero rules a type out."""
    return _accepts_events(call.header(b"accept") or "")


@lru_cache(maxsize=16)
def _accepts_events(accept: str) -> bool:
    for choice in "".join(accept.lower().split()).split(","):
        media_type, *parameters = choice.split(";")
        if media_type == EVENT_STREAM.decode():
            return not any(each.rstrip("0.") == "q=" for each in parameters)
    return False


async def send_empty_stream(call: RouteCall, reason: str) -> None:
    """Turn a caller of a stream away for now, in the one way after which an EventSource returns.

    Any status but 200 makes it give up for good, whereas it reconnects to a stream that ends.
    """
    comment = f": unavailable: {' '.join(reason.split())}\n\n".encode(errors="replace")
    headers = (*STREAM_HEADERS, *call.response_headers)
    await call.exchange.respond(200, headers, retry_line(), comment)
