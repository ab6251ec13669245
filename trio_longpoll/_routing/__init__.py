"""The router, its policies, and the records by which replicas make themselves known."""

from .errors import (
    BackPressureError,
    CallCancelledError,
    NoReplicaError,
    ReplicaBusyError,
    ReplicaDiedError,
    ReplicaUnavailableError,
)
from .replica import Replica
from .transport import Connection, Reply, StreamingConnection, StreamingTransport, Transport

__all__ = [
    "BackPressureError",
    "CallCancelledError",
    "Connection",
    "NoReplicaError",
    "Replica",
    "ReplicaBusyError",
    "ReplicaDiedError",
    "ReplicaUnavailableError",
    "Reply",
    "StreamingConnection",
    "StreamingTransport",
    "Transport",
]
