"""Where a tracing library hooks in. While none is installed, a call pays for one test."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..replicas.attempt import Attempt


class CallTrace(Protocol):
    """The trace of one call."""

    def sending(self, attempt: Attempt, request: Any) -> AbstractContextManager[Any]:
        """Surround the sending of an attempt, and give the request to send in its place."""

    def answered(self, attempt: Attempt, status: int | str | None) -> None:
        """Take in the status of an attempt's reply."""

    def failed(self, error: BaseException) -> None:
        """Take in the error that goes to the caller."""

    def end(self, waited: float) -> None:
        """Every attempt has ended. If there was none, the call had ``waited`` so long."""


#: Begins a trace, given the service and the request. It serves every router in the process.
begin: Callable[[str, Any], CallTrace] | None = None


class ServerTrace(Protocol):
    """The trace of one request to a gateway. Its call is given this in place of a request."""

    def end(self, status: int, facts: Mapping[str, Any]) -> None:
        """Take in the status, which is 0 if none was sent, and the rest of the log's line."""


#: Begins a trace, given the server's request.
serve: Callable[[Any], ServerTrace] | None = None
