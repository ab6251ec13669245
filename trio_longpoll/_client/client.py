"""The source whose state lives on a server."""

import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal, final

import trio

from .._core.arguments import check_count, check_seconds
from .._core.source import Source
from .._core.tasks.guard import refuse_asyncio
from .._core.value import Value, cell_of
from .._wire.limits import MIB
from .backend import ClientBackend
from .cache import Cache
from .servers import Servers

#: How long keys stay on the feed after their last listener. With a cache it is long enough that
#: they are still there when the program, closing its blocks in turn, comes to the client's.
LINGER_SECONDS = 1.0
LINGER_SECONDS_WITH_CACHE = 300.0


@final
class Client(Source):
    """A :class:`Source` that mirrors what its listeners watch, made by :func:`open_client`."""

    def __init__(self, backend: ClientBackend) -> None:
        super().__init__(backend)
        self._connected = backend.follower.connected

    @property
    def connected(self) -> Value[bool]:
        """Whether the feed is live. While it is not, listeners keep their last state.

        A live feed can come from a relay that is itself cut off. Either case shows in
        ``statistics().stale_reason``, and in :attr:`Value.stale`.
        """
        return self._connected


@asynccontextmanager
async def open_client(
    *urls: str,
    token: str | None = None,
    ssl_context: ssl.SSLContext | None = None,
    allow_plaintext: bool = False,
    mode: Literal["auto", "stream", "poll"] = "auto",
    cache: str | os.PathLike[str] | None = None,
    timeout: float = 5.0,  # noqa: ASYNC109
    max_batch_bytes: int = 512 * MIB,
) -> AsyncIterator[Client]:
    """Open a :class:`Client` for the length of an ``async with`` block.

    It does not wait for a server. One feed carries all of its listeners, and reconnects by itself.

    If the token is refused from the start, the feed stops, and every listener raises
    :exc:`AuthError`. If nothing in the block has been given that error by its end, the block raises
    it. If it is refused later, the client logs that, keeps its state as stale, and tries again.

    Args:
        urls: Servers of the same state, in order of preference. A URL may have a path.
        token: The server's ``token`` or ``read_token``.
        ssl_context: For ``https`` URLs. The default trusts the system's authorities.
        allow_plaintext: Send the token to ``http://`` URLs of other machines, where anyone on the
            network can read it. Without this, such a URL raises :exc:`ValueError`.
        mode: ``"stream"``, ``"poll"``, or ``"auto"``, which streams, and polls for as long as a
            proxy holds streams back.
        cache: A file that keeps the last state, so that listeners have it while no server answers.
        timeout: Seconds without progress until ``publish``, ``get`` or ``lease`` gives up.
        max_batch_bytes: The longest batch to accept. Its listeners get :exc:`LimitError` past it.
    """
    refuse_asyncio()
    if mode not in ("auto", "stream", "poll"):
        raise ValueError(f"mode must be 'auto', 'stream' or 'poll', not {mode!r}")
    check_count(max_batch_bytes, "max_batch_bytes", 1)
    servers = Servers(urls, token, ssl_context, check_seconds(timeout, "timeout"), allow_plaintext)
    linger = LINGER_SECONDS if cache is None else LINGER_SECONDS_WITH_CACHE
    backend = ClientBackend(servers, mode, max_batch_bytes, linger)
    backend.has_credentials = token is not None or ssl_context is not None
    follower = backend.follower
    await trio.lowlevel.checkpoint()
    try:
        async with backend.running() as nursery:
            if cache is not None:
                saver = Cache(cache, backend.hub, backend.interest)
                await saver.load()
                follower.writer.on_change = saver.note_change
                nursery.start_soon(saver.keep_saved)
            for server in servers.all:
                nursery.start_soon(server.pool.reactor.run)
            nursery.start_soon(follower.run)
            yield Client(backend)
    finally:
        servers.close()
        follower.disconnect()
        cell_of(follower.connected).end(backend.hub.guard.closed_error)
