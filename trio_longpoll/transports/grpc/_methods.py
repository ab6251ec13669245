"""Telling unary methods from streaming ones, which look the same on the wire.

grpcio's unary call reads one message and then waits for the status. If the method sends a second
message, the status stays behind it for ever. Reading on would reveal the mistake, but takes a
thread. So a method is read that way, in a *trial*, only until it has shown itself to be unary.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ._messages import Request, is_declared_streaming

#: A burst of first calls makes at most this many trials. The rest are made as unary calls.
MOST_TRIALS = 32

#: Callers may make up method names, so only this many are remembered.
MOST_METHODS = 4096


class Methods:
    """What one transport has learned of the methods that it calls, on any replica."""

    def __init__(self) -> None:
        self._streams: dict[str, bool] = {}
        self._trials: set[object] = set()

    def needs_trial(self, request: Request) -> bool:
        """Whether the call should be read as a stream, in case it is one."""
        return self._streams.get(request.method, len(self._trials) < MOST_TRIALS)

    @contextmanager
    def trial(self) -> Iterator[None]:
        self._trials.add(trial := object())
        try:
            yield
        finally:
            self._trials.remove(trial)

    def learn(self, request: Request, messages: int) -> None:
        """Record how many messages a trial read: 0, 1, or 2 for more than one."""
        if len(self._streams) >= MOST_METHODS:
            self._streams.clear()
        if messages != 1 or is_declared_streaming(request):
            self._streams[request.method] = True
        else:
            self._streams.setdefault(request.method, False)
