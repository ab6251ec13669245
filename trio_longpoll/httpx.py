"""Sending the requests of httpx, and of the libraries that are built on it, through a router."""

import asyncio
import math
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, Unpack, final

import httpx
import trio

from . import aio, blocking
from ._bridge.blocks import AsyncioBlock, BlockingBlock
from ._bridge.handles import unwrap
from ._bridge.options import CallOptions
from ._routing.errors import (
    BackPressureError,
    NoReplicaError,
    ReplicaBusyError,
    ReplicaDiedError,
    ReplicaUnavailableError,
)
from ._routing.router import Router, stream_upload
from ._routing.tasks.streams import Chunks
from .transports.http._messages import Request
from .transports.http._upload import Upload, UploadError, UploadTimeoutError

__all__ = ["RouterTransport"]

#: As at the gateway: the methods that may run twice, and the longest body that is read beforehand.
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
SMALL_BODY = 64 * 1024

#: The name of httpx's error for each of ours. The first that fits is taken.
ERRORS: dict[type[Exception], str] = {
    UploadTimeoutError: "WriteTimeout",
    UploadError: "WriteError",
    trio.TooSlowError: "ReadTimeout",
    BackPressureError: "PoolTimeout",
    ReplicaBusyError: "PoolTimeout",
    NoReplicaError: "ConnectError",
    OSError: "ConnectError",
    ReplicaUnavailableError: "ReadError",
    ReplicaDiedError: "ReadError",
    trio.ClosedResourceError: "ReadError",
}

if TYPE_CHECKING:
    import httpx2

    class _Httpx2Transport(httpx2.AsyncBaseTransport, httpx2.BaseTransport): ...
else:
    _Httpx2Transport = object  # Its clients ask for no base class, so it need not be installed.


@final
class RouterTransport(httpx.AsyncBaseTransport, httpx.BaseTransport, _Httpx2Transport):
    """A transport for httpx or httpx2 that sends each request to one of a router's replicas.

    The URL's host chooses nothing. A response holds its slot until it is read or closed.

    Args:
        router: One on an :class:`HTTPTransport`: of trio or of ``aio`` for an ``AsyncClient``, and
            of ``blocking`` for a ``Client``. Closing the client leaves it open.
        defaults: Arguments of :meth:`Router.call`, such as ``tenant`` or ``idempotent``. A
            request's ``extensions`` of the same names win over them.
    """

    def __init__(
        self,
        router: Router[Any, Any, Any] | aio.Router[Any, Any, Any] | blocking.Router[Any, Any, Any],
        **defaults: Unpack[CallOptions],
    ) -> None:
        if not isinstance(router, Router | aio.Router | blocking.Router):
            raise TypeError(f"router must come from open_router, not be {router!r}")
        if unknown := sorted(defaults.keys() - CallOptions.__annotations__):
            raise TypeError(f"a call has no argument {unknown[0]!r}")
        self._router = router
        self._defaults = defaults

    async def handle_async_request(self, request: Any) -> Any:
        """Called by an ``AsyncClient``."""
        if isinstance(router := self._router, blocking.Router):
            raise TypeError("a router of trio_longpoll.blocking goes with httpx.Client")
        exchange, stack = _Exchange(request, self._defaults), AsyncExitStack()
        if exchange.upload is None:
            await request.aread()
        else:
            pull = partial(anext, aiter(request.stream), None)
            exchange.upload.pull = pull if isinstance(router, Router) else _from_asyncio(pull)
        with exchange.translating():
            if isinstance(router, Router):
                chunks: Any = await stack.enter_async_context(exchange.open(router))
            else:
                portal, inner = unwrap(router)
                block = AsyncioBlock(portal, partial(exchange.open, inner), aio.Chunks)
                chunks = await stack.enter_async_context(block)
        return exchange.respond(chunks, stack)

    def handle_request(self, request: Any) -> Any:
        """Called by a ``Client``."""
        if not isinstance(self._router, blocking.Router):
            raise TypeError("httpx.Client needs a router of trio_longpoll.blocking")
        exchange, stack = _Exchange(request, self._defaults), ExitStack()
        if exchange.upload is None:
            request.read()
        else:
            exchange.upload.pull = partial(_on_thread, partial(next, iter(request.stream), None))
        with exchange.translating():
            portal, inner = unwrap(self._router)
            block = BlockingBlock(portal, partial(exchange.open, inner), blocking.Chunks)
            chunks: Any = stack.enter_context(block)
        return exchange.respond(chunks, stack)


class _Exchange:
    """One request of httpx, as a call."""

    def __init__(self, request: Any, defaults: CallOptions) -> None:
        self._request, given = request, request.extensions
        self._library = httpx if isinstance(request, httpx.Request) else sys.modules["httpx2"]
        self._options: Any = {"idempotent": request.method in SAFE_METHODS, **defaults}
        self._options |= {name: given[name] for name in CallOptions.__annotations__.keys() & given}
        limits = {name: it for name, it in given.get("timeout", {}).items() if it is not None}
        self.timeout: float = limits.get("read", math.inf)
        self.upload = None
        length = int(text) if (text := request.headers.get("content-length")) else None
        is_small = length is not None and length <= SMALL_BODY
        if not (is_small or isinstance(request.stream, self._library.ByteStream)):
            upload = self.upload = Upload()
            upload.length, upload.reply_timeout = length, self.timeout
            upload.write_timeout = limits.get("write", math.inf)

    @asynccontextmanager
    async def open(self, router: Router[Any, Any, Any]) -> AsyncIterator[Chunks[bytes]]:
        given, upload = self._request, self.upload
        body = given.content if upload is None else upload
        request = Request(given.method, given.url.raw_path.decode(), given.headers.raw, body)
        if upload is None:
            waiting = trio.move_on_after(self.timeout)
            opening = router.stream(request, **self._options)
        else:
            waiting = upload.waiting
            opening = stream_upload(router, request, upload.feeding, **self._options)
        async with AsyncExitStack() as stack:
            with waiting:
                chunks = await stack.enter_async_context(opening)
            if waiting.cancelled_caught:
                raise trio.TooSlowError(f"no response within {self.timeout:g} s")
            yield chunks

    @contextmanager
    def translating(self) -> Iterator[None]:
        """Turn the router's errors into httpx's. One from the caller's own body stays as it is."""
        try:
            yield
        except tuple(ERRORS) as caught:
            error = caught if self.upload is None else self.upload.error or caught
            is_ours = error is caught or isinstance(error, UploadError | trio.ClosedResourceError)
            if not is_ours:
                raise error from None
            name = next(name for kind, name in ERRORS.items() if isinstance(error, kind))
            if isinstance(error, ReplicaUnavailableError) and not error.maybe_ran:
                name = "ConnectError"
            raise getattr(self._library, name)(str(error), request=self._request) from error

    def respond(self, chunks: Any, stack: ExitStack | AsyncExitStack) -> Any:
        return self._library.Response(
            chunks.head.status,
            headers=chunks.head.headers.raw,
            stream=_body_class(self._library)(self, chunks, stack),
            extensions={"replica": chunks.replica},
        )


class _Body:
    """A response's body, for either kind of client. Closing it ends the call."""

    def __init__(self, exchange: _Exchange, chunks: Any, stack: Any) -> None:
        self._exchange, self._chunks, self._stack = exchange, chunks, stack

    def __iter__(self) -> Iterator[bytes]:
        try:
            with self._exchange.translating():
                while True:
                    yield self._chunks.receive(timeout=self._exchange.timeout)
        except trio.EndOfChannel:
            return

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        seconds = self._exchange.timeout
        try:
            with self._exchange.translating():
                if not isinstance(self._chunks, Chunks):
                    return await self._chunks.receive(timeout=seconds)
                with trio.move_on_after(seconds):
                    return await self._chunks.receive()
                raise trio.TooSlowError(f"no more of the response within {seconds:g} s")
        except trio.EndOfChannel:
            raise StopAsyncIteration from None

    def close(self) -> None:
        self._stack.close()

    async def aclose(self) -> None:
        await self._stack.aclose()


@cache
def _body_class(library: ModuleType) -> type[_Body]:
    """Each library insists on base classes of its own."""
    return type("Body", (_Body, library.SyncByteStream, library.AsyncByteStream), {})


async def _on_thread(function: Callable[[], Any]) -> Any:
    # A slow body must not hold one of trio's default threads, which look-ups in DNS need too.
    limiter = trio.CapacityLimiter(1)
    return await trio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)


def _from_asyncio(pull: Callable[[], Awaitable[Any]]) -> Callable[[], Awaitable[Any]]:
    """Make a function of the running asyncio loop into one for trio."""
    loop = asyncio.get_running_loop()

    async def on_asyncio() -> Any:
        return await pull()

    async def on_trio() -> Any:
        future = asyncio.run_coroutine_threadsafe(on_asyncio(), loop)
        try:
            return await _on_thread(future.result)
        finally:
            future.cancel()

    return on_trio
