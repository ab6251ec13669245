"""Where sockets come from. Tests put a network in memory in the place of this one."""

import errno
import socket
from contextvars import ContextVar

import trio

from .reactor import Reactor

#: The errors which say that this machine has no room for another socket.
OUT_OF_SOCKETS = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM})

_reactors = trio.lowlevel.RunVar[Reactor]("trio_longpoll.reactor")


class Network:
    """Makes sockets that do not block. Its async methods raise OSError."""

    def reactor(self) -> Reactor:
        try:
            return _reactors.get()
        except LookupError:
            _reactors.set(reactor := Reactor())
            return reactor

    async def connect(self, host: str, port: int) -> socket.socket:
        try:
            stream = await trio.open_tcp_stream(host, port)
        except OSError as error:
            # trio says only that all attempts failed; the reason is in the first of them.
            attempts = error.__cause__
            if isinstance(attempts, ExceptionGroup) and isinstance(attempts.exceptions[0], OSError):
                raise attempts.exceptions[0] from None
            raise
        return _set_up(socket.socket(fileno=stream.socket.detach()))

    async def listen(self, host: str, port: int, send_timeout: float) -> socket.socket:
        """The sockets that it accepts inherit its options, which saves setting them on each."""
        try:
            found = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            both = host == "::" and socket.has_dualstack_ipv6()
            made = socket.create_server(address, family=family, backlog=65535, dualstack_ipv6=both)
        except OSError as error:
            in_use = error.errno == errno.EADDRINUSE
            reason = "the port is in use; pick another, or 0 for any" if in_use else error.strerror
            raise OSError(error.errno, f"cannot listen on {host} port {port}: {reason}") from None
        # Without this, the kernel goes on resending to a peer that has vanished for many minutes.
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            milliseconds = int(min(send_timeout, 86400) * 1000)
            made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        return _set_up(made)


def _set_up(made: socket.socket) -> socket.socket:
    made.setblocking(False)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return made


#: Read once by each pool and server, when it is made.
current_network = ContextVar("trio_longpoll.network", default=Network())  # noqa: B039
