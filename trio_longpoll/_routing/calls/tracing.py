"""Where a tracing library hooks in. While none is installed, a call pays for one test."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..replicas.attempt import Attempt


class CallTrace(Protocol):
    """The trace of one call."""

    def sending(self, attempt: Attempt, request: Any) -> AbstractContextManager[Any]:
        """Surround the sending of an attempt, and give the request to send in its place."""

    def failed(self, error: BaseException) -> None:
        """Take in the error that goes to the caller."""

    def end(self, waited: float) -> None:
        """Every attempt has ended. If there was none, the call had ``waited`` so long."""


#: Begins a trace, given the service and the request. It serves every router in the process.
begin: Callable[[str, Any], CallTrace] | None = None
