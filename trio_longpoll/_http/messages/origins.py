"""Which web pages may call a server, and the headers that tell a browser so (CORS).

A browser lends any page the network access of its machine, and marks the page's requests with an
``Origin`` header. So a server that asks for no credentials must refuse the origins that it does
not know.

Before a browser sends a token to another origin, it asks for permission with an OPTIONS request,
the *preflight*, which never has the token. Cookies are never allowed.
"""

from collections.abc import Iterable

from .heads import Headers, find_header


class Origins:
    """The origins that an operator has allowed. ``"*"`` among them allows all."""

    def __init__(self, allowed: Iterable[str]) -> None:
        if isinstance(allowed, str):
            raise TypeError(f"allow_origins must be a list: use [{allowed!r}]")
        self._allowed = frozenset(map(_check_origin, allowed))

    def __contains__(self, origin: str) -> bool:
        return origin in self._allowed or "*" in self._allowed

    def why_refused(self, origin: str, host: str) -> str | None:
        """Why a page may not call a server that has no credentials. The server's own pages may."""
        if origin in self or origin.partition("://")[2] == host.lower():
            return None
        return f"pages from {origin!r} may not call; add it to allow_origins (--allow-origin)"


def readable_by(origin: bytes, exposed: bytes = b"*") -> Headers:
    """The headers that let a page read a response."""
    return (b"access-control-allow-origin", origin), (b"access-control-expose-headers", exposed)


def preflight_method(method: str, headers: Headers) -> bytes | None:
    """The method that a preflight asks about, or None if this request is not one."""
    if method != "OPTIONS" or find_header(headers, b"authorization") is not None:
        return None
    asked = find_header(headers, b"access-control-request-method")
    return find_header(headers, b"origin") and asked


def permission(preflight: Headers, methods: bytes) -> Headers:
    """The answer to a preflight. A browser heeds it only if ``readable_by`` names its page."""
    names = find_header(preflight, b"access-control-request-headers") or b"authorization"
    return (
        (b"access-control-allow-methods", methods),
        (b"access-control-allow-headers", names),
        (b"access-control-max-age", b"600"),
    )


def _check_origin(origin: str) -> str:
    scheme, _, authority = str(origin).lower().removesuffix("/").partition("://")
    if origin == "*":
        return origin
    if not scheme or not authority or "/" in authority:
        raise ValueError(f"{origin!r} is no origin; write one as 'https://app.example.com:8443'")
    return f"{scheme}://{authority}"
