"""How long the feed's server may be silent. No limit here is on total time.

Silence has two thresholds. At the first the server is *suspect*: the feed stays, while
the follower looks for a better server. At the second the feed gives the connection up.

A server becomes suspect when it leaves a round unanswered for a moment, when a heartbeat is well
overdue, or when it leaves another request, such as a lease's renewal, unanswered and has sent
nothing on the feed since.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from .._core.tasks.alarm import Alarm
from .._wire.messages import SILENT_HEARTBEATS

#: A stream's server is suspect after this many heartbeats' time of silence.
SUSPECT_HEARTBEATS = 1.5

_NUMBER = re.compile(rb"\d+(\.\d+)?(e[-+]\d+)?")


class Silence:
    """The timeouts of the feed, which count from when it last heard from its server.

    Args:
        head_start: How long the server may leave a round unanswered before it is suspect.
    """

    def __init__(self, timeout: float, head_start: float) -> None:
        #: How long a server may be silent over a request that it should answer at once.
        self.timeout = timeout
        #: The seconds between heartbeats, as the server last gave them.
        self.heartbeat = 10.0
        #: The task that probes sleeps on this. It rings no later than ``suspect_at``.
        self.alarm = Alarm()
        self._head_start = head_start
        #: When the server is suspect for want of a round's answer, and for want of any sign at all.
        self._answer_due = self._sign_due = math.inf
        self._heard_at = self._progress_at = -math.inf
        self._applying = 0

    # When to give up

    @property
    def idle(self) -> float:
        """How long a live feed may be silent."""
        return SILENT_HEARTBEATS * self.heartbeat

    @property
    def progress_at(self) -> float:
        """When a batch that is on its way last got nearer."""
        return trio.current_time() if self._applying else self._progress_at

    def overdue(self) -> float:
        """For how long the server has been silent, if it has missed a heartbeat. Otherwise zero."""
        seconds = trio.current_time() - self._heard_at
        return seconds if SUSPECT_HEARTBEATS * self.heartbeat < seconds < math.inf else 0.0

    def learn_heartbeat(self, header: bytes) -> None:
        if _NUMBER.fullmatch(header) and 0 < float(header) < 1e6:
            self.heartbeat = float(header)

    def note_progress(self) -> None:
        """Part of a batch has come."""
        self._heard_at = self._progress_at = trio.current_time()
        self.expect_nothing()

    @contextmanager
    def applying(self) -> Iterator[None]:
        """A batch has come whole. The time that the client takes to apply it is not silence."""
        self._answer_due = self._sign_due = math.inf
        self._heard_at = started = trio.current_time()
        self._applying += 1
        try:
            yield
        finally:
            self._applying -= 1
            now = trio.current_time()
            self._progress_at = min(now, self._progress_at + now - started)

    # When to look for a better server

    @property
    def suspect_at(self) -> float:
        return min(self._answer_due, self._sign_due)

    def expect_answer(self) -> None:
        """The feed has begun a round, which its server should answer at once."""
        self._answer_due = trio.current_time() + self._head_start
        self.alarm.ring_at(self._answer_due)

    def expect_heartbeat(self, now: float) -> None:
        """A live stream has just brought something."""
        self._heard_at = now
        self._sign_due = now + SUSPECT_HEARTBEATS * self.heartbeat
        self.alarm.ring_at(self._sign_due)

    def expect_nothing(self) -> None:
        self._answer_due = self._sign_due = math.inf

    def note_unanswered(self, since: float) -> None:
        """Another request to the feed's server was given up, having heard nothing since then."""
        if self._heard_at <= since:
            self._sign_due = trio.current_time()
            self.alarm.ring()

    def note_probe(self) -> None:
        """A probe is going out. Only a round that stays unanswered will call for another."""
        now = trio.current_time()
        self._sign_due = math.inf
        if self._answer_due <= now:
            self._answer_due = now + self.timeout

    def has_lasted(self, since: float) -> bool:
        """Whether the server still owes a round's answer, or has sent nothing since a time."""
        return self._answer_due != math.inf or self._heard_at < since
