"""A network in memory, which a test can cut, stall and refuse. It suits a virtual clock."""

import errno
from contextlib import contextmanager

import trio

from trio_longpoll._http.links import Link
from trio_longpoll._http.network import current_network

#: What one direction of a connection holds before its sender must wait.
CAPACITY = 256 * 1024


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
        self.lot = trio.lowlevel.ParkingLot()


class MemoryLink(Link):
    def __init__(self, incoming, outgoing):
        self.incoming = incoming
        self.outgoing = outgoing
        self.closed = False

    def send_nowait(self, data):
        pipe = self.outgoing
        if self.closed:
            raise trio.ClosedResourceError
        if pipe.broken and not pipe.stalled:
            raise trio.BrokenResourceError("connection reset")
        taken = bytes(data[: CAPACITY - len(pipe.data)])
        pipe.total += len(taken)
        pipe.data += pipe.tap(taken) if pipe.tap else taken
        pipe.lot.unpark_all()
        return len(taken)

    async def send_all(self, data):
        await trio.lowlevel.checkpoint()
        rest = memoryview(data)
        while rest := rest[self.send_nowait(rest) :]:
            await self.outgoing.lot.park()

    async def wait_send_all_might_not_block(self):
        await trio.lowlevel.checkpoint()

    async def send_eof(self):
        await trio.lowlevel.checkpoint()
        self.outgoing.ended = True
        self.outgoing.lot.unpark_all()

    async def receive_some(self, max_bytes=None):
        await trio.lowlevel.checkpoint()
        pipe = self.incoming
        while not self.closed and self.is_quiet():
            await pipe.lot.park()
        if self.closed:
            raise trio.ClosedResourceError
        if not pipe.data and pipe.broken:
            raise trio.BrokenResourceError("connection reset")
        data = bytes(pipe.data[: max_bytes or 65536])
        del pipe.data[: len(data)]
        pipe.lot.unpark_all()
        return data

    def is_quiet(self):
        pipe = self.incoming
        return pipe.stalled or not (pipe.data or pipe.ended or pipe.broken)

    def close(self):
        self.closed = self.outgoing.ended = self.incoming.broken = True
        self.outgoing.lot.unpark_all()
        self.incoming.lot.unpark_all()


class Connection:
    """Both ends of a connection, as the network sees it."""

    def __init__(self, port):
        self.port = port
        self.opened_at = trio.current_time()
        self.up, self.down = Pipe(), Pipe()
        self.client = MemoryLink(self.down, self.up)
        self.server = MemoryLink(self.up, self.down)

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
        self.send, self.receive = trio.open_memory_channel(float("inf"))

    async def accept(self):
        return await self.receive.receive()

    def close(self):
        if self.network.acceptors.get(self.address[1]) is self:
            del self.network.acceptors[self.address[1]]
            while self.receive.statistics().current_buffer_used:
                self.receive.receive_nowait().close()
            self.receive.close()


class MemoryNetwork:
    """Servers are told apart by port alone."""

    def __init__(self):
        self.acceptors = {}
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
        connection = Connection(port)
        self._connections.append(connection)
        if self.on_connect:
            self.on_connect(connection)
        self.acceptors[port].send.send_nowait(connection.server)
        return connection.client

    async def listen(self, host, port):
        await trio.lowlevel.checkpoint()
        if not port:
            port = self._next_port = self._next_port + 1
        if port in self.acceptors:
            raise OSError(errno.EADDRINUSE, "the port is in use")
        self.acceptors[port] = MemoryAcceptor(self, (host, port))
        return self.acceptors[port]

    @contextmanager
    def installed(self):
        """Clients, servers and transports made within the block use this network."""
        token = current_network.set(self)
        try:
            yield self
        finally:
            current_network.reset(token)
