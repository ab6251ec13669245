"""The long-running commands under a supervisor: reloads, new certificates and a gentle stop."""

import os
import pty
import signal
import ssl
import subprocess
import sys

import httpx
import pytest
import trio
import trustme

from tests.support.programs import ROOT, free_port, open_child
from trio_longpoll import Access, open_server
from trio_longpoll._http.server import ServerSettings, open_http_server

from .running import finish, open_command, read_log_until

RELOADS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

#: A server that prints the name of each signal that it gets.
NOTING = """
import signal, socket, sys
asked = {signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, asked)
with socket.create_server(("127.0.0.1", int(sys.argv[1]))):
    while True:
        print(signal.sigwait(asked).name, flush=True)
"""


@pytest.fixture
async def replica():
    async def answer(exchange):
        await exchange.respond(200, [], b"ok")

    async with open_http_server(answer, "127.0.0.1", 0, ServerSettings()) as server:
        yield server.url


async def test_register_passes_reload_signals_to_its_command_which_stays_listed(server, host):
    address = f"127.0.0.1:{(port := free_port())}"
    flags = ("--id=a", "--drain-delay=0", f"--url={server.url}")
    command = (sys.executable, "-c", NOTING, port)
    async with open_command("register", "web", address, *flags, "--", *command) as child:
        listed = await host.listen_for_change({"replicas/web/a": None})
        for number in RELOADS:
            child.process.send_signal(number)
            assert await child.read_line() == number.name
        assert (await host.get("replicas/web/a")).changed == listed.changed
        assert child.process.poll() is None


async def test_register_names_a_withdrawn_token_as_the_cause(host, replica):
    access = Access({"web": {"token": "t", "read": [""], "write": [""]}})
    flags = ("--id=a", "--token=t", "--drain-delay=0", "--drain-timeout=0")
    async with (
        open_server(host, port=0, access=access) as server,
        open_command("register", "web", replica, f"--url={server.url}", *flags) as child,
    ):
        await read_log_until(child, "listed 'a'", "connected to")
        access.replace({})
        assert "shutting down" not in await read_log_until(child, "the token is not one of")


@pytest.mark.parametrize("command", ["serve", "gateway"])
async def test_a_new_certificate_is_used_and_no_connection_is_lost(command, replica, tmp_path):
    def issue():
        (authority := trustme.CA()).configure_trust(trust := ssl.create_default_context())
        return authority.issue_cert("127.0.0.1"), httpx.AsyncClient(verify=trust, trust_env=False)

    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    (old, old_caller), (new, new_caller) = issue(), issue()
    old.cert_chain_pems[0].write_to_path(certificate)
    old.private_key_pem.write_to_path(key)
    flags = ["--port=0", f"--tls-cert={certificate}", f"--tls-key={key}"]
    flags += [f"--replica={replica}", "--drain-delay=0"] if command == "gateway" else []
    async with open_command(command, *flags) as child, old_caller, new_caller:
        url = f"{await child.read_line()}/v1/statistics"
        new.cert_chain_pems[0].write_to_path(certificate)  # Its key has not come yet.
        assert (await old_caller.get(url)).status_code == 200
        new.private_key_pem.write_to_path(key)
        for number in RELOADS:
            child.process.send_signal(number)
        assert (await new_caller.get(url)).status_code == 200
        # It does not trust the new certificate, so this is the connection that it had.
        assert (await old_caller.get(url)).status_code == 200
        child.process.terminate()
        code, log = await finish(child)
    assert code == 0 and log.count("key values mismatch") == 1


async def test_a_command_whose_terminal_is_closed_stops():
    ours, theirs = pty.openpty()
    command = (sys.executable, "-m", "trio_longpoll", "serve", "--port=0")
    async with open_child(*command, cwd=ROOT, stderr=theirs, stdin=subprocess.DEVNULL) as child:
        os.close(theirs)
        await child.read_line()
        os.close(ours)
        child.process.send_signal(signal.SIGHUP)
        assert await child.process.wait() != -signal.SIGHUP


async def test_at_sigterm_a_gateway_turns_unready_and_fails_no_request(replica):
    async def call_until_told_to_close():
        async with httpx.AsyncClient(verify=False, trust_env=False) as caller:
            while (response := await caller.post(url)).headers.get("connection") != "close":
                assert response.text == "ok"
                calling.set()
            assert (await caller.get(f"{url}/_gateway/ready")).json()["code"] == "stopping"
            assert (await caller.get(f"{url}/_gateway/health")).status_code == 200
            assert (await caller.post(url)).text == "ok"

    calling = trio.Event()
    async with open_command("gateway", "--port=0", f"--replica={replica}") as child:
        url = await child.read_line()
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(call_until_told_to_close)
            await calling.wait()
            child.process.terminate()
        child.process.send_signal(signal.SIGINT)  # Ctrl-C ends the wait.
        assert (await finish(child))[0] == 0
