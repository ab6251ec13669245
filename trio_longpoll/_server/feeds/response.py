"""The response to a listen request, up to the end of its first batch."""

import random
from collections.abc import Callable
from functools import lru_cache

import trio

from ..._http.exchange import Exchange as BuiltInExchange
from ..._http.messages.heads import Headers
from ..._wire.messages import EVENT_STREAM, JSON, STALE_HEADER
from ..requests.call import RouteCall
from ..requests.progress import showing_progress
from .feed import CATCH_UP_SECONDS, Delivery, Feed, behind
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
