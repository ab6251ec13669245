"""Serving an ASGI app as a replica, from its start-up to its last request."""

import copy
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from ..._core.arguments import check_seconds
from ..._core.source import Source
from ..._http.exchange import Exchange
from ..._http.messages.endpoint import Endpoint
from ..._http.server import ServerSettings, open_http_server
from .._lifecycle import ServedReplica, describe, drain, open_served, serve_until_signal
from .._protocol import Admission, gate_of
from ._asgi import AppCall, open_lifespan
from ._middleware import ReplicaMiddleware
from ._names import App

#: How long a caller may take nothing of a response. Long, since a stream's reader may pause.
SEND_SECONDS = 300.0


@asynccontextmanager
async def open_replica(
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
) -> AsyncIterator[ServedReplica]:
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
    middleware = app if isinstance(app, ReplicaMiddleware) else ReplicaMiddleware(app)
    fields.setdefault("max_ongoing_requests", middleware.max_ongoing_requests)
    scheme = "http://" if ssl_context is None else "https://"
    replica = describe(id, bind, port, address, scheme, fields)
    Endpoint.parse(replica.address.replace("{port}", "1"))
    settings = ServerSettings(ssl_context=ssl_context, send_timeout=SEND_SECONDS, grace=0.1)
    check_seconds(drain_timeout, "drain_timeout")
    if gate_of(middleware).in_use:
        # Two replicas cannot share a count, or one's shutdown would drain both.
        middleware = copy.copy(middleware)
        Admission.__init__(middleware)
    gate = gate_of(middleware)
    running = 0

    @asynccontextmanager
    async def open_server() -> AsyncIterator[int]:
        async def handle(exchange: Exchange) -> None:
            nonlocal running
            running += 1
            try:
                await AppCall(exchange).run(middleware, state, server.endpoint)
            finally:
                running -= 1
                gate.announce_change()

        async with (
            open_lifespan(middleware, drain_timeout) as state,
            open_http_server(handle, bind, port, settings) as server,
        ):
            yield server.endpoint.port
            server.on_empty = gate.announce_change
            await drain(gate, drain_timeout, lambda: running, lambda: server.connections)

    gate.capacity, gate.draining, gate.in_use = replica.max_ongoing_requests, False, True
    try:
        async with open_served(
            source, service, replica, ttl, gate, open_server(), wait_for_source
        ) as served:
            yield served
    finally:
        gate.in_use = False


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
