"""Development tasks. ``python3 noxfile.py --list`` names them; each does its own set-up."""

import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def run_nox() -> int:
    """Run this file under a nox of the checkout's own, installing it on first use."""
    home = ROOT / ".nox" / "_nox"
    python = home / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    installed = home / "installed"
    if not installed.exists():
        venv.create(home, clear=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "nox>=2025.2"], check=True)
        installed.touch()
    with subprocess.Popen([python, "-m", "nox", "-f", __file__, *sys.argv[1:]]) as child:
        while True:
            try:
                return child.wait()
            except KeyboardInterrupt:
                continue  # The terminal sent it to nox too, which needs time to clean up.


if __name__ == "__main__":
    sys.exit(run_nox())

import nox  # noqa: E402  (only the environment made above has it)

nox.options.sessions = ["lint", "typing", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"

PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
WITH_EXTRAS = ("-e", ".[grpc,httpx,kubernetes,opentelemetry,prometheus]")


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


def pytest(session: nox.Session) -> list[str]:
    """The caller's arguments, or else the whole suite. Tests often wait, hence the extra worker."""
    workers = f"--numprocesses={min((os.cpu_count() or 1) + 1, 16)}"
    return ["pytest", *(session.posargs or [workers, "--dist=worksteal"])]


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after -- go to pytest."""
    session.install(*WITH_EXTRAS, *group("tests"))
    session.run(*pytest(session))


@nox.session
def coverage(session: nox.Session) -> None:
    """Run the tests under coverage.py, and fail below 95 % of the branches."""
    session.install(*WITH_EXTRAS, *group("tests"))
    session.run("coverage", "erase")
    session.run("coverage", "run", "-m", *pytest(session))
    session.run("coverage", "combine", "--quiet")
    session.run("coverage", "report", "--fail-under=95")


@nox.session(python=False)
def release(session: nox.Session) -> None:
    """Run the last release's manual on this code, and open a sample of each stored format."""
    # A missing etcd, Java or Node fails these tests, where it would skip others.
    os.environ["TRIO_LONGPOLL_REQUIRE_PROGRAMS"] = "1"
    # They mostly wait, so they get more workers than a small machine has cores.
    arguments = session.posargs or ["--numprocesses=4", "--dist=worksteal"]
    session.notify("tests", [*arguments, "tests/release"])  # Its environment has all they need.


@nox.session(python=["3.12", "3.13", "3.14", "3.15"])
def pythons(session: nox.Session) -> None:
    """Run the tests on the other versions of Python, which must be on the PATH."""
    session.install(*WITH_EXTRAS, *group("tests"))
    session.run(*pytest(session))


@nox.session
def oldest(session: nox.Session) -> None:
    """Run the tests on the lowest version of each dependency that the package allows."""
    project = PROJECT["project"]
    declared = [project["dependencies"], *project["optional-dependencies"].values()]
    lowest = [each.replace(">=", "==") for requirements in declared for each in requirements]
    session.install(*WITH_EXTRAS, *lowest, *group("tests"))
    session.run(*pytest(session))


@nox.session
def soak(session: nox.Session) -> None:
    """Run the tests with their long variants. Before a release, run `coverage` as well."""
    session.install(*WITH_EXTRAS, *group("tests"))
    session.run(*pytest(session), "--timeout=3600", env={"TRIO_LONGPOLL_SOAK": "1"})


@nox.session
def faults(session: nox.Session) -> None:
    """Plant faults in a copy of the package, one at a time, and see the tests catch each."""
    session.install(*WITH_EXTRAS, *group("tests"))
    session.run("python", "-m", "tests.planted", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Measure this package beside its peers. Pass -- --help for the options."""
    session.install("-e", ".[kubernetes]", *group("bench"))
    arguments = " ".join(session.posargs)
    has_or_skips_ray = re.search(r"--(no-peers|without[ =]ray|ray-python|help)", arguments)
    if not has_or_skips_ray and "RAY_PYTHON" not in os.environ:
        session.install("ray[serve]")
    if not re.search(r"--(no-peers|without[ =]vllm|help)", arguments):
        session.install("vllm-router")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, and that imports point down the layers."""
    session.install("-e", ".", *group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def typing(session: nox.Session) -> None:
    """Run strict mypy on the package and the examples, and on the package for other systems."""
    session.install(*WITH_EXTRAS, *group("typing"))
    session.run("mypy")
    for platform in ("win32", "darwin"):
        cache = f"--cache-dir=.mypy_cache/{platform}"
        session.run("mypy", f"--platform={platform}", cache, "trio_longpoll")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into docs/_build."""
    session.install(*WITH_EXTRAS, *group("docs"))
    session.run("sphinx-build", "--quiet", "--fail-on-warning", "-E", "docs", "docs/_build")


@nox.session
def package(session: nox.Session) -> None:
    """Install the wheel, and the last commit by its git URL, as a user would; run the main job."""
    session.install("build")
    program = (ROOT / "README.md").read_text().split("```python\n")[1].partition("```")[0]
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("python", "-m", "build", "--outdir", folder, ROOT, silent=True)
        (wheel,) = Path(folder).glob("*.whl")  # Built from the sdist, which is thus checked too.
        for name, requirement in (("wheel", str(wheel)), ("git", f"git+{ROOT.as_uri()}")):
            session.run("python", "-m", "venv", name)
            for tool, *arguments in (
                ("pip", "install", "--quiet", requirement),
                ("trio-longpoll", "--version"),
                ("python", "-I", "-c", program),
                ("pip", "install", "--quiet", "uvicorn"),
                ("python", "-I", str(ROOT / "docs/examples/demo.py")),
            ):
                session.run(Path(folder, name, "bin", tool), *arguments, external=True)


@nox.session
def demo(session: nox.Session) -> None:
    """Ride out a crash, a hang and a rolling restart behind a gateway."""
    session.install("-e", ".", "uvicorn")
    session.run("python", "docs/examples/demo.py", *session.posargs)
