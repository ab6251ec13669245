"""The routes that wait for change: long polls, event streams, and changes to what they watch."""

import math
from collections.abc import Container, Hashable, Iterator, Mapping
from itertools import islice

import trio

from ..._core.backend import Backend
from ..._core.errors import SourceUnavailableError
from ..._core.listening.topics import Name, iter_names
from ..._core.state.batch import Batch
from ..._core.tasks.slices import SLICE, in_slices, take_turn
from ..._http.exchange import Exchange
from ..._http.messages.heads import Headers
from ..._http.messages.refusal import Refusal
from ..._wire.limits import past_limit
from ..._wire.messages import (
    HEARTBEAT_HEADER,
    PING_OFFER,
    Cursors,
    FeedChange,
    ListenRequest,
    Names,
)
from ..call import RouteCall
from ..feeds.feed import CATCH_UP_SECONDS, Delivery, Feed, asked_whole, behind, ignore
from ..feeds.frames import frame_nowait
from ..feeds.response import BatchResponse, Poll, asks_for_stream
from ..feeds.streams import AwaitingFrame, Stream, run_attached

LONGEST_WAIT = 600.0


class Listening:
    """Opens and changes the feeds of one server, and ends them when it stops."""

    def __init__(self, backend: Backend, heartbeat: float) -> None:
        self.closed = False
        self._backend = backend
        self._hub = backend.hub
        self._stale = False
        # Batches are cached weakly, and a small one is gone as soon as it has been sent. Keeping
        # the last saves making it anew for each of many callers that connect in a row.
        self._last_first_batch: Batch | None = None
        self._heartbeat = heartbeat
        self._feeds: dict[Hashable, Feed] = {}
        self._awaiting_frame: AwaitingFrame = {}
        self._headers: Headers = ((HEARTBEAT_HEADER, b"%g" % heartbeat),)

    def open(self) -> None:
        self._stale = self._hub.freshness.reason is not None
        self._hub.freshness.observers.append(self._announce_freshness)

    def close(self) -> None:
        """End every poll and stream, and tell each caller that the server is stopping."""
        self.closed = True
        if self._announce_freshness in self._hub.freshness.observers:
            self._hub.freshness.observers.remove(self._announce_freshness)
        for feed in self._feeds.values():
            feed.subscription.close(shutting_down())

    def end_feeds_of(self, token_digests: Container[bytes]) -> None:
        """End the polls and streams of some tokens. Callers that come back are checked anew."""
        for feed in self._feeds.values():
            if feed.token_digest in token_digests:
                feed.subscription.close(SourceUnavailableError("the token's access has changed"))

    async def by_query(self, call: RouteCall) -> None:
        await self._listen(call, _read_query(call.query()), holds_keys=False)

    async def by_body(self, call: RouteCall) -> None:
        await self._listen(call, await call.read(ListenRequest), holds_keys=True)

    async def change_feed(self, call: RouteCall) -> None:
        change = await call.read(FeedChange)
        added, discarded = change.add or Cursors(), change.discard or Names()
        await call.check_keys(added.keys, added.prefixes)
        add: dict[Name, str | None] = {}
        async for cursors in in_slices(_cursors_of(added)):
            add.update(cursors)
        discard: list[Name] = []
        async for names in in_slices(iter_names(discarded.keys, discarded.prefixes)):
            discard += names
        call.release()
        key = (call.caller.digest, call.tail)
        if change.after is not None and key in self._feeds:
            # Waiting here rather than on the feed keeps its other keys flowing.
            await self._wait_for(change.after)
        await call.caller.check_read(added.keys, added.prefixes)

        feed = self._feeds.get(key)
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
                await Poll(call, feed, self._headers).run(wait)
            else:
                handed_over = await self._stream(call, feed)
        finally:
            if not handed_over:
                feed.close()

    def _open_feed(
        self,
        call: RouteCall,
        request: ListenRequest,
        cursors: Mapping[Name, str | None],
        holds_keys: bool,
    ) -> Feed:
        if not cursors and request.feed is None:
            raise Refusal(400, "name a key or a prefix to listen to; the empty prefix is every key")
        digest = call.caller.digest
        if (digest, request.feed) in self._feeds:
            raise Refusal(409, "a feed of this name is open; pick a new one for each request")
        if self.closed:
            raise shutting_down()
        subscription = self._backend.subscribe(
            cursors, ignore, holds_keys=holds_keys, after=request.after, remote=True
        )
        is_poll = not asks_for_stream(call)
        added = asked_whole(cursors) if request.history else None
        feed = Feed(self._hub, subscription, self._feeds, digest, request.feed, is_poll, added)
        self._feeds[feed.key] = feed
        return feed

    async def _stream(self, call: RouteCall, feed: Feed) -> bool:
        """Start a stream. Return whether it goes on without this task."""
        exchange = call.exchange
        offer = [PING_OFFER] if isinstance(exchange, Exchange) else []
        answer = BatchResponse(call, feed, (*self._headers, *offer))
        batch, fields = await answer.catch_up()
        if (frame := frame_nowait(batch)) is not None and frame.is_small:
            self._last_first_batch = batch
        await answer.send_event((batch, fields))
        del batch, fields, frame  # Under ASGI this task lasts as long as the stream.
        if exchange.method == "HEAD":
            await exchange.finish()
        elif isinstance(exchange, Exchange):
            Stream(exchange, feed, self._heartbeat, self._awaiting_frame)
            return True
        else:
            await run_attached(exchange, feed, self._heartbeat)
        return False

    async def _wait_for(self, snapshot_id: str) -> None:
        """Wait until the source has reached a snapshot, for longer if it is busy with a commit."""
        with self._backend.listen((), after=snapshot_id, remote=True) as listener:
            while True:
                with trio.move_on_after(CATCH_UP_SECONDS):
                    await listener.receive()
                    return
                if self._hub.committing is None:
                    raise behind(self._hub)

    def _announce_freshness(self) -> None:
        stale = self._hub.freshness.reason is not None
        if stale != self._stale:  # A new reason, as at each retry, is not worth a batch to all.
            self._stale = stale
            for feed in self._feeds.values():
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
