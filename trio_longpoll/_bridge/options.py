"""The types of the keyword arguments that ``aio`` and ``blocking`` pass on as they are.

The trio functions hold the defaults and make the checks. A test keeps these in step with them.
"""

import os
import ssl
from collections.abc import Iterable, Mapping
from typing import Literal, TypedDict

from .._routing.calls.call import Where


class ClientOptions(TypedDict, total=False):
    token: str | None
    ssl_context: ssl.SSLContext | None
    allow_plaintext: bool
    mode: Literal["auto", "stream", "poll"]
    cache: str | os.PathLike[str] | None
    timeout: float
    max_batch_bytes: int


class PublishOptions(TypedDict, total=False):
    remove: Iterable[str]
    expect: Mapping[str, str | None] | None
    message: str


class HistoryOptions(TypedDict, total=False):
    prefixes: Iterable[str]
    limit: int
    before: str | None


class ValueOptions(TypedDict, total=False):
    wait: bool
    keep_on_reset: bool
    require_valid: bool


class ViewOptions(TypedDict, total=False):
    prefixes: Iterable[str]
    wait: bool
    keep_on_reset: bool


class ReserveOptions(TypedDict, total=False):
    key: str | None
    model: str | None
    where: Where | None
    priority: int
    prefix: str | None
    tenant: str | None


class CallOptions(ReserveOptions, total=False):
    idempotent: bool


class RegisterOptions(TypedDict, total=False):
    ttl: float
    wait_for_source: bool


class DiscoverOptions(RegisterOptions, total=False):
    max_ongoing_requests: int
    dns_interval: float
