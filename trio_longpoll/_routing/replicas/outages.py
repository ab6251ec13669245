"""Replicas that cannot be reached, and those that the source has lost.

An outage takes a member out of its pools and forgets its queue length. It is then probed, at
growing intervals, until it answers.
"""

import logging
from functools import partial

from ..errors import ReplicaBusyError, ReplicaDiedError
from ..events import ReplicaRecovered, ReplicaUnavailable
from .health import Run
from .member import Member
from .table import Table

logger = logging.getLogger("trio_longpoll.router")


def begin_outage(
    table: Table, member: Member, reason: str, now: float, *, draining: bool = False
) -> None:
    health, is_news = member.health, member.health.outage is None
    health.outage, health.draining = reason, draining
    health.bad_news += 1
    health.run = health.run or Run(table.attempts)  # Its next success then resets the backoff.
    member.reported.forget()
    table.settle(member)
    if member.kept_until is not None:
        table.drop(member, f"it is no longer listed, and {reason}")
    elif is_news:
        table.observer.probe(member, now + health.probe_backoff.next_delay())
        if member.listed:
            level = logging.INFO if draining else logging.WARNING
            id = member.replica.id
            logger.log(level, "replica %r of %r is unavailable: %s", id, table.service, reason)
            table.observer.emit(ReplicaUnavailable(member.replica, reason))


def probed(
    table: Table,
    member: Member,
    bad_news: int,
    ours: int,
    answer: int | Exception | None,
    now: float,
) -> None:
    """Take in the end of a probe, and the ``bad_news`` and calls in flight when it began."""
    if isinstance(answer, ReplicaBusyError) and not answer.draining:
        answer = answer.queue_length
    if isinstance(answer, ReplicaDiedError):
        table.drop_dead(member, str(answer))
    elif isinstance(answer, Exception):
        draining = isinstance(answer, ReplicaBusyError)
        begin_outage(table, member, str(answer) or repr(answer), now, draining=draining)
    elif bad_news == member.health.bad_news:
        if answer is None:
            member.reported.cannot_tell()
        else:
            member.reported.report(answer, max(ours, member.in_flight), now)
        if member.health.outage is not None:
            member.health.outage, member.health.draining = None, False
            recover(table, member)


def recover(table: Table, member: Member) -> None:
    """Put a member back in its pools and say so, unless something else still keeps it out."""
    table.settle(member)
    if member.pools:
        logger.info("replica %r of %r has recovered", member.replica.id, table.service)
        table.observer.emit(ReplicaRecovered(member.replica))


def keep_unlisted(table: Table, member: Member, now: float, *, while_it_answers: bool) -> None:
    """Keep a member whose record is gone although no one removed it, until its first outage.

    After a reset it has ``reset_grace`` to be listed again. If its lease expired, it may be too
    busy with our calls to renew it, so each call that it answers starts that time anew.
    """
    if member.kept_until is None:
        if while_it_answers:
            id, service = member.replica.id, table.service
            logger.warning(
                "replica %r of %r is kept while it answers: its lease ran out", id, service
            )
        _keep_until(table, member, now + table.settings.reset_grace, while_it_answers)
        table.observer.probe(member)


def probe_unanswered(table: Table, member: Member, asked_at: float) -> None:
    """Take in a probe that timed out while the member had calls of ours.

    It may only be busy with those, and they will tell. But if its record has gone too, and it has
    answered nothing meanwhile, it is dropped in favour of any replica that is still listed.
    """
    if member.kept_until is None:
        return
    if member.heard_at < asked_at and any(
        peer.pools and peer.kept_until is None for peer in table.members.values()
    ):
        table.drop(member, "it is no longer listed, and answers neither calls nor probes")
        table.desert(member)


def _keep_until(table: Table, member: Member, until: float, while_it_answers: bool) -> None:
    member.kept_until = until
    table.timers.at(until, partial(_end_grace, table, member, while_it_answers))


def _end_grace(table: Table, member: Member, while_it_answers: bool, now: float) -> None:
    if member.kept_until is None or member.kept_until > now:
        return
    until = member.heard_at + table.settings.reset_grace
    if while_it_answers and until > now:
        _keep_until(table, member, until, True)
    else:
        lost_by = "its lease ran out" if while_it_answers else "the source's reset"
        table.drop(member, f"it was not listed again after {lost_by}")
