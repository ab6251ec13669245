import pytest


@pytest.fixture(autouse=True)
def in_memory(request):
    if "real" not in request.module.__name__:
        request.getfixturevalue("network")
