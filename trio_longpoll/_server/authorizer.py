"""Who is calling: tokens, and the checks that stand in for them on loopback."""

from collections.abc import Iterable
from enum import Enum

from .._core.backend import Backend
from .._http.messages.bearer import digest_of, offered_digest
from .._http.messages.hosts import cannot_be_rebound
from .._http.messages.origins import Origins, readable_by
from .._http.messages.refusal import Refusal
from .access.callers import Caller, Forbidden, unauthorized
from .access.grants import ALL, Grant, Grants
from .access.tokens import Access, TokenTable, table_of
from .call import RouteCall

#: The headers in which a proxy names the caller that it stands for.
PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-real-ip")


class Right(Enum):
    """What a route asks of a caller before it begins."""

    NONE = "none"
    #: The caller may read every key.
    READ = "read"
    #: The caller has a token (that may write something). The route itself must check each key with
    #: ``call.caller``.
    READ_SOME = "read some"
    WRITE_SOME = "write some"


class Authorizer:
    """Identifies each request's caller by its token, and checks its origin."""

    def __init__(
        self,
        token: str | None,
        read_token: str | None,
        access: Access | None,
        allow_anonymous: bool,
        allow_origins: Iterable[str],
        log_writes: bool,
    ) -> None:
        self._write_digest = None if token is None else digest_of(token, "token")
        self._read_digest = None if read_token is None else digest_of(read_token, "read_token")
        if token is not None and token == read_token:
            raise ValueError("token and read_token are the same, so readers could write")
        if not isinstance(access, Access | None):
            raise TypeError(
                f"access must be a trio_longpoll.Access, not {type(access).__name__}; "
                "use Access({...}), or open_access for a file"
            )
        self._origins = Origins(allow_origins)
        self.tokenless = token is None and read_token is None and access is None
        #: Whether only this machine may call: there is no token, and no one has said that is meant.
        self.loopback_only = self.tokenless and not allow_anonymous
        self.named = TokenTable({}) if access is None else table_of(access)
        self.check_grants(self.named.grants)
        self._log_writes = log_writes
        name = None if self.tokenless else "token"
        self._writer = Caller.with_grant(Grant(name, ALL, ALL), log_writes)
        self._reader = Caller.with_grant(Grant("read_token", ALL))

    def check_grants(self, grants: Grants) -> None:
        """Raise ValueError if a named token is also one of the two that cover every key."""
        for argument, digest in (("token", self._write_digest), ("read_token", self._read_digest)):
            if digest is not None and digest in grants:
                raise ValueError(
                    f"the token of {grants[digest].name!r} is also the server's {argument}, "
                    "which its prefixes would not limit; give it one of its own"
                )

    def check_lending(self, backend: Backend) -> None:
        """Raise ValueError if callers with no token would get the use of a source's credentials."""
        if self.loopback_only and backend.has_credentials:
            raise ValueError(
                "this source has a token, a password or an ssl_context, which a server with no "
                "token would lend to anyone on this machine; pass a token, or allow_anonymous=True"
            )

    def check(self, call: RouteCall, right: Right) -> None:
        """Set the call's caller, or raise a Refusal if it lacks the right. Add any CORS headers."""
        origin = call.header(b"origin")
        if origin is not None and origin in self._origins:
            cors = readable_by(origin.encode("latin-1"), b"etag, longpoll-heartbeat")
            call.response_headers = (*call.response_headers, *cors, (b"vary", b"origin"))
        if right is Right.NONE:
            return
        if not self.tokenless:
            call.caller = self._identify(call, right)
            return

        # With no token, being on this machine is the only credential. A browser or a proxy here
        # could call for anyone at all, so their requests are refused.
        host = (call.header(b"host") or "localhost").lower()
        if self.loopback_only and not cannot_be_rebound(host):
            raise Refusal(
                403,
                f"a server with no token does not answer to the name {host!r}; "
                "give it a token, or set allow_anonymous (--allow-anonymous)",
            )
        if self.loopback_only and any(map(call.header, PROXY_HEADERS)):
            raise Refusal(
                403,
                "a server with no token does not answer through a proxy, whose callers may be "
                "anywhere; give it a token, or set allow_anonymous (--allow-anonymous)",
            )
        if origin is not None and (reason := self._origins.why_refused(origin, host)):
            raise Refusal(403, reason)
        call.caller = self._writer

    def _identify(self, call: RouteCall, right: Right) -> Caller:
        offered = offered_digest((call.header(b"authorization") or "").encode("latin-1"))
        if offered is None:
            raise unauthorized("a token is needed: send `Authorization: Bearer TOKEN`")
        if offered == self._write_digest:
            return self._writer
        if offered == self._read_digest:
            if right is Right.WRITE_SOME:
                raise Refusal(403, "the token is read-only")
            return self._reader
        if (grant := self.named.grants.get(offered)) is None:
            raise unauthorized("the token is not one of this server's")
        caller = Caller(self.named, offered, grant.name, self._log_writes)
        if right is Right.WRITE_SOME:
            caller.check_writer()
        elif right is Right.READ and not grant.read.is_all:
            detail = f"token {grant.name!r} may not read every key, as this route needs"
            raise Forbidden(detail, [], [""])
        return caller
