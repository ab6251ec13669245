"""The processes of the drill, started as the manual tells an operator to start them."""

import os
import signal
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
import trio

from tests.support.etcd import run_etcd
from tests.support.programs import ROOT, free_port

COMMAND = sys.executable, "-m", "trio_longpoll"
APP = "tests.proof.drill.replica"

#: Seconds for a process to start or to stop. Only one that is stuck takes this long.
PATIENCE = 90

_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def model_of(replica):
    """Each model has three replicas, of both kinds."""
    return "chat" if replica in ("uvicorn-0", "native-1", "uvicorn-2") else "embed"


def open_http(timeout):
    return httpx.AsyncClient(timeout=timeout, trust_env=False, verify=_NO_TLS)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Program:
    """One program of the fleet, through all its restarts. It owns the process and its log."""

    def __init__(self, name, directory, ready_path, *command):
        self.name = name
        self.log = directory / f"{name}.log"
        self.port = free_port()
        self.process = None
        #: The process that answers requests. Under ``register`` it is not the one that we start.
        self.serving_pid = None
        self._ready_path = ready_path
        self._command = command
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith("TRIO_LONG")
        } | {"DRILL_NAME": name, "DRILL_LEDGER": str(directory / "ledger")}

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def pids(self):
        return list(dict.fromkeys([self.process.pid, self.serving_pid or self.process.pid]))

    def spawn(self):
        command = [word.replace("PORT", str(self.port)) for word in self._command]
        with self.log.open("ab") as log:
            return subprocess.Popen(
                command, stdout=log, stderr=log, cwd=ROOT, env=self._environment
            )

    async def start(self):
        self.process, self.serving_pid = self.spawn(), None
        async with open_http(5) as http:
            with trio.move_on_after(PATIENCE):
                while self.process.poll() is None:
                    with suppress(httpx.TransportError):
                        response = await http.get(self.url + self._ready_path)
                        if response.is_success:
                            self.serving_pid = int(response.headers.get("pid", self.process.pid))
                            return
                    await trio.sleep(0.2)
        raise AssertionError(f"{self.name} did not start:\n{self.log.read_text()[-2000:]}")

    async def wait(self):
        with trio.move_on_after(PATIENCE):
            while self.process.poll() is None or any(map(is_running, self.pids)):  # noqa: ASYNC110
                await trio.sleep(0.1)
            return
        raise AssertionError(f"{self.name} did not stop:\n{self.log.read_text()[-2000:]}")

    def kill(self):
        if self.process is not None and self.process.poll() is None:
            for pid in self.pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.wait()


class EtcdMember(Program):
    """A member that the cluster's own helper starts, and starts again with the same data."""

    def __init__(self, name, directory, member):
        super().__init__(name, directory, "/health")
        self.port, self.process, self.log = member.port, member.process, member.log
        self._member = member

    def spawn(self):
        self._member.start()
        return self._member.process


def _programs(directory, etcd):
    def serve(name, flag, urls):
        sources = [f"{flag}={url}" for url in urls]
        return Program(name, directory, "/readyz", *COMMAND, "serve", "--port=PORT", *sources)

    def gateway(name, urls):
        flags = "--port=PORT", "--idempotent=PUT", "--reply-timeout=10"
        flags = *flags, "--tenant-header=tenant", "--openai"
        command = *COMMAND, "gateway", "drill", "--drain-delay=0", *flags, "--url", ",".join(urls)
        return Program(name, directory, "/_gateway/ready", *command)

    def registered(name, urls):
        flags = "--id", name, "--check=/health", "--model", model_of(name), "--url", ",".join(urls)
        register = *COMMAND, "register", "drill", "http://127.0.0.1:PORT", *flags
        uvicorn = sys.executable, "-m", "uvicorn", f"{APP}:app", "--port=PORT", "--no-access-log"
        return Program(name, directory, "/health", *register, "--", *uvicorn)

    def native(name, urls):
        command = sys.executable, "-m", APP, "PORT", model_of(name), *urls
        return Program(name, directory, "/health", *command)

    servers = [serve(f"server-{index}", "--etcd", etcd.urls) for index in range(2)]
    direct = [server.url for server in servers]
    relay = serve("relay-0", "--relay", direct)
    relayed = [relay.url, *direct]
    # Each kind has one that knows only the relay, and so must do without the state at times.
    routes = [direct, [relay.url], relayed]
    return [
        *(EtcdMember(f"etcd-{index}", directory, each) for index, each in enumerate(etcd.members)),
        *servers,
        relay,
        *(registered(f"uvicorn-{index}", urls) for index, urls in enumerate(routes)),
        *(native(f"native-{index}", urls) for index, urls in enumerate(routes)),
        gateway("gateway-0", relayed),
        gateway("gateway-1", direct),
    ]


@asynccontextmanager
async def open_fleet(directory):
    """Give the programs by name, once all are ready. They start at once, as after a power cut."""
    (directory / "outage").touch()
    with run_etcd(directory, 3) as etcd:
        programs = _programs(directory, etcd)
        try:
            async with trio.open_nursery() as nursery:
                for program in programs:
                    if program.process is None:
                        nursery.start_soon(program.start)
            yield {program.name: program for program in programs}
        finally:
            for program in programs:
                program.kill()
