"""Real servers, relays, clients and routers on a virtual clock, with faults drawn from a seed.

``python -m tests.proof.simulation SEED`` replays a seed, and prints all that happens in it.
"""

import logging
import sys
from contextlib import AsyncExitStack, contextmanager
from random import Random
from unittest.mock import patch

import trio
from trio.testing import MockClock

from tests.support.memory import living_tasks
from tests.support.network import MemoryNetwork
from tests.support.seeding import seeded
from trio_longpoll import Batch, open_client
from trio_longpoll._core.tasks.nursery import open_hidden_nursery

from .callers import Callers
from .cluster import MODES, Cluster, url_of
from .history import History

#: Enough for the longest stall to end, for the feeds to notice, and for each relay to back off.
SETTLING_SECONDS = 65


class ErrorsLogged(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.messages = []

    def emit(self, record):
        self.messages.append(self.format(record))


@contextmanager
def _seeded(seed):
    """Put every source of chance under the seed, trio's order of tasks included."""
    random = Random(seed)
    with (
        seeded(seed),
        patch("secrets.token_hex", lambda size: random.randbytes(size).hex()),
        patch("trio_longpoll._core.state.changes.KEPT_REMOVALS", random.choice([0, 1, 500])),
        patch("trio_longpoll._core.state.sorted_keys.RUN_LENGTH", random.choice([1, 512])),
        patch("trio_longpoll._core.tasks.slices.SLICE", random.choice([1, 2, 1024])),
    ):
        yield random


def simulate(seed, trace):
    """Run a seed, appending its events to ``trace``. A broken promise is an AssertionError."""
    run_seeded(seed, _run, trace)


def run_seeded(seed, main, trace):
    logger, errors = logging.getLogger("trio_longpoll"), ErrorsLogged()
    with (
        _seeded(seed) as random,
        patch.object(logger, "handlers", [errors]),
        patch.object(logger, "propagate", False),
    ):
        trio.run(main, random, trace, clock=MockClock(autojump_threshold=0))
    assert not errors.messages


def describe(trace):
    def word(item):
        if not isinstance(item, Batch):
            return str(item)
        changed = {key: update.value for key, update in sorted(item.changed.items())}
        return f"{item.snapshot_id} {changed} -{sorted(item.removed)}{' reset' * item.reset}"

    return "\n".join(f"{time:8.4f} {' '.join(map(word, words))}" for time, words in trace)


async def _run(random, trace):
    names = {}

    def log(what, who, *details):
        trace.append((trio.current_time(), (what, names.get(who, who), *details)))

    tasks, history = living_tasks(), History()
    with MemoryNetwork().installed() as network, trio.fail_after(1000):
        async with open_hidden_nursery() as nursery:
            cluster = Cluster(random, network, history, nursery, log)
            await cluster.start()
            async with AsyncExitStack() as stack:
                for number in range(random.randint(1, 3)):
                    ports = random.sample(cluster.ports, random.randint(1, 2))
                    mode = random.choice(MODES)
                    opening = open_client(*map(url_of, ports), mode=mode)
                    names[await stack.enter_async_context(opening)] = f"{mode}{ports}#{number}"
                await _storm(random, cluster, Callers(random, cluster, history, log), [*names])
            await trio.sleep(11)
            history.check_writes(cluster.state)
            history.check_ends_of_leases()
            assert cluster.host.statistics().leases == 0
            await cluster.stop()
    assert living_tasks() == tasks
    assert all(each.client.closed for each in network.connections())


async def _storm(random, cluster, callers, clients):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(callers.write_on_the_host)
        for program in (
            callers.listen,
            callers.listen,
            callers.listen,
            callers.write,
            callers.read,
        ):
            nursery.start_soon(program, random.choice(clients))
        if random.random() < 0.25:
            nursery.start_soon(callers.route, random.choice(clients), "xy")
            for name in "xy":
                nursery.start_soon(callers.be_replica, random.choice(clients), name)
        for _ in range(random.randint(1, 5)):
            await trio.sleep(random.uniform(0, 3))
            await cluster.fail_once()
        cluster.heal()
        await trio.sleep(SETTLING_SECONDS)

        assert all(client.connected.value for client in clients)
        relays = [source for source in cluster.sources.values() if source is not cluster.host]
        assert not any(each.statistics().stale_reason for each in (*clients, *relays))
        feeds = sum(source.statistics().listeners for source in (cluster.host, *relays))
        assert feeds <= len(clients) + len(relays), "a client has more than one feed"
        callers.settled.set()
    assert not any(client.statistics().listeners for client in clients)


if __name__ == "__main__":
    events = []
    try:
        simulate(int(sys.argv[1]), events)
    finally:
        print(describe(events))
