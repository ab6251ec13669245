import itertools
import random
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import trio

from tests.stores.states import state_of
from tests.support.batches import apply, values
from tests.support.programs import free_port, open_child
from tests.support.serving import Restartable
from tests.support.soak import SOAK
from trio_longpoll import SourceUnavailableError, open_client, open_sqlite

WRITERS = 8

# Forking spares each server the time that Python takes to start.
SERVERS = """
import os, random, signal, sys, time, trio, trio_longpoll

async def serve(announce):
    async with trio_longpoll.open_sqlite(sys.argv[1]) as source:
        async with trio_longpoll.open_server(source, port=0) as server:
            if announce:
                print(server.url, flush=True)
            await trio.sleep_forever()

def run(announce, wait):
    if (pid := os.fork()) == 0:
        trio.run(serve, announce)
    try:
        wait()
    finally:
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
while sys.stdin.readline():
    run(False, lambda: time.sleep(random.uniform(0, 0.015)))  # Dies while it opens the file.
    run(True, sys.stdin.readline)
    print("killed", flush=True)
"""


def keys_at(writer, count):
    """What a writer's publish sets. The large value makes a commit span pages."""
    return {f"{writer}/count": count, f"{writer}/at/{count}": 1, f"{writer}/pad": [count] * 1000}


async def test_a_server_killed_at_random_moments_loses_nothing_and_shows_no_part(path):
    async def write(writer, start):
        with suppress(SourceUnavailableError):
            for count in itertools.count(start):
                ids.append(
                    await client.publish(
                        keys_at(writer, count), remove=[f"{writer}/at/{count - 1}"]
                    )
                )
                known[writer] = max(known[writer], count)
                under_way.set()

    async def listen():
        with client.listen(*(f"{writer}/count" for writer in known)) as listener:
            async for batch in listener:
                for key, count in values(batch).items():
                    known[int(key[0])] = max(known[int(key[0])], count)

    #: The newest count of each writer that was acknowledged or delivered.
    known = dict.fromkeys(range(WRITERS), 0)
    ids, kills = [], 100 if SOAK else 20
    async with open_child(sys.executable, "-c", SERVERS, path, stdin=subprocess.PIPE) as servers:
        for _ in range(kills + 1):  # Each round checks the kill before it.
            await servers.process.stdin.send_all(b"start\n")
            async with (
                open_client(await servers.read_line(), timeout=60) as client,
                trio.open_nursery() as nursery,
            ):
                state = await state_of(client)
                counts = {writer: state.get(f"{writer}/count", 0) for writer in known}
                assert all(counts[writer] - known[writer] in (0, 1) for writer in known)
                whole = [keys_at(*each) for each in counts.items() if each[1]]
                assert state == {key: value for keys in whole for key, value in keys.items()}

                known.update(counts)
                under_way = trio.Event()
                nursery.start_soon(listen)
                for writer, count in counts.items():
                    nursery.start_soon(write, writer, count + 1)
                await under_way.wait()
                await trio.sleep(random.uniform(0, 0.02))
                await servers.process.stdin.send_all(b"kill\n")
                assert await servers.read_line() == "killed"
                nursery.cancel_scope.cancel()
    assert len(set(ids)) == len(ids) > kills
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_a_client_keeps_its_cursor_and_its_lease_across_a_restart(path, nursery):
    async def run(task_status):
        async with open_sqlite(path) as source:
            await server.start(source)
            task_status.started(stop := trio.Event())
            await stop.wait()
            await server.stop()
            await source.publish({"missed": 1}, remove=["gone"])
        closed.set()

    server = Restartable(nursery, port=free_port())
    closed = trio.Event()
    stop = await nursery.start(run)
    async with open_client(server.url) as client, client.listen(prefixes=[""]) as listener:
        async with client.lease(600) as lease:
            await client.publish({"leased": 1}, lease=lease)
            await client.publish({"gone": 1})
            await client.get(prefixes=[""])
            state = apply({}, await listener.receive())
            stop.set()
            await closed.wait()
            await nursery.start(run)
            assert apply(state, await listener.receive()) == {"leased": 1, "missed": 1}
        assert apply(state, await listener.receive()) == {"missed": 1}
        assert client.statistics().resyncs == 0
