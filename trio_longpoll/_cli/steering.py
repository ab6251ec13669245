"""``split``, ``drain`` and ``configure``, which edit a service's settings."""

import math
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .._core.arguments import check_text
from .._core.errors import AuthError
from .._core.source import Source
from .._files import parse
from .._routing.operating.service_settings import read_settings, settings_key
from .._routing.replica import check_service, prefix_of
from .connecting import connect
from .current import read
from .output import json_line, name, percent, warn
from .writing import (
    STEERING,
    Change,
    RefusedError,
    check_shares,
    check_usable,
    edit,
    listed_replicas,
    show_done,
)


async def split(options: Namespace) -> None:
    service = check_service(options.service)
    if bool(options.shares) == options.clear:
        raise ValueError("give either shares, as in v1=90 v2=10, or --clear")
    shares = _read_shares(options.shares)

    unlisted = []
    async with connect(options) as client:
        if shares and not options.force:
            replicas = await listed_replicas(client, service)
            check_shares(service, shares, replicas)
            versions = {each.version for each in replicas}
            unlisted = [each for each in shares if shares[each] and each not in versions]
        settings, snapshot_id = await edit_settings(
            client, options, lambda settings: settings | {"split": shares}
        )
    for version in unlisted:
        warn(f"no replica of {service!r} has version {version!r}; others take its share")
    total = sum(shares.values())
    parts = [f"{name(version)} {percent(share / total)}" for version, share in shares.items()]
    done = f"split {', '.join(parts)}" if parts else "no split"
    await show_done(options, snapshot_id, f"{name(service)}: {done}", settings=settings)


def _read_shares(words: list[str]) -> dict[str, float]:
    shares: dict[str, float] = {}
    for word in words:
        version, _, text = word.rpartition("=")
        try:
            share = float(text.removesuffix("%"))
        except ValueError:
            share = math.nan
        if not version or not 0 <= share < math.inf:
            raise ValueError(f"{word!r} must be a version and its share, 0 or more, as in v1=90")
        if version in shares:
            raise ValueError(f"version {version!r} is given more than once; keep one")
        shares[version] = int(share) if share.is_integer() else share
    if problem := read_settings({"split": shares}).problems.get("split"):
        raise ValueError(problem)
    return shares


async def drain(options: Namespace) -> None:
    service = check_service(options.service)
    ids = list(dict.fromkeys(check_text(id, "a replica's id") for id in options.ids))
    before: list[str] = []

    def change(settings: dict[str, Any]) -> dict[str, Any]:
        problem = read_settings(settings).problems.get("drained")
        if problem and not options.force:
            raise RefusedError(
                f"this would replace a malformed list: {problem}", "mend it with put"
            )
        before[:] = [] if problem else settings.get("drained") or []
        if options.undo:
            return settings | {"drained": [id for id in before if id not in ids]}
        return settings | {"drained": [*before, *(id for id in ids if id not in before)]}

    async with connect(options) as client:
        listed = await _listed_ids(client, service)
        settings, snapshot_id = await edit_settings(client, options, change)
    drained = settings.get("drained", [])
    for id in ids:
        if options.undo and id not in before:
            warn(f"replica {id!r} of {service!r} was not drained")
        elif not options.undo and listed is not None and id not in listed:
            warn(f"{service!r} lists no replica {id!r}; one that takes this id will be drained")
    if listed and set(listed) <= set(drained):
        warn(f"every replica of {service!r} is drained, so its calls will wait")
    done = f"drained {', '.join(map(name, drained))}" if drained else "nothing drained"
    await show_done(options, snapshot_id, f"{name(service)}: {done}", settings=settings)


async def configure(options: Namespace) -> None:
    service = check_service(options.service)
    fields, cleared = _read_fields(options.fields), options.clear
    if not fields and not cleared:
        raise ValueError("give fields, as in attempt_timeout=30, or --clear FIELD")
    for field in [*fields, *cleared]:
        if field in STEERING:
            raise ValueError(f"{field!r} is changed by the commands split and drain")
        if field in fields and field in cleared:
            raise ValueError(f"{field!r} is both set and cleared; keep one")
    if not options.force:
        check_usable({settings_key(service): fields})

    def change(settings: dict[str, Any]) -> dict[str, Any]:
        absent = dict.fromkeys(field for field in cleared if field not in settings)
        if not options.force:
            check_usable({settings_key(service): absent})  # A misspelt name would clear nothing.
        return {field: settings[field] for field in settings if field not in cleared} | fields

    async with connect(options) as client:
        settings, snapshot_id = await edit_settings(client, options, change)
    done = [f"{name(field)} = {json_line(value)}" for field, value in fields.items()]
    done += [f"{name(field)} cleared" for field in cleared]
    await show_done(options, snapshot_id, f"{name(service)}: {', '.join(done)}", settings=settings)


def _read_fields(words: list[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for word in words:
        field, _, text = word.partition("=")
        if field in fields:
            raise ValueError(f"{field!r} is given more than once; keep one")
        try:
            fields[field] = parse(text, "json")
        except ValueError:
            raise ValueError(
                f"{word!r} must be a field and its value in JSON, with times in seconds, "
                "as in attempt_timeout=30 or fail_fast=true"
            ) from None
    return fields


async def edit_settings(
    source: Source, options: Namespace, change: Callable[[dict[str, Any]], dict[str, Any]]
) -> tuple[dict[str, Any], str | None]:
    """Change a service's settings, and return them all with the snapshot id.

    A split or a list of drains that is left empty is taken out, and so is the key.
    """
    key, force = settings_key(options.service), options.force

    def plan(held: Mapping[str, Any]) -> Change:
        before = held.get(key, {})
        if not isinstance(before, dict) and not force:
            raise RefusedError(
                f"this would replace {key!r}, which is no object", "mend it with put"
            )
        after = change(before if isinstance(before, dict) else {})
        for field in STEERING:
            if after.get(field) in ({}, []):
                del after[field]
        return Change({key: after}) if after else Change({}, [key])

    written, snapshot_id = await edit(source, options, [key], plan, force=force)
    return written.updates.get(key, {}), snapshot_id


async def _listed_ids(source: Source, service: str) -> Collection[str] | None:
    """None if the token may not read the service's records. They serve only to warn."""
    prefix = prefix_of(service)
    try:
        return [key.removeprefix(prefix) for key in await read(source, prefixes=[prefix])]
    except AuthError:
        return None
