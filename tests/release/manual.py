"""The last release's manual, and the steps that the changelog asks of those who followed it."""

import io
import subprocess
import tarfile
from typing import NamedTuple

from tests.support.programs import ROOT

#: The last release.
COMMIT = "952309cd3a17567874d05110503d63734aca815a"


class Break(NamedTuple):
    """A place in the manual that needs a step: ``old`` must become ``new``."""

    page: str
    old: str
    new: str
    #: The words in bold that start its entry in the changelog.
    entry: str


LEASE_SECRET = Break(
    "docs/guides/production.md",
    'lease_secret = "$(openssl rand -hex 24)"\n',
    "",
    "A narrow token cannot use another's lease, with nothing to set",
)
OPEN_RELAY = Break(
    "docs/server.md",
    "open_server(client)",
    "open_server(client, allow_anonymous=True)",
    "No process lends its credentials to anonymous callers:",
)
STAYS_LISTED = Break(
    "docs/examples/demo.py",
    "(key in (batch := await listener.receive()).changed)",
    "(key in (batch := await listener.receive()).changed"
    ' and "unhealthy" not in batch.changed[key].value)',
    "A check that fails everywhere stops no service.",
)
BREAKS = [LEASE_SECRET, OPEN_RELAY, STAYS_LISTED]


def _read_commit():
    done = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if done.returncode:
        raise RuntimeError(
            f"cannot read the released commit {COMMIT[:7]}: {done.stderr.decode().strip()}\n"
            "This needs a git clone with its history. In a shallow one, run: git fetch --unshallow"
        )
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        return {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}


#: The release's files, by path.
FILES = _read_commit()
PAGES = [name for name in FILES if name.endswith(".md")]


def page(name):
    """The text of a page or an example, with the changelog's steps taken."""
    text = FILES[name].decode()
    for each in BREAKS:
        if each.page == name:
            text = text.replace(each.old, each.new)
    return text
