"""Running a gRPC server as a replica, from its start to its last call."""

from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import grpc
import trio

from ..._core.arguments import check_count, check_seconds
from ..._core.source import Source
from .._lifecycle import ServedReplica, bracketed, describe, drain, open_served, serve_until_signal
from .._protocol import gate_of
from ._channels import ThreadCall
from ._interceptors import ReplicaInterceptor, answering_pool_of
from ._messages import MAX_MESSAGE_BYTES
from ._transport import Options, check_address, with_ping_timeout

#: Workers are started as calls need them, and it is the capacity that bounds the calls.
_MOST_WORKERS = 2**16

#: How long the replies of finished handlers get to leave.
_FLUSH_SECONDS = 1.0

_OPTIONS = {
    # By default, a second server on a port in use shares it, and takes the first one's calls.
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    # By default, a server hangs up on a caller that pings more than once in five minutes, or
    # with no call under way. That would fail the calls of any router that uses keepalive.
    "grpc.http2.min_ping_interval_without_data_ms": 100,
    "grpc.keepalive_permit_without_calls": 1,
    # A caller whose machine has vanished closes nothing, so its calls would keep their slots until
    # the server pings it, which by default is after two hours.
    "grpc.keepalive_time_ms": 60_000,
}


def open_replica(
    source: Source,
    service: str,
    add_handlers: Callable[[grpc.Server], object],
    *,
    id: str | None = None,
    bind: str = "127.0.0.1",
    port: int = 0,
    address: str | None = None,
    credentials: grpc.ServerCredentials | None = None,
    interceptors: Iterable[grpc.ServerInterceptor] = (),
    options: Options = (),
    ttl: float = 10,
    drain_timeout: float = 30,
    wait_for_source: bool = False,
    **fields: Any,
) -> AbstractAsyncContextManager[ServedReplica]:
    """Run a gRPC server as a replica of a service, for the length of an ``async with`` block.

    Entering starts the server, with a :class:`ReplicaInterceptor` and a worker thread for each
    call under way, and registers. Leaving, by cancellation too, deregisters, refuses new calls as
    draining, waits for those under way, and stops the server.

    Args:
        source: Where to register.
        service: The service's name.
        add_handlers: Called with the server before it starts, as in
            ``partial(add_SearchServicer_to_server, Search())``.
        id: The replica's id. The default comes from the address, so that a drain outlasts a
            restart. If the port is picked, it is random.
        bind: The address to listen on.
        port: The port to listen on; 0 picks one.
        address: The ``host:port`` by which routers reach it, where that is not ``bind``.
            ``{port}`` in it stands for the port.
        credentials: Serve TLS, as from :func:`grpc.ssl_server_credentials`.
        interceptors: Further interceptors.
        options: grpcio's server options. They override this function's, which take requests of
            up to 64 MiB, allow keepalive pings, and ping a silent caller after a minute.
        ttl: Seconds for which it stays listed if it dies.
        drain_timeout: Seconds after which calls still under way are cancelled. A handler that
            does not notice runs on, since a thread cannot be stopped.
        wait_for_source: If the source cannot be reached on entering, serve and keep trying to
            register, instead of raising :exc:`SourceUnavailableError`.
        fields: Further fields of the :class:`Replica`, such as ``max_ongoing_requests``.

    Raises:
        OSError: The address cannot be listened on.
    """
    replica = describe(id, bind, port, address, "", fields)
    check_address(replica.address.replace("{port}", "1"))
    check_seconds(drain_timeout, "drain_timeout")
    check_count(port, "port", 0, 65535)
    interceptor = ReplicaInterceptor(replica.max_ongoing_requests)
    gate = gate_of(interceptor)

    @asynccontextmanager
    async def open_server() -> AsyncIterator[int]:
        workers = ThreadPoolExecutor(_MOST_WORKERS, f"replica {replica.id}")
        settings = list({**_OPTIONS, **with_ping_timeout(options)}.items())
        server = grpc.server(workers, interceptors=[interceptor, *interceptors], options=settings)
        add_handlers(server)
        bound = _listen(server, f"{bracketed(bind)}:{port}", credentials)
        server.start()
        try:
            yield bound
            await drain(gate, drain_timeout)
        finally:
            with trio.CancelScope(shield=True):
                await ThreadCall(server.stop(_FLUSH_SECONDS).wait).done.wait()
            workers.shutdown(wait=False)
            answering_pool_of(interceptor).shutdown(wait=False)

    return open_served(source, service, replica, ttl, gate, open_server(), wait_for_source)


async def serve_replica(
    source: Source,
    service: str,
    add_handlers: Callable[[grpc.Server], object],
    *,
    task_status: trio.TaskStatus[ServedReplica] = trio.TASK_STATUS_IGNORED,
    **options: Any,
) -> None:
    """Run :func:`open_replica` until SIGTERM or SIGINT, and return once it has drained.

    It must run on the main thread. With ``nursery.start``, it gives the :class:`ServedReplica`.
    """
    await serve_until_signal(open_replica(source, service, add_handlers, **options), task_status)


def _listen(server: grpc.Server, address: str, credentials: grpc.ServerCredentials | None) -> int:
    try:
        if credentials is None:
            return server.add_insecure_port(address)
        return server.add_secure_port(address, credentials)
    except RuntimeError as error:
        raise OSError(
            f"cannot listen on {address}: the port is in use, the address is not this machine's, "
            "or the credentials are unusable"
        ) from error
