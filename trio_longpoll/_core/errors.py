"""The errors of sources."""

from collections.abc import Iterable
from typing import Self, TypeVar

_NOT_EXPECTED = "did not have the expected snapshot id; get the current state and try again"

ErrorT = TypeVar("ErrorT", bound=type[Exception])


def public(error: ErrorT) -> ErrorT:
    """Have tracebacks and pickles name an error as users import it."""
    error.__module__ = "trio_longpoll"
    return error


@public
class LongPollError(Exception):
    """The base of this library's own errors."""


@public
class ConflictError(LongPollError):
    """A publish's ``expect`` did not hold, or a rollback's keys have changed. Nothing was applied.

    Attributes:
        keys: The keys that were not as expected.
    """

    def __init__(self, keys: Iterable[str], problem: str = _NOT_EXPECTED) -> None:
        self.keys = frozenset(keys)
        self._problem = problem
        named = ", ".join(map(repr, sorted(self.keys)[:5]))
        more = f" and {len(self.keys) - 5} more" if len(self.keys) > 5 else ""
        super().__init__(f"nothing was published: {named}{more} {problem}")

    def __reduce__(self) -> tuple[type[Self], tuple[frozenset[str], str]]:
        return type(self), (self.keys, self._problem)


@public
class HistoryError(LongPollError):
    """The history lacks what was asked for, so nothing was applied.

    The id is unknown or too old, the entry's values are gone, or the source keeps no history.
    """


@public
class LeaseLostError(LongPollError):
    """The lease has ended or expired, and its keys are gone."""


def lease_lost(lease_id: str) -> LeaseLostError:
    return LeaseLostError(
        f"lease {lease_id!r} has ended or expired; take a new one and publish again"
    )


@public
class SourceUnavailableError(LongPollError):
    """The source could not be reached, or could not do the work.

    Attributes:
        maybe_applied: If false, the call certainly changed nothing and may be repeated. If true,
            its outcome is unknown: read the state before publishing again, or use ``expect``.
    """

    def __init__(self, message: str, maybe_applied: bool = False) -> None:
        super().__init__(message)
        self.maybe_applied = maybe_applied


@public
class AuthError(LongPollError):
    """The credentials are missing or wrong, or do not allow this call."""


@public
class LimitError(LongPollError):
    """The call goes past a limit, which the message names. Nothing was applied."""
