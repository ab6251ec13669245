"""``register`` as a real process, beside real servers."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

from tests.support.programs import free_port, require
from trio_longpoll import Replica, SourceUnavailableError, open_host, open_router, open_server
from trio_longpoll._cli.sidecar.checks import Checker
from trio_longpoll._cli.sidecar.listing import ServerListing
from trio_longpoll._core.source import backend_of
from trio_longpoll._routing.discovery.registration import Registrar
from trio_longpoll.transports.http import HTTPTransport, Request

from .running import finish, open_command

KEY = "replicas/s/a"
PROGRAM = (sys.executable, Path(__file__).with_name("registered_programs.py"))
HTTP, TCP = "http://127.0.0.1:{port}", "127.0.0.1:{port}"
BRISK = ("--id=a", "--check-interval=0.05", "--check-timeout=60", "--drain-delay=0")


def open_register(url, address, *arguments, **options):
    return open_command("register", "s", address, "--url", url, *BRISK, *arguments, **options)


@pytest.fixture
async def changes(host):
    """``await changes()`` gives the record once it has changed, or None if it has been removed."""

    async def changes():
        with trio.fail_after(60):
            batch = await listener.receive()
        assert not batch.expired
        return None if batch.removed else batch.changed[KEY].value

    with host.listen(prefixes=["replicas/"]) as listener:
        await listener.receive()
        yield changes


PIDFD_SEND_SIGNAL, PIDFD_OPEN = 424, 434


@asynccontextmanager
async def watching(*pids):
    """Fail unless these processes, alive on entering, end. None outlives the test."""
    syscall = ctypes.CDLL(None).syscall  # Some builds of Python have no os.pidfd_open.
    handles = [syscall(PIDFD_OPEN, int(pid), 0) for pid in pids]
    assert -1 not in handles
    try:
        yield
        with trio.fail_after(20):
            for handle in handles:
                await trio.lowlevel.wait_readable(handle)
    finally:
        for handle in handles:
            syscall(PIDFD_SEND_SIGNAL, handle, signal.SIGKILL, None, 0)
            os.close(handle)


async def read_log_until(child, words):
    log = b""
    with trio.fail_after(60):
        while words.encode() not in log:
            data = await child.process.stderr.receive_some()
            assert data, log
            log += data
    return log.decode()


async def test_uvicorn_is_healthy_while_its_check_passes(server, host, changes):
    uvicorn = (sys.executable, "-m", "uvicorn", "tests.cli.registered_programs:app")
    arguments = ("--check=/health", "--", *uvicorn, "--port={port}", "--no-access-log")
    async with open_register(server.url, HTTP, *arguments) as child:
        await changes()
        async with open_router(host, "s", HTTPTransport()) as router:
            replica = router.statistics().replicas["a"].replica
            assert (await router.call(Request("GET", "/toggle"))).body == b"from uvicorn"
        assert "answered with 503" in (await changes())["unhealthy"]["reason"]
        async with HTTPTransport().connect(replica) as connection:
            await connection.call(Request("GET", "/toggle"))
        assert "unhealthy" not in await changes()
        child.process.terminate()
        assert await changes() is None
        code, log = await finish(child)
    assert code == 128 + signal.SIGTERM  # uvicorn ends by raising the signal again.
    assert f"'a' is unhealthy: GET {replica.address}/health was answered with 503" in log
    assert "Application shutdown complete" in log


async def test_nginx_is_checked_on_a_url_and_stopped_by_its_own_signal(
    server, host, changes, tmp_path
):
    port, temporary = free_port(), ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    (tmp_path / "nginx.conf").write_text(
        "daemon off; pid nginx.pid; error_log stderr notice; worker_processes 2; events {} http {"
        + "".join(f"{each}_temp_path {tmp_path}/{each};" for each in temporary)
        + f"access_log off; server {{ listen 127.0.0.1:{port}; return 200 'from nginx'; }} }}"
    )
    nginx = (require("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr")
    flags = (f"--check={HTTP}/up?deep=1", "--stop-signal=QUIT")
    async with open_register(server.url, f"http://127.0.0.1:{port}", *flags, "--", *nginx) as child:
        await changes()
        async with open_router(host, "s", HTTPTransport()) as router:
            assert (await router.call(Request("GET", "/"))).body == b"from nginx"
        child.process.terminate()
        code, log = await finish(child)
    assert code == 0 and "gracefully shutting down" in log


async def test_a_grpc_server_is_healthy_while_its_service_is_serving(server, changes):
    arguments = ("--check=grpc:search", "--", *PROGRAM, "grpc_health")
    async with open_register(server.url, TCP, *arguments, stdin=subprocess.PIPE) as child:
        for status in ["SERVING", "NOT_SERVING", "SERVING"]:
            await child.process.stdin.send_all(f"{status}\n".encode())
            assert ("unhealthy" not in await changes()) == (status == "SERVING")
        child.process.terminate()
        _, log = await finish(child)
    assert "'a' is unhealthy: its gRPC health is NOT_SERVING" in log


async def test_the_record_and_the_command_are_as_given_and_so_is_the_exit_code(server, changes):
    flags = (
        "--version v2 --max-ongoing-requests 8 --weight 0.5 --node n --zone z --model x --model y "
        '--metadata {"gpu":1}'
    )
    words = ["--version", "--", "-p{port}", "{other}"]
    async with open_register(
        server.url, TCP, *flags.split(), "--", *PROGRAM, "plain", *words
    ) as child:
        record = await changes()
        port = record.pop("address").removeprefix("127.0.0.1:")
        assert (await child.read_line()).split()[2:] == ["--version", "--", f"-p{port}", "{other}"]
        del record["registration"]
        assert record == {
            "version": "v2",
            "max_ongoing_requests": 8,
            "weight": 0.5,
            "node": "n",
            "zone": "z",
            "models": ["x", "y"],
            "metadata": {"gpu": 1},
        }
        child.process.terminate()
        assert (await finish(child))[0] == 7


async def test_a_running_server_is_healthy_while_it_takes_connections(server, changes):
    port = free_port()
    async with open_register(server.url, f"127.0.0.1:{port}") as child:
        with socket.create_server(("127.0.0.1", port)):
            assert await changes()
        assert "unhealthy" in await changes()
        with socket.create_server(("127.0.0.1", port)):
            assert "unhealthy" not in await changes()
            child.process.terminate()
            assert await changes() is None
            assert (await finish(child))[0] == 0


async def test_it_waits_for_a_state_server_that_is_not_up_yet():
    port = free_port()
    arguments = ("--timeout=0.5", "--ttl=2", "--drain-timeout=0.5", "--", *PROGRAM, "plain")
    async with open_register(f"http://127.0.0.1:{port}", TCP, *arguments) as child:
        await read_log_until(child, "waiting for the source")
        async with open_host() as host, open_server(host, port=port):
            await read_log_until(child, "listed 'a'")
            assert (await host.get(KEY)).changed
        child.process.terminate()
        code, log = await finish(child)
    assert code == 7 and "(--drain-timeout)" in log
    assert "could not unlist 'a'" in log and "unlisted" not in log


async def test_a_removal_that_was_not_answered_is_tried_again(server, host, changes):
    async def unanswered(lease_id):
        raise SourceUnavailableError("too slow")

    arguments = ("--ttl=60", "--timeout=3", "--", *PROGRAM, "plain")
    async with open_register(server.url, TCP, *arguments) as child:
        await changes()
        await read_log_until(child, "listed 'a'")
        backend_of(host).revoke = unanswered
        child.process.terminate()
        code, log = await finish(child)
        assert code == 7 and "left to expire" in log
        assert not (await host.get(KEY)).changed


async def test_a_refused_token_stops_the_command(host):
    async with (
        open_server(host, port=0, token="right") as server,
        open_register(server.url, TCP, "--token=wrong", "--", *PROGRAM, "plain") as child,
    ):
        code, log = await finish(child)
    assert code == 5 and "exited with code 7" in log


async def test_ctrl_c_unlists_the_server_and_does_not_reach_it(server, changes):
    arguments = ("--drain-delay=600", "--", *PROGRAM, "plain")
    async with open_register(server.url, TCP, *arguments, process_group=0) as child:
        await changes()
        pid = int((await child.read_line()).split()[0])
        os.killpg(child.process.pid, signal.SIGINT)
        assert await changes() is None
        await read_log_until(child, "unlisted")
        os.kill(pid, signal.SIGUSR1)  # With the server gone, there is nothing to wait for.
        assert (await finish(child))[0] == 9


async def test_a_stop_before_the_first_write_is_answered_sees_the_record_gone(
    host, changes, monkeypatch, caplog
):
    write = Registrar._write

    async def write_unanswered(*arguments):
        await write(*arguments)
        await trio.sleep_forever()

    async def passes():
        return None

    monkeypatch.setattr(Registrar, "_write", write_unanswered)
    caplog.set_level("INFO")
    listing = ServerListing(host, "s", Replica("a", "127.0.0.1:1"), 10)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(listing.follow, Checker(passes, 1, 1, 1))
        await changes()
        nursery.cancel_scope.cancel()
    assert await listing.confirm_removal()
    assert await changes() is None
    assert "unlisted 'a'" in caplog.text


async def test_the_server_runs_on_for_the_whole_delay(server, changes):
    async with open_register(server.url, TCP, "--drain-delay=1", "--", *PROGRAM, "plain") as child:
        await changes()
        signalled_at = time.monotonic()
        child.process.terminate()
        await read_log_until(child, "exited with code 7")
        assert time.monotonic() - signalled_at >= 1


@pytest.mark.parametrize(
    ("manner", "ending", "expected"),
    [
        ("meek", "SIGTERM", 128 + signal.SIGTERM),
        ("stubborn", "SIGTERM", 128 + signal.SIGKILL),
        ("stubborn", "SIGKILL", -signal.SIGKILL),
        ("stubborn", "a crash", 128 + signal.SIGKILL),
    ],
)
async def test_no_descendant_is_left_behind(server, changes, manner, ending, expected):
    patience = "--stop-timeout=0.2" if manner == "stubborn" else "--stop-timeout=600"
    arguments = (patience, "--", *PROGRAM, "family", manner)
    async with open_register(server.url, TCP, *arguments, process_group=0) as child:
        pids = [int(await child.read_line()) for _ in range(4)]
        async with watching(*pids):
            await changes()
            if ending == "a crash":
                os.kill(pids[0], signal.SIGKILL)
            else:
                os.killpg(child.process.pid, signal.Signals[ending])
            with trio.fail_after(60):
                assert await child.process.wait() == expected
            if ending != "SIGKILL":
                assert await changes() is None
                assert not {*map(str, pids)} & {*os.listdir("/proc")}


@pytest.mark.parametrize("with_register", [False, True])
async def test_the_server_ends_if_its_reaper_is_killed(server, changes, with_register):
    async with open_register(server.url, TCP, "--", *PROGRAM, "plain") as child:
        await changes()
        pid, reaper = map(int, (await child.read_line()).split())
        async with watching(pid):
            if with_register:
                child.process.send_signal(signal.SIGSTOP)  # So that it cannot be the one to act.
            os.kill(reaper, signal.SIGKILL)
            if with_register:
                child.process.kill()
            else:
                assert (await finish(child))[0] == 128 + signal.SIGKILL
                assert await changes() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a/b 127.0.0.1:1", "must not hold a slash"),
        ("s localhost", "must be a URL, such as http://10.0.0.5:8000, or host:port"),
        ("s 127.0.0.1:{port}", "name one after --"),
        ("s 127.0.0.1:1 --check health", "--check must be a path such as /health"),
        ("s 127.0.0.1:1 --check-tls-ca /missing", "cannot use --check-tls-ca /missing"),
        ("s 127.0.0.1:1 --check-failures 0", "--check-failures must be at least 1"),
        ("s 127.0.0.1:1 --check-interval 0", "--check-interval must be a positive, finite number"),
        ("s 127.0.0.1:1 --drain-delay nan", "--drain-delay must be from 0 to 1e+15, not nan"),
        ("s 127.0.0.1:1 --ttl soon", "--ttl: invalid float value: 'soon'"),
        ("s 127.0.0.1:1 --weight -1", "the weight of replica"),
        ("s 127.0.0.1:1 --metadata {", "is not JSON"),
        ("s 127.0.0.1:1 --metadata NaN", "replicas/s/"),
        ("s 127.0.0.1:1 --stop-signal HALT", "not a signal's name"),
        ("s 127.0.0.1:1 -- /missing", "cannot run '/missing': No such file"),
    ],
)
async def test_bad_input_is_refused_in_one_line(cli, arguments, message):
    code, _, errors = await cli("register", "--log-level=error", *arguments.split())
    assert code == 2 and message in errors and errors.count("\n") == 1
