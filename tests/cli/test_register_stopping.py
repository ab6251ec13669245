"""How long ``register`` keeps a server running once told to stop, on the virtual clock."""

from contextlib import asynccontextmanager

import pytest
import trio

from tests.routing.fleet import Fleet, Script
from tests.support.serving import Restartable
from trio_longpoll import Access, AuthError, Replica, open_client, open_router
from trio_longpoll._cli.program import parse_arguments
from trio_longpoll._cli.sidecar.checks import Checker
from trio_longpoll._cli.sidecar.listing import ServerListing
from trio_longpoll._core.leases.lease import Lease, LeaseKeeper
from trio_longpoll._core.source import backend_of
from trio_longpoll._core.tasks.nursery import open_hidden_nursery
from trio_longpoll._routing.discovery.registration import Registrar
from trio_longpoll._routing.operating.reports import fingerprint

REPLICA = Replica("a", "a")
REPORT = "_routers/s/1"
USING = {"format": 1, "using": [fingerprint(REPLICA)]}
#: The default --drain-delay, and that with the default --drain-timeout.
PROMPT, WHOLE = 1, 31


@pytest.fixture
async def state(network, nursery):
    return await Restartable(nursery).start()


async def well():
    return None


@asynccontextmanager
async def open_listed(state, token=None):
    """List the replica. Give a function that stops as SIGTERM does, and says how long it took."""

    async def follow():
        with following:
            await listing.follow(Checker(well, 1, 5, 3))
        unlisted.set()

    async def stop():
        began = trio.current_time()
        following.cancel()
        await unlisted.wait()
        await listing.drain(options, trio.Event())
        return trio.current_time() - began

    options = parse_arguments(["register", "s", "a:1", "--url", state.url])
    options.token = token
    following, unlisted = trio.CancelScope(), trio.Event()
    async with open_client(state.url, token=token) as client, open_hidden_nursery() as nursery:
        listing = ServerListing(client, "s", REPLICA, 10)
        nursery.start_soon(follow)
        await trio.sleep(5)
        yield stop


@asynccontextmanager
async def open_caller(state):
    fleet = Fleet()
    fleet["a"] = Script("a")
    async with (
        open_client(state.url) as client,
        open_router(client, "s", fleet) as router,
    ):
        await trio.sleep(5)
        yield router


async def after(seconds, action):
    await trio.sleep(seconds)
    await action()


@pytest.mark.parametrize(("others", "longest"), [(0, 1.5), (304, 5)])
async def test_a_stop_with_no_call_under_way_takes_one_report(state, others, longest):
    await state.host.publish({f"replicas/s/{n}": {"address": "a"} for n in range(others)})
    async with open_listed(state) as stop, open_caller(state):
        await trio.sleep(10)
        assert PROMPT <= await stop() < longest


async def test_a_stop_is_prompt_with_no_router_and_long_after_a_restart(state):
    async with open_listed(state) as stop:
        await state.stop()
        await state.start()
        await trio.sleep(30)
        assert await stop() == pytest.approx(PROMPT, abs=0.2)


@pytest.mark.parametrize(
    "report",
    [USING, "garbage", {"format": 2}, {"format": 1}, {"format": 1, "snapshot_id": "other-99"}],
)
async def test_a_report_that_does_not_show_its_router_done_is_waited_for(state, caplog, report):
    async with open_listed(state) as stop:
        await state.host.publish({REPORT: report, "_routers/t/2": USING})
        assert await stop() == pytest.approx(WHOLE, abs=0.2)
    assert "(--drain-timeout): router '1' " in caplog.text and "'2'" not in caplog.text


async def test_a_report_from_before_the_listing_is_waited_for(state):
    before = await state.host.publish({"other": 1})
    async with open_listed(state) as stop:
        await state.host.publish({REPORT: {"format": 1, "snapshot_id": before}})
        assert await stop() == pytest.approx(WHOLE, abs=0.2)


async def test_a_router_that_closes_is_waited_for_no_longer(state, nursery):
    async with open_listed(state) as stop:
        await state.host.publish({REPORT: USING})
        nursery.start_soon(after, 5, lambda: state.host.publish(remove=[REPORT]))
        assert await stop() == pytest.approx(5, abs=0.2)


async def test_a_router_whose_report_expires_is_still_waited_for(state):
    backend = backend_of(state.host)
    async with open_listed(state) as stop:
        lease_id, _ = await backend.grant(5)
        await state.host.publish({REPORT: USING}, lease=Lease(LeaseKeeper(lease_id, 5)))
        assert await stop() == pytest.approx(WHOLE, abs=0.2)


@pytest.mark.parametrize(("down", "up"), [(3, 4), (3, 9), (-0.2, -0.1), (-3, -2), (-8, 2)])
async def test_a_long_call_is_waited_for_whenever_the_state_server_restarts_empty(
    state, nursery, down, up
):
    async def finish():
        gate.set()

    gate = trio.Event()
    async with open_listed(state) as stop, open_caller(state) as router:
        router.submit(gate)
        nursery.start_soon(after, 10 + down, state.stop)
        nursery.start_soon(after, 10 + up, state.start)
        nursery.start_soon(after, 10 + 18, finish)
        await trio.sleep(10)
        assert 18 < await stop() < WHOLE - 2
        assert not any(each.state == "usable" for each in router.statistics().replicas.values())
    assert not (await state.host.get(prefixes=["replicas/"])).changed


async def test_a_state_server_that_stays_down_means_the_whole_wait(state, caplog):
    async with open_listed(state) as stop:
        await state.stop()
        assert WHOLE - PROMPT <= await stop() < WHOLE + 10
    assert "(--drain-timeout): the reports cannot be read" in caplog.text


async def test_a_token_that_may_not_read_reports_means_the_whole_wait(network, nursery, caplog):
    grant = {"token": "a-replica's-token", "read": ["replicas/s/"], "write": ["replicas/s/"]}
    state = await Restartable(nursery, access=Access({"replica": grant})).start()
    async with open_listed(state, grant["token"]) as stop:
        assert await stop() == pytest.approx(WHOLE, abs=0.2)
    assert "let the token read '_routers/s/'" in caplog.text


@pytest.mark.parametrize(("applied", "shortest", "longest"), [(True, 8, 10), (False, PROMPT, 3)])
async def test_a_stop_before_the_first_write_is_answered_waits_for_the_routers(
    state, nursery, monkeypatch, applied, shortest, longest
):
    async def write_unanswered(registrar, expect):
        monkeypatch.setattr(Registrar, "_write", write)
        if applied:
            await write(registrar, expect)
            registrar.snapshot_id = None
        await trio.sleep_forever()

    async def finish():
        gate.set()

    write, gate = Registrar._write, trio.Event()
    monkeypatch.setattr(Registrar, "_write", write_unanswered)
    async with open_caller(state) as router, open_listed(state) as stop:
        if applied:
            router.submit(gate)
        nursery.start_soon(after, 9, finish)
        await trio.sleep(1)
        assert shortest <= await stop() < longest
    assert not (await state.host.get(prefixes=["replicas/"])).changed


async def test_a_first_write_that_is_refused_is_not_waited_for(network, nursery):
    grant = {"token": "a-replica's-token", "read": ["replicas/s/"], "write": ["replicas/t/"]}
    state = await Restartable(nursery, access=Access({"replica": grant})).start()
    options = parse_arguments(["register", "s", "a:1", "--url", state.url])
    async with open_client(state.url, token=grant["token"]) as client:
        listing = ServerListing(client, "s", REPLICA, 10)
        with pytest.raises(AuthError):
            await listing.follow(Checker(well, 1, 5, 3))
        with trio.fail_after(PROMPT + 0.2):
            await listing.drain(options, trio.Event())
