"""What the responses of a server, or of a proxy before it, mean to a client."""

from collections.abc import Sequence
from typing import TypeVar

from .._core.errors import (
    AuthError,
    ConflictError,
    HistoryError,
    LeaseLostError,
    LimitError,
    SourceUnavailableError,
)
from .._core.listening.topics import Name, names_of
from .._http.failover import BusyError
from .._http.pool import Connection, ConnectionFailedError
from .._wire.limits import MIB
from .._wire.messages import FORBIDDEN, Problem
from .._wire.values import BadJSONError, decode, decode_sliced

T = TypeVar("T")

#: The longest answer to anything but a listen. A conflict names its keys, so it can be long.
MAX_REPLY_BYTES = 64 * MIB

#: A mistaken ``Retry-After`` must not keep a client away for days.
LONGEST_RETRY_AFTER = 300


class BadRequestError(ValueError):
    """A server has refused the arguments of a call."""


class UnknownTokenError(AuthError):
    """The server knows no such token, or needs one."""


class ForbiddenError(AuthError):
    """The token is good, but its grant does not cover these names."""

    def __init__(self, message: str, names: Sequence[Name] = ()) -> None:
        super().__init__(message)
        self.names = names

    def about(self, name: Name) -> AuthError:
        """The error for the listeners of one of the names. The message has only the first."""
        if name == self.names[0]:
            return AuthError(str(self))
        return AuthError(f"the token may not read {name.text!r}, among others: {self}")


class FullError(BusyError):
    """A server is at one of its limits, which another server may not be at."""


async def read_json(type: type[T], response: Connection) -> T:
    try:
        return decode(await response.read(MAX_REPLY_BYTES), type)
    except (BadJSONError, LimitError) as error:
        raise ConnectionFailedError(f"{response.endpoint} is not our server: {error}") from None


async def read_error(response: Connection) -> Exception:
    """Read the rest of a response, and return the error that it stands for."""
    status = response.status
    body = await response.read(MAX_REPLY_BYTES)
    ours = has_type(response, b"application/problem+json")
    try:
        problem: Problem = await decode_sliced(body, Problem) if ours else Problem()
    except (BadJSONError, LimitError):
        problem, ours = Problem(), False
    message = f"{response.endpoint} answered {status}: {problem.detail or 'no detail given'}"

    if problem.code == FORBIDDEN:
        return ForbiddenError(message, names_of(problem.keys, problem.prefixes))
    if status == 401:
        return UnknownTokenError(message)
    if status == 403:
        return AuthError(message)
    if status == 413:
        return LimitError(message if ours else f"{message}; a proxy limits the size of requests")
    if problem.code == "conflict":
        return ConflictError(problem.keys)
    if problem.code == "history":
        return HistoryError(problem.detail)
    if problem.code == "lease_lost":
        return LeaseLostError(problem.detail)
    if problem.code == "limit" and status == 503:
        return FullError(message, retry_after(response))
    if status == 429:
        return BusyError(message, retry_after(response))
    if status == 400 and ours:
        return BadRequestError(message)
    if status >= 500 and (problem.maybe_applied or not (ours and problem.code)):
        return SourceUnavailableError(f"{message}; the outcome is unknown", maybe_applied=True)
    return SourceUnavailableError(message, maybe_applied=status < 300)


def has_type(response: Connection, media_type: bytes) -> bool:
    return (response.header(b"content-type") or b"").lower().startswith(media_type)


def retry_after(response: Connection) -> float:
    """For how many seconds a response asks its caller to stay away. A date counts as none."""
    seconds = response.header(b"retry-after") or b""
    return min(float(seconds), LONGEST_RETRY_AFTER) if seconds.isdigit() else 0.0
