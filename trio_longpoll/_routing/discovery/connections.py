"""The tasks that hold a connection to each replica, and probe it."""

import logging
import math
from collections.abc import Callable
from typing import Any

import attrs
import trio

from ..._core.tasks.alarm import Alarm
from ..._core.tasks.backoff import Backoff
from ..._core.tasks.timers import STALL_SECONDS
from ..._http.messages.credentials import hide_password
from ..events import RouterEvent
from ..replicas import outages
from ..replicas.member import Member
from ..replicas.table import Observer, Table
from ..transport import Transport

logger = logging.getLogger("trio_longpoll.router")

#: The time allowed for connecting doubles whenever it runs out, up to this.
LONGEST_CONNECT_SECONDS = 300.0


@attrs.define(eq=False)
class Connector:
    """The task that opens one member's connection, probes through it, and closes it."""

    table: Table
    member: Member
    transport: Transport[Any, Any]
    next_probe: Alarm = attrs.Factory(Alarm)
    #: Set once the first connection is made, or has failed.
    tried: trio.Event = attrs.Factory(trio.Event)
    _wanted: bool = True
    #: Covers all that the task waits for, but not the closing of the connection.
    _scope: trio.CancelScope = attrs.Factory(trio.CancelScope)

    def stop(self) -> None:
        self._wanted = False
        self._scope.cancel()

    async def run(self) -> None:
        table, member = self.table, self.member
        backoff = Backoff(0.1, 5.0)
        seconds = table.settings.probe_timeout
        while self._wanted:
            try:
                await self._connect_and_probe(seconds)
                reason = f"no connection within {seconds:g} s (probe_timeout)"
                seconds = max(seconds, min(2 * seconds, LONGEST_CONNECT_SECONDS))
            except Exception as error:
                address = member.replica.address
                why = str(error) or type(error).__name__
                reason = f"cannot connect to {hide_password(address)!r}: {why}"
                reason = reason.replace(address, hide_password(address))
                if not self._wanted:
                    logger.exception("closing the connection to %r failed", member.replica.id)
            table.connected(member, None)
            self.tried.set()
            if self._wanted:
                outages.begin_outage(table, member, reason, trio.current_time())
            if self._wanted:
                with trio.CancelScope() as self._scope:
                    await trio.sleep(backoff.next_delay())

    def pass_on_record(self) -> None:
        if (update := getattr(self.member.connection, "update_replica", None)) is not None:
            update(self.member.replica)

    async def _connect_and_probe(self, seconds: float) -> None:
        """Return once the member is disconnected, or if connecting takes over ``seconds``."""
        table, member = self.table, self.member
        replica = member.replica
        with trio.move_on_after(seconds) as self._scope:
            async with self.transport.connect(replica) as connection:
                self._scope.deadline = math.inf
                if self._scope.cancel_called:
                    return
                with trio.CancelScope() as self._scope:
                    self.next_probe.clear()
                    table.connected(member, connection)
                    self.tried.set()
                    if member.replica is not replica:
                        self.pass_on_record()
                    if member.health.outage is None:
                        table.refresh(member, trio.current_time())
                    else:
                        self.next_probe.ring()
                    while True:
                        await self.next_probe.sleep_until()
                        await self._probe()

    async def _probe(self) -> None:
        table, member = self.table, self.member
        bad_news, ours = member.health.bad_news, member.in_flight
        timeout = table.settings.probe_timeout
        answer: int | Exception | None = TimeoutError(
            f"no answer to a probe within {timeout:g} s (probe_timeout)"
        )
        table.totals.probes += 1
        # A probe that times out because this process was paused says nothing about the replica.
        # So a timer ends the wait, and not a deadline: how late it runs shows the pause.
        waiting, deadline, ended_at = trio.CancelScope(), trio.current_time() + timeout, []

        def time_out(now: float) -> None:
            ended_at.append(now)
            waiting.cancel()

        timer = table.timers.at(deadline, time_out)
        with waiting:
            try:
                answer = await member.connection.probe()
                if not isinstance(answer, int | None):
                    raise TypeError(f"a probe must return a queue length or None, not {answer!r}")
            except Exception as error:
                answer = error
        now = trio.current_time()
        table.timers.cancel(timer)
        if waiting.cancelled_caught and ended_at[0] > deadline + STALL_SECONDS:
            self.next_probe.ring()
            return
        if waiting.cancelled_caught and member.health.outage is None and member.in_flight:
            outages.probe_unanswered(table, member, now - timeout)
        else:
            outages.probed(table, member, bad_news, ours, answer, now)
        self.next_probe.clear()
        if member.health.outage is not None:
            self.next_probe.ring_at(now + member.health.probe_backoff.next_delay())


@attrs.define(eq=False)
class Connections(Observer):
    """Does a table's I/O: it keeps a connector for each member, and passes events on."""

    table: Table
    transport: Transport[Any, Any]
    nursery: trio.Nursery
    on_event: Callable[[RouterEvent], object] | None
    _connectors: dict[Member, Connector] = attrs.Factory(dict)

    async def wait_tried(self) -> None:
        """Wait until each present member's first connection is made, or has failed."""
        await trio.lowlevel.checkpoint()
        for connector in list(self._connectors.values()):
            if not connector.tried.is_set():
                await connector.tried.wait()

    def connect(self, member: Member) -> None:
        self._connectors[member] = connector = Connector(self.table, member, self.transport)
        self.nursery.start_soon(connector.run)

    def reconfigure(self, member: Member) -> None:
        self._connectors[member].pass_on_record()

    def disconnect(self, member: Member) -> None:
        self._connectors.pop(member).stop()

    def probe(self, member: Member, not_before: float = -math.inf) -> None:
        if (connector := self._connectors.get(member)) is not None:
            connector.next_probe.ring_at(not_before)

    def emit(self, event: RouterEvent) -> None:
        if self.on_event is not None:
            self.on_event(event)
