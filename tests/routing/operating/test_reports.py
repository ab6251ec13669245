import json
import time
from functools import partial

import pytest
import trio
import trio.testing

from tests.routing.fleet import Fleet, only, open_fleet, spread
from tests.support.serving import Restartable
from trio_longpoll import (
    BackPressureError,
    LimitError,
    SourceUnavailableError,
    open_client,
    open_router,
)
from trio_longpoll._routing.operating.reports import read_report


async def values(source):
    return [each.value for each in (await source.get(prefixes=["_routers/s/"])).changed.values()]


async def report_of(source):
    (value,) = await values(source)
    return read_report(value)


async def test_a_router_writes_nothing_unless_it_is_asked_to(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        await router.call(None)
        await trio.sleep(60)
        assert fleet.host.statistics().publishes == 1


async def test_a_report_says_how_each_replica_does_and_goes_with_its_router(autojump_clock):
    async with open_fleet("abcd") as (_, fleet):
        fleet.add("a", "b", version="v1")
        for id, seconds in zip("abcd", [0.01, 0.01, 0.1, 0.01], strict=True):
            fleet[id].seconds = seconds
        fleet["d"].failing = True
        before = time.time()
        async with open_router(fleet.host, "s", fleet, report=True) as router:
            # The policy avoids both of these, so chance alone may send them too few calls.
            for _ in range(5):
                router.submit(None, where=only("c"))
                router.submit(None, where=only("d"))
            for _ in range(500):
                router.submit(None)
                await trio.sleep(0.01)
            report = await report_of(fleet.host)
        assert await values(fleet.host) == []
    a, b, c, d = (report.replicas[id] for id in "abcd")
    assert before - 0.1 < report.started < report.time + 0.1
    assert report.calls == pytest.approx(100, rel=0.02)
    assert report.versions["v1"] == pytest.approx(a.calls + b.calls, rel=0.02)
    assert (a.latency, a.slowness, a.errors, a.reason) == (0.01, 1, 0, "")
    assert c.latency == 0.1 and c.slowness > 4
    assert d.state == "ejected" and "calls failed in a row" in d.reason
    assert next(iter(report.replicas)) == "d"


async def test_a_report_shows_the_queue_the_shed_calls_and_bad_settings(autojump_clock):
    async with open_fleet("a", capacity=1, max_queued_requests=2, report=True) as (router, fleet):
        fleet.host.notify_changed({"_services/s": {"slow_start": -1}})
        for _ in range(3):
            router.submit(trio.Event())
        for _ in range(50):
            with pytest.raises(BackPressureError):
                router.submit(None)
            await trio.sleep(0.1)
        report = await report_of(fleet.host)
    assert (report.queued, report.in_flight, round(report.shed)) == (2, 1, 10)
    assert "slow_start" in report.settings_error


async def test_a_removed_replica_is_reported_until_its_calls_have_ended(autojump_clock):
    async with open_fleet("a", report=True) as (router, fleet):
        router.submit(gate := trio.Event())
        await trio.sleep(1)
        fleet.remove("a")
        await trio.sleep(5)
        replica = (await report_of(fleet.host)).replicas["a"]
        assert (replica.state, replica.in_flight) == ("draining", 1)
        gate.set()
        await trio.sleep(2)
        assert (await report_of(fleet.host)).replicas == {}


async def test_reports_are_bounded_in_size_and_rate_and_an_idle_router_is_quiet(autojump_clock):
    async with open_fleet([str(n) for n in range(500)], report=True) as (router, fleet):
        for _ in range(60):
            await spread(router, 20)
            await trio.sleep(1)
        assert 10 < fleet.host.statistics().publishes < 20
        (value,) = await values(fleet.host)
        assert (len(value["replicas"]), value["omitted"]) == (200, 300)
        assert len(json.dumps(value)) < 25_000
        await trio.sleep(70)
        before = fleet.host.statistics().publishes
        await trio.sleep(600)
        assert fleet.host.statistics().publishes == before


async def test_the_report_is_back_after_the_server_has_restarted(network, nursery):
    server = await Restartable(nursery).start()
    async with open_client(server.url) as client, open_router(client, "s", Fleet(), report=True):
        await trio.sleep(5)
        await server.stop()
        await trio.sleep(60)
        await server.start()
        await trio.sleep(30)
        assert await report_of(server.host)


def lose_next_write(source, monkeypatch, error=None):
    """Have one publish time out, as on a paused server. The channel gives a way to deliver it."""
    send, receive = trio.open_memory_channel(1)
    publish = type(source).publish

    async def lose(*arguments, **options):
        monkeypatch.setattr(type(source), "publish", publish)
        send.send_nowait(partial(publish, *arguments, **options))
        raise error or SourceUnavailableError("no answer", maybe_applied=True)

    monkeypatch.setattr(type(source), "publish", lose)
    return receive


@pytest.mark.parametrize("error", [None, LimitError("the server is full")])
async def test_a_report_outlasts_a_write_that_fails(autojump_clock, monkeypatch, error):
    # Its removal would tell `register` that the router has let go of every replica.
    async with open_fleet("a", report=True) as (_, fleet):
        await trio.sleep(5)
        lost = lose_next_write(fleet.host, monkeypatch, error)
        fleet.add("b")
        await lost.receive()
        await trio.testing.wait_all_tasks_blocked()
        assert set((await report_of(fleet.host)).replicas) == {"a"}
        await trio.sleep(5)
        assert set((await report_of(fleet.host)).replicas) == {"a", "b"}


async def test_a_write_that_arrives_late_does_not_leave_an_old_report(autojump_clock, monkeypatch):
    async with open_fleet("a", report=True) as (_, fleet):
        await trio.sleep(5)
        lost = lose_next_write(fleet.host, monkeypatch)
        fleet.add("b")
        deliver = await lost.receive()
        fleet.add("c")
        await trio.sleep(60)
        await deliver()
        assert "c" not in (await report_of(fleet.host)).replicas
        await trio.sleep(15)
        assert set((await report_of(fleet.host)).replicas) == {"a", "b", "c"}


async def test_a_router_that_may_not_write_says_so_once_and_routes(network, nursery, caplog):
    server = await Restartable(
        nursery, token="the-writing-token", read_token="the-reading-one"
    ).start()
    fleet = Fleet(server.host)
    fleet.add("a")
    async with (
        open_client(server.url, token="the-reading-one") as client,
        open_router(client, "s", fleet, report=True) as router,
    ):
        await trio.sleep(100)
        assert await router.call(None) == "a"
    assert caplog.text.count("cannot write the report") == 1


@pytest.mark.parametrize("value", [None, {}, {"format": 2}, {"format": 1, "queued": -1}])
def test_what_is_no_report_is_refused(value):
    with pytest.raises(ValueError, match=r"."):
        read_report(value)
