"""Names that routers and replicas share: those of the replica protocol, and ASGI's types."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from .._protocol import REPORT, TOKEN

TOKEN_HEADER = TOKEN.encode()
REPORT_HEADER = REPORT.encode()
PROBE_PATH = "/_replica/probe"

#: How long a router keeps an idle connection: less than the 5 s after which uvicorn, hypercorn and
#: Node.js close one.
IDLE_SECONDS = 4.0

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
#: Loose, because frameworks each declare the three arguments with types of their own.
App = Callable[[Any, Any, Any], Awaitable[None]]


def has_no_body(method: str, status: int) -> bool:
    return method == "HEAD" or status in (204, 304)
