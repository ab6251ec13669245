"""Sources whose state outlives the process: SQLite and etcd."""

from .errors import StoreError
from .sqlite.source import open_sqlite

__all__ = ["StoreError", "open_sqlite"]
