"""The ways to ask a server whether it is well: a TCP connect, an HTTP GET, or gRPC health.

Each check makes a new connection, since a server that takes no new ones is of no use to a router.
"""

import logging
import ssl
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote, urlsplit

import attrs
import trio

from ..._core.tasks.backoff import Backoff
from ..._http.messages.credentials import hide_password
from ..._http.messages.endpoint import Endpoint
from ..._http.pool import ConnectionFailedError, Pool, describe
from ..connecting import client_context

logger = logging.getLogger("trio_longpoll.register")

#: Returns None if the server is well, and otherwise what is wrong. Its caller limits its time.
Check = Callable[[], Awaitable[str | None]]

#: A server that is starting fails its check, which is worth a warning only after this long.
QUIET_START_SECONDS = 5.0
_BODY_SECONDS = 0.5

_HEALTH_METHOD = "/grpc.health.v1.Health/Check"

#: The reply's one field, as protobuf encodes it, which saves users from needing protobuf.
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"


@attrs.frozen
class Checker:
    """A check, and how to repeat it."""

    check: Check
    interval: float
    timeout: float
    #: How many checks in a row must fail before the server counts as sick.
    failures: int

    async def wait_until_well(self) -> None:
        backoff = Backoff(self.interval / 20, self.interval)
        warn_at, warned_of = trio.current_time() + QUIET_START_SECONDS, None
        while (trouble := await self._ask()) is not None:
            if trouble != warned_of and trio.current_time() >= warn_at:
                logger.warning("waiting for the check to pass: %s", warned_of := trouble)
            await trio.sleep(backoff.next_delay())

    async def wait_until_sick(self) -> str:
        """Return what the last check found."""
        failures = 0
        while True:
            await trio.sleep(self.interval)
            trouble = await self._ask()
            failures = 0 if trouble is None else failures + 1
            if trouble is not None and failures >= self.failures:
                return trouble

    async def _ask(self) -> str | None:
        with trio.move_on_after(self.timeout):
            return await self.check()
        return f"no answer in {self.timeout:g} s"


def parse_check(check: str | None, address: str, authority: str | None) -> Check:
    """The check that ``--check`` names. ``authority`` is the file of ``--check-tls-ca``."""
    context = client_context(authority, None, None, "--check-tls")
    if check is None and "://" in address:
        return partial(_check_any_answer, endpoint_of(address), context)
    if check is None or check == "tcp":
        return partial(_check_tcp, endpoint_of(address))
    kind, _, service = check.partition(":")
    if check.startswith("/"):
        return partial(_check_http, endpoint_of(address), _as_target(check), context)
    if kind in ("http", "https"):
        url = urlsplit(check)
        target = _as_target((url.path or "/") + (url.query and f"?{url.query}"))
        return partial(_check_http, Endpoint.parse(f"{kind}://{url.netloc}"), target, context)
    if kind in ("grpc", "grpcs") and not service.startswith("/"):
        if find_spec("grpc") is None:
            raise ValueError(f"--check {kind} needs grpcio: pip install 'trio-longpoll[grpc]'")
        roots = None if authority is None else Path(authority).read_bytes()
        tls = kind == "grpcs" or roots is not None
        return partial(_check_grpc, endpoint_of(address), service, tls, roots)
    raise ValueError(
        "--check must be a path such as /health, a URL, grpc, grpc:SERVICE or tcp, "
        f"not {hide_password(check)!r}"
    )


def endpoint_of(address: str) -> Endpoint:
    if "://" in address:
        return Endpoint.parse(address)
    if not address.rpartition(":")[2].isdigit():
        raise ValueError(
            "the address must be a URL, such as http://10.0.0.5:8000, or host:port, "
            f"not {hide_password(address)!r}"
        )
    return Endpoint.parse(f"http://{address}")


def _as_target(path: str) -> str:
    return quote(path, safe="/%:@!$&'()*+,;=?")


async def _check_tcp(endpoint: Endpoint) -> str | None:
    try:
        stream = await trio.open_tcp_stream(endpoint.host, endpoint.port)
    except OSError as error:
        return f"cannot connect to {endpoint.authority}: {describe(error)}"
    await stream.aclose()
    return None


async def _check_any_answer(endpoint: Endpoint, context: ssl.SSLContext | None) -> str | None:
    """The check of a server whose paths are unknown. Even a 404 or a 401 shows that it serves."""
    trouble = await _check_http(endpoint, "/", context, range(500))
    return trouble and f"{trouble} (if the server is well, pass --check PATH or --check tcp)"


async def _check_http(
    endpoint: Endpoint, target: str, context: ssl.SSLContext | None, good: range = range(200, 300)
) -> str | None:
    with closing(Pool(endpoint, context, connect_timeout=float("inf"))) as pool:
        try:
            with await pool.send("GET", target, [(b"connection", b"close")]) as response:
                status = response.status
                # A server that is hung up on in mid-answer logs an error each time. But the
                # answer may be a stream with no end.
                with trio.move_on_after(_BODY_SECONDS):
                    while await response.receive_some():
                        pass
        except ConnectionFailedError as error:
            return str(error)
    if status in good:
        return None
    return f"GET {hide_password(f'{endpoint}{target}')} was answered with {status}"


async def _check_grpc(
    endpoint: Endpoint, service: str, tls: bool, roots: bytes | None
) -> str | None:
    import grpc  # Optional, and slow to load.

    host = f"[{endpoint.host}]" if ":" in endpoint.host else endpoint.host
    target = f"dns:///{host}:{endpoint.port}"
    # Channels to one address would otherwise share their connection, and their wait to reconnect.
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    channel = (
        grpc.secure_channel(target, grpc.ssl_channel_credentials(roots), options)
        if tls
        else grpc.insecure_channel(target, options)
    )
    left = trio.current_effective_deadline() - trio.current_time()
    timeout = left if left < 1e8 else None  # gRPC's timeouts have eight digits.
    with channel:  # Closing it ends the call, and with it the thread.
        ask: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_HEALTH_METHOD)
        try:
            reply = await trio.to_thread.run_sync(
                ask, _request(service), timeout, abandon_on_cancel=True
            )
        except grpc.RpcError as error:
            return f"the gRPC health check failed with {error.code().name}: {error.details()}"
    if reply.startswith(_SERVING):
        return None
    return f"its gRPC health is {'NOT_SERVING' if reply.startswith(_NOT_SERVING) else 'UNKNOWN'}"


def _request(service: str) -> bytes:
    """A ``HealthCheckRequest``: field 1, the name's length as a varint, and the name."""
    name = service.encode()
    request, length = bytearray(b"\x0a"), len(name)
    while length > 0x7F:
        request.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*request, length]) + name
