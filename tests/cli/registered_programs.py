"""Servers for ``register`` to run. ``python registered_programs.py NAME`` runs one on $PORT."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress


def listen():
    return socket.create_server(("127.0.0.1", int(os.environ["PORT"])))


def accept_forever():
    with listen() as listener:
        while True:
            listener.accept()[0].close()


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


def plain(*arguments):
    """Prints its arguments. Exits with 7 at SIGTERM, and with 9 at SIGUSR1."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(9))
    say(os.getpid(), os.getppid(), *arguments)
    accept_forever()


def family(manner):
    """Prints the pids of itself, a child, a grandchild in a session of its own, and an orphan."""

    def fork():
        if os.fork():
            return False
        say(os.getpid())
        return True

    if manner == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    say(os.getpid())
    if fork():
        if fork():
            os.setsid()
        time.sleep(170)
        os._exit(0)
    if not os.fork():
        if fork():
            os.setsid()
            time.sleep(170)
        os._exit(0)
    accept_forever()


def abrupt():
    """Answers /work once a line comes on standard input. SIGTERM ends it in mid-request."""

    def answer(connection):
        with connection:
            if (request := connection.recv(65536)).startswith(b"GET /work"):
                say("working")
                sys.stdin.readline()
            if request:
                connection.sendall(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\ndone")

    with listen() as listener:
        while True:
            threading.Thread(target=answer, args=listener.accept()[:1], daemon=True).start()


def engine():
    """Prints its pid, and answers every request with it."""
    say(os.getpid())
    with listen() as listener:
        while True:
            with suppress(OSError), listener.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n%d" % os.getpid())


def variables():
    """Prints the names of its variables, and ends."""
    say(*os.environ)


def grpc_health():
    """Its service "search" takes each status that comes on standard input."""
    from concurrent.futures import ThreadPoolExecutor

    import grpc
    from grpc_health.v1 import health, health_pb2_grpc

    server, servicer = grpc.server(ThreadPoolExecutor(2)), health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    server.add_insecure_port(f"127.0.0.1:{os.environ['PORT']}")
    server.start()
    for line in sys.stdin:
        servicer.set("search", line.strip())


well = True


async def app(scope, receive, send):
    """For uvicorn. /toggle changes what /health says."""
    global well
    if scope["type"] == "http":
        well ^= scope["path"] == "/toggle"
        status = 503 if scope["path"] == "/health" and not well else 200
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": b"from uvicorn"})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
