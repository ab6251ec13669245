"""One try of one call on one replica."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from .history import History, Verdict
from .member import Member
from .pool import Pool

#: An attempt is *unsent*, then *pending*, and then ends once, in one of the other five ways.
Outcome: TypeAlias = Literal[
    "unsent", "pending", "replied", "failed", "refused", "lost", "abandoned"
]


class Attempt(Struct, eq=False):
    """It holds a slot from when it is made until ``released_at``. Only the router changes it."""

    member: Member
    #: Where its call waited, and where it is compared with others. The lane is the queue's.
    pool: Pool
    lane: Any
    history: History
    tenant: str | None
    started_at: float
    #: How many of this router's calls the replica had already.
    ahead: int
    #: How many attempts the router had begun with this one, and when this one got its verdict.
    number: int
    judged: int = 0
    #: How long its call had waited for this slot. A hedge has not waited.
    waited: float = 0.0
    outcome: Outcome = "unsent"
    verdict: Verdict | None = None
    #: The time until its reply or its stream's head, and how much of its caller's deadline it took.
    #: A negative time means "at least so long".
    reply_seconds: float | None = None
    needed_seconds: float | None = None
    #: Whether a stream's first chunk has come.
    is_streaming: bool = False
    #: Whether its answer showed that the replica is full, and not just that one user is limited.
    found_it_full: bool = False
    released_at: float | None = None
