"""The stored format: where keys go, the marker, and the ids of leases."""

import re
import secrets
import zlib

import msgspec

from ..._core.arguments import check_key
from ..._core.errors import lease_lost
from ..._core.state.snapshots import new_epoch
from ..errors import StoreError, newer_format
from .member import EtcdRequest

FORMAT_VERSION = 2
_RECORD_NAME = re.compile(rb"\d{19}-\w+-(\d{1,19})")


class Marker(msgspec.Struct):
    format: int
    life: object = None
    #: The cluster's spare raft entries when the marker was written; see ``was_restored``.
    spare: object = 0


class Namespace:
    """Derives etcd's keys and lease ids from a namespace's name."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"namespace must be a string, not {name!r}")
        if not name:
            raise ValueError("namespace must not be empty; use a prefix such as 'my-app/'")
        self.name = name
        #: The namespace itself, which no key can collide with, since no key is empty.
        self.marker_key = check_key(name).encode()
        # UTF-8 has no byte 0xff. So every key sorts before this, and the history can lie past it.
        end = self.marker_key + b"\xff"
        self.everything: EtcdRequest = {"key": self.marker_key, "range_end": end}
        self._history = end + b"history/"
        self.records: EtcdRequest = {"key": self._history, "range_end": end + b"history0"}
        #: It exists once records have been dropped, and sorts after all of them.
        self.cut_key = self._history + b"cut"
        self._lease_tag = 0x4000 | zlib.crc32(self.marker_key) & 0x3FFF

    def stored_key(self, key: str) -> bytes:
        return self.marker_key + key.encode()

    def key_of(self, stored_key: bytes) -> str:
        """Raises UnicodeDecodeError if it is not UTF-8."""
        return stored_key[len(self.marker_key) :].decode()

    def record_key(self, revision: int, unique: bytes, size: int) -> bytes:
        return b"%b%019d-%b-%d" % (self._history, revision, unique, size)

    def record_size(self, stored_key: bytes) -> int | None:
        """The size that a record's key tells, or None if it is no such key."""
        match = _RECORD_NAME.fullmatch(stored_key, len(self._history))
        return int(match[1]) if match else None

    # Epochs. The marker calls one a life.

    def new_marker(self, spare: int) -> bytes:
        return msgspec.json.encode(Marker(FORMAT_VERSION, new_epoch(), spare))

    def migrated(self, marker: bytes) -> bytes:
        """The marker of the same epoch, in the present format."""
        parsed = msgspec.json.decode(marker, type=Marker)
        if parsed.format == FORMAT_VERSION:
            return marker
        return msgspec.json.encode(Marker(FORMAT_VERSION, parsed.life, parsed.spare))

    def spare_in(self, marker: bytes) -> int:
        spare = msgspec.json.decode(marker, type=Marker).spare
        return spare if isinstance(spare, int) else 0

    def marker_is(self, marker: bytes) -> EtcdRequest:
        """The comparison that holds while the epoch that a marker stands for lasts."""
        return {"key": self.marker_key, "target": "VALUE", "result": "EQUAL", "value": marker}

    def epoch_of(self, marker: bytes, cluster_id: int) -> str:
        """The cluster's id is part of it, so a copy in another cluster is another epoch."""
        try:
            parsed = msgspec.json.decode(marker, type=Marker)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            parsed = Marker(0)
        if parsed.format > FORMAT_VERSION:
            raise newer_format(f"etcd namespace {self.name!r}", parsed.format, FORMAT_VERSION)
        life = parsed.life if parsed.format > 0 else None
        if not (isinstance(life, str) and re.fullmatch("[0-9a-f]{1,32}", life)):
            raise StoreError(
                f"etcd's key {self.name!r} holds something other than a trio-longpoll marker; "
                "choose another namespace, or delete that key"
            )
        return f"{life}{cluster_id & 0xFFFFFFFF:08x}"

    # Leases. etcd's belong to no namespace. Ours start with a tag, so that a server's clients
    # cannot end the leases of the cluster's other users by counting.

    def new_lease_id(self) -> str:
        return f"{self._lease_tag:04x}{secrets.token_hex(6)}"

    def owns_lease(self, lease: int) -> bool:
        return lease >> 48 == self._lease_tag

    def lease_number(self, lease_id: str) -> str:
        """A lease's id as the gateway takes it."""
        if not re.fullmatch(f"{self._lease_tag:04x}[0-9a-f]{{12}}", lease_id):
            raise lease_lost(lease_id)
        return str(int(lease_id, 16))


def revision_is(key: bytes, revision: int) -> EtcdRequest:
    """The comparison that a key was last written at a revision. An absent key's is zero."""
    # Equality is the default. It is left out, because etcd is slow to read each field of JSON.
    return {"key": key, "target": "MOD", "mod_revision": str(revision)}
