"""A request on a task of its own: the server machine's face for handlers that await."""

import logging
from collections.abc import Awaitable, Callable

import trio

from .machines.server import Connection, Head, Request
from .messages.heads import Headers, header_lines
from .messages.refusal import Refusal
from .sockets.reactor import Waiters
from .sockets.wire import PIECE, TURN_BYTES, Bytes

logger = logging.getLogger("trio_longpoll.http")

#: Answers one request. It may raise Refusal before it has started a response.
Handler = Callable[["Exchange"], Awaitable[None]]


class Exchange(Request):
    """Every method that waits raises ``trio.BrokenResourceError`` once the caller is gone."""

    __slots__ = (
        *("_parts", "_sent_in_turn", "_waiters", "headers", "method", "named", "on_gone", "path"),
        *("query", "target", "version"),
    )

    def __init__(self, connection: Connection, head: Head, body_length: int | None) -> None:
        super().__init__(connection, head, body_length)
        self.method, self.target, self.version = head.method, head.target, head.version
        self.path, self.query = head.path, head.query
        self.headers, self.named = head.headers, head.named
        self.on_change = self._wake
        #: Called if the caller leaves, provided that ``watch`` has been.
        self.on_gone: Callable[[], object] | None = None
        self._parts: list[Bytes] = []
        self._sent_in_turn = 0
        self._waiters: Waiters = []

    async def run(self, handler: Handler) -> None:
        """Have a handler answer. If it does not, the connection is closed."""
        try:
            await handler(self)
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            logger.debug("a connection ended early: %r", error)
        except Exception as error:
            if not isinstance(error, Refusal):
                logger.error("failed to answer %s %r", self.method, self.path, exc_info=error)
                error = Refusal(500, "the server failed; its log has the cause", maybe_applied=True)
            if not self.started:
                self.answer(error.status, error.headers, error.body)
        finally:
            self.on_gone = self.refusal = None
            self.break_off()

    async def receive_chunk(self) -> bytes:
        """The next part of the body, or ``b""`` at its end. No checkpoint if it is here already.

        One task may receive while another sends the response.
        """
        while not (data := self.take_body()) and not self.body_received:
            if self.refusal is not None:
                raise self.refusal
            await self.wait_for_change()
        return data

    async def wait_gone(self) -> None:
        """Return once the caller has left. It leaves the body to ``receive_chunk``."""
        self.watch()
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self.is_gone:
            await self.wait_for_change()

    async def wait_for_change(self) -> None:
        self._check()
        await self.connection.wire.reactor.wait(self._waiters)

    async def inform(self, status: int, headers: Headers = ()) -> None:
        self.inform_nowait(status, headers)
        self._check()

    async def respond(self, status: int, headers: Headers, *parts: Bytes) -> None:
        """Send a whole response. No checkpoint if it all goes at once."""
        self.start(status, headers, length=sum(map(len, parts)))
        self.write(*parts)
        await self.finish()

    def start(
        self, status: int, headers: Headers, *, length: int | None = None, until_close: bool = False
    ) -> None:
        self.begin(status, header_lines(headers), length, until_close)

    def write(self, *parts: Bytes) -> None:
        """Queue parts of the body, for ``flush`` or ``finish``."""
        self._parts += parts

    async def flush(self, *, is_last: bool = False) -> None:
        """Send what is queued. No checkpoint if it all goes at once."""
        self._check()
        parts, self._parts, wire = self._parts, [], self.connection.wire
        self._sent_in_turn += (size := sum(map(len, parts)))
        for part in parts if size > PIECE else ():
            self.send(part)
        self.send(b"" if size > PIECE else b"".join(parts), is_last=is_last)
        if self._sent_in_turn > TURN_BYTES:  # However fast the caller takes it.
            self._sent_in_turn = 0
            await trio.lowlevel.checkpoint()
        try:
            while wire.is_backed_up and self.on_change == self._wake:
                await self.wait_for_change()
        except trio.Cancelled:
            self.break_off()  # Else a handler that went on could pile up parts without limit.
            raise
        self._check()

    async def finish(self) -> None:
        await self.flush(is_last=True)

    def _check(self) -> None:
        if not (self.finished or self.connection.wire.can_write):
            self.connection.close()
        if self.is_gone:
            raise trio.BrokenResourceError("the caller has gone")

    def _wake(self) -> None:
        self.connection.wire.reactor.wake(self._waiters)
        if self.is_gone and self.on_gone is not None:
            self.on_gone()
