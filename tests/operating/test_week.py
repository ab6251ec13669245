"""An operator's week, under steady load. No process is told more than its address and version."""

import json
import signal
import sys
from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path

import trio
from trio_util import AsyncValue

from tests.support.programs import free_port, open_child
from tests.support.serving import ask
from tests.test_guides import shell_variables
from trio_longpoll import open_client, open_value, open_view
from trio_longpoll._core.tasks.nursery import open_hidden_nursery

COMMAND = (sys.executable, "-m", "trio_longpoll")
SERVER = (sys.executable, Path(__file__).with_name("noting_program.py"), "{port}")
VERSIONS = {"a": "v1", "b": "v1", "drained": "v1", "no share": "v2"}
GATEWAYS = ("east", "west")
CALLERS = 4
CLOSED = {"closed": True}


class Site:
    """A state server, registered replicas and gateways, each a process, and their callers."""

    def __init__(self, folder, stack):
        ports = {name: free_port() for name in ("serve", *VERSIONS, *GATEWAYS)}
        self.urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
        self._commands = {"serve": ["serve", "--port", ports["serve"]]}
        for name in GATEWAYS:
            self._commands[name] = ["gateway", "llm", "--port", ports[name], "--drain-delay=0"]
        for name, version in VERSIONS.items():
            register = ["register", "llm", self.urls[name], "--version", version]
            self._commands[name] = [*register, "--", *SERVER, name]
            (folder / name).touch()
        self._folder, self._stack = folder, stack
        self._options = {"cwd": folder, "env": shell_variables(self.urls["serve"])}
        self._children = {}
        #: The gateways that callers use, as a load balancer would have them.
        self._in_service = []
        self._answered = [AsyncValue(0) for _ in range(CALLERS)]

    async def start(self, name):
        child = open_child(*COMMAND, *self._commands[name], **self._options)
        self._children[name] = await self._stack.enter_async_context(child)
        if name not in VERSIONS:
            assert await self._children[name].read_line() == self.urls[name]
        if name in GATEWAYS:
            self._in_service.append(name)

    async def stop(self, name, number=signal.SIGTERM):
        if name in GATEWAYS:
            self._in_service.remove(name)
            await self.let_calls_pass(1)
        self._children[name].process.send_signal(number)
        await self._children[name].process.wait()

    async def run(self, *words):
        done = await trio.run_process([*COMMAND, *words], capture_stdout=True, **self._options)
        return done.stdout.decode()

    async def keep_calling(self, caller):
        for turn in count():
            gateway = self._in_service[turn % len(self._in_service)]
            answer = await ask(self.urls[gateway], "POST", "/")
            assert answer.status == 204, answer.body
            self._answered[caller].value += 1

    def calls(self):
        """How many calls have reached each replica, whether or not it answered."""
        return {name: (self._folder / name).stat().st_size for name in VERSIONS}

    async def let_calls_pass(self, each=15):
        """Wait for so many more answers to each caller. Give the replicas called meanwhile."""
        before = self.calls()
        for answered, goal in [(it, it.value + each) for it in self._answered]:
            await answered.wait_value(goal.__le__)
        return {name for name, calls in self.calls().items() if calls > before[name]}

    async def wait_until_called(self, *names):
        while await self.let_calls_pass() != set(names):
            pass


async def test_drains_splits_and_flags_hold_through_tuning_restarts_and_a_restore(tmp_path):
    def id_of(name):
        ids = {record["address"]: key.split("/")[-1] for key, record in listed.value.items()}
        return ids.get(site.urls[name])

    async def check(step):
        await site.let_calls_pass()
        assert {name: site.calls()[name] for name in idle} == idle, step
        assert (await client.get("flags/shop")).changed["flags/shop"].value == CLOSED, step

    async def refuse_a_change():
        raise AssertionError(f"the flag became {await flag.wait_value(lambda it: it != CLOSED)}")

    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        site = Site(tmp_path, await enter(AsyncExitStack()))
        for name in ("serve", *VERSIONS, *GATEWAYS):
            await site.start(name)
        await site.run("put", "flags/shop", json.dumps(CLOSED))
        client = await enter(open_client(site.urls["serve"]))
        flag = await enter(open_value(client, "flags/shop", default={"closed": False}))
        listed = await enter(open_view(client, prefixes=["replicas/llm/"]))
        await listed.wait_value(lambda records: len(records) == len(VERSIONS))
        nursery = await enter(open_hidden_nursery())
        nursery.start_soon(refuse_a_change)
        for caller in range(CALLERS):
            nursery.start_soon(site.keep_calling, caller)
        await site.wait_until_called(*VERSIONS)

        await site.run("split", "llm", "v1=100", "v2=0")
        await site.run("drain", "llm", id_of("drained"))
        await site.wait_until_called("a", "b")
        idle = {name: site.calls()[name] for name in ("drained", "no share")}

        await site.run("put", "_services/llm", '{"max_queued_requests": 500}')
        await site.run("configure", "llm", "attempt_timeout=30")
        await check("tuning")
        backup = await site.run("export")
        await trio.Path(tmp_path / "backup.json").write_text(backup)

        for number in (signal.SIGTERM, signal.SIGKILL):
            await site.stop("serve", number)
            await site.let_calls_pass()
            await site.start("serve")
            await check(f"serve's restart after {number.name}")
        for name in VERSIONS:
            await site.stop(name)
            await listed.wait_value(lambda _, name=name: not id_of(name))
            await site.start(name)
            await listed.wait_value(lambda _, name=name: id_of(name))
            await check(f"the restart of {name}")
            await site.wait_until_called("a", "b")
        for name in GATEWAYS:
            await site.stop(name)
            await site.start(name)
            await check(f"the restart of {name}")

        await site.run("put", "a slip", "1")
        await site.run("configure", "llm", "attempt_timeout=60")
        await site.run("load", "backup.json", "--prune", "")
        assert json.loads(await site.run("export")) == json.loads(backup)
        await check("the restore")

        # The two idle replicas were there to be called all along.
        await site.run("drain", "llm", id_of("drained"), "--undo")
        await site.run("split", "llm", "--clear")
        await site.wait_until_called(*VERSIONS)
