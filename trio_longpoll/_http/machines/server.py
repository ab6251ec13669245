"""The server's end of an HTTP/1.1 connection.

    idle ──► head ──► busy ──► flushing ──► idle, for the next request
                        │          └──────► lingering ──► closed
                        └──► taken over, by an event stream or a tunnel

*Idle* and *head* wait for a request, each within a time limit. When its head is whole, the server's
handler is given the ``Request``, and the connection is *busy* until that has ended its response.
Requests that are sent ahead wait their turn. *Lingering* drops input for a moment before a close,
which would else reset the connection and could destroy the response on its way (RFC 9112 §9.6).

A caller cancels a request by closing its connection, but the close alone does not show it. A caller
that has only half-closed looks the same, and still wants its answer. And a close cannot overtake a
body that we have not read, so it may never arrive at all. Sending settles both, because a socket
that is really closed answers any data with a reset. Every response begins with the same nine bytes,
so those are sent ahead, one for each test, and left out of the head that follows.
"""

import math
import re
from collections.abc import Callable
from typing import Any, Literal, Protocol

import httptools
from msgspec import Struct

from ..._core.tasks.timers import Deadline
from ..messages.heads import MAX_HEAD_BYTES, Headers, date_line, has_date, header_lines, status_line
from ..messages.known import KnownHeads
from ..messages.refusal import Refusal
from ..sockets.reactor import Reactor
from ..sockets.wire import PIECE, Bytes, Machine, Wire

LINGER_SECONDS = 2.0
#: The longest pause between two looks at a caller that may have left.
LOOK_SECONDS = 0.25
COMMON_START = b"HTTP/1.1 "

# If llhttp finds fault with the method of a line that has this form, it does not know the method.
_find_request_line = re.compile(rb"[!#$%&'*+\-.^_`|~0-9A-Za-z] [!-~]+ HTTP/1\.[01]\r\n").search
_match_url = re.compile(rb"[A-Za-z][A-Za-z0-9+.-]*://([^/#?]*)([^#?]*)[^?]*(.*)").match


def ignore() -> None:
    pass


class Head(Struct, eq=False):
    """A request's head. Requests may share one, and then its Content-Length is the first's."""

    method: str
    #: The target and its two parts, as they were sent, percent signs and all.
    target: bytes
    path: bytes
    query: bytes
    version: str
    #: Names are lower case. ``named`` has the first value of each.
    headers: Headers
    named: dict[bytes, bytes]
    keep_alive: bool = False
    #: The protocols that the caller offers to switch to, if that offer can be accepted.
    upgrade: bytes | None = None
    #: For the handler to keep what it has made of this head.
    notes: Any = None


class Request:
    """One request, and the means to answer it.

    ``on_change`` is called when more of the body has come, when more of the response has gone, and
    when the caller has left. After that, sending does nothing.
    """

    __slots__ = (
        *("_framing", "_may_continue", "_unsent", "body_length", "body_received", "chunks"),
        *("connection", "finished", "head", "is_gone", "is_watched", "keep_alive", "on_change"),
        *("refusal", "started"),
    )

    def __init__(self, connection: "Connection", head: Head, body_length: int | None) -> None:
        self.connection, self.head = connection, head
        #: Clear this before ``start`` to close the connection after the response.
        self.keep_alive = head.keep_alive
        #: The declared length of the body: zero if there is none, and None if it is chunked.
        self.body_length = body_length
        #: The parts of the body that have come and are not yet taken, and whether they are all.
        self.chunks: list[bytes] = []
        self.body_received = False
        #: Why the rest of the body cannot be read.
        self.refusal: Refusal | None = None
        self.on_change: Callable[[], object] = ignore
        self.started = self.finished = self.is_gone = self.is_watched = False
        self._may_continue, self._unsent = True, b""
        self._framing: Literal["length", "no body", "chunks", "close"] = "length"

    @property
    def expects_continue(self) -> bool:
        """Whether the caller holds its body back until it gets "100 Continue"."""
        expect = self.head.named.get(b"expect", b"")
        return self.head.version == "1.1" and expect.lower() == b"100-continue"

    @property
    def is_chunked(self) -> bool:
        """Whether the response is, so that whole chunks may be written to the wire as they are."""
        return self._framing == "chunks"

    def watch(self) -> None:
        """Find out if the caller leaves, even where that takes sending it something."""
        self.is_watched = True
        if self.connection.wire.has_ended or not self.body_received:
            self.connection.look_soon()

    def take_body(self) -> bytes:
        """What has come of the body. If that is nothing, the caller is told to continue."""
        data = b"".join(self.chunks)
        self.chunks.clear()
        if not self.body_received:
            if not data and self.expects_continue:
                self.inform_nowait(100)
            self.connection.read_on()
        return data

    def inform_nowait(self, status: int, headers: Headers = ()) -> None:
        """Send an interim response, unless it is too late or the caller speaks HTTP/1.0."""
        is_wanted = self._may_continue if status == 100 else not self.connection.wire.is_backed_up
        if is_wanted and not self.started and self.head.version == "1.1":
            self._may_continue &= status != 100
            head = status_line(status) + header_lines(headers) + b"\r\n"
            self.connection.wire.write(self.connection.rest_of(head))

    def begin(
        self, status: int, lines: bytes, length: int | None, until_close: bool = False
    ) -> None:
        """Begin the response, with header lines that say nothing of framing. ``send`` sends it.

        A body of unknown length is chunked, unless it is to last ``until_close``.
        """
        if not has_date(lines):
            lines = date_line() + lines
        if status in (101, 204, 304):
            self._framing = "no body"
        elif length is not None:
            lines += b"content-length: %d\r\n" % length
        elif until_close or self.head.version == "1.0":
            self._framing, self.keep_alive = "close", False
        elif self.head.method != "HEAD":
            self._framing = "chunks"
            lines += b"transfer-encoding: chunked\r\n"
        if self.head.method == "HEAD":
            self._framing = "no body"
        self.keep_alive &= self.body_received and not self.connection.server.is_draining
        end = b"\r\n" if self.keep_alive or status == 101 else b"connection: close\r\n\r\n"
        self._unsent = self.connection.rest_of(status_line(status) + lines + end)
        self.started = True

    def send(self, data: Bytes = b"", *, is_last: bool = False) -> None:
        """Send a part of the body. Send no more while the connection's wire is backed up."""
        if self.finished or self.is_gone:
            return
        before, after, wire = self._unsent, b"", self.connection.wire
        if before:
            self._unsent = b""
            if not is_last:
                self.connection.note_half_close()
        if self._framing == "chunks":
            if data:
                before, after = b"%b%x\r\n" % (before, len(data)), b"\r\n"
            if is_last:
                after += b"0\r\n\r\n"
        elif self._framing == "no body":
            data = b""
        if len(data) > PIECE:
            for part in filter(None, (before, data, after)):
                wire.write(part)
        elif whole := b"".join((before, data, after)):
            wire.write(whole)
        if is_last:
            self.finished = True
            self.connection.go_on()

    def answer(self, status: int, headers: Headers, body: bytes = b"") -> None:
        """Send a whole response."""
        self.begin(status, header_lines(headers), len(body))
        self.send(body, is_last=True)

    def answer_soon(self, start: bytes, body: bytes) -> None:
        """Send a whole response that has a body, given its status line and dated header lines."""
        connection = self.connection
        self.started = self.finished = True
        if not self.body_received or connection.server.is_draining:
            self.keep_alive = False
        end = b"" if self.keep_alive else b"connection: close\r\n"
        whole = b"%bcontent-length: %d\r\n%b\r\n%b" % (start, len(body), end, body)
        connection.server.reactor.send_soon(
            connection.wire, connection.rest_of(whole), connection.go_on
        )

    def break_off(self) -> None:
        """Close the connection of an unfinished response, by a reset if a close would end it."""
        if not self.finished:
            self.on_change = ignore
            self.connection.close(reset=self._framing == "close")


class Server(Protocol):
    """What the connections of one server share."""

    reactor: Reactor
    request_type: type[Request]
    known_heads: KnownHeads[Head] | None
    head_timeout: float
    idle_timeout: float
    is_draining: bool
    is_stopping: bool
    #: The connections and tunnels that it waits for when it stops, and closes after the grace.
    machines: set[Any]
    #: The connections with no request, the oldest first.
    idle: dict["Connection", None]

    def handle(self, request: Request, /) -> None: ...
    def start_soon(self, work: Callable[..., Any], /, *arguments: object) -> None: ...
    def forget(self, machine: object, /) -> None: ...
    def make_room(self) -> bool: ...


class Connection:
    """The machine. Whatever goes wrong here ends this connection, and nothing else."""

    __slots__ = (
        *("_headers", "_held", "_in_head", "_is_half_closed", "_look_after", "_offer", "_parser"),
        *("_ready", "_receiving", "_refusal", "_request", "_sent_ahead", "_state", "_target"),
        *("_test_at", "_timer", "_unparsed", "_untaken", "deadline", "no_room", "peer", "server"),
        "wire",
    )

    def __init__(self, server: Server, peer: tuple[str, int], send_timeout: float) -> None:
        self.server, self.peer = server, peer
        self.wire = Wire(server.reactor, self, send_timeout)
        #: Set if the server has no room for it: its first request is to be refused, and its last.
        self.no_room: Refusal | None = None
        #: For whoever handles its requests to use, which saves making one for each.
        self.deadline = Deadline(server.reactor.timers)
        self._state: Literal["idle", "head", "busy", "flushing", "lingering", "closed"] = "idle"
        self._timer = Deadline(server.reactor.timers, self._on_timer)
        self._request: Request | None = None
        #: The request whose body is arriving, and those that wait for their turn.
        self._receiving: Request | None = None
        self._ready: list[Request] = []
        #: Set once the input is not HTTP. The requests before it can still be answered.
        self._refusal: Refusal | None = None
        self._parser: Any = None
        self._target, self._in_head = b"", False
        self._headers: list[tuple[bytes, bytes]] = []
        #: Bytes since the last head or body, and bytes that no one has taken yet.
        self._unparsed = self._untaken = 0
        #: After an offer to switch protocols: the offer, and then the input, which may not be HTTP.
        self._offer: bytes | None = None
        self._held: bytes | None = None
        #: Whether the input ended before the response began; and the tests for the caller so far.
        self._is_half_closed = False
        self._sent_ahead, self._test_at, self._look_after = 0, -math.inf, 0.0

    def start(self) -> None:
        self.server.machines.add(self)
        self._wait_for_request()

    # From the wire

    def received(self, data: bytes) -> None:
        key, known = None, self.server.known_heads
        if self._state == "idle" and known and not (self._in_head or self._ready or self._refusal):
            head, key, body = known.find(data)
            if head is not None:
                whole = Request(self, head, len(body))
                whole.chunks, whole.body_received = [body], True
                self._handle(whole)
                return
        elif self._state == "lingering":
            return
        self._untaken += len(data)
        self._feed(data)
        if known and key and len(self._ready) == 1 and not (self._in_head or self._refusal):
            first = self._ready[0]
            is_alone = first.body_received and b"".join(first.chunks) == body
            if is_alone and first.body_length == len(body) and first.head.upgrade is None:
                known.keep(key, first.head)
        if (request := self._request) is None:
            self._begin_request()
        elif not request.finished:
            request.on_change()
        if self._untaken > PIECE and self._request is not None:
            self.wire.pause(True)
            self.look_soon()

    def ended(self) -> None:
        request = self._request
        if request is None:
            if not self._ready:
                self.close(cleanly=True)
        elif self._state == "lingering" or not (request.finished or request.body_received):
            self.close()
        elif not request.finished:
            self._look()

    def wrote(self) -> None:
        if not self.wire.can_write and self._state != "lingering":
            self.close()
        elif (request := self._request) is not None:
            request.on_change()
            if self._state == "flushing":
                self.go_on()

    def broke(self, reason: str) -> None:
        self.close()

    def _on_timer(self) -> None:
        if self._state == "busy":
            self._look()
        elif self._state == "head" or (self._state == "idle" and self.no_room):
            detail = (
                f"the request took longer than {self.server.head_timeout:g} s (request_timeout)"
            )
            self._refuse(self.no_room or Refusal(408, detail))
        elif self._state != "flushing":
            self.close(cleanly=True)

    # From one request to the next

    def _wait_for_request(self) -> None:
        self._state, self._request, server = "idle", None, self.server
        if self._ready or self._in_head or self._refusal:
            server.reactor.soon(self._begin_request)  # Pipelined requests must not starve others.
        elif server.is_stopping or self.wire.has_ended:
            self.close(cleanly=True)
            return
        server.idle[self] = None
        seconds = LINGER_SECONDS if self.no_room else server.idle_timeout
        self._timer.set(server.reactor.clock() + seconds)
        if self._untaken and not self._ready:
            self.read_on()

    def _begin_request(self) -> None:
        server = self.server
        if self._state not in ("idle", "head"):
            return
        if self._ready:
            self._handle(self._ready.pop(0))
        elif self._refusal is not None:
            self._refuse(self._refusal)
        elif self.wire.has_ended:
            self.close(cleanly=True)
        elif self._in_head and self._state == "idle":
            self._state = "head"
            seconds = LINGER_SECONDS if self.no_room else server.head_timeout
            self._timer.set(server.reactor.clock() + seconds)

    def _handle(self, request: Request) -> None:
        self._state, self._request = "busy", request
        if self.no_room:
            request.keep_alive = False
        self._is_half_closed = self.wire.has_ended
        del self.server.idle[self]
        self.server.handle(request)

    def go_on(self) -> None:
        """Go on from a request whose response has ended, once all of that has been sent."""
        if (request := self._request) is None:  # It has closed while its response was to be sent.
            return
        self._state = "flushing"
        if self.wire.is_backed_up:
            return
        request.on_change, self.deadline.action = ignore, None
        if request.keep_alive:
            if self._held is not None:  # Its offer to switch was declined.
                self._feed(self._take_held())
            self._wait_for_request()
        elif self.wire.has_ended or (request.body_received and self.wire.is_quiet()):
            self.close(cleanly=True)
        else:
            self._state = "lingering"
            self.wire.write_end()
            self.wire.pause(False)
            self._timer.set(self.server.reactor.clock() + LINGER_SECONDS)

    def read_on(self) -> None:
        self._untaken = 0
        self.wire.pause(False)

    def take_over(self, machine: Machine) -> tuple[Wire, bytes]:
        """Give up the wire, and what has been read from it past an offer to switch protocols."""
        held, self.wire.machine = self._take_held(), machine
        if self._request is not None:
            self._request.finished = True
        self.read_on()
        self._let_go()
        return self.wire, held

    def close(self, *, cleanly: bool = False, reset: bool = False) -> None:
        if self._state != "closed":
            request, was_sent = self._request, self._state == "lingering" or cleanly
            self.wire.close(cleanly=cleanly, reset=reset)
            on_change = ignore if request is None else request.on_change
            self._let_go()
            if request is not None and not was_sent:
                request.is_gone = True
                on_change()

    def _let_go(self) -> None:
        """Drop all that refers back to this object, so that it is freed at once."""
        for request in filter(None, (self._request, *self._ready)):
            request.on_change = ignore
        self._state, self._request, self._receiving, self._refusal = "closed", None, None, None
        self._ready.clear()
        self._timer.close()
        self.deadline.close()
        self._parser = None
        self.server.forget(self)

    def _refuse(self, refusal: Refusal) -> None:
        self.server.idle.pop(self, None)
        self.wire.send_timeout = LINGER_SECONDS
        self._request = Request(self, Head("GET", b"/", b"/", b"", "1.1", [], {}), 0)
        self._request.answer(refusal.status, refusal.headers, refusal.body)

    # Finding out whether the caller has left

    def look_soon(self) -> None:
        if self._state == "busy":
            self._look_after = 0.001 if self.wire.has_ended else LOOK_SECONDS
            self._timer.set(self.server.reactor.clock() + self._look_after)

    def note_half_close(self) -> None:
        """A caller that closes during a response has left. One that half-closes does so before."""
        self._is_half_closed = self.wire.will_end()

    def rest_of(self, head: bytes) -> bytes:
        """What is to be sent for a head, given what has gone ahead of it."""
        if self._sent_ahead:
            head, self._sent_ahead = head[self._sent_ahead :], 0
        return head

    def _look(self) -> None:
        request, wire, now = self._request, self.wire, self.server.reactor.clock()
        is_read = not wire.has_ended and self._untaken <= PIECE
        if request is None or not request.is_watched or is_read:
            return
        if not self._is_half_closed and wire.will_end():
            if request.started:
                self.close()
                return
            self._is_half_closed, self._test_at, self._look_after = True, -math.inf, 0.0005
        may_test = not request.started and now >= self._test_at and not wire.is_backed_up
        if may_test and (self._is_half_closed or not wire.is_quiet()):
            # The pause doubles, so that the nine bytes span two minutes.
            self._test_at = now + 0.5 * 2**self._sent_ahead
            wire.write(byte := COMMON_START[self._sent_ahead : self._sent_ahead + 1])
            self._sent_ahead += len(byte)
        if wire.is_broken():
            self.close()
        else:
            self._look_after = min(2 * self._look_after or 0.001, LOOK_SECONDS)
            self._timer.set(now + self._look_after)

    # Parsing

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        # RFC 9112 §7.1.1 allows space between a chunk's size and its extensions.
        parser.set_dangerous_leniencies(lenient_spaces_after_chunk_size=True)
        return parser

    def _feed(self, data: bytes) -> None:
        if self._held is not None:
            self._held += data
            return
        self._unparsed += len(data)
        self._parser = self._parser or self._new_parser()
        while data and self._refusal is None:
            try:
                self._parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = self._take_offer(data[upgrade.args[0] :])
            except httptools.HttpParserCallbackError:
                raise  # One of the methods below has failed, which is not the caller's doing.
            except httptools.HttpParserError as error:
                if "method" in str(error) and _find_request_line(data):
                    self._refusal = Refusal(501, "the request's method is unknown to this server")
                else:
                    self._refusal = Refusal(400, f"the request is not valid HTTP/1.1: {error}")
        if self._unparsed > MAX_HEAD_BYTES and self._refusal is None:
            self._refusal = self._too_long()
        if self._refusal is not None and self._receiving is not None:
            self._receiving.refusal = self._refusal

    def _too_long(self) -> Refusal:
        if self._in_head and len(self._target) > MAX_HEAD_BYTES // 2:
            status, what = 414, "the request's target is too long: its line and headers"
        else:
            status, what = 431, "the request's line and headers"
        return Refusal(status, f"{what} are past the limit of {MAX_HEAD_BYTES} bytes")

    def _take_held(self) -> bytes:
        held, self._held = self._held, None
        return held or b""

    def _take_offer(self, rest: bytes) -> bytes:
        """Deal with a head that offers to switch protocols, and return what is to be parsed next.

        llhttp stops after such a head and leaves its body unread, but Java's client offers h2c with
        every request. The head is therefore parsed anew without its offer. Only a request with no
        body keeps the offer, and what follows it is held until the handler has decided.
        """
        method, version = self._parser.get_method(), self._parser.get_http_version()
        if method == b"CONNECT":
            self._refusal = Refusal(400, "this server is no proxy: CONNECT is not supported")
        self._parser, headers = self._new_parser(), self._headers
        lines = [b"%b %b HTTP/%b" % (method, self._target, version.encode())]
        lines += [b"%b: %b" % header for header in headers if header[0] != b"upgrade"]
        head = b"\r\n".join([*lines, b"", b""])
        if version != "1.1" or _declared_length(dict(headers)) != 0:
            return head + rest
        self._offer = b", ".join([value for name, value in headers if name == b"upgrade"])
        self._feed(head)
        self._offer, self._held = None, rest
        return b""

    def on_message_begin(self) -> None:
        self._in_head, self._target, self._headers = True, b"", []

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser, headers, target = self._parser, self._headers, self._target
        if parser.should_upgrade() or self._refusal is not None:
            return
        self._in_head, self._unparsed = False, 0
        self._headers = []  # Trailers go here, and are dropped.
        version, method = parser.get_http_version(), parser.get_method().decode()
        named = dict(reversed(headers))
        is_usual = version == "1.1" and len(named) == len(headers) and b"host" in named
        if not is_usual or b"transfer-encoding" in named:
            self._refusal = _find_fault(version, headers)
            if self._refusal is not None:
                return
        if not target.startswith(b"/") and (url := _match_url(target)):
            # RFC 9112 §3.2.2: a target that is a whole URL overrides the Host header.
            headers = [(b"host", url[1]), *(each for each in headers if each[0] != b"host")]
            named[b"host"], target = url[1], (url[2] or b"/") + url[3]
        path, _, query = target.partition(b"?")
        keep_alive = version == "1.1" and parser.should_keep_alive()
        head = Head(method, target, path, query, version, headers, named, keep_alive, self._offer)
        request = self.server.request_type(self, head, _declared_length(named))
        self._receiving = request
        self._ready.append(request)

    def on_body(self, data: bytes) -> None:
        self._unparsed = 0
        if self._receiving is not None:
            self._receiving.chunks.append(data)

    def on_message_complete(self) -> None:
        if self._receiving is not None:
            if self._receiving is (self._request or self._ready[0]):
                self._untaken = 0  # From here on, it counts the requests that are sent ahead.
            self._receiving.body_received, self._receiving = True, None


def _find_fault(version: str, headers: Headers) -> Refusal | None:
    """The refusal of a head that llhttp accepts, but that leaves its host or its end in doubt."""
    codings = [value.lower() for name, value in headers if name == b"transfer-encoding"]
    hosts = sum(name == b"host" for name, _ in headers)
    if version not in ("1.1", "1.0"):
        return Refusal(505, f"HTTP/{version} is not supported; use HTTP/1.1")
    if codings and codings != [b"chunked"]:
        return Refusal(501, "the only transfer coding supported is chunked")
    if codings and version == "1.0":
        # RFC 9112 §6.1: an HTTP/1.0 proxy on the way would have seen the body end elsewhere.
        return Refusal(400, "an HTTP/1.0 request cannot have a Transfer-Encoding")
    if hosts > 1 or (not hosts and version == "1.1"):
        # RFC 9112 §3.2: a proxy and an application could each take it for another host's.
        return Refusal(400, f"the request needs one Host header, not {hosts}")
    return None


def _declared_length(headers: dict[bytes, bytes]) -> int | None:
    """llhttp has refused a length that is no number, is repeated, or has a coding beside it."""
    if b"transfer-encoding" in headers:
        return None
    return int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
