from contextlib import asynccontextmanager

import pytest

from tests.gateway.rig import echo, open_rig

KEYS = """
[shop]
key = "sk-shop"
models = ["small"]
[lab]
key = "sk-lab"
paths = ["/slots", "/_gateway"]
"""
SHOP, LAB = "Authorization: Bearer sk-shop", "X-Api-Key: sk-lab"


@pytest.fixture
def fleet(tmp_path, autojump_clock):
    @asynccontextmanager
    async def open_fleet(handler=echo, more="", **options):
        file.write_text(KEYS + more)
        autojump_clock.autojump_threshold = 0.02  # The file is read on a thread.
        async with open_rig(openai=True, keys=file, **options) as rig:
            for id in "large", "small":
                await rig.add(id, handler, models=[id])
            rig.file = file
            yield rig

    file = tmp_path / "keys.toml"
    return open_fleet
