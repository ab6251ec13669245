"""The client's interest set: which keys it mirrors, and which it is about to. No I/O.

A name (a key or a prefix) is *wanted* from its first listener until the feed brings it, and
*mirrored* from then on: the hub holds it, as of the hub's snapshot id. After its last listener it
stays mirrored but *idle* for a while, in case another comes, and is then dropped.

The set changes in numbered *rounds*, one at a time. A round adds names or drops names, never
both, so that a key which is being served from under a prefix is on the feed in its own right
before that prefix goes. It is confirmed by one batch, which brings what it added together with all
pending changes. A round with no names only serves the read barrier.

A long batch is applied in slices, while another task may get a batch of its own or begin a round,
whose cursors must describe a whole state. So both take a lock.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from itertools import islice

import attrs
import trio

from .._core.errors import SourceUnavailableError
from .._core.listening.hub import Demand, Hub
from .._core.listening.mirror import mirror
from .._core.listening.topics import Name, NameIndex
from .._core.state.snapshots import is_ahead
from .._core.tasks.alarm import Alarm
from .._core.tasks.slices import SLICE, in_slices
from .._wire.batches import BatchMessage
from .barrier import ReadBarrier

EVERYTHING = Name("", is_prefix=True)


@attrs.frozen
class Round:
    number: int
    add: list[Name]
    drop: list[Name]
    ended: trio.Event = attrs.Factory(trio.Event)


class Interest(Demand):
    """Tracks the state of each name, applies batches, and tells the hub when a listener may read.

    Args:
        linger: For how many seconds a name stays idle before it is dropped.
    """

    is_selective = True

    def __init__(self, hub: Hub, linger: float) -> None:
        self.mirrored: NameIndex[bool] = NameIndex()
        self.barrier = ReadBarrier(hub.changes)
        self.round: Round | None = None
        self.last_confirmed = 0
        #: Whether the feed is live.
        self.connected = False
        #: Whether every server has failed since one last answered.
        self.down = False
        #: Whether the client is a relay, which mirrors every key whether or not it is watched.
        self.holds_everything = False
        #: Called whenever the state or the set of mirrored names has changed.
        self.on_change: Callable[[], None] = lambda: None
        self._hub = hub
        self._lock = trio.Lock()
        self._linger = linger
        self._wanted: OrderedDict[Name, None] = OrderedDict()
        self._adding: set[Name] = set()
        #: When each is to be dropped, soonest first.
        self._idle: OrderedDict[Name, float] = OrderedDict()
        #: Names that have left the feed, and whose keys are still in the hub.
        self._dropped: list[Name] = []
        #: Names that the token may no longer read. A listener may be about to get some of their
        #: keys by a narrower name, and must hear if those were removed meanwhile. So the keys stay
        #: in the hub until every wanted name has been added.
        self._forbidden: list[Name] = []
        #: The most names to add in one round. It halves while rounds are refused.
        self._round_size: int | None = None
        self._work = Alarm()

    # What listeners need

    def want(self, name: Name) -> None:
        self._idle.pop(name, None)
        if not (self.mirrored.get(name) or name in self._adding or self.holds_everything):
            self._wanted[name] = None
            self._work.ring()

    def release(self, name: Name) -> None:
        if self.holds_everything and name == EVERYTHING:
            return
        self._wanted.pop(name, None)
        if self.mirrored.get(name) or name in self._adding:
            self._idle[name] = trio.current_time() + self._linger
            self._work.ring_at(self._next_drop())

    def read_barrier(self, names: Collection[Name], *, refresh: bool) -> int:
        # A listener that takes up an idle name expects the server's present state, as any new
        # listener gets. The mirror may be a batch behind that, so it waits for a round.
        reviving = self.connected and any(name in self._idle for name in names)
        # A reader must see the client's own writes. On a relay, where ``names`` is empty, those
        # are its callers' writes, and each caller waits for the id of its own. That works only
        # within one epoch, so a write in another epoch needs the barrier even there.
        misses_write = self.barrier.lacks_write and (names or not self.barrier.write_to_await())
        return self.request_round() if refresh or reviving or misses_write else 0

    def is_ready(self, names: Collection[Name], read_barrier: int) -> bool:
        # No round can pass while every server is down. Readers then get the last state, unless
        # that lacks one of the client's own writes.
        waived = self.down and not self.barrier.lacks_write
        return (self.barrier.has_passed(read_barrier) or waived) and all(map(self._holds, names))

    def request_round(self) -> int:
        """Have a round begin, even if no name is to change. Return its read barrier."""
        self._work.ring()
        return self.barrier.request()

    def hold_everything(self) -> None:
        self.want(EVERYTHING)
        self.holds_everything = True

    def restore(self, names: Iterable[Name]) -> None:
        """Take the names that a cache has put in the hub."""
        for name in dict.fromkeys(names):
            self.mirrored.add(name, True)
            self.release(name)

    def note_write(self, snapshot_id: str, keys: Collection[str] | None) -> None:
        """The client has changed some keys, or keys unknown to it by ending a lease."""
        # Too many keys to look through in one step count as mirrored. That costs one round.
        unsure = keys is None or len(keys) > SLICE or bool(self._adding)
        mirrored = unsure or any(map(self.holds_key, keys or ()))
        self.barrier.note_write(snapshot_id, mirrored=mirrored)

    def holds_key(self, key: str) -> bool:
        return key in self.mirrored.keys or bool(self.mirrored.prefixes_of(key))

    # What the feed does about it

    def cursors(self, names: Iterable[Name]) -> dict[Name, str | None]:
        """What the client has seen of each name, as a server wants to be told."""
        changes = self._hub.changes
        cursors: dict[Name, str | None] = {}
        for name in names:
            if name.is_prefix:
                cursors[name] = changes.snapshot_id if self.mirrored.get(name) else None
            else:
                update = changes.get(name.text)
                cursors[name] = None if update is None else update.snapshot_id
        return cursors

    def floor(self) -> str | None:
        """The state that a server must have reached: what the client has seen or written."""
        return self.barrier.write_to_await() or self._hub.changes.snapshot_id or None

    def has_work(self) -> bool:
        return bool(self._wanted) or self.barrier.needs_round

    async def wait_for_work(self) -> None:
        await trio.lowlevel.checkpoint()
        while not self.has_work() and self._next_drop() > trio.current_time():
            self._work.clear()
            await self._work.sleep_until(self._next_drop())

    async def begin_round(self) -> Round:
        async with self._lock:
            assert self.round is None
            await self._forget_dropped()
            add = list(islice(self._wanted, self._round_size))
            for name in add:
                del self._wanted[name]
            self._adding = set(add)
            drop = []
            while not add and self.connected and self._next_drop() <= trio.current_time():
                drop.append(name := self._idle.popitem(last=False)[0])
                self.mirrored.remove(name)
            self.round = Round(self.barrier.begin_round(), add, drop)
            return self.round

    async def apply(
        self, message: BatchMessage, answers: Round | None, on_commit: Callable[[], None]
    ) -> None:
        """Apply a batch wholly or, if cancelled, not at all.

        Args:
            answers: The round that the batch confirms, if that is still open.
            on_commit: Called before any listener can see the batch.
        """
        hub, batch = self._hub, message.batch
        try:
            self._lock.acquire_nowait()  # Waiting would cost every batch a turn of the scheduler.
        except trio.WouldBlock:
            await self._lock.acquire()
        try:
            if not batch.reset and is_ahead(hub.changes.snapshot_id, batch.snapshot_id):
                raise SourceUnavailableError("a server sent a state older than the one before")
            tick = hub.changes.tick
            await mirror(hub, batch, message.history)
            if hub.last_good is not None and batch.removed and not batch.reset:
                hub.last_good.forget(batch.removed)  # Someone meant these to go.
            self.barrier.note_batch()
            reshaped = False
            if answers is not None and answers is self.round:
                self._confirm(answers)
                reshaped = bool(answers.add) or self.is_dropping
            on_commit()
            if hub.changes.tick != tick or batch.reset or reshaped:
                self.on_change()
            await self._forget_dropped()
        finally:
            self._lock.release()

    def _confirm(self, round: Round) -> None:
        for name in round.add:
            self.mirrored.add(name, True)
        self.last_confirmed = round.number
        self.barrier.confirm_round(round.number)
        if not self._wanted:
            self._round_size = None
            self._dropped += self._forbidden
            self._forbidden = []
        self._end_round(round)

    def abandon(self) -> None:
        """The feed has ended; the next one takes up what the open round was to add."""
        if self.round is not None:
            for name in reversed(self.round.add):
                self._idle.pop(name, None)
                if self._hub.topics.get(name) or (self.holds_everything and name == EVERYTHING):
                    self._wanted[name] = None
                    self._wanted.move_to_end(name, last=False)
            self._end_round(self.round)

    def note_limit(self, error: Exception) -> bool:
        """The open round was past a limit. Return whether the feed can go on without it.

        Rounds are halved until one name is left, and only its listeners get the error.
        """
        add, drop = ([], []) if self.round is None else (self.round.add, self.round.drop)
        self.abandon()
        if len(add) > 1:
            self._round_size = len(add) // 2
        elif add:
            self._fail_listeners(add[0], error)
        return bool(add or drop) and not (self.holds_everything and add == [EVERYTHING])

    def has_lost_all(self, forbidden: Iterable[Name]) -> bool:
        """Whether the token may read nothing that the feed has carried or is adding."""
        mirrored = set(self.mirrored)
        return bool(mirrored) and mirrored | self._adding <= set(forbidden)

    def note_forbidden(self, names: Iterable[Name], explain: Callable[[Name], Exception]) -> bool:
        """The token may not read some names. Return whether the feed can go on without them.

        Only their listeners get an error. The names may be of the open round, or mirrored already
        if they came from a cache or the token's grant has been narrowed.
        """
        asked = [name for name in names if name in self._adding or self.mirrored.get(name)]
        self.abandon()
        if not asked or (self.holds_everything and EVERYTHING in asked):
            return False
        for name in dict.fromkeys(asked):
            self._idle.pop(name, None)
            if self.mirrored.get(name):
                self.mirrored.remove(name)
                self._forbidden.append(name)
            self._fail_listeners(name, explain(name))
        self.request_round()  # The refused round has had no batch, and some may wait for one.
        return True

    async def _forget_dropped(self) -> None:
        """Take the keys of dropped names out of the hub. The caller holds the lock."""
        if not self._dropped:
            return
        keys: list[str] = []
        for name in self._dropped:
            keys += self._hub.changes.changes_under(name.text) if name.is_prefix else [name.text]
        async for part in in_slices(keys):
            self._hub.forget([key for key in part if not self.holds_key(key)])
            self._hub.moved()
        self._dropped = []

    @property
    def is_dropping(self) -> bool:
        """Whether the hub may hold keys that are no longer mirrored."""
        return bool(self._dropped or self._forbidden or (self.round and self.round.drop))

    def _end_round(self, round: Round) -> None:
        self._dropped += round.drop
        round.ended.set()
        self.round = None
        self._adding = set()
        self._hub.moved()

    def _fail_listeners(self, name: Name, error: Exception) -> None:
        if (topic := self._hub.topics.get(name)) is not None:
            for subscriber in list(topic.subscribers):
                subscriber.close(error)

    def _holds(self, name: Name) -> bool:
        return bool(self.mirrored.get(name) or self.mirrored.prefixes_of(name.text))

    def _next_drop(self) -> float:
        return next(iter(self._idle.values()), math.inf)
