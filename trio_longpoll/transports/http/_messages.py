"""Requests and responses, as callers see them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias, final

import attrs

from ..._http.messages.credentials import hide_password, is_secret_name
from ..._http.messages.heads import header_lines, request_line

HeadersLike: TypeAlias = (
    Mapping[str, str] | Mapping[bytes, bytes] | Iterable[tuple[str | bytes, str | bytes]]
)


@final
class Headers(Mapping[str, str]):
    """An immutable mapping of headers, whose names are not case sensitive.

    It is made from a mapping or from pairs, of strings or bytes. The values of a repeated header
    are joined with commas; :meth:`get_all` keeps them apart.

    Attributes:
        raw: Every name, in lower case, and value, as bytes and in order: the form that ASGI uses.

    Raises:
        TypeError, ValueError: HTTP cannot carry a name or a value.
    """

    __slots__ = ("raw",)

    def __init__(self, headers: HeadersLike = ()) -> None:
        if isinstance(headers, str | bytes) or not isinstance(headers, Iterable):
            raise TypeError(f"headers must be a mapping or pairs, not {type(headers).__name__}")
        pairs: Iterable[tuple[object, object]]
        if isinstance(headers, Headers):
            pairs = headers.raw
        else:
            pairs = headers.items() if isinstance(headers, Mapping) else headers
        self.raw: tuple[tuple[bytes, bytes], ...] = tuple(
            (_encode(name, name).lower(), _encode(value, name)) for name, value in pairs
        )
        header_lines(self.raw)

    def get_all(self, name: str) -> list[str]:
        """Return each value of a header, such as ``set-cookie``; none if it is absent."""
        wanted = name.lower().encode()
        return [value.decode("latin-1") for each, value in self.raw if each == wanted]

    def __getitem__(self, name: str) -> str:
        if not isinstance(name, str) or not (values := self.get_all(name)):
            raise KeyError(name)
        return ", ".join(values)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name.decode() for name, _ in self.raw))

    def __len__(self) -> int:
        return len({name for name, _ in self.raw})

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return (
            f"Headers({ {name: '...' if is_secret_name(name) else self[name] for name in self} })"
        )


def parsed_headers(raw: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Headers made without the checks, for those that the parser has checked already."""
    headers = object.__new__(Headers)
    headers.raw = tuple(raw)
    return headers


def _encode(text: object, name: object) -> bytes:
    if isinstance(text, bytes):
        return text
    if not isinstance(text, str):
        raise TypeError(f"header {name!r} must be a string or bytes, not {type(text).__name__}")
    try:
        return text.encode("latin-1")
    except UnicodeEncodeError:
        raise ValueError(f"header {name!r} is not Latin-1; percent-encode it") from None


def _as_headers(headers: HeadersLike) -> Headers:
    return headers if type(headers) is Headers else Headers(headers)


def _as_body(body: bytes | bytearray | memoryview) -> bytes:
    if not isinstance(body, bytes | bytearray | memoryview):
        raise TypeError(f"a body must be bytes, not {type(body).__name__}; encode it first")
    return body if isinstance(body, bytes) else bytes(body)


@final
@attrs.frozen
class Request:
    """An HTTP request. It may be sent any number of times.

    Attributes:
        method: Such as ``"GET"``.
        target: The path and the query, percent-encoded. It follows the replica's address.
        headers: Those that concern one connection or frame a body (``connection`` and any that it
            names, ``proxy-authorization``, ``content-length`` and their like) are not sent.
        body: The whole body.

    Raises:
        TypeError, ValueError: HTTP cannot carry the request.
    """

    method: str
    target: str
    headers: Headers = attrs.field(default=Headers(), converter=_as_headers)
    body: bytes = attrs.field(default=b"", converter=_as_body)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.method, str) or not isinstance(self.target, str):
            raise TypeError(
                f"a request's method and target must be strings: {self.method!r}, {self.target!r}"
            )
        if not self.target.startswith("/"):
            raise ValueError(
                f"a request's target must start with a slash, as in '/search?q=trio', and the "
                f"router supplies the host: {hide_password(self.target)!r}"
            )
        request_line(self.method, self.target)


@final
@attrs.frozen
class Response:
    """A replica's answer, whatever its status.

    Attributes:
        status: Such as 200.
        headers: As the replica sent them, less its report to the router.
        body: The whole body. In the ``head`` of a stream it is empty.
    """

    status: int
    headers: Headers = attrs.field(default=Headers(), converter=_as_headers)
    body: bytes = b""
