"""The messages of a server-streaming call."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
import trio

from ._bridge import ThreadCall
from ._channels import Channel
from ._messages import Metadata, Request, decode


def read_message(call: Any) -> bytes | None:
    """Block until the call's next message, or return ``None`` if it has ended, however it did."""
    try:
        return next(call, None)
    except grpc.RpcError:
        return None


class Messages(trio.abc.ReceiveChannel[Any]):
    """A stream's messages. Each is read from grpcio only when the caller asks for it.

    grpcio's only way to read one blocks, so a stream has a thread for as long as it is waited on.
    """

    head: Metadata = ()

    def __init__(
        self,
        channel: Channel,
        request: Request,
        call: Any,
        check_status: Callable[[Channel, Any], Awaitable[object]],
    ) -> None:
        self._channel = channel
        self._check_status = check_status
        self._request = request
        self._call = call
        self._reading: ThreadCall[Any] | None = None
        self._next: bytes | None = None
        self._ended = False
        self._closed = False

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
