"""All that the command prints.

Keys, values and a server's errors are other people's text. Whatever in them could steer a terminal
or deceive a reader is written as a JSON escape, so JSON output still means the same.
"""

import json
import logging
import os
import re
import select
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import unified_diff
from enum import Enum
from itertools import islice
from typing import Any

import trio

from .command import PROGRAM

STDOUT = 1

_CLEAR_SCREEN = "\x1b[H\x1b[J"
_BARE_NAME = re.compile(r'[^\s"=]+')
_ODD_SPACE = re.compile(r"[^\S ]")

# The page's ``printable`` follows the same rules.
_EMOJI = r"\u2190-\u2bff\U0001f000-\U0001faff"
_JOINING = rf"\u0600-\u0dff\u1780-\u18af{_EMOJI}"  # Arabic, Indic and other such scripts.
#: What looks like nothing, though Python calls it printable.
_BLANK = r"\u034f\u115f\u1160\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef"
_BEYOND_ASCII = re.compile(
    "(?P<ordinary>"
    r"\U0001f3f4\U000e0067\U000e0062[\U000e0061-\U000e007a]{3}\U000e007f"  # Such as Wales's flag.
    rf"|(?<=[{_JOINING}])\ufe0f?[\u200c\u200d](?=[{_JOINING}])"
    rf"|(?<=[\xa9\xae\u203c-\u3299{_EMOJI}])[\ufe0e\ufe0f]|\ufe0f\u20e3"
    r"|[\xa0\u2009\u202f\u3000\U0001f000-\U0001faff]"  # Python may not know the newest emoji.
    rf")|(?P<blank>[{_BLANK}])|[^ -~]"
)


def printable(text: str) -> str:
    return text if text.isascii() and text.isprintable() else _BEYOND_ASCII.sub(_show, text)


def _show(found: re.Match[str]) -> str:
    is_plain = found["ordinary"] or (found[0].isprintable() and not found["blank"])
    return found[0] if is_plain else _escape(found)


def _escape(found: re.Match[str]) -> str:
    return json.dumps(found[0])[1:-1].replace("\x7f", r"\u007f")  # json leaves DEL as it is.


def json_line(value: object) -> str:
    return printable(json.dumps(value, ensure_ascii=False))


def json_lines(value: object) -> list[str]:
    """Indented JSON."""
    text = json.dumps(value, ensure_ascii=False, indent=2)
    return [printable(line) for line in text.split("\n")]


def name(text: str) -> str:
    """A key or an id, quoted if it would be unclear. Odd kinds of space are then escaped."""
    if _BARE_NAME.fullmatch(text) and printable(text) == text:
        return text
    return _ODD_SPACE.sub(_escape, json_line(text))


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def percent(share: float) -> str:
    """Never 0% or 100% for what is only close to it."""
    if 0.01 <= share <= 0.99 or share in (0, 1):
        return f"{share:.0%}"
    return f"{100 * min(max(share, 1e-4), 0.9999):.2f}".rstrip("0").rstrip(".") + "%"


def width_of(text: str) -> int:
    """The columns that printable text takes on a terminal."""
    if text.isascii():
        return len(text)
    import wcwidth  # Loading its tables would slow the start of every command.

    return wcwidth.width(text)


def screen_size() -> os.terminal_size | None:
    """The size of the terminal, or None if the output goes elsewhere and no COLUMNS is set."""
    return shutil.get_terminal_size() if os.isatty(STDOUT) or "COLUMNS" in os.environ else None


class Style(Enum):
    BOLD = 1
    DIM = 2
    RED = 31
    GREEN = 32
    YELLOW = 33
    CYAN = 36

    def __call__(self, text: str) -> str:
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        return text if plain or not os.isatty(STDOUT) else f"\x1b[{self.value}m{text}\x1b[0m"


def assignment(key: str, value: object) -> str:
    return f"{Style.CYAN(name(key))} = {json_line(value)}"


def differences(
    keys: Iterable[str], old: Mapping[str, Any], new: Mapping[str, Any]
) -> Iterator[str]:
    """Each key, and under it the lines of its JSON that differ. A mapping lacks an absent key."""
    for key in keys:
        before, after = (json_lines(each[key]) if key in each else [] for each in (old, new))
        note = "" if before and after else " (added)" if after else " (removed)"
        yield Style.CYAN(name(key)) + (" (unchanged)" if before == after else note)
        for line in islice(unified_diff(before, after, lineterm=""), 3, None):  # Past the headers.
            if line.startswith("@@"):
                yield Style.DIM("  ...")
            else:
                yield {"-": Style.RED, "+": Style.GREEN}.get(line[0], str)(f"{line[0]} {line[1:]}")


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned columns. One that is empty in every row is left out."""
    columns = [column for column in zip(head, *rows, strict=True) if any(column[1:])]
    widths = [max(map(width_of, column)) for column in columns]
    first, *rest = (
        "  ".join(map(_pad, row, widths)).rstrip() for row in zip(*columns, strict=True)
    )
    return [Style.BOLD(first), *rest]


def _pad(cell: str, width: int) -> str:
    return cell + " " * (width - width_of(cell))


def warn(message: str) -> None:
    print(f"{PROGRAM}: warning: {printable(message)}", file=sys.stderr)


async def redraw(lines: Sequence[str]) -> None:
    """On a terminal, show as many of the lines as fit, in place of what it shows. Else print."""
    if not os.isatty(STDOUT) or os.environ.get("TERM") == "dumb":
        await show(lines)
        return
    room = max(2, shutil.get_terminal_size().lines - 1)
    if len(lines) > room:
        lines = [*lines[: room - 1], Style.DIM(f"({len(lines) - room + 1} more lines)")]
    await show([f"{_CLEAR_SCREEN}{lines[0]}", *lines[1:]])


async def show(lines: Iterable[str]) -> None:
    """Print lines. A reader that stalls holds up neither the feed nor Ctrl-C."""
    data = "".join(f"{line}\n" for line in lines).encode()
    await trio.to_thread.run_sync(_write, memoryview(data), abandon_on_cancel=True)


def _write(data: memoryview) -> None:
    # Not sys.stdout: an abandoned thread that held its lock would abort the interpreter's exit.
    while data:
        try:
            data = data[os.write(STDOUT, data) :]
        except BlockingIOError:  # Another process has made the shared pipe non-blocking.
            select.select([], [STDOUT], [])


class LogFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%dT%H:%M:%S%z")

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).split("\n")))
