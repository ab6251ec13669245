"""From a request's path to its service.

A path goes to the replica exactly as it came, after the path in the replica's address. Servers
disagree on what it then means: they may decode ``%2f``, take a backslash for a slash, merge slashes
or drop ``;parameters``. So the gateway works out the loosest reading, and refuses a path that by
this reading would climb upwards or belong to another route.
"""

import re
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

from .._core.arguments import check_text
from .._routing.replica import check_service
from ..transports.http._names import PROBE_PATH
from .errors import GatewayError

#: The gateway answers for everything under this path itself.
OWN_PREFIX = b"/_gateway/"

#: How many layers of percent-encoding are looked under. A path with more is refused.
MAX_DECODINGS = 4

_is_plain = re.compile(rb"(?:/[A-Za-z0-9][\w.~-]*)*/?").fullmatch
_is_prefix = re.compile(r"(?:/(?!\.\.?(?:/|$))[\w.~:@!$&'()*+,=-]+)*", re.ASCII).fullmatch
_split_segments = re.compile(rb"[/\\]").split
_split_suffix = re.compile(rb"[;?#\x00]").split
#: Some servers take "%u002e" for "%2e".
_shorten_escapes = re.compile(rb"%u00(?=[0-9a-f]{2})", re.IGNORECASE).sub
_PROBE = PROBE_PATH.encode() + b"/"


class Routes:
    """The path prefixes. The longest that matches whole segments wins."""

    def __init__(self, routes: Mapping[str, str]) -> None:
        if not isinstance(routes, Mapping):
            raise TypeError(f"routes must be a mapping such as {{'/': 'web'}}, not {routes!r}")
        if not routes:
            raise ValueError("a gateway needs at least one route, such as {'/': 'web'}")
        services: dict[bytes, str] = {}
        for given, service in routes.items():
            prefix = check_prefix(given)
            if prefix.startswith(OWN_PREFIX):
                raise ValueError(
                    f"the route {given!r} is among the gateway's own paths; pick another"
                )
            if prefix in services:
                raise ValueError(f"the route {given!r} is given twice")
            services[prefix] = check_service(service)
        #: Each prefix, with a slash at each end, and its service.
        self.longest_first = sorted(services.items(), key=lambda route: -len(route[0]))
        self.services = list(dict.fromkeys(services.values()))

    def find(self, path: bytes) -> str:
        """The service for a path as it was sent. Raises GatewayError."""
        service = self._match(path + b"/")
        if not _is_plain(path):
            loose = read_loosely(path)
            if loose.endswith(_PROBE):
                raise GatewayError(404, "no_route", f"{PROBE_PATH} is for routers only")
            if self._match(loose) != service:
                raise _bad_path("could be read as that of another route; write it plainly")
        if service is None:
            raise GatewayError(404, "no_route", "no route of this gateway matches the path")
        return service

    def _match(self, path: bytes) -> str | None:
        for prefix, service in self.longest_first:
            if path.startswith(prefix):
                return service
        return None


def check_prefix(given: str) -> bytes:
    """A prefix with a slash at each end."""
    prefix = check_text(given, "a route's prefix").removesuffix("/")
    if not _is_prefix(prefix):
        raise ValueError(f"a route's prefix must be a plain path such as '/v1', not {given!r}")
    return prefix.encode() + b"/"


def read_loosely(path: bytes) -> bytes:
    """The path as the most lenient server would read it, with a slash at each end."""
    if _is_plain(path):
        return path.removesuffix(b"/") + b"/"
    if not path.startswith(b"/") or b"#" in path:
        raise _bad_path("must start with a slash, and have no fragment")
    for _ in range(MAX_DECODINGS + 1):
        path, before = unquote_to_bytes(_shorten_escapes(b"%", path)), path
        if path == before:
            break
    else:
        raise _bad_path("is percent-encoded too many times over")
    segments = [_split_suffix(each, 1)[0].strip() for each in _split_segments(path)]
    if b".." in segments or b"." in segments:
        raise _bad_path("has a '.' or '..' segment; resolve it first")
    return b"/".join([b"", *filter(None, segments), b""])


def _bad_path(problem: str) -> GatewayError:
    return GatewayError(400, "bad_path", f"the request's path {problem}")
