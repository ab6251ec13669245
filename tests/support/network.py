"""A network in memory, which a test can cut, stall and refuse. It suits a virtual clock."""

import errno
import itertools
import selectors
from contextlib import contextmanager

import trio

from trio_longpoll._http.sockets.network import current_network
from trio_longpoll._http.sockets.reactor import Reactor

#: What one direction of a connection holds before its sender must wait.
CAPACITY = 256 * 1024


class Waiters:
    """The tasks and the selectors that want to know when a pipe changes."""

    def __init__(self):
        self._lot = trio.lowlevel.ParkingLot()
        self.watchers = {}

    async def park(self):
        await self._lot.park()

    def unpark_all(self):
        self._lot.unpark_all()
        for number, selector in self.watchers.items():
            selector.look_at(number)


class Pipe:
    """One direction of a connection."""

    def __init__(self):
        self.data = bytearray()
        self.ended = False
        self.broken = False
        self.stalled = False
        #: If set, called with the bytes being sent; returns those to deliver.
        self.tap = None
        self.total = 0
        self.lot = Waiters()


class MemoryLink(trio.abc.HalfCloseableStream):
    """One end of a connection: a socket to the package, and a stream to a test."""

    def __init__(self, incoming, outgoing, network):
        self.network, self.number = network, next(network.numbers)
        network.sockets[self.number] = self
        self.lots = incoming.lot, outgoing.lot
        self.incoming = incoming
        self.outgoing = outgoing
        self.closed = False

    def send_nowait(self, data):
        pipe = self.outgoing
        if self.closed:
            raise trio.ClosedResourceError
        if pipe.broken and not pipe.stalled:
            raise trio.BrokenResourceError("connection reset")
        taken = bytes(data[: max(0, CAPACITY - len(pipe.data))])
        pipe.total += len(taken)
        pipe.data += pipe.tap(taken) if pipe.tap else taken
        pipe.lot.unpark_all()
        return len(taken)

    def has_room(self):
        pipe = self.outgoing
        return len(pipe.data) < CAPACITY or (pipe.broken and not pipe.stalled)

    async def wait_send_all_might_not_block(self):
        await trio.lowlevel.checkpoint()
        while not self.closed and not self.has_room():
            await self.outgoing.lot.park()
        if self.closed:
            raise trio.ClosedResourceError

    async def send_eof(self):
        await trio.lowlevel.checkpoint()
        self.outgoing.ended = True
        self.outgoing.lot.unpark_all()

    async def wait_readable(self):
        await trio.lowlevel.checkpoint()
        while not self.closed and self.is_quiet():
            await self.incoming.lot.park()
        if self.closed:
            raise trio.ClosedResourceError

    def receive_nowait(self, max_bytes=None):
        pipe = self.incoming
        if self.closed:
            raise trio.ClosedResourceError
        if self.is_quiet():
            return None
        if not pipe.data and pipe.broken:
            raise trio.BrokenResourceError("connection reset")
        data = bytes(pipe.data[: max_bytes or 65536])
        del pipe.data[: len(data)]
        pipe.lot.unpark_all()
        return data

    def is_quiet(self):
        pipe = self.incoming
        return pipe.stalled or not (pipe.data or pipe.ended or pipe.broken)

    def has_ended(self):
        pipe = self.incoming
        return not pipe.stalled and (pipe.ended or pipe.broken)

    def is_broken(self):
        return self.outgoing.broken and not self.outgoing.stalled

    def close(self):
        self.closed = self.outgoing.ended = self.incoming.broken = True
        self.outgoing.lot.unpark_all()
        self.incoming.lot.unpark_all()
        self.network.sockets.pop(self.number, None)

    async def aclose(self):
        self.close()
        await trio.lowlevel.checkpoint()

    async def send_all(self, data):
        await trio.lowlevel.checkpoint()
        rest = memoryview(data)
        while rest := rest[self.send_nowait(rest) :]:
            await self.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes=None):
        await self.wait_readable()
        return self.receive_nowait(max_bytes)

    # As a socket

    def fileno(self):
        return self.number

    def send(self, data):
        try:
            if not (sent := self.send_nowait(data)) and data:
                raise BlockingIOError
        except trio.BrokenResourceError:
            raise ConnectionResetError(errno.ECONNRESET, "connection reset") from None
        return sent

    def recv(self, size, flags=0):
        if self.is_quiet():
            raise BlockingIOError
        if not self.incoming.data and self.incoming.broken:
            raise ConnectionResetError(errno.ECONNRESET, "connection reset")
        return bytes(self.incoming.data[:size]) if flags else self.receive_nowait(size)

    def shutdown(self, how):
        self.outgoing.ended = True
        self.outgoing.lot.unpark_all()

    def getsockopt(self, level, option):
        return self.is_broken()

    def setsockopt(self, *_):
        pass

    reset = close
    setblocking = getpeername = setsockopt

    def readiness(self):
        return (
            selectors.EVENT_READ * (not self.is_quiet()) | selectors.EVENT_WRITE * self.has_room()
        )


class MemorySelector:
    """Like the system's, it reports a socket for as long as it is ready."""

    network = None
    has_hung_up = staticmethod(MemoryLink.has_ended)

    def __init__(self):
        self._keys, self._changed = {}, {}
        self._lot = trio.lowlevel.ParkingLot()

    def fileno(self):
        """Its having this says that it can be waited for."""

    def register(self, number, events):
        socket = self.network.sockets[number]
        self._keys[number] = selectors.SelectorKey(socket, number, events, None)
        for lot in socket.lots:
            lot.watchers[number] = self
        self.look_at(number)

    modify = register

    def unregister(self, number):
        for lot in self._keys.pop(number).fileobj.lots:
            del lot.watchers[number]

    def look_at(self, number):
        if self._events(number):
            self._changed[number] = None
            self._lot.unpark_all()

    def _events(self, number):
        key = self._keys.get(number)
        return key and key.events & key.fileobj.readiness()

    def ready(self, timeout=0, most=None):
        self._changed = {number: None for number in self._changed if self._events(number)}
        return [(number, self._events(number)) for number in self._changed]

    async def wait(self):
        if self.ready():
            await trio.lowlevel.checkpoint()
        else:
            await self._lot.park()

    def close(self):
        pass


class Connection:
    """Both ends of a connection, as the network sees it."""

    def __init__(self, port, network):
        self.port = port
        self.opened_at = trio.current_time()
        self.up, self.down = Pipe(), Pipe()
        self.client = MemoryLink(self.down, self.up, network)
        self.server = MemoryLink(self.up, self.down, network)

    def cut(self):
        """Reset it. What was sent before still arrives."""
        for pipe in (self.up, self.down):
            pipe.broken = True
            pipe.stalled = False
            pipe.lot.unpark_all()

    def stall(self, stalled=True):
        """Let nothing through, not even a close."""
        for pipe in (self.up, self.down):
            pipe.stalled = stalled
            pipe.lot.unpark_all()


class MemoryAcceptor:
    def __init__(self, network, address):
        self.address = address
        self.network = network
        self.number = next(network.numbers)
        network.sockets[self.number] = self
        self.lots, self.waiting = [Waiters()], []

    def fileno(self):
        return self.number

    def getsockname(self):
        return self.address

    def readiness(self):
        return selectors.EVENT_READ * bool(self.waiting)

    def accept(self):
        if not self.waiting:
            raise BlockingIOError
        return self.waiting.pop(0), ("127.0.0.1", 50000)

    async def next(self):
        """For a test that plays the server."""
        await trio.lowlevel.checkpoint()
        while not self.waiting:
            await self.lots[0].park()
        return self.waiting.pop(0)

    def close(self):
        del self.network.acceptors[self.address[1]], self.network.sockets[self.number]
        while self.waiting:
            self.waiting.pop().close()


class MemoryNetwork:
    """Servers are told apart by port alone."""

    def __init__(self):
        self.acceptors, self.sockets, self.numbers = {}, {}, itertools.count()
        self._reactor = None
        #: (time, port) of every attempt to connect.
        self.attempts = []
        #: Ports that refuse connections although a server listens.
        self.refusing = set()
        #: If set, called with each new Connection.
        self.on_connect = None
        self._connections = []
        self._next_port = 40000

    def connections(self, port=None):
        """Those that either end still has open."""
        self._connections = [
            each for each in self._connections if not (each.client.closed and each.server.closed)
        ]
        return [each for each in self._connections if port in (None, each.port)]

    def cut(self, port=None):
        for connection in self.connections(port):
            connection.cut()

    async def connect(self, host, port):
        await trio.lowlevel.checkpoint()
        self.attempts.append((trio.current_time(), port))
        if port not in self.acceptors or port in self.refusing:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        connection = Connection(port, self)
        self._connections.append(connection)
        if self.on_connect:
            self.on_connect(connection)
        self.acceptors[port].waiting.append(connection.server)
        self.acceptors[port].lots[0].unpark_all()
        return connection.client

    async def listen(self, host, port, send_timeout=None):
        await trio.lowlevel.checkpoint()
        if not port:
            port = self._next_port = self._next_port + 1
        if port in self.acceptors:
            raise OSError(errno.EADDRINUSE, "the port is in use")
        self.acceptors[port] = MemoryAcceptor(self, (host, port))
        return self.acceptors[port]

    def reactor(self):
        self._reactor = self._reactor or Reactor(
            type("Selector", (MemorySelector,), {"network": self})
        )
        return self._reactor

    @contextmanager
    def installed(self):
        """Clients, servers and transports made within the block use this network."""
        token = current_network.set(self)
        try:
            yield self
        finally:
            current_network.reset(token)
