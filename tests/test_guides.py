"""The guides, followed in a real shell as a reader would follow them.

Whole guides start dozens of processes, so they run only in the soak. The other tests still check
each command's flags, in ``test_docs.py``.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
import trio

from tests.support.llama import write_model
from tests.support.programs import EXAMPLES, ROOT, free_port, open_child, require
from tests.support.soak import in_the_soak
from tests.test_docs import blocks, steps

GUIDES = ROOT / "docs" / "guides"


def matches(shown, output):
    """Whether output is as a guide shows it, where … is any text and spacing does not count."""
    parts = (re.escape("".join(part.split())) for part in shown.split("…"))
    return re.fullmatch(".*".join(parts), "".join(output.split())) is not None


def with_free_ports(text):
    ports = {port: str(free_port()) for port in ("7411", "8000", "8001", "8002", "8003")}
    text = re.sub(r"\b(7411|800\d)\b", lambda found: ports[found[0]], text)
    return text.replace(
        "trio-longpoll serve ", f"trio-longpoll serve --port {ports['7411']} "
    ), ports


def save_files(text, folder):
    """Save each block whose first line is a comment with a file's name."""
    for block in blocks(text, "python") + blocks(text, "toml"):
        if named := re.match(r"# (\S+\.\w+)\n", block):
            (folder / named[1]).write_text(block)


def shell_variables(url):
    """The environment of a reader who has the package on the PATH, and no token."""
    return {
        **{name: value for name, value in os.environ.items() if "TRIO_LONGPOLL" not in name},
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TRIO_LONGPOLL_URL": url,
        "no_proxy": "127.0.0.1",
    }


@asynccontextmanager
async def open_shell(folder, url):
    """Give a function that types a command into one bash, and stop its jobs afterwards."""

    async def type_in(line):
        await shell.process.stdin.send_all(f"{line}\necho $?\n".encode())
        return int(await shell.read_line())

    options = {"cwd": folder, "stdin": subprocess.PIPE, "process_group": 0}
    async with open_child(require("bash"), env=shell_variables(url), **options) as shell:
        try:
            yield type_in
        finally:
            # The newest job goes first, so that register can still reach the state server.
            with trio.move_on_after(30, shield=True):
                await type_in("for job in $(jobs -p | tac); do kill $job; wait $job; done")
            with suppress(ProcessLookupError):
                os.killpg(shell.process.pid, signal.SIGKILL)


async def follow(guide, folder):
    """Type each command of a guide's text, and compare its output with what is shown."""
    require("curl"), require("openssl")
    text, ports = with_free_ports(guide)
    save_files(text, folder)
    async with open_shell(folder, f"http://127.0.0.1:{ports['7411']}") as type_in:
        for number, (command, shown) in enumerate(steps(text)):
            output = folder / f"{number}.out"
            line = f"{{ {command}\n}} > {output.name} < /dev/null"
            status = await type_in(line)
            # A reader takes a moment between commands, in which processes start and changes spread.
            # So look at a job's output again, or repeat a command, until it is as shown.
            is_job = re.search(r"&( \w+=\$!)?$", command)
            with trio.move_on_after(60):
                while shown and not matches(shown, output.read_text()):
                    await trio.sleep(0.2)
                    status = status if is_job else await type_in(line)
            assert not shown or matches(shown, output.read_text()), (command, output.read_text())
            assert status == 0, command


@in_the_soak
async def test_the_model_fleet_goes_as_its_guide_says(tmp_path):
    require("llama-server")
    write_model(tmp_path / "smol.gguf")  # In place of the download.
    await follow((GUIDES / "model-fleet.md").read_text(), tmp_path)


@in_the_soak
@pytest.mark.parametrize("name", ["feature-flags", "roll-out", "production"])
async def test_a_guide_goes_as_it_says(name, tmp_path):
    shutil.copy(EXAMPLES / "engine.py", tmp_path)
    await follow((GUIDES / f"{name}.md").read_text(), tmp_path)


async def test_the_overload_program_prints_what_the_manual_says():
    [(command, shown)] = steps(ROOT / "docs" / "overload.md")
    program = ROOT / command.removeprefix("python ")
    done = await trio.run_process([sys.executable, "-W", "error", program], capture_stdout=True)
    assert done.stdout.decode() == shown
