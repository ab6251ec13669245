"""Route a steady load across real processes while replicas come and go.

    python docs/examples/demo.py

It starts a server and three replicas, adds a fourth, kills one with SIGKILL, and publishes a
change of several keys. It exits with status 1 if any request failed.
"""

import signal
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import trio

from trio_longpoll import LongPollError, Router, Source, open_client, open_router, open_view
from trio_longpoll.transports.http import HTTPTransport, Request, Response

REPLICAS = "replicas/greeter/"
CALLERS = 12


@asynccontextmanager
async def open_program(name: str, *arguments: str) -> AsyncIterator[trio.Process]:
    """Run a program from this folder, and see to it that it is gone when the block ends."""
    command = [sys.executable, str(Path(__file__).with_name(name)), *arguments]
    # Shielded, so that no process starts unseen. In a group of its own, so that Ctrl-C reaches
    # only the demo, and a program that is still starting prints no traceback.
    with trio.CancelScope(shield=True):
        process = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE, process_group=0)
    try:
        yield process
        process.terminate()  # A replica deregisters and drains.
        with trio.move_on_after(3):
            await process.wait()
    finally:
        process.kill()  # On Ctrl-C at once: whatever started the demo may not wait for it long.
        with trio.CancelScope(shield=True):
            await process.wait()


async def read_line(process: trio.Process) -> str:
    assert process.stdout is not None
    line = b""
    while not line.endswith(b"\n"):
        if not (data := await process.stdout.receive_some()):
            raise RuntimeError(f"{process.args!r} ended before it was ready")
        line += data
    return line.decode().strip()


async def print_batches(source: Source) -> None:
    async with source.listen(prefixes=[REPLICAS, "config/"]) as listener:
        async for batch in listener:
            changes = [
                f"+{key}" if key.startswith(REPLICAS) else f"{key}={update.value!r}"
                for key, update in sorted(batch.changed.items())
            ]
            changes += [f"-{key}" for key in sorted(batch.removed)]
            print(f"  batch: {', '.join(changes) or 'nothing is published yet'}")


class Load:
    """Callers that each send one request after another, and a count of what came of them."""

    def __init__(self, router: Router[Request, Response, bytes]) -> None:
        self.router = router
        self.answers: Counter[str] = Counter()
        self.failures = 0

    async def call_forever(self) -> None:
        while True:
            try:
                # Idempotent, so a request that a dying replica may have started is sent again.
                response = await self.router.call(Request("GET", "/"), idempotent=True)
            except LongPollError as error:
                self.fail(repr(error))
            else:
                if response.status == 200:
                    self.answers[response.body.decode()] += 1
                else:
                    self.fail(f"status {response.status}")

    def fail(self, why: str) -> None:
        self.failures += 1
        print(f"  failed: {why}")

    async def watch(self, seconds: float) -> None:
        before = self.answers.copy()
        await trio.sleep(seconds)
        counts = [f"{n} x {answer!r}" for answer, n in sorted((self.answers - before).items())]
        print(f"  answers in {seconds:g} s: {', '.join(counts)}")

    def summarize(self) -> None:
        by_replica: Counter[str] = Counter()
        for answer, count in self.answers.items():
            by_replica[answer.split()[-1]] += count
        counts = ", ".join(f"{name}={count}" for name, count in sorted(by_replica.items()))
        print(f"\nRequests per replica: {counts}")
        print(f"Requests: {by_replica.total() + self.failures}, failures: {self.failures}")


async def demonstrate() -> int:
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(open_program("demo_server.py"))
        url = await read_line(server)
        print(f"Started a server at {url} (pid {server.pid})")
        client = await stack.enter_async_context(open_client(url))
        listed = await stack.enter_async_context(open_view(client, prefixes=[REPLICAS]))
        replicas: dict[str, trio.Process] = {}

        async def start(*names: str) -> None:
            for name in names:
                program = open_program("demo_replica.py", url, name)
                replicas[name] = await stack.enter_async_context(program)
                print(f"Started replica {name} (pid {replicas[name].pid})")
            with trio.fail_after(60):
                await listed.wait_value(lambda keys: all(REPLICAS + name in keys for name in names))

        async with (
            open_router(client, "greeter", HTTPTransport()) as router,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(print_batches, client)
            await start("a", "b", "c")
            load = Load(router)
            for _ in range(CALLERS):
                nursery.start_soon(load.call_forever)
            await load.watch(1)

            await start("d")
            await load.watch(1)

            print("Killing replica b with SIGKILL; it stays listed until its lease expires")
            replicas["b"].kill()
            await load.watch(1)
            await listed.wait_value(lambda keys: REPLICAS + "b" not in keys)

            print("Publishing three keys at once; the replicas follow config/greeting")
            await client.publish(
                {"config/greeting": "bonjour", "config/language": "fr", "config/version": 2}
            )
            await load.watch(1)
            nursery.cancel_scope.cancel()
        load.summarize()
    return 1 if load.failures else 0


async def run_until_signal(function: Callable[[], Awaitable[int]]) -> int:
    """Turn Ctrl-C and its like into a cancellation, which no further signal can interrupt."""
    status = 0

    async def cancel_on_signal(signals: AsyncIterator[int]) -> None:
        nonlocal status
        async for number in signals:
            status = 128 + number
            scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_on_signal, signals)
            with trio.CancelScope() as scope:
                status = await function()
            nursery.cancel_scope.cancel()
    return status


if __name__ == "__main__":
    sys.exit(trio.run(run_until_signal, demonstrate))
