"""A fleet of uvicorn servers behind a gateway rides out a crash, a hang and a rolling restart.

    pip install uvicorn
    python docs/examples/demo.py

Neither the servers nor the callers use this library: three commands join them. Callers send GETs,
which the gateway may repeat, and POSTs, which it must not repeat once a server may have begun them.
The demo exits with status 1 if a GET ever fails, or if anything fails when no server is at fault.
"""

import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from http.client import HTTPConnection, HTTPException
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import trio

from trio_longpoll import Client, open_client

GATEWAY = "gateway llm --port 0 --attempt-timeout 2 --drain-delay 0"
REGISTER = (
    "register llm http://127.0.0.1:{port} --check /health --check-interval 0.2 --check-timeout 1"
)
UVICORN = "uvicorn demo_app:app --port {port} --lifespan off --log-level warning"
CALLERS = ["GET", "POST"] * 4


class Fleet:
    """Owns the demo's processes."""

    client: Client

    def __init__(self) -> None:
        self.variables = dict(os.environ)
        self.running: dict[str, trio.Process] = {}
        #: The pid of each replica's uvicorn, which is also what it answers.
        self.pids: dict[str, int] = {}

    async def run(self, name: str, *arguments: str) -> trio.Process:
        # Shielded, so that no process starts unseen. In a group of its own, so that Ctrl-C reaches
        # only the demo, which stops the processes in order.
        with trio.CancelScope(shield=True):
            self.running[name] = await trio.lowlevel.open_process(
                [sys.executable, "-m", "trio_longpoll", "--log-level=error", *arguments],
                cwd=Path(__file__).parent,
                env=self.variables,
                stdout=subprocess.PIPE,
                process_group=0,
            )
        return self.running[name]

    async def start_server(self, name: str, command: str) -> str:
        """Run a command that prints its URL once it is ready."""
        process, line = await self.run(name, *command.split()), b""
        assert process.stdout is not None
        while not line.endswith(b"\n"):
            if not (data := await process.stdout.receive_some()):
                raise RuntimeError(f"{name} ended before it was ready")
            line += data
        url = line.decode().strip()
        print(f"  {name} is at {url} (pid {process.pid})")
        return url

    async def start_replica(self, name: str, version: str) -> None:
        flags = f"{REGISTER} --id {name} --version {version}".split()
        await self.run(name, *flags, "--", sys.executable, "-m", *UVICORN.split())
        address = await self.wait_until(name, "well")
        self.pids[name] = int((await request(address, "GET"))[1])
        print(f"  replica {name}, {version}, is listed at {address} (pid {self.pids[name]})")

    async def wait_until(self, name: str, wanted: Literal["well", "unhealthy", "unlisted"]) -> str:
        """Wait for a replica's record to say so. Returns its address, if it has one."""
        key = f"replicas/llm/{name}"
        with trio.fail_after(60), self.client.listen(key) as listener:
            while True:
                update = (await listener.receive()).changed.get(key)
                record = update.value if update else {}
                state = "unhealthy" if "unhealthy" in record else "well" if record else "unlisted"
                if state == wanted:
                    return str(record.get("address", ""))

    async def stop(self, *names: str) -> None:
        for name in names:
            self.running[name].terminate()
        for name in names:
            await self.running.pop(name).wait()

    async def close(self) -> None:
        with trio.CancelScope(shield=True):
            await self.stop(*self.running.keys() - {"the state server"})
            await self.stop(*self.running)


async def request(url: str, method: str) -> tuple[str, str]:
    """The status and the body, or what went wrong. Any HTTP client would do."""

    def send() -> tuple[str, str]:
        with closing(HTTPConnection(url.removeprefix("http://"), timeout=30)) as connection:
            try:
                connection.request(method, "/generate")
                response = connection.getresponse()
                return str(response.status), response.read().decode()
            except (OSError, HTTPException) as error:
                return type(error).__name__, ""

    return await trio.to_thread.run_sync(send, abandon_on_cancel=True)


class Load:
    """Owns the callers, and the count of what came of their requests."""

    def __init__(self, url: str, fleet: Fleet) -> None:
        self.url = url
        self.fleet = fleet
        self.requests = 0
        self.wrongly_failed = 0

    @asynccontextmanager
    async def during(self, title: str, *, faulty: bool = False) -> AsyncIterator[None]:
        """Send requests during the block. Every replica must answer some before it and after."""
        answers, failures = Counter[str](), Counter[tuple[str, str]]()
        over, answered = trio.Event(), trio.Condition()

        async def call(method: str) -> None:
            while not over.is_set():
                status, body = await request(self.url, method)
                if status == "200":
                    async with answered:
                        answers[body] += 1
                        answered.notify_all()
                else:
                    failures[method, status] += 1

        async def wait_for_each_replica() -> None:
            pids = [str(pid) for name, pid in self.fleet.pids.items() if name in self.fleet.running]
            before = answers.copy()
            with trio.fail_after(60):
                async with answered:
                    while any(answers[pid] < before[pid] + 10 for pid in pids):
                        await answered.wait()

        print(f"\n{title}")
        async with trio.open_nursery() as nursery:
            for method in CALLERS:
                nursery.start_soon(call, method)
            await wait_for_each_replica()
            yield
            await wait_for_each_replica()
            over.set()

        shares = [(name, answers[str(pid)]) for name, pid in sorted(self.fleet.pids.items())]
        print("  answered:", ", ".join(f"{count} by {name}" for name, count in shares if count))
        for (method, status), count in sorted(failures.items()):
            excused = faulty and method == "POST" and status in ("502", "504")
            verdict = "it may have run, so it is not repeated" if excused else "WRONG"
            print(f"  failed: {count} x {method} with {status} ({verdict})")
            self.wrongly_failed += 0 if excused else count
        if not failures:
            print("  failed: none")
        self.requests += answers.total() + failures.total()


async def demonstrate(fleet: Fleet) -> int:
    print(f"$ trio-longpoll serve --memory\n$ trio-longpoll {GATEWAY}")
    print(f"$ trio-longpoll {REGISTER} \\\n    -- {UVICORN}")
    state_url = await fleet.start_server("the state server", "serve --memory --port 0")
    fleet.variables["TRIO_LONGPOLL_URL"] = state_url
    async with open_client(state_url, token=os.environ.get("TRIO_LONGPOLL_TOKEN")) as fleet.client:
        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(fleet.start_replica, name, "v1")
            load = Load(await fleet.start_server("the gateway", GATEWAY), fleet)

        async with load.during(f"A steady load, from {len(CALLERS)} callers"):
            pass

        async with load.during("Replica c is killed", faulty=True):
            os.kill(fleet.pids["c"], signal.SIGKILL)
            await fleet.wait_until("c", "unlisted")
            await fleet.running.pop("c").wait()
            print("  c is unlisted, and its register has exited")

        async with load.during("Replica b hangs", faulty=True):
            os.kill(fleet.pids["b"], signal.SIGSTOP)
            await fleet.wait_until("b", "unhealthy")
            print("  b fails its check, and is marked as unhealthy")
            os.kill(fleet.pids["b"], signal.SIGCONT)
            await fleet.wait_until("b", "well")
            print("  b wakes up, and passes its check again")

        async with load.during("A rolling restart, from v1 to v2"):
            for old, new in [("a", "d"), ("b", "e")]:
                await fleet.start_replica(new, "v2")
                await fleet.stop(old)
                print(f"  {old} got SIGTERM, was unlisted, finished its requests and stopped")

    print(f"\n{load.requests} requests, of which {load.wrongly_failed} failed that should not have")
    return 1 if load.wrongly_failed else 0


async def main() -> int:
    """Turn Ctrl-C and its like into a cancellation, which no further signal can interrupt."""
    status, fleet = 0, Fleet()

    async def cancel_on_signal() -> None:
        nonlocal status
        async for number in signals:
            status = 128 + number
            scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_on_signal)
            try:
                with trio.CancelScope() as scope:
                    status = await demonstrate(fleet)
            finally:
                await fleet.close()
            nursery.cancel_scope.cancel()
    return status


if __name__ == "__main__":
    if find_spec("uvicorn") is None:
        sys.exit("the demo's servers run on uvicorn: pip install uvicorn")
    sys.exit(trio.run(main))
