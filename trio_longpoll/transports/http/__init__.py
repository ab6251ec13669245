"""Replicas that speak HTTP/1.1: the router's transport, and the replica's own side."""

from ..._http.pool import ResponseTooLargeError
from .._lifecycle import ServedReplica
from ._messages import Headers, Request, Response
from ._middleware import ReplicaMiddleware
from ._serving import open_replica, serve_replica
from ._transport import HTTPTransport

__all__ = [
    "HTTPTransport",
    "Headers",
    "ReplicaMiddleware",
    "Request",
    "Response",
    "ResponseTooLargeError",
    "ServedReplica",
    "open_replica",
    "serve_replica",
]
