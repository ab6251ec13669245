"""The heads of requests and responses: writing them, and looking through their headers."""

import re
import time
from collections.abc import Iterable, Sequence
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus

from .smuggling import METHODS_WITH_BODY

Headers = Sequence[tuple[bytes, bytes]]

#: The longest head that either end reads.
MAX_HEAD_BYTES = 65536

#: Headers that concern one connection, and are never passed on (RFC 9110 §7.6.1 and §11.7).
HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authentication-info",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"transfer-encoding",
        b"upgrade",
    }
)

STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}

_is_token = re.compile(rb"[!#$%&'*+\-.^_`|~0-9A-Za-z]+").fullmatch
_is_request_line = re.compile(r"[!#$%&'*+\-.^_`|~0-9A-Za-z]+ [!-~]+").fullmatch
_find_control = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]").search


def request_line(method: str, target: str) -> bytes:
    line = f"{method} {target}"
    if not _is_request_line(line):
        raise ValueError(
            f"cannot send {method!r} {target!r}: the method must be one word, and the target "
            "ASCII without spaces (see urllib.parse.quote)"
        )
    return f"{line} HTTP/1.1\r\n".encode()


def request_head(method: str, target: bytes, lines: bytes, length: int | None) -> bytes:
    """Put a head together from parts that are known to be valid. With no length, it is chunked."""
    if length is None:
        lines += b"transfer-encoding: chunked\r\n"
    elif length or method in METHODS_WITH_BODY:
        lines += b"content-length: %d\r\n" % length
    return b"%b %b HTTP/1.1\r\n%b\r\n" % (method.encode(), target, lines)


def status_line(status: int) -> bytes:
    return STATUS_LINES.get(status) or b"HTTP/1.1 %03d \r\n" % status


def is_valid_header(name: bytes, value: bytes) -> bool:
    return bool(_is_token(name)) and not _find_control(value)


def header_lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Encode headers, refusing any that could pass for more than one."""
    lines = []
    for name, value in headers:
        if not _is_token(name) or _find_control(value):
            # The value stays out of the message: it may be a secret.
            raise ValueError(f"header {name!r} has a line break or another forbidden character")
        lines.append(b"%b: %b\r\n" % (name, value))
    return b"".join(lines)


def find_header(headers: Headers, name: bytes) -> bytes | None:
    """The first value of a header. Names are lower case on both sides."""
    for each, value in headers:
        if each == name:
            return value
    return None


def end_to_end(headers: Headers, dropped: frozenset[bytes] = HOP_BY_HOP) -> Headers:
    """The headers that may be passed on: not ``dropped``, nor named by ``Connection``.

    ``dropped`` must include those of ``HOP_BY_HOP``.
    """
    kept = []
    options = b""
    for header in headers:
        if header[0] not in dropped:
            kept.append(header)
        elif header[0] == b"connection" and header[1] != b"keep-alive":
            options += header[1] + b","
    if not options:
        return kept
    named = {option.strip(b" \t") for option in options.lower().split(b",")}
    return [header for header in kept if header[0] not in named]


def has_date(lines: bytes) -> bool:
    return lines.startswith(b"date:") or b"\ndate:" in lines


def date_line() -> bytes:
    return _date_line_at(int(time.time()))


@lru_cache(maxsize=1)
def _date_line_at(second: int) -> bytes:
    return f"date: {formatdate(second, usegmt=True)}\r\n".encode()
