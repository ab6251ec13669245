"""What the end of an attempt says about its replica. Every outcome is read here.

*good*: a good reply. It says how fast the replica is, and nothing else does.
*full*: an answer such as 429 or 503. The replica may be full, or one user may be over a limit.
*error*: an answer that blames the request, such as 404, or the application's own exception.
*fault*: an answer that blames the server, a lost connection, or a long silence.

A caller that left says only that the replica takes at least so long. An error or a fault says that
the replica is sick only if the others in its pool do better, which ``ejection.py`` decides.
"""

from math import inf

from ..errors import ReplicaBusyError, ReplicaDiedError, ReplicaUnavailableError
from . import ejection, outages
from .attempt import Attempt, Outcome
from .health import Run
from .history import Verdict, sheds_by_load
from .limit import Times
from .member import Member
from .pool import Pool
from .speed import DECAY, ENOUGH, JITTER
from .table import Table


def answered(table: Table, attempt: Attempt, seconds: float, now: float) -> None:
    """Take in a good reply, or the first chunk of a good stream."""
    member, history = attempt.member, attempt.history
    attempt.verdict, attempt.judged, member.heard_at = "good", table.attempts, now
    history.add(attempt)
    member.served.append((attempt.ahead, attempt.tenant))
    if (run := member.health.run) is not None and not (run.broke_off and attempt.is_streaming):
        member.health.succeeded()
    speed = member.speed
    # The rest is costly, so learn from only a few hundred ordinary replies a second.
    if now - speed.learnt_at >= 4 * JITTER or seconds > speed.highest or speed.seems_slow:
        baseline = history.baseline
        # A shorter silence may only be a burst of costly requests.
        if now - baseline.answered_at > ENOUGH * baseline.long and _most_are_silent(attempt, now):
            baseline.hang_ended_at = now
        speed.answered(baseline, seconds, now)
        _learn_limit(table, attempt, seconds, now)
    elif member.limit.lost_share or member.slots.capacity < member.replica.max_ongoing_requests:
        _learn_limit(table, attempt, seconds, now)


def returned(table: Table, attempt: Attempt, seconds: float, now: float) -> None:
    """Take in a slot that was lent, and came back with no error.

    The router has not seen the reply. It may have been a quick failure, so it proves no speed.
    """
    member = attempt.member
    attempt.verdict, attempt.judged, member.heard_at = "good", table.attempts, now
    attempt.history.add(attempt)
    attempt.history.baseline.add(seconds, 0, now)
    member.speed.clear_floor()
    member.health.succeeded()
    _learn_limit(table, attempt, seconds, now)


def erred(table: Table, attempt: Attempt, verdict: Verdict, how: str, now: float) -> None:
    """Take in an answer that is not good."""
    member, history = attempt.member, attempt.history
    member.heard_at = now
    member.speed.clear_floor()
    _count(table, attempt, verdict, how, now)
    if verdict != "full":
        return
    member.shed.append((attempt.ahead, attempt.tenant))
    if sheds_by_load(member.served, member.shed, member.slots.is_narrowed):
        usual = history.durations.quantile(0.5)
        # With no tenants, one user who is held to so many calls at once looks just like a full
        # replica. So if a long queue builds up, it is let through, for the sake of any others.
        if attempt.tenant is not None or attempt.waited <= history.baseline.long:
            attempt.found_it_full = True
            table.limit_changed(member, member.slots.shed(usual), now)


def unreachable(table: Table, attempt: Attempt, error: Exception, now: float) -> Outcome:
    """Take in one of a transport's three errors."""
    member = attempt.member
    if isinstance(error, ReplicaDiedError):
        table.drop_dead(member, str(error))
        return "lost"
    if isinstance(error, ReplicaUnavailableError):
        is_news = member.health.outage is None
        outages.begin_outage(table, member, str(error), now)
        if is_news:  # One lost connection fails many calls, and counts once.
            _count(table, attempt, "fault", f"a lost connection ({error})", now)
        return "lost"
    assert isinstance(error, ReplicaBusyError)
    table.totals.refusals += 1
    member.calls -= 1
    if error.draining:
        outages.begin_outage(table, member, str(error), now, draining=True)
        return "refused"
    if error.queue_length is not None and member.health.outage is None:
        member.reported.forget()
        member.reported.report(error.queue_length, member.in_flight - 1, now)
    usual = attempt.history.durations.quantile(0.5)
    table.limit_changed(member, member.slots.refused(usual), now)
    return "refused"


def unanswered(
    table: Table, attempt: Attempt, seconds: float, patience: float | None, now: float
) -> None:
    """Take in an attempt that was given up after so many seconds.

    ``patience`` is how long its caller waited in all, or None if it passed ``attempt_timeout``.
    """
    member, baseline = attempt.member, attempt.history.baseline
    if seconds > 0:
        attempt.needed_seconds = attempt.started_at - now
        attempt.reply_seconds = attempt.reply_seconds or -seconds
    member.abandoned_at = now
    member.slots.cancelled()
    member.speed.gave_up(baseline, seconds, now)
    slowest, taken = member.speed.highest, member.slots.taken
    if member.limit.lost(seconds, patience or seconds, slowest, taken, member.streams, now):
        _limit_peers(table, attempt, now)
    table.apply_limit(member)
    since, last_news = now - seconds, max(member.heard_at, baseline.hang_ended_at)
    baseline.hangs |= seconds > baseline.long and baseline.answered_at <= since
    # One that has answered other calls meanwhile is queueing, and the cure for that is its limit.
    if patience is None and not (attempt.ahead and member.heard_at > since):
        _count(table, attempt, "fault", "no answer within attempt_timeout", now, silent=True)
    # A replica that is full of streams keeps new calls waiting too, and is not sick.
    elif seconds > baseline.long and since >= last_news and not member.streams:
        how = (
            f"a caller that gave up after {seconds:.3g} s, where {baseline.seconds:.3g} s is usual"
        )
        _count(table, attempt, "fault", how, now, silent=True)
    else:
        member.health.all_errors += patience is None
        attempt.verdict = "fault" if seconds > baseline.long else None
        attempt.judged = table.attempts
        attempt.history.add(attempt)


def _most_are_silent(attempt: Attempt, now: float) -> bool:
    """Whether most of a pool has long owed an answer, counting the one that has just given it."""
    members, long = attempt.pool.healthy, attempt.history.baseline.long
    if 2 * attempt.pool.in_flight <= len(members):  # Saves looking through a large, quiet pool.
        return False
    owing = (each for each in members if type(each) is Member and each.owes_an_answer)
    silent = sum(now - max(each.heard_at, each.asked_at) > long for each in owing)
    return silent > 0 and 2 * (silent + 1) > len(members)


def _count(
    table: Table, attempt: Attempt, verdict: Verdict, how: str, now: float, *, silent: bool = False
) -> None:
    """Add an attempt to its replica's run of errors."""
    member, health = attempt.member, attempt.member.health
    if attempt.verdict is None:
        attempt.history.add(attempt)
    attempt.verdict, attempt.judged = verdict, table.attempts
    run = health.run = health.run or Run(attempt.number)
    # A replica that holds none of our calls cannot be full of them.
    holds_none = not attempt.ahead and now - member.abandoned_at >= attempt.history.baseline.long
    if verdict != "full" or holds_none:
        run.errors += 1
        run.faults += verdict != "error"
        run.tenants.add(attempt.tenant)
        run.broke_off |= attempt.is_streaming
        run.wants_second_opinion = run.faults > 1
        ejection.judge(table, attempt, run, how, silent, now)
    # A 404 or a 429 is part of normal life, so a report shows it only if it is the replica's own.
    health.all_errors += verdict == "fault" or run.is_its_own or attempt.outcome == "failed"
    member.add_unproven(attempt.pool, 8 if run.is_its_own else 1)


def _learn_limit(table: Table, attempt: Attempt, seconds: float, now: float) -> None:
    member, limit, taken = attempt.member, attempt.member.limit, attempt.member.slots.taken
    is_of_a_flood = 2 * attempt.lane.running + len(attempt.lane) > attempt.pool.in_flight
    limit.answered(seconds, attempt.ahead, attempt.started_at, is_of_a_flood)
    if taken + 1 > limit.calls:
        limit.keep(max(attempt.pool.short_at, member.shared_at if is_of_a_flood else -inf))
    limit.adjust(taken, member.streams, member.replica.max_ongoing_requests, now)
    if is_of_a_flood and limit.target:
        _watch_flood(table, attempt, seconds, now)
    # An answer beyond what it is known to take counts only in part. It may be luck: another call
    # may have ended while this one was on its way.
    member.slots.proven += (attempt.ahead + 1 > member.slots.proven) / ENOUGH
    table.apply_limit(member)


def _watch_flood(table: Table, attempt: Attempt, seconds: float, now: float) -> None:
    """Take over the queue that one tenant has built up in the replicas, if others need them too.

    The router's queue can be fair, and a replica's own is not.
    """
    pool = _pool_of_peers(attempt)
    if pool.flooder != attempt.tenant:
        pool.flooder, pool.flood = attempt.tenant, Times()
    pool.flood.add(seconds, attempt.ahead, ENOUGH)
    is_shared, taken = now < attempt.member.shared_at + DECAY, attempt.member.slots.taken
    if is_shared and pool.flood.shows_a_queue(attempt.ahead, taken):
        pool.limit = attempt.member.limit
        for peer in _members_of(table, pool):
            peer.limit.share(pool.flood, peer.slots.taken, peer.streams, now)
            table.apply_limit(peer)


def _limit_peers(table: Table, attempt: Attempt, now: float) -> None:
    pool = _pool_of_peers(attempt)
    if pool.limit is None or pool.limit is attempt.member.limit or pool.limit.calls == inf:
        pool.limit = attempt.member.limit
        for peer in _members_of(table, pool):
            peer.limit.follow(pool.limit, peer.slots.taken, peer.streams, now)
            table.apply_limit(peer)


def _pool_of_peers(attempt: Attempt) -> Pool:
    if attempt.history is attempt.pool.history:
        return attempt.pool
    return next((p for p in attempt.member.pools if p.history is attempt.history), attempt.pool)


def _members_of(table: Table, pool: Pool) -> list[Member]:
    return [member for member in table.members.values() if pool in member.pools]
