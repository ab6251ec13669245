"""One stream or one long poll, with the rounds that change what it watches."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from .._core.errors import AuthError, LimitError, SourceUnavailableError
from .._core.state.batch import NO_KEYS, Batch
from .._core.state.snapshots import parse_id
from .._core.tasks.nursery import open_hidden_nursery
from .._http.failover import BusyError
from .._http.pool import Connection, ConnectionFailedError, ResponseTooLargeError
from .._wire.batches import BatchMessage, decode_batch
from .._wire.codec import BadJSONError, Buffer
from .._wire.events import EventParser, ServerSentEvent, batch_too_large
from .._wire.messages import (
    EVENT_STREAM,
    HEARTBEAT_HEADER,
    JSON,
    PING_OFFER,
    STALE_HEADER,
    Cursors,
    FeedChange,
    ListenRequest,
    Names,
)
from .._wire.values import encode
from .interest import Interest, Round
from .replies import ForbiddenError, has_type, read_error, retry_after
from .servers import RemoteServer, new_feed_name
from .silence import Silence

#: All that makes a server of no use for now. Anything else is a bug, and must not be retried.
LOST = (ConnectionFailedError, ResponseTooLargeError, SourceUnavailableError)

#: Takes a batch, and the round that it answers.
Apply = Callable[[BatchMessage, Round | None], Awaitable[None]]


class HeldBackError(SourceUnavailableError):
    """A stream fell silent in the way that it does behind a proxy that buffers."""


class Sessions:
    """Runs the feed's streams and polls, one at a time.

    Each method returns when another should follow at once. It raises one of ``LOST`` if the
    server failed, and AuthError or LimitError if it refused.
    """

    def __init__(
        self, interest: Interest, silence: Silence, max_batch_bytes: int, apply: Apply
    ) -> None:
        self._interest = interest
        self._silence = silence
        self._max_batch_bytes = max_batch_bytes
        self._apply = apply
        #: What the last batch said of its server. A cursor says nothing, so this stands.
        self._stale, self._stale_reason = False, ""

    async def stream(self, server: RemoteServer, held_back_after: float = math.inf) -> None:
        """``held_back_after`` is how long the first batch may stall while polls are answered."""
        silence = self._silence
        feed = new_feed_name()
        first = await self._begin_round()
        body = self._request(feed, wait=0)
        connection = await server.pool.connect()
        parser = EventParser(self._max_batch_bytes)
        events = 0
        async with open_hidden_nursery() as nursery:
            if held_back_after < math.inf:
                nursery.start_soon(self._notice_held_back, server, first, held_back_after)
            with (
                trio.move_on_after(silence.timeout) as timer,
                await server.send(connection, "POST", "/v1/listen", body, accept=EVENT_STREAM),
            ):
                await self._check_head(server, connection, EVENT_STREAM)
                ping_at = 0.0 if PING_OFFER in connection.headers else math.inf
                while data := await connection.receive_some():
                    timer.deadline = math.inf  # Applying a batch is not the server's silence.
                    for event in parser.feed(data):
                        if await self._take_event(server, event, None if events else first):
                            if not events:
                                nursery.start_soon(
                                    self._send_rounds, server, feed, nursery.cancel_scope
                                )
                            events += 1
                    if parser.pending:
                        silence.note_progress()
                    now = trio.current_time()
                    timer.deadline = now + (silence.idle if events else silence.timeout)
                    if events:
                        silence.expect_heartbeat(now)
                    if now >= ping_at:
                        ping_at = now + silence.heartbeat / 2
                        connection.wire.write(b"\r\n")
                raise SourceUnavailableError(f"{server} closed the stream")
            # A proxy that buffers passes on only full buffers. So a large first batch can get
            # through, after which the stream falls silent at once, or in the middle of an event.
            held_back = events == 1 or (events and parser.pending)
            error = HeldBackError if held_back else SourceUnavailableError
            raise error(f"the stream from {server} has fallen silent")

    async def poll(self, server: RemoteServer) -> None:
        feed = new_feed_name()
        interest, silence = self._interest, self._silence
        if interest.has_work() or not interest.connected:
            round = await self._begin_round()
            body = self._request(feed, wait=0)
            data = await self._fetch(server, await server.pool.connect(), body, silence.timeout)
            with silence.applying():
                await self._apply(await self._decode(server, data), round)
            return

        body = self._request(feed, wait=silence.idle - silence.heartbeat)
        last_round = interest.last_confirmed
        connection = await server.pool.connect()
        async with open_hidden_nursery() as nursery:
            # A round travels on another connection, and fails if it reaches the server before the
            # poll that it is for. So it gets two tries: by the second, the poll should be there.
            nursery.start_soon(self._send_rounds, server, feed, nursery.cancel_scope, 2)
            data = await self._fetch(server, connection, body, silence.idle)
            with silence.applying():
                message = await self._decode(server, data)
                # The poll's answer names the last round that the server took. If that round's batch
                # is still on its way, this one lacks its keys, so it is dropped.
                if max(message.round, last_round) == interest.last_confirmed:
                    await self._apply(message, None)

    async def _take_event(
        self, server: RemoteServer, event: ServerSentEvent, first: Round | None
    ) -> bool:
        """Apply an event, and return whether it was a batch or a fresh cursor.

        ``first`` is the round that opened the stream, until its batch has come.
        """
        if event.name == b"shutdown":
            # It may be stopping, or our token's access may have changed. The next attempt tells.
            raise SourceUnavailableError(f"{server} has asked this client to reconnect")
        if event.name != b"message":
            return False
        if event.data is not None:
            with self._silence.applying():
                message = await self._decode(server, event.data)
                round = self._interest.round
                answers = round is not None and (round is first or message.round == round.number)
                await self._apply(message, round if answers else None)
            return True
        if not event.id or first is not None:
            return False
        if not parse_id(cursor := event.id.decode(errors="replace"))[0]:
            raise SourceUnavailableError(f"{server}: {cursor[:60]!r} is no snapshot id")
        batch = Batch({}, NO_KEYS, cursor)
        message = BatchMessage(batch, stale=self._stale, stale_reason=self._stale_reason)
        await self._apply(message, None)
        return True

    async def _notice_held_back(self, server: RemoteServer, first: Round, seconds: float) -> None:
        """Raise HeldBackError if the first batch stalls while the server answers a poll.

        A server that is slow to sync would be slow to answer both, so a proxy must be the cause.
        """
        since = trio.current_time()

        def is_silent() -> bool:
            return not first.ended.is_set() and self._silence.progress_at <= since

        while not first.ended.is_set():
            await trio.sleep_until(since + seconds)
            if not is_silent():
                since = max(since, self._silence.progress_at)
            elif await server.probe() and is_silent():
                raise HeldBackError(f"the stream from {server} is held back")
            else:
                since = trio.current_time()

    async def _send_rounds(
        self, server: RemoteServer, feed: str, session: trio.CancelScope, tries: int = 1
    ) -> None:
        """Carry rounds to the live feed. If one fails, end the session: the next will carry it."""
        interest = self._interest
        while True:
            await interest.wait_for_work()
            round = await self._begin_round()
            add, drop = Cursors.of(interest.cursors(round.add)), Names.of(round.drop)
            body = encode(FeedChange(round.number, add, drop, interest.barrier.write_to_await()))
            try:
                for _ in range(tries):
                    if await self._change(server, feed, round, body):
                        break
                else:
                    break
            except ForbiddenError as error:
                # The server has not taken the round, so the feed is as it was.
                if interest.has_lost_all(error.names) or not interest.note_forbidden(
                    error.names, error.about
                ):
                    break
            except (*LOST, AuthError):
                break
            await round.ended.wait()
        session.cancel()

    async def _change(self, server: RemoteServer, feed: str, round: Round, body: bytes) -> bool:
        """Send a round to the feed, and return whether the feed took it."""
        with trio.move_on_after(self._silence.timeout / 2) as timer:
            connection = await server.pool.connect()
            with await server.send(connection, "PATCH", f"/v1/feeds/{feed}", body) as response:
                status = response.status
                if status in (403, 413):
                    raise await read_error(response)
                reply = await self._read(response, timer)
        if timer.cancelled_caught:
            raise SourceUnavailableError(f"{server} did not answer")
        if status == 200 and not round.ended.is_set():
            with self._silence.applying():
                await self._apply(await self._decode(server, reply), round)
        return status in (200, 202)

    async def _fetch(
        self, server: RemoteServer, connection: Connection, body: bytes, seconds: float
    ) -> Buffer:
        """Return the body of a poll's answer, which must begin within some seconds."""
        belief = (STALE_HEADER, b"true" if self._stale else b"false")
        with (
            trio.move_on_after(seconds) as timer,
            await server.send(connection, "POST", "/v1/listen", body, belief),
        ):
            await self._check_head(server, connection, JSON)
            return await self._read(connection, timer)
        raise SourceUnavailableError(f"{server} did not answer a poll in time")

    async def _read(self, response: Connection, timer: trio.CancelScope) -> Buffer:
        """A body of any length, for as long as it keeps coming."""
        body = bytearray()
        while part := await response.receive_some():
            body += part
            if len(body) > self._max_batch_bytes:
                raise batch_too_large(self._max_batch_bytes)
            self._silence.note_progress()
            timer.deadline = trio.current_time() + self._silence.idle
        return body

    async def _decode(self, server: RemoteServer, data: Buffer) -> BatchMessage:
        try:
            message = await decode_batch(data, keep_bytes=self._interest.holds_everything)
        except BadJSONError as error:
            raise SourceUnavailableError(f"{server} did not send a batch: {error}") from None
        self._stale, self._stale_reason = message.stale, message.stale_reason
        return message

    async def _check_head(
        self, server: RemoteServer, response: Connection, media_type: bytes
    ) -> None:
        if response.status != 200:
            error = await read_error(response)
            if isinstance(error, AuthError | LimitError):
                raise error
            raise BusyError(str(error), retry_after(response))
        if not has_type(response, media_type):
            problem = f"the answer is not {media_type.decode()}; is the URL right?"
            raise SourceUnavailableError(f"{server}: {problem}")
        self._silence.learn_heartbeat(response.header(HEARTBEAT_HEADER) or b"")

    async def _begin_round(self) -> Round:
        round = await self._interest.begin_round()
        self._silence.expect_answer()
        return round

    def _request(self, feed: str, wait: float) -> bytes:
        interest = self._interest
        names = [*interest.mirrored, *(interest.round.add if interest.round else ())]
        cursors = interest.cursors(names)
        after = interest.floor()
        return encode(ListenRequest.of(cursors, wait=wait, after=after, feed=feed, history=True))


async def streams_pass(server: RemoteServer, seconds: float) -> bool:
    """Try a stream of no keys, beside the polls."""
    body = encode(ListenRequest(feed=new_feed_name()))
    with trio.move_on_after(seconds), suppress(ConnectionFailedError):
        connection = await server.pool.connect()
        with await server.send(connection, "POST", "/v1/listen", body, accept=EVENT_STREAM):
            return connection.status == 200 and bool(await connection.receive_some())
    return False
