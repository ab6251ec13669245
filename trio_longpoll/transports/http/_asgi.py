"""Running an ASGI app on our own HTTP server (ASGI 3, HTTP 2.4, lifespan 2.0).

The app runs on the request's task, and is cancelled if its caller leaves. It may go on after its
response, as background tasks do, while the connection takes the next request.
"""

import logging
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import unquote

import trio

from ..._core.tasks.nursery import open_hidden_nursery
from ..._http.exchange import Exchange
from ..._http.messages.endpoint import Endpoint
from ..._http.messages.refusal import Refusal
from ._names import App, Message, has_no_body

logger = logging.getLogger("trio_longpoll.replica")

#: Written by the server, whatever the app says.
_SERVER_HEADERS = frozenset({b"connection", b"content-length", b"date", b"transfer-encoding"})

ALLOWED_SECONDS = 10.0
ALLOWED_BYTES = 16 * 2**20

#: A smaller part counts as this much, or a flood of tiny ones would spin for the whole time.
SMALLEST_PART = 1024

ADVICE = (
    "; the app needs asyncio, and open_replica runs it on trio. Wrap it in ReplicaMiddleware, "
    "serve that with an asyncio server such as uvicorn, and list it with register"
)

#: What asyncio says when it has no loop, and what trio says when a task awaits one of asyncio's.
_SIGNS = ("no running event loop", "no current event loop", "unrecognized yield message")


class CallerGoneError(OSError):
    """What ASGI has ``send`` raise on a closed connection."""


@asynccontextmanager
async def open_lifespan(app: App, shutdown_timeout: float) -> AsyncIterator[dict[str, Any]]:
    """Start the app, give the state that it shares with its requests, and shut it down.

    Raises:
        RuntimeError: The app says that its start-up or its shutdown has failed.
    """
    lifespan = Lifespan()
    async with open_hidden_nursery() as nursery:
        nursery.start_soon(lifespan.run, app)
        await lifespan.enter("startup")
        try:
            yield lifespan.state
        finally:
            with trio.move_on_after(shutdown_timeout) as patience:
                await lifespan.enter("shutdown")
            if patience.cancelled_caught:
                logger.warning("the app's shutdown is cut off after %g s", shutdown_timeout)


class Lifespan:
    """The conversation with the app's lifespan task."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        self._ask, self._asked = trio.open_memory_channel[Message](2)
        self._phase = "startup"
        self._answered = trio.Event()
        self._running = True
        self._supported = False
        self._failure: str | None = None
        self._error: Exception | None = None

    async def enter(self, phase: str) -> None:
        if not self._running:
            return
        self._phase = phase
        self._answered = trio.Event()
        self._ask.send_nowait({"type": f"lifespan.{phase}"})
        await self._answered.wait()
        if self._failure is not None:
            reason = self._failure + _advice_for(self._error, self._failure)
            raise RuntimeError(f"the app's {phase} failed: {reason}") from self._error

    async def run(self, app: App) -> None:
        versions = {"version": "3.0", "spec_version": "2.0"}
        scope = {"type": "lifespan", "asgi": versions, "state": self.state}
        try:
            await app(scope, self._asked.receive, self._send)
        except Exception as error:
            self._error = error
            advice = _advice_for(error)
            if self._failure is None and (self._supported or advice):
                logger.error("the app's lifespan failed%s", advice, exc_info=error)
            elif self._failure is None:
                logger.info("the app is served without lifespan events; it raised %r", error)
        self._running = False
        self._answered.set()

    async def _send(self, message: Message) -> None:
        if message["type"] == f"lifespan.{self._phase}.failed":
            self._failure = message.get("message") or "it gave no reason"
        elif message["type"] != f"lifespan.{self._phase}.complete":
            raise RuntimeError(f"the app sent {message['type']!r} during its {self._phase}")
        self._supported = True
        self._answered.set()


def _advice_for(error: BaseException | None, message: str = "") -> str:
    """What to append to the report of an app's failure. It is empty unless asyncio is the cause."""
    report = message + "".join(traceback.format_exception(error, limit=0))
    return ADVICE if any(sign in report for sign in _SIGNS) else ""


class Overrun:
    """The allowance of an app that is still sending when its response is already whole.

    That happens once a declared ``Content-Length`` has been sent, and in answer to ``HEAD``. The
    app may have cleanup still to come, so it should run to its end. But it may also be an endless
    stream, which no caller is left to stop, so past its allowance it is told that the caller left.
    """

    def __init__(self) -> None:
        self._deadline = trio.current_time() + ALLOWED_SECONDS
        self._bytes_left = ALLOWED_BYTES
        self._ended = trio.Event()

    def allows(self, size: int, more: bool) -> bool:
        """Count a part of the body that is thrown away. The last part is always allowed."""
        self._bytes_left -= max(size, SMALLEST_PART)
        within = self._bytes_left >= 0 and trio.current_time() < self._deadline
        if not more or not within:
            self._ended.set()
        return within or not more

    async def wait(self) -> None:
        """Wait until the app has sent its last part, or has used up its allowance."""
        with trio.move_on_at(self._deadline):
            await self._ended.wait()


class AppCall:
    """The ``receive`` and the ``send`` of one request."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._scope = trio.CancelScope()
        self._has_more_body = True
        self._status = 0
        self._headers: list[tuple[bytes, bytes]] = []
        #: What is left of a declared content-length.
        self._unsent: int | None = None
        self._overrun: Overrun | None = None
        self._gone = False
        #: Whether the connection is no longer this request's, and an event for that once needed.
        self._over = False
        self._ended: trio.Event | None = None

    async def run(self, app: App, state: dict[str, Any], listening: Endpoint) -> None:
        exchange = self._exchange
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": exchange.version,
            "method": exchange.method,
            "scheme": "https" if listening.tls else "http",
            "path": unquote(exchange.path.decode(errors="replace")),
            "raw_path": exchange.path,
            "query_string": exchange.query,
            "root_path": "",
            "headers": exchange.headers,
            "client": exchange.connection.peer,
            "server": (listening.host, listening.port),
            "state": state.copy(),
        }
        exchange.on_gone = self._abandon
        exchange.watch()
        try:
            with self._scope:
                if not exchange.is_gone:
                    await app(scope, self._receive, self._send)
                if not (self._over or exchange.is_gone):
                    raise RuntimeError("the app returned before its response was complete")
        except Exception as error:
            level = logging.DEBUG if self._gone else logging.ERROR
            request = (exchange.method, exchange.path)
            logger.log(level, "%s %r failed%s", *request, _advice_for(error), exc_info=error)
        finally:
            self._end()
        if not exchange.started and not exchange.is_gone:
            detail = "the replica's app failed; its log has the cause"
            raise exchange.refusal or Refusal(500, detail)

    def _abandon(self) -> None:
        self._gone = True
        self._end()  # First, so that an app that waits in receive gets its http.disconnect.
        self._scope.cancel()

    def _end(self) -> None:
        self._over = True
        if self._ended is not None:
            self._ended.set()

    async def _receive(self) -> Message:
        # Starlette checks for a disconnect by calling this in a scope that is already cancelled.
        # Raise before taking a part of the body, or that part would be lost.
        await trio.lowlevel.checkpoint_if_cancelled()
        exchange = self._exchange
        if self._has_more_body and (exchange.body_received or not self._over):
            try:
                body = await exchange.receive_chunk()
            except (Refusal, trio.BrokenResourceError):
                self._abandon()
                await trio.lowlevel.checkpoint()  # Some apps take a disconnect for the body's end.
            else:
                self._has_more_body = not exchange.body_received
                return {"type": "http.request", "body": body, "more_body": self._has_more_body}
        elif self._over:
            await trio.lowlevel.checkpoint()
        else:
            self._ended = self._ended or trio.Event()
            await self._ended.wait()
        if self._overrun is not None and not self._gone:
            await self._overrun.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        kind = message["type"]
        if self._over:
            if self._overrun is not None:
                size, more = len(message.get("body", b"")), message.get("more_body", False)
                self._gone |= not self._overrun.allows(size, more)
            await trio.lowlevel.checkpoint()
            if self._gone:
                raise CallerGoneError("the caller has closed the connection")
        elif kind == "http.response.start" and not self._status:
            self._take_head(message)
        elif kind == "http.response.body" and self._status:
            await self._write(message.get("body", b""), message.get("more_body", False))
        else:
            expected = "http.response.body" if self._status else "http.response.start"
            raise RuntimeError(f"the app sent {kind!r} where ASGI expects {expected!r}")

    def _take_head(self, message: Message) -> None:
        status, exchange = message["status"], self._exchange
        if not isinstance(status, int) or not 200 <= status <= 999:
            raise ValueError(f"a response's status must be from 200 to 999, not {status!r}")
        for name, value in message.get("headers", ()):
            if (lowered := name.lower()) not in _SERVER_HEADERS:
                self._headers.append((name, value))
            elif lowered == b"content-length":
                self._unsent = int(value)
            elif lowered == b"connection" and b"close" in value.lower():
                exchange.keep_alive = False
        self._status = status
        # The app may yet read the body, when it is too late to ask for it.
        if status < 300 and not exchange.body_received and exchange.expects_continue:
            exchange.inform_nowait(100)
        if self._unsent is None and not has_no_body(exchange.method, status):
            exchange.connection.wire.reactor.soon(self._send_head)

    def _send_head(self) -> None:
        """A head waits to go out with the body, but a stream's first chunk may be long coming."""
        if not (self._exchange.started or self._over):
            try:
                self._exchange.start(self._status, self._headers)
            except (TypeError, ValueError):
                return  # It fails again when the app sends its body, and is reported there.
            self._exchange.send()

    async def _write(self, body: bytes, more: bool) -> None:
        exchange = self._exchange
        if not isinstance(body, bytes | bytearray | memoryview):
            raise TypeError(f"a response's body must be bytes, not {type(body).__name__}")
        length, says_more = self._unsent, more
        if has_no_body(exchange.method, self._status):
            length = len(body) if length is None and body and not more else length
            more = False
        elif length is not None:
            if len(body) > length or (len(body) < length and not more):
                raise RuntimeError("the response's body is not as long as its content-length")
            self._unsent = length - len(body)
            more = self._unsent > 0
        elif not more:
            length = len(body)
        if says_more and not more:
            self._overrun = Overrun()
        if not exchange.started:
            exchange.start(self._status, self._headers, length=length)
        exchange.write(body)
        try:
            await exchange.flush(is_last=not more)
        except trio.BrokenResourceError as error:
            self._abandon()
            raise CallerGoneError(f"the connection to the caller is lost: {error}") from error
        if more:
            await trio.lowlevel.checkpoint()  # A fast stream must not starve other requests.
        else:
            self._end()
