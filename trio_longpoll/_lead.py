"""Leader election, for the one controller among several.

A candidate leads by creating a key under a lease, on the condition that the key is absent. That
alone is not enough. A leader may be paused or cut off, or someone may delete the key while its
lease lives on, and it then believes that it leads while another has taken over. No timer can rule
that out, so the source decides: each of a leader's publishes expects the key to have the snapshot
id with which this leader created it. A leader that has lost also has its block cancelled, but
safety does not depend on that.
"""

import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any, final

import attrs
import trio

from ._core.arguments import check_changes, check_key, check_seconds, check_snapshot_ids
from ._core.errors import ConflictError, LeaseLostError, SourceUnavailableError
from ._core.leases.lease import Lease
from ._core.source import NO_UPDATES, Source, check_source
from ._core.tasks.backoff import Backoff
from ._core.tasks.nursery import open_hidden_nursery
from ._wire.values import encode_value

logger = logging.getLogger("trio_longpoll.lead")

KEY_LOST = "the key has expired, or someone has removed or written it"


@attrs.define(eq=False)
class Term:
    """One term of leadership: the claim on the key, and the scope of the leader's block."""

    source: Source
    key: str
    lease: Lease
    #: The id of the publish that created the key.
    snapshot_id: str
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    #: Why it is over, or None while it lasts.
    ended: str | None = None

    def end(self, why: str) -> None:
        self.ended = self.ended or why
        self.scope.cancel()

    def error(self) -> LeaseLostError:
        return LeaseLostError(
            f"this process no longer leads {self.key!r}: {self.ended}; "
            "enter `lead` again to be a candidate once more"
        )

    async def watch_lease(self) -> None:
        await self.lease.wait_lost()
        self.end("its lease has ended, or could not be renewed in time")

    async def watch_key(self) -> None:
        backoff = _backoff_for(self.lease.ttl)
        with self.source.listen(self.key) as listener:
            while True:
                # A batch may be from before the claim, so it is only a reason to look again.
                # Unlike a batch, `get` is sure to reflect this process's own writes.
                try:
                    held = (await self.source.get(self.key)).changed.get(self.key)
                except SourceUnavailableError:
                    await trio.sleep(backoff.next_delay())
                    continue
                if held is None or held.snapshot_id != self.snapshot_id:
                    return self.end(KEY_LOST)
                await listener.receive()


@final
class Leadership:
    """The right to publish as the leader, given by :func:`lead`."""

    def __init__(self, term: Term) -> None:
        self._term = term

    def __repr__(self) -> str:
        term = self._term
        return f"<trio_longpoll.Leadership {term.key!r}{', ended' if term.ended else ''}>"

    async def publish(
        self,
        updates: Mapping[str, Any] = NO_UPDATES,
        *,
        remove: Iterable[str] = (),
        lease: Lease | None = None,
        expect: Mapping[str, str | None] | None = None,
        message: str = "",
    ) -> str:
        """Like :meth:`Source.publish`, but it applies only while this process holds the key.

        The source checks that in the same atomic step, so a publish that was delayed on its way
        cannot land after another leader's. The keys that it sets outlast the leadership.

        Raises:
            LeaseLostError: It no longer leads, and nothing was applied. The block is cancelled.
            ValueError: It would set, remove or expect the leader's key itself.
        """
        term = self._term
        remove = check_changes(updates, remove)
        expect = {} if expect is None else check_snapshot_ids(expect, "expect")
        if term.key in updates or term.key in remove or term.key in expect:
            raise ValueError(
                f"{term.key!r} is the leader's key, which `lead` looks after; "
                "publish under another, or leave the block to step down"
            )
        if term.ended is None:
            expect = {**expect, term.key: term.snapshot_id}
            try:
                return await term.source.publish(
                    updates, remove=remove, lease=lease, expect=expect, message=message
                )
            except ConflictError as error:
                if term.key not in error.keys:
                    raise
                term.end(KEY_LOST)
        raise term.error()


@asynccontextmanager
async def lead(
    source: Source, key: str, *, ttl: float = 10.0, value: Any = None
) -> AsyncIterator[Leadership]:
    """Wait until this process alone holds a key, and hold it for an ``async with`` block.

    It waits through outages of the source. Leaving the block, also by cancellation, hands over to
    another candidate at once.

    Args:
        ttl: How many seconds after a leader dies or is cut off another takes over.
        value: Any JSON for others to find under ``"value"`` in the key, such as an address.

    Raises:
        LeaseLostError: The key or its lease is no longer this process's. The block was cancelled.
        AuthError: The credentials do not allow reading and writing the key.
        TypeError, ValueError: An argument is wrong, or JSON cannot hold ``value``.
    """
    check_source(source)
    key, ttl = check_key(key), check_seconds(ttl, "ttl")
    encode_value(key, value)  # Otherwise a bad value would show only when the leader has died.
    holder = f"{socket.gethostname()}:{os.getpid()}"
    backoff = _backoff_for(ttl)
    term = None
    while term is None:
        try:
            with source.listen(key) as listener:
                while key in (await source.get(key)).changed:
                    backoff.reset()
                    await listener.receive()
            async with source.lease(ttl) as lease:
                # The id tells this claim from every other, also from those of this process.
                claim = {"holder": holder, "id": secrets.token_hex(8), "value": value}
                snapshot_id = await source.publish({key: claim}, lease=lease, expect={key: None})
                term = Term(source, key, lease, snapshot_id)
                async with _watching(term):
                    yield Leadership(term)
        except (ConflictError, LeaseLostError, SourceUnavailableError) as error:
            if term is not None:
                raise
            # A claim whose outcome is unknown goes with its lease, which has just been given up.
            if not isinstance(error, ConflictError):
                logger.warning("could not claim %r, and will try again: %s", key, error)
            await trio.sleep(backoff.next_delay())


def _backoff_for(ttl: float) -> Backoff:
    return Backoff(min(0.1, ttl / 30), min(5.0, ttl / 3))


@asynccontextmanager
async def _watching(term: Term) -> AsyncIterator[None]:
    logger.info("leading %r", term.key)
    try:
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(term.watch_lease)
            nursery.start_soon(term.watch_key)
            with term.scope:
                yield
            if term.ended is not None:
                raise term.error()
    finally:
        term.end("its block has ended")
        logger.info("no longer leading %r: %s", term.key, term.ended)
