"""The Java and JavaScript clients, against a real server that restarts."""

import json
import os
import subprocess

import pytest

from tests.support.programs import EXAMPLES, free_port, open_child, require
from tests.support.serving import Restartable

ODD_KEY = 'p é/"\\\t\x01🔑,:}'


def as_java_prints(state):
    compact = {"separators": (",", ":"), "ensure_ascii": False}
    return (
        "{" + ", ".join(f"{k}={json.dumps(v, **compact)}" for k, v in sorted(state.items())) + "}"
    )


@pytest.mark.parametrize(("program", "file"), [("java", "JavaClient.java"), ("node", "client.mjs")])
async def test_the_client_follows_changes_removals_and_a_restart(nursery, program, file):
    command = [require(program), EXAMPLES / file]
    state = {"p é/a": {"x": [1, "]"]}, ODD_KEY: "two\nlines\u2028"}
    server = await Restartable(nursery, free_port(), token="t").start(state={**state, "other": 0})

    async def expect(state):
        line = await child.read_line()
        assert line == as_java_prints(state) if program == "java" else json.loads(line) == state

    environment = {**os.environ, "TRIO_LONGPOLL_TOKEN": "t", "LC_ALL": "C.UTF-8"}
    async with open_child(
        *command, server.url, "p é/", env=environment, stderr=subprocess.DEVNULL
    ) as child:
        await expect(state)
        server.host.notify_changed({"p é/a": None, "p é/b": 2}, remove=[ODD_KEY])
        await expect({"p é/a": None, "p é/b": 2})
        await server.stop()
        await server.start(state={"p é/c": 3})
        await expect({"p é/c": 3})
        await server.stop()
        await server.start(token="another")
        assert await child.process.wait() != 0
