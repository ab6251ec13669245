"""What can befall a replica, the state server and the whole machine."""

import math
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import trio

from trio_longpoll import open_client

from .replicas import STATE_PORT, STATE_URL, current_port

OF_A_REPLICA = ["slow", "hung", "failing", "breaking off", "paused", "killed", "restarted"]
OF_THE_STATE = ["paused", "restarted", "emptied"]
#: Each begins this soon after the storm does, and some outlast the ttl of 10 s.
LATEST_START, LONGEST = 2, 12
HERD = 8


class Faults:
    """Owns which ports are paused, and when the whole machine was."""

    def __init__(self, random, network, nursery, server, log):
        self._random, self._network, self._nursery = random, network, nursery
        self._server, self._log = server, log
        self._paused = set()
        self._made_by = WeakKeyDictionary()
        network.on_connect = self._connected
        self.machine_paused_at = math.inf

    async def afflict(self, process):
        fault = await self._begin(process.id, OF_A_REPLICA)
        seconds = self._random.uniform(4, LONGEST)
        if fault == "restarted":
            await process.stop()
            await self._nursery.start(process.run)
        elif fault == "paused":
            with self._pausing(process.port):
                await trio.sleep(seconds)
        elif fault == "killed":  # It refuses calls, and stops renewing its lease.
            self._network.refusing.add(process.port)
            with self._pausing(process.port):
                self._network.cut(process.port)
                await trio.sleep(seconds)
            self._network.refusing.remove(process.port)
        else:
            process.sickness = fault
            await trio.sleep(seconds)
            process.sickness = None

    async def disturb_the_state(self):
        fault, server = await self._begin("state", OF_THE_STATE), self._server
        if fault == "paused":
            with self._pausing(STATE_PORT):
                await trio.sleep(LONGEST)
        else:
            await server.stop()
            await trio.sleep(self._random.choice([0, 3, LONGEST]))
            await server.start(server.host if fault == "restarted" else None)

    async def send_a_herd(self):
        async def sync():
            with trio.fail_after(2 * LONGEST):
                async with open_client(STATE_URL) as client:
                    with client.listen(prefixes=[""]) as listener:
                        await listener.receive()

        await self._begin("clients", ["herd"])
        async with trio.open_nursery() as herd:
            for _ in range(HERD):
                herd.start_soon(sync)

    async def pause_the_machine(self):
        await self._begin("machine", ["paused"])
        self.machine_paused_at = trio.current_time()
        trio.lowlevel.current_clock().jump(LONGEST)

    async def _begin(self, victim, faults):
        await trio.sleep(self._random.uniform(0, LATEST_START))
        self._log(victim, fault := self._random.choice(faults))
        return fault

    @contextmanager
    def _pausing(self, port):
        self._paused.add(port)
        self._stall_all()
        yield
        self._paused.remove(port)
        self._stall_all()

    def _connected(self, connection):
        self._made_by[connection] = current_port.get() if connection.port == STATE_PORT else None
        self._stall(connection)

    def _stall_all(self):
        for connection in self._network.connections():
            self._stall(connection)

    def _stall(self, connection):
        stalled = not self._paused.isdisjoint([connection.port, self._made_by[connection]])
        if stalled != connection.up.stalled:
            connection.stall(stalled)
