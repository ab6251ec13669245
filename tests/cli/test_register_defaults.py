"""``register`` as a real process, with no option but the state server's address."""

import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio

from tests.support.programs import free_port
from tests.support.serving import Restartable, open_hypercorn
from trio_longpoll import open_client, open_router
from trio_longpoll.transports.http import HTTPTransport, Request

from .running import finish, open_command
from .test_register import HTTP, PROGRAM, read_log_until

ABRUPT = ("--", *PROGRAM, "abrupt")


def open_register(url, address, *arguments, **options):
    return open_command("register", "s", address, "--url", url, *arguments, **options)


async def first_under(source, prefix, wanted=lambda value: True):
    """Wait for a key under a prefix with a wanted value; give the rest of its name, and that."""
    with trio.fail_after(60), source.listen(prefixes=[prefix]) as listener:
        while True:
            for key, update in (await listener.receive()).changed.items():
                if wanted(update.value):
                    return key.removeprefix(prefix), update.value


@asynccontextmanager
async def stopping_under_a_call(server, others=0):
    """Give ``register`` and its replica's id while a plain router's call is under way.

    The block sends SIGTERM. After it the call must be answered, and ``register`` must end without
    having waited its whole time.
    """

    async def call():
        reply = await router.call(Request("GET", "/work"), where=lambda each: each.id == id)
        assert reply.body == b"done"

    async with open_register(server.url, HTTP, *ABRUPT, stdin=subprocess.PIPE) as child:
        id, record = await first_under(server.host, "replicas/s/")
        # These have no weight. A report tells of such replicas before it tells of those in use.
        idle = {"address": record["address"], "weight": 0}
        await server.host.publish({f"replicas/s/idle-{n}": idle for n in range(others)})
        async with (
            open_client(server.url) as client,
            open_router(client, "s", HTTPTransport()) as router,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(call)
            assert await child.read_line() == "working"
            await first_under(server.host, "_routers/s/", lambda it: not others or "omitted" in it)
            yield child, id
            await child.process.stdin.send_all(b"\n")
        code, log = await finish(child)
    assert code == 128 + signal.SIGTERM and "--drain-timeout" not in log


@pytest.fixture
async def state(nursery):
    return await Restartable(nursery, free_port()).start()


@pytest.mark.parametrize("others", [0, 304])
async def test_a_call_under_way_is_answered_in_a_fleet_of_any_size(state, others):
    async with stopping_under_a_call(state, others) as (child, _):
        child.process.terminate()
        await read_log_until(child, "still uses it")


async def test_a_call_under_way_is_answered_though_the_state_server_restarts_empty(state):
    async with stopping_under_a_call(state) as (child, _):
        child.process.terminate()
        await read_log_until(child, "still uses it")
        await state.stop()
        await state.start()
        await first_under(state.host, "_routers/s/")
        assert child.process.poll() is None


async def test_a_call_under_way_is_answered_though_a_successor_has_the_id(state):
    async with AsyncExitStack() as stack, stopping_under_a_call(state) as (child, id):
        await stack.enter_async_context(open_register(state.url, HTTP, "--id", id, *ABRUPT))
        await read_log_until(child, "successor")
        child.process.terminate()
        await read_log_until(child, "still uses it")


async def test_a_drained_replica_at_a_fixed_address_is_drained_after_a_restart(cli, server, host):
    async def app(scope, receive, send):
        assert scope["type"] == "http"
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    async with open_hypercorn(app) as address:
        async with open_register(server.url, address):
            id, _ = await first_under(host, "replicas/s/")
            assert (await cli("drain", "s", id))[0] == 0
        async with open_register(server.url, address):
            await first_under(host, "replicas/s/")
            async with open_router(host, "s", HTTPTransport()) as router:
                assert [each.state for each in router.statistics().replicas.values()] == [
                    "draining"
                ]


async def test_an_http_server_is_listed_only_once_it_answers_under_500(server, host):
    async def app(scope, receive, send):
        assert scope["type"] == "http"
        listed.append(bool((await host.get(prefixes=["replicas/"])).changed))
        await send({"type": "http.response.start", "status": next(statuses, 404)})
        await send({"type": "http.response.body"})

    statuses, listed = iter([503, 500, 503]), []
    async with open_hypercorn(app) as address, open_register(server.url, address):
        await first_under(host, "replicas/s/")
        assert listed[:4] == [False] * 4


async def test_the_command_gets_no_token_or_key(server):
    names = ["TOKEN", "READ_TOKEN", "RELAY_TOKEN", "API_KEY", "REPLICA_API_KEY", "ETCD_PASSWORD"]
    given = {f"TRIO_LONGPOLL_{name}": "a-long-enough-secret" for name in names}
    given |= {"TRIO_LONGPOLL_URL": server.url, "MODEL": "small"}
    command = ("--", *PROGRAM, "variables")
    async with open_register(server.url, HTTP, *command, env=os.environ | given) as child:
        inherited = set((await child.read_line()).split())
    assert inherited & given.keys() == {"TRIO_LONGPOLL_URL", "MODEL"}


async def test_calls_go_on_when_every_server_fails_its_check(server, host):
    uvicorn = (sys.executable, "-m", "uvicorn", "tests.cli.registered_programs:app")
    arguments = ("--check=/health", "--check-interval=0.05", "--", *uvicorn, "--port={port}")
    async with AsyncExitStack() as stack:
        for id in "ab":
            opening = open_register(server.url, HTTP, "--id", id, *arguments)
            await stack.enter_async_context(opening)
        router = await stack.enter_async_context(open_router(host, "s", HTTPTransport()))
        for id in "ab":
            await first_under(host, f"replicas/s/{id}")
            await router.call(Request("GET", "/toggle"), where=lambda it, id=id: it.id == id)
            await first_under(host, f"replicas/s/{id}", lambda record: "unhealthy" in record)
        for _ in range(10):
            assert (await router.call(Request("POST", "/"))).body == b"from uvicorn"
        assert [each.state for each in router.statistics().replicas.values()] == ["unhealthy"] * 2


async def test_an_idempotent_call_leaves_a_stopped_server_once_that_fails_its_check(server, host):
    brisk = ("--check-interval=0.05", "--check-timeout=0.5", "--", *PROGRAM, "engine")
    async with (
        open_register(server.url, HTTP, "--id=a", *brisk) as stopped,
        open_register(server.url, HTTP, "--id=b", *brisk) as other,
        open_router(host, "s", HTTPTransport()) as router,
    ):
        pid, other_pid = int(await stopped.read_line()), int(await other.read_line())
        for id in "ab":
            await router.call(Request("GET", "/"), where=lambda it, id=id: it.id == id)
        allowed = {"a"}
        os.kill(pid, signal.SIGSTOP)
        try:
            options = {"idempotent": True, "where": lambda it: it.id in allowed}
            call = router.submit(Request("GET", "/"), **options)
            assert router.statistics().replicas["a"].in_flight == 1
            allowed.add("b")
            with trio.fail_after(60):
                assert int((await call.result()).body) == other_pid
        finally:
            os.kill(pid, signal.SIGCONT)
