"""What only a real process shows: signals, pipes and terminals."""

import json
import os
import pty
import signal
import subprocess

import pytest
import trio

from tests.cli.running import finish, open_command
from tests.support.programs import ROOT
from trio_longpoll._cli.program import build_parser


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
async def test_watch_prints_a_line_a_batch_until_a_signal(host, server, stop):
    since = host.notify_changed({"a": 0, "b": 0})
    host.notify_changed({"a": 1})
    async with open_command("watch", "--json", "--since", since, "--url", server.url) as child:
        assert list(json.loads(await child.read_line())["changed"]) == ["a"]
        snapshot_id = host.notify_changed({"c": "\x9b"}, remove=["a"])
        line = await child.read_line()
        batch = json.loads(line)
        assert line.isprintable()
        assert batch["changed"] == {"c": {"value": "\x9b", "snapshot_id": snapshot_id}}
        assert batch["removed"] == ["a"]
        child.process.send_signal(stop)
        assert await finish(child) == (0, "")


async def test_watch_is_readable_and_quiet_when_its_pipe_closes(host, server):
    host.notify_changed({"a": 1, "b\x1b": 2, "other": 3})
    async with open_command("watch", "a", "--prefix", "b", "--url", server.url) as child:
        assert [await child.read_line() for _ in range(3)][1:] == ["a = 1", '"b\\u001b" = 2']
        snapshot_id = host.notify_changed(remove=["a"])
        assert (await child.read_line()).endswith(snapshot_id)
        assert await child.read_line() == "a removed"
        await child.process.stdout.aclose()
        host.notify_changed({"a": 2})
        assert await finish(child) == (141, "")


@pytest.mark.parametrize(("command", "code"), [("watch", 0), ("export", 130)])
async def test_ctrl_c_ends_a_command_whose_reader_has_stalled(host, server, command, code):
    host.notify_changed({"a": "x" * 2**20})
    async with open_command(command, "--url", server.url) as child:
        await child.read_line()
        child.process.send_signal(signal.SIGINT)
        assert await finish(child) == (code, "")


@pytest.mark.parametrize(("no_color", "key"), [("", b"\x1b[36ma\x1b[0m"), ("1", b"a")])
async def test_a_terminal_gets_colour_unless_no_color(host, server, monkeypatch, no_color, key):
    host.notify_changed({"a": 1})
    monkeypatch.setenv("NO_COLOR", no_color)
    ours, theirs = pty.openpty()
    async with (
        trio.lowlevel.FdStream(ours) as terminal,
        open_command("get", "--prefix", "", "--url", server.url, stdout=theirs) as child,
    ):
        assert await finish(child) == (0, "")
        assert (await terminal.receive_some()).startswith(key + b" = 1")
        os.close(theirs)


async def test_with_no_arguments_it_prints_help():
    async with open_command(stdin=subprocess.DEVNULL) as child:
        assert (await child.read_line()).startswith("usage: trio-longpoll")
        assert await finish(child) == (0, "")


def test_every_flag_is_documented():
    [commands] = build_parser()._subparsers._group_actions
    missing = set()
    for command, parser in commands.choices.items():
        own = {"discover": "discovery"}.get(command, command)
        pages = [ROOT / "docs" / f"{name}.md" for name in ("cli", own)]
        text = "".join(page.read_text() for page in pages if page.exists())
        flags = {action.option_strings[-1] for action in parser._actions if action.option_strings}
        missing |= {f"{command} {flag}" for flag in flags if f"`{flag}" not in text}
    assert missing == set()
