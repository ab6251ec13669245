"""``put``, ``delete``, and how every command writes: dry runs, checks, and edits of settings.

A service's settings are one key with several owners. Its split and its drains are set by an
operator during a roll-out, and its other fields by whoever tunes the service, often from a file.
So every write of that key reads it first, and starts again if someone else wrote it meanwhile.
"""

import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import trio

from .._core.arguments import check_message
from .._core.backend import check_expectations
from .._core.errors import AuthError, ConflictError, SourceUnavailableError
from .._core.source import Source
from .._core.tasks.backoff import Backoff
from .._files import parse
from .._routing.operating.service_settings import read_settings
from .._routing.operating.status import RECORDS, SETTINGS, parse_key, read_record
from .._routing.replica import Replica, prefix_of
from .connecting import connect
from .current import read, values_of
from .output import Style, count, differences, json_line, name, show

STDIN = "-"

#: The fields of a service's settings that stay unless a write names them.
STEERING = ("split", "drained")

#: How many conflicts an edit meets before it gives up. There must be a limit, since a relay that
#: is behind keeps giving the same old snapshot id, and every write that expects it conflicts.
TRIES = 30


class RefusedError(ValueError):
    """A doubtful write, which ``--force`` allows."""

    def __init__(self, doubt: str, advice: str = "mend that") -> None:
        super().__init__(f"{doubt}; {advice}, or pass --force")


class Change(NamedTuple):
    """What one publish sets and removes."""

    updates: Mapping[str, Any]
    remove: Collection[str] = ()


def read_bytes(path: str) -> bytes:
    if path == STDIN and sys.stdin is None:
        raise ValueError("it is closed")
    return sys.stdin.buffer.read() if path == STDIN else Path(path).read_bytes()


async def put(options: Namespace) -> None:
    key = options.key
    try:
        value = parse(read_bytes(STDIN) if options.value == STDIN else options.value, "json")
    except ValueError as error:
        hint = "" if options.value == STDIN else """; a string needs quotes, as in '"text"'"""
        raise ValueError(f"the value for {key!r}: {error}{hint}") from None
    if not options.force:
        check_usable({key: value})
    conditional = options.expect is not None or options.expect_absent
    async with connect(options) as client:
        _, snapshot_id = await edit(
            client,
            options,
            [key],
            lambda held: keep_steering(Change({key: value}), held),
            force=options.force,
            expect={key: options.expect} if conditional else None,
        )
    await report(options, snapshot_id, [key], [])


async def delete(options: Namespace) -> None:
    keys, prefixes = options.keys, options.prefix
    if not keys and not prefixes:
        raise ValueError("name a key or a --prefix to delete")
    if "" in prefixes:
        raise ValueError(
            "an empty --prefix would delete every key; "
            "if you mean that, run: echo {} | trio-longpoll load - --prune '' --force"
        )
    if options.expect is not None and (len(keys) != 1 or prefixes):
        raise ValueError("--expect is for one key, and no --prefix")
    expect = {} if options.expect is None else {keys[0]: options.expect}
    async with connect(options) as client:
        found = await read(client, *keys, prefixes=prefixes)
        for key in filter(is_settings, found):
            if any(steering_of(found[key].value).values()) and not options.force:
                raise RefusedError(
                    f"{key!r} holds a split or drained replicas, which would go with it",
                    "take single fields out with `configure --clear`",
                )
        # Named keys go even if they were not found: a relay's copy can be behind.
        snapshot_id = await commit(client, options, Change({}, [*keys, *found]), expect)
    await report(options, snapshot_id, [], found)


async def report(
    options: Namespace, snapshot_id: str | None, changed: Collection[str], removed: Collection[str]
) -> None:
    counted = [("set", changed), ("removed", removed)]
    words = ", ".join(f"{verb} {count(len(keys), 'key')}" for verb, keys in counted if keys)
    fields = {verb: sorted(keys) for verb, keys in counted}
    await show_done(options, snapshot_id, words or "changed nothing", **fields)


async def show_done(
    options: Namespace, snapshot_id: str | None, words: str, **fields: object
) -> None:
    """Print what a publish did. A dry run, which has no snapshot id, has shown that already."""
    if snapshot_id is not None:
        line = f"{words} {Style.DIM(f'at {name(snapshot_id)}')}"
        await show([json_line({"snapshot_id": snapshot_id, **fields}) if options.json else line])


def is_settings(key: str) -> bool:
    return key.startswith(SETTINGS) and parse_key(key) is not None


def steering_of(settings: object) -> dict[str, Any]:
    fields = settings if isinstance(settings, Mapping) else {}
    return {field: fields[field] for field in STEERING if field in fields}


def keep_steering(change: Change, held: Mapping[str, Any]) -> Change:
    """The change, amended to leave the splits and the drains that it does not name as they are."""
    updates, remove = dict(change.updates), set(change.remove)
    for key, settings in held.items():
        if not is_settings(key) or not (kept := steering_of(settings)):
            continue
        if isinstance(updates.get(key), Mapping):
            updates[key] = kept | updates[key]
        elif key in remove:
            remove.remove(key)
            if kept != settings:
                updates[key] = kept
    return Change(updates, remove)


def check_usable(updates: Mapping[str, Any]) -> None:
    """Refuse a replica's record or a service's settings that routers could not use."""
    for key, value in updates.items():
        kind, _, id = parse_key(key) or ("", "", "")
        problems = []
        if kind == RECORDS and isinstance(problem := read_record(id, value), str):
            problems = [problem]
        elif kind == SETTINGS:
            settings = read_settings(value)
            unknown = [f"they know no field {field!r}" for field in settings.unknown]
            problems = [*settings.problems.values(), *unknown]
        if problems:
            raise RefusedError(f"routers could not use {key!r}: {'; '.join(problems)}")


async def commit(
    source: Source, options: Namespace, change: Change, expect: Mapping[str, str | None]
) -> str | None:
    """Publish a change, and return its snapshot id. In a dry run, show it and return None."""
    message = check_message(options.message)
    if not options.dry_run:
        return await source.publish(
            change.updates, remove=change.remove, expect=expect, message=message
        )
    found = await read(source, *{*change.updates, *change.remove, *expect})
    check_expectations(expect, found.get)
    keys = sorted({*change.updates, *(key for key in change.remove if key in found)})
    old = {key: found[key].value for key in keys if key in found}
    if options.json:
        await show([json_line({"dry_run": True, "old": old, "new": dict(change.updates)})])
    else:
        await show(
            [*differences(keys, old, change.updates), Style.DIM("dry run: nothing was changed")]
        )
    return None


async def edit(
    source: Source,
    options: Namespace,
    keys: Collection[str],
    plan: Callable[[dict[str, Any]], Change],
    *,
    force: bool,
    expect: Mapping[str, str | None] | None = None,
) -> tuple[Change, str | None]:
    """Commit a change of some keys, and return it with its snapshot id.

    Args:
        plan: Makes the change from the present values of the settings among ``keys``.
        force: Allow a split that would leave the service without a replica to call.
    """
    settings, expect = list(filter(is_settings, keys)), dict(expect or {})
    backoff = Backoff(0.01, 0.5)
    for _ in range(TRIES):
        try:
            found = await read(source, *settings)
        except AuthError as error:
            raise AuthError(
                f"{error}; a write of settings must read them, to keep their split and drains"
            ) from None
        ids = {key: found[key].snapshot_id if key in found else None for key in settings}
        if differing := [key for key in ids if expect.get(key, ids[key]) != ids[key]]:
            raise ConflictError(differing)
        held = values_of(found)
        change = plan(held)
        if not force:
            for key in settings:
                await check_split(source, key, held.get(key), change)
        try:
            return change, await commit(source, options, change, ids | expect)
        except ConflictError as error:
            if not error.keys <= ids.keys():
                raise
            contested = min(error.keys)
        await trio.sleep(backoff.next_delay())
    raise SourceUnavailableError(
        f"nothing was changed: {contested!r} differed from what was read, {TRIES} times in a row; "
        "something keeps writing it, or this server is a relay that is behind"
    )


async def check_split(source: Source, key: str, before: object, change: Change) -> None:
    """Refuse a new split that would stop a running service."""
    split = read_settings(change.updates.get(key)).split
    if split is None or split == read_settings(before).split:
        return
    service = key.removeprefix(SETTINGS)
    # A backup is restored before replicas have registered again, so a service with none passes.
    if replicas := await listed_replicas(source, service, change):
        check_shares(service, split, replicas)


async def listed_replicas(
    source: Source, service: str, change: Change | None = None
) -> list[Replica]:
    """The replicas against which a split is checked, as they will be after a change."""
    prefix, (updates, remove) = prefix_of(service), change or Change({})
    try:
        records = values_of(await read(source, prefixes=[prefix])) | dict(updates)
    except AuthError as error:
        raise AuthError(
            f"{error}; a split is checked against the replicas, so let the token read {prefix!r}, "
            "or pass --force"
        ) from None
    listed = (
        read_record(key.removeprefix(prefix), value)
        for key, value in records.items()
        if key.startswith(prefix) and key not in remove
    )
    return [each for each in listed if isinstance(each, Replica)]


def check_shares(service: str, split: Mapping[str, float], replicas: list[Replica]) -> None:
    versions = sorted({each.version for each in replicas if each.version is not None})
    if not any(map(split.get, versions)):
        raise RefusedError(
            f"the split gives no listed version of {service!r} a share, so no call would be made",
            f"give one to {' or '.join(map(repr, versions))}"
            if versions
            else "first list a replica that has such a version",
        )
