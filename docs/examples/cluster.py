"""Three etcd members, two servers and 200 clients, riding out failures.

    python docs/examples/cluster.py

It needs `etcd` on the PATH. Under steady publishes and routed requests it kills etcd's leader,
then a server, then compacts etcd's history, and prints what the clients and the router saw.
"""

import http.client
import itertools
import json
import logging
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, closing
from functools import partial
from typing import Any

import trio

from trio_longpoll import (
    Client,
    LongPollError,
    Replica,
    SourceUnavailableError,
    open_client,
    open_etcd,
    open_router,
    open_server,
    register,
)
from trio_longpoll.transports.local import LocalTransport

CLIENTS = 200


async def serve(*etcd_urls: str) -> None:
    """A whole server. It keeps nothing of its own, so any number can run."""
    async with open_etcd(*etcd_urls, timeout=30) as etcd, open_server(etcd, port=0) as server:
        print(server.url, flush=True)
        await trio.sleep_forever()


class Load:
    """A publisher, listeners and a router, and a tally of what they see."""

    def __init__(self, urls: list[str]) -> None:
        self.urls = urls
        self.tally = Counter[str]()
        self.clients: list[Client] = []
        self.states: list[dict[str, int]] = []

    async def publish(self, client: Client) -> None:
        for count in itertools.count(1):
            # Each publish sets the whole state, so the next one makes up for one that fails.
            stale = [f"demo/slot-{(count + step) % 3}" for step in (1, 2)]
            try:
                await client.publish(
                    {"demo/count": count, f"demo/slot-{count % 3}": count}, remove=stale
                )
                self.tally["publishes"] += 1
            except SourceUnavailableError:
                self.tally["publishes failed"] += 1
            await trio.sleep(0.05)

    async def listen(self, urls: list[str]) -> None:
        state: dict[str, int] = {}
        async with open_client(*urls) as client, client.listen(prefixes=["demo/"]) as listener:
            self.clients.append(client)
            self.states.append(state)
            async for batch in listener:
                newest = max(state.values(), default=0)
                for key in batch.removed:
                    state.pop(key, None)
                for key, update in batch.changed.items():
                    self.tally["keys went back in time"] += update.value < newest
                    state[key] = update.value
                whole = len(state) in (0, 2) and len(set(state.values())) <= 1
                self.tally["partial publishes seen"] += not whole

    async def route(self) -> None:
        async def replica(request: int) -> int:
            await trio.sleep(0.002)
            return request

        transport = LocalTransport[int, int](dict.fromkeys("abc", replica))
        async with open_client(*self.urls) as client, AsyncExitStack() as stack:
            for name in "abc":
                await stack.enter_async_context(register(client, "echo", Replica(name, name)))
            async with open_router(client, "echo", transport) as router:
                for request in itertools.count():
                    try:
                        await router.call(request)
                        self.tally["requests routed"] += 1
                    except LongPollError:
                        self.tally["requests failed"] += 1

    async def go_on(self) -> None:
        """Wait until every client has seen 20 more publishes, and 50 more requests are routed."""
        count = max((state.get("demo/count", 0) for state in self.states), default=0) + 20
        requests = self.tally["requests routed"] + 50
        with trio.fail_after(60):
            while (  # noqa: ASYNC110
                sum(state.get("demo/count", 0) >= count for state in self.states) < CLIENTS
                or self.tally["requests routed"] < requests
            ):
                await trio.sleep(0.05)

    async def settle(self, final: dict[str, int]) -> None:
        with trio.move_on_after(30):
            while self.states.count(final) < CLIENTS:  # noqa: ASYNC110
                await trio.sleep(0.05)
        self.tally["clients hold the final state"] = self.states.count(final)
        for client in self.clients:
            self.tally["reconnections to a server"] += client.statistics().reconnects
            self.tally["resyncs"] += client.statistics().resyncs


async def demonstrate(members: dict[str, trio.Process], servers: dict[str, trio.Process]) -> bool:
    load = Load(list(servers))
    async with open_client(*servers) as publisher, trio.open_nursery() as nursery:
        nursery.start_soon(load.route)
        for index in range(CLIENTS):
            nursery.start_soon(load.listen, load.urls[:: 1 if index % 2 else -1])
        async with trio.open_nursery() as publishing:
            publishing.start_soon(load.publish, publisher)
            await load.go_on()
            print(f"{CLIENTS} clients are listening")

            leader = await find_leader(list(members))
            members.pop(leader).kill()
            print(f"killed etcd's leader at {leader}")
            await load.go_on()

            servers[load.urls[0]].kill()
            print(f"killed the server at {load.urls[0]}")
            await load.go_on()

            member = next(iter(members))
            revision = (await ask_etcd(member, "maintenance/status"))["header"]["revision"]
            await ask_etcd(member, "kv/compaction", revision=revision)
            print(f"compacted etcd up to revision {revision}")
            await load.go_on()
            publishing.cancel_scope.cancel()

        final = {"demo/count": 10**6, "demo/slot-0": 10**6}
        await publisher.publish(final, remove=["demo/slot-1", "demo/slot-2"])
        await load.settle(final)
        nursery.cancel_scope.cancel()

    faults = ["keys went back in time", "partial publishes seen", "requests failed"]
    for name in sorted({*load.tally, *faults}):
        print(f"{load.tally[name]:6} {name}")
    all_hold = load.tally["clients hold the final state"] == CLIENTS
    return all_hold and not any(load.tally[name] for name in faults)


async def main() -> bool:
    async def stop_on_signal() -> None:
        await anext(signals)
        nursery.cancel_scope.cancel()

    all_well = False
    with (
        trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals,
        tempfile.TemporaryDirectory() as directory,
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_on_signal)
            members = await start_etcd(nursery, directory)
            print("etcd:", *members)
            servers = dict([await start_server(nursery, list(members)) for _ in range(2)])
            print("servers:", *servers)
            all_well = await demonstrate(members, servers)
            nursery.cancel_scope.cancel()
    return all_well


# The processes


async def start(nursery: trio.Nursery, *command: str, **options: Any) -> trio.Process:
    async def kill(process: trio.Process) -> None:
        process.kill()  # Their data is about to be deleted.

    # In a group of its own it gets no Ctrl-C, which would look like one more failure.
    options |= {"check": False, "deliver_cancel": kill, "process_group": 0}
    run = partial(trio.run_process, command, **options)
    process: trio.Process = await nursery.start(run)
    return process


async def start_etcd(nursery: trio.Nursery, directory: str) -> dict[str, trio.Process]:
    with ExitStack() as probes:  # All stay open until the last is made, or two could get one port.
        urls = {name: (free_url(probes), free_url(probes)) for name in "abc"}
    return {
        url: await start(
            nursery,
            "etcd",
            f"--name={name}",
            f"--data-dir={directory}/{name}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster={','.join(f'{each}={urls[each][1]}' for each in urls)}",
            stderr=subprocess.DEVNULL,
        )
        for name, (url, peer_url) in urls.items()
    }


async def start_server(nursery: trio.Nursery, etcd_urls: list[str]) -> tuple[str, trio.Process]:
    command = sys.executable, __file__, "serve", *etcd_urls
    process = await start(nursery, *command, stdout=subprocess.PIPE)
    assert process.stdout is not None
    line = b""
    async with process.stdout:
        async for data in process.stdout:
            if (line := line + data).endswith(b"\n"):
                return line.decode().strip(), process
    raise RuntimeError("a server has failed to start")


def free_url(probes: ExitStack) -> str:
    probe = probes.enter_context(socket.create_server(("127.0.0.1", 0)))
    return f"http://127.0.0.1:{probe.getsockname()[1]}"


async def find_leader(urls: list[str]) -> str:
    for url in itertools.cycle(urls):
        status = await ask_etcd(url, "maintenance/status")
        if status.get("leader") == status["header"]["member_id"]:
            break
    return url


async def ask_etcd(url: str, path: str, **request: str) -> Any:
    def ask() -> Any:
        with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)) as etcd:
            etcd.request("POST", f"/v3/{path}", json.dumps(request))
            response = etcd.getresponse()
            if response.status != 200:
                raise RuntimeError(f"etcd refused {path}: {response.read().decode()}")
            return json.load(response)

    return await trio.to_thread.run_sync(ask)


if __name__ == "__main__":
    # Every client logs the loss of its server; the tally says it once.
    logging.basicConfig(level=logging.ERROR)
    if shutil.which("etcd") is None:
        sys.exit("etcd is not on the PATH: install Debian's etcd-server or conda-forge's etcd")
    if sys.argv[1:2] == ["serve"]:
        trio.run(serve, *sys.argv[2:])
    else:
        sys.exit(0 if trio.run(main) else 1)
