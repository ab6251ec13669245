"""Steady requests to the gateways, at a rate that does not fall when answers are late."""

import itertools
import random

import attrs
import httpx
import trio

from .fleet import open_http
from .replica import CHUNKS

RATE = 40
TENANTS = 7
#: One caller in so many presses Stop, within the time that a stream takes.
STOPS, STOP_SECONDS = 5, 0.3

#: After a pause, hundreds of our idle connections would hide the gateway's own descriptors.
MAX_IDLE = 8

#: Seconds of silence after which a caller gives up on a gateway: a little over its reply timeout.
PATIENCE = 11

#: The method, the path, and the bytes of the body. The gateway streams a body of over 64 KiB.
MIX = [
    *[("GET", "/", 0)] * 3,
    ("GET", "/stream", 0),
    ("PUT", "/", 500),
    *[("POST", "/", 500)] * 3,
    ("POST", "/", 100_000),
]


@attrs.define
class Call:
    number: int
    method: str
    path: str
    size: int
    began: float
    ended: float = 0
    gateway: str = ""
    replica: str = ""
    error: str = ""
    #: Whether it failed although it was safe to send again, or got a wrong answer.
    avoidable: bool = False


class Load:
    """Owns the calls that have ended, and the connections that are idle."""

    def __init__(self, gateways):
        self.calls = []
        self._gateways = gateways
        # httpx searches its whole pool for each request, so each connection has its own client.
        self._idle = []

    async def run(self, stop):
        try:
            async with trio.open_nursery() as nursery:
                start = trio.current_time()
                for number in itertools.count():
                    await trio.sleep_until(start + number / RATE)
                    if stop.is_set():
                        break
                    nursery.start_soon(self._call, number)
        finally:
            with trio.CancelScope(shield=True):
                for http in self._idle:
                    await http.aclose()

    async def _call(self, number):
        call = Call(number, *MIX[number % len(MIX)], trio.current_time())
        http = self._idle.pop() if self._idle else open_http(PATIENCE)
        try:
            # A caller that loses a gateway tries the other, and then the first again: one fault
            # may have ended, and the next begun, while it waited.
            with trio.CancelScope() as stop:
                if not number % STOPS:
                    stop.deadline = call.began + random.uniform(0, STOP_SECONDS)
                for turn in range(3):
                    if await self._attempt(http, call, self._gateways[(number + turn) % 2]):
                        break
        finally:
            self._idle.append(http)
        if len(self._idle) > MAX_IDLE:
            await self._idle.pop(0).aclose()
        call.ended = trio.current_time()
        if not stop.cancelled_caught:
            self.calls.append(call)

    async def _attempt(self, http, call, gateway):
        """Note the outcome in the call, and return whether it is final."""
        call.gateway, call.replica, call.error = gateway.name, "", ""
        url = f"{gateway.url}{call.path}?{call.number}"
        body = (b"%d," % call.number * call.size)[: call.size]
        idempotent = call.method != "POST"
        headers = {"tenant": f"tenant-{call.number % TENANTS}"}
        try:
            async with http.stream(call.method, url, content=body, headers=headers) as response:
                call.replica = response.headers.get("replica", "")
                await response.aread()
        except httpx.TransportError as error:
            unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            call.error, call.avoidable = f"{type(error).__name__}: {error}", idempotent or unsent
            return not call.avoidable
        expected = b"." * CHUNKS * (call.path == "/stream") + b"%d" % call.number + body
        if (response.status_code, response.content) != (200, expected):
            is_problem = response.headers.get("content-type") == "application/problem+json"
            cause = "{code}: {detail}".format(**response.json()) if is_problem else response.text
            call.error = f"{response.status_code} {cause[:300]}"
        may_have_run = response.status_code in (502, 504)
        call.avoidable = bool(call.error) and (idempotent or not may_have_run)
        return True
