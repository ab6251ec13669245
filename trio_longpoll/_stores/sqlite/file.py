"""An open SQLite file: its connection, its locks and its transactions. All of it blocks."""

import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..._core.errors import SourceUnavailableError
from ..errors import StoreError
from .failures import not_ours, opening_error, writing_error
from .locks import LogGuard, beside, claim, is_at
from .tables import ROWS_A_STATEMENT, Commit, Contents, Tables

#: How long to wait for another program that is writing to the file.
BUSY_SECONDS = 5.0
#: Bytes 18 and 19 of a database that is not in write-ahead mode, as ``VACUUM INTO`` makes them.
WITHOUT_LOG = b"\x01\x01"


class File:
    """A connection to a file, with the sole right to write. Use it from one thread at a time."""

    _db: sqlite3.Connection
    _guard: LogGuard
    _opened: os.stat_result
    _tables: Tables

    def __init__(self, path: Path, kept_entries: int) -> None:
        self.path = path
        self._kept_entries = kept_entries
        self._resources = ExitStack()
        self._claim = ExitStack()

    def open(self) -> Contents:
        """Lock and read the file, and start a new epoch in it. Call ``close`` even on failure."""
        # The lock goes by name, so every link to the file must lead to the same one.
        self.path = Path(os.path.realpath(self.path))
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        self._opened = self.path.stat()
        if not stat.S_ISREG(self._opened.st_mode):
            raise not_ours(self.path, "it is a directory or a device")
        self._refuse_foreign_log()
        self._tables = Tables(self.path, self._kept_entries)
        self._guard = LogGuard(self.path)
        try:
            self._db = self._connect()
            self._resources.callback(self._disconnect)
            self._tables.version(self._db)  # Leave no lock file beside a file that is not ours.
            self._claim.enter_context(claim(self.path))
            self._open_log()
            with self._transaction():
                return self._tables.begin_epoch(self._db)
        except sqlite3.Error as error:
            raise opening_error(self.path, error) from error

    def close(self) -> None:
        with self._claim:
            self._resources.close()

    def write(self, commit: Commit) -> None:
        """Return once the commit is on disk, or raise one of the library's errors."""
        if not is_at(self.path, self._opened):
            # SQLite would go on writing to a file that no one will open again.
            raise StoreError(f"{self.path} was deleted, moved or replaced while open; open it anew")
        if not self._guard.is_intact():
            self._replace_log()
        try:
            with self._transaction():
                self._tables.write(self._db, commit)
        except (sqlite3.Error, OverflowError) as error:
            limit = self._db.getlimit(sqlite3.SQLITE_LIMIT_LENGTH)
            raise writing_error(self.path, error, limit) from error
        self._tables.committed(commit)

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
            self._tables.check_up_to_date(self._db)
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
