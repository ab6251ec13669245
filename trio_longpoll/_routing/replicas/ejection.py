"""Outlier ejection: a replica that keeps failing while its peers do not gets no calls for a time.

A run of errors may be the doing of one caller's requests, or of something that all the replicas
depend on. So it counts against a replica only if the others in its pool meanwhile served the same
tenants, and failed them so seldom that the run can be no accident. Even then only a share of a pool
is ever ejected, and never its last replica.
"""

import logging
from functools import partial

from ..events import ReplicaEjected
from ..settings import Ejection
from .attempt import Attempt
from .health import Run
from .member import Member
from .outages import recover
from .pool import Pool
from .table import Table

logger = logging.getLogger("trio_longpoll.router")

#: A run is no accident if its odds, at the peers' rate of errors, are below this.
ACCIDENT = 1e-6
#: A longer run counts as this long. Else the last replica to recover from an outage of the whole
#: service would be ejected for it.
LONGEST_RUN = 20


def judge(table: Table, attempt: Attempt, run: Run, how: str, silent: bool, now: float) -> None:
    """Decide whether a run of errors, which this attempt has lengthened, is its replica's own."""
    member, rule = attempt.member, table.settings.ejection
    enough = (rule or Ejection()).failures
    # Each silence costs a caller a long wait, so one is enough from a replica that still hangs.
    still_hangs = silent and member.heard_at < member.health.ejected_at[0]
    if not (run.errors >= enough or still_hangs):
        return

    def is_suspect(peer: Member) -> bool:
        # A shorter run may come of the same few bad requests, and then it does excuse this one.
        return peer in table.ejected or (peer.health.run or Run(0)).errors >= 2 * enough

    since = member.health.ejected_at[1] if still_hangs else run.first
    witnesses, rate = attempt.history.of_peers(attempt, run.tenants, since, silent, is_suspect)
    odds = rate ** min(max(run.errors, enough), LONGEST_RUN)
    run.is_its_own = 2 * witnesses + 1 >= enough and odds < ACCIDENT
    if rule and run.is_its_own and (run.faults >= enough or still_hangs):
        reason = f"{run.faults} calls failed in a row, the last with {how}"
        _eject(table, member, rule, f"it still hangs, with {how}" if still_hangs else reason, now)
        if silent and member in table.ejected:
            table.desert(member)
    elif rule and run.faults >= enough and _has_the_only_free_slots(attempt):
        # It would fail the whole queue before any peer could show that it does better.
        usual = attempt.history.durations.quantile(0.5)
        table.limit_changed(member, member.slots.refused(usual), now)


def readmit_surplus(table: Table, now: float) -> None:
    """End the oldest ejections, if the loss of other replicas has made them too large a share."""
    for member in list(table.ejected):
        pools = [pool for pool in table.pools.values() if pool.admits(member)]
        if any(_has_too_many(table, pool, 0) for pool in pools):
            _readmit(table, member, now)


def _has_the_only_free_slots(attempt: Attempt) -> bool:
    member, pool = attempt.member, attempt.pool
    others_are_full = len(pool.healthy.free) <= member.available
    return others_are_full and pool.in_flight > member.in_flight


def _eject(table: Table, member: Member, rule: Ejection, reason: str, now: float) -> None:
    if not member.listed or member in table.ejected:
        return
    for pool in table.pools.values():
        if pool.admits(member) and _has_too_many(table, pool, 1, member in pool.healthy):
            return
    if member.kept_until is not None:
        table.drop(member, f"it is no longer listed, and {reason}")
        return
    seconds = member.health.eject(rule, reason, now, table.attempts)
    table.ejected[member] = None
    table.totals.ejections += 1
    table.settle(member)
    table.timers.at(now + seconds, partial(_end_ejection, table, member))
    id = member.replica.id
    logger.warning("replica %r of %r is ejected for %g s: %s", id, table.service, seconds, reason)
    table.observer.emit(ReplicaEjected(member.replica, seconds, reason=reason))


def _has_too_many(table: Table, pool: Pool, more_ejected: int, fewer_usable: int = 0) -> bool:
    rule = table.settings.ejection
    ejected = more_ejected + sum(pool.admits(each) for each in table.ejected)
    return rule is None or ejected > rule.max_share * (ejected + len(pool.healthy) - fewer_usable)


def _end_ejection(table: Table, member: Member, now: float) -> None:
    if member in table.ejected and member.health.ejected_until <= now:
        _readmit(table, member, now)


def _readmit(table: Table, member: Member, now: float) -> None:
    del table.ejected[member]
    table.deserted.discard(member)
    member.health.ejected_until, member.health.run = now, None
    member.speed.try_again()
    recover(table, member)
