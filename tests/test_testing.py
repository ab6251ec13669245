import os
import re
import subprocess
import sys
import textwrap

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.support.programs import ROOT
from trio_longpoll import NoReplicaError, Replica, ReplicaUnavailableError, Reply, open_router
from trio_longpoll.testing import ScriptedReplicas
from trio_longpoll.transports.http import Request, Response


@pytest.fixture
async def router(host, replicas):
    async with open_router(host, "search", replicas) as router:
        yield router


async def test_the_client_fixture_reaches_the_host_fixture(host, client):
    host.notify_changed({"a": 1})
    await client.publish({"b": (await client.get("a")).changed["a"].value + 1})
    assert (await host.get("b")).changed["b"].value == 2


async def test_a_scripted_stream_has_the_head_that_was_set_when_it_opened(replicas, router):
    def respond(request):
        if request.target == "/missing":
            scripted.head = Response(404)
        return [b"a", b"b"]

    head = Response(200, {"content-type": "text/plain"})
    scripted = replicas.add("search", "a", respond=respond, head=head)
    async with (
        router.stream(Request("GET", "/")) as found,
        router.stream(Request("GET", "/missing")) as missing,
    ):
        assert (found.head, missing.head.status) == (head, 404)
        assert [chunk async for chunk in found] == [b"a", b"b"]


async def test_a_slow_replica_takes_its_delay_on_the_virtual_clock(
    replicas, router, autojump_clock
):
    slow = replicas.add("search", "a", delay=3600, max_ongoing_requests=2)
    calls = [router.submit(number) for number in range(4)]
    assert [await call.result() for call in calls] == ["a"] * 4
    assert trio.current_time() == 7200
    assert (sorted(slow.requests), slow.ongoing, slow.most_ongoing) == ([0, 1, 2, 3], 0, 2)


@pytest.mark.parametrize("state", ["busy", "draining", "unavailable"])
async def test_a_replica_that_is_not_ready_gets_no_call_until_it_is(
    replicas, router, state, autojump_clock
):
    a = replicas.add("search", "a", state=state)
    replicas.add("search", "b")
    assert {await router.call("x") for _ in range(20)} == {"b"}
    assert state in repr(a)
    a.state = "ready"
    await trio.sleep(60)
    assert await router.call("x", where=lambda replica: replica.id == "a") == "a"


async def test_a_call_waits_for_a_busy_replica_but_not_an_unavailable_one(
    replicas, router, autojump_clock
):
    a = replicas.add("search", "a", state="busy")
    with pytest.raises(trio.TooSlowError), trio.fail_after(60):
        await router.call("x")
    a.state = "unavailable"
    with pytest.raises(NoReplicaError):
        await router.call("x")
    assert a.requests == []


async def test_becoming_unavailable_loses_the_calls_under_way(replicas, router, autojump_clock):
    a = replicas.add("search", "a", delay=10)
    call = router.submit("x")
    await trio.sleep(1)
    a.state = "unavailable"
    a.state = "ready"
    with pytest.raises(ReplicaUnavailableError) as caught:
        await call.result()
    assert caught.value.maybe_ran and trio.current_time() == 1


async def test_capacity_holds_across_routers(host, replicas, router, autojump_clock):
    a = replicas.add("search", "a", delay=1, max_ongoing_requests=1)
    async with open_router(host, "search", replicas) as other:
        for call in [each.submit("x") for each in (router, other) * 3]:
            await call.result()
    assert (len(a.requests), a.most_ongoing) == (6, 1)


async def test_respond_makes_responses_errors_and_failed_replies(replicas, router, autojump_clock):
    a = replicas.add("search", "a", respond=lambda number: 1 / number)
    assert await router.call(4) == 0.25
    with pytest.raises(ZeroDivisionError):
        await router.call(0)
    a.respond = lambda _: Reply("sorry", queue_length=7, failed=True)
    assert await router.call(1) == "sorry"
    statistics = router.statistics()
    assert (statistics.failures, statistics.replicas["a"].queue_length) == (2, 7)


async def test_a_stream_gives_a_chunk_after_each_delay(replicas, router, autojump_clock):
    a = replicas.add("search", "a", delay=1, respond=str.split)
    async with router.stream("x y") as chunks:
        assert [(chunk, trio.current_time()) async for chunk in chunks] == [("x", 1), ("y", 2)]
    async with router.stream("x y") as chunks:
        a.state = "unavailable"
        with pytest.raises(ReplicaUnavailableError):
            await chunks.receive()
    assert a.ongoing == 0


async def test_a_removed_replica_finishes_what_it_holds(replicas, router, autojump_clock):
    replicas.add("search", "a", delay=5)
    call = router.submit("x")
    await wait_all_tasks_blocked()
    replicas.remove("search", "a")
    assert await call.result() == "a"
    assert not router.statistics().replicas


async def test_adding_an_id_again_replaces_the_replica(replicas, router, autojump_clock):
    replicas.add("search", "a", respond=lambda _: "old")
    assert await router.call("x") == "old"
    replicas.add("search", "a", respond=lambda _: "new")
    await wait_all_tasks_blocked()
    assert await router.call("x") == "new"


async def test_mistakes_in_a_script_are_errors_and_list_nothing(host, replicas):
    with pytest.raises(ValueError, match="state must be one of"):
        replicas.add("search", "a", state="down")
    with pytest.raises(TypeError, match="respond"):
        replicas.add("search", "a", respond=trio.sleep)
    with pytest.raises(ValueError, match="no scripted replica 'a'"):
        replicas.remove("search", "a")
    with pytest.raises(TypeError, match="Host"):
        ScriptedReplicas("host")
    with pytest.raises(ValueError, match="address 'elsewhere'"):
        await replicas.connect(Replica("a", "elsewhere")).__aenter__()
    assert host.statistics().keys == 0
    with pytest.raises(AttributeError):
        replicas.add("search", "a").busy = True


def run_pytest(folder, conftest, tests, *flags):
    (folder / "conftest.py").write_text(conftest)
    (folder / "test_it.py").write_text(tests)
    command = [sys.executable, "-m", "pytest", "-W", "error", *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_project_without_trio_mode_can_use_the_fixtures(tmp_path):
    conftest = """
        from trio_longpoll.testing import ScriptedReplica
        pytest_plugins = ["trio_longpoll.testing"]
    """
    test = """
        import pytest

        @pytest.mark.trio
        async def test_it(client, replicas):
            replicas.add("search", "a")
            assert list((await client.get(prefixes=[""])).changed) == ["replicas/search/a"]
    """
    assert "1 passed" in run_pytest(tmp_path, textwrap.dedent(conftest), textwrap.dedent(test))


def test_the_tests_in_the_manual_pass(tmp_path):
    page = (ROOT / "docs" / "testing.md").read_text()
    conftest, *tests = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert "2 passed" in run_pytest(tmp_path, conftest, "\n".join(tests), "-o", "trio_mode=true")


def test_importing_the_package_imports_no_extra_and_no_pytest():
    code = "import sys, trio_longpoll, trio_longpoll._cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "trio" in modules
    assert not {"pytest", "prometheus_client", "grpc"} & set(modules)
