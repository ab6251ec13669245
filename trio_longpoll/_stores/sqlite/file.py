"""A SQLite file: its tables, its connection and its transactions. All of it blocks.

An epoch is one opening of the file. The tables call it a life.
"""

import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path

import attrs
import msgspec

from ..._core.errors import LimitError, LongPollError, SourceUnavailableError
from ..._core.history import Journal, Record, erase
from ..._core.state.batch import NO_KEYS, Batch, encoded_update
from ..._core.state.changes import RemovalHistory
from ..._core.state.snapshots import KEPT_EPOCHS, format_id, new_epoch
from ..._wire.values import BadJSONError, receive_value
from ..errors import StoreError, newer_format
from .group import Group
from .locks import LogGuard, beside, claim, is_at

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

#: How long to wait for another program that is writing to the file.
BUSY_SECONDS = 5.0
#: Bytes 18 and 19 of a database that is not in write-ahead mode, as ``VACUUM INTO`` makes them.
WITHOUT_LOG = b"\x01\x01"

# These errors come before the commit's last frame is whole in the write-ahead log. After any other,
# such as a failed sync, recovery from a crash might still find the commit.
_NOT_WRITTEN = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE}
_EXPLANATIONS = {
    sqlite3.SQLITE_BUSY: "another program is writing to it",
    sqlite3.SQLITE_FULL: "the disk is full; free some space",
    sqlite3.SQLITE_IOERR: "the disk is full or failing; check its space, quota and health",
}


class LockedError(SourceUnavailableError):
    """Another program has the write lock, so a smaller commit would only wait as long again."""


@attrs.frozen
class Contents:
    state: Batch
    history: RemovalHistory
    #: The ttl and the keys of each lease.
    leases: dict[str, tuple[float, list[str]]]
    journal: Journal | None


class File:
    """A connection to a file, with the sole right to write. Use it from one thread at a time."""

    _db: sqlite3.Connection
    _guard: LogGuard
    _opened: os.stat_result

    def __init__(self, path: Path, kept_entries: int) -> None:
        self.path = path
        self._kept_entries = kept_entries
        self._resources = ExitStack()
        self._claim = ExitStack()
        self._untrimmed_commits = self._untrimmed_bytes = 0
        self._epoch = new_epoch()
        # These are as of the last commit that is known to have gone through.
        self._position = 0
        self._horizon = 0

    def open(self) -> Contents:
        """Lock and read the file, and start a new epoch in it. Call ``close`` even on failure."""
        # The lock goes by name, so every link to the file must lead to the same one.
        self.path = Path(os.path.realpath(self.path))
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        self._opened = self.path.stat()
        if not stat.S_ISREG(self._opened.st_mode):
            raise self._not_ours("it is a directory or a device")
        self._refuse_foreign_log()
        self._guard = LogGuard(self.path)
        try:
            self._db = self._connect()
            self._resources.callback(self._disconnect)
            self._version()  # Refuse a file that is not ours before making a lock file beside it.
            self._claim.enter_context(claim(self.path))
            self._open_log()
            with self._transaction():
                return self._begin_epoch()
        except sqlite3.Error as error:
            raise self._opening_error(error) from error

    def close(self) -> None:
        with self._claim:
            self._resources.close()

    def write(self, group: Group) -> None:
        """Return once the group is on disk, or raise one of the library's errors."""
        if not is_at(self.path, self._opened):
            # SQLite would go on writing to a file that no one will open again.
            raise StoreError(f"{self.path} was deleted, moved or replaced while open; open it anew")
        if not self._guard.is_intact():
            self._replace_log()
        try:
            with self._transaction():
                self._write_rows(group)
        except (sqlite3.Error, OverflowError) as error:
            raise self._writing_error(error) from error
        self._position, self._horizon = group.position, group.horizon

    def scrub(self) -> None:
        """Leave nothing that was deleted in the file's free space, or in its write-ahead log."""
        try:
            self._db.execute("VACUUM")
            busy = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
            problem = "another program is reading it" if busy else None
        except sqlite3.Error as error:
            problem = str(error)
        if problem is not None:
            raise SourceUnavailableError(
                f"the values have left the history, but traces of them remain in {self.path}: "
                f"{problem}; forget the key again",
                maybe_applied=True,
            )

    # The connection

    def _refuse_foreign_log(self) -> None:
        """SQLite would replay a crashed file's log into a backup that was put in that file's place.

        The header of a backup says that it keeps no write-ahead log, so this one is not its own.
        """
        log = beside(self.path, "wal")
        if log.exists() and log.stat().st_size:
            with self.path.open("rb") as file:
                if file.read(20)[18:] == WITHOUT_LOG:
                    raise StoreError(
                        f"{self.path} is a backup, and the log beside it is of the file that it "
                        f"replaced; stop any server of that file, and delete {log}"
                    )

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self.path,
            timeout=BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=2 * ROWS_A_STATEMENT,
        )

    def _open_log(self) -> None:
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute("PRAGMA fullfsync = ON")  # On macOS a plain fsync stops at the cache.
        self._db.execute("PRAGMA journal_mode = WAL")
        # Some builds zero each freed page, which writes all the history twice. `scrub` erases.
        self._db.execute("PRAGMA secure_delete = FAST")
        self._db.execute(f"PRAGMA journal_size_limit = {16 * 1024 * 1024}")
        self._db.execute("PRAGMA schema_version").fetchall()  # The first read opens the log.
        self._guard.hold()

    def _replace_log(self) -> None:
        """Start a new write-ahead log, because ours has been deleted, or is about to be."""
        try:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            self._disconnect()
            self._db = self._connect()
            self._open_log()
            found = self._db.execute(
                f"SELECT {_POSITION} FROM lives WHERE life = ?", (self._epoch,)
            )
            if found.fetchall() != [(self._position,)]:
                raise self._damaged("its write-ahead log was deleted while it held commits")
        except (sqlite3.Error, OSError) as error:
            raise StoreError(
                f"the write-ahead log of {self.path} was deleted while open, and starting a new "
                f"one failed: {error}; open the file anew"
            ) from error

    def _disconnect(self) -> None:
        if not is_at(self.path, self._opened):
            # SQLite leaves a moved file's log behind, to be replayed into the next of that name.
            with suppress(sqlite3.Error):
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        with self._guard.released():
            self._db.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:  # SQLite rolls back by itself after some errors only.
                self._db.execute("ROLLBACK")

    # Reading

    def _version(self) -> int:
        """The file's format, or 0 if it is empty. Raises StoreError if we cannot read it."""
        application, version, tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if self.path.stat().st_size == 1:  # SQLite takes a file of one byte for an empty one.
            raise self._not_ours("it is no SQLite database")
        if not (application or version or tables):
            return 0
        if application != APPLICATION_ID:
            raise self._not_ours("it is another program's database")
        if version > FORMAT_VERSION:
            raise newer_format(str(self.path), version, FORMAT_VERSION)
        return max(1, int(version))

    def _begin_epoch(self) -> Contents:
        """Bring the file to the present format, record this opening, and read everything."""
        for version in range(self._version(), FORMAT_VERSION):
            for statement in MIGRATIONS[version]:
                self._db.execute(statement)
            self._db.execute(f"PRAGMA user_version = {version + 1}")
        newest = "number = (SELECT max(number) FROM lives)"
        self._db.execute(f"UPDATE lives SET position = {_POSITION} WHERE {newest}")
        lives = self._db.execute("SELECT * FROM lives ORDER BY number").fetchall()
        number, _, self._position, self._horizon = lives[-1] if lives else (0, "", 0, 0)
        self._db.execute(
            "INSERT INTO lives VALUES (?, ?, ?, ?)",
            (number + 1, self._epoch, self._position, self._horizon),
        )
        self._db.execute("DELETE FROM lives WHERE number <= ?", (number - KEPT_EPOCHS,))
        return self._read(earlier=[format_id(life, end) for _, life, end, _ in lives])

    def _read(self, earlier: list[str]) -> Contents:
        leases: dict[str, tuple[float, list[str]]] = {
            lease: (ttl, []) for lease, ttl in self._db.execute("SELECT id, ttl FROM leases")
        }
        changed = {}
        for key, json, life, position, lease in self._db.execute(
            "SELECT key, CAST(value AS BLOB), life, position, lease FROM keys WHERE value NOT NULL"
        ):
            try:
                changed[key] = encoded_update(receive_value(key, json), format_id(life, position))
            except (BadJSONError, LimitError) as error:
                raise self._damaged(f"the value of {key!r} is not JSON: {error}") from None
            if lease in leases:
                leases[lease][1].append(key)
            elif lease is not None:
                raise self._damaged(f"the lease of {key!r} is missing")
        removals = self._db.execute(
            "SELECT key, life, position FROM keys WHERE value IS NULL ORDER BY position"
        )
        history = RemovalHistory(
            since=format_id(self._epoch, self._horizon),
            removed={key: format_id(life, position) for key, life, position in removals},
            earlier=earlier,
        )
        journal = None
        if self._kept_entries:
            rows = self._read_records()
            records = [record for _, some in rows for record in some]
            dropped = rows[-1][0] - len(records) if rows else 0
            journal = Journal(self._kept_entries, records, dropped)
        state = Batch(changed, NO_KEYS, format_id(self._epoch, self._position))
        return Contents(state, history, leases, journal)

    def _read_records(self) -> list[tuple[int, list[Record]]]:
        """The records of each row, with the number of the last of them."""
        rows = self._db.execute("SELECT number, CAST(entries AS BLOB) FROM history ORDER BY number")
        try:
            return [(at, msgspec.msgpack.decode(each, type=list[Record])) for at, each in rows]
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._damaged(f"its history cannot be read: {error}") from None

    # Writing

    def _write_rows(self, group: Group) -> None:
        if self._db.execute("SELECT life, max(number) FROM lives").fetchall()[0][0] != self._epoch:
            raise StoreError(
                f"{self.path} was overwritten, or opened by another process after its "
                "lock file was deleted; close this source"
            )
        self._put_keys(group)
        if group.horizon > self._horizon:
            self._db.execute(
                "UPDATE lives SET position = ?, horizon = ? WHERE life = ?",
                (group.position, group.horizon, self._epoch),
            )
            self._db.execute(
                "DELETE FROM keys WHERE value IS NULL AND position <= ?", (group.horizon,)
            )
        if group.granted or group.ended:
            self._db.executemany("INSERT INTO leases VALUES (?, ?)", group.granted.items())
            self._db.executemany("DELETE FROM leases WHERE id = ?", zip(group.ended))
        if group.records:
            self._add_records(group)
        for key, reason in group.forgotten.items():
            for number, records in self._read_records():
                if (erased := erase(records, key, reason)) != records:
                    row = (msgspec.msgpack.encode(erased), number)
                    self._db.execute("UPDATE history SET entries = ? WHERE number = ?", row)

    def _put_keys(self, group: Group) -> None:
        # executemany would give up the GIL for each row, and wait for a busy trio thread each time.
        rows = iter(group.latest.items())
        while some := list(islice(rows, ROWS_A_STATEMENT)):
            fields: list[object] = []
            for key, change in some:
                json = change.values.get(key)
                lease = None if json is None else change.lease_id
                fields += key, json, self._epoch, change.position, lease
            self._db.execute(_upsert(len(some)), fields)

    def _add_records(self, group: Group) -> None:
        # A commit's records share a row, which costs far less than a row for each.
        entries = msgspec.msgpack.encode(group.records)
        self._db.execute(
            "INSERT INTO history VALUES (? + coalesce((SELECT max(number) FROM history), 0), ?)",
            (len(group.records), entries),
        )
        self._untrimmed_bytes += len(entries)
        if self._untrimmed_commits % TRIM_COMMITS == 0 or self._untrimmed_bytes > TRIM_BYTES:
            self._db.execute("DELETE FROM history WHERE number <= ?", (group.dropped,))
            self._untrimmed_commits = self._untrimmed_bytes = 0
        self._untrimmed_commits += 1

    # Errors

    def _not_ours(self, why: str) -> StoreError:
        return StoreError(f"{self.path} is not a trio-longpoll file: {why}; choose another path")

    def _damaged(self, why: str) -> StoreError:
        return StoreError(f"{self.path} is damaged: {why}; restore it from a backup")

    def _opening_error(self, error: sqlite3.Error) -> StoreError:
        code = _code_of(error)
        if code == sqlite3.SQLITE_NOTADB:
            return self._not_ours("it is no SQLite database")
        if code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
            return self._damaged(str(error))
        return StoreError(f"cannot open {self.path}: {_EXPLANATIONS.get(code & 0xFF, error)}")

    def _writing_error(self, error: Exception) -> LongPollError:
        code = _code_of(error)
        if code == sqlite3.SQLITE_TOOBIG or isinstance(error, OverflowError):
            limit = self._db.getlimit(sqlite3.SQLITE_LIMIT_LENGTH)
            return LimitError(f"a key and its value are past SQLite's limit of {limit} bytes")
        message = f"cannot write to {self.path}: {_EXPLANATIONS.get(code & 0xFF, error)}"
        if code & 0xFF == sqlite3.SQLITE_BUSY:
            return LockedError(message)
        return SourceUnavailableError(message, maybe_applied=code not in _NOT_WRITTEN)


def _code_of(error: Exception) -> int:
    """SQLite's extended result code. Errors that Python's module raises by itself have none."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)


@cache
def _upsert(rows: int) -> str:
    return (
        f"INSERT INTO keys VALUES {', '.join(['(?, ?, ?, ?, ?)'] * rows)} "
        "ON CONFLICT (key) DO UPDATE SET value = excluded.value, life = excluded.life, "
        "position = excluded.position, lease = excluded.lease"
    )
