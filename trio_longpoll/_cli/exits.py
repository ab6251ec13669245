"""The exit code with which a command ends."""

from enum import IntEnum

from .._core.errors import (
    AuthError,
    ConflictError,
    HistoryError,
    LimitError,
    SourceUnavailableError,
)


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    NOT_FOUND = 3
    CONFLICT = 4
    DENIED = 5
    UNAVAILABLE = 6
    OUTCOME_UNKNOWN = 7
    # What a shell reports of a program that SIGINT or SIGPIPE ended.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class NotFoundError(Exception):
    """What the command was asked to show does not exist."""


def exit_code_of(error: Exception) -> Exit:
    match error:
        case NotFoundError() | HistoryError():
            return Exit.NOT_FOUND
        case ConflictError():
            return Exit.CONFLICT
        case AuthError():
            return Exit.DENIED
        case SourceUnavailableError():
            return Exit.OUTCOME_UNKNOWN if error.maybe_applied else Exit.UNAVAILABLE
        case ValueError() | LimitError():
            return Exit.BAD_INPUT
        case _:
            return Exit.FAILED
