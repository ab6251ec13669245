"""What a caller asks for, and how far its call has come."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from msgspec import Struct

from ..callbacks import check_callback
from ..replica import Replica
from ..replicas.attempt import Attempt
from ..replicas.member import Member
from .tracing import CallTrace

Where: TypeAlias = Callable[[Replica], object]


class CallSpec(Struct, frozen=True, eq=False):
    """The description of a call. Policies see it as their :class:`RoutingContext`."""

    request: Any
    key: str | None = None
    model: str | None = None
    where: Where | None = None
    idempotent: bool = False
    priority: int = 0
    prefix: str | None = None
    tenant: str | None = None
    #: Only a replica that can serve ``model`` will do. Otherwise the model is a preference.
    needs_model: bool = False
    #: The caller sets the pace, so its attempts are neither timed nor hedged.
    is_upload: bool = False
    #: The caller sends the request by itself, so there is no reply to see and nothing to retry.
    is_reservation: bool = False
    #: For a broadcast: the one member that will do.
    only: Member | None = None


def describe(
    request: Any,
    key: str | None = None,
    model: str | None = None,
    where: Where | None = None,
    idempotent: bool = False,
    priority: int = 0,
    prefix: str | None = None,
    tenant: str | None = None,
) -> CallSpec:
    """The description of a call that a user has made, with its arguments checked."""
    if not (key is model is prefix is tenant is None and where is None and type(priority) is int):
        for name, text in ("key", key), ("model", model), ("prefix", prefix), ("tenant", tenant):
            if text is not None and not isinstance(text, str):
                raise TypeError(f"{name} must be a string or None, not {text!r}")
        if isinstance(priority, bool) or not isinstance(priority, int):
            raise TypeError(f"priority must be a whole number, not {priority!r}")
        if where is not None:
            check_callback(where, "where")
    return CallSpec(request, key, model, where, idempotent, priority, prefix, tenant)


class Call(Struct, eq=False):
    """One call through all its attempts. Anyone may read it; only the router's core changes it."""

    spec: CallSpec
    #: Its place among the router's calls, oldest first.
    number: int
    #: When it was made, and when it last began to wait.
    began_at: float
    since: float
    #: Whether any replica of its pool will do as well as another.
    is_plain: bool
    #: None stands for the deadline of the cancel scopes around the task that makes the call.
    stated_deadline: float | None
    #: The lane in which it waits or holds its slot. Only the queue looks at it.
    lane: Any = None
    #: Finding a task's deadline has a cost, so that is left until the call has to wait.
    deadline: float = math.inf
    #: What ends a wait: a slot, or the reason why it will get none. ``wake`` is then called.
    attempt: Attempt | None = None
    error: BaseException | None = None
    wake: Callable[[], object] | None = None
    #: A second attempt, while two are racing.
    hedge: Attempt | None = None
    #: Since when no replica has been of use to it, which ``no_replica_timeout`` limits.
    starved_at: float = math.inf
    #: How many of its retries have counted.
    retries: int = 0
    #: Members that it takes only if no other is free, and only if no other is usable.
    tried: tuple[Member, ...] = ()
    avoid: tuple[Member, ...] = ()
    trace: CallTrace | None = None
    has_failed: bool = False
    has_left: bool = False
