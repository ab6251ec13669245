"""What etcd's JSON gateway answers, and what its refusals mean.

It sends bytes as base64, as msgspec expects, and 64-bit numbers as strings, which lax decoding
reads. A field at its zero value is left out.
"""

import msgspec

from ..._core.errors import AuthError, LimitError, SourceUnavailableError


class Header(msgspec.Struct, frozen=True):
    cluster_id: int = 0
    revision: int = 0


class KeyValue(msgspec.Struct, gc=False):
    key: bytes
    value: bytes = b""
    create_revision: int = 0
    mod_revision: int = 0
    lease: int = 0


class WatchEvent(msgspec.Struct, gc=False):
    kv: KeyValue
    type: str = "PUT"


class Failure(msgspec.Struct):
    message: str = ""


class EtcdReply(msgspec.Struct):
    """The fields that we read, of any call's reply. No two calls give one name two meanings."""

    header: Header = Header()
    # Ranges and deletions
    kvs: list[KeyValue] = []
    more: bool = False
    count: int = 0
    deleted: int = 0
    # Transactions. Each response has one entry, named for its kind.
    succeeded: bool = False
    responses: "list[dict[str, EtcdReply]]" = []
    # Watches
    events: list[WatchEvent] = []
    canceled: bool = False
    cancel_reason: str = ""
    compact_revision: int = 0
    # Leases and users
    ttl: int = msgspec.field(default=0, name="TTL")
    granted_ttl: int = msgspec.field(default=0, name="grantedTTL")
    token: str = ""
    # A member's status
    raft_index: int = msgspec.field(default=0, name="raftIndex")
    # Each message of a stream is wrapped in one of these.
    result: "EtcdReply | None" = None
    error: Failure | str | None = None
    # A call that fails
    message: str = ""


_decode = msgspec.json.Decoder(EtcdReply, strict=False).decode


class RefusedError(SourceUnavailableError):
    """A refusal that every member would repeat, and that some callers have an answer to."""


class TokenError(RefusedError):
    """The call needs a new token."""


class NoSuchLeaseError(RefusedError):
    """The lease has ended, or never existed."""


class LeaseExistsError(RefusedError):
    """A lease has that id already. If ``maybe_applied``, an earlier try may have granted it."""


class NoSpaceError(RefusedError):
    """The cluster's quota is used up."""


class CompactedError(RefusedError):
    """etcd has dropped the history that a read or a watch needs."""

    #: The oldest revision that is left, if etcd said.
    oldest = 0


# gRPC's codes are too coarse, so etcd's own client goes by the messages too. With each of these,
# the call has changed nothing.
_REFUSALS: list[tuple[str, type[Exception], str]] = [
    ("no leader", SourceUnavailableError, "it is cut off from its quorum, or one is being elected"),
    ("too many requests", SourceUnavailableError, "it is overloaded"),
    ("proposal dropped", SourceUnavailableError, "its leader is changing"),
    ("not supported for learner", SourceUnavailableError, "promote it, or use a voting member"),
    ("invalid auth token", TokenError, ""),
    ("user name is empty", TokenError, ""),
    ("revision of auth store is old", TokenError, ""),
    ("authentication is not enabled", TokenError, ""),
    ("authentication failed", AuthError, "check the username and the password"),
    ("permission denied", AuthError, "this takes a user whose role allows it in the namespace"),
    ("CommonName", AuthError, "with users, the gateway takes only certificates that have none"),
    ("too many operations", LimitError, "publish fewer keys at once, or raise --max-txn-ops"),
    ("request is too large", LimitError, "publish less at once, or raise --max-request-bytes"),
    ("larger than max", LimitError, "publish less at once, or raise --max-request-bytes"),
    ("too large lease TTL", LimitError, "ask for a shorter ttl"),
    ("lease not found", NoSuchLeaseError, ""),
    ("lease already exists", LeaseExistsError, ""),
    ("has been compacted", CompactedError, ""),
]

# The gateway is a gRPC client of its own member, and logs in with that member's server certificate.
# These are its words for a connection that the member has turned down.
_GATEWAY_CUT_OFF = ("connection closed", "bad certificate", "TransientFailure", "server preface")


def parse_reply(data: bytes | bytearray, status: int, member: str, tls: bool) -> EtcdReply:
    """Decode a member's reply, and raise the error that it stands for, if any."""
    try:
        reply = _decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        reply = EtcdReply()
    reply = reply.result or reply
    if reply.compact_revision:
        compacted = CompactedError(f"{member} has compacted the history that a watch needs")
        compacted.oldest = reply.compact_revision
        raise compacted
    error = reply.error.message if isinstance(reply.error, Failure) else reply.error
    if error or reply.message or reply.canceled:
        message = error or reply.message or reply.cancel_reason or "watch cancelled"
        raise _refusal(member, message, tls)
    if status == 200 and reply.header.cluster_id:
        return reply
    start = data[:200].decode(errors="replace").strip()
    message = f"HTTP {status}, {start!r}: is this the client URL of etcd 3.4+?"
    if status == 404:
        raise SourceUnavailableError(
            f"{member}: {message} If so, its JSON gateway is off; "
            "put `enable-grpc-gateway: true` in its configuration file"
        )
    raise _refusal(member, message, tls)


def _refusal(member: str, message: str, tls: bool) -> Exception:
    """The error for a message from etcd."""
    for sign, kind, advice in _REFUSALS:
        if sign in message:
            return kind(f"{member}: {message}; {advice}".removesuffix("; "))
    # What is left may have been applied: a timeout, or a full database, which etcd can report
    # after it has made the write.
    if "space exceeded" in message:
        advice = "compact and defragment it, then run `etcdctl alarm disarm`"
        return NoSpaceError(f"{member}: {message}; {advice}", maybe_applied=True)
    if tls and any(sign in message for sign in _GATEWAY_CUT_OFF):
        message += (
            "; its JSON gateway cannot reach it. With --client-cert-auth, etcd's own --cert-file "
            "needs the extended key usage clientAuth as well as serverAuth"
        )
    return SourceUnavailableError(f"{member}: {message}", maybe_applied=True)
