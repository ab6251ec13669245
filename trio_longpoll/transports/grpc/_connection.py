"""Calls to one replica, and what their statuses mean."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc
import trio

from ..._core.tasks.guard import Guard
from ..._http.messages.credentials import is_secret_name
from ..._routing.errors import ReplicaUnavailableError
from ..._routing.replica import Replica
from ..._routing.transport import Reply
from .._deadlines import deadline_is_for_opening
from .._reports import REPORT, TOKEN, Report, new_token, read_report
from ._bridge import ThreadCall
from ._channels import ENDS_BY_DEADLINE, Channel, Channels
from ._health import HealthChecks
from ._messages import PROBE_METHOD, Metadata, Request, decode, encode
from ._methods import Methods
from ._stream import Messages, read_message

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


class GRPCConnection:
    """Makes calls to one replica, and turns their statuses into replies and errors."""

    def __init__(
        self,
        replica: Replica,
        channels: Channels,
        health: HealthChecks | None,
        methods: Methods,
        check_secret: Callable[[str], None],
    ) -> None:
        self._name = f"replica {replica.id!r} at {replica.address}"
        self._channels = channels
        self._health = health
        self._methods = methods
        self._check_secret = check_secret
        self._token = new_token()
        self._metadata = ((TOKEN, self._token),)
        self._guard = Guard("gRPC connection")
        #: Whether a report has said that the replica is contended. A stream's report comes only
        #: as it ends, too late for its own reply, so this is passed on with the next reply.
        self._contended = False

    def close(self) -> None:
        self._guard.closed = True

    async def call(self, request: Request, /) -> Reply[Any]:
        encoded, metadata = encode(request), self._metadata_of(request)
        await self._check_serving()
        with self._channels.use() as channel:
            if self._methods.needs_trial(request):
                return await self._call_as_stream(channel, request, encoded, metadata)
            call = await channel.unary(request.method, encoded, metadata, _time_left())
            queue_length = await self._check_status(channel, call)
        if (message := call.result()) is None:
            raise self._not_unary(request, "no message")
        return self._reply(decode(request, message), queue_length)

    async def probe(self) -> int | None:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._guard.check()
        with self._channels.use() as channel:
            call = await channel.unary(PROBE_METHOD, b"", self._metadata)
            if channel.never_sent(call):
                self._guard.check()
                # Between attempts to reconnect, gRPC fails calls at once. Wait for the next one.
                again = await channel.unary(
                    PROBE_METHOD, b"", self._metadata, RECONNECT_SECONDS, wait_for_ready=True
                )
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
        encoded, metadata = encode(request), self._metadata_of(request)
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

    async def _call_as_stream(
        self, channel: Channel, request: Request, encoded: bytes, metadata: Metadata
    ) -> Reply[Any]:
        """Make a call whose method may turn out to stream, reading up to two messages."""
        with (
            self._methods.trial(),
            channel.streaming(request.method, encoded, metadata, _time_left()) as call,
        ):
            reading = ThreadCall(lambda: (read_message(call), read_message(call)))
            await reading.done.wait()
            first, second = reading.result()
            channel.note_status(call.code() if second is None else grpc.StatusCode.OK)
        if second is not None:
            self._methods.learn(request, 2)
            raise self._not_unary(request, "more than one message")
        queue_length = await self._check_status(channel, call)
        if first is None:
            self._methods.learn(request, 0)
            raise self._not_unary(request, "no message")
        self._methods.learn(request, 1)
        return self._reply(decode(request, first), queue_length)

    def _metadata_of(self, request: Request) -> Metadata:
        for name, _ in request.metadata:
            if is_secret_name(name):
                self._check_secret(f"the metadata {name!r}")
        return self._metadata + request.metadata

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
        serving = self._health is None or await self._health.is_serving()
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


def _time_left() -> float | None:
    seconds = trio.current_effective_deadline() - trio.current_time()
    return max(0, seconds) if seconds < 1e8 else None  # gRPC's timeouts have eight digits.
