import pytest

from .manual import FILES


@pytest.fixture
def examples(tmp_path):
    """The test's folder, with a copy of the release's examples."""
    for name, content in FILES.items():
        if name.startswith("docs/examples/"):
            (tmp_path / name.removeprefix("docs/examples/")).write_bytes(content)
    return tmp_path
