"""A wire as a stream, for tests that go on where HTTP has ended."""

import trio

from trio_longpoll._http.messages.heads import header_lines


class WireStream:
    def __init__(self, wire=None):
        self.wire, self.data, self.reason = wire, b"", None
        self._waiters = []

    def received(self, data):
        self.data += data
        self.wrote()

    def broke(self, reason):
        self.reason = reason
        self.wrote()

    def wrote(self):
        self.wire.reactor.wake(self._waiters)

    ended = wrote

    async def send_all(self, data):
        self.wire.write(data)
        while self.wire.is_backed_up:
            await self.wire.reactor.wait(self._waiters)

    async def receive_some(self):
        await trio.lowlevel.checkpoint()
        while not (self.data or self.wire.has_ended or self.reason):
            await self.wire.reactor.wait(self._waiters)
        data, self.data = self.data, b""
        return data

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wire.close(cleanly=True)


def switch(exchange, protocol):
    """Accept a caller's offer. Use the result with ``with``."""
    exchange.begin(101, header_lines([(b"connection", b"upgrade"), (b"upgrade", protocol)]), None)
    exchange.send()
    stream = WireStream()
    stream.wire, stream.data = exchange.connection.take_over(stream)
    return stream
