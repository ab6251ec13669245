"""The manual is excused only from breaks that are listed, and a refusal names its step."""

import re

import pytest

from tests.support.programs import ROOT
from tests.test_docs import steps
from trio_longpoll import open_access

from .manual import BREAKS, FILES, LEASE_SECRET, OPEN_RELAY
from .test_snippets import run_snippet, snippets_of


@pytest.mark.parametrize("listed", BREAKS, ids=lambda listed: listed.page)
def test_a_break_is_in_the_changelog(listed):
    assert listed.old in FILES[listed.page].decode()
    assert f"**{listed.entry}**" in (ROOT / "CHANGELOG.md").read_text()


async def test_a_lease_secret_is_refused_with_its_step(tmp_path):
    commands = (command for command, _ in steps(FILES[LEASE_SECRET.page].decode()))
    (written,) = re.findall(r"(?s)<<END\n(.*?)END", "\n".join(commands))
    (tmp_path / "access.toml").write_text(re.sub(r"\$\(cat (\S+)\)", r"\1", written))
    with pytest.raises(ValueError, match="delete the lease_secret"):
        await open_access(tmp_path / "access.toml").__aenter__()


async def test_an_open_relay_is_refused_with_its_step(network, host):
    (snippet,) = (
        each for each in snippets_of(FILES[OPEN_RELAY.page].decode()) if OPEN_RELAY.old in each
    )
    with pytest.raises(ValueError, match="allow_anonymous=True"):
        await run_snippet(snippet, host)
