"""``history`` and ``rollback``."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from .._core.arguments import check_message, check_string
from .._core.errors import AuthError
from .._core.history import Entry, History
from .._core.rollback import find_entry, plan_rollback
from .._core.source import Source, backend_of
from .._routing.operating.changes import summary_of
from .connecting import connect
from .current import read_unleased
from .output import Style, count, differences, json_line, name, printable, show, warn
from .writing import Change, check_split, check_usable, commit, is_settings, report


async def history(options: Namespace) -> None:
    if options.forget is not None:
        await _forget(options)
        return
    if options.message or options.dry_run:
        raise ValueError("--message and --dry-run are for --forget; history itself only reads")
    async with connect(options) as client:
        left, before = options.limit, options.before
        while True:
            page = await client.history(
                *options.keys, prefixes=options.prefix, limit=left, before=before
            )
            describe = _as_json if options.json else _as_text
            await show(line for entry in page.entries for line in describe(entry))
            left -= len(page.entries)
            if not (page.more and left):
                break
            before = page.entries[-1].id
    if options.json:
        if page.cut is not None and not page.more:
            warn(_ending(page))
    elif page.more or page.cut is not None or left == options.limit:
        await show([Style.DIM(f"({_ending(page)})")])


def _ending(page: History) -> str:
    if page.more:
        return f"for older entries, add --before {name(page.entries[-1].id)}"
    if page.cut is not None:
        return f"the history is cut: publishes before {name(page.cut)} have been dropped"
    return "no entries"


def _as_text(entry: Entry) -> Iterator[str]:
    when = entry.time.astimezone().isoformat(" ", "seconds")
    author = printable(entry.author or "anonymous")
    summary = Style.BOLD(printable(summary_of(entry)))
    yield f"{Style.YELLOW(name(entry.id))}  {when}  {author}  {summary}"
    if entry.message:
        yield f"    {json_line(entry.message)}"
    kept = [key for key in entry.keys if key not in entry.erased]
    yield from (f"    {line}" for line in differences(kept, entry.old, entry.new))
    for key, reason in entry.erased.items():
        yield f"    {Style.CYAN(name(key))} ({printable(reason)})"
    if entry.partial:
        yield Style.DIM("    (it also changed other keys)")
    yield ""


def _as_json(entry: Entry) -> Iterator[str]:
    yield json_line(
        {
            "id": entry.id,
            "time": entry.time.isoformat().replace("+00:00", "Z"),
            "author": entry.author,
            "message": entry.message,
            "summary": summary_of(entry),
            "old": dict(entry.old),
            "new": dict(entry.new),
            "erased": entry.erased,
            "partial": entry.partial,
        }
    )


async def _forget(options: Namespace) -> None:
    key = options.forget
    if options.keys or options.prefix or options.before:
        raise ValueError("--forget takes one key, and no other key, --prefix or --before")
    async with connect(options) as client:
        if options.dry_run:
            ids = await _entries_holding(client, key)
            entries = count(len(ids), "entry", "entries")
            done = f"dry run: would erase the values of {name(key)} from {entries}"
            await show([json_line({"dry_run": True, "ids": ids}) if options.json else done])
            return
        await client.forget_history(key, message=options.message)
        done = f"erased the values of {name(key)} from the history"
        await show([json_line({"forgotten": key}) if options.json else done])
        with suppress(AuthError):  # A token may write what it may not read.
            if await read_unleased(client, key, allow_stale=True):
                warn(f"{key!r} keeps its present value; to erase it, replace it and forget again")


async def _entries_holding(source: Source, key: str) -> list[str]:
    ids, before = [], None
    while True:
        page = await source.history(key, limit=1000, before=before)
        ids += [entry.id for entry in page.entries if not entry.erased]
        if not page.more:
            return ids
        before = page.entries[-1].id


async def rollback(options: Namespace) -> None:
    id, message = check_string(options.id, "ID"), check_message(options.message)
    async with connect(options) as client:
        entry = await find_entry(backend_of(client), id)
        publish = await plan_rollback(backend_of(client), entry, message)
        change = Change(publish.updates, publish.remove)
        if not options.force:
            # What was right then may stop the service today, if its replicas have changed since.
            check_usable(change.updates)
            for key in filter(is_settings, change.updates):
                await check_split(client, key, entry.new.get(key), change)
        options.message = publish.message
        snapshot_id = await commit(client, options, change, publish.expect)
    await report(options, snapshot_id, *change)
