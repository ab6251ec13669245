"""The routes that grant, renew and end leases."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from ..._core.backend import Backend
from ..._core.errors import LeaseLostError, lease_lost
from ..._http.messages.refusal import Refusal
from ..._wire.limits import past_limit
from ..._wire.messages import Granted, LeaseRequest, Published
from ..access.callers import check_writer
from ..call import RouteCall


class Leases:
    """Counts the leases that were granted through this server, to enforce ``max_leases``."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        #: When each lease that was granted or renewed here runs out.
        self._ends: dict[str, float] = {}
        self._granting = 0

    async def grant(self, call: RouteCall) -> None:
        limits = call.limits
        ttl = (await call.read(LeaseRequest)).ttl
        check_writer(call.caller.grant)  # It may have changed while the body was arriving.
        if ttl <= 0:
            raise Refusal(400, f"ttl must be a positive, finite number of seconds, not {ttl}")
        if ttl > limits.max_lease_ttl:
            raise past_limit(f"the ttl is {ttl:g} s", "max_lease_ttl", limits)
        if len(self._ends) + self._granting >= limits.max_leases:
            self._forget_ended()
        if len(self._ends) + self._granting >= limits.max_leases:
            error = past_limit("there would be one more lease", "max_leases", limits)
            raise Refusal(503, str(error), code="limit")
        self._granting += 1
        try:
            lease_id, ttl = await self._backend.grant(ttl)
        finally:
            self._granting -= 1
        self._note(lease_id, ttl)
        await call.caller.hold_lease(lease_id)
        await call.reply(Granted(lease_id, ttl))

    async def renew(self, call: RouteCall) -> None:
        async with self._lease_of(call) as lease_id:
            ttl = await self._backend.renew(lease_id)
        self._note(lease_id, ttl)
        await call.reply(Granted(lease_id, ttl))

    async def end(self, call: RouteCall) -> None:
        async with self._lease_of(call) as lease_id:
            self._ends.pop(lease_id, None)
            snapshot_id = await self._backend.revoke(lease_id)
        call.caller.log_lease_end(lease_id, snapshot_id)
        await call.reply(Published(snapshot_id))

    @asynccontextmanager
    async def _lease_of(self, call: RouteCall) -> AsyncIterator[str]:
        """Give the id of the lease in the path. Another's gets the same 404 as one that is gone."""
        lease_id = None
        try:
            await call.caller.check_lease(call.tail)
            yield (lease_id := call.tail)
        except LeaseLostError:
            self._ends.pop(lease_id or "", None)
            raise Refusal(404, str(lease_lost(call.tail)), code="lease_lost") from None

    def _note(self, lease_id: str, ttl: float) -> None:
        now = trio.current_time()
        self._ends.pop(lease_id, None)
        self._ends[lease_id] = now + ttl
        # The entry that has gone longest without renewal is the likeliest to have ended.
        while self._ends[oldest := next(iter(self._ends))] < now:
            del self._ends[oldest]

    def _forget_ended(self) -> None:
        now = trio.current_time()
        self._ends = {id: end for id, end in self._ends.items() if end > now}
