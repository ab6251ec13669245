"""Sources whose state outlives the process: SQLite and etcd."""
