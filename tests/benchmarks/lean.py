"""The client that drives every server: plain sockets and epoll, and the least work that checks."""

import os
import select
import socket
import struct
from contextlib import AbstractContextManager, ExitStack, contextmanager
from time import perf_counter

import httptools

from .processes import PATIENCE, allow_open_files
from .timing import value_of

#: Connections opened before any is waited for: fewer than the smallest common listen backlog.
WAVE = 100


def http_request(method, target, body=b"", headers=""):
    if body:
        headers += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
    return f"{method} {target} HTTP/1.1\r\nhost: 127.0.0.1\r\n{headers}\r\n".encode() + body


def connect(port):
    sock = socket.create_connection(("127.0.0.1", port), PATIENCE)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Closing resets, so that no port is left in TIME_WAIT and repeats cannot run out of them.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return sock


class Caller(AbstractContextManager):
    """A connection for one HTTP request at a time. Any status but 200 raises ConnectionError."""

    def __init__(self, port):
        self.socket = connect(port)
        self._parser = httptools.HttpResponseParser(self)

    def __exit__(self, *_):
        self.socket.close()

    def send(self, request):
        self.body, self._complete = [], False
        self.socket.sendall(request)

    def read_some(self):
        """Return whether the response is now whole."""
        if not (data := self.socket.recv(65536)):
            raise ConnectionError("the server closed the connection")
        self._parser.feed_data(data)
        if self._complete and (status := self._parser.get_status_code()) != 200:
            raise ConnectionError(f"the server answered {status}: {b''.join(self.body)[:300]!r}")
        return self._complete

    def finish(self):
        while not self.read_some():
            pass

    def call(self, request):
        """Return the seconds that it took."""
        start = perf_counter()
        self.send(request)
        self.finish()
        return perf_counter() - start

    def on_body(self, part):
        self.body.append(part)

    def on_message_complete(self):
        self._complete = True


class Crowd:
    """Connections that listen to one key, and one more that publishes it."""

    def __init__(self, dialect, publisher, epoll):
        self._dialect = dialect
        self._publisher = publisher
        self._epoll = epoll
        self._descriptors = []

    def join(self, sockets):
        for sock in sockets:
            self._epoll.register(sock, select.EPOLLIN)
            sock.sendall(self._dialect.listen)
        descriptors = [sock.fileno() for sock in sockets]
        self._descriptors += descriptors
        self._collect(set(descriptors), self._dialect.listening)

    def deliver(self, value):
        """Publish, and return the seconds until the last connection has the whole value."""
        request, wanted = self._dialect.publish("key", value), self._dialect.on_wire(value)
        missing = set(self._descriptors)
        start = perf_counter()
        self._publisher.send(request)
        self._collect(missing, wanted)
        seconds = perf_counter() - start
        if self._dialect.acknowledges:
            self._publisher.finish()
        return seconds

    def answer_heartbeats(self, seconds):
        """Answer each with a blank line, as ``open_client`` does."""
        deadline = perf_counter() + seconds
        while (left := deadline - perf_counter()) > 0:
            for descriptor, _ in self._epoll.poll(left):
                os.read(descriptor, 4096)
                os.write(descriptor, b"\r\n")

    def _collect(self, missing, wanted):
        end, listen_again = self._dialect.end, self._dialect.listen_again
        deadline, partial = perf_counter() + PATIENCE, {}
        while missing:
            if perf_counter() > deadline:
                raise TimeoutError(f"{len(missing)} connections never got {wanted[:20]!r}")
            for descriptor, _ in self._epoll.poll(1):
                if not (data := os.read(descriptor, 4096)):
                    raise ConnectionError(f"the server closed after {partial.get(descriptor)!r}")
                if descriptor not in missing:
                    continue
                data = partial.pop(descriptor, b"") + data
                if (at := data.find(wanted)) < 0 or data.find(end, at) < 0:
                    partial[descriptor] = data
                    continue
                missing.remove(descriptor)
                if listen_again:
                    os.write(descriptor, listen_again(data))


@contextmanager
def open_crowd(port, dialect, count):
    allow_open_files(count)
    with Caller(port) as publisher, select.epoll() as epoll, ExitStack() as sockets:
        crowd = Crowd(dialect, publisher, epoll)
        publisher.send(dialect.greeting)
        crowd.deliver(value_of(0))
        for done in range(0, count, WAVE):
            wave = range(min(WAVE, count - done))
            crowd.join([sockets.enter_context(connect(port)) for _ in wave])
        yield crowd


def write_rate(port, dialect, writers, seconds):
    """Acknowledged publishes a second, from writers that each keep one of their own key going."""
    with select.epoll() as epoll, ExitStack() as stack:
        callers = {}
        for _ in range(writers):
            caller = stack.enter_context(Caller(port))
            callers[caller.socket.fileno()] = caller
            epoll.register(caller.socket, select.EPOLLIN)
        for descriptor, caller in callers.items():
            caller.send(dialect.publish(f"writers/{descriptor}", value_of(0)))
        number = 0
        for span in (seconds / 3, seconds):  # The first is a warm-up.
            first, start = number, perf_counter()
            while number == first or perf_counter() - start < span:
                if not (events := epoll.poll(PATIENCE)):
                    raise TimeoutError("the server acknowledges no publish")
                for descriptor, _ in events:
                    if callers[descriptor].read_some():
                        number += 1
                        request = dialect.publish(f"writers/{descriptor}", value_of(number))
                        callers[descriptor].send(request)
        rate = (number - first) / (perf_counter() - start)
        for caller in callers.values():
            caller.finish()
        return rate
