"""Replicas that speak gRPC: the router's transport, and the replica's own side."""

from importlib.util import find_spec as _find_spec

if _find_spec("grpc") is None:
    raise ModuleNotFoundError(
        "trio_longpoll.transports.grpc needs grpcio: pip install 'trio-longpoll[grpc]'", name="grpc"
    )

from .._lifecycle import ServedReplica
from ._interceptors import AioReplicaInterceptor, ReplicaInterceptor
from ._messages import Request
from ._serving import open_replica, serve_replica
from ._transport import GRPCTransport

__all__ = [
    "AioReplicaInterceptor",
    "GRPCTransport",
    "ReplicaInterceptor",
    "Request",
    "ServedReplica",
    "open_replica",
    "serve_replica",
]
