"""What a router tells its ``on_event`` callback."""

from typing import final

import attrs

from .replica import Replica


@attrs.frozen
class RouterEvent:
    """The base of the events. Ignore those that you do not know: more may be added.

    Attributes:
        replica: The replica that it happened to.
    """

    replica: Replica


@final
@attrs.frozen
class ReplicaAdded(RouterEvent):
    """The replica was listed in the service."""


@final
@attrs.frozen
class ReplicaRemoved(RouterEvent):
    """The replica is no longer listed, has moved to another address, or has died.

    Its calls in flight go on.

    Attributes:
        reason: Why, for people to read.
    """

    reason: str


@final
@attrs.frozen
class ReplicaUnavailable(RouterEvent):
    """The replica cannot be reached or is draining, and gets nothing until a probe succeeds.

    Attributes:
        reason: What went wrong, for people to read.
    """

    reason: str


@final
@attrs.frozen
class ReplicaEjected(RouterEvent):
    """The replica failed too many calls in a row, or left them unanswered, and gets none for now.

    Attributes:
        seconds: For how long.
        reason: Why, for people to read.
    """

    seconds: float
    reason: str


@final
@attrs.frozen
class ReplicaRecovered(RouterEvent):
    """The replica was unavailable or ejected, and gets calls again."""
