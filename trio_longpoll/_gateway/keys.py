"""The API keys that let callers in, and what each one's tenant may do."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from .._core.arguments import check_count, check_number
from .._http.messages.bearer import CHALLENGE, digest_of, offered_digest
from .._server.access.grants import read_secrets
from .errors import GatewayError
from .paths import check_prefix

_FIELDS = ["models", "paths", "requests_per_minute", "max_ongoing_requests"]


@attrs.frozen
class Rights:
    """An entry of the keys file, less its key."""

    #: None allows all.
    models: frozenset[str] | None = None
    #: Prefixes with a slash at each end.
    paths: tuple[bytes, ...] = ()
    requests_per_minute: float = math.inf
    max_ongoing_requests: float = math.inf


@attrs.define(eq=False)
class Tenant:
    """The holder of a key. It keeps its counts while the keys file changes."""

    name: str
    #: What marks the things that it has stored, alike in every gateway.
    owner: str
    rights: Rights = Rights()
    ongoing: int = 0
    #: Each request uses up a share of a minute, and at most a minute can be saved up.
    _used_until: float = -math.inf

    def admit(self, now: float) -> None:
        """Count a request, which must later be taken off ``ongoing``. Raises GatewayError."""
        rights = self.rights
        if self.ongoing >= rights.max_ongoing_requests:
            detail = f"this key has {self.ongoing} requests under way (max_ongoing_requests)"
            raise GatewayError(429, "rate_limit_exceeded", detail, retry_after=1)
        if (rate := rights.requests_per_minute) < math.inf:
            used_until = max(self._used_until, now - 60) + 60 / rate
            if (wait := used_until - now) > 1e-6:
                detail = f"this key may make {rate:g} requests a minute (requests_per_minute)"
                raise GatewayError(429, "rate_limit_exceeded", detail, retry_after=wait)
            self._used_until = used_until
        self.ongoing += 1


class Keys:
    """The keys that were passed, and those of the keys file. With neither, every caller gets in."""

    def __init__(self, passed: Iterable[str], has_file: bool) -> None:
        if isinstance(passed, str | bytes):
            raise TypeError("api_keys must be a list of keys, even if there is only one")
        digests = dict.fromkeys(digest_of(key, "an API key") for key in passed)
        self._passed = {
            digest: Tenant(f"key-{number}", digest.hex()[:16], Rights(paths=(b"/_gateway/",)))
            for number, digest in enumerate(digests, 1)
        }
        self._tenants = self._passed
        self.required = has_file or bool(digests)
        self.are_several = has_file or len(digests) > 1
        self.on_change: Callable[[], object] = lambda: None

    def replace(self, tables: Mapping[str, Any]) -> None:
        """Take in a version of the keys file."""
        before = {each.owner: each for each in self._tenants.values()}
        self._tenants = dict(self._passed)
        for digest, (name, rights) in read_keys(tables).items():
            tenant = self._tenants[digest] = before.get(name) or Tenant(name, name)
            tenant.rights = rights
        self.on_change()

    def find(self, named: Mapping[bytes, bytes]) -> Tenant:
        """The tenant of a request, by its headers. Raises GatewayError."""
        offered = [offered_digest(named.get(b"authorization", b""))]
        if b"x-api-key" in named:
            offered.append(offered_digest(b"Bearer " + named[b"x-api-key"]))
        for digest in offered:
            if digest in self._tenants:
                return self._tenants[digest]
        if any(offered):
            detail = "the API key is not one of this gateway's"
        else:
            detail = "an API key is needed: send `Authorization: Bearer KEY`"
        raise GatewayError(401, "invalid_api_key", detail, CHALLENGE)


def read_keys(tables: object) -> dict[bytes, tuple[str, Rights]]:
    """Check the tables of a keys file. Raises TypeError or ValueError, which never shows a key."""
    return {
        digest: (name, _read_rights(name, fields))
        for name, digest, fields in read_secrets(tables, "key", _FIELDS)
    }


def _read_rights(name: str, fields: Mapping[str, Any]) -> Rights:
    for field, example in ("models", "chat"), ("paths", "/slots"):
        listed = fields.get(field, [])
        if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
            raise TypeError(f'{field} of {name!r} must be a list, such as ["{example}"]')
    try:
        paths = tuple(map(check_prefix, fields.get("paths", [])))
    except ValueError:
        raise ValueError(f'paths of {name!r} must be plain prefixes, such as "/slots"') from None
    rate, most = (fields.get(field) for field in _FIELDS[2:])
    if not all(isinstance(each, int | float | None) for each in (rate, most)):
        raise TypeError(f"the limits of {name!r} must be numbers, with no quotes")
    return Rights(
        frozenset(fields["models"]) if "models" in fields else None,
        paths,
        math.inf if rate is None else check_number(rate, f"requests_per_minute of {name!r}", 1),
        math.inf if most is None else check_count(most, f"max_ongoing_requests of {name!r}", 1),
    )
