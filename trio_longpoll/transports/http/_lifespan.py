"""An ASGI app's start-up and shutdown (lifespan 2.0)."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from ..._core.tasks.nursery import open_hidden_nursery
from ._names import App, Message

logger = logging.getLogger("trio_longpoll.replica")


@asynccontextmanager
async def open_lifespan(app: App, shutdown_timeout: float) -> AsyncIterator[dict[str, Any]]:
    """Start the app, give the state that it shares with its requests, and shut it down.

    Raises:
        RuntimeError: The app says that its start-up or its shutdown has failed.
    """
    lifespan = Lifespan()
    async with open_hidden_nursery() as nursery:
        nursery.start_soon(lifespan.run, app)
        await lifespan.enter("startup")
        try:
            yield lifespan.state
        finally:
            with trio.move_on_after(shutdown_timeout) as patience:
                await lifespan.enter("shutdown")
            if patience.cancelled_caught:
                logger.warning("the app's shutdown is cut off after %g s", shutdown_timeout)


class Lifespan:
    """The conversation with the app's lifespan task."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        self._ask, self._asked = trio.open_memory_channel[Message](2)
        self._phase = "startup"
        self._answered = trio.Event()
        self._running = True
        self._supported = False
        self._failure: str | None = None
        self._error: Exception | None = None

    async def enter(self, phase: str) -> None:
        if not self._running:
            return
        self._phase = phase
        self._answered = trio.Event()
        self._ask.send_nowait({"type": f"lifespan.{phase}"})
        await self._answered.wait()
        if self._failure is not None:
            advice = advice_for(self._failure) or advice_for(self._error)
            raise RuntimeError(
                f"the app's {phase} failed: {self._failure}{advice}"
            ) from self._error

    async def run(self, app: App) -> None:
        versions = {"version": "3.0", "spec_version": "2.0"}
        scope = {"type": "lifespan", "asgi": versions, "state": self.state}
        try:
            await app(scope, self._asked.receive, self._send)
        except Exception as error:
            self._error = error
            advice = advice_for(error)
            if self._failure is None and (self._supported or advice):
                logger.error("the app's lifespan failed%s", advice, exc_info=error)
            elif self._failure is None:
                logger.info("the app is served without lifespan events; it raised %r", error)
        self._running = False
        self._answered.set()

    async def _send(self, message: Message) -> None:
        if message["type"] == f"lifespan.{self._phase}.failed":
            self._failure = message.get("message") or "it gave no reason"
        elif message["type"] != f"lifespan.{self._phase}.complete":
            raise RuntimeError(f"the app sent {message['type']!r} during its {self._phase}")
        self._supported = True
        self._answered.set()


ADVICE = (
    "; the app needs asyncio, and open_replica runs it on trio. Wrap it in ReplicaMiddleware, "
    "serve that with an asyncio server such as uvicorn, and list it with register"
)

#: What asyncio says when it has no loop, and what trio says when a task awaits one of asyncio's.
_SIGNS = ("no running event loop", "no current event loop", "unrecognized yield message")


def advice_for(failure: BaseException | str | None) -> str:
    """What to append to the report of an app's failure. It is empty unless asyncio is the cause."""
    waiting, seen = [failure], set()
    while waiting:
        if (each := waiting.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, str | RuntimeError | TypeError) and any(s in str(each) for s in _SIGNS):
            return ADVICE
        if isinstance(each, BaseException):
            waiting += (each.__cause__, each.__context__)
        if isinstance(each, BaseExceptionGroup):
            waiting += each.exceptions
    return ""
