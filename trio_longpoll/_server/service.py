"""The protocol's routes over one source, for the built-in server and for ASGI alike."""

import trio

from .._core.arguments import check_seconds
from .._core.errors import (
    AuthError,
    ConflictError,
    LeaseLostError,
    LimitError,
    LongPollError,
    SourceUnavailableError,
)
from .._core.source import Source
from .._http.heads import Headers
from .._http.refusal import Refusal
from .._wire.limits import Limits
from .._wire.values import encode_values
from .access import Access, Right
from .call import Call, Exchange
from .listening import Listening
from .pages import Pages
from .publishing import Publishing
from .table import Route, Routes, find_route


class Service:
    def __init__(
        self,
        source: Source,
        access: Access,
        limits: Limits | None,
        heartbeat: float,
        stream_headers: Headers = (),
    ) -> None:
        if not isinstance(source, Source):
            raise TypeError(f"the source must be what an open_* block gave you, not {source!r}")
        if not isinstance(limits, Limits | None):
            raise TypeError(f"limits must be a trio_longpoll.Limits, not {limits!r}")
        source._hub.guard.check()
        self.limits = limits or Limits()
        self._source = source
        self._access = access
        heartbeat = check_seconds(heartbeat, "heartbeat")
        self._listening = listening = Listening(source, self.limits, heartbeat, stream_headers)
        publishing = Publishing(source, self.limits)
        self._routes: Routes = {
            b"/v1/listen": {
                "GET": Route(Right.READ, listening.by_query),
                "POST": Route(Right.READ, listening.by_body),
            },
            b"/v1/feeds/*": {"PATCH": Route(Right.READ, listening.change_feed)},
            b"/v1/publish": {"POST": Route(Right.WRITE, publishing.publish)},
            b"/v1/keys/*": {
                "GET": Route(Right.READ, publishing.get_key),
                "PUT": Route(Right.WRITE, publishing.put_key),
                "DELETE": Route(Right.WRITE, publishing.delete_key),
            },
            b"/v1/leases": {"POST": Route(Right.WRITE, publishing.grant_lease)},
            b"/v1/leases/*": {
                "PUT": Route(Right.WRITE, publishing.renew_lease),
                "DELETE": Route(Right.WRITE, publishing.end_lease),
            },
            **Pages(source).routes(),
        }

    def open(self) -> None:
        self._source._serve(encode_values)

    def close(self) -> None:
        self._listening.close()

    async def handle(self, exchange: Exchange) -> None:
        call = Call(exchange, self.limits)
        writes = False
        try:
            route = find_route(self._routes, call)
            self._access.check(call, route.right)
            writes = route.right is Right.WRITE
            await route.answer(call)
        except (Refusal, LongPollError, ValueError, trio.ClosedResourceError) as error:
            if exchange.started:
                raise
            await call.refuse(_as_refusal(error, writes))


def _as_refusal(error: Exception, writes: bool) -> Refusal:
    match error:
        case Refusal():
            return error
        case ConflictError():
            return Refusal(409, str(error), code="conflict", keys=sorted(error.keys))
        case LeaseLostError():
            return Refusal(409, str(error), code="lease_lost")
        case LimitError():
            return Refusal(413, str(error), code="limit")
        case AuthError() if writes:
            return Refusal(403, f"this server may not write to its own source: {error}")
        case ValueError():
            return Refusal(400, str(error))
        case SourceUnavailableError():
            maybe_applied = error.maybe_applied
        case _:
            maybe_applied = writes
    retry = [(b"retry-after", b"1")]
    return Refusal(503, str(error), retry, code="unavailable", maybe_applied=maybe_applied)
