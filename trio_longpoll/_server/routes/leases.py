"""The routes that grant, renew and end leases."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from ..._core.errors import LeaseLostError, lease_lost
from ..._http.messages.refusal import Refusal
from ..._wire.limits import past_limit
from ..._wire.messages import Granted, LeaseRequest, Published
from ..call import RouteCall

T = TypeVar("T")


class Leases:
    """Counts the leases that were granted through this server, to enforce ``max_leases``."""

    def __init__(self) -> None:
        #: When each lease that was granted or renewed here runs out.
        self._ends: dict[str, float] = {}
        self._granting = 0

    async def grant(self, call: RouteCall) -> None:
        limits = call.limits
        ttl = (await call.read(LeaseRequest)).ttl
        call.caller.check_writer()  # It may have changed while the body was arriving.
        if ttl <= 0:
            raise Refusal(400, f"ttl must be a positive, finite number of seconds, not {ttl}")
        if ttl > limits.max_lease_ttl:
            raise past_limit(f"the ttl is {ttl:g} s", "max_lease_ttl", limits)
        if len(self._ends) + self._granting >= limits.max_leases:
            now = trio.current_time()
            self._ends = {id: end for id, end in self._ends.items() if end > now}
        if len(self._ends) + self._granting >= limits.max_leases:
            error = past_limit("there would be one more lease", "max_leases", limits)
            raise Refusal(503, str(error), code="limit")
        self._granting += 1
        try:
            lease_id, ttl = await call.backend.grant(ttl)
        finally:
            self._granting -= 1
        self._note(lease_id, ttl)
        await call.caller.hold(call.backend, lease_id)
        await call.reply(Granted(lease_id, ttl))

    async def renew(self, call: RouteCall) -> None:
        ttl = await self._use(call, call.backend.renew)
        self._note(call.tail, ttl)
        await call.reply(Granted(call.tail, ttl))

    async def end(self, call: RouteCall) -> None:
        snapshot_id = await self._use(call, call.backend.revoke)
        self._ends.pop(call.tail, None)
        call.caller.log("ended lease %r and so removed its keys, at %s", call.tail, snapshot_id)
        await call.reply(Published(snapshot_id))

    async def _use(self, call: RouteCall, action: Callable[[str], Awaitable[T]]) -> T:
        """Act on the lease in the path. Another's gets the same 404 as one that is gone."""
        if await call.caller.holds(call.backend, call.tail):
            call.caller.check_writer()  # It may have changed while the source was being asked.
            try:
                return await action(call.tail)
            except LeaseLostError:
                self._ends.pop(call.tail, None)
        raise Refusal(404, str(lease_lost(call.tail)), code="lease_lost")

    def _note(self, lease_id: str, ttl: float) -> None:
        now = trio.current_time()
        self._ends.pop(lease_id, None)
        self._ends[lease_id] = now + ttl
        # The entry that has gone longest without renewal is the likeliest to have ended.
        while self._ends[oldest := next(iter(self._ends))] < now:
            del self._ends[oldest]
