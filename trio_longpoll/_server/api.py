"""The protocol's routes over one source, for the built-in server and for ASGI alike."""

from collections.abc import Awaitable, Callable, Container, Mapping
from functools import partial
from typing import NamedTuple

import trio

from .._core.arguments import check_seconds
from .._core.errors import (
    AuthError,
    ConflictError,
    HistoryError,
    LeaseLostError,
    LimitError,
    LongPollError,
    SourceUnavailableError,
)
from .._core.source import Source, backend_of, check_source
from .._http.budget import BodyBudget
from .._http.messages.origins import permission
from .._http.messages.refusal import Refusal
from .._wire.limits import Limits
from .._wire.values import BadJSONError, encode_value
from .access.grants import Grants
from .authorizer import Authorizer, Right
from .call import OVERDRAFTS, AnyExchange, RouteCall, showing_progress
from .feeds.response import asks_for_stream, send_empty_stream
from .routes import history, status
from .routes.leases import Leases
from .routes.listening import Listening
from .routes.publishing import Publishing, get_key, get_unleased

#: The seconds between interim responses to a large write.
PROCESSING_INTERVAL = 0.5

#: The errors that a caller or a source can cause. Any other is our own fault, and gives a 500.
EXPECTED = (Refusal, LongPollError, BadJSONError, trio.ClosedResourceError)


class Route(NamedTuple):
    right: Right
    answer: Callable[[RouteCall], Awaitable[None]]


#: By path, then by method. A path that ends with ``/*`` takes any tail.
Routes = Mapping[bytes, Mapping[str, Route]]


class StateAPI:
    """Finds each request's route, checks its token, runs it, and turns errors into responses."""

    def __init__(
        self, source: Source, authorizer: Authorizer, limits: Limits | None, heartbeat: float
    ) -> None:
        check_source(source)
        if not isinstance(limits, Limits | None):
            raise TypeError(f"limits must be a trio_longpoll.Limits, not {limits!r}")
        self.backend = backend = backend_of(source)
        backend.hub.guard.check()
        self.limits = limits or Limits()
        self._authorizer = authorizer
        self._budget = BodyBudget(self.limits.max_buffered_bytes, OVERDRAFTS)
        self._listening = listening = Listening(backend, check_seconds(heartbeat, "heartbeat"))
        publishing, leases = Publishing(), Leases()
        read, write = Right.READ_SOME, Right.WRITE_SOME
        self.routes: Routes = {
            b"/v1/listen": {
                "GET": Route(read, listening.by_query),
                "POST": Route(read, listening.by_body),
            },
            b"/v1/feeds/*": {"PATCH": Route(read, listening.change_feed)},
            b"/v1/publish": {"POST": Route(write, publishing.publish)},
            b"/v1/keys/*": {
                "GET": Route(read, get_key),
                "PUT": Route(write, publishing.put_key),
                "DELETE": Route(write, publishing.delete_key),
            },
            b"/v1/history": {
                "GET": Route(read, history.read),
                "DELETE": Route(write, history.forget),
            },
            b"/v1/rollback": {"POST": Route(write, partial(history.rollback, publishing))},
            b"/v1/unleased": {"POST": Route(read, get_unleased)},
            b"/v1/leases": {"POST": Route(write, leases.grant)},
            b"/v1/leases/*": {
                "PUT": Route(write, leases.renew),
                "DELETE": Route(write, leases.end),
            },
            b"/v1/statistics": {"GET": Route(Right.READ, partial(status.statistics, source))},
            b"/v1/status": {"GET": Route(read, status.Status().answer)},
            b"/healthz": {"GET": Route(Right.NONE, status.health)},
            b"/readyz": {"GET": Route(Right.NONE, partial(status.readiness, listening))},
            b"/metrics": {"GET": Route(Right.READ, partial(status.metrics, source))},
            # The page holds no data: it asks for a token, and then reads as any caller does.
            b"/": {"GET": Route(Right.NONE, status.page)},
        }

    def open(self) -> None:
        self.backend.serve(encode_value)
        # The tokens may have been replaced since the server was made.
        self._authorizer.check_grants(self._authorizer.named.grants)
        self._listening.open()
        self._authorizer.named.observers.append(self)

    def close(self) -> None:
        if self in self._authorizer.named.observers:
            self._authorizer.named.observers.remove(self)
        self._listening.close()

    def check_grants(self, grants: Grants) -> None:
        self.backend.hub.guard.check_thread()
        self._authorizer.check_grants(grants)

    def end_feeds_of(self, token_digests: Container[bytes]) -> None:
        self._listening.end_feeds_of(token_digests)

    async def handle(self, exchange: AnyExchange, refusal: Refusal | None = None) -> None:
        """Answer a request; with ``refusal``, if the server has already turned it away."""
        call = RouteCall(exchange, self.backend, self.limits, self._budget)
        if refusal is not None:
            self._authorizer.check(call, Right.NONE)  # So that a web page may read it.
            await _refuse(call, refusal)
            return
        writes = False
        try:
            route = find_route(self.routes, call)
            self._authorizer.check(call, route.right)
            writes = route.right is Right.WRITE_SOME
            if writes and call.wants_progress() and call.is_large():
                async with showing_progress(partial(exchange.inform, 102), PROCESSING_INTERVAL):
                    await route.answer(call)
            else:
                await route.answer(call)
        except EXPECTED as error:
            if exchange.started:
                raise trio.BrokenResourceError("a response had to be cut short") from error
            await _refuse(call, _as_refusal(error, writes))
        finally:
            call.release()


def find_route(routes: Routes, call: RouteCall) -> Route:
    path, method = call.exchange.path, call.exchange.method
    if path.endswith(b"*") or not (methods := routes.get(path)):
        stem = b"/".join(path.split(b"/", 3)[:3]) + b"/"
        if not path.startswith(stem) or not (methods := routes.get(stem + b"*")):
            asked, known = path[:200].decode("latin-1"), b", ".join(routes).decode()
            raise Refusal(404, f"there is no route {asked!r}; there are {known}")
        call.take_tail(stem)

    if route := methods.get("GET" if method == "HEAD" else method):
        return route
    allow = ", ".join([*methods, *(["HEAD"] if "GET" in methods else []), "OPTIONS"])
    if method != "OPTIONS":
        raise Refusal(405, f"this route takes {allow}, not {method}", [(b"allow", allow.encode())])

    async def describe(call: RouteCall) -> None:
        cors = permission(call.exchange.headers, allow.encode())
        headers = [(b"allow", allow.encode()), *cors, *call.response_headers]
        await call.exchange.respond(204, headers)

    return Route(Right.NONE, describe)


async def _refuse(call: RouteCall, refusal: Refusal) -> None:
    exchange = call.exchange
    is_listen = exchange.method == "GET" and exchange.path == b"/v1/listen"
    if refusal.status == 503 and is_listen and asks_for_stream(call):
        await send_empty_stream(call, str(refusal))
    else:
        headers = [*refusal.headers, *call.response_headers]
        await exchange.respond(refusal.status, headers, refusal.body)


def _as_refusal(error: Exception, writes: bool) -> Refusal:
    match error:
        case Refusal():
            return error
        case ConflictError():
            return Refusal(409, str(error), code="conflict", keys=sorted(error.keys))
        case LeaseLostError():
            return Refusal(409, str(error), code="lease_lost")
        case HistoryError():
            return Refusal(404, str(error), code="history")
        case LimitError():
            return Refusal(413, str(error), code="limit")
        case AuthError() if writes:
            return Refusal(403, f"this server may not write to its own source: {error}")
        case BadJSONError():
            return Refusal(400, f"the body is not the JSON that this route takes: {error}")
        case SourceUnavailableError():
            maybe_applied = error.maybe_applied
        case _:
            maybe_applied = writes
    retry = [(b"retry-after", b"1")]
    return Refusal(503, str(error), retry, code="unavailable", maybe_applied=maybe_applied)
