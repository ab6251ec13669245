"""Steady requests to the gateways, at a rate that does not fall when answers are late."""

import itertools
import json
import math
import random

import attrs
import httpx
import trio

from .fleet import model_of, open_http
from .replica import STREAMS

RATE = 40
TENANTS = 7
#: One caller in so many presses Stop, within the time that a stream takes.
STOPS, STOP_SECONDS = 5, 0.3
#: The flood asks for about twice what its model can do. Its callers leave after a few seconds.
FLOOD_RATE, FLOOD_PATIENCE = 45, 3
#: The seconds from the start of one stream that lasts a minute to that of the next.
MINUTE_STREAMS_EVERY = 20

#: After a pause, hundreds of our idle connections would hide the gateway's own descriptors.
MAX_IDLE = 8

#: Seconds of silence after which a caller gives up on a gateway: a little over its reply timeout.
PATIENCE = 11

MODELS = {"/v1/chat/completions": "chat", "/v1/completions": "chat", "/v1/embeddings": "embed"}

#: The method, the path, and the bytes of the body. The gateway streams a body of over 64 KiB.
MIX = [
    *[("GET", "/", 0)] * 2,
    ("GET", "/stream", 0),
    ("PUT", "/", 500),
    *[("POST", "/v1/chat/completions", 500), ("POST", "/v1/embeddings", 500)] * 2,
    ("POST", "/", 100_000),
]


@attrs.define
class Call:
    number: int
    method: str
    path: str
    size: int
    began: float
    tenant: str = ""
    #: When the head of its response came.
    answered: float = math.inf
    ended: float = 0
    gateway: str = ""
    replica: str = ""
    error: str = ""
    #: Whether it failed although it was safe to send again, or got a wrong answer.
    avoidable: bool = False

    @property
    def model(self):
        return MODELS.get(self.path, "")

    def body(self):
        # Prompts repeat, or a gateway's memory of them would still be filling while it is watched.
        text = (f"{self.number % 100}," * self.size)[: self.size]
        return (json.dumps({"model": self.model, "input": text}) if self.model else text).encode()


def cause_of(response):
    if "replica" in response.headers:
        return f"from a replica: {response.text}"
    if error := response.json().get("error"):  # The form of OpenAI's API.
        return "{code}: {message}".format(**error)
    return "{code}: {detail}".format(**response.json())


class Load:
    """Owns the calls that have ended, and the connections that are idle."""

    def __init__(self, gateways):
        self.calls = []
        self._gateways = gateways
        # httpx searches its whole pool for each request, so each connection has its own client.
        self._idle = []
        self._numbers = itertools.count()

    async def run(self, stop):
        try:
            async with trio.open_nursery() as streams:
                streams.start_soon(
                    self._arrive, 1 / MINUTE_STREAMS_EVERY, self._listen, stop.is_set
                )
                await self._arrive(RATE, self._ask, stop.is_set)
                streams.cancel_scope.cancel()
        finally:
            with trio.CancelScope(shield=True):
                for http in self._idle:
                    await http.aclose()

    async def flood(self, seconds):
        end = trio.current_time() + seconds
        await self._arrive(FLOOD_RATE, self._ask_too_much, lambda: trio.current_time() > end)

    async def _arrive(self, rate, caller, is_over):
        async with trio.open_nursery() as nursery:
            start = trio.current_time()
            for turn in itertools.count():
                await trio.sleep_until(start + turn / rate)
                if is_over():
                    break
                nursery.start_soon(caller, turn)

    async def _ask(self, turn):
        with trio.move_on_after(math.inf if turn % STOPS else random.uniform(0, STOP_SECONDS)):
            await self._call(self._new(*MIX[turn % len(MIX)], f"tenant-{turn % TENANTS}"))

    async def _listen(self, turn):
        await self._call(self._new("GET", "/minute", 0, "listener"))

    async def _ask_too_much(self, turn):
        call = self._new("POST", "/v1/completions", 500, "flood")
        with trio.move_on_after(FLOOD_PATIENCE) as patience:
            await self._call(call)
        if patience.cancelled_caught and not call.ended:
            call.error, call.ended = "gave up", trio.current_time()
            self.calls.append(call)

    def _new(self, method, path, size, tenant):
        return Call(next(self._numbers), method, path, size, trio.current_time(), tenant)

    async def _call(self, call):
        http = self._idle.pop() if self._idle else open_http(PATIENCE)
        try:
            # A caller that loses a gateway tries the other, and then the first again: one fault
            # may have ended, and the next begun, while it waited.
            first = random.randrange(2)
            for turn in range(3):
                if await self._attempt(http, call, self._gateways[(first + turn) % 2]):
                    break
            call.ended = trio.current_time()
            self.calls.append(call)
        finally:
            self._idle.append(http)
            if len(self._idle) > MAX_IDLE:
                with trio.CancelScope(shield=True):
                    await self._idle.pop(0).aclose()

    async def _attempt(self, http, call, gateway):
        """Note the outcome in the call, and return whether it is final."""
        call.gateway, call.replica, call.error = gateway.name, "", ""
        url = f"{gateway.url}{call.path}?{call.number}"
        body = call.body()
        idempotent = call.method != "POST"
        headers = {"tenant": call.tenant, "content-type": "application/json"}
        try:
            async with http.stream(call.method, url, content=body, headers=headers) as response:
                call.replica = response.headers.get("replica", "")
                call.answered = trio.current_time()
                await response.aread()
        except httpx.TransportError as error:
            unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            is_under_way = call.path == "/minute" and bool(call.replica)
            call.error = f"{type(error).__name__}: {error}"
            call.avoidable = (idempotent or unsent) and not is_under_way
            return not call.avoidable
        expected = b"." * STREAMS.get(call.path, [0])[0] + b"%d" % call.number + body
        if (response.status_code, response.content) != (200, expected):
            call.error = f"{response.status_code} {cause_of(response)[:300]}"
        elif call.model and model_of(call.replica) != call.model:
            call.error = f"the wrong model answered: {call.replica}"
        may_have_run = response.status_code in (500, 502, 504)
        call.avoidable = bool(call.error) and (idempotent or not may_have_run)
        return True
