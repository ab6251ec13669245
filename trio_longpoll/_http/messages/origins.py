"""Which web pages may call a server.

A browser lends any page the network access of its machine, and marks the page's requests with an
``Origin`` header. So a server that asks for no credentials must refuse the origins that it does
not know.
"""

from collections.abc import Iterable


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


def _check_origin(origin: str) -> str:
    scheme, _, authority = str(origin).lower().removesuffix("/").partition("://")
    if origin == "*":
        return origin
    if not scheme or not authority or "/" in authority:
        raise ValueError(f"{origin!r} is no origin; write one as 'https://app.example.com:8443'")
    return f"{scheme}://{authority}"
