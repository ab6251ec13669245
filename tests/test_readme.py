"""The README's commands, typed into a shell in a clone."""

import re
import shutil

import trio

from tests.support.programs import EXAMPLES, ROOT, require, wait_for_port
from tests.test_docs import steps
from tests.test_guides import open_shell, with_free_ports


async def test_the_commands_under_start_work_as_typed(tmp_path):
    require("curl")
    shutil.copytree(EXAMPLES, tmp_path / EXAMPLES.relative_to(ROOT))
    section = re.search(r"^## Start\n.*?^## ", (ROOT / "README.md").read_text(), re.M | re.S)[0]
    text, ports = with_free_ports(section)
    *starts, (call, shown) = steps(text)
    assert len(starts) == 3
    async with open_shell(tmp_path, f"http://127.0.0.1:{ports['7411']}") as type_in:
        for command, _ in starts:
            await type_in(f"{{ {command}\n}} > /dev/null < /dev/null")
        await wait_for_port(int(ports["8000"]))
        assert await type_in(f"{call} > answer") == 0
        assert await trio.Path(tmp_path / "answer").read_text() == shown
