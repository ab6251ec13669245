"""Joining two connections that have switched to another protocol, such as WebSocket.

Each one's input is copied to the other, no faster than it is taken, and so is its end. The tunnel
closes when both have ended, or when either breaks.
"""

from collections.abc import Callable

from ..._core.tasks.timers import Deadline
from ..sockets.wire import Wire
from .server import Connection

#: Once one side has ended, how long the other may stay silent before it is given up. The end may
#: have been a full close, which only sending would show.
HALF_OPEN_SECONDS = 30.0


class _Side:
    """The machine of one of the two wires."""

    other: "_Side"

    def __init__(self, wire: Wire, on_close: Callable[[], object]) -> None:
        self.wire, wire.machine = wire, self
        self.on_close = on_close
        self.silence = Deadline(wire.reactor.timers, self.close)

    def received(self, data: bytes) -> None:
        self.other.wire.write(data)
        self.settle()

    def settle(self) -> None:
        sides = (self.wire, self.other.wire), (self.other.wire, self.wire)
        for source, sink in sides:
            source.pause(sink.is_backed_up or not sink.can_write)
            if source.has_ended and sink.can_write and not sink.is_backed_up:
                sink.write_end()
        if not any(sink.can_write for _, sink in sides):
            self.close()
        elif not all(sink.can_write for _, sink in sides):
            first = min(self, self.other, key=id)  # One timer serves both.
            first.silence.set(self.wire.reactor.clock() + HALF_OPEN_SECONDS)

    ended = wrote = settle

    def broke(self, reason: str) -> None:
        # What it sent before it broke may still be on its way to the other.
        self.wire.has_ended = True
        self.settle()

    def close(self) -> None:
        for side in self, self.other:
            side.wire.close(cleanly=True)
            side.silence.close()
        del self.other.other, self.other
        self.on_close()


def splice(caller: Connection, other: Wire, early: bytes, on_close: Callable[[], object]) -> None:
    """Join a server's connection to a wire from which ``early`` has been read already.

    The server counts the tunnel among its connections, and can close it.
    """

    def closed() -> None:
        caller.server.forget(first)
        on_close()

    first, second = _Side(caller.wire, closed), _Side(other, closed)
    first.other, second.other = second, first
    caller.server.machines.add(first)
    _, held = caller.take_over(first)
    caller.wire.write(early)
    first.received(held)
