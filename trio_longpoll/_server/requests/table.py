"""Finding the route of a call."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from ..._http.messages.origins import permission
from ..._http.messages.refusal import Refusal
from .authorizer import Right
from .call import RouteCall


class Route(NamedTuple):
    right: Right
    answer: Callable[[RouteCall], Awaitable[None]]


#: By path, then by method. A path that ends with ``/*`` takes any tail.
Routes = Mapping[bytes, Mapping[str, Route]]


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
