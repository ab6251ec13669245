"""The listener: a subscription with a memory channel, on which tasks wait for it."""

from collections.abc import Callable, Iterable, Iterator
from threading import get_ident
from typing import Self, final

import trio

from ..arguments import check_keys, check_prefixes
from ..state.batch import Batch
from ..tasks.slices import take_turn
from .hub import Hub
from .subscription import Subscription
from .topics import Name, names_of


@final
class Listener(trio.abc.ReceiveChannel[Batch]):
    """A channel of batches, made by :meth:`Source.listen`.

    Values are never queued: each batch is built when it is received, from all that is pending
    then. Close a listener when done with it, best with ``async with``.
    """

    __slots__ = ("_due", "_hub", "_rest", "_subscription", "_thread")

    def __init__(
        self,
        hub: Hub,
        subscribe: Callable[[Callable[[object], None]], Subscription],
        rest: Iterator[list[tuple[Name, str | None]]],
    ) -> None:
        #: Slices of names that are still to be watched. To watch many thousands in one step would
        #: hold up other tasks, so that is left to the first ``receive``.
        self._rest = rest
        self._hub = hub
        self._thread = get_ident()
        # The channel carries no batches, only the signal that one is due. A subscription gives that
        # signal once until its batch is taken, so a buffer of one is enough.
        say_due, self._due = trio.open_memory_channel[object](1)
        self._subscription = subscribe(say_due.send_nowait)

    def __repr__(self) -> str:
        names, error = self._subscription.names, self._subscription.error
        state = "closed" if error else f"watching {len(names)} keys and prefixes"
        return f"<trio_longpoll.Listener, {state}>"

    @trio.lowlevel.enable_ki_protection
    async def receive(self) -> Batch:
        """Wait until something is pending, and return all of it as one batch.

        The first batch is the current state, and may be empty. Later ones are never empty,
        unless ``reset``. A cancelled call loses nothing.

        Raises:
            trio.ClosedResourceError: The listener or its source is closed.
            AuthError: The client's token was never good, or does not cover what this watches.
            LimitError: The server or the client refuses to carry what this listener watches.
        """
        if get_ident() != self._thread:
            self._check()
        for cursors in self._rest:
            self._subscription.add(dict(cursors))
            await take_turn()
        while True:
            try:
                await self._due.receive()
                if (batch := self._subscription.take()) is not None:
                    return batch
            except Exception:
                self._check()
                raise

    __anext__ = receive  # A listener never raises EndOfChannel, so trio's wrapper is not needed.

    @trio.lowlevel.enable_ki_protection
    def receive_nowait(self) -> Batch:
        """Like :meth:`receive`, but raise :exc:`trio.WouldBlock` if nothing is pending."""
        self._check()
        self._watch_rest()
        self._due.receive_nowait()
        if (batch := self._subscription.take()) is None:
            raise trio.WouldBlock
        return batch

    @trio.lowlevel.enable_ki_protection
    def add(self, *keys: str, prefixes: Iterable[str] = ()) -> None:
        """Watch more keys and prefixes. The next batch brings their current values.

        What is already watched is left as it is.
        """
        self._check()
        self._watch_rest()
        self._subscription.add(dict.fromkeys(names_of(check_keys(keys), check_prefixes(prefixes))))

    @trio.lowlevel.enable_ki_protection
    def discard(self, *keys: str, prefixes: Iterable[str] = ()) -> None:
        """Stop watching keys and prefixes, and drop their pending changes.

        A key under a prefix that is still watched keeps coming.
        """
        self._check()
        self._watch_rest()
        self._subscription.discard(names_of(check_keys(keys), check_prefixes(prefixes)))

    @trio.lowlevel.enable_ki_protection
    def close(self) -> None:
        """Close the listener. Tasks that wait on it get :exc:`trio.ClosedResourceError`."""
        self._hub.guard.check_thread()
        self._subscription.close()
        self._due.close()

    async def aclose(self) -> None:
        """Like :meth:`close`, and a checkpoint."""
        self.close()
        await trio.lowlevel.checkpoint()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _watch_rest(self) -> None:
        for cursors in self._rest:
            self._subscription.add(dict(cursors))

    def _check(self) -> None:
        self._hub.guard.check_thread()
        if self._subscription.error is not None:
            self._due.close()  # Only one waiting task was told of the end. This wakes the others.
            raise self._hub.raising(self._subscription.error) from None
