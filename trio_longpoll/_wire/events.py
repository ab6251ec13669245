"""Server-Sent Events: writing ours, and reading any."""

import attrs

from .._core.errors import LimitError

EVENT_END = b"\n\n"
SHUTDOWN = b"event: shutdown\ndata: {}\n\n"

_BOM = b"\xef\xbb\xbf"


def event_start(snapshot_id: str) -> bytes:
    """What precedes a batch's JSON. That is compact, so it has no line break to escape."""
    return b"id: %b\ndata: " % snapshot_id.encode()


def heartbeat(snapshot_id: str | None) -> bytes:
    """With an id and no data, it moves a reader's ``Last-Event-ID`` without being an event."""
    if snapshot_id is None:
        return b": heartbeat\n\n"
    return b": heartbeat\nid: %b\n\n" % snapshot_id.encode()


@attrs.frozen
class ServerSentEvent:
    name: bytes
    #: None for a block of fields without data, such as a heartbeat.
    data: bytes | bytearray | None
    id: bytes | None


class EventParser:
    """Splits a stream's bytes into events. One that is cut short is never returned."""

    def __init__(self, max_bytes: int) -> None:
        #: The length so far of the event that is arriving.
        self.pending = 0
        self._max_bytes = max_bytes
        #: The line that is arriving. It can be the whole state, so it is grown and cut in place.
        self._line = bytearray()
        self._after_cr = False
        self._first_line = True
        self._name = b""
        self._data: bytearray | None = None
        self._id: bytes | None = None

    def feed(self, data: bytes) -> list[ServerSentEvent]:
        """Raises LimitError for an event longer than ``max_bytes``."""
        if not data:
            return []
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

        events = []
        # Most reads of a long batch have no line break, and to search is far quicker than to split.
        *lines, rest = data.split(b"\n") if b"\n" in data else (data,)
        for ending in lines:
            self._extend_line(ending)
            line, self._line = self._line, bytearray()
            if self._first_line and line.startswith(_BOM):
                del line[: len(_BOM)]
            self._first_line = False
            if line:
                self._take_field(line)
            else:
                events.append(self._take_event())
        self._extend_line(rest)
        return events

    def _extend_line(self, part: bytes) -> None:
        self.pending += len(part)
        if self.pending > self._max_bytes:
            raise batch_too_large(self._max_bytes)
        self._line += part

    def _take_field(self, line: bytearray) -> None:
        colon = line.find(b":") if b":" in line else len(line)
        field = line[:colon]
        del line[: colon + (2 if line.startswith(b": ", colon) else 1)]
        if field == b"data" and self._data is None:
            self._data = line
        elif field == b"data" and self._data is not None:
            self._data += b"\n" + line
        elif field == b"id" and b"\0" not in line:
            self._id = bytes(line)
        elif field == b"event":
            self._name = bytes(line)

    def _take_event(self) -> ServerSentEvent:
        event = ServerSentEvent(self._name or b"message", self._data, self._id)
        self._name, self._data, self._id, self.pending = b"", None, None, 0
        return event


def batch_too_large(max_bytes: int) -> LimitError:
    return LimitError(
        f"the server sent a batch past the client's limit of {max_bytes} bytes (max_batch_bytes)"
    )
