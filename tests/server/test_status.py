"""The route that gives the status of the services."""

import re
from collections import Counter

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from tests.support.serving import ask
from trio_longpoll import Reply, open_router, open_server
from trio_longpoll._core.state.batch import Update
from trio_longpoll._core.state.changes import ChangeSet
from trio_longpoll._routing.operating.reports import read_report
from trio_longpoll._server.access.grants import Scope
from trio_longpoll._server.access.tokens import Access
from trio_longpoll._server.page import build_page
from trio_longpoll._server.page.watch import names_to_watch
from trio_longpoll._server.routes import status
from trio_longpoll.testing import ScriptedReplicas


def fleet(routers, replicas):
    seen = {f"r{n}": {"calls": 1.5, "latency": 0.25} for n in range(replicas)}
    return {f"replicas/s/{id}": {"address": id} for id in seen} | {
        f"_routers/s/{n}": {"format": 1, "replicas": seen} for n in range(routers)
    }


@pytest.fixture
def joins(monkeypatch):
    """Has an item for each time that the keys were joined into a status."""
    made, real = [], status.status_steps
    monkeypatch.setattr(status, "status_steps", lambda *a, **k: made.append(1) or real(*a, **k))
    return made


async def test_it_joins_records_and_reports(host, url):
    host.notify_changed(fleet(routers=2, replicas=1) | {"other": 1})
    answer = (await ask(url, "GET", "/v1/status")).json
    [service] = answer.pop("services")
    [replica] = service["replicas"]
    assert (service["routers"], replica["state"], replica["calls"]) == (2, "ok", 3)
    assert answer.pop("readable") == answer.pop("grant") == [""]
    assert answer.pop("age") < 60
    assert answer == {
        "stale_seconds": None,
        "stale_reason": None,
        "watch": {"prefixes": ["o", "r"]},
    }


async def test_viewers_share_one_status_a_second_and_none_is_made_unless_keys_changed(
    network, host, joins
):
    async def routers_seen():
        return (await ask(server.url, "GET", "/v1/status")).json["services"][0]["routers"]

    host.notify_changed(fleet(routers=5, replicas=5))
    async with open_server(host) as server:
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(routers_seen)
        await trio.sleep(5)
        host.notify_changed({"other": 1})
        assert (await routers_seen(), len(joins)) == (5, 1)
        host.notify_changed(fleet(routers=6, replicas=5))
        assert (await routers_seen(), len(joins)) == (5, 1)
        await trio.sleep(1)
        assert (await routers_seen(), len(joins)) == (6, 2)


@pytest.mark.parametrize("falls_sick_at", [5.0, 5.35, 5.7])
async def test_the_page_is_told_of_a_slow_and_a_failing_replica_within_five_seconds(
    network, host, falls_sick_at
):
    """The page's requests are replayed on the virtual clock, with the delays in its script."""
    poll, redraw = (
        int(re.search(rb"const %b = (\d+);" % name, build_page()[0])[1]) / 1000
        for name in (b"POLL_MS", b"REDRAW_MS")
    )
    screens = [{}, {}, {}, {}]

    async def view(index):
        await trio.sleep(index / len(screens))  # Later viewers get a status that is being reused.
        while True:
            answer = (await ask(server.url, "GET", "/v1/status")).json
            [service] = answer["services"]
            due = trio.current_time() + poll - answer["age"] % poll
            await trio.sleep(redraw)
            sick = [each for each in service["replicas"] if each["severity"] == "sick"]
            screens[index] = {each["id"]: bool(each["reason"]) for each in sick}
            await trio.sleep_until(due)

    async def keep_calling():
        while True:
            await router.call(None)

    replicas = ScriptedReplicas(host)
    _, _, slow, failing = (replicas.add("s", id, delay=0.05) for id in "abcd")
    async with (
        open_server(host) as server,
        open_router(host, "s", replicas, report=True) as router,
        trio.open_nursery() as tasks,
    ):
        for index in range(len(screens)):
            tasks.start_soon(view, index)
            tasks.start_soon(keep_calling)
        await trio.sleep(falls_sick_at)
        assert screens == [{}] * 4
        slow.delay = 0.5
        failing.respond = lambda _: Reply(None, failed=True)
        await trio.sleep(5)
        tasks.cancel_scope.cancel()
    assert screens == [{"c": True, "d": True}] * 4


async def test_a_larger_fleets_status_is_made_less_often(network, host, joins):
    padded = {"format": 1, "unknown": "x" * 900_000}
    async with open_server(host) as server:
        for _ in range(10):
            host.notify_changed({f"_routers/s/{n}": padded for n in range(5)})
            await ask(server.url, "GET", "/v1/status")
            await trio.sleep(1)
    assert len(joins) == 2


async def test_other_tasks_run_between_one_report_and_the_next(host, monkeypatch):
    turns, read_at = 0, []

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await trio.lowlevel.checkpoint()

    monkeypatch.setattr(
        "trio_longpoll._routing.operating.status.read_report",
        lambda value: read_at.append(turns) or read_report(value),
    )
    host.notify_changed(fleet(routers=100, replicas=100))
    async with open_server(host, port=0) as server, trio.open_nursery() as nursery:
        nursery.start_soon(count_turns)
        await ask(server.url, "GET", "/v1/status")
        nursery.cancel_scope.cancel()
    # Trio runs the tasks of one pass in any order, so two reports can fall between two turns.
    assert len(read_at) == 100 and max(Counter(read_at).values()) <= 2


async def test_tokens_that_ask_in_the_same_second_each_get_only_their_own(serve, host):
    grants = {"all": [""], "one": ["replicas/s/r0"], "none": ["flags/"]}
    access = Access({f"{name}s": {"token": name, "read": read} for name, read in grants.items()})
    host.notify_changed(fleet(routers=1, replicas=2))
    seen = {}
    async with serve(host, access=access) as url:
        for token in grants:
            answer = (await ask(url, "GET", "/v1/status", authorization=f"Bearer {token}")).json
            services = answer["services"]
            seen[token] = [(r["id"], r["routers"]) for each in services for r in each["replicas"]]
        assert (await ask(url, "GET", "/v1/status")).status == 401
    assert seen == {"all": [("r0", 1), ("r1", 1)], "one": [("r0", 0)], "none": []}


TEXTS = st.builds(
    lambda length, tail: "_routers/"[:length] + tail,
    st.integers(0, 9),
    st.text("\0/_rs\U0010ffff", max_size=2),
)


@given(keys=st.sets(TEXTS.filter(bool)), readable=TEXTS)
def test_the_page_watches_all_that_it_may_read_but_the_reports(keys, readable):
    changes = ChangeSet()
    changes.record({key: Update(1, "a-1") for key in keys})
    names = names_to_watch(Scope(prefixes=(readable,)), changes)
    watched = {key for key in keys if key in names.keys or key.startswith(tuple(names.prefixes))}
    assert watched == {k for k in keys if k.startswith(readable) and not k.startswith("_routers/")}
    assert all(each.startswith(readable) for each in names.keys + names.prefixes)
