"""Push changing state to many listeners, and route requests to the replicas that it names."""

from ._client.client import Client, open_client
from ._core.errors import (
    AuthError,
    ConflictError,
    HistoryError,
    LeaseLostError,
    LimitError,
    LongPollError,
    SourceUnavailableError,
)
from ._core.history import Entry, History
from ._core.host import Host
from ._core.leases.lease import Lease
from ._core.listening.listener import Listener
from ._core.source import Source, SourceStatistics
from ._core.state.batch import Batch, Update
from ._core.value import Value
from ._follow import open_value, open_view, run_callbacks
from ._gateway.opening import Gateway, open_gateway
from ._lead import Leadership, lead
from ._routing.discovery.registration import Registration, register
from ._routing.errors import (
    BackPressureError,
    CallCancelledError,
    NoReplicaError,
    ReplicaBusyError,
    ReplicaDiedError,
    ReplicaUnavailableError,
)
from ._routing.events import (
    ReplicaAdded,
    ReplicaEjected,
    ReplicaRecovered,
    ReplicaRemoved,
    ReplicaUnavailable,
    RouterEvent,
)
from ._routing.opening import open_router
from ._routing.policies.affinity import ConsistentHash, Locality, ModelAffinity
from ._routing.policies.balancing import PeakEWMA, PowerOfTwoChoices, RandomChoice, RoundRobin
from ._routing.policies.policy import Candidate, Policy, RoutingContext
from ._routing.policies.prefix import PrefixAffinity
from ._routing.protection import Ejection, Hedge, RetryBudget
from ._routing.replica import Replica
from ._routing.replicas.replica_set import ReplicaSet, ReplicaSetChange
from ._routing.router import Router
from ._routing.statistics import Histogram, ReplicaStatistics, RouterStatistics
from ._routing.tasks.chunks import Chunks
from ._routing.tasks.pending import PendingCall
from ._routing.transport import (
    Connection,
    Reply,
    StreamingConnection,
    StreamingTransport,
    Transport,
)
from ._server.access.file import open_access
from ._server.access.tokens import Access
from ._server.asgi import asgi_app
from ._server.builtin import Server, open_server
from ._stores.errors import StoreError
from ._stores.etcd.source import open_etcd
from ._stores.memory import open_host
from ._stores.sqlite.source import open_sqlite
from ._wire.limits import Limits

__all__ = [
    "Access",
    "AuthError",
    "BackPressureError",
    "Batch",
    "CallCancelledError",
    "Candidate",
    "Chunks",
    "Client",
    "ConflictError",
    "Connection",
    "ConsistentHash",
    "Ejection",
    "Entry",
    "Gateway",
    "Hedge",
    "Histogram",
    "History",
    "HistoryError",
    "Host",
    "Leadership",
    "Lease",
    "LeaseLostError",
    "LimitError",
    "Limits",
    "Listener",
    "Locality",
    "LongPollError",
    "ModelAffinity",
    "NoReplicaError",
    "PeakEWMA",
    "PendingCall",
    "Policy",
    "PowerOfTwoChoices",
    "PrefixAffinity",
    "RandomChoice",
    "Registration",
    "Replica",
    "ReplicaAdded",
    "ReplicaBusyError",
    "ReplicaDiedError",
    "ReplicaEjected",
    "ReplicaRecovered",
    "ReplicaRemoved",
    "ReplicaSet",
    "ReplicaSetChange",
    "ReplicaStatistics",
    "ReplicaUnavailable",
    "ReplicaUnavailableError",
    "Reply",
    "RetryBudget",
    "RoundRobin",
    "Router",
    "RouterEvent",
    "RouterStatistics",
    "RoutingContext",
    "Server",
    "Source",
    "SourceStatistics",
    "SourceUnavailableError",
    "StoreError",
    "StreamingConnection",
    "StreamingTransport",
    "Transport",
    "Update",
    "Value",
    "asgi_app",
    "lead",
    "open_access",
    "open_client",
    "open_etcd",
    "open_gateway",
    "open_host",
    "open_router",
    "open_server",
    "open_sqlite",
    "open_value",
    "open_view",
    "register",
    "run_callbacks",
]

# Tracebacks and pickles should name errors as users import them.
for _name in __all__:
    if _name.endswith("Error"):
        globals()[_name].__module__ = __name__
del _name
