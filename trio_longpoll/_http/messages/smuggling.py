"""Keeping a request's body from being taken for another request (RFC 9112 §11.2).

A server must read a body, or else close the connection. Some do neither when their handler has no
use for the body, and go on to parse it as the next request. That request has passed none of the
gateway's checks, and its response would go to whichever caller uses the connection next.

So a request with such a body says ``Connection: close``, and is the last on its connection. Doing
that for every body would cost a connection for each request, so it is done only where the method
takes no body, or where the body may begin like a request. JSON and forms never do.
"""

import re

#: The methods whose bodies a server expects.
METHODS_WITH_BODY = frozenset({"POST", "PUT", "PATCH"})

_begins_like_a_request = re.compile(rb"\s*[A-Za-z_-]+\s+(?:[/*]|[A-Za-z]+://)").match
_begins_otherwise = re.compile(rb"[^\sA-Za-z]").match


def is_risky_body(method: str, body: bytes) -> bool:
    """Judge a body that is here whole, and is not empty."""
    return method not in METHODS_WITH_BODY or _begins_like_a_request(body) is not None


def is_risky_upload(method: str, start: bytes, chunked: bool) -> bool:
    """Judge a body by as much as has come, which may be nothing.

    A chunked body is sent with the size of a chunk in front, which is no request's beginning.
    """
    return method not in METHODS_WITH_BODY or not (chunked or _begins_otherwise(start))
