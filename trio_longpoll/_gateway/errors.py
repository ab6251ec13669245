"""The errors that the gateway itself answers with."""

import secrets

import trio

from .._http.machines.client import ResponseTooLargeError
from .._http.messages.heads import Headers
from .._http.messages.refusal import Refusal
from .._routing.errors import (
    BackPressureError,
    NoReplicaError,
    ReplicaDiedError,
    ReplicaUnavailableError,
)

#: What the router raises when it has no reply to give.
ROUTING_ERRORS = (
    BackPressureError,
    NoReplicaError,
    ReplicaDiedError,
    ReplicaUnavailableError,
    trio.TooSlowError,
)


class GatewayError(Exception):
    """A request that the gateway answers with an error.

    Args:
        code: Names the cause, for programs.
        detail: Tells the caller the cause. It must name no replica.
        private: The rest, for the log, where ``request_id`` finds it.
    """

    def __init__(
        self, status: int, code: str, detail: str, headers: Headers = (), *, private: str = ""
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.private = private
        self.request_id = secrets.token_hex(8)
        self.headers = [*headers, (b"x-request-id", self.request_id.encode())]
        if status == 503:
            self.headers.append((b"retry-after", b"1"))

    def as_problem(self) -> tuple[Headers, bytes]:
        """The headers and the body, in the form of all our servers' errors."""
        problem = Refusal(
            self.status, str(self), self.headers, code=self.code, request_id=self.request_id
        )
        return problem.headers, problem.body


def from_routing(error: Exception) -> GatewayError:
    """The answer for a call that has got no reply.

    A 503 is safe to repeat: either the request has not run, or it is idempotent.
    """
    match error:
        case BackPressureError():
            return GatewayError(503, "overloaded", str(error))
        case NoReplicaError():
            answer = 503, "no_replica", f"no replica can take this request: {error.cause}"
        case trio.TooSlowError():
            answer = 504, "attempt_timeout", "the replica did not answer in time (attempt_timeout)"
        case OSError():
            answer = 503, "overloaded", "the gateway has no socket left to connect with"
        case ResponseTooLargeError():
            answer = 502, "bad_response", "the replica sent too much before it read the body"
        case _:
            answer = 502, "replica_lost", "the connection to the replica was lost"
    return GatewayError(*answer, private=str(error))
