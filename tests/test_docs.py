"""The README's and the tutorial's programs, run as a reader would run them."""

import re
import subprocess
import sys

import pytest
import trio

from tests.support.programs import ROOT, open_child

TUTORIAL = ROOT / "docs" / "tutorial.md"
COMMAND = (sys.executable, "-m", "trio_longpoll")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [ROOT / "README.md", TUTORIAL], ids=lambda page: page.name)
async def test_the_first_program_prints_what_the_page_says(page):
    command = [sys.executable, "-W", "error", "-c", blocks(page, "python")[0]]
    done = await trio.run_process(command, capture_stdout=True, capture_stderr=True)
    assert (done.stdout.decode(), done.stderr) == (blocks(page, "text")[0], b"")


async def test_the_tutorial_goes_as_it_says(tmp_path):
    def run(*arguments):
        return open_child(sys.executable, *arguments, cwd=tmp_path, stderr=subprocess.DEVNULL)

    async def hear_from(caller, name):
        while await caller.read_line() != f"hello from {name}":
            pass

    async with open_child(*COMMAND, "serve", "--port=0", stderr=subprocess.DEVNULL) as server:
        url = await server.read_line()
        for program in blocks(TUTORIAL, "python"):
            name = program.splitlines()[0].removeprefix("# ")
            (tmp_path / name).write_text(program.replace("http://127.0.0.1:7411", url))

        async with run("follow.py") as follower:
            assert await follower.read_line() == "Quota(rps=1)"
            for value in ('{"rps": "many"}', '{"rps": 50}'):
                put = [*COMMAND, "put", "quota", value, "--url", url]
                await trio.run_process(put, capture_stdout=True)
            assert await follower.read_line() == "Quota(rps=50)"

        async with run("replica.py", "a") as a, run("replica.py", "b"), run("caller.py") as caller:
            await hear_from(caller, "a")
            await hear_from(caller, "b")
            server.process.terminate()
            await server.process.wait()
            a.process.kill()
            for _ in range(8):
                await hear_from(caller, "b")
            assert caller.process.poll() is None


def test_every_example_is_listed():
    listed = set(re.findall(r"\(examples/(.+?)\)", (ROOT / "docs" / "examples.md").read_text()))
    assert listed == {path.name for path in (ROOT / "docs" / "examples").glob("*.*")}
