from functools import partial

import attrs
import pytest
import trio
import trio.testing

from tests.support.serving import Restartable
from trio_longpoll import lead, open_client, open_server, open_value, open_view, run_callbacks

settle = trio.testing.wait_all_tasks_blocked


@attrs.frozen
class Quota:
    rps: int = attrs.field(validator=attrs.validators.ge(0))


async def test_a_bad_value_is_logged_and_the_last_good_one_kept(host, caplog):
    host.notify_changed({"quota": {"rps": 1}})
    async with open_value(host, "quota", type=Quota) as quota:
        for bad in ({"rps": "many"}, {"rps": -1}, None):
            caplog.clear()
            host.notify_changed({"quota": bad})
            await settle()
            assert quota.value == Quota(1)
            assert "'quota'" in caplog.text


async def test_without_a_default_a_lenient_opening_waits_for_a_good_value(host, nursery):
    async def publish():
        for value in ("bad", {"rps": 3}):
            await settle()
            host.notify_changed({"quota": value})

    nursery.start_soon(publish)
    async with open_value(host, "quota", type=Quota, require_valid=False) as quota:
        assert quota.value == Quota(3)


async def test_a_removal_restores_the_default_or_keeps_the_last_value(host):
    host.notify_changed({"a": 1})
    async with open_value(host, "a", default=None) as one, open_value(host, "a") as two:
        host.notify_changed(remove=["a"])
        await settle()
        assert (one.value, two.value) == (None, 1)


async def test_equal_values_are_not_dropped(host):
    host.notify_changed({"a": 0})
    async with open_value(host, "a") as value:
        values = value.eventual_values()
        assert await anext(values) == 0
        for each in (False, False):
            host.notify_changed({"a": each})
            assert await anext(values) is False
        await values.aclose()


async def test_eventual_values_skips_to_the_newest_that_matches(host):
    async with open_value(host, "a", default=0) as value:
        evens = value.eventual_values(lambda number: number % 2 == 0)
        assert await anext(evens) == 0
        for number in (2, 3, 4):
            host.notify_changed({"a": number})
            await settle()
        assert await anext(evens) == 4


async def test_held_for_waits_out_a_flap(autojump_clock, host, nursery):
    async def flap():
        for up in (True, False, True):
            host.notify_changed({"up": up})
            await trio.sleep(1)

    async with open_value(host, "up", default=False) as up:
        nursery.start_soon(flap)
        assert await up.wait_value(True, held_for=5)
        assert trio.current_time() == 7


async def test_a_predicates_error_goes_to_the_task_that_waits(host):
    async with open_value(host, "a", default=1) as value:
        host.notify_changed({"a": None})
        with pytest.raises(TypeError):
            await value.wait_value(lambda number: number > 1)
        host.notify_changed({"a": 2})
        await value.wait_value(2)


async def test_after_its_block_a_value_is_readable_but_ends_waits(host):
    async with open_value(host, "a", default=1) as value:
        values = value.eventual_values()
        await anext(values)
    assert value.value == await value.wait_value(1) == 1
    assert host.statistics().listeners == 0
    for wait in (lambda: value.wait_value(2), values.__anext__):
        with pytest.raises(trio.ClosedResourceError):
            await wait()


async def test_a_view_is_swapped_whole(host):
    host.notify_changed({"p/a": 1, "p/b": 1})
    async with open_view(host, prefixes=["p/"], wait=False) as view:
        before = view.value
        host.notify_changed({"p/a": 2}, remove=["p/b"])
        await settle()
    assert (before, view.value) == ({"p/a": 1, "p/b": 1}, {"p/a": 2})
    with pytest.raises(TypeError):
        view.value["p/a"] = 3


async def test_wait_false_starts_on_the_defaults_with_no_server(network, nursery):
    server = Restartable(nursery)
    async with (
        open_client(server.url) as client,
        open_value(client, "a", default=0, wait=False) as value,
        open_view(client, "a", wait=False) as view,
    ):
        assert (value.value, view.value, trio.current_time()) == (0, {}, 0)
        await server.start(state={"a": 1})
        await value.wait_value(1)
        await view.wait_value({"a": 1})


async def test_keep_on_reset_outlasts_a_host_that_restarts_empty(network, nursery):
    server = await Restartable(nursery).start(state={"stop": True})
    async with (
        open_client(server.url) as client,
        open_value(client, "stop", default=False) as plain,
        open_value(client, "stop", default=False, keep_on_reset=True) as kept,
        open_view(client, "stop", keep_on_reset=True) as view,
    ):
        await server.stop()
        await server.start()
        await plain.wait_value(False)
        await settle()
        assert (kept.value, view.value) == (True, {"stop": True})
        await client.publish({"stop": True})
        await client.publish(remove=["stop"])
        await kept.wait_value(False)
        await view.wait_value({})


async def test_bad_arguments_are_refused(host):
    with pytest.raises(ValueError, match="needs a default"):
        await open_value(host, "a", wait=False).__aenter__()
    with pytest.raises(TypeError):
        await open_value(host, "a", type=Quota | dict).__aenter__()
    with pytest.raises(TypeError, match="'a' is not callable"):
        await run_callbacks(host, {"a": None})
    assert host.statistics().listeners == 0


async def test_callbacks_run_on_the_calling_task_and_their_error_comes_out(host):
    calls = []

    async def slowly(value):
        await trio.lowlevel.checkpoint()
        calls.append((value, trio.lowlevel.current_task()))
        host.notify_changed(remove=["b"])

    def removed(key):
        raise KeyError(key)

    host.notify_changed({"a": 1, "b": 2})
    with pytest.raises(KeyError, match="b"):
        await run_callbacks(host, {"a": slowly, "b": slowly}, on_removed=removed)
    assert calls == [(1, trio.lowlevel.current_task()), (2, trio.lowlevel.current_task())]
    assert host.statistics().listeners == 0


@pytest.mark.parametrize("options", [{}, {"default": False}, {"default": False, "wait": False}])
async def test_a_program_does_not_start_on_a_bad_value(host, options):
    host.notify_changed({"kill": "true"})
    with pytest.raises(ValueError, match=r"'kill' does not fit.*bool.*publish one that fits"):
        async with open_value(host, "kill", type=bool, **options):
            pytest.fail("it started")
    assert host.statistics().listeners == 0


async def test_an_absent_key_and_later_bad_values_do_not_stop_a_program(host):
    async with open_value(host, "kill", type=bool, default=False) as kill:
        assert (kill.value, kill.stale) == (False, False)
        for published, stale in [(True, False), ("no", True), (0, True), (True, False)]:
            host.notify_changed({"kill": published})
            await settle()
            assert (kill.value, kill.stale) == (True, stale)
    assert (host.statistics().bad_values, kill.stale) == (2, True)


async def test_a_bad_value_in_the_cache_does_not_stop_a_program_once_it_is_mended(host, tmp_path):
    host.notify_changed({"kill": "true"})
    async with open_server(host, port=0) as server:
        async with open_client(server.url, cache=tmp_path / "cache") as client:
            await client.get("kill")
        host.notify_changed({"kill": True})
        async with (
            open_client(server.url, cache=tmp_path / "cache", timeout=60) as client,
            open_value(client, "kill", type=bool, default=False) as kill,
        ):
            assert (kill.value, kill.stale) == (True, False)


async def test_a_default_that_stands_in_for_a_bad_value_shows_as_stale(host):
    host.notify_changed({"kill": "true"})
    async with open_value(host, "kill", type=bool, default=False, require_valid=False) as kill:
        assert (kill.value, kill.stale, host.statistics().bad_values) == (False, True, 1)
        host.notify_changed(remove=["kill"])
        await settle()
        assert (kill.value, kill.stale) == (False, False)


async def test_values_and_views_are_stale_while_cut_off_or_kept_past_a_reset(network, nursery):
    server = Restartable(nursery)
    async with (
        open_client(server.url) as client,
        open_value(client, "a", default=0, wait=False, keep_on_reset=True) as value,
        open_view(client, "a", wait=False, keep_on_reset=True) as view,
    ):
        seen = []
        for step in (
            trio.lowlevel.checkpoint,
            lambda: server.start(state={"a": 1}),
            server.stop,
            server.start,
            lambda: client.publish({"a": 2}),
        ):
            await step()
            await trio.sleep(10)
            assert (view.value.get("a", 0), view.stale) == (value.value, value.stale)
            seen.append((value.value, value.stale))
    assert seen == [(0, True), (1, False), (1, True), (1, True), (2, False)]


@pytest.mark.parametrize("mode", ["stream", "poll"])
async def test_a_reset_takes_nothing_from_readers_whose_keys_are_unchanged(network, nursery, mode):
    same = {"stop": True, "p/a": 1, "leader": "another"}
    server = await Restartable(nursery).start(state={**same, "p/b": 1})
    calls = []

    async def stand():
        async with lead(client, "leader"):
            calls.append("led")

    async with (
        open_client(server.url, mode=mode) as upstream,
        open_server(upstream, port=0) as relay,
        open_client(relay.url, mode=mode) as client,
        open_value(client, "stop", default=False) as value,
        open_view(client, "stop", prefixes=["p/"]) as view,
        trio.open_nursery() as readers,
    ):
        readers.start_soon(stand)
        follow = partial(run_callbacks, client, {"stop": calls.append}, on_removed=calls.append)
        await readers.start(follow)
        await server.stop()
        await server.start(state=same)
        await trio.sleep(60)
        assert client.statistics().resyncs == 1
        assert (value.value, value.stale, calls) == (True, False, [True])
        assert (view.value, view.stale) == ({"stop": True, "p/a": 1}, False)
        readers.cancel_scope.cancel()
