"""A request's body: held whole if it is small or must be read, and else passed on as it comes."""

from collections.abc import Hashable

import attrs

from .._http.budget import BodyBudget, Claim
from .._http.machines.client import Client
from .._http.machines.server import Request
from .._http.messages.smuggling import is_risky_upload
from .errors import GatewayError

#: A body up to this size is read before a replica is chosen, so a slow caller holds no slot.
SMALL_BYTES = 65536

#: So much of a longer body is remembered, to send it again if its first replica does not answer.
REPLAY_BYTES = 2**20


def too_large(limit: int, setting: str = "max_request_bytes") -> GatewayError:
    detail = f"the request's body is past the limit of {limit} bytes ({setting})"
    return GatewayError(413, "too_large", detail)


def take_part(request: Request) -> bytes:
    """What has come of a body. Raises GatewayError if the rest cannot be read."""
    if (refusal := request.refusal) is not None:
        raise GatewayError(refusal.status, "bad_request", str(refusal))
    return request.take_body()


@attrs.define(eq=False)
class Gathering:
    """A body that is read whole and has not come in one piece, and its share of the budget."""

    budget: BodyBudget
    limit: int
    limit_name: str
    _parts: list[bytes] = attrs.Factory(list)
    _size: int = 0
    _claim: Claim = attrs.Factory(Claim)

    def add(self, part: bytes) -> None:
        # A list of tiny parts would take far more memory than the budget is charged for.
        if self._parts and len(self._parts[-1]) < 1024:
            self._parts[-1] += part
        else:
            self._parts.append(part)
        size = self._size = self._size + len(part)
        budget = self.budget
        if size > self.limit:
            raise too_large(self.limit, self.limit_name)
        if not budget.grow(self._claim, size):
            if size > budget.limit:
                raise too_large(budget.limit, "max_buffered_bytes")
            detail = f"other bodies fill the {budget.limit} bytes of max_buffered_bytes"
            raise GatewayError(503, "overloaded", detail)

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)

    def assign_to(self, owner: Hashable) -> None:
        if not self.budget.assign(self._claim, owner):
            detail = "other bodies of this tenant or model fill their share of max_buffered_bytes"
            raise GatewayError(503, "overloaded", detail)

    def drop(self) -> None:
        self.budget.release(self._claim)


class Upload:
    """A body that is still coming, and is passed on to one replica at a time."""

    def __init__(self, request: Request, limit: int | None) -> None:
        self._request = request
        self._limit = limit
        #: Whether the request says "Expect: 100-continue". A replica then refuses before the body
        #: is sent, so that one which is too long to remember can still go elsewhere.
        self.sends_expect = request.expects_continue or (request.body_length or 0) > REPLAY_BYTES
        start = request.chunks[0][:1] if request.chunks else b""
        self.is_risky = is_risky_upload(request.head.method, start, request.body_length is None)
        #: Where it is going, until all of it has gone.
        self.connection: Client | None = None
        self.awaits_continue = False
        self._size = 0
        self._remembered: bytearray | None = bytearray()
        self._is_replayed = False

    @property
    def can_repeat(self) -> bool:
        return self._remembered is not None

    @property
    def awaits_caller(self) -> bool:
        """Whether it is the caller, and not the replica, that is keeping the body from moving."""
        return bool(self.connection and self.connection.wants_body and not self.awaits_continue)

    def start(self, connection: Client, head: bytes) -> None:
        """Send the body from its beginning."""
        self.connection, self.awaits_continue = connection, self.sends_expect
        self._is_replayed = False
        connection.begin(head, chunked=self._request.body_length is None)

    def drop_expect(self) -> bool:
        """After a 417, drop an Expect that the gateway added. Return whether to try again."""
        if again := self.sends_expect and self.can_repeat and not self._request.expects_continue:
            self.sends_expect = False
        return again

    def pass_on(self) -> bool:
        """Send what has come, if the replica has room for it, and return whether anything went."""
        if self.connection is None or not self.awaits_caller:
            return False
        part = take_part(self._request)
        self._size += len(part)
        if self._limit is not None and self._size > self._limit:
            raise too_large(self._limit)
        if self._remembered is not None:
            self._remembered += part
            part = part if self._is_replayed else bytes(self._remembered)
            if self._size > REPLAY_BYTES:
                self._remembered = None
        self._is_replayed, is_last = True, self._request.body_received
        if part or is_last:
            self.connection.send_body(part, is_last=is_last)
        if is_last:
            self.connection = None
        return bool(part or is_last)
