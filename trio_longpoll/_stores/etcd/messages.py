"""What etcd's JSON gateway answers.

It sends bytes as base64, as msgspec expects, and 64-bit numbers as strings, which lax decoding
reads. A field at its zero value is left out.
"""

import msgspec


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


decode_reply = msgspec.json.Decoder(EtcdReply, strict=False).decode
