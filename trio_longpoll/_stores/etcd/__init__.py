"""State in an etcd cluster."""
