"""Sources whose state outlives the process: SQLite and etcd."""

__all__: list[str] = []
