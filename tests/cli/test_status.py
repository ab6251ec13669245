import fcntl
import json
import os
import pty
import signal
import struct
import termios
import time

import pytest
import trio

from tests.cli.running import finish, open_command
from tests.cli.test_commands import HOSTILE
from tests.support.programs import ROOT, free_port
from tests.support.serving import Restartable
from trio_longpoll import Access, open_server

STATE = {
    "replicas/llm/a": {"address": "http://10.0.0.1:8000", "version": "v1"},
    "replicas/llm/b": {"address": "http://10.0.0.2:8000", "version": "v1"},
    "replicas/llm/c": {"address": "http://10.0.0.3:8000", "version": "v1"},
    "replicas/llm/d": {"address": "http://10.0.0.4:8000", "version": "v2"},
    "_services/llm": {"split": {"v1": 90, "v2": 10}},
    "_routers/llm/web-1": {
        "format": 1,
        "in_flight": 12,
        "calls": 200,
        "failures": 15,
        "shed": 10,
        "models": {
            "chat": {"calls": 150, "recent": 450, "failed": 15, "gave_up": 9, "waiting": 11},
            "embed": {"calls": 50, "recent": 150, "shed": 30, "waiting": 1},
        },
        "versions": {"v1": 170, "v2": 20},
        "replicas": {
            "a": {"in_flight": 5, "calls": 90, "recent": 270, "latency": 0.052},
            "b": {"in_flight": 4, "calls": 76, "recent": 228, "latency": 0.049},
            "c": {"in_flight": 2, "calls": 4, "recent": 20, "latency": 0.48, "slowness": 8.1},
            "d": {"in_flight": 1, "calls": 20, "recent": 60, "failed": 15, "latency": 0.05},
        },
    },
}


async def test_status_prints_what_the_guide_shows(cli, host, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    host.notify_changed(STATE | {"_services/llm2": {}})
    code, out, err = await cli("status", "llm")
    assert (code, err) == (0, "")
    assert f"$ trio-longpoll status llm\n{out}```" in (ROOT / "docs" / "operating.md").read_text()


async def test_with_no_service_named_it_shows_all_the_sickest_first(cli, host):
    host.notify_changed(STATE | {"replicas/chat/a": {"address": "a"}})
    status = json.loads((await cli("status", "--json"))[1])
    assert [each["service"] for each in status["services"]] == ["llm", "chat"]
    assert "no router reports" in (await cli("status"))[1]


@pytest.mark.parametrize("service", [(), ("llm",)])
async def test_nothing_to_show_is_exit_3(cli, service):
    code, out, err = await cli("status", *service)
    assert (code, out) == (3, "") and "replicas, settings or routers" in err


async def test_a_malformed_record_is_described_as_replicas_describes_it(cli, host):
    host.notify_changed({"replicas/llm/a": {"address": "a", "weight": "heavy"}})
    problem = json.loads((await cli("replicas", "llm", "--json"))[1])["problem"]
    assert f"a   malformed\n  {problem}\n" in (await cli("status", "llm"))[1]


@pytest.mark.parametrize("number", [10**400, 1e308, -1e308, 5e-324], ids=lambda n: str(n)[:7])
async def test_no_published_number_ends_a_command(cli, host, number):
    tuning = dict.fromkeys(["slow_start", "attempt_timeout", "max_queued_requests"], number)
    seen = dict.fromkeys(["calls", "errors", "latency", "slowness"], number)
    host.notify_changed(
        {
            "replicas/llm/a": {"address": "a", "version": "v1"},
            "replicas/llm/b": {"address": "b", "weight": number},
            "replicas/llm/c": {"address": "c", "max_ongoing_requests": number},
            "_services/llm": tuning | {"split": {"v1": number}, "hedge": {"delay": number}},
            "_routers/llm/r": {"format": 1, "versions": {"v1": number}, "replicas": {"a": seen}},
        }
    )
    for words in ["status", "status --json", "replicas llm", "drain llm a", "split llm v1=1"]:
        assert (await cli(*words.split()))[0] == 0


async def test_a_token_for_one_service_may_see_its_status(cli, host):
    host.notify_changed(STATE)
    grant = {"token": "t", "read": ["replicas/llm/", "_services/llm", "_routers/llm/"]}
    async with open_server(host, port=0, access=Access({"operator": grant})) as server:
        code, out, _ = await cli("status", "llm", "--url", server.url, "--token", "t")
    assert code == 0 and "wanted 90%" in out


async def test_other_peoples_text_cannot_steer_the_terminal(cli, host):
    view = {"state": "unavailable", "reason": HOSTILE}
    report = {"format": 1, "settings_error": HOSTILE, "replicas": {HOSTILE: view}}
    host.notify_changed(
        {
            f"replicas/{HOSTILE}/{HOSTILE}": {"address": HOSTILE, "version": HOSTILE},
            f"_services/{HOSTILE}": {"split": {HOSTILE: 1}, HOSTILE: 1},
            f"_routers/{HOSTILE}/r": report,
            f"_routers/{HOSTILE}/{HOSTILE}": HOSTILE,
        }
    )
    code, out, _ = await cli("status")
    assert code == 0 and out.count("é世") == 9
    assert all(line.isprintable() for line in out.split("\n"))


async def test_a_narrow_terminal_gets_no_line_too_long_and_loses_no_address(cli, host, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    address = "http://inference-7.gpu-pool.example.internal:8000"
    host.notify_changed(STATE | {"replicas/llm/inference-7": {"address": address}})
    out = (await cli("status"))[1]
    assert address in out and max(map(len, out.splitlines())) <= 80


async def test_watch_follows_changes_and_says_when_the_server_has_gone(nursery):
    async def next_status():
        return json.loads(await child.read_line())

    server = await Restartable(nursery, port=free_port()).start(state=STATE)
    async with open_command("status", "--watch", "--json", "--url", server.url) as child:
        assert len((await next_status())["services"][0]["replicas"]) == 4
        server.host.notify_changed(remove=STATE)
        assert await next_status() == {"services": [], "stale_reason": None}
        await server.stop()
        assert (await next_status())["stale_reason"]
        child.process.send_signal(signal.SIGINT)
        assert (await finish(child))[0] == 0


async def test_watch_redraws_a_terminal_with_as_much_as_fits(host, server):
    host.notify_changed(STATE)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 10, 80, 0, 0))
    async with (
        trio.lowlevel.FdStream(ours) as terminal,
        open_command("status", "--watch", "--url", server.url, stdout=theirs, env=os.environ),
    ):
        screen = b""
        with trio.fail_after(60):
            while b"more lines)" not in screen or not screen.endswith(b"\n"):
                screen += await terminal.receive_some()
        os.close(theirs)
    assert screen.startswith(b"\x1b[H\x1b[J") and screen.count(b"\n") == 9 and b"problem" in screen


async def test_it_looks_twice_at_a_late_report_since_a_clock_may_be_behind(cli, host, nursery):
    async def keep_reporting():
        while True:
            host.notify_changed({"_routers/llm/behind": {"format": 1, "time": time.time() - 100}})
            await trio.sleep(0.2)

    host.notify_changed({"_routers/llm/dead": {"format": 1, "time": time.time() - 100}})
    nursery.start_soon(keep_reporting)
    out = (await cli("status"))[1]
    assert "1 router reporting" in out and "router dead is left out" in out and " s ago" in out


async def test_a_late_report_is_not_blamed_on_its_router_alone(cli, host):
    # A server that hangs, or a relay of one, holds up every report long before it counts as stale.
    host.notify_changed({"_routers/llm/well": {"format": 1, "time": time.time() - 5}})
    assert "or the state server hangs" in (await cli("status", "--json"))[1]


async def test_a_named_service_is_shown_without_those_whose_names_start_alike(cli, host):
    await host.publish({"_services/s": {}, "_services/s2": {}, "replicas/s2/a": {"address": "a"}})
    status = json.loads((await cli("status", "s", "--json"))[1])
    assert [each["service"] for each in status["services"]] == ["s"]
