"""``put`` and ``delete``."""

import sys
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path

from .._files import parse
from .connecting import connect
from .current import read
from .edits import (
    Change,
    RefusedError,
    check_usable,
    commit,
    edit,
    is_settings,
    keep_steering,
    steering_of,
)
from .output import Style, count, json_line, name, show

STDIN = "-"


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
    """Print what a publish did. A dry run, which has no snapshot id, has shown that already."""
    if snapshot_id is None:
        return
    if options.json:
        done = {"snapshot_id": snapshot_id, "set": sorted(changed), "removed": sorted(removed)}
        await show([json_line(done)])
        return
    parts = [
        f"{verb} {count(len(keys), 'key')}"
        for verb, keys in [("set", changed), ("removed", removed)]
        if keys
    ]
    await show([f"{', '.join(parts) or 'changed nothing'} {Style.DIM(f'at {name(snapshot_id)}')}"])
