"""Base URLs."""

from contextlib import suppress
from typing import Self
from urllib.parse import quote, urlsplit

import attrs

from .credentials import hide_password


@attrs.frozen
class Endpoint:
    """An ``http`` or ``https`` URL under which requests are made."""

    tls: bool
    host: str
    port: int
    #: Empty, or a path that starts with a slash and does not end with one.
    prefix: str = ""

    @classmethod
    def parse(cls, url: str) -> Self:
        if not isinstance(url, str):
            shown = hide_password(repr(url))
            raise TypeError(f"a URL must be a string, not {type(url).__name__}: {shown}")
        shown = hide_password(url)
        if "@" in url.partition("://")[2].partition("/")[0]:
            raise ValueError(f"URL {shown!r} must not hold credentials; pass them as arguments")
        if not url.lower().startswith(("http://", "https://")):
            hint = "" if "://" in url else f", as in 'http://{shown}'"
            raise ValueError(f"URL {shown!r} needs the scheme http:// or https://{hint}")
        try:
            parts = urlsplit(url)
            port = parts.port
            host = _as_ascii(parts.hostname or "")
        except ValueError as error:
            # The parser's error quotes what it took for a port, which may be part of a password.
            why = error if shown == url else "it must not hold credentials"
            raise ValueError(f"URL {shown!r} is malformed: {why}") from None
        if not host or not host.isprintable() or " " in host:
            raise ValueError(f"URL {shown!r} names no valid host")
        if parts.query or parts.fragment:
            raise ValueError(f"URL {shown!r} must not have a query or a fragment")
        tls = parts.scheme == "https"
        if port is None:
            port = 443 if tls else 80
        return cls(tls, host, port, quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;="))

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}{self.prefix}"


def _as_ascii(host: str) -> str:
    """A host name as DNS and certificates have it.

    Python's own codec follows an older standard, which turns "straße" into "strasse": another
    host. It is left with the names that the newer one forbids, such as those with an underscore.
    """
    if not host.isascii():
        import idna  # Seldom needed, and slow to load.

        with suppress(idna.IDNAError):
            return idna.encode(host, uts46=True).decode()
    return host.encode("idna").decode()
