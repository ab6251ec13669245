"""The manual: its programs run as a reader would run them, and its links and names are right."""

import re
import shlex
import subprocess
import sys

import pytest
import trio

from tests.support.programs import ROOT, open_child
from tests.test_surface import public_modules
from trio_longpoll._cli.program import build_parser

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *(each for each in DOCS.rglob("*.md") if "_build" not in each.parts)]
TUTORIAL = DOCS / "tutorial.md"
COMMAND = (sys.executable, "-m", "trio_longpoll")


def blocks(page, language):
    """The code blocks of a page, which is a path or its text."""
    text = page if isinstance(page, str) else page.read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def steps(page):
    """Each command of a page's console blocks, with the output that is shown under it."""
    for block in blocks(page, "console"):
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command = re.match(r"(?s:[^\n]*<<END\n.*?\nEND)|(?:.*\\\n)*.*", step)[0]
            yield command, step[len(command) + 1 :]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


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


def test_every_relative_link_and_anchor_leads_somewhere():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_no_page_has_markup_that_only_sphinx_can_show():
    directive = re.compile(r"^\s*(?:```|:::)+\{.*", re.MULTILINE)
    # Every span of code is matched, so that braces inside one are not taken for a role.
    role = re.compile(r"(\{[\w:-]+\})?`[^`]+`")
    found = [
        f"{page.name}: {each}"
        for page in PAGES
        for each in directive.findall(page.read_text()) + role.findall(prose(page))
        if each
    ]
    assert found == []


def test_the_index_links_to_every_page_and_the_readme_to_the_index():
    index, readme = DOCS / "index.md", ROOT / "README.md"
    assert set(PAGES) - {index, readme, *(target for target, _ in links(index))} == set()
    assert (index, "") in links(readme)


def test_every_command_of_the_guides_has_flags_that_exist():
    commands = [
        found[1]
        for page in [ROOT / "README.md", TUTORIAL, *(DOCS / "guides").glob("*.md")]
        for command, _ in steps(page)
        if (found := re.search(r"trio-longpoll (.+?)( -- | &| > |$)", command.replace("\\\n", "")))
    ]
    assert len(commands) > 30
    parser = build_parser()
    for command in commands:
        parser.parse_args(shlex.split(command))


def test_the_internals_name_only_files_that_exist():
    files = [each.as_posix() for each in ROOT.glob("trio_longpoll/**/*.py")]
    named = {
        name
        for page in [DOCS / "architecture.md", *(DOCS / "internals").glob("*.md")]
        for name in re.findall(r"`([\w/]+\.py|_[\w/]+/)`", prose(page))
    }
    assert named
    assert [name for name in named if not any(f"/{name}" in file for file in files)] == []


@pytest.mark.parametrize("module", [*public_modules()], ids=lambda module: module.__name__)
def test_the_public_names_are_those_that_the_manual_lists(module):
    rows = re.findall(r"^\| (`.+?) \| (`.+?) \|", (DOCS / "api.md").read_text(), re.MULTILINE)
    short = module.__name__.removeprefix("trio_longpoll.")
    listed = "".join(names for names, modules in rows if f"`{short}`" in modules)
    assert sorted(re.findall(r"`(\w+)`", listed)) == sorted(module.__all__)

    autodoc = (DOCS / "autodoc.rst").read_text().replace("()\n", "\n")
    if f".. automodule:: {module.__name__}\n" not in autodoc:
        assert [name for name in module.__all__ if f":: {name}\n" not in autodoc] == []
