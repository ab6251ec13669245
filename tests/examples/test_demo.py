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


async def test_the_demo_rides_out_a_crash_a_hang_and_a_rolling_restart():
    async with open_demo() as demo:
        output = await finish(demo)
    assert demo.process.returncode == 0, output
    start, steady, crash, hang, restart, summary = output.split("\n\n")
    assert start.count("(pid ") == 5
    assert re.search(r"\d+ by a, \d+ by b, \d+ by c\n  failed: none$", steady)
    assert "c is unlisted" in crash
    assert "b wakes up, and passes its check again" in hang
    assert re.search(r"\d+ by a, \d+ by b, \d+ by d, \d+ by e\n  failed: none$", restart)
    assert "x GET" not in output
    assert re.fullmatch(r"[1-9]\d* requests, of which 0 failed that should not have\n", summary)


@pytest.mark.parametrize("moment", ["the gateway is at", "c is unlisted"])
async def test_ctrl_c_leaves_no_process_behind(moment):
    async with open_demo() as demo:
        output = ""
        while moment not in output:
            output += await demo.read_line() + "\n"
        for _ in range(2):  # To the whole group, as a terminal sends it.
            os.killpg(demo.process.pid, signal.SIGINT)
        output = await finish(demo, output)
    assert demo.process.returncode == 130
    assert "requests, of which" not in output
