"""A request's body: held whole if it is small, and else passed on as it comes."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress

import attrs
import trio

from .._http.connection import Connection
from .._http.exchange import Exchange
from .._http.refusal import Refusal
from .errors import GatewayError
from .smuggling import METHODS_WITH_BODY, is_risky_body, is_risky_upload

#: A body up to this size is read before a replica is chosen, so a slow caller holds no slot.
SMALL_BYTES = 65536

#: So much of a longer body is remembered, to send it again if its first replica does not answer.
REPLAY_BYTES = 2**20

#: How long a replica has to say "100 Continue". Some servers never do.
CONTINUE_SECONDS = 1.0


def too_large(limit: int, setting: str = "max_request_bytes") -> GatewayError:
    detail = f"the request's body is past the limit of {limit} bytes ({setting})"
    return GatewayError(413, "too_large", detail)


@attrs.define
class BufferBudget:
    """The bytes in large bodies that are held whole, for their model and prefix."""

    limit: int
    held: int = 0
    #: How many of them each model's tenant has, once that is known.
    by_owner: Counter[Hashable] = attrs.Factory(Counter)


class HeldBody:
    """Owns a body that is read whole, and its share of the budget."""

    __slots__ = ("_budget", "_charged", "_owner", "data")

    def __init__(self, budget: BufferBudget) -> None:
        #: None until it has been read, and again once it is dropped.
        self.data: bytes | None = None
        self._budget = budget
        self._charged = 0
        self._owner: Hashable = None

    async def read(
        self, exchange: Exchange, seconds: float, limit: int = SMALL_BYTES, limit_name: str = ""
    ) -> None:
        """Raises GatewayError if the body is bad, takes too long, or is longer than ``limit``."""
        if (length := exchange.body_length) is not None:
            if length > limit:
                raise too_large(limit, limit_name)
            if exchange.body_received and length <= SMALL_BYTES:
                self.data = await exchange.receive_chunk()
                return
        data = bytearray()
        with trio.move_on_after(seconds):
            while part := await _receive(exchange):
                data += part
                if len(data) > limit:
                    raise too_large(limit, limit_name)
                # Small bodies are bounded by the number of connections, and are never turned away.
                if len(data) > SMALL_BYTES:
                    self._charge(len(data))
            self.data = bytes(data)
            return
        detail = f"the request's body took longer than {seconds:g} s (request_timeout)"
        raise GatewayError(408, "request_timeout", detail)

    def framing(self, method: str) -> tuple[bytes, bool]:
        """The header lines that announce the body, and whether the connection must end with it."""
        if self.data:
            return b"content-length: %d\r\n" % len(self.data), is_risky_body(method, self.data)
        return b"content-length: 0\r\n" if method in METHODS_WITH_BODY else b"", False

    def assign_to(self, owner: Hashable) -> None:
        """Raise GatewayError if this owner has its share, which always leaves others some room."""
        budget = self._budget
        if budget.by_owner[owner] > 3 * (budget.limit - budget.held) and self._charged:
            detail = "other bodies for this model fill its share of max_buffered_bytes"
            raise GatewayError(503, "overloaded", detail)
        if self._charged:
            self._owner = owner
            budget.by_owner[owner] += self._charged

    def drop(self) -> None:
        self.data = None
        if self._charged:
            self._budget.by_owner -= Counter({self._owner: self._charged})
            self._budget.held -= self._charged
            self._charged = 0

    def _charge(self, size: int) -> None:
        budget = self._budget
        if size > budget.limit:
            raise too_large(budget.limit, "max_buffered_bytes")
        budget.held += size - self._charged
        self._charged = size
        if budget.held > budget.limit:
            detail = f"other bodies fill the {budget.limit} bytes of max_buffered_bytes"
            raise GatewayError(503, "overloaded", detail)


async def _receive(exchange: Exchange) -> bytes:
    try:
        return await exchange.receive_chunk()
    except Refusal as refusal:
        raise GatewayError(refusal.status, "bad_request", str(refusal)) from None


class Upload:
    """Owns a body that is still coming, and the task that sends it to one replica at a time.

    That task runs beside the one that reads the response, since a replica may answer as it reads.

    Args:
        on_progress: Called after each part, and at the end.
        on_error: Called if the caller's body is bad, or with None if the caller has gone.
    """

    def __init__(
        self,
        exchange: Exchange,
        nursery: trio.Nursery,
        limit: int | None,
        on_progress: Callable[[], object],
        on_error: Callable[[GatewayError | None], object],
    ) -> None:
        #: Whether the request says "Expect: 100-continue". A replica then refuses before the body
        #: is sent, so that one which is too long to remember can still go elsewhere.
        self.sends_expect = exchange.expects_continue or (exchange.body_length or 0) > REPLAY_BYTES
        #: Whether it is the caller, and not the replica, that is keeping the body from moving.
        self.awaits_caller = False
        self.is_under_way = False
        self._start = exchange.body_start[:1]
        self._exchange = exchange
        self._nursery = nursery
        self._limit = limit
        self._on_progress = on_progress
        self._on_error = on_error
        self._size = 0
        self._remembered: bytearray | None = bytearray()
        self._continued = trio.Event()
        self._scope = trio.CancelScope()
        self._stopped: trio.Event | None = None

    @property
    def can_repeat(self) -> bool:
        return self._remembered is not None

    def start(self, connection: Connection) -> None:
        """Send the body from its beginning, on a connection that has had the head."""
        self.is_under_way = True
        self._continued, self._scope, self._stopped = trio.Event(), trio.CancelScope(), trio.Event()
        self._nursery.start_soon(self._run, connection, self._stopped, name="gateway upload")

    def framing(self, method: str) -> tuple[bytes, bool]:
        """The header lines that announce the body, and whether the connection must end with it."""
        expect = b"expect: 100-continue\r\n" if self.sends_expect else b""
        length = self._exchange.body_length
        is_risky = is_risky_upload(method, self._start, chunked=length is None)
        if length is None:
            return expect + b"transfer-encoding: chunked\r\n", is_risky
        return expect + b"content-length: %d\r\n" % length, is_risky

    def drop_expect(self) -> bool:
        """After a 417, drop an Expect that the gateway added. Return whether to try again."""
        if again := self.sends_expect and self.can_repeat and not self._exchange.expects_continue:
            self.sends_expect = False
        return again

    def note_continue(self) -> None:
        self._continued.set()

    async def stop(self) -> None:
        """Wait until the task has let go of both connections."""
        if self._stopped is not None:
            self._scope.cancel()
            with trio.CancelScope(shield=True):
                await self._stopped.wait()

    async def _run(self, connection: Connection, stopped: trio.Event) -> None:
        try:
            with self._scope, suppress(trio.ClosedResourceError):
                if self.sends_expect:
                    with trio.move_on_after(CONTINUE_SECONDS):
                        await self._continued.wait()
                await self._send(connection)
        except GatewayError as error:
            self._on_error(error)
        except trio.BrokenResourceError:
            self._on_error(None)
        finally:
            stopped.set()

    async def _send(self, connection: Connection) -> None:
        """Send the body. If the replica stops taking it, give up: its response will say why."""
        if self._remembered and not await connection.send_body(bytes(self._remembered)):
            return
        while part := await self._receive():
            if not await connection.send_body(part):
                return
            self._on_progress()
        await connection.end_body()
        self.is_under_way = False
        self._on_progress()

    async def _receive(self) -> bytes:
        self.awaits_caller = True
        part = await _receive(self._exchange)
        self._size += len(part)
        if self._limit is not None and self._size > self._limit:
            raise too_large(self._limit)
        self.awaits_caller = False
        if self._size > REPLAY_BYTES:
            self._remembered = None
        elif self._remembered is not None:
            self._remembered += part
        return part
