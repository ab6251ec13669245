"""The programs of a simulation. Each uses a source at random, and checks what it is given."""

from contextlib import suppress

import trio

from trio_longpoll import (
    ConflictError,
    LeaseLostError,
    NoReplicaError,
    Replica,
    SourceUnavailableError,
    open_router,
    register,
)
from trio_longpoll._core.source import backend_of
from trio_longpoll._core.state.snapshots import parse_id
from trio_longpoll.transports.local import LocalTransport

from .history import Copy, Write, values_of

KEYS = ["a/1", "a/2", "a/b/1", "a/b/2", "b/1", "b/2", "c"]
NAMES = [*KEYS, "a/*", "a/*", "a/b/*", "b/*", "*"]


def split(names):
    names = sorted(names)
    return [n for n in names if n[-1] != "*"], [n[:-1] for n in names if n[-1] == "*"]


class Callers:
    def __init__(self, random, cluster, history, log):
        self.random = random
        self.cluster = cluster
        self.history = history
        self.log = log
        #: Set once the faults have long been over, and everyone should be current.
        self.settled = trio.Event()
        self.registered = set()
        #: By source, then by life and key: the last position that it has written or delivered.
        self._seen = {}
        #: Where listeners stood, for others to resume from: names, state and snapshot id.
        self._bookmarks = []

    async def write(self, source):
        while self.cluster.stormy:
            await self._pause()
            if self.random.random() < 0.8:
                await self._publish(source)
                continue
            with suppress(SourceUnavailableError), self._impatience():
                async with source.lease(self.random.choice([1, 6])) as lease:
                    host = self.cluster.host
                    granted_here = lease.id in backend_of(host)._leases._leases
                    await self._publish(source, lease)
                    await trio.sleep(self.random.uniform(0, 4))
                    if granted_here and not lease.lost:
                        assert lease.id in backend_of(host)._leases._leases, (
                            "expired before its holder knew"
                        )

    async def write_on_the_host(self):
        while self.cluster.stormy:
            for _ in range(self.random.randint(1, 5)):
                write = self._new_write(leased=False, conditional=False)
                write.outcome = "refused"
                with suppress(trio.ClosedResourceError):
                    write.outcome = self.cluster.host.notify_changed(
                        dict.fromkeys(write.keys, write.tag), remove=write.remove
                    )
            await self._pause()

    async def read(self, source):
        while self.cluster.stormy:
            await self._pause()
            with suppress(SourceUnavailableError), self._impatience():
                if self.random.random() < 0.7:
                    await self._get(source, self.random.sample(NAMES, 2))
                else:
                    await self._listen_for_change(source)

    async def listen(self, source):
        random = self.random
        while True:
            names, held, since = random.sample(NAMES, random.randint(1, 3)), {}, None
            if self._bookmarks and random.random() < 0.6:
                names, held, since = random.choice(self._bookmarks[-12:])
            copy = Copy(self.history, names, held, since)
            keys, prefixes = split(names)
            self.log("listen", source, keys, prefixes, since)
            with source.listen(*keys, prefixes=prefixes, since=since) as listener:
                while self.cluster.stormy and random.random() < 0.9:
                    with trio.move_on_after(random.choice([0, 0.01, 1, 3])):
                        self._take(source, copy, await listener.receive())
                    if random.random() < 0.3:
                        await self._pause()
                    for _ in range(random.choice([0, 0, 1, 2])):
                        self._reshape(source, listener, copy)
                if not self.cluster.stormy:
                    await self.settled.wait()
                    with suppress(trio.WouldBlock):
                        self._take(source, copy, listener.receive_nowait())
                    assert not copy.first, "no first batch, long after the last fault"
                    copy.check(self.cluster.state, "the last fault")
                    return

    async def be_replica(self, source, name):
        while self.cluster.stormy:
            await self._pause()
            with suppress(SourceUnavailableError, LeaseLostError):
                async with register(source, "s", Replica(name, name, max_ongoing_requests=1)):
                    await trio.sleep(self.random.uniform(0, 20))
                    if not self.cluster.stormy:
                        self.registered.add(name)
                        await self.settled.wait()
                        await trio.sleep(1)

    async def route(self, source, names):
        ongoing = set()

        def handler_of(name):
            async def handle(request):
                assert name not in ongoing, "past its capacity"
                ongoing.add(name)
                try:
                    await trio.sleep(0.3)
                finally:
                    ongoing.remove(name)
                return request

            return handle

        async def call(request):
            with suppress(NoReplicaError), self._impatience():
                assert await router.call(request) is request

        transport = LocalTransport({name: handler_of(name) for name in names})
        async with open_router(source, "s", transport, reset_grace=5) as router:
            async with trio.open_nursery() as calls:
                while self.cluster.stormy:
                    calls.start_soon(call, object())
                    await self._pause()
            await self.settled.wait()
            statistics = router.statistics()
            assert set(statistics.replicas) == self.registered
            assert not statistics.queued
            assert not any(each.in_flight for each in statistics.replicas.values())

    async def _pause(self):
        await trio.sleep(self.random.choice([0, 0.01, 1, 3]) * self.random.uniform(0.5, 1))

    def _impatience(self):
        return trio.move_on_after(self.random.choice([0.0005, 0.1, 10, 10, 10]))

    def _new_write(self, leased, conditional):
        random, state = self.random, self.cluster.state
        keys = random.sample(KEYS, random.randint(1, 4))
        cut = random.randint(1, min(2, len(keys)))
        expected = [random.choice(KEYS)] if conditional else []
        expect = {key: state[key].snapshot_id if key in state else None for key in expected}
        write = Write(len(self.history.writes), keys[:cut], keys[cut:], expect, leased)
        self.history.writes.append(write)
        return write

    async def _publish(self, source, lease=None):
        write = self._new_write(lease is not None, conditional=self.random.random() < 0.3)
        updates = dict.fromkeys(write.keys, write.tag)
        with self._impatience():
            try:
                write.outcome = await source.publish(
                    updates, remove=write.remove, lease=lease, expect=write.expect
                )
            except (ConflictError, LeaseLostError):
                write.outcome = "refused"
            except SourceUnavailableError as error:
                write.outcome = None if error.maybe_applied else "refused"
            else:
                self._note(source, write.outcome, write.keys + write.remove)
        self.log("publish", source, write)
        if self.random.random() < 0.4:
            with suppress(SourceUnavailableError):
                await self._get(source, write.keys)

    async def _get(self, source, names):
        seen = dict(self._seen.get(source, {}))
        keys, prefixes = split(names)
        batch = await source.get(*keys, prefixes=prefixes)
        self.log("get", source, names, batch)
        copy = Copy(self.history, names)
        copy.take(batch)
        life, position = parse_id(batch.snapshot_id)
        floor = max(seen.get((life, key), 0) for key in KEYS if copy.watches(key))
        if position < floor:
            later = self.history.states[life][floor:]
            assert values_of(copy.held) in [values_of(copy.part_of(each)) for each in later], (
                f"get misses what its source has seen at position {floor}: {batch}"
            )
        self._note(source, batch.snapshot_id)

    async def _listen_for_change(self, source):
        held = self.random.choice(self._bookmarks)[1] if self._bookmarks else {}
        keys = self.random.sample(KEYS, 2)
        ids = {key: held[key].snapshot_id if key in held else None for key in keys}
        batch = await source.listen_for_change(ids)
        self.log("listen_for_change", source, ids, batch)
        assert batch.changed or batch.removed or batch.reset
        copy = Copy(self.history, keys, {key: held[key] for key in keys if key in held})
        copy.take(batch)

    def _reshape(self, source, listener, copy):
        adds = self.random.random() < 0.55 or not copy.names
        name = self.random.choice(NAMES if adds else sorted(copy.names))
        keys, prefixes = split([name])
        self.log("add" if adds else "discard", source, name, "of", sorted(copy.names))
        (listener.add if adds else listener.discard)(*keys, prefixes=prefixes)
        (copy.names.add if adds else copy.discard)(name)

    def _take(self, source, copy, batch):
        self.log("batch", source, sorted(copy.names), batch)
        copy.take(batch)
        self._note(source, batch.snapshot_id)
        if copy.names:
            self._bookmarks.append((sorted(copy.names), dict(copy.held), batch.snapshot_id))

    def _note(self, source, snapshot_id, keys=KEYS):
        life, position = parse_id(snapshot_id)
        seen = self._seen.setdefault(source, {})
        for key in keys:
            seen[life, key] = max(position, seen.get((life, key), 0))
