"""The commands of the release's manual, typed into a shell."""

import re
import shutil
import subprocess

import pytest
import trio

from tests.support.programs import free_port, open_child, require
from tests.test_docs import blocks, steps
from tests.test_guides import follow, shell_variables

from .manual import PAGES, page

#: The guides that are one session in a shell.
GUIDES = [
    f"docs/guides/{name}.md" for name in ("roll-out", "production", "feature-flags", "model-fleet")
]

#: For each kind of command in the other pages, a sign in its output that it has done its job.
SIGNS = {
    "trio-longpoll serve": r"^http://127\.0\.0\.1:",
    "trio-longpoll gateway": r"^http://127\.0\.0\.1:",
    "trio-longpoll register": r" listed '",
    "trio-longpoll put": r"^set 1 key at ",
    "trio-longpoll get": r'"rps": 10',
    "trio-longpoll watch": r'^limits = {"rps": 10}',
    "trio-longpoll export": r"\A\Z",
    "trio-longpoll load": r"^set 1 key at ",
    "trio-longpoll status": r"^llm: 1 replica",
    "trio-longpoll drain": r"replica-3",
    "trio-longpoll replicas": r"replica-3",
    "curl -X PUT": r'{"snapshot_id":',
    "curl -N": r'^data: .*"rps":10',
}
KEEPS_RUNNING = re.compile(r"trio-longpoll (serve|gateway|register)|watch|curl -N")

COMMANDS = sorted(
    {
        re.sub(r" +(#.*|&)$", "", command)
        for name in PAGES
        for command, _ in steps(page(name))
        if name not in GUIDES and command.startswith(("trio-longpoll", "curl"))
    }
)


@pytest.mark.parametrize("name", GUIDES)
async def test_a_guide_goes_as_it_says(name, examples):
    # They stop all their jobs at once, and register would wait 30 s for the state server's return.
    await follow(page(name) + "```console\n$ kill -KILL $(jobs -p) || true\n```\n", examples)


@pytest.mark.parametrize("command", COMMANDS)
async def test_a_command_does_its_job(command, examples, host, server):
    require("curl")
    (sign,) = (sign for start, sign in SIGNS.items() if command.startswith(start))
    replica = {"address": "http://127.0.0.1:1"}
    host.notify_changed({"limits": {"rps": 10}, "replicas/llm/replica-3": replica})
    (examples / "backup.json").write_text('{"limits": 1}')
    (examples / "access.toml").write_text(
        blocks(page("docs/access.md"), "toml")[0]
        .replace('sha256 = "…"', f'sha256 = "{"0" * 64}"')
        .replace("…", "secret")
    )
    shutil.copy(examples / "demo_app.py", examples / "app.py")

    # Every port is a free one, and the one server on another machine is here.
    line = command.replace(":7411", f":{server.port}").replace("localhost", "127.0.0.1")
    line = line.replace("10.0.0.5:50051 --check grpc", f"127.0.0.1:{server.port} --check tcp")
    if re.match("trio-longpoll (serve|gateway)", line):
        line += f" --port {free_port()}"
    options = {"cwd": examples, "env": shell_variables(server.url), "stderr": subprocess.STDOUT}
    shell = [require("bash"), "-c", f"exec {line}"]
    if KEEPS_RUNNING.search(command):
        async with open_child(*shell, **options) as child:
            while not re.search(sign, await child.read_line()):
                pass
    else:
        done = await trio.run_process(shell, capture_stdout=True, **options)
        assert re.search(sign, done.stdout.decode(), re.MULTILINE)
