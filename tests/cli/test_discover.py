"""The ``discover`` command, and what ``status`` says of a target that cannot be read."""

import trio

from tests.routing.discovery.test_discover import Resolver
from trio_longpoll import discover, open_view

from .running import finish, open_command


async def test_the_command_lists_its_targets_until_it_is_stopped(server, host):
    flags = (f"--url={server.url}", "--max-ongoing-requests=3")
    async with (
        open_view(host, prefixes=["replicas/"]) as listed,
        open_command("discover", "llm", "http://127.0.0.1:1", *flags) as child,
    ):
        assert (await listed.wait_value(bool))["replicas/llm/127.0.0.1:1"][
            "max_ongoing_requests"
        ] == 3
        child.process.terminate()
        assert (await finish(child))[0] == 0
        await listed.wait_value({})


async def test_status_names_a_target_that_cannot_be_read(cli, host):
    trio.socket.set_custom_hostname_resolver(Resolver(llm=None))
    async with discover(host, "llm", "dns+http://llm.test"):
        for arguments in ([], ["llm"]):
            _, output, _ = await cli("status", *arguments)
            assert "problem: cannot read dns+http://llm.test (" in output
