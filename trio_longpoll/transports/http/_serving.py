"""Serving an ASGI app as a replica, from its start-up to its last request."""

import copy
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any

import trio

from ..._core.arguments import check_seconds
from ..._core.source import Source
from ..._http.messages.endpoint import Endpoint
from ..._http.server import ServerSettings, open_http_server
from .._admission import Admission, gate_of
from .._lifecycle import ServedReplica, describe, drain, open_served, serve_until_signal
from ._asgi import ASGIHandler
from ._lifespan import open_lifespan
from ._middleware import ReplicaMiddleware
from ._names import App

#: How long a caller may take nothing of a response. Long, since a stream's reader may pause.
SEND_SECONDS = 300.0


def open_replica(
    source: Source,
    service: str,
    app: App,
    *,
    id: str | None = None,
    bind: str = "127.0.0.1",
    port: int = 0,
    address: str | None = None,
    ssl_context: ssl.SSLContext | None = None,
    ttl: float = 10,
    drain_timeout: float = 30,
    wait_for_source: bool = False,
    **fields: Any,
) -> AbstractAsyncContextManager[ServedReplica]:
    """Serve an ASGI app as a replica of a service, for the length of an ``async with`` block.

    Entering runs the app's start-up, listens, and registers. Leaving, by cancellation too,
    deregisters, refuses new requests as draining, waits for those under way, and runs the app's
    shutdown. A handler whose caller goes away gets ``http.disconnect`` and is cancelled.

    Args:
        source: Where to register.
        service: The service's name.
        app: An ASGI 3 application that runs on trio. It needs no :class:`ReplicaMiddleware`; if
            it is one, that one is in force, with its capacity and its ``exempt_paths``.
        id: The replica's id. The default comes from the address, so that a drain outlasts a
            restart. If the port is picked, it is random.
        bind: The address to listen on.
        port: The port to listen on; 0 picks one.
        address: The URL by which routers reach it, where that is not ``bind``. ``{port}`` in it
            stands for the port.
        ssl_context: Serve HTTPS.
        ttl: Seconds for which it stays listed if it dies.
        drain_timeout: Seconds after which requests still under way are cancelled. The app's
            shutdown is given as long again.
        wait_for_source: If the source cannot be reached on entering, serve and keep trying to
            register, instead of raising :exc:`SourceUnavailableError`.
        fields: Further fields of the :class:`Replica`, such as ``max_ongoing_requests``.

    Raises:
        OSError: The address cannot be listened on.
        RuntimeError: The app says that its start-up or its shutdown has failed.
    """
    if isinstance(app, ReplicaMiddleware):
        fields.setdefault("max_ongoing_requests", app.max_ongoing_requests)
    given = app if isinstance(app, ReplicaMiddleware) else ReplicaMiddleware(app)
    scheme = "http://" if ssl_context is None else "https://"
    replica = describe(id, bind, port, address, scheme, fields)
    Endpoint.parse(replica.address.replace("{port}", "1"))
    settings = ServerSettings(ssl_context=ssl_context, send_timeout=SEND_SECONDS, grace=0.1)
    check_seconds(drain_timeout, "drain_timeout")

    @asynccontextmanager
    async def opening() -> AsyncIterator[ServedReplica]:
        with _put_in_force(given, replica.max_ongoing_requests) as middleware:
            server = _open_server(middleware, bind, port, settings, drain_timeout)
            gate = gate_of(middleware)
            async with open_served(
                source, service, replica, ttl, gate, server, wait_for_source
            ) as served:
                yield served

    return opening()


async def serve_replica(
    source: Source,
    service: str,
    app: App,
    *,
    task_status: trio.TaskStatus[ServedReplica] = trio.TASK_STATUS_IGNORED,
    **options: Any,
) -> None:
    """Run :func:`open_replica` until SIGTERM or SIGINT, and return once it has drained.

    It must run on the main thread. With ``nursery.start``, it gives the :class:`ServedReplica`.
    """
    await serve_until_signal(open_replica(source, service, app, **options), task_status)


@contextmanager
def _put_in_force(middleware: ReplicaMiddleware, capacity: int) -> Iterator[ReplicaMiddleware]:
    if gate_of(middleware).in_use:
        # Two replicas cannot share a count, or one's shutdown would drain both.
        middleware = copy.copy(middleware)
        Admission.__init__(middleware, capacity)
    gate = gate_of(middleware)
    gate.capacity, gate.draining, gate.in_use = capacity, False, True
    try:
        yield middleware
    finally:
        gate.in_use = False


@asynccontextmanager
async def _open_server(
    middleware: ReplicaMiddleware,
    bind: str,
    port: int,
    settings: ServerSettings,
    drain_timeout: float,
) -> AsyncIterator[int]:
    async with open_lifespan(middleware, drain_timeout) as state:
        handler = ASGIHandler(middleware, state, settings.ssl_context is not None)
        async with open_http_server(handler, bind, port, settings) as server:
            handler.server = (server.endpoint.host, server.endpoint.port)
            gate = gate_of(middleware)
            yield server.endpoint.port
            handler.on_idle = server.on_empty = gate.announce_change
            await drain(gate, drain_timeout, lambda: handler.running, lambda: server.connections)
