"""Development tasks. ``python3 noxfile.py --list`` names them; each does its own set-up."""

import subprocess
import sys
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
WITH_EXTRAS = ("-e", ".[grpc,prometheus]")


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after -- go to pytest."""
    session.install(*WITH_EXTRAS, *group("tests"))
    session.run("pytest", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, and that imports point down the layers."""
    session.install("-e", ".", *group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def typing(session: nox.Session) -> None:
    """Run strict mypy on the package and the examples."""
    session.install(*WITH_EXTRAS, *group("typing"))
    session.run("mypy")


@nox.session
def demo(session: nox.Session) -> None:
    """Route a steady load across real processes while replicas come and go."""
    session.install("-e", ".")
    session.run("python", "docs/examples/demo.py", *session.posargs)
