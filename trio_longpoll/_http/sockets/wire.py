"""A socket that is written to without waiting, and that hands its input to a machine."""

import math
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from selectors import EVENT_READ, EVENT_WRITE
from typing import Protocol, TypeAlias

from ..._core.tasks.timers import Deadline
from .reactor import Reactor
from .tls import RECORD_SIZE, TLS

Bytes: TypeAlias = bytes | bytearray | memoryview

#: The most that is read at a time, and that is copied to save a system call.
PIECE = 65536
#: The most that one socket is sent before the others get a turn, however fast its peer takes it.
TURN_BYTES = 2**20


class Machine(Protocol):
    """What a wire reports to. None of these is called from within a method of the wire."""

    def received(self, data: bytes) -> None: ...

    def ended(self) -> None:
        """The peer will send no more. It may still be reading."""

    def wrote(self) -> None:
        """More of a backlog has gone, or ``can_write`` has turned false."""

    def broke(self, reason: str) -> None:
        """The connection has failed, and the wire is closed."""


class Wire:
    """One end of a connection, with the output that its peer has not yet taken.

    A machine that writes much must stop while ``is_backed_up``, and go on when it hears ``wrote``.
    """

    __slots__ = (
        *("_backlog", "_events", "_is_paused", "_number", "_socket", "_stall", "_unsent"),
        *("can_write", "has_ended", "is_backed_up", "machine", "on_close", "reactor"),
        *("send_timeout", "tls"),
    )

    def __init__(self, reactor: Reactor, machine: Machine, send_timeout: float = math.inf) -> None:
        self.reactor = reactor
        #: None once it is closed.
        self.machine: Machine | None = machine
        self.on_close: Callable[[], object] | None = None
        #: A peer that takes nothing for this long counts as gone.
        self.send_timeout = send_timeout
        self.tls: TLS | None = None
        self.can_write, self.has_ended = True, False
        #: Until there is a socket, all that is written waits.
        self.is_backed_up = True
        self._socket: socket.socket
        self._number, self._events, self._is_paused = -1, 0, False
        #: What waits to be sent: first a piece that is ready for the socket, and then plaintext.
        self._unsent: Bytes = b""
        self._backlog: deque[Bytes] | None = None
        self._stall: Deadline | None = None

    def attach(self, connected: socket.socket, tls: TLS | None = None) -> None:
        self._socket, self._number, self.tls = connected, connected.fileno(), tls
        self.is_backed_up = False
        self._watch()
        if tls is not None:
            self._decrypt(tls, b"")
        elif self._backlog:
            self._flush()

    # Output

    def write(self, data: Bytes) -> None:
        """Send bytes, now or when there is room. They are not copied, so they must not change."""
        if not self.can_write:
            return
        tls = self.tls
        if self.is_backed_up or (tls and (len(data) > RECORD_SIZE or not tls.is_ready)):
            self._backlog = self._backlog or deque()
            self._backlog.append(data)
            if not self.is_backed_up:
                self._flush()
            return
        try:
            if tls is not None:
                data = tls.encrypt(data)
            sent = self._socket.send(data)
        except BlockingIOError:
            sent = 0
        except OSError:
            self._stop_writing()
            return
        if sent < len(data):
            self._unsent = memoryview(data)[sent:]
            self._note_backlog(True)

    def write_end(self) -> None:
        """Tell the peer that it has had everything. Nothing may be waiting to be sent."""
        self._send_closure_alert()
        self.can_write = False
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _flush(self) -> None:
        tls, backlog, left = self.tls, self._backlog, TURN_BYTES
        try:
            while left > 0:
                if not self._unsent and tls is not None:
                    self._unsent = tls.output.read()
                if not self._unsent:
                    if not backlog or (tls and not tls.is_ready):
                        break
                    piece = memoryview(backlog.popleft())
                    if len(piece) > (most := RECORD_SIZE if tls else TURN_BYTES):
                        backlog.appendleft(piece[most:])
                    self._unsent = tls.encrypt(piece[:most]) if tls else piece[:most]
                sent = self._socket.send(self._unsent)
                left -= sent
                self._unsent = memoryview(self._unsent)[sent:] or b""
        except BlockingIOError:
            pass
        except OSError:
            self._stop_writing()
            return
        self._note_backlog(bool(self._unsent or (backlog and (tls is None or tls.is_ready))))

    def _note_backlog(self, is_backed_up: bool) -> None:
        self.is_backed_up = is_backed_up
        if is_backed_up and self.send_timeout < math.inf:
            self._stall = self._stall or Deadline(self.reactor.timers, self._give_up)
            self._stall.set(self.reactor.clock() + self.send_timeout)
        self._watch()

    def _give_up(self) -> None:
        if self.is_backed_up:
            self.fail("the peer has stopped reading")

    def _stop_writing(self) -> None:
        """The peer takes no more. What it sent first may still be there to read."""
        self.can_write, self._unsent, self._backlog = False, b"", None
        self._note_backlog(False)
        self.reactor.soon(lambda: self.machine.wrote() if self.machine else None)

    def _send_closure_alert(self) -> None:
        if self.tls is not None and self.can_write and not self.is_backed_up:
            self.tls.end()
            with suppress(OSError):
                self._socket.send(self.tls.output.read())

    # Input

    def pause(self, is_paused: bool) -> None:
        """Stop reading, or go on."""
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self._watch()

    def on_ready(self, events: int) -> None:
        if events != EVENT_READ and self._events & EVENT_WRITE and self.machine is not None:
            self._flush()
            self.machine.wrote()
        if not self._events & EVENT_READ or self.machine is None:
            return
        try:
            data = self._socket.recv(PIECE)
        except BlockingIOError:
            return
        except OSError as error:
            self.fail(error.strerror or str(error))
            return
        if not data:
            self._end()
        elif self.tls is None:
            self.machine.received(data)
        else:
            self._decrypt(self.tls, data)

    def _decrypt(self, tls: TLS, data: bytes) -> None:
        was_ready = tls.is_ready
        try:
            data = tls.decrypt(data)
        except OSError as error:
            self._flush()  # An alert that tells the peer why.
            self.fail(str(error))
            return
        if tls.output.pending or not was_ready:
            self._flush()
        if self.machine is not None and tls.is_ready and not was_ready:
            self.machine.wrote()
        if self.machine is not None and data:
            self.machine.received(data)
        if tls.has_ended:
            self._end()

    def _end(self) -> None:
        self.has_ended = True
        self._watch()
        if self.machine is not None:
            self.machine.ended()

    def _watch(self) -> None:
        events = 0 if self._is_paused or self.has_ended else EVENT_READ
        events |= EVENT_WRITE if self.is_backed_up else 0
        if events != self._events and self._number != -1:
            self._events = events
            self.reactor.watch(self._number, events, self)

    # Looking at a socket that is not being read

    def is_quiet(self) -> bool:
        """Whether there is nothing to read, not even the end of the stream."""
        if self._events == EVENT_READ and self.reactor.is_known_quiet(self._number):
            return True
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def will_end(self) -> bool:
        """Whether the peer is known to send no more, although input may be left to read."""
        return self.has_ended or self.reactor.selector_type.has_hung_up(self._socket)

    def is_broken(self) -> bool:
        try:
            # An error is reported once. Afterwards, the socket is merely no longer connected.
            self._socket.getpeername()
            return bool(self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
        except OSError:
            return True

    # Closing

    def close(self, *, cleanly: bool = False, reset: bool = False) -> None:
        """Close at once. The machine hears nothing more.

        Args:
            cleanly: On TLS, tell the peer that it has had everything.
            reset: Drop whatever has not reached the peer, and show it that something is amiss.
        """
        if self.machine is None:
            return
        if self._number != -1:
            if cleanly:
                self._send_closure_alert()
            if reset:
                linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
                with suppress(OSError):
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self.reactor.watch(self._number, 0, self)
            self._socket.close()
        if self._stall is not None:
            self._stall.close()
        self.machine, self._number, self._unsent, self._backlog = None, -1, b"", None
        self.can_write = self.is_backed_up = False
        if self.on_close is not None:
            self.on_close()

    def fail(self, reason: str) -> None:
        if (machine := self.machine) is not None:
            self.close()
            machine.broke(reason)
