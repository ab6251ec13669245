"""Following a replica's standard health service, ``grpc.health.v1``.

grpcio's own health checking would keep calls from a server that merely refuses to say, and it logs
an error for each server without the service. So this asks ``Check`` itself, only while the replica
is in use, and acts on nothing but a plain ``NOT_SERVING``.
"""

import math
from typing import NoReturn

import grpc
import trio

from ..._core.tasks.alarm import Alarm
from ._channels import Channels

#: An empty request asks about the server as a whole.
_CHECK_METHOD = "/grpc.health.v1.Health/Check"

#: The reply's one field, as protobuf encodes it, which saves users from needing protobuf.
_NOT_SERVING = b"\x08\x02"

#: The server has no health service, or none that it will let this router use.
_WILL_NOT_SAY = (
    grpc.StatusCode.UNIMPLEMENTED,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
)

#: How often a replica in use is asked, and how often one that will not say.
ASK_SECONDS = 1.0
ASK_RARELY_SECONDS = 60.0

#: How long calls rely on a good answer. Under steady use the next comes sooner, so none waits.
TRUST_SECONDS = 3.0

#: How long a check may hold calls up, and how long it may take in all.
WAIT_SECONDS = 1.0
CHECK_SECONDS = 5.0


class HealthChecks:
    """Remembers the replica's latest answer, and asks again when that has grown old."""

    def __init__(self, channels: Channels, enabled: bool) -> None:
        self._channels = channels
        self._alarm = Alarm()
        self._serving = True
        self._ask_at = -math.inf if enabled else math.inf
        self._trusted_until = self._wait_until = -math.inf
        self._checked = trio.Event()

    async def is_serving(self) -> bool:
        now = trio.current_time()
        if now >= self._ask_at:
            self._ask_at, self._wait_until = math.inf, now + WAIT_SECONDS
            self._checked = trio.Event()
            self._alarm.ring()
        if self._trusted_until <= now < self._wait_until:
            with trio.move_on_at(self._wait_until):
                await self._checked.wait()
        return self._serving

    async def watch(self) -> NoReturn:
        """Ask whenever ``is_serving`` wants a new answer."""
        try:
            while True:
                await self._alarm.sleep_until()
                ask_in, trust_for = await self._ask()
                now = trio.current_time()
                self._ask_at, self._trusted_until = now + ask_in, now + trust_for
                self._checked.set()
        finally:
            self._checked.set()

    async def _ask(self) -> tuple[float, float]:
        """Return the seconds until the next check, and until calls must wait for one."""
        with self._channels.use() as channel:
            call = await channel.unary(_CHECK_METHOD, seconds=CHECK_SECONDS)
            if call.code() is grpc.StatusCode.OK:
                self._serving = not (call.result() or b"").startswith(_NOT_SERVING)
                return ASK_SECONDS, TRUST_SECONDS if self._serving else ASK_SECONDS
            if call.code() in _WILL_NOT_SAY:
                self._serving = True
                return ASK_RARELY_SECONDS, math.inf
            if channel.never_sent(call):
                # Calls will fail with the real reason. What comes up at this address may not be
                # ready, so it is asked before it is called.
                self._serving = True
                return 0, 0
        # The service is slow or broken. Its last answer stands, and calls do not wait for it.
        return ASK_SECONDS, math.inf
