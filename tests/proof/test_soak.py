"""Real processes under churn. The short run only keeps this working; the long one finds leaks."""

import json
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest
import trio

from tests.support.programs import ROOT, open_child
from tests.support.soak import SOAK

SECONDS = 600 if SOAK else 4
SAMPLES = 60 if SOAK else 12

#: What may be added between the second third of the run and the last. The first third fills the
#: history of removals, which then swings between its two bounds: hence the lowest sample of each.
SLACK = {"bytes": 4 * 2**20, "blocks": 3000 if SOAK else 30_000, "tasks": 12, "descriptors": 8}


def open_role(*arguments):
    command = sys.executable, "-m", "tests.proof.soak_program", *arguments
    return open_child(*command, cwd=ROOT, stdin=subprocess.PIPE)


async def vital_signs(child):
    await child.process.stdin.send_all(b"\n")
    return json.loads(await child.read_line())


async def kill_replicas(url):
    while True:
        async with open_role("replica", url) as victim:
            await victim.read_line()
            await trio.sleep(SECONDS / 40)
            victim.process.kill()
        await trio.sleep(1)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.timeout(SECONDS + 180)
async def test_memory_tasks_and_descriptors_stay_flat_under_churn():
    children = {}
    async with AsyncExitStack() as stack:

        async def start(role, *arguments):
            children[role] = await stack.enter_async_context(open_role(role, *arguments))
            return await children[role].read_line()

        server_url = await start("server")
        relay_url = await start("relay", server_url)
        await start("replica", server_url)
        await start("router", relay_url)
        await start("clients", relay_url)

        samples = {role: [] for role in children}
        async with trio.open_nursery() as nursery:
            nursery.start_soon(kill_replicas, server_url)
            for _ in range(SAMPLES):
                await trio.sleep(SECONDS / SAMPLES)
                for role, child in children.items():
                    samples[role].append(await vital_signs(child))
            nursery.cancel_scope.cancel()

        for child in reversed(children.values()):
            await child.process.stdin.aclose()
            assert await child.process.wait() == 0

    third = SAMPLES // 3
    for role, taken in samples.items():
        middle, last = (
            {sign: min(each[sign] for each in part) for sign in taken[0]}
            for part in (taken[third:-third], taken[-third:])
        )
        print(role, middle, last)
        for sign, slack in SLACK.items():
            assert last[sign] <= middle[sign] + slack, f"the {sign} of the {role} grow"
        if role in ("router", "clients"):
            assert taken[-1]["rounds"] > middle["rounds"], f"the {role} stopped working"
