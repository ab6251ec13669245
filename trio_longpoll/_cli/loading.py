"""``load``, which publishes a file once or follows it."""

import json
import logging
import math
import os
from argparse import Namespace
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import trio

from .._core.arguments import check_key
from .._core.errors import AuthError, LimitError, SourceUnavailableError
from .._core.source import Source
from .._core.tasks.alarm import Alarm
from .._core.tasks.backoff import Backoff
from .._core.tasks.nursery import open_hidden_nursery
from .._core.tasks.signals import until_signalled
from .._files import LONGEST_WAIT_SECONDS, Document, FollowedFile, parse
from .._routing.discovery.registration import MARK
from .._routing.operating.status import RECORDS, REPORTS, some_of
from .._server.access.grants import HOLDERS
from .._wire.values import encode, encode_value
from .connecting import connect
from .current import read, read_unleased, values_of
from .daemon import catch_reloads
from .output import warn
from .writing import (
    STDIN,
    Change,
    RefusedError,
    check_usable,
    edit,
    is_settings,
    keep_steering,
    read_bytes,
    report,
    steering_of,
)

logger = logging.getLogger("trio_longpoll.cli")


def _is_stream(path: str) -> bool:
    return path == STDIN or (os.path.exists(path) and not os.path.isfile(path))


async def load(options: Namespace) -> None:
    path, read_state = options.file, partial(_read_state, options)
    if options.watch and _is_stream(path):
        raise ValueError("--watch needs a regular file, which it can read again")
    if options.watch and options.dry_run:
        raise ValueError("--dry-run shows one version of the file; leave out --watch")
    file = FollowedFile(path, read_state) if options.watch else None
    try:
        state = read_state(read_bytes(path)) if file is None else await file.start()
    except (ValueError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ValueError(f"{'standard input' if path == STDIN else path}: {cause}") from None
    async with connect(options) as client:
        loader = Loader(client, options, state, file)
        if file is None:
            await loader.publish()
            return
        async with until_signalled(), catch_reloads(), open_hidden_nursery() as nursery:
            nursery.start_soon(file.follow, loader.take, loader.complain)
            await nursery.start(loader.follow_resets)
            await loader.keep_published()


def _read_state(options: Namespace, content: bytes) -> Document:
    """The keys to publish, after the checks that need no server."""
    format = options.format or ("toml" if options.file.lower().endswith(".toml") else "json")
    state = _parse_state(content, format)
    leased = [key for key, value in state.items() if _looks_leased(key, value)]
    if options.skip_leased:
        for key in leased:
            warn(f"leaving out {key!r}")
            del state[key]
    elif leased and not options.force:
        raise RefusedError(
            f"it holds what is written under a lease, and would never expire: {some_of(leased)}",
            "pass --skip-leased to load the rest",
        )
    if not options.force:
        check_usable(state)
    return state


def _parse_state(content: bytes, format: str) -> Document:
    """The top-level keys of a file. Raises ValueError."""
    state = parse(content, format)
    if not isinstance(state, dict):
        raise ValueError('the top level must be an object of keys, as in {"limit": 10}')
    try:
        if format == "toml":  # It has dates and times, which JSON has only as text.
            state = dict(json.loads(json.dumps(state, default=lambda date: date.isoformat())))
        for key, value in state.items():
            encode_value(check_key(key), value)
    except LimitError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("it nests too deep") from None
    return state


def _looks_leased(key: str, value: object) -> bool:
    """Whether this package writes such a key under a lease, which an export does not record."""
    fields = set(value) if isinstance(value, dict) else set()
    return (
        key.startswith((REPORTS, HOLDERS))
        or (key.startswith(RECORDS) and MARK in fields)
        or fields == {"holder", "id", "value"}  # A leader's claim, which can be under any key.
    )


class Loader:
    """Publishes the versions of a file, and knows what the source holds of the last good one."""

    def __init__(
        self, source: Source, options: Namespace, state: Document, file: FollowedFile | None
    ) -> None:
        self._source = source
        self._options = options
        self._state = state
        self._file = file
        self._started_at = trio.current_time()
        #: The last version that the source took, or None before the first.
        self._accepted: Document | None = None
        #: The JSON of each key that this run has set, or None if the source may hold another.
        self._sent: dict[str, bytes | None] = {}
        #: The splits and drains that this run is sure to have set, by key.
        self._steered: dict[str, dict[str, Any]] = {}
        self._history_lost = False
        self._alarm = Alarm()

    def take(self, state: Document) -> None:
        self._state = state
        self._alarm.ring()

    def complain(self, problem: str) -> None:
        logger.error("%s: %s; keeping the last good state", self._options.file, problem)

    async def publish(self) -> None:
        """Send what differs from the last publish, in one step."""
        if self._history_lost:
            self._history_lost = False
            self._sent = dict.fromkeys(self._sent)
        state, before, is_first = self._state, self._sent, self._accepted is None
        wanted: dict[str, bytes | None] = {key: encode(value) for key, value in state.items()}
        updates = {key: state[key] for key in state if before.get(key) != wanted[key]}
        remove = {*before, *await self._prunable()} - state.keys()
        if not is_first and not updates and not remove:
            return
        if is_first and remove and (due := self._first_removal_at()) > trio.current_time():
            self._alarm.ring_at(due)
            return
        force = self._options.force or state is self._accepted
        if not force:
            self._check_removals(state, remove)
            await self._check_not_leased(updates)

        plan = partial(self._plan, Change(updates, remove))
        try:
            change, snapshot_id = await edit(
                self._source, self._options, [*updates, *remove], plan, force=force
            )
        except SourceUnavailableError as error:
            if error.maybe_applied:
                self._sent = before | dict.fromkeys([*updates, *remove])
                self._steered = {key: self._unchanged(key, state.get(key)) for key in self._steered}
            raise
        self._sent, self._accepted = wanted, state
        self._steered = {key: steering_of(state[key]) for key in filter(is_settings, state)}
        await report(self._options, snapshot_id, *change)

    async def _prunable(self) -> set[str]:
        """The keys under ``--prune``, except leased ones and those with only a split or drains."""
        held = values_of(await read_unleased(self._source, prefixes=self._options.prune))
        reduced, removed = keep_steering(Change({}, held), held)
        return {*reduced, *removed}

    def _first_removal_at(self) -> float:
        """When the first version may remove keys: once the file is still, and so surely whole."""
        if self._file is None:
            return -math.inf
        if self._file.still_at == math.inf:  # It has broken since, so wait for a good version.
            return math.inf
        return min(self._file.still_at, self._started_at + LONGEST_WAIT_SECONDS)

    def _check_removals(self, state: Document, remove: Collection[str]) -> None:
        """Refuse to clear a whole prefix: that is most often the wrong file, or a failed export."""
        for prefix in ["", *self._options.prune]:
            doomed = [key for key in remove if key.startswith(prefix)]
            if doomed and not any(key.startswith(prefix) for key in state):
                where = f" under {prefix!r}" if prefix else ""
                raise RefusedError(
                    f"the file has no key{where}, so all would be removed: {some_of(doomed)}",
                    "check the file",
                )

    async def _check_not_leased(self, keys: Collection[str]) -> None:
        """Refuse to write over a leased key, which would take it out of its lease."""
        with suppress(AuthError):  # A token may write what it may not read.
            found = await read(self._source, *keys)
            if leased := found.keys() - (await read_unleased(self._source, *found)).keys():
                raise RefusedError(
                    f"this would take keys out of their leases, for good: {some_of(leased)}",
                    "take them out of the file",
                )

    def _plan(self, change: Change, held: Mapping[str, Any]) -> Change:
        """Leave an operator's split or drains alone, until the file changes that very field."""
        updates = dict(change.updates)
        for key in updates.keys() & self._steered.keys():
            same = set(self._unchanged(key, updates[key]))
            if self._sent[key] is None:  # The source may have lost them, and must get them back.
                same &= steering_of(held.get(key)).keys()
            if same:
                updates[key] = {f: value for f, value in updates[key].items() if f not in same}
        return keep_steering(Change(updates, change.remove), held)

    def _unchanged(self, key: str, settings: object) -> dict[str, Any]:
        """The split and the drains in these settings that this run has set already."""
        steered = self._steered[key].items()
        return dict(each for each in steering_of(settings).items() if each in steered)

    async def keep_published(self) -> NoReturn:
        backoff = Backoff(0.5, 8.0)
        while True:
            self._alarm.clear()
            tried, retry_at = self._state, math.inf
            try:
                await self.publish()
                backoff.reset()
            except (SourceUnavailableError, AuthError) as error:
                # A token that has been good may be back in a moment.
                if isinstance(error, AuthError) and self._accepted is None:
                    raise
                logger.warning("%s; trying again", error)
                retry_at = trio.current_time() + backoff.next_delay()
            except (LimitError, ValueError) as error:
                # This version is refused. Go back to the last that the server took, if any.
                if self._accepted is None or tried is self._accepted:
                    raise
                self.complain(str(error))
                if self._state is tried:
                    self._state = self._accepted
                continue
            await self._alarm.sleep_until(retry_at)

    async def follow_resets(self, task_status: trio.TaskStatus[None]) -> None:
        """A server that keeps its state in memory comes back from a restart without the keys."""
        async with self._source.listen() as listener:
            await listener.receive()  # A restart before this would go unnoticed.
            task_status.started()
            async for batch in listener:
                self._history_lost |= batch.reset
                self._alarm.ring()
