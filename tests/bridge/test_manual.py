"""The manual's three programs, run together on real uvicorn and gunicorn."""

import os
import sys

import pytest
import trio

from tests.support.programs import EXAMPLES, ROOT, free_port, open_child, wait_for_port
from tests.support.serving import ask
from tests.test_docs import blocks
from tests.transports.work import respond
from trio_longpoll import open_host, open_server, open_view
from trio_longpoll.transports.http import open_replica

[BANNER] = blocks(ROOT / "docs" / "asyncio.md", "python")
PROGRAMS = {
    "shop.py": (EXAMPLES / "fastapi_shop.py").read_text(),
    "front.py": (EXAMPLES / "flask_front.py").read_text(),
    "banner.py": BANNER,
}


def test_each_program_is_under_25_lines_of_code_beside_its_imports():
    def is_code(line):
        return line.strip() and not line.lstrip().startswith(("#", "import ", "from "))

    for name, program in PROGRAMS.items():
        past_docstring = program.split('"""')[-1]
        assert sum(map(bool, map(is_code, past_docstring.splitlines()))) < 25, name


@pytest.fixture
async def cluster(tmp_path):
    async with open_host() as host, open_server(host, port=0) as server:
        for name, program in PROGRAMS.items():
            (tmp_path / name).write_text(program.replace("http://127.0.0.1:7411", server.url))
        yield host


async def test_the_programs_work_together_and_the_replica_drains(cluster, tmp_path):
    holding, held, released = False, trio.Event(), trio.Event()

    async def search(scope, receive, send):
        if scope["type"] == "http":
            if holding:
                held.set()
                await released.wait()
            await respond(send, b"socks")

    async def visit():
        answer = await ask(f"http://127.0.0.1:{front_port}", "GET", "/")
        assert answer.status == 200
        return answer.json

    async def visit_slowly():
        assert (await visit())["shop"] == {"banner": "Sale", "found": "socks"}

    async def shop_says():
        answer = await ask(f"http://127.0.0.1:{shop_port}", "GET", "/_replica/probe")
        return answer.status

    def run(*arguments):
        # gunicorn keeps a control socket in one of these folders.
        env = os.environ | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        return open_child(sys.executable, *arguments, cwd=tmp_path, env=env)

    shop_port, front_port = free_port(), free_port()
    gunicorn = (
        f"-m gunicorn --preload --workers 2 --threads 2 --bind 127.0.0.1:{front_port} front:app"
    )
    async with (
        open_replica(cluster, "search", search),
        open_view(cluster, prefixes=["replicas/shop/"]) as listed,
        run("shop.py", shop_port) as shop,
        run(*gunicorn.split()) as front,
    ):
        with trio.fail_after(90):
            await listed.wait_value(bool)
            await wait_for_port(front_port)
            assert (await visit())["shop"] == {"banner": "", "found": "socks"}

            async with run("banner.py", "Sale") as script:
                assert await script.read_line() == f"now showing at http://127.0.0.1:{shop_port}"
                assert await script.process.wait() == 0
            up_to_date = set()
            while len(up_to_date) < 2:
                if (page := await visit())["banner"] == page["shop"]["banner"] == "Sale":
                    up_to_date.add(page["worker"])

            holding = True
            async with trio.open_nursery() as nursery:
                nursery.start_soon(visit_slowly)
                await held.wait()
                shop.process.terminate()
                await listed.wait_value({})
                while await shop_says() != 503:
                    pass
                released.set()
            await shop.process.wait()
            front.process.terminate()
            assert await front.process.wait() == 0
