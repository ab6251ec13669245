"""A request as the routes see it, whichever server it came through."""

from collections.abc import Mapping
from typing import TypeVar
from urllib.parse import parse_qs, unquote_to_bytes

import trio

from ..._core.tasks.slices import take_turn
from ..._http.budget import FREE_BYTES, BodyBudget, Claim
from ..._http.messages.heads import Headers
from ..._http.messages.refusal import Refusal
from ..._http.sockets.wire import Bytes
from ..._wire.limits import Limits, past_limit
from ..._wire.messages import JSON, PROGRESS_OPTION
from ..._wire.values import BadJSONError, TooManyItemsError, decode, decode_sliced, encode
from ..access.callers import NOBODY, Caller
from .body import BYTES_PER_SECOND_OF_YIELDING, read_body
from .exchange import AnyExchange

T = TypeVar("T")

#: A body up to this long is decoded in one step. That only passes over its values, which is far
#: quicker than to find where the body can be cut into slices.
WHOLE_BYTES = 256 * 1024

ALWAYS: Headers = ((b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff"))


class RouteCall:
    """Owns one request's parsed head, and its body's share of the memory budget."""

    __slots__ = (
        "_budget",
        "_claim",
        "_headers",
        "_limits",
        "caller",
        "exchange",
        "response_headers",
        "tail",
    )

    def __init__(self, exchange: AnyExchange, limits: Limits, budget: BodyBudget) -> None:
        self.exchange = exchange
        #: Who is calling. It is set once the route's right has been checked.
        self.caller: Caller = NOBODY
        #: Sent with whatever the answer is.
        self.response_headers = ALWAYS
        #: What follows the route's own part of the path, decoded.
        self.tail = ""
        self._limits = limits
        self._budget = budget
        self._claim: Claim | None = None
        self._headers = dict(exchange.headers)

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

    def is_large(self) -> bool:
        return self._declared_length() > FREE_BYTES

    def wants_progress(self) -> bool:
        """Whether the caller has asked for interim responses."""
        if b"connection" not in self._headers:
            return False
        options = (self.header(b"connection") or "").lower().split(",")
        return PROGRESS_OPTION.decode() in map(str.strip, options)

    async def read(self, type: type[T]) -> T:
        """The body as JSON, whatever its content type says: ``curl -d`` calls it a form."""
        body, limits = await self.read_bytes(), self._limits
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
        exchange, limits = self.exchange, self._limits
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
            body = await read_body(exchange, limits, self._budget, self._claim)
        if not body or body.isspace():
            raise BadJSONError("it is empty")
        return body

    def release(self) -> None:
        """Give the body's memory back to the budget."""
        if self._claim is not None:
            self._budget.release(self._claim)
            self._claim = None

    def _declared_length(self) -> float:
        """A body of unknown length counts as longer than any that is allowed."""
        declared = self._headers.get(b"content-length", b"")
        return float(declared) if declared.isdigit() else self._limits.max_request_bytes + 1

    # The response

    async def reply(self, message: object, status: int = 200) -> None:
        headers = ((b"content-type", JSON), *self.response_headers)
        await self.exchange.respond(status, headers, encode(message) + b"\n")

    async def respond(
        self, status: int, content_type: bytes, *parts: Bytes, headers: Headers = ()
    ) -> None:
        headers = ((b"content-type", content_type), *self.response_headers, *headers)
        await self.exchange.respond(status, headers, *parts)

    async def refuse(self, refusal: Refusal) -> None:
        headers = [*refusal.headers, *self.response_headers]
        await self.exchange.respond(refusal.status, headers, refusal.body)
