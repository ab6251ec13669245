"""The life of a replica, whatever it speaks: serve, register, deregister, drain, stop.

The order is what keeps requests from failing. A replica is listed only while it serves. Once it
is unlisted it goes on answering, with refusals, for routers that have not heard yet, and it stops
only when they have fallen quiet.
"""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from ipaddress import ip_address
from typing import Any, final

import attrs
import trio

from .._core.arguments import check_seconds, check_text
from .._core.source import Source
from .._core.tasks.alarm import Alarm
from .._core.tasks.nursery import open_hidden_nursery
from .._core.tasks.signals import until_signalled
from .._routing.discovery.naming import default_id
from .._routing.discovery.registration import Registration, register
from .._routing.replica import Replica, check_service
from ._protocol import Gate

logger = logging.getLogger("trio_longpoll.replica")

#: How long no request must have come before a drained replica stops.
QUIET_SECONDS = 0.2

#: The longest that it waits for quiet. It waits this long while routers keep idle connections
#: open, since a request that is sent on one just as it closes could not safely be retried. By
#: default, a router stops using an idle connection sooner than this.
LINGER_SECONDS = 5.0


@final
class ServedReplica:
    """A replica that is serving and registered, as ``open_replica`` gives it."""

    def __init__(self, registration: Registration, gate: Gate) -> None:
        self._registration = registration
        self._gate = gate

    def __repr__(self) -> str:
        return f"<ServedReplica {self.replica.id!r} at {self.replica.address}>"

    @property
    def replica(self) -> Replica:
        """Its record, with its id and its address."""
        return self._registration.replica

    @property
    def queue_length(self) -> int:
        """The requests that it has accepted and not yet answered."""
        return self._gate.ongoing

    async def update(self, **changes: Any) -> None:
        """Change fields of the record, as :meth:`Registration.update` does.

        A new ``max_ongoing_requests`` is enforced as well as published.
        """
        try:
            await self._registration.update(**changes)
        finally:
            if "max_ongoing_requests" in changes:
                self._gate.capacity = self.replica.max_ongoing_requests


def describe(
    replica_id: str | None,
    bind: str,
    port: int,
    address: str | None,
    scheme: str,
    fields: dict[str, Any],
) -> Replica:
    """The record of a replica that is yet to listen: its address may hold ``{port}``."""
    check_text(bind, "bind")
    if address is None:
        if _is_every_address(bind):
            raise ValueError(
                f"routers cannot connect to {bind!r}; say where they find this replica, "
                f"as in address='{scheme}10.0.0.5:{{port}}'"
            )
        address = f"{scheme}{bracketed(bind)}:{{port}}"
    if replica_id is None:
        check_text(address, "address")
        replica_id = default_id(address.replace("{port}", str(port)) if port else address)
    return Replica(replica_id, address, **fields)


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _is_every_address(bind: str) -> bool:
    try:
        return ip_address(bind).is_unspecified
    except ValueError:
        return False


@asynccontextmanager
async def open_served(
    source: Source,
    service: str,
    replica: Replica,
    ttl: float,
    gate: Gate,
    server: AbstractAsyncContextManager[int],
    wait_for_source: bool = False,
) -> AsyncIterator[ServedReplica]:
    """Enter ``server`` and then register; on the way out, deregister and then leave it.

    ``server`` gives its port once it serves, and drains as it is left.
    """
    check_service(service)
    check_seconds(ttl, "ttl")
    ready, unlisted = trio.Event(), trio.Event()

    async def serve() -> None:
        nonlocal replica
        with trio.CancelScope() as scope:
            async with server as port:
                scope.shield = True  # The server must drain even if the block is cancelled.
                replica = attrs.evolve(
                    replica, address=replica.address.replace("{port}", str(port))
                )
                ready.set()
                await unlisted.wait()

    async with open_hidden_nursery() as nursery:
        nursery.start_soon(serve, name=f"replica {replica.id}")
        try:
            await ready.wait()
            async with register(
                source, service, replica, ttl=ttl, wait_for_source=wait_for_source
            ) as registration:
                yield ServedReplica(registration, gate)
        finally:
            unlisted.set()


async def drain(
    gate: Gate,
    seconds: float,
    working: Callable[[], int] | None = None,
    connected: Callable[[], int] = lambda: 0,
) -> None:
    """Refuse new requests, and wait for those under way and then for the routers to fall quiet.

    ``working`` counts the requests under way, if the gate's own count is not all of them. Whoever
    brings that or ``connected`` down to zero must call ``gate.announce_change``.
    """
    count_working = working or (lambda: gate.ongoing)
    alarm, token = Alarm(), trio.lowlevel.current_trio_token()

    def ring_from_any_thread() -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(alarm.ring, idempotent=True)

    gate.draining = True
    gate.on_change = ring_from_any_thread
    refusals = gate.refusals
    quiet_at = trio.current_time() + QUIET_SECONDS
    latest = trio.current_time() + LINGER_SECONDS
    try:
        with trio.move_on_after(seconds):
            while True:
                if gate.refusals != refusals:
                    refusals, quiet_at = gate.refusals, trio.current_time() + QUIET_SECONDS
                stop_at = latest if connected() else min(quiet_at, latest)
                if count_working():
                    await alarm.sleep_until()
                elif trio.current_time() < stop_at:
                    await alarm.sleep_until(stop_at)
                else:
                    return
    finally:
        gate.on_change = None
    if left := count_working():
        logger.warning("%d requests are cut off after %g s (drain_timeout)", left, seconds)


async def serve_until_signal(
    opening: AbstractAsyncContextManager[ServedReplica], task_status: trio.TaskStatus[ServedReplica]
) -> None:
    # Signals are caught from before the replica is listed until it has drained.
    async with (
        until_signalled(lambda signal: logger.info("shutting down on %s", signal.name)),
        opening as served,
    ):
        task_status.started(served)
        await trio.sleep_forever()
