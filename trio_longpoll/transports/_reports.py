"""What a replica tells a router, the same in HTTP headers and in gRPC metadata.

A router sends a token with each request, and believes only a report that repeats it. A report
that a replica passes on from something behind it has another token, or none, and so cannot be
taken for the replica's own. ``docs/replica-protocol.md`` is the specification.
"""

import secrets
from typing import Literal

from .._routing.errors import ReplicaBusyError

TOKEN = "replica-token"
REPORT = "replica-report"

State = Literal["ok", "busy", "draining"]


def new_token() -> str:
    return secrets.token_hex(6)


def write_report(token: str, state: State, queue_length: int) -> str:
    return f"{token} {state} {queue_length}"


def read_report(report: str, token: str) -> tuple[str, int] | None:
    """The state and the queue length, if the report is well formed and meant for this token."""
    match report.split():
        case [echo, state, length, *_] if echo == token and length.isdecimal() and len(length) < 10:
            return state, int(length)
    return None


def raise_if_refused(state: str, queue_length: int) -> None:
    if state in ("busy", "draining"):
        raise ReplicaBusyError(queue_length, draining=state == "draining")
