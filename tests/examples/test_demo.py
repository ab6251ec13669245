import os
import re
import signal
import sys

import pytest
import trio

from tests.support.programs import EXAMPLES, open_child

#: Runs the demo where the optional dependencies cannot be imported.
WITHOUT_EXTRAS = (
    "import runpy, sys; "
    "sys.modules.update(dict.fromkeys(['grpc', 'prometheus_client', 'hypercorn', 'httpx'])); "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


def open_demo():
    command = (sys.executable, "-u", "-c", WITHOUT_EXTRAS, EXAMPLES / "demo.py")
    return open_child(*command, process_group=0)


async def finish(demo, output=""):
    """The demo's output, once it has ended and every process that it named is gone."""
    with trio.fail_after(120):
        output += (demo._buffer + b"".join([data async for data in demo.process.stdout])).decode()
        await demo.process.wait()
    pids = re.findall(r"\(pid (\d+)\)", output)
    assert pids
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)
    return output


async def test_the_demo_routes_through_an_addition_a_kill_and_a_publish_without_a_failure():
    async with open_demo() as demo:
        output = await finish(demo)
    assert demo.process.returncode == 0
    assert output.count("(pid ") == 5
    assert "batch: +replicas/greeter/d\n" in output
    assert "batch: -replicas/greeter/b\n" in output
    assert "batch: config/greeting='bonjour', config/language='fr', config/version=2\n" in output
    assert "bonjour from a" in output
    counts = re.search(r"Requests per replica: a=(\d+), b=(\d+), c=(\d+), d=(\d+)\n", output)
    assert f"Requests: {sum(map(int, counts.groups()))}, failures: 0\n" in output


@pytest.mark.parametrize("moment", ["Started replica a", "Started replica d"])
async def test_ctrl_c_leaves_no_process_behind(moment):
    async with open_demo() as demo:
        output = ""
        while moment not in output:
            output += await demo.read_line() + "\n"
        for _ in range(2):  # To the whole group, as a terminal sends it.
            os.killpg(demo.process.pid, signal.SIGINT)
        output = await finish(demo, output)
    assert demo.process.returncode == 130
    assert "Requests:" not in output
