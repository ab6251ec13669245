"""The whole programs of the release's manual, each in a process of its own."""

import json
import re
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
import trio

from tests.support.programs import free_port, open_child, require, wait_for_port
from tests.support.serving import ask
from tests.test_docs import blocks, steps
from tests.test_guides import save_files
from tests.test_testing import run_pytest
from trio_longpoll import open_router, open_view
from trio_longpoll.transports.http import HTTPTransport, Request, open_replica

from .manual import page
from .test_snippets import app


async def output_of(*arguments, **options):
    done = await trio.run_process([sys.executable, *arguments], capture_stdout=True, **options)
    return done.stdout.decode()


def save_programs(name, server, folder):
    """Save a page's programs for use with this server, and give a function that starts one."""
    save_files(page(name).replace("http://127.0.0.1:7411", server.url), folder)
    return lambda *arguments: open_child(sys.executable, *arguments, cwd=folder)


@asynccontextmanager
async def open_app(example, *flags):
    """Give a client of the example's app, and the other URLs that it printed."""
    async with open_child(sys.executable, example, "--port=0", *flags) as child:
        url, *others = re.findall(r"http://\S+", await child.read_line())
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
            yield http, others


async def test_the_demo_loses_no_request(examples):
    output = await output_of(examples / "demo.py")
    assert re.search(r"\n[1-9]\d* requests, of which 0 failed that should not have\n", output)


async def test_the_cluster_rides_out_its_faults(examples):
    require("etcd")
    output = await output_of(examples / "cluster.py")
    assert re.search(r"\b200 clients hold the final state\n", output)
    assert re.search(r"\b0 requests failed\n", output)


async def test_the_autoscaler_scales_up_and_down(examples):
    output = await output_of(examples / "autoscaler.py")
    assert re.search(r"(?s) to 4\n.* to 0\n.* to 1\nRequests answered: \d+, failures: 0\n", output)


async def test_httpx_calls_go_round_a_dead_replica(examples):
    output = await output_of(examples / "httpx_routing.py")
    assert sum(map(int, re.findall(r"usable, answered (\d+)", output))) == 60


async def test_feature_flags_change_the_running_app(examples):
    async with open_app(examples / "feature_flags.py", "--state-port=0") as (http, [url]):
        assert (await http.get("/checkout?user=42")).json()["checkout"] == "old"
        await ask(url, "PUT", "/v1/keys/flags/shop", {"new_checkout_percent": 100})
        with trio.fail_after(60):
            while (await http.get("/checkout?user=42")).json()["checkout"] != "new":
                pass


async def test_the_model_gateway_streams_from_a_models_replica(examples):
    async with open_app(examples / "model_gateway.py") as (http, _):
        reply = await http.post("/generate", headers={"model": "mirror"}, content="one two")
        assert (reply.text, reply.headers["served-by"]) == ("eno\nowt\n", "c")


async def test_the_java_and_javascript_clients_follow_a_change(examples, host, server):
    async with (
        open_child(require("java"), examples / "JavaClient.java", server.url, "p/") as java,
        open_child(require("node"), examples / "client.mjs", server.url, "p/") as node,
    ):
        assert (await java.read_line(), await node.read_line()) == ("{}", "{}")
        host.notify_changed({"p/a": [1]})
        assert await java.read_line() == "{p/a=[1]}"
        assert json.loads(await node.read_line()) == {"p/a": [1]}


async def test_the_java_replica_is_called(examples, host, server):
    async with (
        open_child(require("java"), examples / "JavaReplica.java", server.url, "work", "java"),
        open_router(host, "work", HTTPTransport(), no_replica_timeout=60) as router,
    ):
        assert (await router.call(Request("POST", "/", body=b"hi"))).body == b"java:hi"


@pytest.mark.parametrize("name", ["README.md", "docs/tutorial.md", "docs/routing.md"])
async def test_the_first_program_prints_what_its_page_says(name):
    shown = "HELLO\n" if name == "docs/routing.md" else blocks(page(name), "text")[0]
    assert await output_of("-c", blocks(page(name), "python")[0]) == shown


async def test_the_overload_program_prints_what_its_guide_says(tmp_path):
    guide = page("docs/guides/overload.md")
    save_files(guide, tmp_path)
    assert await output_of(tmp_path / "overload.py") == dict(steps(guide))["python overload.py"]


async def test_the_tutorial_follows_a_value_and_routes_a_call(host, server, tmp_path):
    start = save_programs("docs/tutorial.md", server, tmp_path)
    async with start("follow.py") as follower, start("replica.py", "a"):
        assert await follower.read_line() == "Quota(rps=1)"
        host.notify_changed({"quota": {"rps": 50}})
        assert await follower.read_line() == "Quota(rps=50)"
        async with open_view(host, prefixes=["replicas/"]) as listed:
            await listed.wait_value(bool)
        async with start("caller.py") as caller:
            assert await caller.read_line() == "hello from a"


async def test_the_programs_on_asyncio_and_threads_work_together(host, server, tmp_path):
    start = save_programs("docs/asyncio.md", server, tmp_path)
    shop, front = free_port(), free_port()
    async with (
        open_replica(host, "search", app),
        open_view(host, prefixes=["replicas/shop/"]) as listed,
        start("shop.py", shop),
    ):
        await listed.wait_value(bool)
        shown = await output_of(tmp_path / "banner.py", "Sale")
        assert shown == f"now showing at http://127.0.0.1:{shop}\n"
        async with start("-m", "flask", "--app=front", "run", f"--port={front}"):
            await wait_for_port(front)
            answer = await ask(f"http://127.0.0.1:{front}", "GET", "/")
        assert answer.json["shop"] == {"banner": "Sale", "found": "hello"}


def test_the_tests_in_the_manual_pass(tmp_path):
    conftest, *tests = blocks(page("docs/testing.md"), "python")
    assert "4 passed" in run_pytest(tmp_path, conftest, "\n".join(tests), "-o", "trio_mode=true")
