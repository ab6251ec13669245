"""The client's end of an HTTP/1.1 connection, which carries one request at a time.

    idle ──► awaiting a head ──► receiving the body ──► complete ──► idle, if it is reusable
                   └──────────────────┴──► failed

``on_change`` is called after each step. A request is sent once: whether a failed one may be
repeated is its sender's decision, which ``ConnectionFailedError.sent`` informs.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import httptools
from msgspec import Struct

from ..._core.errors import LongPollError
from ..messages.endpoint import Endpoint
from ..messages.heads import MAX_HEAD_BYTES, Headers, find_header, request_head
from ..messages.known import KnownHeads
from ..messages.smuggling import is_risky_body
from ..sockets.network import OUT_OF_SOCKETS
from ..sockets.reactor import Reactor
from ..sockets.wire import PIECE, Wire

_INTERIM_HEADS = re.compile(rb"(?:HTTP/1\.[01] 1(?!01).*?\r\n\r\n)*", re.DOTALL)
_FOLD = re.compile(rb"\r\n[ \t]+")
_LENGTH = re.compile(rb"\r\ncontent-length:([^\r]*)", re.IGNORECASE)


class ConnectionFailedError(Exception):
    """No whole response came. ``sent`` is false if the peer cannot have got the request."""

    def __init__(self, message: str, sent: bool = True) -> None:
        super().__init__(message)
        self.sent = sent

    @property
    def local_cause(self) -> int | None:
        """The errno, if this machine had no room for a socket. That says nothing of the peer."""
        number = getattr(self.__cause__, "errno", None)
        return number if not self.sent and number in OUT_OF_SOCKETS else None


class ResponseTooLargeError(LongPollError):
    """A response went past the limit on its size, and was dropped. The request has run."""


class Head(Struct, eq=False):
    """A response's head. Responses may share one, and then its Content-Length is the first's."""

    status: int
    headers: list[tuple[bytes, bytes]]
    #: For the sender to keep what it has made of this head.
    notes: Any = None


class Client:
    """The machine, and the response that is arriving on it."""

    __slots__ = (
        *("_early_limit", "_fault", "_head_only", "_is_chunked", "_is_reusable", "_is_streamed"),
        *("_known", "_may_switch", "_parser", "_sends_more", "_so_far", "_unparsed", "_untaken"),
        *("_is_between_lines", "_whole_at", "body_received", "chunks", "endpoint", "error", "head"),
        *("headers", "interim", "is_event_stream", "is_last_request", "on_body", "on_change"),
        *("on_chunk", "status", "wire"),
    )

    head: Head

    def __init__(self, reactor: Reactor, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.wire = Wire(reactor, self)
        self.on_change: Callable[[], object] | None = None
        #: Offered a read that is just one chunk of whole lines, as a token's is, and its content's
        #: size. If it takes that as it is, and says so, the chunk is not parsed.
        self.on_chunk: Callable[[bytes, int], bool] | None = None
        #: The parts of the body that have come and are not yet taken. llhttp adds them itself.
        self.chunks: list[bytes] = []
        self.on_body = self.chunks.append
        #: The interim responses that have come and are not yet taken.
        self.interim: list[tuple[int, Headers]] = []
        self.error: ConnectionFailedError | ResponseTooLargeError | None = None
        #: Set this if the request says "Connection: close", so that no other follows it.
        self.is_last_request = False
        self._parser: Any = self._new_parser()
        self._is_chunked = self._sends_more = self._is_between_lines = False
        self._so_far, self._fault = b"", ""
        #: Bytes since the last head or body, and bytes that no one has taken yet.
        self._unparsed = self._untaken = 0
        self._known: KnownHeads[Head] | None = None
        self._expect(b"", math.inf)
        self.body_received = self._is_reusable = True

    def _expect(self, head: bytes, early_limit: float) -> None:
        #: Zero until the head is whole. Names are lower case.
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.body_received = self._is_reusable = self._is_streamed = self._may_switch = False
        self.is_event_stream = False
        self._head_only = head.startswith(b"HEAD ")
        self._early_limit, self._whole_at = early_limit, -1
        if self.wire.machine is None:  # As when TLS is refused just after the handshake.
            why = self._fault or "the connection closed before the request was sent"
            self.error = self.error or ConnectionFailedError(f"{self.endpoint}: {why}", False)

    # The request

    def request(
        self,
        method: str,
        target: bytes,
        lines: bytes,
        body: bytes,
        early_limit: float,
        may_switch: bool = False,
        known: KnownHeads[Head] | None = None,
    ) -> None:
        """Send a whole request that may have come from anyone, given its header lines.

        Args:
            may_switch: The head offers to switch protocols, so that the status may be 101.
            known: The heads with which this server has answered before. This is for a proxy, whose
                requests are also sent together.
        """
        if body and is_risky_body(method, body):
            lines += b"connection: close\r\n"
            self.is_last_request = True
        head = request_head(method, target, lines, len(body))
        if known is None or len(body) > PIECE or self.wire.is_backed_up:
            self.send(head, body, early_limit)
        else:
            self._expect(head, early_limit)
            self.wire.reactor.send_soon(self.wire, head + body)
        self._may_switch, self._known = may_switch, known

    def send(self, head: bytes, body: bytes, early_limit: float = math.inf) -> None:
        """Send a whole request.

        Args:
            early_limit: A server that answers as it reads stops reading unless its answer is taken.
                This bounds what is held of a response that arrives while the body is being sent.
        """
        self._expect(head, early_limit)
        if len(body) > PIECE:
            self.wire.write(head)
            self.wire.write(body)
        else:
            self.wire.write(head + body)

    def begin(self, head: bytes, *, chunked: bool) -> None:
        """Send the head of a request whose body follows in parts."""
        self._expect(head, 0)
        self._is_chunked, self._is_streamed, self._sends_more = chunked, True, True
        self.wire.write(head)

    @property
    def wants_body(self) -> bool:
        """Whether to send a part now. A server that takes no more may still have answered."""
        is_over = self.body_received and not self._is_reusable
        return self._sends_more and self.wire.can_write and not (self.wire.is_backed_up or is_over)

    def send_body(self, data: bytes, *, is_last: bool = False) -> None:
        if self._is_chunked:
            data = (data and b"%x\r\n%b\r\n" % (len(data), data)) + b"0\r\n\r\n" * is_last
        self._sends_more = not is_last
        self.wire.write(data)

    # The response

    @property
    def has_answer(self) -> bool:
        """Whether the head is here, and the server has all that it wants of a whole request."""
        if self.status and self.wire.is_backed_up and not self._is_streamed:
            return self.body_received and not self._is_reusable
        return self.status > 0

    @property
    def is_reusable(self) -> bool:
        wire = self.wire
        is_sent = wire.can_write and not (wire.is_backed_up or self._sends_more)
        return is_sent and self.body_received and self._is_reusable and not self.is_last_request

    def header(self, name: bytes) -> bytes | None:
        return find_header(self.headers, name)

    def take_body(self) -> bytes:
        """What has come of the body. After a 101, that is what has come past the head."""
        data = b"".join(self.chunks)
        self.chunks.clear()
        if self._untaken > PIECE:
            self.wire.pause(False)
        self._untaken = 0
        return data

    def abandon(self) -> None:
        """Close the connection, which is how the server learns that its answer is not wanted."""
        # A close would wait in line behind a body that may never be read.
        is_cut = self._sends_more or self.wire.is_backed_up
        self.wire.close(cleanly=not is_cut, reset=is_cut)
        self.on_change = self.on_chunk = None
        self._parser = None  # It refers back to this object.

    def fail(self, error: ConnectionFailedError | ResponseTooLargeError) -> None:
        self.error, on_change = self.error or error, self.on_change
        self.abandon()
        if on_change is not None:
            on_change()

    # From the wire

    def received(self, data: bytes) -> None:
        if self._is_between_lines and self.on_chunk is not None and data.endswith(b"\n\r\n"):
            size = len(data) - data.find(b"\n") - 3
            if size and data.startswith(b"%x\r\n" % size) and self.on_chunk(data, size):
                return
        if self.body_received and self.status != 101:  # No request is under way, so it is rubbish.
            self.ended()
            return
        known, self._known = self._known, None  # Only the first read can be a whole response.
        if known is None or self._head_only:
            self._parse(data)
        else:
            head, key, body = known.find(data)
            if head is not None:
                self.head, self.status, self.headers = head, head.status, head.headers
                self.body_received = self._is_reusable = True
                self.chunks.append(body)
            else:
                self._parse(data)
                is_alone = self.body_received and self._is_reusable and not self.interim
                if key and body and is_alone and self.chunks == [body]:
                    known.keep(key, self.head)
        if self.on_change is not None:
            self.on_change()
        if self._untaken > PIECE and self.chunks:
            if self.has_answer:
                self.wire.pause(True)
            elif self._untaken > self._early_limit:
                limit = self._early_limit
                self.fail(ResponseTooLargeError(f"{self.endpoint} sent more than {limit} bytes"))

    def ended(self) -> None:
        self._is_reusable, tls = False, self.wire.tls
        coding = (self.header(b"transfer-encoding") or b"").lower()
        if self.body_received:
            pass
        elif not self.status or b"chunked" in coding or self.header(b"content-length"):
            self._fail("the connection closed before the response was whole")
            return
        elif tls is not None and not tls.has_ended:  # RFC 9112 §9.8
            self._fail(
                "the connection closed with no TLS closure alert, so a response that states no "
                "length may have been cut short"
            )
            return
        self.body_received, on_change = True, self.on_change
        self.abandon()
        if on_change is not None:
            on_change()

    def wrote(self) -> None:
        if self.on_change is not None:
            self.on_change()

    def broke(self, reason: str) -> None:
        if self.body_received and (self.wire.tls is None or self.wire.tls.is_ready):
            self._fault = f"the connection broke: {reason}"
            self.ended()
        else:
            self._fail(f"the connection broke: {reason}")

    def _fail(self, reason: str) -> None:
        self.fail(ConnectionFailedError(f"{self.endpoint}: {reason}"))

    # Parsing

    def _new_parser(self) -> httptools.HttpResponseParser:
        parser = httptools.HttpResponseParser(self)
        # RFC 9112 §7.1.1 allows space between a chunk's size and its extensions.
        parser.set_dangerous_leniencies(lenient_spaces_after_chunk_size=True)
        return parser

    def _parse(self, data: bytes, is_mended: bool = False) -> None:
        had = len(self.chunks)
        if not (self.status or is_mended):
            self._so_far += data
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._is_reusable, self._whole_at = False, -1
            if self.status == 101:
                self.chunks.append(data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError:
            raise  # One of the methods below has failed, which is not the peer's doing.
        except httptools.HttpParserError as error:
            self._is_reusable = False
            if self.status or is_mended or not self._so_far.startswith(b"HTTP/"):
                if not self.body_received:  # Rubbish after a response spoils only the connection.
                    self._fault = self._fault or str(error)
            # Once llhttp has failed, it fails again for each read, until the head is whole here.
            elif mended := _mend(self._so_far):
                self._parser, self.headers = self._new_parser(), []
                self._parse(mended, is_mended=True)
                return
        self._unparsed = 0 if len(self.chunks) > had else self._unparsed + len(data)
        self._untaken += len(data)
        self._is_between_lines &= data.endswith(b"\n\r\n")
        if self.body_received:
            self._unparsed, self._is_between_lines, self.on_chunk = 0, False, None
            if 0 <= self._whole_at < len(self.chunks):  # A body for HEAD, or a second response.
                self._is_reusable = False
                del self.chunks[self._whole_at :]
            if self._head_only:
                self._parser = self._new_parser()  # llhttp cannot be told that no body follows.
        if self._fault or self._unparsed > 2 * MAX_HEAD_BYTES:
            self._fail(f"the response is not HTTP/1.1: {self._fault or 'its head is too long'}")

    def on_message_begin(self) -> None:
        self._is_reusable = False  # If the response is complete, this is one that nobody asked for.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Else it is a trailer.
            self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        if self.body_received:
            return
        parser = self._parser
        status, version = parser.get_status_code(), parser.get_http_version()
        if version != "1.1" and self.header(b"transfer-encoding") is not None:
            self._fault = f"HTTP/{version} has no Transfer-Encoding"  # RFC 9112 §6.1
        # RFC 9112 §6.3 gives no 1xx a body, but llhttp reads one for those that it does not know.
        if 103 < status < 200 and (
            self.header(b"transfer-encoding") or (self.header(b"content-length") or b"").strip(b"0")
        ):
            self._fault = "an interim response has a body"
        elif status == 101 and not (self._may_switch and parser.should_upgrade()):
            self._fault = "it switches to a protocol that it does not name, or was not offered"
        elif status < 100:
            self._fault = f"there is no status {status:03d}"
        elif status < 200 and status != 101:
            self.interim.append((status, self.headers))
            self.headers, self._unparsed = [], 0
            if len(self._so_far) > MAX_HEAD_BYTES:  # They may go on for as long as a server works.
                self._so_far = b""
            return
        if self._fault:
            return
        self.status, self._so_far, self._unparsed = status, b"", 0
        self.head = Head(status, self.headers)
        self._is_reusable = parser.should_keep_alive()
        self.is_event_stream = b"text/event-stream" in (self.header(b"content-type") or b"")
        if self._head_only:
            self.on_message_complete()
            if version == "1.1":  # With no length given, llhttp expects a body until the close.
                self._is_reusable = b"close" not in (self.header(b"connection") or b"").lower()

    def on_chunk_header(self) -> None:
        self._is_between_lines = False

    def on_chunk_complete(self) -> None:
        self._is_between_lines = True

    def on_message_complete(self) -> None:
        if self.status and not self.body_received:
            self.body_received, self._whole_at = True, len(self.chunks)


def _mend(data: bytes) -> bytes | None:
    """Put right what llhttp refuses in a head, but a client is to accept. None if it is not whole.

    Those are folded lines (RFC 9112 §5.2), and one length that is given twice (RFC 9110 §8.6).
    """
    head, end, rest = _INTERIM_HEADS.sub(b"", data, count=1).partition(b"\r\n\r\n")
    if not end:
        return None
    head = _FOLD.sub(b" ", head)
    lengths = {each.strip() for value in _LENGTH.findall(head) for each in value.split(b",")}
    if len(lengths) == 1:
        head = _LENGTH.sub(b"", head) + b"\r\ncontent-length: " + lengths.pop()
    return head + end + rest
