"""The router's end: calls and streams to a replica, and what their statuses mean."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial
from typing import Any, final

import attrs
import grpc
import trio

from ..._core.arguments import check_count, check_seconds
from ..._core.tasks.guard import Guard
from ..._http.messages.credentials import hide_password, is_secret_name, refuse_plaintext
from ..._routing.errors import ReplicaUnavailableError
from ..._routing.replica import Replica
from ..._routing.transport import Reply, StreamingConnection
from .._background import in_background
from .._deadlines import deadline_is_for_opening
from .._protocol import REPORT, TOKEN, Report, new_token, read_report
from ._channels import ENDS_BY_DEADLINE, Channel, Channels, ThreadCall
from ._health import HealthChecks
from ._messages import (
    MAX_MESSAGE_BYTES,
    PROBE_METHOD,
    Metadata,
    Request,
    decode,
    is_declared_streaming,
)

Options = Mapping[str, Any] | Iterable[tuple[str, Any]]

#: How long a probe that found no connection waits for the next attempt to make one.
RECONNECT_SECONDS = 0.5

#: gRPC has a clock of its own, so its deadline may come this much before trio's.
CLOCK_SLACK_SECONDS = 0.1

#: The statuses that ``google.rpc.Code`` maps to an HTTP 5xx, other than DEADLINE_EXCEEDED.
_SERVER_FAULTS = (
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.UNIMPLEMENTED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DATA_LOSS,
)

#: A burst of first calls makes at most this many trials. The rest are made as unary calls.
MOST_TRIALS = 32

#: Callers may make up method names, so only this many are remembered.
MOST_METHODS = 4096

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
            **with_ping_timeout(options),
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
        health = HealthChecks(channels, not self._options.get("grpc.inhibit_health_checking"))
        name = f"replica {replica.id!r} at {replica.address}"
        connection = GRPCConnection(name, channels, health, self._methods, check_secret)
        async with (
            aclosing(channels),
            in_background(channels.watch, f"gRPC channels to {replica.id}"),
            in_background(health.watch, f"gRPC health of {replica.id}"),
        ):
            with closing(connection):
                yield connection

    def _open_channel(self, address: str) -> grpc.Channel:
        target, options = f"dns:///{address}", list(self._options.items())
        if self._credentials is None:
            return grpc.insecure_channel(target, options)
        return grpc.secure_channel(target, self._credentials, options)


class Methods:
    """Tells unary methods from streaming ones, which look the same on the wire.

    grpcio's unary call reads one message and then waits for the status. If the method sends a
    second message, the status stays behind it for ever. Reading on would reveal the mistake, but
    takes a thread. So a method is read that way, in a *trial*, until it shows itself to be unary.
    """

    def __init__(self) -> None:
        self._streams: dict[str, bool] = {}
        self._trials = 0

    def needs_trial(self, request: Request) -> bool:
        return self._streams.get(request.method, self._trials < MOST_TRIALS)

    async def read_two(self, call: Any) -> tuple[bytes | None, bytes | None]:
        reading = ThreadCall(lambda: (read_message(call), read_message(call)))
        self._trials += 1
        try:
            await reading.done.wait()
        finally:
            self._trials -= 1
        return reading.result()

    def learn(self, request: Request, streams: bool) -> None:
        """A method that has streamed once may do so again, however often it answers with one."""
        if len(self._streams) >= MOST_METHODS:
            self._streams.clear()
        self._streams[request.method] = streams or self._streams.get(request.method, False)


@attrs.define(eq=False)
class GRPCConnection:
    """Makes calls to one replica, and turns their statuses into replies and errors."""

    _name: str
    _channels: Channels
    _health: HealthChecks
    _methods: Methods
    _check_secret: Callable[[str], None]
    _token: str = attrs.Factory(new_token)
    _guard: Guard = attrs.Factory(lambda: Guard("gRPC connection"))
    #: Whether a report has said that the replica is contended. A stream's report comes only as it
    #: ends, too late for its own reply, so this is passed on with the next reply.
    _contended: bool = False

    def close(self) -> None:
        self._guard.closed = True

    async def call(self, request: Request, /) -> Reply[Any]:
        encoded, metadata = self._encode(request)
        await self._check_serving()
        with self._channels.use() as channel:
            if is_trial := self._methods.needs_trial(request):
                with channel.streaming(request.method, encoded, metadata, _time_left()) as call:
                    message, second = await self._methods.read_two(call)
                    channel.note_status(call.code() if second is None else grpc.StatusCode.OK)
                if second is not None:
                    self._methods.learn(request, streams=True)
                    raise self._not_unary(request, "more than one message")
            else:
                call = await channel.unary(request.method, encoded, metadata, _time_left())
            queue_length = await self._check_status(channel, call)
        if is_trial:
            self._methods.learn(request, streams=message is None or is_declared_streaming(request))
        else:
            message = call.result()
        if message is None:
            raise self._not_unary(request, "no message")
        return self._reply(decode(request, message), queue_length)

    async def probe(self) -> int | None:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._guard.check()
        with self._channels.use() as channel:
            ask = partial(channel.unary, PROBE_METHOD, b"", ((TOKEN, self._token),))
            call = await ask()
            if channel.never_sent(call):
                self._guard.check()
                # Between attempts to reconnect, gRPC fails calls at once. Wait for the next one.
                again = await ask(RECONNECT_SECONDS, wait_for_ready=True)
                if again.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
                    call = again
            try:
                queue_length = await self._check_status(channel, call)
            except grpc.RpcError:
                queue_length = None  # Even UNIMPLEMENTED shows that the server is alive.
        await self._check_serving()
        return queue_length

    @asynccontextmanager
    async def stream(
        self, request: Request, /
    ) -> AsyncIterator[Reply[trio.abc.ReceiveChannel[Any]]]:
        encoded, metadata = self._encode(request)
        await self._check_serving()
        seconds = None if deadline_is_for_opening.get() else _time_left()
        with (
            self._channels.use() as channel,
            channel.streaming(request.method, encoded, metadata, seconds) as call,
        ):
            messages = Messages(channel, request, call, self._check_status)
            try:
                head = await messages.open()
                if (report := self._find_report(head)) is not None:
                    report.raise_if_refused()
                messages.head = tuple((key, value) for key, value in head if key != REPORT)
                yield self._reply(messages, None)
            finally:
                await messages.close()

    def is_overload(self, error: Exception) -> bool:
        """Whether an error of a call or a stream says that there are too many, as HTTP 429 does."""
        return isinstance(error, grpc.Call) and error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED

    def status_of(self, error: Exception) -> str | None:
        return error.code().name if isinstance(error, grpc.Call) else None

    def is_fault(self, error: Exception) -> bool:
        """Whether an error of a call or a stream counts against the replica, as HTTP 5xx does."""
        if not isinstance(error, grpc.Call):
            return False
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            # A caller that has put its deadline off gets this when the one that was sent passes.
            seconds = error.time_remaining()
            return seconds is None or seconds >= CLOCK_SLACK_SECONDS
        return error.code() in _SERVER_FAULTS

    def _encode(self, request: Request) -> tuple[bytes, Metadata]:
        if not isinstance(request, Request):
            raise TypeError(
                "GRPCTransport takes a trio_longpoll.transports.grpc.Request(method, message), "
                f"not {type(request).__module__}.{type(request).__name__}"
            )
        for name, _ in request.metadata:
            if is_secret_name(name):
                self._check_secret(f"the metadata {name!r}")
        message = request.message
        encoded = message if isinstance(message, bytes) else bytes(message.SerializeToString())
        return encoded, ((TOKEN, self._token), *request.metadata)

    def _reply(self, value: Any, queue_length: int | None) -> Reply[Any]:
        contended, self._contended = self._contended, False
        return Reply(value, queue_length, False, contended)

    def _not_unary(self, request: Request, what: str) -> ValueError:
        return ValueError(
            f"{self._name} answered {request.method} with {what}; "
            "if the method streams, use the router's stream"
        )

    async def _check_serving(self) -> None:
        """Raise unless a request may be sent now."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self._guard.check()
        serving = await self._health.is_serving()
        self._guard.check()  # The connection may have closed during a wait for the answer.
        if not serving:
            message = f"{self._name} is unavailable: its health service says NOT_SERVING"
            raise ReplicaUnavailableError(message, maybe_ran=False)

    async def _check_status(self, channel: Channel, call: Any) -> int | None:
        """Raise what a finished call's status stands for, or return the reported queue length."""
        code = call.code()
        report = self._find_report(call.trailing_metadata())
        self._contended |= report is not None and report.contended
        if code is grpc.StatusCode.OK:
            return None if report is None else report.queue_length
        self._guard.check()  # Closing the channel has cancelled the call.
        if report is not None:
            report.raise_if_refused()
        elif code is grpc.StatusCode.UNAVAILABLE:
            message = f"{self._name} is unavailable: {call.details()}"
            raise ReplicaUnavailableError(message, maybe_ran=not channel.never_sent(call)) from call
        # The caller's deadline must end the call as a cancellation, whichever side saw it first.
        seconds = _time_left()
        if code in ENDS_BY_DEADLINE and seconds is not None and seconds < CLOCK_SLACK_SECONDS:
            await trio.sleep(seconds + 0.001)
        raise call

    def _find_report(self, metadata: Metadata | None) -> Report | None:
        for key, value in metadata or ():
            if key == REPORT and (report := read_report(str(value), self._token)):
                return report
        return None


@attrs.define(eq=False)
class Messages(trio.abc.ReceiveChannel[Any]):
    """A stream's messages. Each is read from grpcio only when the caller asks for it.

    grpcio's only way to read one blocks, so a stream has a thread for as long as it is waited on.
    """

    _channel: Channel
    _request: Request
    _call: Any
    _check_status: Callable[[Channel, Any], Awaitable[object]]
    head: Metadata = ()
    _reading: ThreadCall[Any] | None = None
    _next: bytes | None = None
    _ended: bool = False
    _closed: bool = False

    async def open(self) -> Metadata:
        """Wait until the replica has accepted the call, and return the initial metadata."""
        self._reading = reading = ThreadCall(self._call.initial_metadata)
        await reading.done.wait()
        self._reading = None
        if head := reading.result():
            self._channel.note_status(grpc.StatusCode.OK)
            return tuple(head)
        # grpcio gives empty metadata for a call that has failed too. What follows tells which.
        await self._fetch()
        return ()

    async def receive(self) -> Any:
        await trio.lowlevel.checkpoint()
        await self._fetch()
        if (message := self._next) is None:
            raise trio.EndOfChannel
        self._next = None
        return decode(self._request, message)

    async def _fetch(self) -> None:
        while self._next is None and not self._ended and not self._closed:
            reading = self._reading = self._reading or ThreadCall(partial(read_message, self._call))
            await reading.done.wait()
            if self._reading is reading:  # Else another task has taken it.
                self._reading = None
                self._next = reading.result()
                self._ended = self._next is None
                self._channel.note_status(self._call.code() if self._ended else grpc.StatusCode.OK)
        if self._closed:
            raise trio.ClosedResourceError("this stream is closed")
        if self._ended:
            await self._check_status(self._channel, self._call)

    async def close(self) -> None:
        self._closed = True
        self._call.cancel()
        if self._reading is not None:
            with trio.CancelScope(shield=True):
                await self._reading.done.wait()

    async def aclose(self) -> None:
        await self.close()
        await trio.lowlevel.checkpoint()


def read_message(call: Any) -> bytes | None:
    """Block until the call's next message, or return ``None`` if it has ended, however it did."""
    try:
        return next(call, None)
    except grpc.RpcError:
        return None


def _time_left() -> float | None:
    seconds = trio.current_effective_deadline() - trio.current_time()
    return max(0, seconds) if seconds < 1e8 else None  # gRPC's timeouts have eight digits.


def with_ping_timeout(given: Options) -> dict[str, Any]:
    """Make ``grpc.keepalive_timeout_ms`` do what gRPC's documents say that it does.

    grpcio waits for a ping's answer by another option, of a minute, which its keepalive guide does
    not name. If that option goes away, it is ignored.
    """
    options = dict(given)
    if (timeout := options.get("grpc.keepalive_timeout_ms")) is None:
        return options
    return {"grpc.http2.ping_timeout_ms": timeout, **options}


def check_address(address: str) -> None:
    match = _match_address(address)
    if not match or not 0 < int(match[1]) < 65536:
        raise ValueError(
            "a gRPC address must be host:port, such as '127.0.0.1:50051' or '[::1]:50051', "
            f"not {hide_password(address)!r}"
        )
