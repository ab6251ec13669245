"""A request as the routes see it, whichever server it came through."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, MutableMapping
from contextlib import asynccontextmanager, suppress
from itertools import chain
from typing import Any, TypeVar
from urllib.parse import parse_qs, quote_from_bytes, unquote_to_bytes

import attrs
import trio

from .._core.backend import Backend
from .._core.tasks.nursery import open_hidden_nursery
from .._core.tasks.slices import SLICE, take_turn
from .._core.tasks.timers import STALL_SECONDS
from .._http.budget import FREE_BYTES, BodyBudget, Claim
from .._http.exchange import Exchange
from .._http.messages.heads import Headers
from .._http.messages.refusal import Refusal
from .._http.sockets.wire import PIECE, Bytes
from .._wire.limits import MIB, Limits, past_limit
from .._wire.messages import JSON, PROGRESS_OPTION
from .._wire.values import BadJSONError, TooManyItemsError, decode, decode_sliced, encode
from .access.callers import NOBODY, Caller

T = TypeVar("T")

#: A body up to this long is decoded in one step. That only passes over its values, which is far
#: quicker than to find where the body can be cut into slices.
WHOLE_BYTES = 256 * 1024

#: How many requests may read on past a spent budget. With two, one slow sender holds up no one.
OVERDRAFTS = 2

#: Shorter bodies get room first. So that a long one does not starve, later ones may overtake it
#: only for a while: one second for each of this many bytes of its length.
BYTES_PER_SECOND_OF_YIELDING = 4 * MIB

#: A request that reads on past the budget keeps others waiting. It is refused if it sends fewer
#: bytes than this in a second, and under half of what one of those others has been sending.
SLOW_BYTES = MIB

COMMON_HEADERS: Headers = ((b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff"))

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class ASGIExchange:
    """An ASGI request, with the same methods as the built-in server's ``Exchange``."""

    def __init__(self, scope: Message, receive: Receive, send: Send, send_timeout: float) -> None:
        self.method: str = scope["method"]
        self.path = _path_below_mount(scope)
        self.query: bytes = scope.get("query_string", b"")
        self.headers: Headers = [(name.lower(), value) for name, value in scope["headers"]]
        self.started = False
        self._receive = receive
        self._send = send
        self._send_timeout = send_timeout
        self._more_body = True
        self._head: Message | None = None
        self._unsent: list[Bytes] = []

    @property
    def body_received(self) -> bool:
        return not self._more_body

    async def receive_chunk(self) -> bytes:
        while self._more_body:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise trio.BrokenResourceError("the peer closed in the middle of its request")
            self._more_body = message.get("more_body", False)
            if chunk := message.get("body"):
                return bytes(chunk)
        return b""

    async def wait_gone(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def inform(self, status: int) -> None:
        """ASGI has no way to send an interim response."""

    async def respond(self, status: int, headers: Headers, *parts: Bytes) -> None:
        if status not in (204, 304):
            headers = [*headers, (b"content-length", b"%d" % sum(map(len, parts)))]
        self.start(status, headers)
        self.write(*parts)
        await self.finish()

    def start(self, status: int, headers: Headers, *, until_close: bool = False) -> None:
        self._head = {"type": "http.response.start", "status": status, "headers": list(headers)}
        self.started = True

    def write(self, *parts: Bytes) -> None:
        if self.method != "HEAD":
            self._unsent += parts

    async def flush(self) -> None:
        head, self._head = self._head, None
        parts, self._unsent = self._unsent, []
        if head is not None:
            await self._send_in_time(head)
        if sum(map(len, parts)) <= PIECE:
            parts = [b"".join(parts)]
        for part in parts:
            for start in range(0, len(part), PIECE):
                body = bytes(part[start : start + PIECE])
                await self._send_in_time(
                    {"type": "http.response.body", "body": body, "more_body": True}
                )

    async def finish(self) -> None:
        await self.flush()
        await self._send_in_time({"type": "http.response.body", "body": b"", "more_body": False})

    async def _send_in_time(self, message: Message) -> None:
        # ASGI servers may raise an OSError once the peer has gone.
        with trio.move_on_after(self._send_timeout), suppress(OSError):
            await self._send(message)
            return
        raise trio.BrokenResourceError("the peer has gone, or has stopped reading")


def _path_below_mount(scope: Message) -> bytes:
    # raw_path keeps bytes that are not UTF-8, but middleware that rewrites path may leave it be.
    path: bytes = scope["path"].encode(errors="replace")
    raw = unquote_to_bytes(scope.get("raw_path") or b"")
    if raw.decode(errors="replace") == scope["path"]:
        path = raw
    # Servers differ on whether the path includes root_path.
    root = scope.get("root_path", "").encode().rstrip(b"/")
    if (path + b"/").startswith(root + b"/"):
        path = path[len(root) :]
    return quote_from_bytes(path or b"/").encode()


AnyExchange = Exchange | ASGIExchange


@attrs.define(eq=False, repr=False, weakref_slot=False)
class RouteCall:
    """One request: its parsed head, its caller, and its body's share of the memory budget."""

    exchange: AnyExchange
    backend: Backend
    limits: Limits
    _budget: BodyBudget
    #: Who is calling. It is set once the route's right has been checked.
    caller: Caller = NOBODY
    #: Sent with whatever the answer is.
    response_headers: Headers = COMMON_HEADERS
    #: What follows the route's own part of the path, decoded.
    tail: str = ""
    _claim: Claim | None = None
    _headers: dict[bytes, bytes] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._headers = dict(self.exchange.headers)

    # The request

    def header(self, name: bytes) -> str | None:
        if name not in self._headers:
            return None
        if len(self._headers) == len(self.exchange.headers):  # No name is repeated.
            return self._headers[name].decode("latin-1")
        values = [value for each, value in self.exchange.headers if each == name]
        return b", ".join(values).decode("latin-1")

    def take_tail(self, route: bytes) -> None:
        try:
            self.tail = unquote_to_bytes(self.exchange.path[len(route) :]).decode()
        except UnicodeDecodeError:
            raise Refusal(400, "the path is not percent-encoded UTF-8") from None

    def query(self) -> Mapping[str, list[str]]:
        try:
            return parse_qs(self.exchange.query.decode(), keep_blank_values=True, errors="strict")
        except UnicodeDecodeError:
            raise Refusal(400, "the query is not percent-encoded UTF-8") from None

    def parameter(self, name: str) -> str:
        """The last value of a parameter in the query, or "" if there is none."""
        return self.query().get(name, [""])[-1] if self.exchange.query else ""

    def is_large(self) -> bool:
        return self._declared_length() > FREE_BYTES

    def wants_progress(self) -> bool:
        """Whether the caller has asked for interim responses."""
        if b"connection" not in self._headers:
            return False
        options = (self.header(b"connection") or "").lower().split(",")
        return PROGRESS_OPTION.decode() in map(str.strip, options)

    async def check_keys(self, keys: Collection[str], prefixes: Collection[str] = ()) -> None:
        """Check their number and their lengths. No checkpoint unless there are many."""
        limits = self.limits
        if (count := len(keys) + len(prefixes)) > limits.max_keys:
            raise past_limit(f"the request names {count} keys", "max_keys", limits)
        if "" in keys:
            raise Refusal(400, "a key must not be empty")
        surely_short = limits.max_key_bytes // 4  # No character takes more than four bytes.
        for number, key in enumerate(chain(keys, prefixes), 1):
            if len(key) > surely_short and (size := len(key.encode())) > limits.max_key_bytes:
                raise past_limit(f"key {key[:60]!r}... has {size} bytes", "max_key_bytes", limits)
            if not number % SLICE and number < count:
                await take_turn()

    async def read(self, type: type[T]) -> T:
        """The body as JSON, whatever its content type says: ``curl -d`` calls it a form."""
        body, limits = await self.read_bytes(), self.limits
        if len(body) <= WHOLE_BYTES:
            if len(body) > FREE_BYTES:
                await take_turn()
            return decode(body, type)
        try:
            return await decode_sliced(body, type, limits.max_keys)
        except TooManyItemsError:
            raise past_limit("the request names too many keys", "max_keys", limits) from None

    async def read_bytes(self) -> bytes:
        """The body. A large one counts against the budget until ``release`` is called."""
        exchange, limits = self.exchange, self.limits
        if (self.header(b"content-encoding") or "identity").lower() != "identity":
            accepted = [(b"accept-encoding", b"identity")]
            raise Refusal(415, "a compressed body is not supported; send plain JSON", accepted)
        length = self._declared_length()
        if length <= min(FREE_BYTES, limits.max_request_bytes) and exchange.body_received:
            body = await exchange.receive_chunk()  # Most bodies are here, and need no timer.
        elif length > limits.max_request_bytes and b"content-length" in self._headers:
            raise past_limit(f"the body has {length:.0f} bytes", "max_request_bytes", limits)
        else:
            self._claim = Claim(trio.current_time() + length / BYTES_PER_SECOND_OF_YIELDING)
            body = await self._read_charged(self._claim)
        if not body or body.isspace():
            raise BadJSONError("it is empty")
        return body

    def release(self) -> None:
        """Give the body's memory back to the budget."""
        if self._claim is not None:
            self._budget.release(self._claim)
            self._claim = None

    async def _read_charged(self, claim: Claim) -> bytes:
        """Read a body of any length, within the limits on its time and its memory."""
        limits, timeout = self.limits, self.limits.request_timeout
        chunks, size = [], 0
        with trio.CancelScope() as claim.reading, trio.move_on_after(timeout) as timer:
            while chunk := await self.exchange.receive_chunk():
                chunks.append(chunk)
                if (size := size + len(chunk)) > limits.max_request_bytes:
                    what = f"the body has {size} bytes or more"
                    raise past_limit(what, "max_request_bytes", limits)
                if not self._budget.grow(claim, size):
                    # The wait for room is not the caller's fault, so its clock stops meanwhile.
                    left, timer.deadline = timer.deadline - trio.current_time(), math.inf
                    await self._wait_for_room(claim, size, rate=size / max(timeout - left, 1e-3))
                    timer.deadline = trio.current_time() + left
            return b"".join(chunks)
        if claim.reading.cancel_called:
            raise Refusal(
                408,
                "the body came too slowly while others waited for its memory (max_buffered_bytes); "
                "send it again later, or in smaller publishes",
            )
        raise Refusal(408, f"the body took longer than {timeout:g} s (request_timeout)")

    async def _wait_for_room(self, claim: Claim, size: int, rate: float) -> None:
        """``rate`` is the bytes a second at which this request's body has been coming."""
        budget, most = self._budget, self.limits.max_queued_requests
        # A request that has been let into the queue once is never refused.
        if claim.granted is None and most is not None and len(budget.waiting) >= most:
            full = f"large requests fill the {budget.limit} bytes of max_buffered_bytes"
            what = f"{full}, and one more would have to wait"
            error = past_limit(what, "max_queued_requests", self.limits)
            raise Refusal(503, f"{error}; try again later", [(b"retry-after", b"1")], code="limit")
        granted = budget.enqueue(claim, size)
        while not granted.is_set():
            before = {each: each.held for each in budget.overdrawn}
            with trio.move_on_after(1) as second:
                await granted.wait()
            # If this process has stood still, the others' bytes may be waiting in their sockets.
            if not granted.is_set() and trio.current_time() < second.deadline + STALL_SECONDS:
                for each, held in before.items():
                    if each.reading and each.held - held < min(SLOW_BYTES, rate / 2):
                        each.reading.cancel()

    def _declared_length(self) -> float:
        """A body of unknown length counts as longer than any that is allowed."""
        declared = self._headers.get(b"content-length", b"")
        return float(declared) if declared.isdigit() else self.limits.max_request_bytes + 1

    # The response

    async def reply(self, message: object, status: int = 200) -> None:
        headers = ((b"content-type", JSON), *self.response_headers)
        await self.exchange.respond(status, headers, encode(message) + b"\n")

    async def respond(
        self, status: int, content_type: bytes, *parts: Bytes, headers: Headers = ()
    ) -> None:
        headers = ((b"content-type", content_type), *self.response_headers, *headers)
        await self.exchange.respond(status, headers, *parts)


@asynccontextmanager
async def showing_progress(
    give_sign: Callable[[], Awaitable[None]], interval: float
) -> AsyncIterator[None]:
    """Give a sign of life at an interval, for the length of a block.

    A sign cannot be sent to a caller that has gone. The block is then cancelled, and raises
    ``trio.BrokenResourceError``, so no more work is done for that caller.
    """

    async def give_signs() -> None:
        while True:
            await trio.sleep(interval)
            # Half a sign would spoil the response that follows it.
            with trio.CancelScope(shield=True):
                await give_sign()

    async with open_hidden_nursery() as nursery:
        nursery.start_soon(give_signs, name="show progress")
        yield
