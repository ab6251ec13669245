"""One request to every replica."""

from typing import Any

import trio

from ..._core.tasks.nursery import open_hidden_nursery
from ..calls.call import CallSpec
from ..replicas.member import Member
from .driver import Driver


async def broadcast(driver: Driver, spec: CallSpec, membership: trio.Event) -> dict[str, Any]:
    """Make a call of its own for each member that passes ``spec.where``."""
    door, table = driver.door, driver.door.table
    door.guard.check()
    await trio.lowlevel.checkpoint()
    if table.snapshot_id is None:
        with trio.move_on_after(table.settings.no_replica_timeout):
            await membership.wait()
    door.guard.check()
    if table.snapshot_id is None:
        raise door.queue.placement.no_replica()
    members = [m for m in table.members.values() if spec.where is None or spec.where(m.replica)]
    results: dict[str, Any] = {}
    answered = trio.Event()

    async def call_one(member: Member) -> None:
        try:
            own = door.enter(CallSpec(spec.request, only=member))
            results[member.replica.id] = await driver.call(own)
        except Exception as error:
            results[member.replica.id] = error
        if len(results) == len(members):
            answered.set()

    async with open_hidden_nursery() as nursery:
        for member in members:
            nursery.start_soon(call_one, member)
        if members:
            await answered.wait()
    return {member.replica.id: results[member.replica.id] for member in members}
