"""Opening a block again in a forked process, such as a worker of ``gunicorn --preload``.

A child has its parent's objects, but not the trio thread that keeps them current. So when it first
uses one, it enters the block that gave it once more, with the same arguments. That is not done at
the fork itself, since most children never use the library.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import attrs

logger = logging.getLogger("trio_longpoll")

#: For how long a read waits before it takes the parent's last value; and the pause after a failure.
PATIENCE_SECONDS = 1.0


@attrs.define(eq=False)
class _Attempt:
    given: Future[Any] = attrs.Factory(Future)
    stack: ExitStack = attrs.Factory(ExitStack)
    began_at: float = attrs.Factory(time.monotonic)


@attrs.define(eq=False)
class Reopener:
    """Enters a block once in each process that asks, however many of its threads do."""

    _make_block: Callable[[], AbstractContextManager[Any]]
    is_closed: bool = False
    _attempts: dict[int, _Attempt] = attrs.Factory(dict)

    def given(self, *, is_hurried: bool) -> Any:
        """Return what the block gives in this process. If hurried, it may raise TimeoutError."""
        attempt = self._attempts.setdefault(os.getpid(), new := _Attempt())
        if attempt is new:
            threading.Thread(target=self._enter, args=[new], daemon=True).start()
        left = attempt.began_at + PATIENCE_SECONDS - time.monotonic()
        return attempt.given.result(left if is_hurried else None)

    def close(self) -> None:
        self.is_closed = True
        if (attempt := self._attempts.get(os.getpid())) is not None:
            attempt.stack.close()

    def _enter(self, attempt: _Attempt) -> None:
        try:
            attempt.given.set_result(attempt.stack.enter_context(self._make_block()))
        except Exception as error:
            logger.error("cannot open a block again after a fork, for now: %s", error)
            attempt.given.set_exception(error)
            time.sleep(PATIENCE_SECONDS)
            del self._attempts[os.getpid()]
