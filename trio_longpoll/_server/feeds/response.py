"""The response to a listen request: the whole of a long poll, or the start of a stream."""

import random
from collections.abc import Callable
from functools import lru_cache

import trio

from ..._http.exchange import Exchange as BuiltInExchange
from ..._http.messages.heads import Headers
from ..._wire.messages import EVENT_STREAM, JSON, STALE_HEADER
from ..call import AnyExchange, RouteCall, showing_progress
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
        parts = (await self._frame(delivery)).as_json(delivery.fields)
        if exchange.started:
            exchange.write(*parts, b"\n")
            await exchange.finish()
        else:
            await exchange.respond(200, self._head(), *parts, b"\n")

    def send_json_nowait(self, delivery: Delivery) -> bool:
        """Like ``send_json``, for a short batch on the built-in server. Return whether it was."""
        exchange = self._call.exchange
        if not isinstance(exchange, BuiltInExchange) or exchange.started:
            return False
        if (frame := frame_nowait(delivery.batch)) is None or not frame.is_small:
            return False
        exchange.answer(200, self._head(), b"".join((*frame.as_json(delivery.fields), b"\n")))
        return True

    def after_others(
        self, step: Callable[[], object], under_asgi: Callable[[], object] | None = None
    ) -> None:
        """Have the built-in server run a step, after those that are due already."""
        if isinstance(exchange := self._call.exchange, BuiltInExchange):
            exchange.connection.wire.reactor.soon(step)
        else:
            (under_asgi or step)()

    async def send_event(self, delivery: Delivery) -> None:
        """Send a batch as the first event of a stream."""
        exchange = self._call.exchange
        parts = (await self._frame(delivery)).as_event(delivery.fields)
        if not exchange.started:
            exchange.start(200, self._head(), until_close=True)
        exchange.write(retry_line(), *parts)
        await exchange.flush()

    async def _frame(self, delivery: Delivery) -> Frame:
        if (frame := frame_nowait(delivery.batch)) is not None:
            return frame
        async with showing_progress(self._send_filler, PROGRESS_INTERVAL):
            return await make_frame(delivery.batch)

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


class Poll:
    """One wait of a long poll, and what has come of it."""

    __slots__ = ("_answer", "_feed", "delivery", "error", "is_over", "is_sent", "scope")

    def __init__(self, feed: Feed, answer: BatchResponse, deadline: float) -> None:
        self._feed = feed
        self._answer = answer
        #: Cancelling it wakes the poll's task.
        self.scope = trio.CancelScope(deadline=deadline)
        #: Whether that task has stopped waiting. From then on, no other may serve the poll.
        self.is_over = False
        #: The batch that answers the poll, once it has been taken.
        self.delivery: Delivery | None = None
        self.is_sent = False
        #: What went wrong while another task served the poll, for its own task to raise.
        self.error: Exception | None = None

    def take(self) -> None:
        """Take the batch that is due, if there is one."""
        if (batch := self._feed.take()) is not None:
            self.accept(Delivery(batch, self._feed.fields_for(batch)))

    def accept(self, delivery: Delivery) -> None:
        """Keep a batch as the answer, unless a round waits for it: then the poll goes on."""
        feed = self._feed
        if feed.answer is None:
            feed.is_answered = True
            self.delivery = delivery
        else:
            feed.answer.send_nowait(delivery)
            feed.answer = None

    def serve(self) -> None:
        """Answer the poll as far as needs no waiting, and wake its task if that must now go on."""
        if self.is_over:
            return
        try:
            self.take()
            if self.delivery is None:
                return
            self.is_sent = self._answer.send_json_nowait(self.delivery)
        except Exception as error:
            self.error = error
        self.is_over = True
        self._answer.after_others(self.scope.cancel)


async def wait_and_answer(
    exchange: AnyExchange,
    feed: Feed,
    answer: BatchResponse,
    wait: float,
) -> None:
    """Answer with the next batch, or with an empty one once ``wait`` seconds have passed."""
    # Polls that began together must not keep ending together.
    deadline = trio.current_time() + wait * (1 - random.random() / 16)
    while True:
        poll = Poll(feed, answer, deadline)
        poll.take()
        if poll.delivery is None and trio.current_time() < deadline:
            await _wait(exchange, feed, answer, poll)
        elif poll.delivery is None:
            feed.force_batch()
            poll.accept(await answer.catch_up())
        if poll.is_sent:
            return None
        if poll.delivery is not None:
            return await answer.send_json(poll.delivery)


async def _wait(exchange: AnyExchange, feed: Feed, answer: BatchResponse, poll: Poll) -> None:
    """Wait until the poll is due or has been served, or until its deadline."""
    subscription = feed.subscription
    subscription.on_due = lambda _: answer.after_others(poll.serve, poll.scope.cancel)
    try:
        with poll.scope:
            await exchange.wait_gone()
            if not poll.is_sent:
                raise trio.BrokenResourceError("the caller has gone")
    finally:
        poll.is_over = True
        subscription.on_due = ignore
    if poll.error is not None:
        raise poll.error
