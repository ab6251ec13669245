"""Sources whose state outlives the process: SQLite and etcd."""

from .errors import StoreError
from .etcd.source import open_etcd
from .sqlite.source import open_sqlite

__all__ = ["StoreError", "open_etcd", "open_sqlite"]
