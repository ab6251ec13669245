"""One request to every replica."""

from typing import Any

import trio

from ..._core.tasks.nursery import open_hidden_nursery
from ..calls.call import Call
from ..replicas.member import Member
from .driver import Dispatcher


async def broadcast(dispatcher: Dispatcher, call: Call, membership: trio.Event) -> dict[str, Any]:
    """Make a call of its own for each member that passes ``call.where``."""
    table = dispatcher.table
    dispatcher.guard.check()
    call.check()
    await trio.lowlevel.checkpoint()
    if not table.known:
        with trio.move_on_after(table.settings.no_replica_timeout):
            await membership.wait()
    dispatcher.guard.check()
    if not table.known:
        raise dispatcher.queue.placement.no_replica(call)
    members = [m for m in table.members.values() if call.where is None or call.where(m.replica)]
    results: dict[str, Any] = {}
    answered = trio.Event()

    async def call_one(member: Member) -> None:
        try:
            own = dispatcher.enter(Call(call.request, only=member))
            results[member.replica.id] = await dispatcher.send(own)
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
