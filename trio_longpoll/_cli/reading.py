"""The commands that only read: ``get``, ``watch``, ``export`` and ``replicas``."""

import time
from argparse import Namespace
from collections.abc import Mapping, Sequence

from .._core.arguments import check_prefixes
from .._core.errors import SourceUnavailableError
from .._core.state.batch import Batch, Update
from .._core.tasks.signals import until_signalled
from .._http.messages.credentials import hide_password
from .._routing.operating.status import read_record
from .._routing.replica import Replica, check_service, prefix_of, to_record
from .._wire.values import encode
from .command import NotFoundError
from .connecting import connect
from .current import StaleError, read, read_unleased
from .output import Style, assignment, json_line, json_lines, name, printable, show, table

COLUMNS = ["ID", "ADDRESS", "CAPACITY", "WEIGHT", "NODE", "ZONE", "MODELS", "VERSION", "PROBLEM"]


async def _read(
    options: Namespace, *keys: str, prefixes: Sequence[str], leased: bool = True
) -> Mapping[str, Update]:
    async with connect(options) as client:
        try:
            return await (read if leased else read_unleased)(
                client, *keys, prefixes=prefixes, allow_stale=options.allow_stale
            )
        except SourceUnavailableError as error:
            # A relay has to ask its source which keys are leased, which it cannot while cut off.
            if not isinstance(error, StaleError) and (leased or not options.allow_stale):
                raise
            flags = "--allow-stale" if leased else "--allow-stale --leased"
            raise SourceUnavailableError(f"{error}; for its last state, pass {flags}") from None


async def get(options: Namespace) -> None:
    if not options.keys and not options.prefix:
        raise ValueError("name a key or a --prefix; --prefix '' is every key")
    found = await _read(options, *options.keys, prefixes=options.prefix)
    found = {key: found[key] for key in [*options.keys, *sorted(found)] if key in found}

    if options.json:
        await show(
            json_line({"key": key, "value": update.value, "snapshot_id": update.snapshot_id})
            for key, update in found.items()
        )
    elif found and len(options.keys) == 1 and not options.prefix:
        await show(json_lines(found[options.keys[0]].value))
    else:
        await show(assignment(key, found[key].value) for key in found)
    if missing := [key for key in options.keys if key not in found]:
        raise NotFoundError(f"there is no key {' or '.join(map(repr, missing))}")


async def watch(options: Namespace) -> None:
    prefixes = options.prefix if options.keys or options.prefix else [""]
    async with (
        until_signalled(),
        connect(options) as client,
        client.listen(*options.keys, prefixes=prefixes, since=options.since) as listener,
    ):
        async for batch in listener:
            stale = client.statistics().stale_reason is not None
            await show([_as_json(batch, stale)] if options.json else _describe(batch, stale))


def _as_json(batch: Batch, stale: bool) -> str:
    """A batch as the protocol has it."""
    fields = {
        "snapshot_id": batch.snapshot_id,
        "changed": batch.changed,
        "removed": sorted(batch.removed),
        "reset": batch.reset,
        "complete": batch.complete,
    }
    if batch.expired:
        fields["expired"] = sorted(batch.expired)
    if stale:
        fields["stale"] = True
    return printable(encode(fields).decode())


def _describe(batch: Batch, stale: bool) -> list[str]:
    note = " (reset: the server's history was lost)" if batch.reset else ""
    note += " (stale: this may be out of date)" if stale else ""
    return [
        Style.DIM(f"# {time.strftime('%H:%M:%S')} {name(batch.snapshot_id)}{note}"),
        *(assignment(key, batch.changed[key].value) for key in sorted(batch.changed)),
        *(f"{Style.CYAN(name(key))} {Style.RED('removed')}" for key in sorted(batch.removed)),
    ]


async def export(options: Namespace) -> None:
    prefixes = check_prefixes(options.prefix or [""])
    found = await _read(options, prefixes=prefixes, leased=options.leased)
    state = {key: found[key].value for key in sorted(found)}
    await show([json_line(state)] if options.json else json_lines(state))


async def replicas(options: Namespace) -> None:
    prefix = prefix_of(check_service(options.service))
    found = await _read(options, prefixes=[prefix])
    if not found:
        raise NotFoundError(f"service {options.service!r} has no replicas")

    records = {key.removeprefix(prefix): found[key].value for key in sorted(found)}
    listed = {id: read_record(id, value) for id, value in records.items()}
    if options.json:
        await show(json_line(_as_object(id, replica)) for id, replica in listed.items())
    else:
        await show(table(COLUMNS, [_as_row(*each) for each in listed.items()]))


def _as_object(id: str, replica: Replica | str) -> dict[str, object]:
    if isinstance(replica, str):
        return {"id": id, "problem": replica}
    return {"id": id, **to_record(replica), "address": hide_password(replica.address)}


def _as_row(id: str, replica: Replica | str) -> list[str]:
    if isinstance(replica, str):
        return [name(id), *[""] * (len(COLUMNS) - 2), printable(replica)]
    cells = [
        hide_password(replica.address),
        str(replica.max_ongoing_requests),
        f"{replica.weight:g}",
        replica.node or "",
        replica.zone or "",
        ",".join(replica.models),
        replica.version or "",
    ]
    return [name(id), *map(printable, cells), ""]
