"""Which named tokens hold a lease.

Whoever can end a lease can remove its keys, so a token that may not write every key may use only
the leases that it took. A server cannot simply remember those: a lease outlives a restart, and its
holder may renew it through any other server of the same state.

So the state itself remembers. When such a token takes a lease, the server publishes the key
``_leases/ID/NAME`` under that lease. The key reaches every server, lasts exactly as long as the
lease, and is in no narrow grant. Nothing here is secret, so knowing a lease's id is of no use.
"""

from contextlib import suppress

from ..._core.backend import Backend
from ..._core.errors import ConflictError, LeaseLostError
from ..._core.publish import Publish

HOLDERS = "_leases/"


def holders_of(lease_id: str) -> str:
    """The prefix of the keys that name a lease's holders."""
    return f"{HOLDERS}{lease_id}/"


async def add_holder(backend: Backend, lease_id: str, name: str) -> None:
    record = {holders_of(lease_id) + name: b"true"}
    with suppress(LeaseLostError):  # A very short lease has run out. Its first use will say so.
        await backend.publish(Publish.of_json(record, (), lease_id, {}))


async def is_holder(backend: Backend, lease_id: str, name: str) -> bool:
    key = holders_of(lease_id) + name
    if key in backend.hub.changes.updates:
        return True
    # A relay's or an etcd front end's copy may be behind. The condition of a publish is checked
    # where the state really is, so ask with one that changes nothing.
    try:
        await backend.publish(Publish.of_json({}, (), None, {key: None}))
    except ConflictError:
        return True
    return False
