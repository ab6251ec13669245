"""The replica's end. It awaits only the ASGI callables, so it runs on trio and on asyncio."""

import math
from collections.abc import Iterable
from typing import final

from ..._http.messages.heads import find_header
from ..._http.messages.refusal import Refusal
from .._protocol import Admission, Report, State
from ._names import (
    PROBE_PATH,
    REPORT_HEADER,
    TOKEN_HEADER,
    App,
    Message,
    Receive,
    Scope,
    Send,
    has_no_body,
)

_BODY_MESSAGES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")


@final
class ReplicaMiddleware(Admission):
    """Makes an ASGI app a replica, on any ASGI server.

    It refuses requests past its capacity with a 503 that routers take elsewhere, reports its queue
    length with each response, and answers probes at ``/_replica/probe``. A request counts until
    the last of its response is handed to the server. WebSockets and lifespan pass through.

    Make it the outermost middleware, and give each worker process an address of its own: the
    count is one process's.

    Args:
        app: An ASGI 3 application.
        max_ongoing_requests: The capacity. Register the replica with the same.
        exempt_paths: Paths, such as ``"/health"``, that take no slot and are never refused, not
            even while draining. Each must match a request's whole path.
    """

    def __init__(
        self, app: App, max_ongoing_requests: int = 100, *, exempt_paths: Iterable[str] = ()
    ) -> None:
        if not callable(app):
            raise TypeError(f"app must be an ASGI application, not {app!r}")
        super().__init__(max_ongoing_requests)
        self._app = app
        self._exempt_paths = _check_paths(exempt_paths)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        # The app never sees the token, so nothing that it calls can report in its name.
        token = None
        headers = []
        for header in scope["headers"]:
            if header[0] == TOKEN_HEADER:
                token = header[1].decode("latin-1")
            else:
                headers.append(header)

        gate, path = self._gate, scope["path"]
        if path.endswith(PROBE_PATH):
            await self._answer(gate.state, token, scope, receive, send)
            return
        slot = object()
        counted = not self._exempt_paths or not self._is_exempt(path, scope.get("root_path", ""))
        if counted and (state := gate.admit(slot)) != "ok":
            await self._answer(state, token, scope, receive, send)
            return

        unsent: float = math.inf

        async def send_reporting(message: Message) -> None:
            nonlocal unsent
            if message["type"] == "http.response.start":
                given = [*message.get("headers", ())]
                unsent = 0 if has_no_body(scope["method"], message["status"]) else _length(given)
                if token is not None:
                    given += self._own_headers(token, gate.report_reply(leaving=int(counted)))
                message = {**message, "headers": given}
            elif message.get("more_body", False):
                unsent -= len(message.get("body", b""))
            elif message["type"] in _BODY_MESSAGES:
                unsent = 0
            # The slot is free before the caller can have the whole response, or its next request
            # could be refused on account of this one.
            if unsent <= 0:
                gate.release(slot)
            await send(message)

        try:
            await self._app({**scope, "headers": headers}, receive, send_reporting)
        finally:
            gate.release(slot)

    def _is_exempt(self, path: str, root_path: str) -> bool:
        # Some servers begin the path with the prefix under which a proxy has mounted the app.
        return path in self._exempt_paths or path.removeprefix(root_path) in self._exempt_paths

    def _own_headers(self, token: str, report: Report) -> list[tuple[bytes, bytes]]:
        headers = [(REPORT_HEADER, report.write(token).encode("latin-1"))]
        if self._gate.draining:
            # An idle connection could carry a request just as the server exits.
            headers.append((b"connection", b"close"))
        return headers

    async def _answer(
        self, state: State, token: str | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Answer a probe, or refuse a request."""
        # A server that closes on an unread body resets the connection, and the refusal is lost.
        # But a caller that waits for "100 Continue" has sent none, and can take it elsewhere.
        more = (find_header(scope["headers"], b"expect") or b"").lower() != b"100-continue"
        while more:
            more = (await receive()).get("more_body", False)
        if state == "ok":
            status, headers = 200, [(b"content-type", b"application/json")]
            body = b'{"queue_length": %d}\n' % self._gate.ongoing
        else:
            refusal = Refusal(503, self._gate.explain(state), [(b"retry-after", b"1")], code=state)
            status, headers, body = refusal.status, refusal.headers, refusal.body
        headers += [(b"content-length", b"%d" % len(body)), (b"cache-control", b"no-store")]
        if token is not None:
            headers += self._own_headers(token, Report(state, self._gate.ongoing))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})


def _check_paths(paths: Iterable[str]) -> frozenset[str]:
    if isinstance(paths, str) or not isinstance(paths, Iterable):
        raise TypeError(f"exempt_paths must be a list of paths, as in ['/health'], not {paths!r}")
    checked = frozenset(paths)
    for path in checked:
        if not isinstance(path, str):
            raise TypeError(f"each of exempt_paths must be a string, not {path!r}")
        if not path.startswith("/") or "?" in path:
            raise ValueError(
                f"each of exempt_paths must start with a slash and have no query, unlike {path!r}"
            )
    return checked


def _length(headers: list[tuple[bytes, bytes]]) -> float:
    for name, value in headers:
        if name.lower() == b"content-length" and value.isdigit():
            return int(value)
    return math.inf
