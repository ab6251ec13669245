"""A trio ``async with`` block, held open for a caller on another thread.

Cancel scopes must begin and end on one task, so a job enters the block, waits inside it, and
leaves it when the caller does. The caller's exception is raised inside the trio block too, since
that may act on it: ``reserve`` counts some errors against its replica.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, TypeVar

import trio

from .._core.tasks.nursery import raise_together
from .._routing.tasks.nesting import latest_call
from ..transports._deadlines import deadline_is_for_opening
from .forks import Reopener
from .portal import Flag, Job, Portal, check_may_await, check_may_block, deadline_after

logger = logging.getLogger("trio_longpoll")

T = TypeVar("T")


class RemoteBlock(Job[T]):
    """A job that holds a block open on the trio thread until its caller leaves.

    ``wrap`` turns the trio object that the block gives into one that the caller can use. The
    timeout is only for entering. A ``root`` block is a client's: it starts and ends the thread.
    """

    def __init__(
        self,
        portal: Portal,
        opening: Callable[[], AbstractAsyncContextManager[Any]],
        wrap: Callable[[Portal, Any], T],
        timeout: float | None = None,
        *,
        root: bool = False,
    ) -> None:
        super().__init__(portal, self._hold)
        deadline_after(timeout)  # A bad timeout is reported now, and not on entering.
        #: Set once the block is entered, or has ended without that.
        self.settled = Flag()
        self.entered = self.leaving = False
        self.opening = opening
        self.wrap = wrap
        self.timeout = timeout
        self.root = root
        self._used = False
        self._left = trio.Event()
        self._from_body: BaseException | None = None

    # For the caller

    def check_first_use(self) -> None:
        if self._used:
            raise RuntimeError("this block has been entered before; make a new one for each use")
        self._used = True

    def begin(self) -> None:
        self._deadline = deadline_after(self.timeout)
        if self.root:
            self.portal.launch(self)
        else:
            self.portal.post(self.start)

    def given(self) -> T:
        """Once it has settled, return what the block gives, or raise why it was not entered."""
        if not self.entered:
            return self.result()
        if self._latest_call is not None:  # As in ``result``.
            latest_call.set(self._latest_call)
        return self.value

    def leave(self, from_body: BaseException | None) -> None:
        self.leaving = True
        # To the trio side, Ctrl-C and asyncio's cancellation are a cancellation. So is
        # StopIteration, which a coroutine cannot raise.
        if isinstance(from_body, Exception | None) and not isinstance(from_body, StopIteration):
            self._from_body = from_body
        else:
            self._cancelled = True
        self.portal.post(self._cancel if self._cancelled else self._left.set)

    def join(self) -> None:
        """If this is a client's block and it has ended, wait for its thread to end too."""
        thread = self.portal.thread
        if self.root and self.ended.is_set and thread.is_alive() and not self.portal.thread_is_gone:
            thread.join()

    def failure(self) -> BaseException | None:
        """The block's own error, if it has ended with one."""
        return None if self.client_closed or self.error is self._from_body else self.error

    def finish(self, from_body: BaseException | None, traceback: TracebackType | None) -> None:
        """Once the block has ended, raise its own error in place of the body's, if it has one."""
        failure, self.error, self._from_body = self.failure(), None, None
        if from_body is not None:
            from_body.__traceback__ = traceback  # Without the trio thread's frames.
        if failure is not None:
            if isinstance(from_body, KeyboardInterrupt | SystemExit):
                raise_together([from_body, failure])
            raise failure

    # For the trio thread

    async def _hold(self) -> T:
        deadline_is_for_opening.set(self.timeout is not None)
        opening = self.opening()
        async with self.portal.serving(opening) if self.root else opening as given:
            assert self.scope is not None
            self.scope.deadline = math.inf
            await trio.lowlevel.checkpoint_if_cancelled()
            self.value = self.wrap(self.portal, given)
            self.entered = True
            self._latest_call = latest_call.get()
            self.portal.set(self.settled)
            await self._left.wait()
            if self._from_body is not None:
                raise self._from_body
        return self.value

    def _announce_end(self) -> None:
        super()._announce_end()
        self.portal.set(self.settled)


class BlockingBlock(RemoteBlock[T]):
    """A ``with`` block. A thread cannot be cancelled, so a failure waits for the block's end."""

    #: For a block that a forked child may enter again. Leaving this one leaves that one too.
    reopener: Reopener | None = None

    def __enter__(self) -> T:
        check_may_block(self.portal)
        self.check_first_use()
        try:
            self.begin()
            self.settled.wait()
            return self.given()
        except BaseException:
            self.stop()
            self.join()
            raise

    def __exit__(
        self, _: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:  # This covers every step, so that Ctrl-C at any point still ends the block.
            if self.reopener is not None:
                self.reopener.close()
            if self.portal.thread_is_gone:
                return
            check_may_block(self.portal)
            self.leave(error)
            self.ended.wait()
        except BaseException:
            self.stop()
            raise
        finally:
            self.join()
        self.finish(error, traceback)

    def _announce_end(self) -> None:
        # A web worker may never leave its block, and would never hear of the failure.
        if self.entered and not self.leaving and (failure := self.failure()) is not None:
            _log_early(failure)
        super()._announce_end()


class AsyncioBlock(RemoteBlock[T]):
    """An ``async with`` block. As in trio, a failure cancels the body and comes out of it."""

    _interrupted = False

    async def __aenter__(self) -> T:
        check_may_await(self.portal)
        self.check_first_use()
        self.begin()
        try:
            await self._wait_or_stop(self.settled)
        finally:
            self.join()
        given = self.given()
        self._task = asyncio.current_task()
        self.ended.future().add_done_callback(self._interrupt)
        return given

    async def __aexit__(
        self, _: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self.portal.thread_is_gone:
            return
        self.leave(error)
        if isinstance(error, GeneratorExit) and not _in_asyncio():
            return  # The garbage collector is closing a coroutine whose loop has gone.
        if self._interrupted and self._task is not None:
            self._task.uncancel()
        try:
            await self._wait_or_stop(self.ended)
        finally:
            self.join()
        self.finish(error, traceback)

    def _interrupt(self, _: object) -> None:
        if not self.leaving and (failure := self.failure()) is not None:
            self._interrupted = self._task is not None and self._task.cancel()
            # The task that entered the block may have ended, as an app's start-up handler does.
            if not self._interrupted:
                _log_early(failure)


def _log_early(failure: BaseException) -> None:
    logger.error("a block has failed, and will raise this when it is left", exc_info=failure)


def _in_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False
