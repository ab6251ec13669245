"""What an intermediary changes in the heads that it passes on (RFC 9110 §7.6)."""

import re
from collections.abc import Mapping

from .._http.machines.client import Client, ConnectionFailedError
from .._http.machines.server import Head
from .._http.messages.bearer import encode_token
from .._http.messages.heads import HOP_BY_HOP, Headers, end_to_end, find_header
from .._http.messages.hosts import cannot_be_rebound
from .._http.messages.origins import Origins
from ..transports.http._names import REPORT_HEADER, TOKEN_HEADER
from .errors import GatewayError

#: Each hop frames a body anew, and trailers are not passed on.
_FRAMING = HOP_BY_HOP | {b"content-length", b"trailer"}

#: Left out of responses.
_NOT_FOR_CALLERS = _FRAMING | {REPORT_HEADER}
_NOR_IDS = _NOT_FOR_CALLERS | {b"x-request-id", b"request-id"}

#: A request that has passed through this many gateways is taken to be going round in a loop.
MAX_HOPS = 8

#: What a proxy says about the caller. Replicas believe these, but any caller can write them, so
#: they are dropped unless the operator trusts a proxy in front.
_FORWARDED = frozenset(
    {b"forwarded", b"x-real-ip"}
    | {
        b"x-forwarded-" + what
        for what in b"for host port prefix proto protocol scheme server ssl".split()
    }
)

#: The headers that the gateway writes itself, whoever is in front of it.
_REWRITTEN = frozenset({b"host", b"via", b"x-forwarded-for", b"expect", TOKEN_HEADER})

_UNDERSCORE = ord("_")

#: RFC 3986 §3.2.2, and a port.
_is_host = re.compile(rb"(?:\[[0-9A-Fa-f:.]+\]|[\w.~!$&'()*+,;=%-]*)(?::\d*)?").fullmatch


class HeaderRules:
    """The rules by which a caller's headers become those that a replica gets."""

    def __init__(
        self,
        *,
        tls: bool,
        local_names_only: bool,
        origins: Origins,
        trust_forwarded: bool,
        rewrite_host: bool,
        has_keys: bool,
        replica_api_key: str | None,
    ) -> None:
        self._scheme = b"https" if tls else b"http"
        self._local_names_only = local_names_only
        self.origins = origins
        #: The last Host that was accepted. Nearly every request has the same, and skips the check.
        self._good_host = b""
        self._trust_forwarded = trust_forwarded
        self._rewrite_host = rewrite_host
        key = None if replica_api_key is None else encode_token(replica_api_key, "replica_api_key")
        self._authorization = b"" if key is None else b"authorization: Bearer %b\r\n" % key
        self._dropped = _FRAMING | _REWRITTEN
        if not trust_forwarded:
            self._dropped |= _FORWARDED
        if has_keys or key is not None:
            self._dropped |= {b"authorization", b"x-api-key"} if has_keys else {b"authorization"}
        # CGI and WSGI servers read "x_forwarded_for" as "x-forwarded-for". A proxy in front
        # replaces only the usual spelling, so the other is dropped even if that proxy is trusted.
        self._dropped_with_underscores = self._dropped | _FORWARDED

    def check_host(self, headers: Headers) -> None:
        """Raise GatewayError if Host is malformed, or is a name that the gateway may not answer to.

        A web page can point its own name at 127.0.0.1, and then read whatever listens there (DNS
        rebinding). Its requests still carry that name.
        """
        host = find_header(headers, b"host") or b""
        if not _is_host(host):
            raise GatewayError(400, "bad_request", "the Host header is not a host and a port")
        if host and self._local_names_only and not cannot_be_rebound(name := host.decode()):
            detail = (
                f"a gateway with no API key does not answer to the name {name!r}; "
                "call it as localhost, give it a key, or pass --allow-anonymous"
            )
            raise GatewayError(403, "bad_host", detail)
        self._good_host = host

    def check_origin(self, headers: Headers) -> None:
        """Raise GatewayError for a request from a web page that may not call with no key."""
        if (origin := find_header(headers, b"origin")) is not None:
            public = self._trust_forwarded and find_header(headers, b"x-forwarded-host")
            host = public or find_header(headers, b"host") or b""
            if why := self.origins.why_refused(origin.decode("latin-1"), host.decode("latin-1")):
                raise GatewayError(403, "bad_origin", why)

    def encode(self, head: Head, headers: Headers) -> tuple[bytes, bool]:
        """The header lines for the replica, without the framing, and whether Host is among them.

        The last is X-Forwarded-For, and lacks its end: the caller's address and the line break.
        The parser has checked every name and value, so none has a line break in it.
        """
        named, via, callers = head.named, b"", b""
        host = named.get(b"host", b"")
        if b"via" in named or b"x-forwarded-for" in named:
            via = b"".join([value + b", " for name, value in headers if name == b"via"])
            if self._trust_forwarded:
                callers = b"".join([v + b", " for name, v in headers if name == b"x-forwarded-for"])
        if host != self._good_host:
            self.check_host(headers)
        if via and via.count(b" trio-longpoll,") >= MAX_HOPS:
            detail = f"the request has passed {MAX_HOPS} gateways; is a gateway its own replica?"
            raise GatewayError(508, "loop", detail)
        kept = end_to_end(headers, self._dropped)
        lines = [
            b"%b: %b\r\n" % header
            for header in kept
            if _UNDERSCORE not in header[0]
            or header[0].replace(b"_", b"-") not in self._dropped_with_underscores
        ]
        lines += b"via: %b%b trio-longpoll\r\n" % (via, head.version.encode()), self._authorization
        trust = self._trust_forwarded
        if not (trust and find_header(kept, b"x-forwarded-proto")):
            lines.append(b"x-forwarded-proto: %b\r\n" % self._scheme)
        if host and not (trust and find_header(kept, b"x-forwarded-host")):
            lines.append(b"x-forwarded-host: %b\r\n" % host)
        if has_host := bool(host) and not self._rewrite_host:
            lines.insert(0, b"host: %b\r\n" % host)
        return b"".join([*lines, b"x-forwarded-for: ", callers]), has_host


def offers_websocket(head: Head) -> bool:
    """No other upgrade is passed on: through h2c, a caller could reach any path unchecked."""
    offers = (head.upgrade or b"").lower().split(b",")
    return head.method == "GET" and b"websocket" in map(bytes.strip, offers)


def stated_patience(named: Mapping[bytes, bytes], most: float) -> float:
    """The seconds that a caller says it will wait. OpenAI's and Anthropic's clients do."""
    try:
        seconds = float(named.get(b"x-stainless-read-timeout", most))
    except ValueError:
        return most
    return seconds if 0 < seconds < most else most


def response_lines(response: Client, has_id: bool = False) -> tuple[bytes, int | None]:
    """The header lines of a replica's response for the caller, and the length that it declares.

    Args:
        has_id: The gateway tells the caller the request's id, in place of any from the replica.

    Raises:
        ConnectionFailedError: It has a transfer coding that we do not undo, or a wrong upgrade.
    """
    headers, named = response.headers, dict(response.headers)
    kept = end_to_end(headers, _NOR_IDS if has_id else _NOT_FOR_CALLERS)
    lines = b"".join([b"%b: %b\r\n" % header for header in kept])
    if response.status in (101, 426):  # A 426 names its protocol so (RFC 9110 §15.5.22).
        upgrades = [value for name, value in headers if name == b"upgrade"]
        if response.status == 101 and [each.lower() for each in upgrades] != [b"websocket"]:
            raise ConnectionFailedError("it switched to a protocol other than WebSocket")
        lines += b"".join([b"upgrade: %b\r\n" % each for each in upgrades])
        lines += b"connection: upgrade\r\n" if upgrades else b""
    if b"transfer-encoding" not in named:  # llhttp has refused a length that is in doubt.
        length = named.get(b"content-length")
        return lines, None if length is None else int(length.lstrip(b"0") or 0)
    if [value.lower() for name, value in headers if name == b"transfer-encoding"] != [b"chunked"]:
        raise ConnectionFailedError("the response has a transfer coding other than chunked")
    return lines, None


def count_down_max_forwards(headers: Headers) -> Headers | None:
    """Count this hop against Max-Forwards. None if the request is to go no further."""
    hops = find_header(headers, b"max-forwards")
    if hops is None or not hops.isdigit():
        return headers
    left = int(hops.lstrip(b"0")[:10] or b"0")
    others = [each for each in headers if each[0] != b"max-forwards"]
    return [*others, (b"max-forwards", b"%d" % (left - 1))] if left else None
