"""The stored format: its tables, and the statements that read and write them. All of it blocks.

An epoch is one opening of the file. The tables call it a life.
"""

import sqlite3
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

import attrs
import msgspec

from ..._core.errors import LimitError
from ..._core.history import Journal, Record, erase
from ..._core.state.batch import NO_KEYS, Batch, encoded_update
from ..._core.state.changes import RemovalHistory
from ..._core.state.snapshots import KEPT_EPOCHS, format_id, new_epoch
from ..._wire.values import BadJSONError, receive_value
from ..errors import StoreError, newer_format
from .failures import damaged, not_ours

APPLICATION_ID = int.from_bytes(b"TrLP")
_VERSION_1 = (
    """CREATE TABLE lives (
        number INTEGER PRIMARY KEY,
        life TEXT NOT NULL,
        position INTEGER NOT NULL,
        horizon INTEGER NOT NULL
    )""",
    """CREATE TABLE keys (
        key TEXT PRIMARY KEY NOT NULL,
        value BLOB,
        life TEXT NOT NULL,
        position INTEGER NOT NULL,
        lease TEXT
    )""",
    "CREATE INDEX removals ON keys (position) WHERE value IS NULL",
    "CREATE TABLE leases (id TEXT PRIMARY KEY NOT NULL, ttl REAL NOT NULL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
)
_VERSION_2 = ("CREATE TABLE history (number INTEGER PRIMARY KEY, entries BLOB NOT NULL)",)
#: The statements that lead from each version to the next. An empty file has version 0.
MIGRATIONS = (_VERSION_1, _VERSION_2)
FORMAT_VERSION = len(MIGRATIONS)

#: How far the newest epoch has come. The keys tell that, which saves each commit a page of `lives`.
_POSITION = "max(position, (SELECT coalesce(max(position), 0) FROM keys))"

#: Rows of the history that are past its bounds are deleted in one commit of this many, or as soon
#: as they may hold this many bytes. Deleting in each commit would add pages to each.
TRIM_COMMITS = 64
TRIM_BYTES = 256 * 1024

#: SQLite before 3.32 takes 999 parameters in a statement.
ROWS_A_STATEMENT = 128


@attrs.define(eq=False, weakref_slot=False)
class Change:
    """One publish, or the end of one lease."""

    values: Mapping[str, bytes]
    removed: Sequence[str]
    expired: frozenset[str]
    lease_id: str | None
    position: int
    snapshot_id: str


@attrs.define
class Commit:
    """All that one transaction writes."""

    position: int
    #: Removals up to this position may be dropped.
    horizon: int
    #: The last change that sets or removes each key.
    latest: dict[str, Change] = attrs.Factory(dict)
    granted: dict[str, float] = attrs.Factory(dict)
    ended: set[str] = attrs.Factory(set)
    records: list[Record] = attrs.Factory(list)
    #: How many records have gone past the bounds of the history, since the file was made.
    dropped: int = 0
    #: The keys whose values are to leave the history, each with the reason.
    forgotten: dict[str, str] = attrs.Factory(dict)


@attrs.frozen
class Contents:
    state: Batch
    history: RemovalHistory
    #: The ttl and the keys of each lease.
    leases: dict[str, tuple[float, list[str]]]
    journal: Journal | None


class Tables:
    """Reads and writes the tables, for one epoch. The caller provides the transactions."""

    def __init__(self, path: Path, kept_entries: int) -> None:
        self._path = path
        self._kept_entries = kept_entries
        self._untrimmed_commits = self._untrimmed_bytes = 0
        self._epoch = new_epoch()
        # These are as of the last commit that is known to have gone through.
        self._position = 0
        self._horizon = 0

    def version(self, db: sqlite3.Connection) -> int:
        """The file's format, or 0 if it is empty. Raises StoreError if we cannot read it."""
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if self._path.stat().st_size == 1:  # SQLite takes a file of one byte for an empty one.
            raise not_ours(self._path, "it is no SQLite database")
        if not (application or version or tables):
            return 0
        if application != APPLICATION_ID:
            raise not_ours(self._path, "it is another program's database")
        if version > FORMAT_VERSION:
            raise newer_format(str(self._path), version, FORMAT_VERSION)
        return max(1, int(version))

    def begin_epoch(self, db: sqlite3.Connection) -> Contents:
        """Bring the file to the present format, record this opening, and read everything."""
        for version in range(self.version(db), FORMAT_VERSION):
            for statement in MIGRATIONS[version]:
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {version + 1}")
        newest = "number = (SELECT max(number) FROM lives)"
        db.execute(f"UPDATE lives SET position = {_POSITION} WHERE {newest}")
        lives = db.execute("SELECT * FROM lives ORDER BY number").fetchall()
        number, _, self._position, self._horizon = lives[-1] if lives else (0, "", 0, 0)
        db.execute(
            "INSERT INTO lives VALUES (?, ?, ?, ?)",
            (number + 1, self._epoch, self._position, self._horizon),
        )
        db.execute("DELETE FROM lives WHERE number <= ?", (number - KEPT_EPOCHS,))
        earlier = [format_id(life, end) for _, life, end, _ in lives]
        return self._read(db, format_id(self._epoch, self._position), earlier)

    def write(self, db: sqlite3.Connection, commit: Commit) -> None:
        if db.execute("SELECT life, max(number) FROM lives").fetchall()[0][0] != self._epoch:
            raise StoreError(
                f"{self._path} was overwritten, or opened by another process after its "
                "lock file was deleted; close this source"
            )
        _put(db, self._epoch, commit.latest)
        if commit.horizon > self._horizon:
            db.execute(
                "UPDATE lives SET position = ?, horizon = ? WHERE life = ?",
                (commit.position, commit.horizon, self._epoch),
            )
            db.execute("DELETE FROM keys WHERE value IS NULL AND position <= ?", (commit.horizon,))
        if commit.granted or commit.ended:
            db.executemany("INSERT INTO leases VALUES (?, ?)", commit.granted.items())
            db.executemany("DELETE FROM leases WHERE id = ?", zip(commit.ended))
        if commit.records:
            self._add_records(db, commit)
        for key, reason in commit.forgotten.items():
            for number, records in self._read_records(db):
                if (erased := erase(records, key, reason)) != records:
                    row = (msgspec.msgpack.encode(erased), number)
                    db.execute("UPDATE history SET entries = ? WHERE number = ?", row)

    def _add_records(self, db: sqlite3.Connection, commit: Commit) -> None:
        # A commit's records share a row, which costs far less than a row for each.
        entries = msgspec.msgpack.encode(commit.records)
        db.execute(
            "INSERT INTO history VALUES (? + coalesce((SELECT max(number) FROM history), 0), ?)",
            (len(commit.records), entries),
        )
        self._untrimmed_bytes += len(entries)
        if self._untrimmed_commits % TRIM_COMMITS == 0 or self._untrimmed_bytes > TRIM_BYTES:
            db.execute("DELETE FROM history WHERE number <= ?", (commit.dropped,))
            self._untrimmed_commits = self._untrimmed_bytes = 0
        self._untrimmed_commits += 1

    def _read_records(self, db: sqlite3.Connection) -> list[tuple[int, list[Record]]]:
        """The records of each row, with the number of the last of them."""
        rows = db.execute("SELECT number, CAST(entries AS BLOB) FROM history ORDER BY number")
        try:
            return [(at, msgspec.msgpack.decode(each, type=list[Record])) for at, each in rows]
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise damaged(self._path, f"its history cannot be read: {error}") from None

    def _read_journal(self, db: sqlite3.Connection) -> Journal | None:
        if not self._kept_entries:
            return None
        rows = self._read_records(db)
        records = [record for _, some in rows for record in some]
        return Journal(self._kept_entries, records, rows[-1][0] - len(records) if rows else 0)

    def committed(self, commit: Commit) -> None:
        self._position, self._horizon = commit.position, commit.horizon

    def check_up_to_date(self, db: sqlite3.Connection) -> None:
        """Raise StoreError if the file lacks commits of this epoch."""
        found = db.execute(f"SELECT {_POSITION} FROM lives WHERE life = ?", (self._epoch,))
        if found.fetchall() != [(self._position,)]:
            raise damaged(self._path, "its write-ahead log was deleted while it held commits")

    def _read(self, db: sqlite3.Connection, snapshot_id: str, earlier: list[str]) -> Contents:
        leases: dict[str, tuple[float, list[str]]] = {
            lease: (ttl, []) for lease, ttl in db.execute("SELECT id, ttl FROM leases")
        }
        changed = {}
        for key, json, life, position, lease in db.execute(
            "SELECT key, CAST(value AS BLOB), life, position, lease FROM keys WHERE value NOT NULL"
        ):
            try:
                changed[key] = encoded_update(receive_value(key, json), format_id(life, position))
            except (BadJSONError, LimitError) as error:
                raise damaged(self._path, f"the value of {key!r} is not JSON: {error}") from None
            if lease in leases:
                leases[lease][1].append(key)
            elif lease is not None:
                raise damaged(self._path, f"the lease of {key!r} is missing")
        removals = db.execute(
            "SELECT key, life, position FROM keys WHERE value IS NULL ORDER BY position"
        )
        history = RemovalHistory(
            since=format_id(self._epoch, self._horizon),
            removed={key: format_id(life, position) for key, life, position in removals},
            earlier=earlier,
        )
        return Contents(
            Batch(changed, NO_KEYS, snapshot_id), history, leases, self._read_journal(db)
        )


def _put(db: sqlite3.Connection, epoch: str, latest: Mapping[str, Change]) -> None:
    # executemany would give up the GIL for each row, and wait for a busy trio thread each time.
    rows = iter(latest.items())
    while some := list(islice(rows, ROWS_A_STATEMENT)):
        fields: list[object] = []
        for key, change in some:
            json = change.values.get(key)
            fields += key, json, epoch, change.position, None if json is None else change.lease_id
        db.execute(_upsert(len(some)), fields)


@cache
def _upsert(rows: int) -> str:
    return (
        f"INSERT INTO keys VALUES {', '.join(['(?, ?, ?, ?, ?)'] * rows)} "
        "ON CONFLICT (key) DO UPDATE SET value = excluded.value, life = excluded.life, "
        "position = excluded.position, lease = excluded.lease"
    )
