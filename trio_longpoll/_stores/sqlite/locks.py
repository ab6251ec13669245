"""Locks that survive what the rest of the program does with the files.

SQLite uses POSIX locks, and a process loses all of those on a file as soon as it closes any
descriptor of that file. Taking a checksum or a copy is enough, and SQLite cannot notice. The next
outside reader then takes itself for the only user: it cuts the log's index short when it opens the
database, and deletes the write-ahead log when it closes it. Our later commits would go to a file
with no name, and a crash would lose them.

So we hold the two locks that say "in use" a second time. On Linux ours are open file description
(OFD) locks, which belong to our own descriptor and which SQLite's locks respect. Other Unix systems
get POSIX locks that are taken again before each commit. Windows ties locks to a handle, and needs
none of this.
"""

import errno
import os
import sqlite3
import struct
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ..errors import StoreError

HAS_OFD_LOCKS = sys.platform == "linux"

# The start and length of the bytes that every open connection holds a read lock on. They are part
# of SQLite's file formats: the "shared range" of a database, and the "dead man switch" of an index.
_DATABASE_IN_USE = (0x4000_0002, 510)
_INDEX_IN_USE = (128, 1)
_WHOLE_FILE = (0, 0)

#: The descriptors that we hold locks through, by path.
_descriptors: dict[Path, int] = {}
#: Those of lock files. Two openings may have the same path, so these go by their own token.
_claims: dict[object, int] = {}

if sys.platform != "win32":
    import fcntl

    def _lock(descriptor: int, kind: int, span: tuple[int, int]) -> bool:
        """Set a lock of an ``fcntl.F_*LCK`` kind. Return false if another's is in the way."""
        start, length = span
        try:
            if HAS_OFD_LOCKS and sys.platform == "linux":
                flock = struct.pack("hhqqi0q", kind, os.SEEK_SET, start, length, 0)
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, flock)
            else:
                command = fcntl.LOCK_UN if kind == fcntl.F_UNLCK else fcntl.LOCK_SH | fcntl.LOCK_NB
                fcntl.lockf(descriptor, command, length, start)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            raise
        return True

    def _close_in_child() -> None:
        # A forked child shares our OFD locks, and would keep the file in use after our death.
        for table in (_descriptors, _claims):
            while table:
                os.close(table.popitem()[1])

    os.register_at_fork(after_in_child=_close_in_child)


@contextmanager
def claim(database: Path) -> Iterator[None]:
    """Be the only source of a database, or raise StoreError.

    The lock is on a file of its own, which leaves the database open to readers and backups. Both
    kinds of lock used here keep each other out, and end with their process.
    """
    path = beside(database, "lock")
    in_use = StoreError(
        f"{database} is in use by another open_sqlite or `serve`; "
        "to share it, run one server of it and connect clients to that"
    )
    if HAS_OFD_LOCKS and sys.platform == "linux":
        token = object()
        try:
            _claims[token] = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        except OSError as error:
            raise StoreError(f"cannot open {path}: {error.strerror}") from error
        try:
            if not _lock(_claims[token], fcntl.F_WRLCK, _WHOLE_FILE):
                raise in_use
            yield
        finally:
            if token in _claims:
                # A child that is about to start another program may still share the descriptor.
                _lock(_claims[token], fcntl.F_UNLCK, _WHOLE_FILE)
                os.close(_claims.pop(token))
        return
    db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    with closing(db):
        try:
            db.execute("PRAGMA journal_mode = OFF")
            db.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            raise in_use from None
        yield


class LogGuard:
    """The locks that keep other programs from removing a database's log and its index."""

    def __init__(self, database: Path) -> None:
        self._log = beside(database, "wal")
        self._index = beside(database, "shm")
        self._spans = {database: _DATABASE_IN_USE, self._index: _INDEX_IN_USE}
        #: The log as it was when the locks were taken, or None while they are not held.
        self._guarded: os.stat_result | None = None

    def hold(self) -> None:
        """Take the locks. SQLite must have the log open, so that its own locks are in place."""
        if sys.platform != "win32":
            for path in self._spans:
                if path in _descriptors and not is_at(path, os.fstat(_descriptors[path])):
                    os.close(_descriptors.pop(path))
                if path not in _descriptors:
                    _descriptors[path] = os.open(path, os.O_RDONLY)
            self._guarded = self._log.stat()
            self._lock_all(fcntl.F_RDLCK)

    def is_intact(self) -> bool:
        """Whether a commit made now would go to the log that other programs and recovery read."""
        return sys.platform == "win32" or (
            self._guarded is not None
            and (HAS_OFD_LOCKS or self._lock_all(fcntl.F_RDLCK))
            and is_at(self._log, self._guarded)
        )

    @contextmanager
    def released(self) -> Iterator[None]:
        """Give the locks up for good, around the closing of SQLite's connection."""
        held, self._guarded = self._guarded is not None, None
        if held and HAS_OFD_LOCKS and sys.platform == "linux":
            self._lock_all(fcntl.F_UNLCK)  # They would keep SQLite itself from removing the log.
        yield
        # If the index is still there, another connection has the database open. It may be in this
        # process, where closing our descriptors would drop its locks. The next opening uses them.
        if held and not self._index.exists():
            for path in self._spans.keys() & _descriptors.keys():
                os.close(_descriptors.pop(path))

    def _lock_all(self, kind: int) -> bool:
        return sys.platform != "win32" and all(
            path in _descriptors and _lock(_descriptors[path], kind, span)
            for path, span in self._spans.items()
        )


def beside(database: Path, suffix: str) -> Path:
    return database.with_name(f"{database.name}-{suffix}")


def is_at(path: Path, file: os.stat_result) -> bool:
    """Whether a path still names a file. An error that leaves this open counts as yes."""
    try:
        return os.path.samestat(file, os.stat(path))
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
