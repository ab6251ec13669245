"""The errors that the gateway itself answers with."""

import math
import random
import traceback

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

#: Not the module's own, which a program may have seeded alike in each of its gateways.
_random = random.Random()


class GatewayError(Exception):
    """A request that the gateway answers with an error.

    Args:
        code: Names the cause, for programs.
        detail: Tells the caller the cause. It must name no replica.
        private: The rest, for the log, where the request's id finds it.
        retry_after: The seconds after which the caller may try again. For a 503 that is one.
    """

    def __init__(
        self,
        status: int,
        code: str,
        detail: str,
        headers: Headers = (),
        *,
        private: str = "",
        retry_after: float = 0,
    ) -> None:
        super().__init__(detail)
        self.status, self.code, self.private = status, code, private
        self.headers = list(headers)
        self.retry_after = retry_after or float(status == 503)
        if self.retry_after:
            self.headers.append((b"retry-after", b"%d" % math.ceil(self.retry_after)))

    def as_problem(self, request_id: bytes) -> tuple[Headers, bytes]:
        """The headers and the body, in the form of all our servers' errors."""
        headers = [*self.headers, (b"x-request-id", request_id)]
        problem = Refusal(
            self.status, str(self), headers, code=self.code, request_id=request_id.decode()
        )
        return problem.headers, problem.body


def as_gateway_error(error: Exception) -> GatewayError:
    """A fault of the gateway's own costs one request its answer, and nothing else."""
    if isinstance(error, GatewayError):
        return error
    # Not its message, which may quote the request.
    where = "".join(traceback.format_tb(error.__traceback__)[-3:])
    private = f"{type(error).__name__} in\n{where}"
    return GatewayError(500, "internal", "the gateway failed", private=private)


def new_request_id() -> bytes:
    return b"%024x" % _random.getrandbits(96)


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
