"""The router's end."""

import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any, final

import grpc
import trio

from ..._core.arguments import check_count, check_seconds
from ..._http.messages.credentials import hide_password, refuse_plaintext
from ..._routing.replica import Replica
from ..._routing.transport import StreamingConnection
from .._background import Background
from ._channels import Channels
from ._connection import GRPCConnection
from ._health import HealthChecks
from ._internals import with_ping_timeout
from ._messages import MAX_MESSAGE_BYTES, Request
from ._methods import Methods

Options = Mapping[str, Any] | Iterable[tuple[str, Any]]

_match_address = re.compile(r"(?:\[[0-9A-Fa-f:.]+\]|[\w.\-]+):([0-9]{1,5})").fullmatch


@final
class GRPCTransport:
    """Reaches replicas over gRPC, on one grpcio channel each.

    Addresses are ``host:port``. A call takes a :class:`Request` and returns the reply message. A
    stream gives the messages of a server-streaming method, and its ``head`` is the initial
    metadata. The caller's trio deadline is the gRPC deadline, and cancellation reaches the server.

    The status ``UNAVAILABLE`` becomes :exc:`ReplicaUnavailableError`, unless the replica's
    :class:`ReplicaInterceptor` shows that the handler chose it. Every other status is the
    application's, and is raised as the :class:`grpc.RpcError` that it is. Those that stand for an
    HTTP 5xx, such as ``INTERNAL``, also count towards the replica's ejection.

    A channel is replaced when it goes silent, after about two minutes of use, and after a minute
    of none. A replica whose standard health service says ``NOT_SERVING`` is unavailable.

    Args:
        credentials: For TLS, as from :func:`grpc.ssl_channel_credentials`.
        allow_plaintext: Send credentials, such as ``authorization`` metadata, to other machines
            without TLS. Without this, such a call raises :exc:`ValueError`, and nothing is sent.
        connect_timeout: Seconds after which a replica that takes no connection is unavailable.
        max_response_bytes: Past it, a message ends its call with ``RESOURCE_EXHAUSTED``.
        options: grpcio's channel options. They override this transport's, which ignore proxy
            variables and try to reconnect at least twice a second.
            ``grpc.inhibit_health_checking`` makes it ignore the health service.
    """

    def __init__(
        self,
        *,
        credentials: grpc.ChannelCredentials | None = None,
        allow_plaintext: bool = False,
        connect_timeout: float = 5,
        max_response_bytes: int = MAX_MESSAGE_BYTES,
        options: Options = (),
    ) -> None:
        if not isinstance(credentials, grpc.ChannelCredentials | None):
            raise TypeError(
                "credentials must come from grpc.ssl_channel_credentials or its like, "
                f"not be a {type(credentials).__name__}"
            )
        check_seconds(connect_timeout, "connect_timeout")
        check_count(max_response_bytes, "max_response_bytes", 1)
        largest = 2**31 - 1  # Options are C ints.
        self._credentials = credentials
        self._allow_plaintext = allow_plaintext
        self._connect_timeout = connect_timeout
        self._methods = Methods()
        self._options = {
            "grpc.enable_http_proxy": 0,
            # By default, the wait before a reconnect grows to two minutes, and channels to one
            # address share it.
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 400,
            "grpc.dns_min_time_between_resolutions_ms": 1000,
            "grpc.use_local_subchannel_pool": 1,
            # Despite its name, this is the time that one attempt to connect is given.
            "grpc.min_reconnect_backoff_ms": min(max(100, int(connect_timeout * 1000)), largest),
            # A retry policy from DNS could run a request twice.
            "grpc.service_config_disable_resolution": 1,
            "grpc.max_receive_message_length": min(max_response_bytes, largest),
            **with_ping_timeout(dict(options)),
        }

    @asynccontextmanager
    async def connect(
        self, replica: Replica, /
    ) -> AsyncIterator[StreamingConnection[Request, Any, Any]]:
        """Hold a channel to a replica, which connects when it is first used.

        Raises:
            ValueError: The replica's address is not ``host:port``.
        """
        check_address(replica.address)
        check_secret = partial(
            refuse_plaintext,
            host=replica.address.rpartition(":")[0].strip("[]"),
            tls=self._credentials is not None,
            allow_plaintext=self._allow_plaintext,
        )
        await trio.lowlevel.checkpoint()
        channels = Channels(partial(self._open_channel, replica.address), self._connect_timeout)
        try:
            async with Background() as background:
                background.start_soon(channels.watch, name=f"gRPC channels to {replica.id}")
                inhibited = self._options.get("grpc.inhibit_health_checking")
                health = None if inhibited else HealthChecks(channels, background)
                opened = GRPCConnection(replica, channels, health, self._methods, check_secret)
                with closing(opened):
                    yield opened
        finally:
            with trio.CancelScope(shield=True):
                await channels.aclose()

    def _open_channel(self, address: str) -> grpc.Channel:
        target, options = f"dns:///{address}", list(self._options.items())
        if self._credentials is None:
            return grpc.insecure_channel(target, options)
        return grpc.secure_channel(target, self._credentials, options)


def check_address(address: str) -> None:
    match = _match_address(address)
    if not match or not 0 < int(match[1]) < 65536:
        raise ValueError(
            "a gRPC address must be host:port, such as '127.0.0.1:50051' or '[::1]:50051', "
            f"not {hide_password(address)!r}"
        )
