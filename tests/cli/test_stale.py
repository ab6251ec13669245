"""The commands, through a server that is cut off from its source."""

import json

import pytest

from tests.cli.running import finish, open_command, state_of
from tests.support.batches import until
from trio_longpoll import open_client, open_server
from trio_longpoll._core.source import backend_of

STATE = {"limit": 1, "replicas/llm/a": {"address": "a", "version": "v1"}}


@pytest.fixture
async def relay(host, nursery):
    """The URL of a relay whose upstream server has gone."""

    async def serve_until_cancelled(task_status):
        async with open_server(host, port=0) as server:
            task_status.started(server.url)
            await until(lambda: stop)

    stop = False
    host.notify_changed(STATE)
    async with (
        open_client(await nursery.start(serve_until_cancelled), timeout=0.2) as upstream,
        open_server(upstream, port=0) as relay,
    ):
        await until(lambda: upstream.statistics().keys == len(STATE))
        stop = True
        await until(lambda: upstream.statistics().stale_reason)
        yield relay.url


async def test_get_prints_no_old_value(relay):
    async with open_command("get", "limit", "--url", relay) as child:
        code, err = await finish(child)
        assert (code, await child.process.stdout.receive_some()) == (6, b"")
    assert "cut off" in err and "--allow-stale" in err


@pytest.mark.parametrize(
    "words", ["get limit", "get --prefix l", "export --leased", "replicas llm"]
)
async def test_old_values_are_printed_only_if_asked_for(cli, relay, words):
    code, out, err = await cli(*words.split(), "--url", relay)
    assert (code, out) == (6, "") and "--allow-stale" in err
    code, out, err = await cli(*words.split(), "--url", relay, "--allow-stale")
    assert code == 0 and "1" in out and "may be out of date" in err


@pytest.mark.parametrize("flags", [[], ["--allow-stale"]])
async def test_export_says_how_to_get_a_relays_last_state(cli, relay, flags):
    code, out, err = await cli("export", "--url", relay, *flags)
    assert (code, out) == (6, "") and "--allow-stale --leased" in err


@pytest.mark.parametrize(
    "words",
    [
        "get absent",
        "export",
        "replicas absent",
        "status absent",
        "delete --prefix l",
        "split llm v1=1",
        "drain llm a",
        "configure llm slow_start=1",
        "put _services/llm {}",
        "load FILE --prune l",
    ],
)
async def test_nothing_is_decided_on_old_values(cli, host, tmp_path, words):
    # So it is with a server whose watch of etcd has fallen behind, and which can still write.
    host.notify_changed(STATE)
    backend_of(host).hub.freshness.mark_stale("the watch is behind")
    (tmp_path / "a.json").write_text('{"level": 2}')
    code, out, err = await cli(*(tmp_path / "a.json" if w == "FILE" else w for w in words.split()))
    assert (code, out) == (6, "") and "cut off" in err
    assert await state_of(host) == STATE


async def test_status_and_watch_go_on_and_say_so(cli, relay):
    code, out, _ = await cli("status", "--url", relay)
    assert code == 0 and out.startswith("this may be out of date")
    async with open_command("watch", "--json", "--url", relay) as child:
        assert json.loads(await child.read_line())["stale"] is True
        child.process.terminate()
        assert "may be out of date" in (await finish(child))[1]
