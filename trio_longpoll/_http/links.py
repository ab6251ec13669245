"""Byte streams, with the three synchronous calls that HTTP connections want beyond trio's."""

import socket
import ssl
from abc import abstractmethod
from contextlib import suppress

import trio

RECEIVE_SIZE = 65536

Bytes = bytes | bytearray | memoryview


class Link(trio.abc.HalfCloseableStream):
    __slots__ = ()

    @abstractmethod
    def send_nowait(self, data: Bytes) -> int:
        """Send what can go at once, maybe nothing, and return its length."""

    @abstractmethod
    async def receive_some(self, max_bytes: int | None = None) -> bytes: ...

    @abstractmethod
    def is_quiet(self) -> bool:
        """Whether there is nothing to read, not even the end of the stream."""

    @abstractmethod
    def close(self) -> None: ...

    def peer(self) -> tuple[str, int] | None:
        """The other end's address, if it can be told."""
        return None

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()


class SocketLink(Link):
    """A TCP connection. Unlike trio's SocketStream, it can write without a turn of the scheduler,
    and it waits before it reads, which saves a failed system call on each message."""

    __slots__ = ("_socket",)

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        connected.setblocking(False)
        with suppress(OSError):  # The peer may be gone already; the first read will say so.
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def limit_unacknowledged_time(self, seconds: float) -> None:
        """Have the kernel fail the connection if the peer takes nothing for this long."""
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            with suppress(OSError):
                milliseconds = int(min(seconds, 86400) * 1000)
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    def send_nowait(self, data: Bytes) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            self._check_open()
            raise trio.BrokenResourceError(str(error)) from error

    async def send_all(self, data: Bytes) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        rest = memoryview(data)
        while rest := rest[self.send_nowait(rest) :]:
            await self.wait_send_all_might_not_block()
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def wait_send_all_might_not_block(self) -> None:
        self._check_open()
        await trio.lowlevel.wait_writable(self._socket)

    async def send_eof(self) -> None:
        await trio.lowlevel.checkpoint()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        while True:
            self._check_open()
            await trio.lowlevel.wait_readable(self._socket)
            try:
                return self._socket.recv(max_bytes or RECEIVE_SIZE)
            except BlockingIOError:
                continue
            except OSError as error:
                self._check_open()
                raise trio.BrokenResourceError(str(error)) from error

    def is_quiet(self) -> bool:
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def close(self) -> None:
        if self._socket.fileno() != -1:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()

    def peer(self) -> tuple[str, int] | None:
        try:
            host, port, *_ = self._socket.getpeername()
        except OSError:
            return None
        return host, port

    def _check_open(self) -> None:
        if self._socket.fileno() == -1:
            raise trio.ClosedResourceError("the connection is closed")


class TLSLink(Link):
    """TLS over another link: its client's end if given a host name, else its server's."""

    __slots__ = ("_inner", "_stream")

    def __init__(self, inner: Link, context: ssl.SSLContext, hostname: str | None = None) -> None:
        self._inner = inner
        self._stream = trio.SSLStream(
            inner,
            context,
            server_hostname=hostname,
            server_side=hostname is None,
            https_compatible=True,
        )

    async def handshake(self) -> None:
        await self._stream.do_handshake()

    def send_nowait(self, data: Bytes) -> int:
        return 0

    async def send_all(self, data: Bytes) -> None:
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def send_eof(self) -> None:
        await self._inner.send_eof()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return bytes(await self._stream.receive_some(max_bytes or RECEIVE_SIZE))

    def is_quiet(self) -> bool:
        return self._inner.is_quiet()

    def close(self) -> None:
        self._inner.close()

    def peer(self) -> tuple[str, int] | None:
        return self._inner.peer()
