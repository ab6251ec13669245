"""One request's way to a replica, and its response's way back. It is a synchronous machine.

    waiting for a slot ──► sending, and awaiting the head ──► passing the body on ──► ended
              ▲                         │          └────────► a WebSocket's tunnel ──┘
              └─── the router says to try again ───┘

It is moved by the caller's connection, by the connections of its attempts, by the router's door and
by one timer. That is ``reply_timeout`` from when the whole request is here until the head of the
response, and ``stall_timeout`` while a body moves, in either direction.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import trio
from msgspec import Struct

from .._http.machines.client import ConnectionFailedError, ResponseTooLargeError
from .._http.machines.server import Request
from .._http.machines.tunnel import splice
from .._http.messages.heads import (
    Headers,
    date_line,
    end_to_end,
    has_date,
    request_head,
    status_line,
)
from .._http.pool import Connection
from .._http.sockets.wire import PIECE, Wire
from .._routing.calls.call import CallSpec
from .._routing.errors import NoReplicaError, ReplicaBusyError
from .._routing.replicas.attempt import Attempt
from .._routing.transport import Reply
from ..transports.http._messages import parsed_headers
from ..transports.http._transport import HTTPConnection
from .bodies import REPLAY_BYTES, Upload
from .errors import ROUTING_ERRORS, GatewayError, as_gateway_error, from_routing
from .headers import HeaderRules, response_lines
from .settings import GatewaySettings, Plan

#: How long a replica has to say "100 Continue". Some servers never do.
CONTINUE_SECONDS = 1.0
#: A caller that stands still for this long gives up its slot to one that waits.
GIVE_WAY_SECONDS = 3.0


class Passage(Protocol):
    """The request as the gateway has taken it in, and where its progress is reported."""

    request: Request
    plan: Plan
    id_line: bytes
    replica: str | None
    status: int
    sent_bytes: int
    has_events: bool
    waited: float
    has_news: Callable[[bytes], object] | None

    def has_another_way(self) -> bool: ...
    def route(self) -> None: ...
    def pass_on(self, data: bytes, is_last: bool) -> None: ...
    def drop_body(self) -> None: ...
    def end(self, error: GatewayError | None = None) -> None: ...


class Answer(Struct):
    """What follows from the head of a replica's response."""

    reply: Reply[None]
    #: The header lines for the caller, and the length that the replica has declared.
    lines: bytes
    length: int | None
    #: The status line and the header lines, if those have a date already.
    start: bytes | None
    has_events: bool


class Relay:
    """Takes a request through the router's door."""

    __slots__ = (
        *("_answer", "_body", "_call", "_connections", "_door", "_moved_at", "_passage"),
        *("_reactor", "_reply_at", "_request", "_rules", "_settings", "_target", "_upload"),
    )

    def __init__(
        self,
        passage: Passage,
        spec: CallSpec,
        target: bytes,
        body: bytes | None,
        settings: GatewaySettings,
        rules: HeaderRules,
    ) -> None:
        self._target, self._body = target, body or b""
        self._passage, self._settings, self._rules = passage, settings, rules
        request = self._request = passage.request
        caller, door = request.connection, passage.plan.door
        self._door, self._reactor = door, caller.wire.reactor
        self._upload = Upload(request, settings.max_request_bytes) if spec.is_upload else None
        #: The connection of each attempt that is under way, and then of the one that has answered.
        self._connections: dict[Attempt, Connection] = {}
        self._answer: Connection | None = None
        now = self._moved_at = door.clock()
        self._reply_at = now + settings.reply_timeout
        self._call = door.enter(spec, now + passage.plan.patience)
        request.on_change, caller.deadline.action = self._on_caller, self._on_timer
        caller.deadline.set(self._reply_at)
        request.watch()
        self._reactor.soon(self._begin)  # Sending the requests of one turn together is cheaper.

    # Attempts

    def _begin(self) -> None:
        """Send the call's next attempt, or else wait for one."""
        if self._call.has_left or self._connections:
            return
        try:
            attempt = self._door.begin(self._call)
        except (*ROUTING_ERRORS, trio.ClosedResourceError) as error:
            if not (isinstance(error, NoReplicaError) and self._goes_another_way()):
                self._end(from_routing(error))
        except Exception as error:  # The policy's, which also ends the gateway.
            self._end(as_gateway_error(error))
        else:
            if attempt is not None:
                self._send(attempt)
            elif not (self._door.is_stranded(self._call) and self._goes_another_way()):
                self._door.notify(self._call, partial(self._reactor.soon, self._begin))

    def _goes_another_way(self) -> bool:
        """Leave a request that has no usable replica to a new relay, if it has a better choice."""
        if goes := self._upload is None and self._passage.has_another_way():
            self._door.leave(self._call, error=NoReplicaError())
            try:
                self._passage.route()
            except Exception as error:
                self._passage.end(as_gateway_error(error))
        return goes

    def _send(self, attempt: Attempt) -> None:
        if attempt.released_at is not None:  # A hedge that has lost before it began.
            return
        request, call, door, passage = self._request, self._call, self._door, self._passage
        replica: HTTPConnection = attempt.member.connection
        head, plan, passage.replica = request.head, passage.plan, attempt.member.replica.id
        lines, has_host = plan.lines, plan.has_host
        if call.trace is not None:
            with call.trace.sending(attempt, parsed_headers(plan.headers)) as traced:
                lines, has_host = self._rules.encode(head, traced.raw)
        caller, pool = request.connection.peer[0].removeprefix("::ffff:").encode(), replica.pool
        host, target = b"" if has_host else pool.host_line, pool.prefix + self._target
        lines = b"%b%b%b\r\n%b%b" % (host, lines, caller, passage.id_line, replica.token_line)
        if door.needs_watching(call):
            soon = self._reactor.soon
            door.watch(call, attempt, partial(soon, self._lose, attempt), partial(soon, self._send))
        connection = self._connections[attempt] = pool.take()
        connection.on_change = partial(self._on_replica, attempt, connection)
        if (upload := self._upload) is None:
            if switch := plan.is_websocket:
                lines += b"connection: upgrade\r\nupgrade: websocket\r\n"
            limit, known = replica.limit, replica.known_heads
            connection.request(head.method, target, lines, self._body, limit, switch, known)
        else:
            lines += b"expect: 100-continue\r\n" * upload.sends_expect
            lines += b"connection: close\r\n" * upload.is_risky
            upload.start(connection, request_head(head.method, target, lines, request.body_length))
            connection.is_last_request = upload.is_risky
        if connection.is_new:
            request.connection.server.start_soon(self._connect, connection)
        elif upload is not None:
            self._note_movement()
            self._pass_upload_on()

    async def _connect(self, connection: Connection) -> None:
        if (on_change := connection.on_change) is None:  # Its attempt has ended already.
            return
        try:
            await connection.open()
        except ConnectionFailedError as error:
            connection.error = error.with_traceback(None)
            if error.local_cause is not None:  # So that the next request finds a descriptor.
                self._request.connection.server.make_room()
        self._note_movement()
        on_change()

    def _on_replica(self, attempt: Attempt, connection: Connection) -> None:
        """Take in whatever an attempt's connection has done, up to the head of its response."""
        if self._connections.get(attempt) is not connection:
            return
        if connection.interim:
            self._pass_interim_on(connection)
        replica: HTTPConnection = attempt.member.connection
        if connection.error is not None:
            self._lose(attempt, replica.explain(connection.error))
        elif not connection.has_answer:
            self._pass_upload_on()
        elif connection.status == 417 and self._upload and self._upload.drop_expect():
            self._connections.pop(attempt).close()
            self._send(attempt)
        else:
            self._on_answer(attempt, connection, replica)

    def _on_answer(self, attempt: Attempt, connection: Connection, replica: HTTPConnection) -> None:
        is_whole = connection.body_received and connection.status != 101
        answer: Answer | None = connection.head.notes
        if answer is None:
            try:
                lines, length = response_lines(connection, bool(self._passage.id_line))
                # Many servers write the head and the body apart. By waiting for the body we send
                # both at once, and if the replica dies in between, the request can go elsewhere.
                if length and not (connection.chunks or connection.body_received or self._upload):
                    return
                reply = replica.reply_for(connection, None, is_whole)
            except (ConnectionFailedError, ReplicaBusyError) as error:
                self._lose(attempt, replica.explain(error.with_traceback(None)))
                return
            start = status_line(connection.status) + lines if has_date(lines) else None
            has_events = b"text/event-stream" in lines
            answer = connection.head.notes = Answer(reply, lines, length, start, has_events)
        if not self._door.answered(self._call, attempt, answer.reply, is_whole):
            self._connections.pop(attempt).close()
            self._begin()
            return
        passage, request, status = self._passage, self._request, connection.status
        passage.status, passage.replica = status, attempt.member.replica.id
        passage.has_events = answer.has_events
        if not is_whole:
            request.begin(status, answer.lines + passage.id_line, answer.length)
            self._stream(attempt, connection)
            return
        body = connection.take_body()  # It has all come, and the slot is free already.
        passage.pass_on(body, True)
        if 0 < len(body) <= PIECE:
            start = answer.start or status_line(status) + date_line() + answer.lines
            request.answer_soon(start + passage.id_line, body)
            self._end()
        else:
            length = answer.length if request.head.method == "HEAD" else len(body)
            request.begin(status, answer.lines + passage.id_line, length)
            self._end(last=body)

    def _lose(self, attempt: Attempt, error: Exception) -> None:
        """End an attempt that has no answer, and go on as the router says."""
        if (connection := self._connections.pop(attempt, None)) is None:
            return
        connection.close()
        door, call, upload = self._door, self._call, self._upload
        if upload is not None:
            upload.connection = None
            self._reply_at = self._reactor.clock() + self._settings.reply_timeout
        if is_ours := isinstance(error, OSError | ResponseTooLargeError):
            door.excuse(attempt)
        is_final = door.failed(call, attempt, error, not is_ours)
        if is_final or not (
            upload is None or upload.can_repeat or isinstance(error, ReplicaBusyError)
        ):
            self._end(from_routing(error))
        elif upload is not None and not upload.can_repeat:
            detail = f"{error}, and a body of over {REPLAY_BYTES} bytes cannot be sent again"
            self._end(GatewayError(503, "overloaded", detail))
        else:
            self._begin()

    # The caller's side

    def _on_caller(self) -> None:
        if self._request.is_gone:
            self._end()
            return
        if self._answer is not None:
            self._note_movement()
            self._pass_body_on()
        self._pass_upload_on()

    def _pass_interim_on(self, connection: Connection) -> None:
        interim: list[tuple[int, Headers]] = connection.interim.copy()
        connection.interim.clear()
        for status, headers in interim:
            if status != 100:
                self._request.inform_nowait(status, end_to_end(headers))
            elif self._upload is not None:
                self._upload.awaits_continue = False

    def _pass_upload_on(self) -> None:
        if (upload := self._upload) is None or self._call.has_left:
            return
        try:
            has_moved = upload.pass_on()
        except GatewayError as error:
            self._end(error.with_traceback(None))
            return
        if has_moved:
            if self._answer is None and self._call.attempt is not None:
                # The time that the caller takes to send says nothing of the replica's speed.
                self._door.restart_timing(self._call.attempt)
            self._moved_at = self._reactor.clock()
            self._reply_at = self._moved_at + self._settings.reply_timeout
        self._set_timer()

    # The response

    def _stream(self, attempt: Attempt, connection: Connection) -> None:
        request, passage = self._request, self._passage
        self._body = b""  # A stream may last for minutes.
        passage.drop_body()
        self._answer = connection
        if connection.status == 101:
            request.send()
            self._door.first_chunk(attempt, self._reactor.clock() - attempt.started_at)
            wire, early = connection.wire, connection.take_body()
            splice(request.connection, wire, early, self._end)
            return
        if self._upload is not None and connection.status < 300:
            self._upload.awaits_continue = False
        connection.on_change = self._pass_body_on
        if request.is_chunked and self._upload is None:
            connection.on_chunk = partial(self._pass_chunk_on, request.connection.wire)
        if not connection.chunks:
            request.send()
        self._note_movement()
        self._pass_body_on()

    def _pass_body_on(self) -> None:
        """Pass on what has come of the response, no faster than the caller takes it."""
        connection, request, attempt = self._answer, self._request, self._call.attempt
        if connection is None or attempt is None:
            return
        wire, is_last = request.connection.wire, connection.body_received
        if not wire.is_backed_up and ((data := connection.take_body()) or is_last):
            if attempt.verdict is None:
                self._door.first_chunk(attempt, self._reactor.clock() - attempt.started_at)
            self._passage.pass_on(data, is_last)
            if is_last:
                self._end(last=data)
                return
            self._moved_at = self._reactor.now
            request.send(data)
            if wire.is_backed_up:
                self._set_timer()
        if connection.error is not None and not connection.chunks:
            error = attempt.member.connection.explain(connection.error)
            self._door.failed(self._call, attempt, error, True)
            self._end(from_routing(error))
        elif self._upload is not None:
            self._pass_upload_on()

    def _pass_chunk_on(self, wire: Wire, chunk: bytes, size: int) -> bool:
        """Pass on a token as the bytes that came, which saves a third of what it costs."""
        passage = self._passage
        if wire.is_backed_up or (passage.has_news is not None and passage.has_news(chunk)):
            return False
        passage.sent_bytes += size
        self._moved_at = self._reactor.now
        wire.write(chunk)
        if wire.is_backed_up:
            self._set_timer()
        return True

    # Time

    def _note_movement(self) -> None:
        if not self._call.has_left:
            self._moved_at = self._reactor.clock()
            self._set_timer()

    def _awaits_caller(self) -> bool:
        is_unread = self._answer is not None and self._request.connection.wire.is_backed_up
        return is_unread or (self._upload is not None and self._upload.awaits_caller)

    def _is_moving(self) -> bool:
        return self._answer is not None or bool(self._upload and self._upload.connection)

    def _set_timer(self) -> None:
        due = self._moved_at + self._settings.stall_timeout if self._is_moving() else self._reply_at
        if self._upload is not None and self._upload.connection and self._upload.awaits_continue:
            due = min(due, self._moved_at + CONTINUE_SECONDS)
        elif self._awaits_caller():
            due = min(due, max(self._moved_at + GIVE_WAY_SECONDS, self._reactor.clock() + 1))
        self._request.connection.deadline.set(due)

    def _on_timer(self) -> None:
        settings, call, upload = self._settings, self._call, self._upload
        still = (now := self._reactor.clock()) - self._moved_at
        which = f"it was replica {self._passage.replica!r}"
        if self._awaits_caller() and (
            now >= self._moved_at + settings.stall_timeout
            or (now >= self._moved_at + GIVE_WAY_SECONDS and self._door.is_waited_for(call))
        ):
            why = "stall_timeout" if still >= settings.stall_timeout else "others wait for its slot"
            if self._answer is None:
                detail = f"none of the body has come for {still:.3g} s ({why})"
                self._end(GatewayError(408, "request_timeout", detail))
            else:
                detail = f"the caller has stood still for {still:.3g} s ({why})"
                self._end(GatewayError(504, "stall_timeout", detail, private=which))
        elif self._is_moving() and now >= self._moved_at + settings.stall_timeout:
            detail = f"nothing has moved to or from the replica for {still:.3g} s (stall_timeout)"
            self._end(GatewayError(504, "stall_timeout", detail, private=which))
        elif self._is_moving() or now < self._reply_at:
            if upload is not None and now >= self._moved_at + CONTINUE_SECONDS:
                upload.awaits_continue = False
            self._set_timer()
            self._pass_upload_on()
        elif call.attempt is None and not call.retries:
            service, seconds = self._door.table.service, settings.reply_timeout
            detail = f"no replica of {service!r} had room within {seconds:g} s (reply_timeout)"
            self._end(GatewayError(503, "overloaded", detail))
        else:
            detail = (
                f"the replica did not answer within {settings.reply_timeout:g} s (reply_timeout)"
            )
            self._end(GatewayError(504, "reply_timeout", detail, private=which))

    # The end

    def _end(self, error: GatewayError | None = None, *, last: bytes | None = None) -> None:
        """Give back the slot and the connections first, so that a slow caller holds neither."""
        call, door, attempt = self._call, self._door, self._call.attempt
        if not call.has_left:
            failure = error
            if attempt is not None and attempt.is_streaming and error is None:
                door.stream_ended(attempt, attempt.reply_seconds or 0)
            elif attempt is not None and self._awaits_caller():
                # A slow caller must neither get a replica ejected nor make its service look sick.
                door.excuse(attempt)
                failure = None
            door.leave(call, error=failure)
        self._passage.waited = attempt.waited if attempt else door.clock() - call.since
        self._answer = self._upload = None
        while self._connections:
            self._connections.popitem()[1].close()
        self._request.connection.deadline.when = math.inf
        if last is not None:
            self._request.send(last, is_last=True)
        self._passage.end(error)
