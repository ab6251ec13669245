"""Showing how values differ, for ``history`` and ``--dry-run``."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import unified_diff
from itertools import islice
from typing import Any

from .output import Style, json_lines, name

_STYLES = {"-": Style.RED, "+": Style.GREEN}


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
                yield _STYLES.get(line[0], str)(f"{line[0]} {line[1:]}")
