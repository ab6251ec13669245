"""``install.py FOLDER`` makes FOLDER an environment with the last release, for the benchmarks."""

import subprocess
import sys
import venv
from pathlib import Path

#: The last release.
COMMIT = "952309cd3a17567874d05110503d63734aca815a"

ROOT = Path(__file__).resolve().parents[2]


def install(folder):
    installed = folder / f"installed-{COMMIT}"
    if not installed.exists():
        venv.create(folder, clear=True, with_pip=True)
        pip = [folder / "bin" / "python", "-I", "-m", "pip"]
        subprocess.run([*pip, "install", "--quiet", f"git+{ROOT.as_uri()}@{COMMIT}"], check=True)
        installed.touch()


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
