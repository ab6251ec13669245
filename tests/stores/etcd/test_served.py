import os
import re
import signal
import sys
from contextlib import AsyncExitStack

import pytest
import trio

from tests.stores.states import wait_for_state
from tests.support.batches import apply, until
from tests.support.programs import EXAMPLES, free_port, open_child, require
from tests.support.serving import Restartable, open_served
from trio_longpoll import open_client, open_server


@pytest.mark.parametrize("mode", ["stream", "poll"])
@pytest.mark.parametrize("relayed", [False, True], ids=["direct", "relayed"])
@pytest.mark.parametrize("other", ["behind", "just started"])
async def test_a_client_moves_between_servers_without_a_resync(
    etcd, open_source, nursery, request, other, relayed, mode
):
    async def second(task_status):
        async with open_source() as source, AsyncExitStack() as stack:
            if relayed:
                source = await stack.enter_async_context(open_served(source, mode=mode))
            async with open_server(source, port=second_port):
                await source.get("a")
                task_status.started()
                await trio.sleep_forever()

    # A server checks as soon as it sees a cursor ahead of it, but a relay keeps that to itself.
    request.getfixturevalue("frequent_checks" if relayed else "rare_checks")
    second_port = free_port()
    async with open_source() as writer:
        await writer.publish({"a": 1, "b": 1})
    if other == "behind":
        await nursery.start(second)
    etcd.put("elsewhere", "1")
    async with open_source() as source:
        first = await Restartable(nursery, free_port()).start(source)
        async with (
            open_client(first.url, f"http://127.0.0.1:{second_port}", mode=mode) as client,
            client.listen(prefixes=[""]) as listener,
        ):
            state = apply({}, await listener.receive())
            await first.stop()
            if other == "just started":
                await source.publish({"c": 1}, remove=["b"])
                etcd.put("elsewhere", "2")
                await nursery.start(second)
            with trio.fail_after(30):
                await until(lambda: client.statistics().reconnects)
                await client.publish({"a": 2})
                while state["a"] != 2:
                    apply(state, await listener.receive())
            assert state == {"a": 2, "b" if other == "behind" else "c": 1}
            assert client.statistics().resyncs == 0


async def test_the_deepest_value_that_is_kept_reaches_clients(etcd, namespace, open_source):
    deepest = []
    for _ in range(399):
        deepest = [deepest]
    async with open_source() as source, open_served(source) as client:
        etcd.put(f"{namespace}too deep", "[" * 401 + "]" * 401)
        etcd.put(f"{namespace}deepest", "[\n" * 400 + "]" * 400)
        await wait_for_state(client, {"deepest": deepest, "too deep": "[" * 401 + "]" * 401})


async def test_the_cluster_example_rides_out_a_leader_a_server_and_a_compaction():
    require("etcd")
    run = await trio.run_process([sys.executable, EXAMPLES / "cluster.py"], capture_stdout=True)
    printed = run.stdout.decode()
    assert re.search("killed etcd's leader.*killed the server.*compacted", printed, re.DOTALL)
    counts = {name: int(count) for count, name in re.findall(r"(?m)^ *(\d+) (.+)$", printed)}
    assert counts["clients hold the final state"] == 200
    assert counts["reconnections to a server"] >= 100
    assert counts["requests routed"] > 100
    for name in ("resyncs", "keys went back in time", "partial publishes seen", "requests failed"):
        assert counts[name] == 0


async def test_the_cluster_example_leaves_nothing_behind_on_ctrl_c(tmp_path):
    require("etcd")
    command = sys.executable, "-u", EXAMPLES / "cluster.py"
    async with open_child(*command, env=os.environ | {"TMPDIR": str(tmp_path)}) as example:
        assert (await example.read_line()).startswith("etcd:")
        assert (await example.read_line()).startswith("servers:")
        command = [require("ps"), "-o", "pid=", "--ppid", str(example.process.pid)]
        children = (await trio.run_process(command, capture_stdout=True)).stdout.decode().split()
        example.process.send_signal(signal.SIGINT)
        assert await example.process.wait() == 1
    assert len(children) == 5
    assert os.listdir(tmp_path) == []
    assert not set(children) & set(os.listdir("/proc"))
