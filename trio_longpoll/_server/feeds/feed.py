"""Feeds: the subscriptions of remote callers, and what each adds to the batches that it sends."""

from collections.abc import Hashable, Iterable, Mapping

import attrs
import trio

from ..._core.errors import SourceUnavailableError
from ..._core.listening.hub import Hub
from ..._core.listening.subscription import Subscription
from ..._core.listening.topics import Name
from ..._core.state.batch import Batch
from ..._core.tasks.alarm import Alarm
from ..._core.tasks.slices import in_slices
from ..._wire import events
from ..._wire.messages import Names

#: How long a source that is behind a caller, or not yet synced, gets to catch up.
CATCH_UP_SECONDS = 1.0

NO_FIELDS: Mapping[str, object] = {}


#: A batch, which many callers may share, and the fields that one caller gets besides.
Delivery = tuple[Batch, Mapping[str, object]]


@attrs.define(eq=False, repr=False, weakref_slot=False)
class Feed:
    """The subscription of one long poll or stream.

    A caller that has named its feed can change what it watches. Each change is a *round*, and is
    answered by one batch that bears its number. The first batch counts as a round without one.
    """

    hub: Hub
    subscription: Subscription
    #: The server's open feeds. This one is among them, under ``key``, until it is closed.
    _open: dict[Hashable, "Feed"]
    token_digest: bytes
    #: None if its caller has not named it.
    _name: str | None
    is_poll: bool
    #: What the open round has asked for whole, if the caller wants its recent removals too.
    _added: Names | None
    round: int = 0
    #: Whether the batch that answers the last round is still to be taken.
    in_round: bool = True
    #: Whether a poll has taken the batch that ends it, so that no round can follow.
    is_answered: bool = False
    #: On a poll, where the batch of the open round goes: the poll itself goes on waiting.
    answer: trio.MemorySendChannel[Delivery] | None = None
    _changing: bool = False

    @property
    def key(self) -> Hashable:
        """Each token has names of its own, so that it cannot change another's feed."""
        return self if self._name is None else (self.token_digest, self._name)

    def close(self) -> None:
        del self._open[self.key]
        self.subscription.close()
        if self.answer is not None:
            self.answer.close()

    def add(self, cursors: Mapping[Name, str | None], holds_keys: bool) -> None:
        """Watch more names, as part of the open round."""
        self.subscription.add(cursors, holds_keys=holds_keys, force_batch=True)
        if self._added is not None:
            more = asked_whole(cursors)
            self._added.keys += more.keys
            self._added.prefixes += more.prefixes

    async def change(
        self, round: int, add: Mapping[Name, str | None], discard: Iterable[Name]
    ) -> None:
        """Open a round, in slices. No batch is taken until all of it has been made."""
        subscription = self.subscription
        self.round = round
        self.in_round = self._changing = True
        try:
            async for names in in_slices(discard):
                subscription.discard(names)
            async for cursors in in_slices(add.items()):
                self.add(dict(cursors), holds_keys=True)
        except BaseException:
            subscription.close(SourceUnavailableError("a change of this feed was cut short"))
            raise
        finally:
            self._changing = False
            self.force_batch()
            # The subscription tells its owner only once that it is due. If that was during the
            # change, when ``take`` gives nothing, the owner has to be told again.
            subscription.on_due(subscription)

    def take(self) -> Delivery | None:
        """The batch that is due, if any. Taking it ends the open round."""
        if self._changing and self.subscription.error is None:
            return None
        batch = self.subscription.take()
        return None if batch is None else (batch, self._fields_for(batch))

    def force_batch(self) -> None:
        """Make a batch due, even if it is empty."""
        self.subscription.add({}, force_batch=True)

    def heartbeat(self) -> bytes:
        """A stream's heartbeat. It has a cursor only if the caller has been sent every change."""
        subscription = self.subscription
        return events.heartbeat(subscription.cursor() if subscription.error is None else None)

    def _fields_for(self, batch: Batch) -> Mapping[str, object]:
        stale = self.hub.freshness.reason
        if not (self.in_round or self.is_poll or batch.reset or stale):
            return NO_FIELDS
        fields: dict[str, object] = {}
        if self.round and (self.is_poll or self.in_round):
            fields["round"] = self.round
        if self._added is not None and (batch.reset or self.in_round):
            names = Names.of(self.subscription.names) if batch.reset else self._added
            fields["history"] = self.hub.changes.history(names.keys, names.prefixes)
            self._added = Names()
        if stale:
            seconds = int(self.hub.freshness.seconds())
            fields |= {"stale_seconds": seconds, "stale_reason": stale[:1000], "stale": True}
        self.in_round = False
        return fields

    async def receive(self, deadline: float) -> Delivery | None:
        """Wait for the next batch, until a deadline. No checkpoint if one is due already."""
        while (delivery := self.take()) is None and trio.current_time() < deadline:
            await self._wait_due(deadline)
        return delivery

    async def _wait_due(self, deadline: float) -> None:
        alarm = Alarm()
        self.subscription.on_due = lambda _: alarm.ring()
        await alarm.sleep_until(deadline)


def ignore(_: Subscription) -> None:
    """The ``on_due`` while no task waits. That is safe, as a task calls ``take`` before waiting."""


def behind(hub: Hub) -> SourceUnavailableError:
    if hub.changes.snapshot_id:
        return SourceUnavailableError("this server is behind the state that you have seen")
    return SourceUnavailableError("this server has not yet synced with its own source")


def asked_whole(cursors: Mapping[Name, str | None]) -> Names:
    """The names for which the caller has no cursor, and so gets the current state."""
    return Names.of(name for name, cursor in cursors.items() if cursor is None)
