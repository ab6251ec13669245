"""``status``, which shows a fleet once or keeps it on the screen."""

import sys
import textwrap
import time
from argparse import Namespace

import msgspec
import trio

from .._core.source import Source
from .._core.tasks.signals import until_signalled
from .._core.tasks.slices import run_sliced
from .._follow import open_view
from .._routing.operating.reports import OLD, Ages, reports_prefix
from .._routing.operating.service_settings import settings_key, troubles_prefix
from .._routing.operating.status import (
    LATE,
    PREFIXES,
    ModelStatus,
    ReplicaStatus,
    ServiceStatus,
    VersionShare,
    status_steps,
)
from .._routing.replica import check_service, prefix_of
from .command import NotFoundError
from .connecting import connect
from .current import StaleError, values_of
from .output import (
    Style,
    count,
    json_line,
    name,
    percent,
    printable,
    redraw,
    screen_size,
    show,
    table,
    width_of,
)

OUTCOMES = ["ANSWERED", "FAILED", "SHED", "GAVE UP"]
MODEL_COLUMNS = ["MODEL", "CALLS/S", *OUTCOMES, "OF LAST", "AGE", "WAITING"]
COLUMNS = ["ID", "VERSION", "STATE", "IN FLIGHT", "CALLS/S", "ERRORS", "LATENCY", "AGE", "ADDRESS"]
#: The time between two looks of ``--watch``. Routers report no more often.
WATCH_SECONDS = 1.0

_STYLES = {"sick": Style.RED, "notice": Style.YELLOW, "ok": Style.GREEN}


async def status(options: Namespace) -> None:
    service, ages = options.service, Ages(trio.current_time)
    keys, prefixes = [], list(PREFIXES)
    if service is not None:
        keys = [settings_key(check_service(service))]
        prefixes = [prefix_of(service), reports_prefix(service), troubles_prefix(service)]
    if options.watch:
        async with until_signalled(), connect(options) as client:
            await _watch(client, keys, prefixes, options)
        return
    async with connect(options) as client:

        async def look() -> list[ServiceStatus]:
            found = (await client.get(*keys, prefixes=prefixes)).changed
            return await run_sliced(status_steps(values_of(found), ages))

        services = await look()
        if any(LATE in problem for each in services for problem in each.problems):
            # A report also looks late if its router's clock is behind, so see if another comes.
            await trio.sleep(1.5 * WATCH_SECONDS)
            services = await look()
        stale = _staleness(client)
    if not services:
        raise NotFoundError(_nothing_known(service)) if stale is None else StaleError(stale)
    await show(_lines(services, stale, options))


async def _watch(source: Source, keys: list[str], prefixes: list[str], options: Namespace) -> None:
    shown, ages = None, Ages(trio.current_time)
    async with open_view(source, *keys, prefixes=prefixes) as view:
        # No batch comes to say that the server has gone, so this looks again every second.
        while True:
            services = await run_sliced(status_steps(view.value, ages))
            if (lines := _lines(services, _staleness(source), options)) != shown:
                shown = lines
                heading = Style.DIM(f"# {time.strftime('%H:%M:%S')}")
                await (show(lines) if options.json else redraw([heading, *lines]))
            await trio.sleep(WATCH_SECONDS)


def _staleness(source: Source) -> str | None:
    now = source.statistics()
    return now.stale_reason and f"{now.stale_reason} (no news for {now.stale_seconds:.0f} s)"


def _nothing_known(service: str | None) -> str:
    which = "no service has" if service is None else f"service {service!r} has no"
    return f"{which} replicas, settings or routers that report"


def _lines(services: list[ServiceStatus], stale: str | None, options: Namespace) -> list[str]:
    if options.json:
        return [json_line({"services": msgspec.to_builtins(services), "stale_reason": stale})]
    size = screen_size()
    width = sys.maxsize if size is None else max(size.columns, 40)
    blocks = [_describe(each, width) for each in services] or [[_nothing_known(options.service)]]
    if stale is not None:
        blocks.insert(0, _wrap(f"this may be out of date: {stale}", width, Style.RED, indent=""))
    return [line for block in blocks for line in ("", *block)][1:]


def _describe(service: ServiceStatus, width: int) -> list[str]:
    sick = sum(each.severity == "sick" for each in service.replicas)
    replicas = count(len(service.replicas), "replica") + (f", {sick} sick" if sick else "")
    title = Style.BOLD(_STYLES[service.severity](name(service.service)))
    lines = [f"{title}: {replicas}; {count(service.routers, 'router')} reporting"]
    for problem in service.problems:
        lines += _wrap(f"problem: {problem}", width, Style.RED)
    if service.routers:
        rates = map(_rate, (service.calls, service.failures, service.shed))
        traffic = "{} calls/s, {} failed/s, {} shed/s".format(*rates)
        age = "" if service.age is None else f"; {service.age:.0f} s ago"
        held = f"{service.in_flight} in flight, {service.queued} queued"
        lines += _wrap(f"{traffic}; {held}{age}", width)
    if any(each.wanted is not None or each.real is not None for each in service.split):
        lines += _wrap(f"split: {', '.join(map(_share, service.split))}", width)
    for note in service.notes:
        lines += _wrap(f"note: {note}", width, Style.YELLOW)
    if service.models:
        named = any(each.model for each in service.models)
        rows = [_model_row(each, "(other)" if named else "") for each in service.models]
        lines += ["", *table(MODEL_COLUMNS, rows)]
    return [*lines, "", *_replica_lines(service.replicas, width)] if service.replicas else lines


def _share(share: VersionShare) -> str:
    parts = [name(share.version) if share.version else "(none)"]
    if share.real is not None:
        parts.append(percent(share.real))
    if share.wanted is not None:
        parts.append(f"(wanted {percent(share.wanted)})")
    return " ".join(parts)


def _model_row(calls: ModelStatus, unnamed: str) -> list[str]:
    bad = calls.failed, calls.shed, calls.gave_up
    counts = max(0, calls.recent - sum(bad)), *bad
    return [
        name(calls.model) if calls.model else unnamed,
        _rate(calls.calls),
        *(percent(each / calls.recent) if calls.recent else "" for each in counts),
        str(calls.recent),
        _age(calls.age),
        f"{calls.waiting} ({calls.waited} s)" if calls.waited else str(calls.waiting),
    ]


def _replica_lines(replicas: list[ReplicaStatus], width: int) -> list[str]:
    """A row for each, and its reason beneath. Addresses go beneath too if the rows are too wide."""
    rows = list(map(_row, replicas))
    head, *lines = table(COLUMNS, rows)
    narrow = max(map(width_of, lines)) > width
    if narrow:
        head, *lines = table(COLUMNS[:-1], [row[:-1] for row in rows])
    shown = [head]
    for replica, line in zip(replicas, lines, strict=True):
        style = None if replica.severity == "ok" else _STYLES[replica.severity]
        shown.append(style(line) if style else line)
        shown += _wrap(replica.reason, width, style)
        if narrow:
            shown += _wrap(replica.address or "", width, Style.DIM)
    return shown


def _row(replica: ReplicaStatus) -> list[str]:
    return [
        name(replica.id),
        name(replica.version) if replica.version else "",
        replica.state,
        "" if replica.in_flight is None else str(replica.in_flight),
        _rate(replica.calls),
        "" if replica.error_rate is None else percent(replica.error_rate),
        _duration(replica.latency),
        _age(replica.age or 0),
        printable(replica.address or ""),
    ]


def _age(seconds: int) -> str:
    """Nothing for a figure that is current."""
    return ">1 min" if seconds >= OLD else f"{seconds} s" if seconds >= 5 else ""


def _rate(number: float | None) -> str:
    if number is None:
        return ""
    return f"{number:.0f}" if number >= 10 else f"{round(number, 2):.2g}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{_rate(seconds)} s" if seconds >= 1 else f"{_rate(seconds * 1000)} ms"


def _wrap(text: str, width: int, style: Style | None = None, indent: str = "  ") -> list[str]:
    lines = textwrap.wrap(
        printable(text),
        width,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_on_hyphens=False,
    )
    return list(map(style, lines)) if style else lines
