"""Each operation is cancelled at its first scheduler step, then its second, and so on."""

from itertools import count

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.routing.fleet import Fleet, is_idle, open_fleet, open_local, spread
from trio_longpoll import (
    CallCancelledError,
    Hedge,
    Replica,
    ReplicaBusyError,
    ReplicaUnavailableError,
    open_host,
    open_router,
    register,
)


class Canceller(trio.abc.Instrument):
    def __init__(self, steps):
        self.steps = steps
        self.scope = trio.CancelScope()
        self.step()

    def step(self):
        if self.steps == 0:
            self.scope.cancel()
        self.steps -= 1

    def after_task_step(self, task):
        self.step()


def all_tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return {task}.union(*map(all_tasks, children))


async def cancel_everywhere(operation, is_clean):
    await wait_all_tasks_blocked()
    tasks = all_tasks()
    for steps in count():
        canceller = Canceller(steps)
        trio.lowlevel.add_instrument(canceller)
        with canceller.scope:
            await operation()
        trio.lowlevel.remove_instrument(canceller)
        await trio.sleep(20)
        assert is_clean(), f"cancelled after {steps} steps"
        assert all_tasks() == tasks
        if not canceller.scope.cancel_called:
            assert steps > 1
            return


async def call(router):
    await router.call(None)


async def submit(router):
    pending = router.submit(None)
    try:
        await pending.result()
    finally:
        pending.cancel()


async def reserve(router):
    async with router.reserve():
        await trio.sleep(1)


async def broadcast(router):
    await router.broadcast(None)


@pytest.mark.parametrize("situation", ["idle", "queued", "refused", "retried"])
@pytest.mark.parametrize("operation", [call, submit, reserve, broadcast])
async def test_a_cancelled_call_frees_its_place_and_its_slot(autojump_clock, operation, situation):
    errors = {"refused": ReplicaBusyError(1), "retried": ReplicaUnavailableError("lost", False)}
    async with open_fleet("a", capacity=1) as (router, fleet):
        script = fleet["a"]
        script.seconds = 1

        def fail_once():
            script.call_error = None
            return errors[situation]

        async def run():
            if situation == "queued":
                router.submit(None)
            elif situation in errors:
                script.call_error = fail_once
            await operation(router)

        await cancel_everywhere(run, lambda: is_idle(router) and not script.ongoing)
        assert script.cancelled or operation is reserve or situation == "retried"


async def test_a_cancelled_stream_frees_its_slot_and_stops_the_replica(autojump_clock):
    running = set()

    async def produce(request):
        running.add(request)
        try:
            for number in range(2):
                await trio.sleep(1)
                yield number
        finally:
            running.remove(request)

    async def read():
        async with router.stream(object()) as chunks:
            assert [chunk async for chunk in chunks] == [0, 1]

    async def read_two():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read)
            nursery.start_soon(read)

    async with open_local({"a": produce}, capacity=1) as router:
        await cancel_everywhere(read_two, lambda: is_idle(router) and not running)


@pytest.mark.parametrize("streams", [False, True])
async def test_a_cancelled_hedge_or_timed_attempt_leaves_nothing(autojump_clock, streams):
    async def run():
        if streams:
            async with router.stream(None, idempotent=True) as chunks:
                await chunks.receive()
        else:
            await router.call(None, idempotent=True)

    def is_clean():
        return is_idle(router) and not any(each.ongoing or each.streams for each in fleet.values())

    options = {"hedge": Hedge(quantile=0, ratio=1), "attempt_timeout": 5, "ejection": None}
    async with open_fleet("ab", capacity=1, **options) as (router, fleet):
        await spread(router, 20)
        for script in fleet.values():
            script.seconds = script.head_seconds = 1
        await cancel_everywhere(run, is_clean)
        assert router.statistics().hedges


async def test_a_cancelled_router_leaves_no_connection_listener_or_callback(autojump_clock):
    owed = set()

    async def run():
        async with open_router(host, "s", fleet) as router:
            for _ in range(3):
                owed.add(pending := router.submit(None))
                pending.add_done_callback(owed.remove)
            await router.call(None)

    def is_clean():
        held = [script.connections + script.ongoing for script in fleet.values()]
        return not (owed or any(held) or host.statistics().listeners)

    async with open_host() as host:
        fleet = Fleet(host)
        fleet.add("a", "b", max_ongoing_requests=1)
        await cancel_everywhere(run, is_clean)


async def test_a_cancelled_registration_leaves_no_key_lease_or_listener(autojump_clock):
    async def run():
        async with register(host, "s", Replica("a", "x"), ttl=600) as registration:
            await registration.update(weight=2)

    def is_clean():
        statistics = host.statistics()
        return statistics.keys == statistics.leases == statistics.listeners == 0

    async with open_host() as host:
        await cancel_everywhere(run, is_clean)


async def test_a_cancelled_update_applies_wholly_or_not_at_all(autojump_clock):
    async with (
        open_host() as host,
        register(host, "s", Replica("a", "a")) as registration,
        open_router(host, "s", Fleet()) as router,
    ):
        weights = count(2)
        await cancel_everywhere(
            lambda: registration.update(weight=next(weights)),
            lambda: router.statistics().replicas["a"].replica == registration.replica,
        )


async def test_a_call_cancelled_before_it_starts_is_never_sent(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        with trio.CancelScope() as scope:
            scope.cancel()
            await router.call(None)
        (pending := router.submit(None)).cancel()
        with pytest.raises(CallCancelledError):
            await pending.result()
        assert "call" not in fleet["a"].log


async def test_an_attempt_that_times_out_after_the_router_has_closed_ends_its_call(autojump_clock):
    async def call():
        with trio.fail_after(60), pytest.raises(trio.ClosedResourceError):
            await router.call(None, idempotent=True)

    opening = open_fleet("a", attempt_timeout=2)
    async with trio.open_nursery() as nursery, opening as (router, fleet):
        fleet["a"].seconds = 100
        nursery.start_soon(call)
        await trio.sleep(0.5)
        fleet.remove("a")
        await trio.sleep(0.5)
    assert is_idle(router)
