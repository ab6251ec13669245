"""The routes that wait for change: long polls, event streams, and changes to what they watch."""

import math
from collections.abc import Container, Iterator, Mapping
from itertools import islice

import trio

from ..._core.backend import Backend
from ..._core.errors import SourceUnavailableError
from ..._core.listening.topics import Name, names_of
from ..._core.state.batch import Batch
from ..._core.tasks.slices import SLICE, in_slices, take_turn
from ..._http.exchange import Exchange as BuiltInExchange
from ..._http.messages.heads import Headers
from ..._http.messages.refusal import Refusal
from ..._wire.limits import past_limit
from ..._wire.messages import (
    HEARTBEAT_HEADER,
    PING_OFFER,
    STALE_HEADER,
    Cursors,
    FeedChange,
    ListenRequest,
)
from ..call import RouteCall
from ..feeds.feed import CATCH_UP_SECONDS, Delivery, Feed, Feeds, behind, ignore, wait_due
from ..feeds.frames import frame_nowait
from ..feeds.response import BatchResponse, asks_for_stream, wait_and_answer
from ..feeds.streams import EventStreams, Stream, run_attached

LONGEST_WAIT = 600.0


class Listening:
    """Opens and changes feeds. Given ``streams``, it hands each stream to them once started."""

    def __init__(self, backend: Backend, heartbeat: float, streams: EventStreams | None) -> None:
        self.closed = False
        self._backend = backend
        self._hub = backend.hub
        self._stale = False
        # Batches are cached weakly, and a small one is gone as soon as it has been sent. Keeping
        # the last saves making it anew for each of many callers that connect in a row.
        self._last_first_batch: Batch | None = None
        self._heartbeat = heartbeat
        self._streams = streams
        self._feeds = Feeds() if streams is None else streams.feeds
        self._poll_headers: Headers = ((HEARTBEAT_HEADER, b"%g" % heartbeat),)
        self._stream_headers = (*self._poll_headers, *([PING_OFFER] if streams else []))

    def open(self) -> None:
        self._stale = self._hub.freshness.reason is not None
        self._hub.freshness.observers.append(self._announce_freshness)

    def close(self) -> None:
        """End every poll and stream, each with a word to its caller."""
        self.closed = True
        if self._announce_freshness in self._hub.freshness.observers:
            self._hub.freshness.observers.remove(self._announce_freshness)
        for feed in self._feeds:
            feed.subscription.close(shutting_down())

    def end_feeds_of(self, token_digests: Container[bytes]) -> None:
        """End the polls and streams of some tokens. Callers that come back are checked anew."""
        for feed in self._feeds:
            if feed.token_digest in token_digests:
                feed.subscription.close(SourceUnavailableError("the token's access has changed"))

    async def by_query(self, call: RouteCall) -> None:
        await self._listen(call, _read_query(call.query()), holds_keys=False)

    async def by_body(self, call: RouteCall) -> None:
        await self._listen(call, await call.read(ListenRequest), holds_keys=True)

    async def change_feed(self, call: RouteCall) -> None:
        change = await call.read(FeedChange)
        add: dict[Name, str | None] = {}
        discard: list[Name] = []
        if change.add:
            await call.check_keys(change.add.keys, change.add.prefixes)
            async for cursors in in_slices(_cursors_of(change.add)):
                add.update(cursors)
        if change.discard:
            async for keys in in_slices(change.discard.keys):
                discard += names_of(keys, ())
            discard += names_of((), change.discard.prefixes)
        call.release()
        feed_key = call.caller.feed_key(call.tail)
        feed = self._feeds.named(feed_key)
        if change.after is not None and feed:
            # Waiting here rather than on the feed keeps its other keys flowing.
            await self._wait_for(change.after)
        if change.add:
            await call.caller.check_read(change.add.keys, change.add.prefixes)

        feed = self._feeds.named(feed_key)
        if feed is None:
            raise _no_feed()
        if feed.in_round or feed.is_answered:
            raise Refusal(409, "the feed has not yet sent its last round's batch; wait for that")
        watched = feed.subscription.names
        count = len(watched) + len(add)
        if count > call.limits.max_keys:  # The exact count takes a pass over all the names.
            count -= sum(name in watched for name in {*add, *discard})
        if count > call.limits.max_keys:
            raise past_limit(f"the feed would watch {count} keys", "max_keys", call.limits)

        if not feed.is_poll:
            await feed.change(change.round, add, discard)
            await call.reply({"round": change.round}, 202)
            return
        feed.answer, answers = trio.open_memory_channel[Delivery](1)
        await feed.change(change.round, add, discard)
        try:
            delivery = await answers.receive()
        except trio.EndOfChannel:
            raise _no_feed() from None
        await BatchResponse(call, feed, ()).send_json(delivery)

    async def _listen(self, call: RouteCall, request: ListenRequest, holds_keys: bool) -> None:
        await call.check_keys(request.keys, request.prefixes)
        # No checkpoint may come between this and the opening of the feed: a change of the grant
        # must either be seen here, or find the feed and end it.
        if call.caller.digest is not None:
            await call.caller.check_read(request.keys, request.prefixes)
        last_event_id = call.header(b"last-event-id")
        holds_keys = holds_keys and not last_event_id
        cursors = _cursors_of(request, last_event_id)
        feed = self._open_feed(call, request, dict(islice(cursors, SLICE)), holds_keys)
        wait = 0 if call.exchange.method == "HEAD" else min(request.wait, LONGEST_WAIT)
        handed_over = False
        try:
            while more := dict(islice(cursors, SLICE)):
                await take_turn()
                feed.add(more, holds_keys)
            del request  # The wait may be long, and the request large.
            call.release()
            if feed.is_poll:
                await self._poll(call, feed, wait)
            else:
                handed_over = await self._stream(call, feed)
        finally:
            if not handed_over:
                self._feeds.close(feed)

    def _open_feed(
        self,
        call: RouteCall,
        request: ListenRequest,
        cursors: Mapping[Name, str | None],
        holds_keys: bool,
    ) -> Feed:
        if not cursors and request.feed is None:
            raise Refusal(400, "name a key or a prefix to listen to; the empty prefix is every key")
        feed_key = call.caller.feed_key(request.feed)
        if self._feeds.named(feed_key):
            raise Refusal(409, "a feed of this name is open; pick a new one for each request")
        if self.closed:
            raise shutting_down()
        subscription = self._backend.subscribe(
            cursors, ignore, holds_keys=holds_keys, after=request.after, remote=True
        )
        feed = Feed(
            self._hub,
            subscription,
            cursors,
            name=feed_key,
            token_digest=call.caller.digest,
            history=request.history,
            is_poll=not asks_for_stream(call),
        )
        self._feeds.add(feed)
        return feed

    async def _poll(self, call: RouteCall, feed: Feed, wait: float) -> None:
        answer = BatchResponse(call, feed, self._poll_headers)
        first = await answer.catch_up()
        batch = first.batch
        # The server may have become stale, or current, between two polls. A caller says in a header
        # what it last heard, and is answered at once if that is no longer true.
        misled = call.header(STALE_HEADER) == ("false" if "stale" in first.fields else "true")
        news = batch.changed or batch.removed or batch.reset or batch.complete or misled
        if wait and not news and not call.exchange.started:
            await wait_and_answer(call.exchange, feed, answer, wait)
        else:
            feed.is_answered = True
            await answer.send_json(first)

    async def _stream(self, call: RouteCall, feed: Feed) -> bool:
        """Start a stream. Return whether it goes on without this task."""
        exchange = call.exchange
        answer = BatchResponse(call, feed, self._stream_headers)
        first = await answer.catch_up()
        if (frame := frame_nowait(first.batch)) is not None and frame.is_small:
            self._last_first_batch = first.batch
        await answer.send_event(first)
        del first, frame
        if exchange.method == "HEAD":
            await exchange.finish()
        elif self._streams is None or self.closed or not isinstance(exchange, BuiltInExchange):
            await run_attached(exchange, feed, self._heartbeat)
        else:
            Stream(self._streams, exchange, feed)
            return True
        return False

    async def _wait_for(self, snapshot_id: str) -> None:
        subscription = self._backend.subscribe({}, ignore, after=snapshot_id, remote=True)
        deadline = trio.current_time() + CATCH_UP_SECONDS
        try:
            while subscription.take() is None:
                if trio.current_time() < deadline:
                    await wait_due(subscription, deadline)
                elif self._hub.committing is not None:
                    await self._hub.settled()
                else:
                    raise behind(self._hub)
        finally:
            subscription.close()

    def _announce_freshness(self) -> None:
        stale = self._hub.freshness.reason is not None
        if stale != self._stale:  # A new reason, as at each retry, is not worth a batch to all.
            self._stale = stale
            for feed in self._feeds:
                feed.force_batch()


def shutting_down() -> SourceUnavailableError:
    return SourceUnavailableError("the server is shutting down")


def _cursors_of(
    request: Cursors, last_event_id: str | None = None
) -> Iterator[tuple[Name, str | None]]:
    """A request's names and their cursors, all of which ``Last-Event-ID`` replaces."""
    for key, cursor in request.keys.items():
        yield Name(key, False), last_event_id or cursor
    for prefix, cursor in request.prefixes.items():
        yield Name(prefix, True), last_event_id or cursor


def _read_query(query: Mapping[str, list[str]]) -> ListenRequest:
    since: str | None = query.get("since", [""])[-1] or None
    wait = query.get("wait", ["30"])[-1]
    try:
        seconds = float(wait)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise Refusal(400, f"wait must be a number of seconds from 0 up, not {wait!r}")
    keys, prefixes = query.get("key", ()), query.get("prefix", ())
    return ListenRequest(dict.fromkeys(keys, since), dict.fromkeys(prefixes, since), seconds)


def _no_feed() -> Refusal:
    return Refusal(404, "no such feed is open on this server; listen again with all that you watch")
