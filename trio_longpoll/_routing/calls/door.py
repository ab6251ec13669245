"""The one way into a router, for every kind of call. It is synchronous.

A caller asks for a slot, is told of one, and reports what became of it:

1. ``enter`` takes the description of the call.
2. ``begin`` gives the attempt to send. If it gives None, ask ``notify`` for a call back.
3. ``answered`` or ``failed`` takes in the result, and says whether that is the call's. If it is
   not, go back to step 2. A stream that has been answered goes on with ``first_chunk``, and ends
   with ``stream_ended`` or ``failed``.
4. ``leave`` ends the call, at any step. Every slot that it holds comes back.

Only the router changes a call or an attempt, and ``evidence.py`` alone reads their outcomes.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import trio
from trio.lowlevel import enable_ki_protection

from ..._core.tasks.guard import Guard
from ..errors import BackPressureError, ReplicaBusyError, ReplicaUnavailableError
from ..replicas import evidence
from ..replicas.attempt import Attempt
from ..replicas.history import Verdict
from ..statistics import ANSWERED, FAILED, GAVE_UP, SHED
from ..transport import Reply
from . import tracing
from .call import Call, CallSpec
from .queue import Queue
from .retries import Retries
from .watch import Interrupted, Watch


class Door:
    """A router, as those who send its requests see it."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.table = queue.table
        self.clock = queue.table.clock
        self.guard = Guard("router")
        self._retries = Retries(queue.table)
        self._watch = Watch(queue, self._retries)

    def advance(self, now: float) -> float:
        """Do what is due, and return when to do so next."""
        table = self.table
        table.timers.run(now)
        review_at = self.queue.serve_news(now)
        if table.deserted:
            review_at = min(review_at, self._watch.leave_deserted(now))
        return now if table.changed else min(review_at, table.timers.next_due())

    def close(self) -> None:
        """Refuse further calls, and end those that wait for a slot."""
        self.guard.closed = True
        self.queue.close(self.guard.closed_error)
        self._watch.close()

    # Getting a slot

    @enable_ki_protection
    def enter(self, spec: CallSpec, deadline: float | None = None) -> Call:
        self.guard.check()
        has_no_wish = spec.key is None and spec.where is None and not (spec.prefix or spec.only)
        is_plain = has_no_wish and (spec.model is None or spec.needs_model)
        now, totals = self.clock(), self.table.totals
        if now >= self._retries.period_ends:
            self._retries.begin_period(now)
        totals.calls += 1
        call = Call(spec, totals.calls, now, now, is_plain, deadline)
        if tracing.begin is not None:
            call.trace = tracing.begin(self.table.service, spec.request)
        self.queue.enter(call, now)
        return call

    @enable_ki_protection
    def begin(self, call: Call) -> Attempt | None:
        """The attempt to send now, or None if the call has to wait.

        Raises:
            Exception: The reason why the call will get no slot.
        """
        while (attempt := call.attempt) is not None and not self.guard.closed:
            member = attempt.member
            if member.pools or (member is call.spec.only and member.reachable):
                attempt.outcome = "pending"
                if call.spec.is_reservation:
                    member.add_unproven(attempt.pool, 1)
                return attempt
            self.queue.reenter(call, self.clock())  # Its replica was lost before it was sent.
        if call.error is not None:
            self._count_failure(call, call.error)
            raise call.error
        self.guard.check()
        return None

    def notify(self, call: Call, wake: Callable[[], object]) -> None:
        """Have ``wake`` called when ``begin`` has more to say. It must not call the router."""
        call.wake = wake

    # While an attempt is under way

    def needs_watching(self, call: Call) -> bool:
        """Whether the router may want to interrupt or hedge this call's attempts."""
        return call.spec.idempotent or self.table.settings.attempt_timeout is not None

    def may_hedge(self, call: Call, attempt: Attempt) -> bool:
        return self._watch.hedge_delay(call, attempt) is not None

    def watch(
        self,
        call: Call,
        attempt: Attempt,
        interrupt: Callable[[Exception], object],
        send_hedge: Callable[[Attempt], object] | None = None,
    ) -> None:
        """Leave two functions for the time until an attempt's answer. Neither may call the router.

        Args:
            interrupt: Stop the attempt, and then pass this error to ``failed``.
            send_hedge: Send this second attempt of the same call.
        """
        attempt.outcome = "pending"
        self._watch.add(call, attempt, interrupt, send_hedge)

    def is_waited_for(self, call: Call) -> bool:
        """Whether another call waits for a slot such as this one holds."""
        return call.attempt is not None and self.queue.has_calls_for(call.attempt.member)

    def is_stranded(self, call: Call) -> bool:
        """Whether a waiting call's pool has no usable replica at all."""
        return not call.lane.pool.candidates

    def restart_timing(self, attempt: Attempt) -> None:
        """Leave out the time so far, in which the caller was still sending the request."""
        attempt.started_at = attempt.member.asked_at = self.clock()

    def excuse(self, attempt: Attempt) -> None:
        """Learn nothing from an attempt: what holds it up is the caller, or this process."""
        if attempt.outcome == "pending":
            attempt.outcome = "abandoned"

    # Its result

    @enable_ki_protection
    def answered(
        self, call: Call, attempt: Attempt, reply: Reply[Any], is_whole: bool = True
    ) -> bool:
        """Take in a reply, or a stream's head. False if it is to be dropped, for the call goes on.

        A call that has its whole reply has left.
        """
        if type(reply) is not Reply:
            raise TypeError(f"a transport must answer with a Reply, not {type(reply).__name__}")
        if attempt.released_at is not None:  # The other attempt of a hedge has won.
            return False
        table, member, now = self.table, attempt.member, self.clock()
        seconds = now - attempt.started_at
        if call.trace is not None:
            call.trace.answered(attempt, reply.status)
        if self._watch.attempts:
            self._watch.remove(attempt)
        if reply.queue_length is not None and member.health.outage is None:
            member.reported.report(reply.queue_length, member.slots.taken - is_whole, now)
        if reply.contended and member.slots.ends_turn():
            usual = attempt.history.durations.quantile(0.5)
            table.limit_changed(member, member.slots.make_way(usual), now)
        if reply.failed or reply.overloaded or reply.rejected:
            verdict: Verdict = "full" if reply.overloaded else "fault" if reply.failed else "error"
            attempt.outcome = "failed" if reply.failed else "replied"
            how = "a failed reply" if reply.status is None else f"status {reply.status}"
            evidence.erred(table, attempt, verdict, how, now)
            if self._goes_on_after_answer(call, attempt, now):
                return False
            table.totals.failures += reply.failed
        elif is_whole:
            attempt.outcome = "replied"
            attempt.reply_seconds = attempt.needed_seconds = seconds
            if call.spec.is_reservation:
                evidence.returned(table, attempt, seconds, now)
            else:
                evidence.answered(table, attempt, seconds, now)
            if member.slots.paused:
                member.slots.served(seconds)
        else:
            attempt.reply_seconds = seconds
        table.totals.latency.add(seconds)
        if call.hedge is not None:
            self._drop_other(call, attempt, now)
        if is_whole:
            outcome = ANSWERED if attempt.verdict == "good" else _outcome_of(call)
            self._leave(call, outcome, False, now)
        elif call.spec.prefix is not None:  # A stream may last for minutes, and a prompt is large.
            call.spec = msgspec.structs.replace(call.spec, prefix=None)
        return True

    @enable_ki_protection
    def first_chunk(self, attempt: Attempt, seconds: float, *, is_last: bool = False) -> None:
        """Take in how long a stream took to begin, less any time in which no one was reading.

        A head is no success yet: a model server sends it at once, and may then hang or break off.
        """
        if attempt.outcome == "pending" and attempt.verdict is None:
            attempt.is_streaming = not is_last
            attempt.member.streams += not is_last
            evidence.answered(self.table, attempt, seconds, self.clock())

    @enable_ki_protection
    def stream_ended(self, attempt: Attempt, needed: float) -> None:
        """End a stream that went well, and took ``needed`` seconds of its caller's deadline.

        That is negative if the deadline cut it short.
        """
        if attempt.outcome == "pending":
            attempt.outcome, attempt.needed_seconds = "replied", needed
            if attempt.is_streaming:  # It may have left the history since its first chunk.
                attempt.history.add(attempt)
            attempt.member.health.succeeded()
            attempt.member.slots.served(self.clock() - attempt.started_at)

    @enable_ki_protection
    def failed(self, call: Call, attempt: Attempt, error: Exception, from_transport: bool) -> bool:
        """Take in an attempt's error. False if it is to be dropped, for the call goes on.

        Args:
            from_transport: The error says that this replica did not answer. Otherwise it is the
                replica's answer, whatever its type.
        """
        if attempt.released_at is not None:
            return False
        now = self.clock()
        has_head = attempt.reply_seconds is not None or attempt.verdict is not None
        self._watch.remove(attempt)
        if not self.guard.closed:
            self._take_in_error(attempt, error, from_transport, now)
            if not (has_head or call.spec.is_reservation) and (
                self._goes_on_after_loss(call, attempt, error, now)
                if from_transport
                else self._goes_on_after_answer(call, attempt, now)
            ):
                return False
        self._count_failure(call, error)
        if from_transport and not isinstance(error, trio.TooSlowError):
            _add_note(
                error, f"from replica {attempt.member.replica.id!r} of {self.table.service!r}"
            )
        if call.hedge is not None:
            self._drop_other(call, attempt, now)
        return True

    @enable_ki_protection
    def leave(
        self, call: Call, silence: float | None = None, error: Exception | None = None
    ) -> None:
        """End a call. Doing so twice is harmless.

        Args:
            silence: How long the caller waited for the replica, if not all of its attempt's time.
            error: What the caller is told, if it ends the call for a reason of its own.
        """
        if call.has_left:
            return
        if error is not None and not call.has_failed:
            self._count_failure(call, error)
        now, attempt = self.clock(), call.attempt
        gave_up = attempt is None or (attempt.outcome == "pending" and not attempt.verdict)
        if call.hedge is not None:
            assert attempt is not None
            self._drop_other(call, attempt, now)
        if attempt is not None:
            self._abandon(call, attempt, now, silence)
        self._leave(call, _outcome_of(call), gave_up, now)

    def _count_failure(self, call: Call, error: BaseException) -> None:
        call.has_failed = True
        self.table.totals.failures += 1
        if call.trace is not None:
            call.trace.failed(error)

    def _leave(self, call: Call, outcome: int, gave_up: bool, now: float) -> None:
        outcomes, model = self.table.totals.outcomes, call.spec.model
        if model is not None and model not in outcomes and model not in self.table.models:
            model = None  # Callers can name any number of models.
        outcomes[model][outcome] += 1
        self.queue.leave(call, now, gave_up)

    def _abandon(self, call: Call, attempt: Attempt, now: float, silence: float | None) -> None:
        self._watch.remove(attempt)
        if attempt.outcome == "pending":
            attempt.outcome = "abandoned"
            if not attempt.is_streaming:
                seconds = now - attempt.started_at if silence is None else silence
                evidence.unanswered(self.table, attempt, seconds, now - call.began_at, now)

    def _take_in_error(
        self, attempt: Attempt, error: Exception, from_transport: bool, now: float
    ) -> None:
        table, was_pending = self.table, attempt.outcome == "pending"
        if isinstance(error, Interrupted):
            outcome = "abandoned" if was_pending else attempt.outcome
        elif from_transport and not isinstance(error, trio.TooSlowError):
            outcome = evidence.unreachable(table, attempt, error, now)
        elif not was_pending:
            return
        elif from_transport:
            outcome = attempt.outcome = "failed"
            evidence.unanswered(table, attempt, now - attempt.started_at, None, now)
        else:
            verdict = _verdict_of(attempt.member.connection, error)
            outcome = attempt.outcome = "failed" if verdict == "fault" else "replied"
            attempt.member.health.all_errors += verdict == "error"
            evidence.erred(table, attempt, verdict, _name_of(attempt.member.connection, error), now)
        if was_pending:
            attempt.outcome = outcome

    # Trying again

    def _goes_on_after_loss(
        self, call: Call, attempt: Attempt, error: Exception, now: float
    ) -> bool:
        """Decide on a call whose replica did not answer."""
        member, spec = attempt.member, call.spec
        if isinstance(error, trio.TooSlowError | Interrupted):
            call.avoid += (member,)  # It may still be usable, unlike one that was lost.
        if call.hedge is not None:
            self._drop(call, attempt, now)
            return True
        if not isinstance(error, ReplicaBusyError | Interrupted):
            maybe_ran = not isinstance(error, ReplicaUnavailableError) or error.maybe_ran
            # One that never started is free the first time on each replica, so a call gets past any
            # number of replicas that are down.
            counts = maybe_ran or member in call.tried
            if spec.only or (maybe_ran and not spec.idempotent):
                return False
            if counts and not self._retries.has_turns_left(call):
                return False
            if not self._retries.spend(now):
                _add_note(
                    error, f"not retried: the retry budget of {self.table.service!r} is spent"
                )
                return False
            call.retries += counts
            call.tried += (member,)
        self.queue.reenter(call, now)
        return True

    def _goes_on_after_answer(self, call: Call, attempt: Attempt, now: float) -> bool:
        """Decide on a call whose replica gave an answer that is not good."""
        member, spec = attempt.member, call.spec
        if call.hedge is not None and attempt.verdict != "error":
            self._drop(call, attempt, now)  # Else a replica that fails fast would win every race.
            return True
        if attempt.verdict != "full" or not spec.idempotent or spec.is_upload or spec.only:
            return False
        # It waits for a slot only if the replica is known to be full. Half of the budget is kept
        # for lost calls, since one user who is over a limit could use it all.
        if (
            self._retries.has_turns_left(call)
            and (attempt.found_it_full or self.queue.placement.choose_other(call, member))
            and self._retries.spend(now, 0.5)
        ):
            call.retries += 1
            call.tried += (member,)
            self.queue.reenter(call, now)
            return True
        return False

    def _drop(self, call: Call, attempt: Attempt, now: float) -> None:
        """End one of two attempts, and leave the call to the other."""
        call.attempt, call.hedge = call.hedge if attempt is call.attempt else call.attempt, None
        self.queue.release(attempt, now)
        self.queue.serve(attempt.member, now)

    def _drop_other(self, call: Call, winner: Attempt, now: float) -> None:
        loser = call.attempt if winner is call.hedge else call.hedge
        assert loser is not None
        self._watch.interrupt(loser, Interrupted())
        self._abandon(call, loser, now, None)
        self._drop(call, loser, now)


def _verdict_of(connection: object, error: Exception) -> Verdict:
    """A transport may say which of a replica's errors are like an HTTP 429, and like a 500."""
    tests: tuple[tuple[str, Verdict], ...] = ("is_overload", "full"), ("is_fault", "fault")
    for name, verdict in tests:
        if (test := getattr(connection, name, None)) is not None and test(error):
            return verdict
    return "error"


def _name_of(connection: object, error: Exception) -> str:
    status = connection.status_of(error) if hasattr(connection, "status_of") else None
    return f"the error {type(error).__name__}" if status is None else f"status {status}"


def _outcome_of(call: Call) -> int:
    """What the caller of a call that is ending has got."""
    attempt = call.attempt
    verdict, outcome = (None, None) if attempt is None else (attempt.verdict, attempt.outcome)
    if verdict == "full" or isinstance(call.error, BackPressureError):
        return SHED
    if call.has_failed or outcome == "failed":
        return FAILED
    return ANSWERED if verdict == "good" or outcome == "replied" else GAVE_UP


def _add_note(error: Exception, note: str) -> None:
    """A transport may raise one error object for ever, whose notes must not grow without end."""
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)
