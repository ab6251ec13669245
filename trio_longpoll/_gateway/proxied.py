"""One request's way to a replica, and its response's way back.

A small request with a small response runs on the caller's connection's task alone, in one cancel
scope. Only a streamed request body or a WebSocket adds tasks.

The scope is cancelled when the caller leaves, and its deadline is whichever limit applies now:

* ``reply_timeout`` from when the whole request is here until the head of the response;
* ``stall_timeout`` while a body moves, in either direction, starting again with each part;
* none once the connection has become a WebSocket.
"""

import math
from typing import Any

import trio

from .._core.tasks.nursery import open_hidden_nursery
from .._http.connection import Connection, ConnectionFailedError, ResponseTooLargeError
from .._http.exchange import Exchange
from .._http.heads import Headers, end_to_end
from .._http.tunnel import splice
from .._routing.calls import tracing
from .._routing.calls.call import Call, CallSpec
from .._routing.errors import ReplicaBusyError
from .._routing.replicas.attempt import Attempt
from .._routing.tasks.chunks import Reader
from .._routing.tasks.driver import Driver
from .._routing.tasks.nesting import Frame
from .._routing.transport import Reply
from ..transports.http import _messages as messages
from .bodies import REPLAY_BYTES, BufferBudget, HeldBody, Upload
from .errors import ROUTING_ERRORS, GatewayError, from_routing
from .headers import NOT_FOR_CALLERS, HeaderRules, offers_websocket, stated_patience, upgrade_demand
from .settings import GatewaySettings
from .upstream import Upstream, UpstreamResponse

_CLOSE = b"connection: close\r\n"
_UPGRADE = b"connection: upgrade\r\nupgrade: websocket\r\n"

#: How much of a response is held for a replica that answers before it has read a held body.
EARLY_RESPONSE_BYTES = 64 * 2**20


class ProxiedRequest:
    """Owns a request's call on the router, and the connections that its attempts have opened."""

    def __init__(
        self,
        exchange: Exchange,
        settings: GatewaySettings,
        rules: HeaderRules,
        budget: BufferBudget,
    ) -> None:
        #: For the log: the replica that was tried last, and what the caller has been sent.
        self.replica: str | None = None
        self.status = 0
        self.sent_bytes = 0
        #: Fields of the request's ``CallSpec``, such as its key. Set them before ``run``.
        self.routing: dict[str, Any] = {}
        #: A body that has not been read into this before ``run`` is streamed.
        self.body = HeldBody(budget)
        self._exchange = exchange
        self._rules = rules
        self._settings = settings
        self._call: Call | None = None
        self._connections: dict[Attempt, Connection] = {}
        self._upload: Upload | None = None
        self._reader: Reader | None = None
        self._error: GatewayError | None = None
        self._gone = False

    async def run(self, driver: Driver) -> None:
        """Pass the request on, and its response back.

        Raises:
            GatewayError: There is no response, or it has broken off.
        """
        exchange, settings = self._exchange, self._settings
        self._driver, self._door = driver, driver.door
        self._lines = self._rules.encode(exchange, exchange.headers)
        self._upgrade = exchange.upgrade is not None and offers_websocket(exchange)
        now = self._door.clock()
        self._scope = scope = trio.CancelScope(deadline=now + settings.reply_timeout)
        spec = CallSpec(
            # A trace reads the headers, and rewrites them.
            None if tracing.begin is None else messages.parsed_headers(exchange.headers),
            idempotent=exchange.method in settings.idempotent_methods,
            deadline=now + min(settings.reply_timeout, stated_patience(exchange.headers)),
            is_upload=self.body.data is None,
            **self.routing,
        )
        self.routing.clear()
        self._call = call = self._door.enter(spec)
        del spec
        exchange.call_when_gone(self._abort)
        try:
            with scope:
                await (self._route_with_upload(call) if call.spec.is_upload else self._route(call))
        except ROUTING_ERRORS as error:
            raise from_routing(error) from None
        finally:
            for connection in self._connections.values():
                connection.close()
            if self._reader is not None:
                # This must be outside the scope. Seeing no deadline, the router learns that only
                # the start of a stream has to fit within reply_timeout.
                self._reader.finish()
            self._door.leave(call, self._reader.waited if self._reader else None)
            # An upload refers back to this object, and may hold a megabyte until that cycle ends.
            upload, self._upload = self._upload, None
        if not scope.cancelled_caught:
            # The slot and the connection are free by now, so a slow caller cannot hold them up.
            if not exchange.finished:
                await exchange.finish()
        elif not self._gone:
            raise self._take_error() or self._explain_timeout(upload)

    async def _route_with_upload(self, call: Call) -> None:
        limit = self._settings.max_request_bytes
        async with open_hidden_nursery() as nursery:
            self._upload = Upload(self._exchange, nursery, limit, self._note_upload, self._abort)
            await self._route(call)

    async def _route(self, call: Call) -> None:
        """Leave the end of the response, which may be all of it, for ``run`` to send."""
        frame = Frame(self._driver)
        reply: Reply[UpstreamResponse] = await self._driver.send(call, frame, self)
        answer, attempt = reply.value, call.attempt
        assert attempt is not None
        connection = answer.connection
        self.body.drop()  # A stream may last for minutes.
        self.status, self.replica = connection.status, attempt.member.replica.id
        headers = tuple(end_to_end(answer.headers, NOT_FOR_CALLERS))  # Its encoding is cached.
        if self.status == 426:
            headers += tuple(upgrade_demand(answer.headers))

        if connection.body_received and self.status != 101:
            seconds = self._door.clock() - attempt.started_at
            self._door.first_chunk(attempt, seconds, is_last=True)
            self._door.stream_ended(attempt, seconds)
            self._door.leave(call)
            body = answer.first + await connection.receive_some()
            self._exchange.start(self.status, headers, length=answer.length)
            self._exchange.write(body)
            self.sent_bytes = len(body)
            return

        self._reader = reader = Reader(self._driver, call, frame, answer)
        if self.status == 101:
            await self._tunnel(connection, headers)
        else:
            await self._stream(reader, answer, headers)

    # An attempt

    async def open(
        self, attempt: Attempt, traced: messages.Headers | None
    ) -> Reply[UpstreamResponse]:
        """Send the request to one replica, and wait for the head of its response."""
        exchange, body = self._exchange, self.body.data
        upstream: Upstream = attempt.member.connection
        self.replica = upstream.id
        lines, has_host = self._rules.encode(exchange, traced.raw) if traced else self._lines
        framing, is_last = (self._upload or self.body).framing(exchange.method)
        options = _CLOSE if is_last else _UPGRADE if self._upgrade else b""
        head = upstream.encode_head(exchange, lines + framing + options, has_host)
        try:
            connection = await upstream.pool.connect()
        except ConnectionFailedError as error:
            if not error.is_local:
                raise upstream.lost(error) from error
            self._door.excuse(attempt)
            detail = "the gateway has no socket left to connect with"
            raise GatewayError(503, "overloaded", detail, private=str(error)) from None
        connection.on_interim, connection.is_last_request = self._pass_interim, is_last
        try:
            try:
                if body is None:
                    await self._send_streamed(connection, head)
                else:
                    await connection.exchange(
                        head, body, EARLY_RESPONSE_BYTES, upgrade=self._upgrade
                    )
                reply = await upstream.take_response(connection, wait_for_body=body is not None)
            except ConnectionFailedError as error:
                raise upstream.lost(error) from error
            except ResponseTooLargeError as error:
                detail = f"{error} before it read the body"
                raise GatewayError(502, "bad_response", detail) from None
        except BaseException as error:
            if self._upload is not None:
                await self._end_upload(self._upload, attempt, error)
            connection.close()
            raise
        self._connections[attempt] = connection
        if connection.status == 417 and self._upload and self._upload.drop_expect():
            await self._upload.stop()
            await self.discard(attempt)
            return await self.open(attempt, traced)
        return reply

    async def discard(self, attempt: Attempt) -> None:
        self._connections.pop(attempt).close()

    def _pass_interim(self, status: int, headers: Headers) -> None:
        if status != 100:
            try:
                self._exchange.inform_nowait(status, end_to_end(headers, NOT_FOR_CALLERS))
            except trio.BrokenResourceError:
                self._abort()
        elif self._upload is not None:
            self._upload.note_continue()  # Its first read tells the caller to go on.

    # A streamed request body

    async def _send_streamed(self, connection: Connection, head: bytes) -> None:
        assert self._upload is not None
        await connection.begin(head, chunked=self._exchange.body_length is None)
        self._note_movement()
        self._upload.start(connection)
        await connection.receive_head()
        if connection.status < 300:
            self._upload.note_continue()

    def _note_upload(self) -> None:
        """Take note that a part of the body, or its end, has been sent."""
        assert self._upload is not None
        if not self.status and self._call and (attempt := self._call.attempt):
            # The time that the caller takes to send says nothing of the replica's speed.
            self._door.restart_timing(attempt)
        if not (self._upload.is_under_way or self.status):
            self._scope.relative_deadline = self._settings.reply_timeout
        else:
            self._note_movement()

    async def _end_upload(self, upload: Upload, attempt: Attempt, error: BaseException) -> None:
        """Stop sending to a replica that has not answered. End the request if it cannot go on."""
        await upload.stop()
        if not isinstance(error, Exception):  # The attempt has been cancelled.
            if upload.awaits_caller:  # Otherwise a slow caller could get a replica ejected.
                self._door.excuse(attempt)
        elif upload.can_repeat:
            upload.awaits_caller = upload.is_under_way = False
            self._scope.relative_deadline = self._settings.reply_timeout
        elif isinstance(error, ReplicaBusyError):
            detail = f"{error}, and a body of over {REPLAY_BYTES} bytes cannot be sent again"
            self._abort(GatewayError(503, "overloaded", detail))
        else:
            self._abort(from_routing(error))

    # A streamed response

    async def _stream(self, reader: Reader, answer: UpstreamResponse, headers: Headers) -> None:
        exchange = self._exchange
        exchange.note_half_close()
        exchange.start(self.status, headers, length=answer.length)
        self._scope.relative_deadline = self._settings.stall_timeout
        if not answer.first:
            await exchange.flush()
        try:
            while True:
                chunk = await reader.receive()
                self.sent_bytes += len(chunk)
                exchange.write(chunk)
                self._note_movement()
                await exchange.flush()
        except trio.EndOfChannel:
            pass

    async def _tunnel(self, connection: Connection, headers: Headers) -> None:
        self._scope.deadline = math.inf
        caller = await self._exchange.switch_protocols([(b"upgrade", b"websocket"), *headers])
        await splice(*caller, *connection.take_over())

    # Ending early

    def _note_movement(self) -> None:
        """Start ``stall_timeout`` again.

        Moving a deadline for every token is costly. So it is set about 3 % late, and is left alone
        for as long as it is neither early nor more than twice that late.
        """
        seconds = self._settings.stall_timeout
        due = self._door.clock() + seconds
        if not due <= self._scope.deadline <= due + seconds / 16:
            self._scope.deadline = due + seconds / 32

    def _abort(self, error: GatewayError | None = None) -> None:
        """End the request with an error; or, with none, because the caller has gone."""
        if not self._scope.cancel_called:
            self._error, self._gone = error, error is None
            self._scope.cancel()

    def _take_error(self) -> GatewayError | None:
        """Once it is raised, its traceback holds this object, which must not hold it in turn."""
        error, self._error = self._error, None
        return error

    def _explain_timeout(self, upload: Upload | None) -> GatewayError:
        settings = self._settings
        stalled = f"for {settings.stall_timeout:g} s (stall_timeout)"
        waited = f"within {settings.reply_timeout:g} s (reply_timeout)"
        if upload is not None and upload.awaits_caller:
            return GatewayError(408, "request_timeout", f"none of the body has come {stalled}")
        if self._call and self._call.attempt is None and not self._call.retries:
            service = self._door.table.service
            return GatewayError(503, "overloaded", f"no replica of {service!r} had room {waited}")
        which = f"it was replica {self.replica!r}"
        if self.status or (upload is not None and upload.is_under_way):
            detail = f"nothing has moved to or from the replica {stalled}"
            return GatewayError(504, "stall_timeout", detail, private=which)
        detail = f"the replica did not answer {waited}"
        return GatewayError(504, "reply_timeout", detail, private=which)
