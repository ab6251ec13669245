"""One try of one call on one replica.

An attempt holds a slot from when it is made, and ends once. How it ends is all that the router
learns about a replica from a call, whichever way the call was made:

*replied*: the replica answered, with a response or with the application's own error.
*failed*: it answered with a fault of its own, such as HTTP 5xx, or not within ``attempt_timeout``.
*refused*: it was full or draining, and did not start the request.
*lost*: it could not be reached, the connection broke, or it has died.
*abandoned*: the caller stopped waiting after so long.

Before that it is *unsent*, and then *pending*. One that stays unsent only gives its slot back.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeAlias

import attrs

from ..errors import ReplicaBusyError, ReplicaDiedError, ReplicaUnavailableError
from ..transport import Reply
from . import ejection, outages
from .member import Member
from .table import Table

Outcome: TypeAlias = Literal[
    "unsent", "pending", "replied", "failed", "refused", "lost", "abandoned"
]

#: Sends a request over a connection, and waits for the head of its stream.
Send: TypeAlias = Callable[[Any, Any], Awaitable[Reply[Any]]]


@attrs.define(eq=False, weakref_slot=False)
class Attempt:
    """Owns one slot, and the outcome of its use."""

    table: Table
    member: Member
    started_at: float
    #: Its place among the router's attempts.
    number: int
    outcome: Outcome = "unsent"
    released_at: float | None = None

    def send(self, request: Any, open_stream: Send | None) -> Awaitable[Reply[Any]]:
        self.outcome = "pending"
        connection = self.member.connection
        return open_stream(connection, request) if open_stream else connection.call(request)

    def lend(self) -> None:
        """Begin it for a caller that sends the request by itself."""
        self.outcome = "pending"

    def heard(self, reply: Reply[Any], ours: int, now: float) -> None:
        """Take in a reply, or a stream's head. Its queue length counts ``ours`` of our calls."""
        if type(reply) is not Reply:
            raise TypeError(f"a transport must answer with a Reply, not {type(reply).__name__}")
        table, member = self.table, self.member
        table.totals.latency.add(now - self.started_at)
        if reply.queue_length is not None and member.health.outage is None:
            member.reported.report(reply.queue_length, ours, now)
        if reply.contended and member.slots.ends_turn():
            table.limit_changed(member, member.slots.make_way(self._usual_seconds()), now)
        if reply.failed:
            table.totals.failures += 1
            self.failed("a failed reply", now)
        elif table.settings.hedge is not None:
            table.reply_times.add(now - self.started_at)

    def first_chunk(self, seconds: float, now: float) -> None:
        """Take in how long a stream took to begin. Its end will say whether it went well."""
        if self.outcome == "pending":
            self.member.speed.answered(seconds, now)
            self.member.health.answered()

    def replied(self, now: float) -> None:
        """End with a response."""
        if self.outcome == "pending":
            self.outcome = "replied"
            member, seconds = self.member, now - self.started_at
            self.table.durations.add(seconds)
            member.speed.answered(seconds, now)
            if member.health.troubled or member.slots.paused:
                member.health.answered()
                self._note_success(now)

    def streamed(self, needed: float, now: float, *, cut_short: bool = False) -> None:
        """End a stream that went well.

        ``needed`` is how many seconds of its deadline it took. If the deadline cut it short, it
        would have taken more.
        """
        if self._end("replied"):
            durations = self.table.durations
            (durations.add_at_least if cut_short else durations.add)(needed)
            self._note_success(now)

    def raised(self, error: Exception, is_transport_error: bool, now: float) -> None:
        """End with an error: the transport's, the replica's own fault, or the application's."""
        if not is_transport_error:
            if self.is_fault(error):
                self.failed(f"the error {type(error).__name__}", now)
            elif self._end("replied"):
                self.member.health.answered()
                self.member.health.erred(now)
                self.member.health.error_reply_at = now
        elif isinstance(error, ReplicaBusyError):
            self._refused(error, now)
        elif isinstance(error, ReplicaDiedError):
            self._end("lost")
            self.table.drop_dead(self.member, str(error))
        elif isinstance(error, ReplicaUnavailableError):
            self._lost(str(error), now)
        elif self._end("failed"):  # It has passed ``attempt_timeout``.
            self._note_unanswered(now - self.started_at, now)
            self.member.health.erred(now)
            ejection.note_timeout(self.table, self.member, now)

    def failed(self, how: str, now: float) -> None:
        """End with an answer that is the replica's own fault."""
        if self._end("failed"):
            self.member.health.answered()
            self.member.health.erred(now)
            ejection.note_failure(self.table, self.member, how, now)

    def is_fault(self, error: Exception) -> bool:
        """Whether the transport counts an error in a reply as the replica's, like an HTTP 5xx."""
        is_fault = getattr(self.member.connection, "is_fault", None)
        return is_fault is not None and bool(is_fault(error))

    def abandoned(self, silence: float, now: float) -> None:
        """End because the caller has gone, after it waited for the replica for so long."""
        if self._end("abandoned"):
            self._note_unanswered(silence, now)
            meanwhile = self.table.attempts - self.number
            ejection.note_silence(self.table, self.member, silence, meanwhile, now)

    def end_without_verdict(self) -> None:
        """Abandon it, and learn nothing: the delay was the caller's, or this process's."""
        self._end("abandoned")

    def restart_timing(self, now: float) -> None:
        """Leave out the time so far, in which the caller was still sending the request."""
        self.started_at = now

    def release(self, now: float) -> bool:
        """Free the slot, and return whether it was still held. With no outcome, it is abandoned."""
        if self.released_at is not None:
            return False
        if self.outcome == "pending":
            self.abandoned(now - self.started_at, now)
        self.released_at = now
        self.table.release(self.member)
        return True

    def _end(self, outcome: Outcome) -> bool:
        """Give it an outcome, and return whether that is its first."""
        if is_first := self.outcome == "pending":
            self.outcome = outcome
        return is_first

    def _note_success(self, now: float) -> None:
        self.member.health.succeeded()
        self.member.slots.served(now - self.started_at)

    def _usual_seconds(self) -> float:
        return self.table.durations.quantile(0.5)

    def _note_unanswered(self, seconds: float, now: float) -> None:
        self.member.slots.cancelled()
        self.member.speed.gave_up(seconds, now)
        self.table.durations.add_at_least(now - self.started_at)
        if self.table.settings.hedge is not None:
            self.table.reply_times.add_at_least(seconds)

    def _refused(self, error: ReplicaBusyError, now: float) -> None:
        table, member = self.table, self.member
        self._end("refused")
        table.totals.refusals += 1
        member.calls -= 1
        if error.draining:
            outages.begin_outage(table, member, str(error), now, draining=True)
            return
        if error.queue_length is not None and member.health.outage is None:
            member.reported.forget()
            member.reported.report(error.queue_length, member.in_flight - 1, now)
        table.limit_changed(member, member.slots.refused(self._usual_seconds()), now)

    def _lost(self, reason: str, now: float) -> None:
        is_news = self.member.health.outage is None
        outages.begin_outage(self.table, self.member, reason, now)
        self.member.health.erred(now)
        if self._end("lost") and is_news:  # One lost connection fails many calls, and counts once.
            ejection.note_failure(self.table, self.member, f"a lost connection ({reason})", now)
