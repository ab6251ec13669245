"""What is decided ahead of a request: by the operator, and from its head."""

from collections.abc import Iterable
from typing import Any, Literal

import attrs

from .._core.arguments import check_count, check_seconds, check_text
from .._http.messages.heads import Headers, is_valid_header
from .._routing.calls.call import CallSpec
from .._routing.calls.door import Door
from .keys import Tenant

#: RFC 9110 §9.2.1: these change nothing, so they may always be sent twice.
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})


@attrs.frozen(kw_only=True)
class GatewaySettings:
    """The arguments of :func:`open_gateway` that each request consults."""

    key_header: bytes | None
    model_header: bytes | None
    priority_header: bytes | None
    tenant_header: bytes | None
    idempotent_methods: frozenset[str]
    reply_timeout: float
    stall_timeout: float
    request_timeout: float
    max_request_bytes: int | None
    max_buffered_bytes: int
    access_log: bool | Literal["json"]
    reads_headers: bool = attrs.field(init=False)

    @reads_headers.default
    def _names_any_header(self) -> bool:
        return any([self.key_header, self.model_header, self.priority_header, self.tenant_header])

    def __attrs_post_init__(self) -> None:
        for name in ("reply_timeout", "stall_timeout", "request_timeout"):
            check_seconds(getattr(self, name), name)
        if self.access_log not in (False, True, "json"):
            raise ValueError(f'access_log must be True, False or "json", not {self.access_log!r}')
        if self.max_request_bytes is not None:
            check_count(self.max_request_bytes, "max_request_bytes", 0)
        check_count(self.max_buffered_bytes, "max_buffered_bytes", 1)


def header_name(name: str | None, argument: str) -> bytes | None:
    return None if name is None else _check_token(name, argument).lower().encode()


def with_safe_methods(methods: Iterable[str]) -> frozenset[str]:
    if isinstance(methods, str):
        raise TypeError(f"idempotent_methods must be a list: use [{methods!r}]")
    return SAFE_METHODS | {_check_token(each, "an idempotent method").upper() for each in methods}


def _check_token(text: str, argument: str) -> str:
    if not is_valid_header(check_text(text, argument).encode(errors="replace"), b""):
        raise ValueError(f"{argument} must be one word, with no space or colon: {text!r}")
    return text


@attrs.define(eq=False)
class Plan:
    """What follows from a head that has passed every check. Requests with that head share it."""

    door: Door
    spec: CallSpec
    tenant: Tenant | None
    #: How many seconds its caller will wait for a response.
    patience: float
    #: The headers to pass on, and what ``HeaderRules.encode`` has made of them.
    headers: Headers
    lines: bytes
    has_host: bool
    is_websocket: bool
    #: The longest body that is read whole in order to route it. With 0, a long one is passed on.
    reads_body: int = 0
    #: For a service of models, what ``models/passage.py`` has made of the head.
    of_models: Any = None
