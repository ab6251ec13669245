import pytest

from tests.support.programs import free_port
from trio_longpoll.transports.http import open_replica


async def app(scope, receive, send):
    """Takes no part in the lifespan, and gets no request."""


@pytest.mark.parametrize("fixed", [True, False])
async def test_a_replica_keeps_its_id_through_a_restart_only_on_a_fixed_port(host, fixed):
    port, ids = free_port() if fixed else 0, set()
    for _ in range(2):
        async with open_replica(host, "s", app, port=port) as served:
            ids.add(served.replica.id)
    assert len(ids) == (1 if fixed else 2)
