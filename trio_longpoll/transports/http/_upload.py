"""A request's body that is sent as its caller makes it, while the response may already flow back.

An iterator can be read only once, and is spoilt if a read is cancelled. So one task reads it for
the whole call, and attempts only tell that task which connection to feed. The start of the body is
kept, so that a request that a replica has refused can still go to another.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import trio

from ..._core.tasks.alarm import Alarm
from ..._http.messages.heads import request_head
from ..._http.messages.smuggling import is_risky_upload
from ..._http.pool import Connection, Pool
from ..._routing.calls.call import Call
from ..._routing.calls.door import Door

#: How much is kept: more than the sockets' buffers take before a refusal can have come back.
REPLAY_BYTES = 16 * 2**20


class UploadError(Exception):
    """The body cannot be sent as it was stated."""


class UploadTimeoutError(UploadError):
    """The replica has stopped taking the body."""


class Upload(bytes):
    """Stands in a ``Request`` for such a body. As bytes, it is empty."""

    #: Gives each part, and then None.
    pull: Callable[[], Awaitable[bytes | None]]
    #: The seconds for which a slot or the response, and then the taking of a part, is waited for.
    reply_timeout = write_timeout = math.inf
    #: The stated length. With none, the body is chunked.
    length: int | None = None
    #: Why it has been given up: an UploadError, or what ``pull`` has raised.
    error: Exception | None = None

    def __init__(self) -> None:
        #: Cancelled to give up the wait for the response. A deadline would bound the whole upload.
        self.waiting = trio.CancelScope()
        self._connection: Connection | None = None
        #: All the parts so far, unless they are too many; an empty one is the end.
        self._kept: list[bytes] | None = []
        self._unsent: deque[bytes] = deque()
        self._size = 0
        self._awaits_caller = False
        self._alarm = Alarm()

    async def send(self, pool: Pool, method: str, target: bytes, lines: bytes) -> Connection:
        """Make one attempt, up to the head of its response."""
        connection = await pool.connect()
        if self._kept is None:
            connection.close()
            self._give_up(UploadError(f"a body of over {REPLAY_BYTES} bytes cannot be sent again"))
            await trio.sleep_forever()
        is_risky = is_risky_upload(method, b"", self.length is None)
        lines += b"connection: close\r\n" * is_risky
        connection.begin(
            request_head(method, target, lines, self.length), chunked=self.length is None
        )
        connection.is_last_request, connection.on_progress = is_risky, self._alarm.ring
        self._connection, self._unsent = connection, deque(self._kept)
        self._alarm.ring()
        return await connection.receive_head()

    @contextmanager
    def feeding(self, nursery: trio.Nursery, door: Door, call: Call) -> Iterator[None]:
        """Run the task for the length of a call."""
        nursery.start_soon(self._feed, scope := trio.CancelScope(), door, call)
        try:
            yield
        finally:
            scope.cancel()
            if self._awaits_caller and call.attempt is not None:
                door.excuse(call.attempt)  # Otherwise a slow caller could get a replica ejected.

    async def _feed(self, scope: trio.CancelScope, door: Door, call: Call) -> None:
        with scope:
            try:
                while True:
                    if (connection := self._connection) is None or not connection.wants_body:
                        await self._wait(connection)
                    elif not self._unsent:
                        await self._take_part()
                    else:
                        connection.send_body(part := self._unsent.popleft(), is_last=not part)
                        if not part:
                            self._connection = None
                        if call.attempt is not None and not connection.status:
                            door.restart_timing(call.attempt)
                        await trio.lowlevel.checkpoint()
            except Exception as error:
                self._give_up(error)
            finally:
                if door.guard.closed:
                    self._give_up(self.error or door.guard.closed_error())

    async def _wait(self, connection: Connection | None) -> None:
        with trio.move_on_after(self.write_timeout if connection else self.reply_timeout):
            await self._alarm.sleep_until()
            return
        if connection is not None:
            raise UploadTimeoutError(f"the replica took no data for {self.write_timeout:g} s")
        self.waiting.cancel()
        await trio.sleep_forever()

    async def _take_part(self) -> None:
        self._awaits_caller = True
        while (given := await self.pull()) == b"":
            await trio.lowlevel.checkpoint()
        self._size += len(part := b"" if given is None else bytes(given))
        if self.length is not None and (
            self._size > self.length if part else self._size < self.length
        ):
            raise UploadError(f"the body is not of the {self.length} bytes that are stated")
        self._awaits_caller = False
        self._unsent.append(part)
        if self._kept is not None and self._size <= REPLAY_BYTES:
            self._kept.append(part)
        else:
            self._kept = None

    def _give_up(self, error: Exception) -> None:
        self.error = error
        self.waiting.cancel()
        if self._connection is not None and self._connection.status:
            self._connection.abandon()  # This wakes whoever reads the response.
