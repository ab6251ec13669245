import pytest

from .manual import FILES, page


@pytest.fixture
def examples(tmp_path):
    """The test's folder, with a copy of the release's examples."""
    for name in FILES:
        if name.startswith("docs/examples/"):
            (tmp_path / name.removeprefix("docs/examples/")).write_text(page(name))
    return tmp_path
