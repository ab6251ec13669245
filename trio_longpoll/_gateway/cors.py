"""Letting a web page on another origin call a gateway that has API keys.

Before a browser sends a key to another origin, it asks for permission with an OPTIONS request, the
*preflight*, which never has the key. Passing that on would let anyone reach the replicas, and some
servers act on a request whatever its method. So the gateway answers preflights itself.

It allows every origin, which gives nothing away: the request that follows needs a key all the same.
It does not allow cookies, and the replica's own headers decide whether a page may read a response.
"""

from .._http.machines.server import Request
from .._http.messages.heads import Headers, find_header

_ANY_ORIGIN = (b"access-control-allow-origin", b"*")

#: Lets a page read an answer of the gateway's own, such as an error.
READABLE: Headers = (_ANY_ORIGIN, (b"access-control-expose-headers", b"*"))


def answer_to_preflight(request: Request) -> Headers | None:
    """The headers that allow what a preflight asks for, or None if this request is not one."""
    headers = request.headers
    if request.method != "OPTIONS" or find_header(headers, b"authorization") is not None:
        return None
    method = find_header(headers, b"access-control-request-method")
    if not (method and find_header(headers, b"origin")):
        return None
    names = find_header(headers, b"access-control-request-headers") or b"authorization"
    return [
        _ANY_ORIGIN,
        (b"access-control-allow-methods", method),
        (b"access-control-allow-headers", names),
        (b"access-control-max-age", b"600"),
    ]
